"""Augmentations for handwriting: stroke thickness, and flourishes that MNIST mostly lacks.

A 1 gets a flag and sometimes a foot, a 6 a roof, a 7 a bar, and a 9 a tail that curls left.
Points are complex numbers, x + iy in pixels, with y growing downwards.
"""

import torch
from torch import Tensor

from digits.transforms.base import BatchTransform, TransformContext, TransformState, select_rows
from digits.transforms.geometric import GeometricTransform

Strokes = list[tuple[Tensor, Tensor]]


def _locate_ink(images: Tensor, depth: Tensor | float) -> Tensor:
    """The middle of the ink in the row that lies `depth` (0 to 1) of the way down each digit."""
    inked = (images.amax(2) > 0.5).float()
    top, bottom = inked.argmax(1), 27 - inked.flip(1).argmax(1)
    y = (top + (bottom - top) * depth).round()
    row = images[torch.arange(len(images), device=images.device), y.long()]
    x = (row * torch.arange(28, device=images.device)).sum(1) / row.sum(1).clamp(min=1e-3)
    return torch.complex(x, y)


def _extend_one(images: Tensor, draws: Tensor) -> Strokes:
    length, angle, foot, reach = draws.unbind(1)
    top, bottom = _locate_ink(images, 0.03), _locate_ink(images, 0.97)
    # A longer flag has a smaller angle to the stem, or the digit would look like a 7.
    flag = (bottom - top) * torch.polar(0.25 + 0.55 * length, 0.35 + angle * (0.75 - 0.3 * length))
    half_foot = (foot < 0.3) * (3 + 5 * reach)
    return [(top, top + flag * (foot > 0.04)), (bottom - half_foot, bottom + half_foot)]


def _extend_six(images: Tensor, draws: Tensor) -> Strokes:
    length, tilt, curl, drop = draws.unbind(1)
    top = _locate_ink(images, 0.03)
    reach = (23 - top.real).clamp(0, 9)  # A slanted 6 has no room for more.
    elbow = top + torch.polar(reach * (0.5 + 0.5 * length), 0.35 * tilt - 0.15)
    return [(top, elbow), (elbow, elbow + torch.polar(2 * curl, drop))]


def _extend_seven(images: Tensor, draws: Tensor) -> Strokes:
    depth, tilt, left, right = draws.unbind(1)
    middle = _locate_ink(images, 0.45 + 0.17 * depth)
    along = torch.polar(torch.ones_like(tilt), 0.1 - 0.35 * tilt)
    return [(middle - along * (2.5 + 3.5 * left), middle + along * (2.5 + 3.5 * right))]


def _extend_nine(images: Tensor, draws: Tensor) -> Strokes:
    length, dip, curl, rise = draws.unbind(1)
    bottom = _locate_ink(images, 0.97)
    knee = bottom - torch.polar(3 + 3 * length, -0.4 * dip)
    return [(bottom, knee), (knee, knee - torch.polar(1.5 + 3 * curl, 0.1 + 1.1 * rise))]


STYLES = {"1": _extend_one, "6": _extend_six, "7": _extend_seven, "9": _extend_nine}


class Flourish(GeometricTransform):
    """Adds strokes to a fraction of the digits, and restores their centre of mass."""

    draw_group, draw_count = "flourish", 6

    def __init__(self, strength: float, context: TransformContext) -> None:
        super().__init__(strength, context)
        self.styles = {n: STYLES[name] for n, name in enumerate(context.classes) if name in STYLES}

    @classmethod
    def is_applicable(cls, context: TransformContext) -> bool:
        return context.spec.is_mnist_form and bool(STYLES.keys() & set(context.classes))

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        images, axis = state.images[:, 0], torch.arange(28.0, device=draws.device)
        for label, create_strokes in self.styles.items():
            is_selected = (state.labels == label) & (draws[:, 0] < self.strength)
            rows = select_rows(is_selected)
            before, radius = images[rows], 1.3 + 0.5 * draws[rows, 1, None, None]
            after = _draw_strokes(before, create_strokes(before, draws[rows, 2:]), radius, axis)
            after = torch.where(is_selected[rows, None, None], after, before)
            offset = _compute_centroid(after, axis) - _compute_centroid(before, axis)
            state.warp[rows, :, 2] += offset * self.pixel_size
            images[rows] = after


class Thickness(BatchTransform):
    """A stroke's edge is a ramp: an offset thins the stroke, and a gain thickens it."""

    draw_group, draw_count = "thickness", 1

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        change = (2 * draws[:, :, None, None] - 1) * self.strength
        state.images.sub_(change.clamp(min=0)).div_(1 - change.abs()).clamp_(0, 1)


def _draw_strokes(images: Tensor, strokes: Strokes, radius: Tensor, axis: Tensor) -> Tensor:
    for start, end in strokes:
        start, line = start[:, None, None], (end - start)[:, None, None]
        dx, dy = axis - start.real, axis[:, None] - start.imag
        length_squared = line.real**2 + line.imag**2 + 1e-6
        along = ((dx * line.real + dy * line.imag) / length_squared).clamp_(0, 1)
        distance = ((dx - along * line.real) ** 2 + (dy - along * line.imag) ** 2).sqrt_()
        images = torch.maximum(images, (radius - distance).clamp_(0, 1))
    return images


def _compute_centroid(images: Tensor, axis: Tensor) -> Tensor:
    moments = torch.stack([images.sum(1) @ axis, images.sum(2) @ axis], 1)
    return moments / images.sum((1, 2)).clamp(min=1e-3)[:, None]
