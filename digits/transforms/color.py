"""Colour jitter. Values may leave [0, 1] until `Clamp`."""

import math

import torch
from torch import Tensor

from digits.transforms.base import BatchTransform, TransformContext, TransformState

LUMA = (0.299, 0.587, 0.114)


class ColorTransform(BatchTransform):
    draw_group, draw_count = "color", 4

    def __init__(self, strength: float, context: TransformContext) -> None:
        super().__init__(strength, context)
        luma = LUMA if context.spec.channels == 3 else [1.0]
        self.luma = torch.tensor(luma, device=context.device)[:, None, None]

    def scale_draws(self, draws: Tensor) -> Tensor:
        """From N numbers in [0, 1) to N x 1 x 1 x 1 within `strength` of 0."""
        return (2 * draws[:, None, None, None] - 1) * self.strength

    def compute_luminance(self, images: Tensor) -> Tensor:
        return (images * self.luma).sum(1, keepdim=True)


class Hue(ColorTransform):
    """A rotation about the grey axis."""

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        images, angle = state.images, self.scale_draws(draws[:, 3]) * (2 * math.pi)
        if self.spec.channels == 3:
            normal = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
            rotated = torch.lerp(images.mean(1, keepdim=True), images, angle.cos())
            state.images = rotated.addcmul_(normal, angle.sin())


class Saturation(ColorTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        luminance = self.compute_luminance(state.images)
        state.images = torch.lerp(luminance, state.images, 1 + self.scale_draws(draws[:, 2]))


class Contrast(ColorTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        mean = self.compute_luminance(state.images.mean((2, 3), keepdim=True))
        state.images = torch.lerp(mean, state.images, 1 + self.scale_draws(draws[:, 1]))


class Brightness(ColorTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        state.images *= 1 + self.scale_draws(draws[:, 0])


class Clamp(BatchTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        state.images.clamp_(0, 1)
