"""Transforms that move pixels. Each updates `state.warp`, and `Resample` applies the result.

`warp[:, 0]` gives the source x of each output pixel and `warp[:, 1]` its source y, in
`grid_sample`'s coordinates of -1 to 1. The columns weight the output's x, its y, a constant, and
then each control point of the elastic grid.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from digits.distributed.seeding import draw_uniform
from digits.images.spec import InputSpec
from digits.transforms.base import BatchTransform, TransformContext, TransformState, update_rows

CONTROL_POINTS = 4  # On each side of the elastic grid.
MAX_LOG_ASPECT = math.log(4 / 3)  # Of a resized crop.


class GeometricTransform(BatchTransform):
    draw_group, draw_count = "affine", 6

    def __init__(self, strength: float, context: TransformContext) -> None:
        super().__init__(strength, context)
        spec = context.spec
        self.pixel_size = torch.tensor([2 / spec.width, 2 / spec.height], device=context.device)


class Shear(GeometricTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        slope = (2 * draws[:, 3:4] - 1) * (self.strength * self.spec.height / self.spec.width)
        state.warp[:, 0].addcmul_(slope, state.warp[:, 1])


class Rotate(GeometricTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        angle = (2 * draws[:, :1] - 1) * math.radians(self.strength / _count_squares(self.spec))
        cos, sin, (x, y) = angle.cos(), angle.sin(), state.warp.unbind(1)
        aspect = self.spec.width / self.spec.height  # The angle applies to pixel coordinates.
        state.warp = torch.stack([cos * x - sin / aspect * y, sin * aspect * x + cos * y], 1)


class Scale(GeometricTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        state.warp /= 1 + (2 * draws[:, 1:3, None] - 1) * self.strength


class Shift(GeometricTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        state.warp[:, :, 2].addcmul_(2 * draws[:, 4:6] - 1, self.pixel_size, value=self.strength)


class AlignLeft(GeometricTransform):
    """Keeps the start of a variable-width line in view."""

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        x = state.warp[:, 0]
        x[:, 2] = x[:, 0] - 1 - x[:, 2].abs()


class Elastic(GeometricTransform):
    draw_group = "elastic"

    def __init__(self, strength: float, context: TransformContext) -> None:
        super().__init__(strength, context)
        self.draw_count = 2 * CONTROL_POINTS**2 * _count_squares(context.spec)

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        offsets = (2 * draws - 1).unflatten(1, (2, self.draw_count // 2))
        state.warp[:, :, 3:] = offsets * (self.strength * self.pixel_size[:, None])


class CropTransform(GeometricTransform):
    draw_group, draw_count = "crop", 7


class ResizedCrop(CropTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        area = 1 - draws[:, 4] * (1 - self.strength)
        aspect = ((2 * draws[:, 5] - 1) * MAX_LOG_ASPECT).exp()
        sides = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
        state.warp *= sides[:, :, None]
        state.warp[:, :, 2].addcmul_(2 * draws[:, 2:4] - 1, 1 - sides)


class Crop(CropTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        offset = (draws[:, :2] * (2 * self.strength + 1)).floor() - self.strength
        state.warp[:, :, 2].addcmul_(offset, self.pixel_size)


class Flip(CropTransform):
    """Alternates by epoch, which shows both orientations sooner than independent draws."""

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        in_even_epochs = draw_uniform(state.seeds.flip, state.indices, 1) < 0.5
        state.warp[:, 0].mul_(1 - 2 * ((in_even_epochs + state.seeds.epoch) % 2))


class FlipVertical(CropTransform):
    def __call__(self, state: TransformState, draws: Tensor) -> None:
        state.warp[:, 1].mul_(1 - 2 * (draws[:, 6:] < 0.5).float())


class Mirror(GeometricTransform):
    """Replaces `Resample` if the only warp is a horizontal flip, which needs no interpolation."""

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        update_rows(state.images, state.warp[:, 0, 0] < 0, lambda images: images.flip(3))


class Resample(GeometricTransform):
    """Every warp is a weighted sum of basis fields, so one matrix product gives all the grids."""

    def __init__(self, is_elastic: bool, context: TransformContext) -> None:
        super().__init__(0, context)
        height, width = size = context.spec.size
        y, x = ((torch.arange(float(side)) - (side - 1) / 2) * (2 / side) for side in size)
        fields = [x.repeat(height), y.repeat_interleave(width), torch.ones(height * width)]
        if is_elastic:
            x_weights = _compute_control_weights(x, _count_squares(context.spec))
            fields += torch.kron(_compute_control_weights(y, 1), x_weights)
        self.fields = torch.stack(fields).to(context.device)

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        grid = (state.warp @ self.fields).unflatten(2, self.spec.size).permute(0, 2, 3, 1)
        padding = "zeros" if self.spec.is_ink else "reflection"  # Ink has a black background.
        state.images = grid_sample(state.images, grid, padding_mode=padding, align_corners=False)


def _count_squares(spec: InputSpec) -> int:
    """A line is warped square by square, so that its ends move no further than a digit's."""
    return max(1, spec.width // spec.height) if spec.is_variable_width else 1


def _compute_control_weights(axis: Tensor, square_count: int) -> Tensor:
    """The weight of each control point at each coordinate of `axis`."""
    extent = 1 - 0.3 / square_count
    points = torch.linspace(-extent, extent, CONTROL_POINTS * square_count)[:, None]
    return (-(((axis - points) / (0.35 / square_count)) ** 2)).softmax(0)
