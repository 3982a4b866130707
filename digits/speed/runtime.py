"""Settings of the whole process that make a step faster on a CPU."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from digits.distributed.cooperative import is_cooperative
from digits.speed.contention import yield_contended_cores

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


@contextmanager
def tune_process() -> Iterator[None]:
    """Enter it before torch's first parallel work, whose threads inherit the flushing below."""
    if is_cooperative():  # The main thread has tuned the process, for all its trials.
        yield
        gc.collect()
        return
    torch.set_flush_denormal(True)  # Dead units' momenta decay into these, which are slow.
    gc.freeze()  # A full collection over torch's imports would cost 0.1 s of training.
    try:
        with yield_contended_cores():
            yield
        gc.collect()  # The trainer is a reference cycle, which the next run would freeze.
    finally:
        gc.unfreeze()
        torch.set_flush_denormal(False)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Otherwise every step would fault its activations' pages in again."""
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        if libc:  # The largest values that glibc arrives at by itself.
            libc.mallopt(M_MMAP_MAX, 65536)
            libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)
