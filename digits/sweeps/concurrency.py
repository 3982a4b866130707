"""Several trials in one process, each with a thread and a CUDA stream.

Processes on one GPU are time-sliced, whereas the kernels of one process's streams overlap.
"""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TextIO

import torch

from digits.distributed.context import isolate_accelerate_state
from digits.distributed.cooperative import run_cooperatively
from digits.distributed.hardware import preserve_backend_settings
from digits.distributed.seeding import preserve_generators
from digits.speed.runtime import tune_process

Task = Callable[[], None]


@contextmanager
def open_executor(slot_count: int) -> Iterator[Callable[[Task], object]]:
    """Yield a function that starts a task. All tasks have ended on exit."""
    if slot_count == 1:
        yield lambda task: task()
        return
    with tune_process(), ThreadPoolExecutor(slot_count) as executor:
        yield lambda task: executor.submit(_run_task, task)


def redirect_output(file: TextIO) -> None:
    sys.stdout = sys.stderr = file
    for descriptor in (1, 2):
        os.dup2(file.fileno(), descriptor)


def _run_task(task: Task) -> None:
    try:
        with run_cooperatively(_preserve_process_state):
            if (
                torch.cuda.is_available()
                and torch.cuda.current_stream() == torch.cuda.default_stream()
            ):
                torch.cuda.set_stream(torch.cuda.Stream())  # The thread keeps it.
            if generator := _get_cuda_generator():
                # A graph reads its seed and offset from tensors that belong to this state.
                generator.graphsafe_set_state(generator.clone_state())
            task()
    except BaseException:  # The executor would hide it, and the sweep would wait forever.
        traceback.print_exc()
        os._exit(1)


def _get_cuda_generator() -> torch.Generator | None:
    return torch.cuda.default_generators[0] if torch.cuda.is_initialized() else None


@contextmanager
def _preserve_process_state() -> Iterator[None]:
    output, generator = sys.stdout, _get_cuda_generator()
    state = generator and generator.graphsafe_get_state()
    with preserve_generators(), preserve_backend_settings(), isolate_accelerate_state():
        try:
            yield
        finally:
            redirect_output(output)
            if generator and state:
                generator.graphsafe_set_state(state)
