"""Glyphs for synthetic lines, from MNIST digits, stroke templates and fonts.

Each is stored as a distance field, so that it can be rendered at any stroke width.
"""

import re
import string
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from digits.decoding import UNKNOWN

TILE_SHAPE = (44, 48)  # Height and width in pixels.
DIGIT_HEIGHT = 28  # In a tile's pixels.
# A tile stores (MAX_DISTANCE - distance) * LEVELS_PER_PIXEL, so 0 is far from any stroke.
MAX_DISTANCE, LEVELS_PER_PIXEL = 5, 32
MAX_GLYPH_WIDTH = TILE_SHAPE[1] - 2 * MAX_DISTANCE
OUTLINE_RADIUS = 1.3  # The pen radius that reproduces a filled shape's original outline.
CURVE_POINTS = 6  # Spline samples between two control points.
FONTS = (  # Bundled with matplotlib.
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic"),
    *("DejaVuSansMono", "STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic"),
    *("cmr10", "cmb10", "cmss10", "cmtt10", "cmti10"),
)
HOMOGLYPHS = {"l": "1"}  # In sans-serif fonts.
NON_DIGIT_CHARACTERS = "".join(
    sorted(set(string.ascii_letters + "$%&#+*@()") - set("BCDGIJOPQSTZbcghijlopqstuyz"))
)


class Glyphs(NamedTuple):
    tiles: np.ndarray  # uint8, N x TILE_SHAPE. Each glyph is centred horizontally.
    widths: np.ndarray  # As a fraction of DIGIT_HEIGHT.
    symbols: np.ndarray


def trace_glyphs(pixels: np.ndarray, symbols: np.ndarray, skeletonize: bool) -> Glyphs:
    """Convert digits in MNIST's frame to centre lines if `skeletonize`, else to filled shapes."""
    masks, widths = np.zeros((len(pixels), *TILE_SHAPE), np.uint8), np.zeros(len(pixels))
    for index, image in enumerate(pixels):
        left, top, width, height = cv2.boundingRect((image > 100).view(np.uint8))
        # Measure the centre line, which is one stroke width (2 pixels) smaller than the ink.
        scale = min(DIGIT_HEIGHT / max(height - 2, 1), MAX_GLYPH_WIDTH / max(width, 1))
        x = (TILE_SHAPE[1] - scale * (2 * left + width)) / 2
        y = (TILE_SHAPE[0] - scale * (2 * top + height)) / 2
        matrix = np.array([[scale, 0, x + (scale - 1) / 2], [0, scale, y + (scale - 1) / 2]])
        masks[index] = cv2.warpAffine(image, matrix, TILE_SHAPE[::-1]) > 120
        widths[index] = max(width - 2, 0) * scale / DIGIT_HEIGHT
    tiles = _encode_skeletons(_thin_masks(masks)) if skeletonize else _encode_shapes(masks)
    return Glyphs(tiles, widths, symbols)


def generate_glyphs(
    symbol: str, styles: Sequence[str], count: int, rng: np.random.RandomState
) -> Glyphs:
    """Return about `count` random variants of `symbol`, divided equally among `styles`."""
    masks, widths = [], []
    for style in styles:
        strokes, width = _perturb_strokes(style, -(-count // len(styles)), symbol, rng)
        centre = (np.array(TILE_SHAPE[::-1]) - 1) / 2
        curves = [
            (16 * (_interpolate_spline(each) * DIGIT_HEIGHT + centre)).astype(np.int32)
            for each in strokes
        ]
        for lines in zip(*curves, strict=True):
            masks.append(cv2.polylines(np.zeros(TILE_SHAPE, np.uint8), lines, False, 1, shift=4))
        widths.append(width)
    tiles = _encode_skeletons(np.stack(masks))
    return Glyphs(tiles, np.concatenate(widths), np.full(len(masks), symbol))


def typeset_glyphs(known: Collection[str]) -> Glyphs:
    """A character that is not among the `known` symbols is an unknown mark."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    masks, widths, symbols, scale = [], [], [], 3
    for name in FONTS:
        path = Path(spec.origin).parent / f"mpl-data/fonts/ttf/{name}.ttf"
        _, top, _, bottom = ImageFont.truetype(path, 100).getbbox("8")
        font = ImageFont.truetype(path, 100 * scale * (DIGIT_HEIGHT + 2) / (bottom - top))
        homoglyphs = "".join(HOMOGLYPHS) if "Sans" in name else ""
        characters = string.digits + ".,-=" + NON_DIGIT_CHARACTERS + homoglyphs
        if name.startswith("DejaVu"):  # The others lack some symbols.
            characters += "".join(each for each in known if each not in characters + UNKNOWN)
        for character in characters:
            image = Image.new("L", (scale * TILE_SHAPE[1], scale * TILE_SHAPE[0]))
            anchor = image.width / 2, (image.height + scale * (DIGIT_HEIGHT + 1)) / 2
            ImageDraw.Draw(image).text(anchor, character, 255, font, "ms")
            masks.append((np.asarray(image) > 127).view(np.uint8))
            widths.append(cv2.boundingRect(masks[-1])[2] / scale / DIGIT_HEIGHT)
            is_known = character in known and (name, character) != ("cmti10", "$")  # That is a £.
            symbols.append(character if is_known else HOMOGLYPHS.get(character, UNKNOWN))
    return Glyphs(_encode_shapes(np.stack(masks), scale), np.array(widths), np.array(symbols))


def _perturb_strokes(
    style: str, count: int, symbol: str, rng: np.random.RandomState
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each stroke's count x P x 2 points, in digit heights from the centre, and widths."""
    strokes, bounded_points = [], []
    warp = rng.normal(0, 1, (count, 5, 2)) * np.array([0.1, 0.09, 0.16, 0.2, 0.14])[:, None]
    jitter = rng.uniform(0, 0.015 if symbol in ".," else 0.035, (count, 1, 1))
    warp *= rng.uniform(0.3, 1.5, (count, 1, 1))
    for text in style.split(";"):
        matches = re.findall(r"([-\d.]+),([-\d.]+)(!?)", text)
        points = (np.array([each[:2] for each in matches], float) - (3, 5)) / 10
        if symbol not in ".,":
            x, y = points.T
            points = points + np.stack([x, y, x * x, x * y, y * y], 1) @ warp
        points = points + jitter * rng.normal(0, 1, (count, len(matches), 2))
        points += jitter * rng.normal(0, 1.3, (count, 1, 2))  # Offset the whole stroke.
        bounded_points.append(points[:, : text.partition(">")[0].count(",")])
        strokes.append(points.repeat([1 + bool(each[2]) for each in matches], 1))
    low, high = (
        reduction(np.concatenate(bounded_points, 1), 1, keepdims=True)
        for reduction in (np.min, np.max)
    )
    centre, size = (low + high) / 2, high - low
    if not symbol.isdecimal():  # Punctuation keeps its size and its offset from the baseline.
        centre[..., 1], size[..., 1] = 0, 1
    return [(each - centre) / size[..., 1:] for each in strokes], size[:, 0, 0] / size[:, 0, 1]


def _interpolate_spline(points: np.ndarray) -> np.ndarray:
    """Sample the Catmull-Rom spline through N x P x 2 `points`. A repeated point is a corner."""
    padded = np.concatenate([points[:, :1], points, points[:, -1:]], 1)
    a, b, c, d = (padded[:, n : n + points.shape[1] - 1, None] for n in range(4))
    t = np.linspace(0, 1, CURVE_POINTS)[:, None]
    cubic = (c - a) + t * ((2 * a - 5 * b + 4 * c - d) + t * (3 * (b - c) + d - a))
    is_corner = (b == c).all(-1, keepdims=True)
    return np.where(is_corner, b, b + t * cubic / 2).reshape(len(points), -1, 2)


def _thin_masks(masks: np.ndarray) -> np.ndarray:
    """Apply Guo-Hall thinning, with lookup tables indexed by each pixel's 8 neighbours."""
    bits = np.arange(256)[:, None] >> np.arange(8) & 1  # From east, anticlockwise.
    east, north_east, north, north_west, west, south_west, south, south_east = bits.T
    sides, corners, next_sides = bits[:, ::2], bits[:, 1::2], np.roll(bits[:, ::2], -1, 1)
    crossings = ((1 - sides) & (corners | next_sides)).sum(1)
    neighbours = np.minimum((sides | corners).sum(1), (corners | next_sides).sum(1))
    is_simple = (crossings == 1) & (neighbours >= 2) & (neighbours <= 3)
    kept = (
        (north_east | north | 1 - south_east) & east,
        (south_west | south | 1 - north_west) & west,
    )
    tables = [(~is_simple | each.astype(bool)).view(np.uint8) for each in kept]
    weights = np.array([[8, 4, 2], [16, 0, 1], [32, 64, 128]], np.float32)
    stacked = masks.reshape(-1, TILE_SHAPE[1])
    for table in tables * 5:
        stacked &= cv2.LUT(cv2.filter2D(stacked, -1, weights), table)
    return stacked.reshape(masks.shape)


def _encode_skeletons(masks: np.ndarray) -> np.ndarray:
    distance = cv2.distanceTransform(1 - masks.reshape(-1, TILE_SHAPE[1]), cv2.DIST_L2, 5)
    # The blur removes aliasing, and adds about 0.4 pixels to the distance on the centre line.
    return _quantize_distances(cv2.GaussianBlur(distance, (3, 3), 0.7) - 0.4)


def _encode_shapes(masks: np.ndarray, scale: int = 1) -> np.ndarray:
    stacked = masks.reshape(-1, masks.shape[2])
    inside, outside = (cv2.distanceTransform(x, cv2.DIST_L2, 5) for x in (stacked, 1 - stacked))
    distance = (outside - inside + stacked - np.float32(0.5)) / scale + OUTLINE_RADIUS
    size = TILE_SHAPE[1], len(masks) * TILE_SHAPE[0]
    return _quantize_distances(cv2.resize(distance, size, interpolation=cv2.INTER_AREA))


def _quantize_distances(distance: np.ndarray) -> np.ndarray:
    levels = (MAX_DISTANCE - distance) * LEVELS_PER_PIXEL
    return levels.clip(0, 255).astype(np.uint8).reshape(-1, *TILE_SHAPE)
