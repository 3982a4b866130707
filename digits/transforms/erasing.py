"""Random erasing (Zhong et al., 2020), and the rectangles that it shares with CutMix."""

import math

import torch
from torch import Tensor

from digits.images.spec import InputSpec
from digits.transforms.base import BatchTransform, TransformContext, TransformState

MIN_AREA, MAX_AREA, MAX_LOG_ASPECT = 0.02, 1 / 3, math.log(1 / 0.3)  # As in timm.


class Erase(BatchTransform):
    """With probability `strength`, fills one rectangle with the background colour."""

    draw_group, draw_count = "erase", 5

    def __init__(self, strength: float, context: TransformContext) -> None:
        super().__init__(strength, context)
        self.size = torch.tensor(context.spec.size, device=context.device)
        self.fill = create_fill_color(context.spec, context.device)

    def __call__(self, state: TransformState, draws: Tensor) -> None:
        area = (MIN_AREA + draws[:, 1] * (MAX_AREA - MIN_AREA)) * math.prod(self.spec.size)
        aspect = ((2 * draws[:, 2] - 1) * MAX_LOG_ASPECT).exp()
        sides = torch.stack([area * aspect, area / aspect], 1).sqrt().round().minimum(self.size)
        start = (draws[:, 3:] * (self.size - sides + 1)).floor()
        end = start + sides * (draws[:, :1] < self.strength)
        state.images = torch.where(draw_boxes(start, end, self.spec.size), self.fill, state.images)


def create_fill_color(spec: InputSpec, device: torch.device) -> Tensor:
    """C x 1 x 1: black behind ink, and otherwise the colour that standardizes to zero."""
    mean = spec.mean if len(spec.mean) == spec.channels else (0.5,)
    return torch.tensor((0.0,) if spec.is_ink else mean, device=device)[:, None, None]


def draw_boxes(start: Tensor, end: Tensor, size: tuple[int, int]) -> Tensor:
    """An N x 1 x H x W mask, from the N x 2 rows and columns at which the boxes start and end."""
    rows, columns = (
        (start[:, axis, None] <= positions) & (positions < end[:, axis, None])
        for axis, positions in enumerate(torch.arange(side, device=start.device) for side in size)
    )
    return rows[:, None, :, None] & columns[:, None, None, :]
