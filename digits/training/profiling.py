"""`profile=yes`: where a run's time goes, and a trace of a few steps from torch's profiler."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity

from digits.files import replace_atomically

PHASES = ("data", "forward", "backward", "communication", "optimizer", "evaluation", "saving")
SKIPPED_STEPS, TRACED_STEPS = 5, 5
_UNTIMED = nullcontext()


class NoProfiler:
    def profile_run(
        self, device: torch.device, trace_file: Path | None
    ) -> AbstractContextManager[Any]:
        return _UNTIMED

    def time_phase(self, name: str) -> AbstractContextManager[Any]:
        return _UNTIMED

    def time_ddp(self, prepared: nn.Module) -> None: ...

    def end_step(self) -> None: ...

    def format_table(self) -> list[str]:
        return []


class Profiler(NoProfiler):
    """Time is attributed to the innermost phase. A GPU is synchronized at each phase change."""

    def __init__(self) -> None:
        self.trace_file: Path | None = None
        self._is_cuda = False
        self.seconds = dict.fromkeys((*PHASES, "other"), 0.0)
        self._current, self._phase_start, self._steps = "other", time.perf_counter(), 0
        self._trace: torch.profiler.profile | None = None

    @contextmanager
    def profile_run(self, device: torch.device, trace_file: Path | None) -> Iterator[None]:
        self._is_cuda, self.trace_file = device.type == "cuda", trace_file
        self.seconds, self._phase_start = dict.fromkeys(self.seconds, 0.0), time.perf_counter()
        try:
            yield
        finally:
            self._switch_phase("other")
            self._end_trace()

    @contextmanager
    def time_phase(self, name: str) -> Iterator[None]:
        outer = self._switch_phase(name)
        try:
            with torch.profiler.record_function(name) if self._trace else _UNTIMED:
                yield
        finally:
            self._switch_phase(outer)

    def time_ddp(self, prepared: nn.Module) -> None:
        """DDP overlaps the backward pass, so only the wait after its last bucket is counted."""

        def reduce_bucket(group: Any, bucket: GradBucket) -> Future[Tensor]:
            if bucket.is_last():
                self._switch_phase("communication")
            return allreduce_hook(group, bucket)

        if isinstance(prepared, DistributedDataParallel):
            prepared.register_comm_hook(None, reduce_bucket)

    def end_step(self) -> None:
        self._steps += 1
        if self._steps == SKIPPED_STEPS + TRACED_STEPS:
            self._end_trace()
        elif self._steps == SKIPPED_STEPS and self.trace_file:
            with self._pause_clock():
                activities = [ProfilerActivity.CPU]
                if self._is_cuda:
                    activities.append(ProfilerActivity.CUDA)
                os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would log its start and stop.
                self._trace = torch.profiler.profile(activities=activities, acc_events=True)
                self._trace.start()

    def format_table(self) -> list[str]:
        total = sum(self.seconds.values())
        lines = [
            f"{name:14}{seconds:9.2f} s{seconds / total:8.1%}"
            for name, seconds in self.seconds.items()
        ]
        if self._steps <= SKIPPED_STEPS:
            return [*lines, f"there is no trace, as that begins after {SKIPPED_STEPS} steps"]
        return [*lines, f"a trace of some steps is in {self.trace_file}"]

    def _switch_phase(self, name: str) -> str:
        if self._is_cuda:
            torch.cuda.current_stream().synchronize()
        now, before = time.perf_counter(), self._current
        self.seconds[before] += now - self._phase_start
        self._current, self._phase_start = name, now
        return before

    @contextmanager
    def _pause_clock(self) -> Iterator[None]:
        self._switch_phase(self._current)
        yield
        self._phase_start = time.perf_counter()

    def _end_trace(self) -> None:
        if self._trace and self.trace_file:
            with self._pause_clock(), replace_atomically(self.trace_file) as partial:
                self._trace.stop()
                self._trace.export_chrome_trace(str(partial))
            self._trace = None
