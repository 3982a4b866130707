"""RandAugment (Cubuk et al., 2020) on a batch, as in timm's `rand-mN-mstd0.5-inc1`.

Each operation maps N x C x H x W images in [0, 1] and N x 1 x 1 x 1 levels in [-1, 1] to images. A
level's size is the magnitude over 10, and its sign is random.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from digits.transforms.base import BatchTransform, TransformContext, TransformState, update_rows
from digits.transforms.color import LUMA
from digits.transforms.erasing import create_fill_color
from digits.transforms.geometric import Resample

LAYER_COUNT, PROBABILITY, MAGNITUDE_STD = 2, 0.5, 0.5
MAX_ANGLE, MAX_SHEAR, MAX_SHIFT = math.radians(30), 0.3, 0.45
MAX_ENHANCEMENT = 0.9


def autocontrast(images: Tensor, _level: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) / (high - low), images)


def equalize(images: Tensor, _level: Tensor) -> Tensor:
    values = _quantize(images).flatten(2).long()
    histogram = values.new_zeros(*values.shape[:2], 256)
    histogram.scatter_add_(2, values, values.new_ones(()).expand_as(values))
    step = (values.shape[2] - histogram.gather(2, values.amax(2, keepdim=True))) // 255
    table = ((histogram.cumsum(2) - histogram + step // 2) // step.clamp(min=1)).clamp_(max=255)
    equalized = (table / 255).gather(2, values).view(images.shape)
    return torch.where(step[..., None] > 0, equalized, images)


def invert(images: Tensor, _level: Tensor) -> Tensor:
    return 1 - images


def posterize(images: Tensor, level: Tensor) -> Tensor:
    step = 2 ** (4 + (4 * level.abs()).floor())
    return (_quantize(images) / step).floor_() * (step / 255)


def solarize(images: Tensor, level: Tensor) -> Tensor:
    return torch.where(_quantize(images) < 256 - (256 * level.abs()).floor(), images, 1 - images)


def solarize_add(images: Tensor, level: Tensor) -> Tensor:
    return images + (_quantize(images) < 128) * ((110 * level.abs()).floor() / 255)


def adjust_color(images: Tensor, level: Tensor) -> Tensor:
    return _enhance(_compute_luminance(images), images, level)


def adjust_contrast(images: Tensor, level: Tensor) -> Tensor:
    return _enhance(_compute_luminance(images.mean((2, 3), keepdim=True)), images, level)


def adjust_brightness(images: Tensor, level: Tensor) -> Tensor:
    return _enhance(images.new_zeros(()), images, level)


def adjust_sharpness(images: Tensor, level: Tensor) -> Tensor:
    """Pillow's smoothing weights the centre by 5 and each neighbour by 1, and skips the border."""
    smooth, interior = images.clone(), (..., slice(1, -1), slice(1, -1))
    sums = (images[:, :, :-2] + images[:, :, 1:-1]).add_(images[:, :, 2:])
    sums = (sums[..., :-2] + sums[..., 1:-1]).add_(sums[..., 2:])
    smooth[interior] = sums.add_(images[interior], alpha=4).div_(13)
    return _enhance(smooth, images, level)


def _quantize(images: Tensor) -> Tensor:
    return (images * 255).round_().clamp_(0, 255)


def _compute_luminance(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images
    return (LUMA[0] * images[:, 0] + LUMA[1] * images[:, 1] + LUMA[2] * images[:, 2])[:, None]


def _enhance(degenerate: Tensor, images: Tensor, level: Tensor) -> Tensor:
    return torch.lerp(degenerate, images, 1 + MAX_ENHANCEMENT * level).clamp_(0, 1)


COLOR_OPERATIONS: list[Callable[[Tensor, Tensor], Tensor]] = [
    *(autocontrast, equalize, invert, posterize, solarize, solarize_add),
    *(adjust_color, adjust_contrast, adjust_brightness, adjust_sharpness),
]
# They follow the colour operations: rotation, shear in x and y, and translation in x and y.
GEOMETRIC_COUNT = 5


class RandAugment(BatchTransform):
    draw_group, draw_count = "rand_augment", 4 * LAYER_COUNT

    def __init__(self, strength: float, context: TransformContext) -> None:
        super().__init__(strength, context)
        self.fill = create_fill_color(context.spec, context.device)
        self.fields = Resample(False, context).fields

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        for chance, choice, noise, sign in draws.unflatten(1, (LAYER_COUNT, 4)).permute(1, 2, 0):
            operation = (choice * (len(COLOR_OPERATIONS) + GEOMETRIC_COUNT)).long()
            magnitude = self.strength + MAGNITUDE_STD * math.sqrt(2) * (2 * noise - 1).erfinv()
            level = magnitude.clamp(0, 10) / 10 * (1 - 2 * (sign < 0.5))
            self.apply_operations(state.images, operation.where(chance < PROBABILITY, -1), level)

    def apply_operations(self, images: Tensor, operation: Tensor, level: Tensor) -> None:
        """In place. `operation` has each image's index among the operations, or -1 for none."""
        for index, function in enumerate(COLOR_OPERATIONS):
            update_rows(images, operation == index, function, level[:, None, None, None])
        update_rows(images, operation >= len(COLOR_OPERATIONS), self._warp, operation, level)

    def _warp(self, images: Tensor, operation: Tensor, level: Tensor) -> Tensor:
        """As in Pillow, a rotation is about the centre and a shear about the top left corner."""
        angle, shear_x, shear_y, shift_x, shift_y = (
            level * (operation == len(COLOR_OPERATIONS) + index) for index in range(GEOMETRIC_COUNT)
        )
        height, width = self.spec.size
        cos, sin = (MAX_ANGLE * angle).cos(), (MAX_ANGLE * angle).sin()
        shear_x, shear_y = (
            MAX_SHEAR * shear_x * height / width,
            MAX_SHEAR * shear_y * width / height,
        )
        x_row = cos, shear_x - sin * height / width, shear_x + 2 * MAX_SHIFT * shift_x
        y_row = shear_y + sin * width / height, cos, shear_y + 2 * MAX_SHIFT * shift_y
        warp = torch.stack([*x_row, *y_row], 1).view(-1, 2, 3)
        grid = (warp @ self.fields).unflatten(2, self.spec.size).permute(0, 2, 3, 1)
        return grid_sample(images - self.fill, grid, align_corners=False).add_(self.fill)
