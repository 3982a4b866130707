"""Random text and glyph positions for each line. Lengths are in output pixels."""

from typing import NamedTuple

import torch
from torch import Tensor, where

from digits.decoding import UNKNOWN
from digits.handwriting.synthetic.bank import (
    LINE_WIDTH,
    MAX_SYMBOLS,
    REAL,
    SHAPES,
    TEMPLATE,
    TYPESET,
    GlyphBank,
)
from digits.handwriting.synthetic.rng import CounterRNG
from digits.images.spec import LINE_HEIGHT

MAX_GAPS = 2  # In a line.
PATTERN_PROBABILITY = 0.36
ZERO, NINE, POINT, COMMA, MINUS, EQUALS, OTHER, GAP = map(SHAPES.index, f"09.,-={UNKNOWN} ")


class LineStyle(NamedTuple):
    """Per-line parameters. Each field is N x 1."""

    is_short: Tensor  # One or two digits, as in a grid cell.
    is_blank: Tensor  # The symbols are rendered only as bleed-through.
    is_typeset: Tensor
    has_gaps: Tensor
    height: Tensor  # Of a digit.
    baseline: Tensor
    spacing: Tensor  # In digit heights. Below 0, digits overlap.
    pitch: Tensor  # The cell width of a comb field, or 0 if there is none.
    pen_radius: Tensor
    slant: Tensor
    jitter: Tensor


class GlyphPlacements(NamedTuple):
    """Per-glyph parameters. Each field is N x slots."""

    glyphs: Tensor
    x: Tensor  # Of the centre.
    y: Tensor
    height: Tensor  # Of a digit at this glyph's size.
    stretch: Tensor  # Horizontal scale relative to the glyph's own aspect ratio.
    pen_radius: Tensor
    density: Tensor  # 0 for an empty slot.


class Layout(NamedTuple):
    style: LineStyle
    placements: GlyphPlacements
    left: Tensor  # The x at which the writing starts.
    right: Tensor  # The x at which the writing ends.
    width: Tensor  # Of the image, without padding.
    labels: Tensor  # N x 2 SLOTS: indices into SHAPES, interspersed with blanks.


def draw_layout(bank: GlyphBank, rng: CounterRNG, with_unknown: bool, is_form: bool) -> Layout:
    style = _draw_style(rng)
    slot, is_comb = torch.arange(MAX_SYMBOLS, device=style.height.device), style.pitch > 0
    symbols, count = _draw_symbols(rng, style, slot, with_unknown)
    if is_form:
        symbols, count = _draw_patterns(bank, rng, symbols, count)
    glyphs = _draw_glyphs(bank, rng, symbols, style)
    y, height, stretch = _draw_sizes(rng, symbols, style, slot)
    if is_form:  # A point may be raised, and a dash that stands for no value may be long.
        is_raised = (symbols == POINT) & rng.draw_bernoulli(0.4)
        y = y - is_raised * rng.draw_uniform(0.15, 0.7) * style.height
        stretch = stretch * where(
            (symbols == MINUS) & (count == 1), rng.draw_log_uniform(1, 2.5), 1
        )
    natural_width = bank.widths[glyphs] * height
    stretch = where(is_comb, stretch.minimum(0.7 * style.pitch / (natural_width + 0.1)), stretch)
    glyph_width = natural_width * stretch + 1.5 * style.pen_radius
    space_before, is_gap = _draw_spaces(rng, symbols, glyph_width, style, slot)

    # In a comb each symbol has a cell, and an empty cell is a gap.
    left, margin = _draw_margins(rng, style).split(1, 1)
    overhang = 0.3 * style.slant.abs() * style.height
    cell_ends = left + style.pitch * (slot + is_gap.cumsum(1) + 1)
    ends = where(is_comb, cell_ends, left + overhang + (space_before + glyph_width).cumsum(1))
    cell_offset = style.pitch / 2 + rng.draw_triangular(0.5, MAX_SYMBOLS) * (
        style.pitch - glyph_width
    )
    x = ends - where(is_comb, cell_offset, glyph_width / 2)
    is_visible = ((slot < count) & (ends + overhang < LINE_WIDTH - 1)).cummin(1).values
    right = (is_visible * ends).amax(1, keepdim=True) + overhang
    width = (right + margin).clamp(max=LINE_WIDTH)

    radius_jitter = rng.draw_log_uniform(0.87, 1.15, MAX_SYMBOLS) ** (
        1 + 2 * rng.draw_bernoulli(0.25)
    )
    radius = style.pen_radius * radius_jitter
    radius = where(symbols == POINT, radius.clamp(min=0.8) * rng.draw_log_uniform(1, 1.6), radius)
    if is_form:
        radius = where(
            (symbols == POINT) & rng.draw_bernoulli(0.3), style.pen_radius.clamp(min=0.65), radius
        )
    max_fading = rng.draw_bernoulli(0.3) * rng.draw_uniform(0.3, 0.9)
    density = 1 - max_fading * rng.draw_uniform(0, 1, MAX_SYMBOLS) ** 2
    writing = GlyphPlacements(glyphs, x, y, height, stretch, radius, is_visible * density)
    pairs = zip(writing, _draw_distractors(bank, rng, style, width), strict=True)
    # A trailing double dash is labelled like a single dash. Elsewhere it is an unknown symbol.
    is_last = slot + 1 == is_visible.sum(1, keepdim=True)
    symbols = where(symbols == EQUALS, where(is_last, MINUS, OTHER), symbols)
    labels = torch.stack([is_gap * GAP, symbols], 2) * (is_visible & ~style.is_blank)[..., None]
    placements = GlyphPlacements(*(torch.cat(pair, 1) for pair in pairs))
    return Layout(style, placements, left, right, width, labels.flatten(1))


def _draw_style(rng: CounterRNG) -> LineStyle:
    is_short = rng.draw_bernoulli(0.2)
    is_comb, has_gaps = ~is_short & rng.draw_bernoulli(0.12), ~is_short & rng.draw_bernoulli(0.14)
    is_spaced = ~is_comb & rng.draw_bernoulli(0.18)
    is_typeset = rng.draw_bernoulli(where(is_short, 0.15, 0.04))
    is_sparse = is_comb | is_spaced | has_gaps
    height_fraction = where(is_sparse, rng.draw_uniform(0.42, 0.85), rng.draw_uniform(0.58, 0.92))
    height = LINE_HEIGHT * where(is_short, rng.draw_uniform(0.45, 0.98), height_fraction)
    spacing = where(is_spaced, rng.draw_uniform(0.3, 1.2), rng.draw_uniform(-0.17, 0.35))
    pen_radius = rng.draw_log_uniform(0.42, 1.5) * where(is_short, rng.draw_log_uniform(1, 1.7), 1)
    pen_radius *= (height / 24).sqrt()
    is_upright = is_typeset | is_comb | rng.draw_bernoulli(0.35)
    return LineStyle(
        is_short=is_short,
        is_blank=rng.draw_bernoulli(where(is_short, 0.12, 0.025)),
        is_typeset=is_typeset,
        has_gaps=has_gaps,
        height=height,
        baseline=LINE_HEIGHT - (LINE_HEIGHT - height) * (0.5 + rng.draw_triangular(0.45)),
        spacing=where(is_typeset, spacing.clamp(min=0.12), spacing),
        pitch=is_comb * height * rng.draw_uniform(0.95, 1.9),
        pen_radius=pen_radius,
        slant=where(is_upright, rng.draw_triangular(0.15), rng.draw_uniform(-0.25, 0.55)),
        jitter=where(is_typeset, 0.1, rng.draw_uniform(0.15, 1.3)),
    )


def _is_punctuation(symbols: Tensor) -> Tensor:
    return (symbols >= POINT) & (symbols <= EQUALS)


def _draw_symbols(
    rng: CounterRNG, style: LineStyle, slot: Tensor, with_unknown: bool
) -> tuple[Tensor, Tensor]:
    """Return a symbol for every slot, and the number of slots to use."""
    count = where(
        style.is_short, 1 + rng.draw_bernoulli(0.4).long(), 3 + rng.draw_index(MAX_SYMBOLS + 2)
    )
    symbols = ZERO + rng.draw_index(10, MAX_SYMBOLS)
    symbols = where(rng.draw_bernoulli(0.06, MAX_SYMBOLS), symbols.roll(1, 1), symbols)
    is_trailing_zero = rng.draw_bernoulli(0.15) & (slot > rng.draw_index(4))  # A round amount.
    symbols = where(is_trailing_zero, ZERO, symbols)

    is_at_end = (slot == 0) | (slot + 1 == count)  # Here a 1 resembles the side of a box.
    symbols = where(is_at_end & rng.draw_bernoulli(0.06), ZERO + 1, symbols)

    selector, is_last = rng.draw_uniform(0, 1, MAX_SYMBOLS), slot + 1 == count
    double_dash = EQUALS if with_unknown else MINUS
    dash = where(selector > where(is_last, 0.88, 0.99), double_dash, MINUS)
    punctuation = where(selector < 0.55, POINT, where(selector < 0.78, COMMA, dash))
    is_punctuation = rng.draw_bernoulli(0.55) & rng.draw_bernoulli(0.25, MAX_SYMBOLS)
    is_punctuation &= (slot > 0) & ~style.is_short
    is_punctuation &= ~is_punctuation.roll(1, 1) | rng.draw_bernoulli(0.1, MAX_SYMBOLS)
    is_signed = (slot == 0) & (count > 1) & rng.draw_bernoulli(0.1) & ~is_punctuation[:, 1:2]
    sign = where(selector < 0.1, POINT, where(selector < 0.95, MINUS, double_dash))
    symbols = where(is_signed, sign, where(is_punctuation, punctuation, symbols))
    is_other = rng.draw_bernoulli(0.04 if with_unknown else 0)
    is_other = is_other & rng.draw_bernoulli(rng.draw_uniform(0.2, 0.8), MAX_SYMBOLS)
    return where(is_other, OTHER, symbols), count


def _draw_patterns(
    bank: GlyphBank, rng: CounterRNG, symbols: Tensor, count: Tensor
) -> tuple[Tensor, Tensor]:
    """Replace some of the lines by dates, amounts and other values that follow a pattern."""
    is_replaced, index = rng.draw_bernoulli(PATTERN_PROBABILITY), rng.draw_index(len(bank.patterns))
    pattern = bank.patterns[index[:, 0]]
    filled = where(pattern > 0, pattern, ZERO + rng.draw_index(10, MAX_SYMBOLS))
    return where(is_replaced, filled, symbols), where(
        is_replaced, bank.pattern_lengths[index], count
    )


def _draw_glyphs(bank: GlyphBank, rng: CounterRNG, symbols: Tensor, style: LineStyle) -> Tensor:
    is_real = (symbols <= NINE) & rng.draw_bernoulli(0.48 + rng.draw_triangular(0.5), MAX_SYMBOLS)
    is_typeset = style.is_typeset | ((symbols == OTHER) & rng.draw_bernoulli(0.4, MAX_SYMBOLS))
    origins = where(is_typeset, TYPESET, where(is_real, REAL, TEMPLATE))
    return bank.draw_glyph_indices(origins, symbols, rng)


def _draw_sizes(
    rng: CounterRNG, symbols: Tensor, style: LineStyle, slot: Tensor
) -> tuple[Tensor, ...]:
    """Return each glyph's y, height and stretch."""
    size, stretch = (
        (rng.draw_triangular(0.25, MAX_SYMBOLS) * style.jitter).exp() for _ in range(2)
    )
    # Some writers shrink zeros, and some shrink every digit after the first.
    is_small = ((symbols == ZERO) & rng.draw_bernoulli(0.2)) | rng.draw_bernoulli(0.05)
    is_small = ((is_small & (slot > 0)) | rng.draw_bernoulli(0.02, MAX_SYMBOLS)) & ~style.is_typeset
    size = where(is_small, rng.draw_uniform(0.45, 0.8) * size.sqrt(), size)
    stretch = stretch * rng.draw_log_uniform(0.7, 1.85) * where(is_small, 1.2, 1)
    height = (style.height * where(_is_punctuation(symbols), 1, size)).clamp(max=LINE_HEIGHT - 1)
    # A small glyph may be raised above the baseline.
    baseline_offset = (style.height - height) * rng.draw_uniform(0, 0.8)
    y_jitter = rng.draw_triangular(0.14, MAX_SYMBOLS) * style.jitter * style.height
    max_bottom = LINE_HEIGHT + where(_is_punctuation(symbols), -1, 1)
    bottom = (style.baseline - baseline_offset + y_jitter).clamp(height - 1, max_bottom)
    return bottom - height / 2, height, stretch


def _draw_spaces(
    rng: CounterRNG, symbols: Tensor, glyph_width: Tensor, style: LineStyle, slot: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the space before each symbol, and whether it is a gap between two numbers."""
    space_jitter = (0.2 + 0.6 * style.spacing.clamp(min=0)) * style.jitter
    space = style.spacing + rng.draw_triangular(space_jitter, MAX_SYMBOLS)
    # Occasionally add a thousands separator's space.
    space += rng.draw_bernoulli(0.04, MAX_SYMBOLS) * rng.draw_uniform(0.1, 0.7)
    is_punctuation = _is_punctuation(symbols)
    space = where(is_punctuation | is_punctuation.roll(1, 1), 0.7 * space, space)
    # A narrow glyph must not overlap its neighbour, which would hide it.
    is_narrow = is_punctuation | (glyph_width < 0.3 * style.height)
    space = space.maximum(where(is_narrow | is_narrow.roll(1, 1), 0.13, -0.22)).clamp(max=1.4)

    is_gap = style.has_gaps & (slot > 0) & rng.draw_bernoulli(0.25, MAX_SYMBOLS)
    is_gap &= (~is_punctuation | (symbols == MINUS)) & (symbols.roll(1, 1) != MINUS)
    is_gap &= (symbols <= OTHER) & (symbols.roll(1, 1) <= OTHER)
    is_gap &= is_gap.cumsum(1) <= MAX_GAPS
    gap = 1.5 * style.spacing.clamp(min=0.1) + rng.draw_uniform(1.45, 2.8)
    return where(is_gap, gap, space) * (slot > 0) * style.height, is_gap


def _draw_margins(rng: CounterRNG, style: LineStyle) -> Tensor:
    """Return N x 2: the left and right margins."""
    vertical_margin = LINE_HEIGHT - style.height
    margins = 0.8 * style.height * rng.draw_uniform(0, 1, 2) ** 2
    is_cell = style.is_short & (vertical_margin > 10)
    margins += is_cell * 0.35 * vertical_margin  # A cell is approximately square.
    return 0.7 + where(style.pitch > 0, margins / 2, margins)


def _draw_distractors(
    bank: GlyphBank, rng: CounterRNG, style: LineStyle, width: Tensor
) -> GlyphPlacements:
    """Return a clipped digit from an adjacent line, and a dot too high to be a decimal point."""
    neighbour = ZERO + rng.draw_index(10)
    shapes = torch.cat([neighbour, torch.full_like(neighbour, POINT)], 1)
    glyphs = bank.draw_glyph_indices(TEMPLATE, shapes, rng)
    offset = style.height * rng.draw_uniform(0.3, 0.5)
    neighbour_y = where(rng.draw_bernoulli(0.6), -offset, LINE_HEIGHT + offset)
    dot_y = style.baseline - style.height * rng.draw_uniform(1.15, 1.7)
    x, y = rng.draw_uniform(0, width, 2), torch.cat([neighbour_y, dot_y], 1)
    height, pen_radius = style.height.expand_as(x), style.pen_radius.expand_as(x)
    density = rng.draw_bernoulli(0.12, 2).float()
    return GlyphPlacements(glyphs, x, y, height, torch.ones_like(x), pen_radius, density)
