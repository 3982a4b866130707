"""Summing the gradients over the ranks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from digits.errors import UserError
from digits.terminal import format_truncated_list

ALIGNMENT = 64  # Elements. Vectorized kernels need aligned tensors.
MAX_DOUBLING_BYTES = 4 << 20


class GradientReducer:
    """A single process, which has nothing to reduce."""

    loss_scale = 1

    def defer(self) -> AbstractContextManager[Any]:
        """Within this context, a backward pass only accumulates."""
        return nullcontext()

    def finish_backward(self) -> None:
        pass


class DDPReducer(GradientReducer):
    """DDP's hooks overlap the all-reduce with the backward pass."""

    def __init__(self, module: DistributedDataParallel, parameters: Mapping[str, Tensor]) -> None:
        self.module, self.parameters = module, parameters
        self.loss_scale = dist.get_world_size()  # DDP averages.

    def defer(self) -> AbstractContextManager[Any]:
        return self.module.no_sync()

    def finish_backward(self) -> None:
        """With an unused parameter, DDP would skip this step's average and fail only later."""
        if not self.module.find_unused_parameters:
            _refuse_unused_parameters(self.parameters)


class FlatReducer(GradientReducer):
    """One all-reduce of one buffer, which can run between two captured segments."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._named, self.parameters = parameters, list(parameters.values())
        sizes = (-(-each.numel() // ALIGNMENT) * ALIGNMENT for each in self.parameters)
        *offsets, total = accumulate(sizes, initial=0)
        self.buffer = self.parameters[0].new_zeros(total)
        # For 250 kB on two ranks, gloo's ring takes five times as long as recursive doubling.
        is_doubled = (
            self.buffer.is_cpu
            and self.buffer.nbytes <= MAX_DOUBLING_BYTES
            and dist.get_backend() == "gloo"
            and dist.get_world_size().bit_count() == 1
        )
        self._received = torch.empty_like(self.buffer) if is_doubled else None
        self._views = [
            self.buffer.as_strided(each.shape, each.stride(), offset)
            for each, offset in zip(self.parameters, offsets, strict=True)
        ]

    def finish_backward(self) -> None:
        _refuse_unused_parameters(self._named)
        torch._foreach_copy_(self._views, [each.grad for each in self.parameters])  # type: ignore[misc]
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.grad = view

    def all_reduce(self) -> None:
        if self._received is None:
            dist.all_reduce(self.buffer)
            return
        for distance in (1 << n for n in range(dist.get_world_size().bit_length() - 1)):
            peer = dist.get_rank() ^ distance  # Both get the same bits, as addition commutes.
            for request in (dist.irecv(self._received, peer), dist.isend(self.buffer, peer)):
                assert request
                request.wait()
            self.buffer.add_(self._received)


def _refuse_unused_parameters(parameters: Mapping[str, Tensor]) -> None:
    if unused := [name for name, parameter in parameters.items() if parameter.grad is None]:
        raise UserError(
            f"{format_truncated_list(unused, 3)} took no part in the loss, which several "
            "processes need to know: freeze that, or set unused_parameters=yes"
        )
