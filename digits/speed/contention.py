"""Keeping torch's threads from spinning while another process needs their cores.

GNU OpenMP's threads spin at each barrier, which is fastest on idle cores. But if one of them is
descheduled, the others spin through its whole time slice, and a step takes 30 times as long.
GOMP_SPINCOUNT is read only when torch is imported, and a low value slows an idle machine. However,
the library spins only briefly whenever it manages more threads than there are CPUs. So an extra
team of sleeping threads turns the spinning off, without changing any result.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

POLL_SECONDS = 0.25
# Of the time that this process's threads are runnable but have no CPU, per second.
MIN_CONTENDED_DELAY, MAX_IDLE_DELAY = 0.3, 0.05
MIN_IDLE_POLLS = 4  # Before spinning resumes.


@contextmanager
def yield_contended_cores() -> Iterator[None]:
    """It does nothing on a system without Linux's scheduler statistics or GNU OpenMP."""
    stopped = threading.Event()
    with suppress(OSError):
        library = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        threading.Thread(target=_monitor_delay, args=(library, stopped), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _monitor_delay(library: ctypes.CDLL, stopped: threading.Event) -> None:
    delays = _poll_delays(stopped)

    def hold_extra_team() -> None:
        """The team lives until the thread that started it exits."""
        library.GOMP_parallel(ctypes.CDLL(None).getpid, None, library.omp_get_num_procs() + 1, 0)
        idle_polls = 0
        for delay in delays:
            if (idle_polls := idle_polls + 1 if delay < MAX_IDLE_DELAY else 0) == MIN_IDLE_POLLS:
                return

    for delay in delays:
        if delay > MIN_CONTENDED_DELAY:
            (holder := threading.Thread(target=hold_extra_team, daemon=True)).start()
            holder.join()


def _poll_delays(stopped: threading.Event) -> Iterator[float]:
    last_time, last_total = time.monotonic(), _read_total_delay()
    while not stopped.wait(POLL_SECONDS):
        now, total = time.monotonic(), _read_total_delay()
        yield (total - last_total) / (now - last_time)
        last_time, last_total = now, total


def _read_total_delay() -> float:
    """The seconds that this process's threads have spent waiting for a CPU."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread may have exited.
            total += int(path.read_bytes().split()[1])
    return total / 1e9
