"""Rendering of a layout in the output format of `prepare`: light ink on a black background."""

import torch
from torch import Tensor, where
from torch.nn.functional import grid_sample

from digits.handwriting.glyphs import (
    DIGIT_HEIGHT,
    LEVELS_PER_PIXEL,
    MAX_DISTANCE,
    OUTLINE_RADIUS,
    TILE_SHAPE,
)
from digits.handwriting.synthetic.bank import LINE_WIDTH, GlyphBank
from digits.handwriting.synthetic.forms import render_printed_lines
from digits.handwriting.synthetic.layout import GlyphPlacements, Layout
from digits.handwriting.synthetic.marks import add_marks
from digits.handwriting.synthetic.rng import CounterRNG
from digits.images.spec import LINE_HEIGHT

# Lines per chunk of the largest intermediate tensors. The CPU's value fits its cache.
CHUNK_SIZES = {"cpu": 16, "cuda": 1024}


def render_lines(
    bank: GlyphBank, layout: Layout, rng: CounterRNG, is_form: bool
) -> tuple[Tensor, Tensor]:
    """Return uint8 N x 1 x LINE_HEIGHT x WIDTH, and the labels. Parameters are N x 1 x 1 here."""
    device, is_blank = layout.width.device, layout.style.is_blank[..., None]
    x, y = _get_pixel_centres(LINE_WIDTH, device), _get_pixel_centres(LINE_HEIGHT, device)[:, None]

    def draw_uniform(low: float, high: float) -> Tensor:
        return rng.draw_uniform(low, high)[..., None]

    ink = _warp_ink(_render_writing(bank, layout, rng), bank, layout, rng, x, y)
    # Modulate the density to simulate varying pen pressure and gaps in strokes.
    pressure = bank.draw_smooth_noise(rng).mul_(draw_uniform(0, 0.6) ** 2)
    ink.mul_(pressure.add_(draw_uniform(0.7, 1.1)).clamp_(0.3, 1))
    bleed_density = draw_uniform(0, 0.2) * (draw_uniform(0, 1) < where(is_blank, 0.6, 0.08))
    bleed_through = ink.roll((3, 9), (1, 2)).flip(1).mul_(bleed_density * ~is_blank)
    ink.mul_(where(is_blank, bleed_density, 1)).add_(bleed_through)

    if is_form:
        layout = add_marks(ink, bank, layout, rng, x, y)
    ink = torch.maximum(ink, render_printed_lines(layout, rng, x, y, is_form))
    ink.addcmul_(bank.draw_paper(rng), draw_uniform(-0.16, 0.4).clamp(min=0) ** 2)
    ink = torch.lerp(ink, _blur_ink(ink), draw_uniform(-0.9, 1))  # Below 0, it sharpens.
    threshold = (draw_uniform(0, 1) < 0.12) * draw_uniform(0.2, 0.4)  # Simulate a binary scan.
    peak = ink.amax((1, 2), keepdim=True).clamp(min=0.55)
    ink.sub_(threshold * peak).mul_(255 * draw_uniform(0.95, 1.3) / peak / (1 - 2 * threshold))
    pixels = ink.clamp_(0, 255).mul_(x < layout.width[..., None]).to(torch.uint8)
    return pixels[:, None], layout.labels


def _get_pixel_centres(length: int, device: torch.device) -> Tensor:
    return torch.arange(length, device=device) + 0.5


def _render_writing(bank: GlyphBank, layout: Layout, rng: CounterRNG) -> Tensor:
    placements = layout.placements
    font_radius = (OUTLINE_RADIUS + rng.draw_uniform(-0.1, 0.7)) * placements.height / DIGIT_HEIGHT
    pen_radius = where(layout.style.is_typeset, font_radius, placements.pen_radius)
    placements = placements._replace(pen_radius=pen_radius)
    chunk_size = CHUNK_SIZES.get(placements.x.device.type, len(placements.x))
    chunks = zip(*(field.split(chunk_size) for field in placements), strict=True)
    ink = torch.cat([_render_glyphs(bank, GlyphPlacements(*chunk)) for chunk in chunks])
    return ink.clamp_(max=1)


def _render_glyphs(bank: GlyphBank, placements: GlyphPlacements) -> Tensor:
    """Threshold each distance field, then scale and translate it with one matrix per axis."""
    glyphs, x, y, height, stretch, pen_radius, density = placements
    scale = height / DIGIT_HEIGHT
    edge_width = (1 / scale).clamp(min=1.2)  # At least 1 output pixel, to prevent aliasing.
    gain = (1 / edge_width)[..., None, None]
    offset = (pen_radius / scale + edge_width / 2 - MAX_DISTANCE).clamp(max=0)[..., None, None]
    tiles = bank.tiles.index_select(0, glyphs.flatten()).view(*scale.shape, *TILE_SHAPE).float()
    tiles.mul_(gain / LEVELS_PER_PIXEL).add_(gain * offset).clamp_(0, 1)
    rows = _build_resampling_matrix(y, scale, TILE_SHAPE[0], LINE_HEIGHT)
    rows.mul_(density[..., None, None])
    columns = _build_resampling_matrix(x, scale * stretch, TILE_SHAPE[1], LINE_WIDTH)
    return (tiles.mT @ rows).flatten(1, 2).mT @ columns.flatten(1, 2)  # Sums over the slots.


def _build_resampling_matrix(centre: Tensor, scale: Tensor, source: int, target: int) -> Tensor:
    """Return N x slots x source x target weights that interpolate a tile linearly into a line."""
    target_centres, source_centres = (_get_pixel_centres(n, scale.device) for n in (target, source))
    source_position = (target_centres - centre[..., None]) / scale[..., None] + source / 2
    distance = (source_position[..., None, :] - source_centres[:, None]).abs_()
    return torch.sub(distance.new_ones(()), distance, out=distance).clamp_(min=0)


def _warp_ink(
    ink: Tensor, bank: GlyphBank, layout: Layout, rng: CounterRNG, x: Tensor, y: Tensor
) -> Tensor:
    """Apply slant, tilt and elastic distortion."""
    style = layout.style
    max_tilt = (0.7 * (LINE_HEIGHT + 2 - style.height) / layout.width).clamp(max=0.15)
    tilt = rng.draw_triangular(max_tilt)
    # Leave some lines undistorted, or the model would treat every straight stroke as a box.
    distortion = where(style.is_typeset, 0.1, rng.draw_uniform(-0.5, 1.1).clamp(min=0))[..., None]
    grid = ink.new_empty(len(ink), 2, LINE_HEIGHT, LINE_WIDTH)
    grid_x, grid_y = grid.unbind(1)
    torch.add(x, style.slant[..., None] * (y - LINE_HEIGHT / 2), out=grid_x)
    torch.add(y, (tilt * (x - layout.width / 2))[:, None], out=grid_y)
    for axis, side in ((grid_x, LINE_WIDTH), (grid_y, LINE_HEIGHT)):
        axis.addcmul_(bank.draw_smooth_noise(rng), distortion).mul_(2 / side).sub_(1)
    return grid_sample(ink[:, None], grid.permute(0, 2, 3, 1), align_corners=False)[:, 0]


def _blur_ink(ink: Tensor) -> Tensor:
    for axis in (1, 2):
        length, blurred = ink.shape[axis] - 1, ink / 2
        blurred.narrow(axis, 1, length).add_(ink.narrow(axis, 0, length), alpha=0.25)
        blurred.narrow(axis, 0, length).add_(ink.narrow(axis, 1, length), alpha=0.25)
        ink = blurred
    return ink
