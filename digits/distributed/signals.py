"""Stop signals. The handler only records the signal number, which the training loop polls."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from digits.terminal import discard_output

EXTERNAL_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
STOP_SIGNALS = (*EXTERNAL_SIGNALS, signal.SIGINT)
received_signal = 0


class StopRequested(Exception):
    """Raised on every rank at the same point of the same step."""

    def __init__(self, signal_number: int = 0) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    def __str__(self) -> str:
        return signal.Signals(self.signal_number).name if self.signal_number else "stop_at_step"


def request_stop(signal_number: int, _frame: FrameType | None = None) -> None:
    global received_signal
    received_signal = received_signal or signal_number


def raise_if_stopped() -> None:
    if received_signal:
        raise StopRequested(received_signal)


def clear_stop_request() -> None:
    global received_signal
    received_signal = 0


@contextmanager
def catch_signals(*signal_numbers: signal.Signals) -> Iterator[None]:
    """Handle `signal_numbers` with `request_stop`. Under `nohup`, SIGHUP stays ignored."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal_numbers:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):
                previous_handlers[number] = signal.signal(number, request_stop)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def block_signals() -> Iterator[None]:
    """Block STOP_SIGNALS, which Slurm sends to every process. Child processes inherit the mask."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def handle_broken_pipe() -> Iterator[None]:
    """Request a stop if stdout is a closed pipe. A closed terminal is handled by its SIGHUP."""
    try:
        yield
    except OSError as error:
        discard_output(*((1, 2) if os.path.sameopenfile(1, 2) else (1,)))
        if isinstance(error, BrokenPipeError) and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            request_stop(signal.SIGPIPE)


def watch_parent(parent_pid: int, on_exit: Callable[[], object]) -> None:
    """Call `on_exit` from a thread once the parent has exited.

    It polls, because a pipe would stay open in the parent's other forks.
    """

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        on_exit()

    threading.Thread(target=poll_parent, daemon=True).start()
