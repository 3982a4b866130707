"""Flattening a channels-last feature map, with a gradient that is channels-last too."""

from typing import Any

import torch
from torch import Tensor, nn


class Flatten(nn.Flatten):
    """The activation before it then runs backward on one layout, which is ten times as fast."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            input.is_cpu
            and input.requires_grad
            and input.ndim == 4
            and not torch.compiler.is_compiling()
        ):
            input = _ChannelsLastGradient.apply(input)
        return super().forward(input)


class _ChannelsLastGradient(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, maps: Tensor) -> Tensor:
        return maps.view_as(maps)

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous(memory_format=torch.channels_last)
