"""The interface of an augmentation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from digits.images.spec import InputSpec


class EpochSeeds(NamedTuple):
    """The random state of one epoch, as 0-d device tensors."""

    epoch: Tensor
    augment: Tensor
    flip: Tensor  # The same in every epoch.
    mixup: Tensor
    fetch: Tensor


@dataclass
class TransformState:
    """The batch as it passes through the transforms, which modify it in place."""

    images: Tensor  # N x C x H x W in [0, 1].
    labels: Tensor
    indices: Tensor  # In the data set.
    seeds: EpochSeeds
    # N x 2 x F: the weights of `Resample`'s basis fields. Geometric transforms compose here, so
    # that the images are interpolated only once.
    warp: Tensor
    mixed_labels: Tensor | None = None
    mix: Tensor | None = None


class TransformContext(NamedTuple):
    spec: InputSpec
    classes: Sequence[str]
    device: torch.device


class BatchTransform(ABC):
    """A function of device tensors, with no host synchronization."""

    # The transform receives `draw_count` uniform numbers for each image, which it shares with the
    # others of its `draw_group`. Stored runs depend on this layout to resume with the same batches.
    draw_group = ""
    draw_count = 0

    def __init__(self, strength: float, context: TransformContext) -> None:
        self.strength, self.spec = strength, context.spec

    @classmethod
    def is_applicable(cls, context: TransformContext) -> bool:
        return True

    @abstractmethod
    def __call__(self, state: TransformState, draws: Tensor) -> None: ...


def select_rows(mask: Tensor) -> Tensor | slice:
    """The rows to compute: those in `mask` on a CPU, and all on a GPU, to avoid a host sync."""
    return (
        mask.nonzero()[:, 0] if mask.is_cpu and not torch.compiler.is_compiling() else slice(None)
    )


def update_rows(
    images: Tensor, mask: Tensor, function: Callable[..., Tensor], *arguments: Tensor
) -> None:
    """In place, replace the images in `mask` by `function` of them and their `arguments`."""
    if isinstance(rows := select_rows(mask), slice):
        images.copy_(function(images, *arguments).where(mask[:, None, None, None], images))
    elif len(rows):
        selected = (each.index_select(0, rows) for each in (images, *arguments))
        images.index_copy_(0, rows, function(*selected))
