"""A 2x2 max-pool that skips the indices when there will be no backward pass."""

import torch
from torch import Tensor, nn


class MaxPool2x2(nn.MaxPool2d):
    """torch's CPU kernel always finds the indices too, which takes most of its time."""

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        return type(layer) is nn.MaxPool2d and repr(layer) == repr(nn.MaxPool2d(2))

    def forward(self, input: Tensor) -> Tensor:
        count, channels, height, width = input.shape
        needs_torch = input.requires_grad or not input.is_cpu or torch.compiler.is_compiling()
        if needs_torch or height % 2 or width % 2:
            return super().forward(input)
        values = input.permute(0, 2, 3, 1)
        for run in (width * channels, channels):  # Each two rows, then each two pixels.
            values = torch.maximum(*values.reshape(-1, 2, run).unbind(1))
        return values.view(count, height // 2, width // 2, channels).permute(0, 3, 1, 2)
