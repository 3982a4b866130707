"""One rank's part of one step's images."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Batch(NamedTuple):
    images: Tensor  # N x C x H x W, augmented, in [0, 1].
    labels: Tensor  # The targets, as the task encoded them.
    global_size: int | Tensor  # The step's image count over all ranks, without padding.
    # With mixup, the target is `labels` with weight `mix`, and `mixed_labels` with `1 - mix`.
    mixed_labels: Tensor | None = None
    mix: Tensor | None = None
    mask: Tensor | None = None  # False for the rows that pad a short batch.

    def split_microbatches(self, count: int) -> list[Batch]:
        if count == 1:
            return [self]
        fields = (
            field.tensor_split(count)
            if isinstance(field, Tensor) and field.ndim
            else [field] * count
            for field in self
        )
        return [Batch(*values) for values in zip(*fields, strict=True)]


def to_model_input(pixels: Tensor) -> Tensor:
    """uint8 to floats in [0, 1]. The layout is forced, as one channel's strides are ambiguous."""
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy through pinned memory, so that the host does not wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
