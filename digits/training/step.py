"""The one training step, for every model, task, device, precision and world size."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from digits.config.schema import Config
from digits.data.batch import Batch
from digits.data.loader import StepLoader
from digits.distributed.context import DistributedContext
from digits.optim.ema import EMA
from digits.optim.schedules import Schedule
from digits.speed.recorders import Segment
from digits.tasks import Task
from digits.tasks.criterion import Criterion
from digits.training.profiling import NoProfiler
from digits.training.reducers import FlatReducer, GradientReducer


class StepHooks(Protocol):
    """The points at which the user's code runs within a step."""

    def transform_batch(self, batch: Batch) -> Batch: ...

    def before_optimizer_step(self, grad_norm: Tensor | None) -> None: ...


class MicrobatchOutput(NamedTuple):
    loss: Tensor  # Summed over the samples.
    outputs: Tensor
    batch: Batch


@dataclass(frozen=True, eq=False)
class TrainStep:
    """From `counter` to updated weights, through device tensors alone.

    No method synchronizes with the host or uses a Python value that changes between steps, so each
    segment can be recorded once and replayed. Only `hooks` and `needs_closure` run user code.
    """

    counter: Tensor  # The number of completed steps.
    totals: Tensor  # The loss and the task's scores, summed since the last log row.
    config: Config
    loader: StepLoader
    module: nn.Module  # The model under autocast and, if `reducer` uses it, under DDP.
    task: Task
    criterion: Criterion
    parameters: dict[str, Tensor]
    reducer: GradientReducer
    optimizer: Optimizer
    schedule: Schedule
    ema: EMA | None
    hooks: StepHooks | None
    accelerator: Accelerator
    context: DistributedContext
    profiler: NoProfiler
    min_images: int  # In a forward pass. Batch norm needs two, and DDP one.
    needs_closure: bool  # Whether the optimizer evaluates the loss itself, as L-BFGS does.
    wrap_function: Callable[[Any], Any] = lambda function: function  # Such as `torch.compile`.

    def __call__(self, execute: Callable[[Segment], object] = operator.call) -> None:
        if self.loader.is_block_stale:
            execute(self.load_block)
        if isinstance(self.reducer, FlatReducer):
            execute(self.compute_gradients)
            self.reducer.all_reduce()
            execute(self.optim_step)
        else:
            execute(self.train_batch)

    @property
    def model_segments(self) -> list[Segment]:
        """What `__call__` executes after `load_block`."""
        is_split = isinstance(self.reducer, FlatReducer)
        return [self.compute_gradients, self.optim_step] if is_split else [self.train_batch]

    def load_block(self) -> None:
        with self.profiler.time_phase("data"):
            self.wrap_function(self.loader.load_block)(self.counter)

    def train_batch(self) -> None:
        self.optim_step(self.compute_gradients())

    def compute_gradients(self) -> Batch:
        with self.profiler.time_phase("data"):
            batch = self.loader.get_batch(self.counter)
        batch = self.hooks.transform_batch(batch) if self.hooks else batch
        for loss, outputs, microbatch in self.forward_backward(batch):
            if len(outputs):
                scores = self.task.compute_scores(outputs, microbatch.labels).values()
                sums = [_sum_unmasked(each, microbatch.mask) for each in scores]
                for index, value in enumerate([loss, *sums]):
                    self.totals[index].add_(value)
        return batch

    def forward_backward(self, batch: Batch) -> list[MicrobatchOutput]:
        """Leave the gradient of the mean loss over the global batch, however that is divided."""
        for parameter in self.parameters.values():
            parameter.grad = None
        scale = self.reducer.loss_scale / batch.global_size
        is_second_order = getattr(self.optimizer, "is_second_order", False)  # As timm marks them.
        microbatches, results = batch.split_microbatches(self.config.accumulate), []
        for microbatch in microbatches:
            with nullcontext() if microbatch is microbatches[-1] else self.reducer.defer():
                with self.profiler.time_phase("forward"):
                    outputs = self._forward(microbatch.images)
                    loss = self.wrap_function(self._compute_loss)(outputs, microbatch)
                with self.profiler.time_phase("backward"):
                    self.accelerator.backward(loss * scale, create_graph=is_second_order)
            results.append(MicrobatchOutput(loss.detach(), outputs.detach(), microbatch))
        self.reducer.finish_backward()
        return results

    def optim_step(self, batch: Batch | None = None) -> None:
        with self.profiler.time_phase("optimizer"):
            self.schedule.update_on_device(self.counter)
            grad_norm = None
            if self.config.clip or self.config.callbacks:
                max_norm = self.config.clip or math.inf
                grad_norm = self.accelerator.clip_grad_norm_(self.parameters.values(), max_norm)
            if self.hooks:
                self.hooks.before_optimizer_step(grad_norm)
            if self.needs_closure and batch:
                self.optimizer.step(lambda: self._compute_global_loss(batch))  # type: ignore[arg-type,return-value]
            elif scaler := self.accelerator.scaler:
                scaler.step(self.optimizer)
                scaler.update()
            else:
                self.optimizer.step()
            if self.ema:
                self.wrap_function(self.ema.update)(self.counter)
            self.counter.add_(1)

    def group_state_tensors(self) -> list[list[Tensor]]:
        """The tensors that a step modifies, other than `parameters` and gradients, by owner."""
        scaler = self.accelerator.scaler
        return [
            [self.counter, self.totals],
            list(self.module.buffers()),
            [tensor for state in self.optimizer.state.values() for tensor in state.values()],
            self.ema.averages if self.ema else [],
            [scaler._scale, scaler._growth_tracker] if scaler else [],
        ]

    def _forward(self, images: Tensor) -> Tensor:
        module = self.wrap_function(self.module)
        if (missing := self.min_images - len(images)) <= 0:
            return module(images)
        return module(torch.cat([images, self.loader.filler_images[:missing]]))[: len(images)]

    def _compute_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return _sum_unmasked(self.criterion(outputs, batch), batch.mask)

    def _compute_global_loss(self, batch: Batch) -> Tensor:
        loss = torch.stack([result.loss for result in self.forward_backward(batch)]).sum()
        return self.context.reduce(loss) / batch.global_size


@contextmanager
def preserve_tensors(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield copies of the tensors, and restore them from those afterwards."""
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield copies
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.detach().copy_(copy)


def _sum_unmasked(values: Tensor, mask: Tensor | None) -> Tensor:
    return (values if mask is None else values * mask).sum()
