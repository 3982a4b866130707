"""From the step's running totals to the rows of metrics.jsonl."""

import math
import time
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from digits.checkpoint.manager import CheckpointManager
from digits.checkpoint.run_directory import ROW_KEYS, Row
from digits.errors import UserError
from digits.training.builder import StepBuilder
from digits.training.display import Display
from digits.training.starting import InitialState

ROW_PREFIXES = ("epoch_", "val_", "test_")


class MetricsLogger:
    def __init__(
        self,
        initial: InitialState,
        builder: StepBuilder,
        checkpoints: CheckpointManager,
        display: Display,
    ) -> None:
        self.state, self.score_names = initial.metadata.state, initial.score_names
        self.plan, self.context, self.totals = builder.plan, builder.context, builder.totals
        self.checkpoints, self.display = checkpoints, display
        self._has_callbacks = bool(builder.callbacks)
        self._values: dict[str, list[Tensor]] = {}
        self._image_count = 0
        self.start_clock()

    def start_clock(self) -> None:
        self._clock_zero = time.perf_counter() - self.state.seconds
        self._last_row = self.state.seconds, self.state.window[-1] if self.state.window else 0

    def get_seconds(self) -> float:
        return time.perf_counter() - self._clock_zero

    def count_images(self, count: int) -> None:
        self._image_count += count

    def log_value(self, name: str, value: float | Tensor) -> None:
        is_score = any(name == p + s for p in ("", *ROW_PREFIXES) for s in self.score_names)
        if is_score or name in ROW_KEYS:
            raise UserError(f"a callback cannot log {name}, which metrics.jsonl has already")
        value = torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else torch.float64)
        if value.numel() != 1:
            raise UserError(f"a callback should log one number as {name}, not {value.numel()}")
        self._values.setdefault(name, []).append(value.detach().to(torch.float64, copy=True))

    def collect_totals(self) -> None:
        """Add every rank's sums to the state. Only here does the host wait for the device."""
        self.context.allow_other_trials()
        state = self.state
        sums = [*self.context.reduce(self.totals).tolist(), self._image_count]
        self.totals.zero_()
        self._image_count = 0
        self.check_finite(*sums)
        state.window = [a + b for a, b in zip_longest(state.window, sums, fillvalue=0)]
        state.epoch = [a + b for a, b in zip_longest(state.epoch, sums, fillvalue=0)]
        if self._has_callbacks:
            own = {name: list(map(float, values)) for name, values in self._values.items()}
            self._values.clear()
            for name, values in (
                item for rank in self.context.gather(own) for item in rank.items()
            ):
                # The steps that fp16 skips have infinite gradients.
                if finite := list(filter(math.isfinite, values)):
                    total, count = state.logged.get(name, (0, 0))
                    state.logged[name] = [total + sum(finite), count + len(finite)]

    def end_epoch(self) -> dict[str, float]:
        scores = add_prefix("epoch_", self._compute_means(self.state.epoch))
        if self.state.step % self.plan.steps_per_epoch == 0:
            self.state.epoch = []
        return scores

    def write_row(
        self, scores: dict[str, float], predict_watched: Callable[[], list[list[Any]]]
    ) -> None:
        state, plan = self.state, self.plan
        self.collect_totals()
        self.check_finite(*scores.values())
        step, now, (last_time, last_count) = state.step, self.get_seconds(), self._last_row
        row: Row = {
            "step": step,
            "epoch": step / plan.steps_per_epoch,
            "stage": plan.get_stage_index(step - 1),
            "lr": state.lr,
            **self._compute_means(state.window),
            "images_per_second": round((state.window[-1] - last_count) / (now - last_time)),
            "seconds": round(now, 3),
            **scores,
        }
        if reserved := sorted(row.keys() & state.logged.keys()):
            raise UserError(f"a callback cannot log {reserved[0]}, which metrics.jsonl has already")
        row |= {name: total / count for name, (total, count) in state.logged.items()}
        state.window, state.logged, state.logged_step = [], {}, step
        self._last_row = now, 0

        def append_row() -> None:
            if plan.should_watch(step):
                row["watched"] = predict_watched()
                self.check_finite(*(confidence or 0 for _, confidence in row["watched"]))
            self.checkpoints.append_row(row)
            self.display.show_row(row)

        self.context.run_on_main(append_row)

    def check_finite(self, *values: float) -> None:
        if not all(map(math.isfinite, values)):
            self.checkpoints.wait_for_save()
            saved = self.checkpoints.list_checkpoints()
            suffix = f". The last good checkpoint is {saved[0]}" if saved else ""
            raise UserError(
                f"training diverged (NaN or infinity) by step {self.state.step}: lower "
                f"optimizer.lr, or set clip{suffix}"
            )

    def _compute_means(self, sums: list[float]) -> dict[str, float]:
        *totals, image_count = sums
        return {n: total / image_count for n, total in zip(self.score_names, totals, strict=True)}


def add_prefix[T](prefix: str, scores: Mapping[str, T]) -> dict[str, T]:
    return {prefix + name: value for name, value in scores.items()}
