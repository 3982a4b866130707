"""Rendering of a form's printed lines: ruling, box sides and comb dividers."""

import math

import torch
from torch import Tensor, where

from digits.handwriting.synthetic.bank import LINE_WIDTH
from digits.handwriting.synthetic.layout import Layout
from digits.handwriting.synthetic.rng import CounterRNG
from digits.images.spec import LINE_HEIGHT


def render_printed_lines(
    layout: Layout, rng: CounterRNG, x: Tensor, y: Tensor, is_form: bool
) -> Tensor:
    """Return N x H x W densities. `x` and `y` are the column and row coordinates."""
    style, width = layout.style, layout.width
    top, has_comb = style.baseline - style.height, (style.pitch > 0) & rng.draw_bernoulli(0.85)
    is_boxed = has_comb | rng.draw_bernoulli(where(LINE_HEIGHT - style.height > 9, 0.4, 0.08))
    thickness, tilt = rng.draw_log_uniform(0.35, 1.6), rng.draw_triangular(0.04)

    def render_line(distance: Tensor, is_present: Tensor) -> Tensor:
        radius = (thickness * rng.draw_log_uniform(0.7, 1.4) + 0.5)[..., None]
        density = (is_present * rng.draw_uniform(0.25, 1.2))[..., None]
        return torch.sub(radius, distance.abs_(), out=distance).clamp_(0, 1).mul_(density)

    rise = tilt * (x - width / 2) * (LINE_HEIGHT / width).clamp(max=1).sqrt()
    is_anywhere = rng.draw_bernoulli(0.06)
    upper_y = where(is_anywhere, rng.draw_uniform(0, LINE_HEIGHT), rng.draw_uniform(-1, top))
    lower_y = rng.draw_uniform(style.baseline - 0.12 * style.height, LINE_HEIGHT + 1)
    has_upper = rng.draw_bernoulli(where(is_boxed, 0.6, 0.1))
    has_lower = rng.draw_bernoulli(where(is_boxed, 0.7, 0.3))
    horizontal = torch.maximum(
        render_line(y + (rise - upper_y)[:, None], has_upper),
        render_line(y + (rise - lower_y)[:, None], has_lower),
    )

    if is_form:  # Some rules are dotted or dashed.
        phase = x * (2 * math.pi) / rng.draw_log_uniform(2.6, 11) + rng.draw_uniform(0, 2 * math.pi)
        dots = (1.5 * phase.sin() + rng.draw_uniform(-0.3, 1.2)).clamp_(0, 1)
        horizontal *= where(rng.draw_bernoulli(0.4), dots, 1)[:, None]

    # Each pixel depends only on the nearest vertical line.
    # Keep box sides near the borders of a blank image, where a central line would be a 1.
    max_inset = where(style.is_blank, 0.2 * width, width)
    left_x = rng.draw_uniform(-1, max_inset.minimum(layout.left - 2.5))
    left_x = where(rng.draw_bernoulli(0.55) & (layout.left > 2), left_x, -LINE_WIDTH)
    right_x = rng.draw_uniform((width - max_inset).maximum(layout.right + 2.5), width + 1)
    right_x = where(rng.draw_bernoulli(0.55) & (width > layout.right + 2), right_x, 2 * LINE_WIDTH)
    cell = ((x - layout.left) / style.pitch.clamp(min=1)).round()
    side_x = where(x < width / 2, left_x, right_x)
    nearest_x = where(has_comb, layout.left + cell * style.pitch, side_x)
    shear = 1.5 * tilt[..., None] * (y - LINE_HEIGHT / 2)
    # A box side ends at a horizontal line or at the border, because a free end implies a 1.
    start = where(has_upper & rng.draw_bernoulli(0.6), upper_y.minimum(top - 2), 0)
    has_ticks = has_comb & rng.draw_bernoulli(0.3)
    start = where(has_ticks, lower_y - style.height * rng.draw_uniform(0.2, 0.6), start)
    ends_at_lower = has_lower & rng.draw_bernoulli(0.6)
    end = where(ends_at_lower, lower_y.maximum(style.baseline + 2), LINE_HEIGHT)
    has_sides = has_comb | (is_boxed & (style.height < LINE_HEIGHT - 5))
    is_in_span = (y > start[..., None]) & (y < end[..., None])
    vertical = render_line((x - nearest_x)[:, None] - shear, has_sides).mul_(is_in_span)
    return torch.maximum(horizontal, vertical)
