"""What else is on a form: underlines, fillers, strikes, circles, margins and inverted writing."""

from itertools import accumulate

import torch
from torch import Tensor, where

from digits.handwriting.synthetic.bank import LINE_WIDTH, GlyphBank
from digits.handwriting.synthetic.layout import OTHER, Layout
from digits.handwriting.synthetic.rng import CounterRNG
from digits.images.spec import LINE_HEIGHT
from digits.transforms.base import select_rows

# A line has at most one of these, with this probability.
PROBABILITIES = {"underline": 0.08, "filler": 0.05, "strike": 0.025, "circle": 0.04}
PROBABILITIES |= {"margin": 0.03, "erasure": 0.05, "inversion": 0.012}


def add_marks(
    ink: Tensor, bank: GlyphBank, layout: Layout, rng: CounterRNG, x: Tensor, y: Tensor
) -> Layout:
    """Draw on N x H x W `ink` in place. Return the layout with the width and labels that result."""
    style, left, right = layout.style, layout.left, layout.right
    selector, ends = rng.draw_uniform(0, 1), accumulate(PROBABILITIES.values())
    is_kind = {
        name: (end - probability <= selector) & (selector < end)
        for (name, probability), end in zip(PROBABILITIES.items(), ends, strict=True)
    }
    is_filler = is_kind["filler"] & (right + 2.2 * style.height < LINE_WIDTH)
    filler_end = (right + style.height * rng.draw_uniform(2, 5)).clamp(max=LINE_WIDTH)
    width = where(is_filler, filler_end.maximum(layout.width), layout.width)
    is_strike = is_kind["strike"] & ~style.is_blank

    # One stroke, as a height for each column. A strike may spare the symbols after it.
    strike_end = where(
        rng.draw_bernoulli(0.7), right + 3, rng.draw_uniform((left + right) / 2, right)
    )
    start = where(
        is_filler, right + rng.draw_uniform(1, 6), left + rng.draw_triangular(5) * ~is_strike - 2
    )
    end = where(is_filler, filler_end, where(is_strike, strike_end, right + rng.draw_triangular(8)))
    level = where(rng.draw_bernoulli(0.7), rng.draw_uniform(-0.3, 0), rng.draw_uniform(1.08, 1.4))
    level = where(
        is_filler, rng.draw_uniform(0, 0.7), where(is_strike, rng.draw_uniform(0.3, 0.7), level)
    )
    slope = rng.draw_triangular(
        where(is_strike, 0.7, 0.25) * style.height / (end - start).clamp(min=16)
    )
    heights = style.baseline - level * style.height + slope * (x - (start + end) / 2)
    heights = heights + rng.draw_uniform(0, 0.8) * (x * rng.draw_uniform(0, 0.4)).sin()
    radius = style.pen_radius * rng.draw_log_uniform(0.8, 1.4) ** where(is_kind["underline"], 3, 1)
    is_drawn = is_kind["underline"] | is_filler | is_strike
    density = is_drawn * ((start < x) & (x < end)) * rng.draw_uniform(0.6, 1)
    rows = select_rows(is_drawn[:, 0])
    stroke = (radius[rows, None] + 0.5 - (y - heights[rows, None]).abs()).clamp_(0, 1)
    ink[rows] = ink[rows].maximum(stroke * density[rows, None])

    _draw_circles(ink, layout, is_kind["circle"] & style.is_short, rng, x, y)
    _draw_margins(ink, layout, is_kind["margin"], rng, x, y)
    # Removing a rule from a page can take a band out of the strokes that lay on it.
    band = style.baseline - rng.draw_uniform(-0.05, 0.25) * style.height
    is_erased = is_kind["erasure"] & ((y[:, 0] - band).abs() < rng.draw_uniform(0.5, 1.3))
    ink.mul_(~is_erased[..., None])

    labels = layout.labels.unflatten(1, (-1, 2))  # For each slot, any gap and then its symbol.
    is_struck = is_strike & (layout.placements.x[:, : labels.shape[1]] < end) & (labels[..., 1] > 0)
    labels = torch.stack([labels[..., 0], where(is_struck, OTHER, labels[..., 1])], 2).flatten(1)
    rows = select_rows(is_kind["inversion"][:, 0])
    columns = (width[rows] - x).long().clamp(0, LINE_WIDTH - 1)[:, None].expand(-1, LINE_HEIGHT, -1)
    ink[rows] = where(
        is_kind["inversion"][rows, None], ink[rows].flip(1).gather(2, columns), ink[rows]
    )
    labels = where(is_kind["inversion"], bank.inverted_shapes[labels.flip(1)], labels)
    return layout._replace(width=width, labels=labels)


def _draw_circles(
    ink: Tensor, layout: Layout, is_circled: Tensor, rng: CounterRNG, x: Tensor, y: Tensor
) -> None:
    style, rows = layout.style, select_rows(is_circled[:, 0])
    x_radius = ((layout.right - layout.left) / 2 + 2) * rng.draw_uniform(1.15, 1.5)
    y_radius = style.height * rng.draw_uniform(0.68, 0.9)
    x_radius = x_radius.maximum(0.8 * y_radius)
    u = ((x - (layout.left + layout.right) / 2) / x_radius)[rows, None]
    v = ((y[:, 0] - style.baseline + style.height / 2) / y_radius)[rows, :, None]
    distance = ((u * u + v * v).sqrt() - 1).abs() * y_radius[rows, None]
    circle = (style.pen_radius[rows, None] + 0.5 - distance).clamp_(0, 1)
    ink[rows] = ink[rows].maximum(circle * is_circled[rows, None])


def _draw_margins(
    ink: Tensor, layout: Layout, has_margin: Tensor, rng: CounterRNG, x: Tensor, y: Tensor
) -> None:
    """The black edges of a scan, or of a crop that was rotated."""
    style, rows = layout.style, select_rows(has_margin[:, 0])
    left, top, right, bottom = (rng.draw_uniform(-1, 1, 4) * has_margin).split(1, 1)
    is_side = (x < left * (layout.left - 2)) & (left > 0)
    is_side |= (layout.width - x < right * (layout.width - layout.right - 2)) & (right > 0)
    is_end = (y[:, 0] < top * (style.baseline - style.height - 1)) & (top > 0)
    is_end |= (LINE_HEIGHT - y[:, 0] < bottom * (LINE_HEIGHT - style.baseline - 1)) & (bottom > 0)
    ink[rows] = ink[rows].maximum((is_side[rows, None] | is_end[rows, :, None]).float())
