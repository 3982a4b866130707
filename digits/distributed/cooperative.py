"""Threads that each train a run, and switch only where one would block.

A run uses process-wide state, such as random generators and stdout. So only one thread executes at
a time, and it gets its own state back after each switch.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

StatePreserver = Callable[[], AbstractContextManager[Any]]

_lock = threading.Lock()
_preserver = ContextVar[StatePreserver | None]("preserver", default=None)


@contextmanager
def run_cooperatively(preserve_state: StatePreserver) -> Iterator[None]:
    """`preserve_state` must save the process-wide state on entry, and restore it on exit."""
    with _lock:
        token = _preserver.set(preserve_state)
        try:
            yield
        finally:
            _preserver.reset(token)


def is_cooperative() -> bool:
    return _preserver.get() is not None


@contextmanager
def allow_switch() -> Iterator[None]:
    """Let other threads execute. The body may only wait."""
    if not (preserve_state := _preserver.get()):
        yield
        return
    with preserve_state():
        _lock.release()
        try:
            yield
        finally:
            _lock.acquire()
