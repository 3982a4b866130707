"""Detection of one digit that fills its image, as in USPS and Semeion.

General segmentation assumes that most pixels are paper and that lines along the borders are a box.
Neither holds for a tight crop, but its illumination is uniform, so one global threshold suffices.
An image that may contain a box, ruling, a shadow or several digits is left to general segmentation.
"""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from digits.handwriting.components import Box
from digits.handwriting.image_ops import (
    apply_morphology,
    compute_component_stats,
    compute_quantile,
    crop_to_mask,
    downsample_image,
)

MAX_TINY_SIDE = 32  # Up to this size, grey levels describe a stroke better than a binary mask does.
UPSAMPLED_SIDE = 80  # A tiny image is upsampled to this size, for a sub-pixel crop.
ANALYSIS_HEIGHT = 128  # Approximate height in pixels at which a large image is analysed.
MIN_CONTRAST = 40  # Of 255.
STROKE_THRESHOLD = 0.35  # On a scale from paper at 0 to full ink at 1.
MIN_HEIGHT_FRACTION = 0.8  # Digit height / image height.
# Aspect ratios, width / height.
MAX_ASPECT = 1.3  # A wider image may contain touching digits.
TYPICAL_ASPECT = 0.8
DIGIT_ONE_ASPECT = 0.25

# Stored models depend on float32 ranks, which can round to a different grey level than float64.
_compute_level = partial(compute_quantile, dtype=np.float32)


class TightCrop(NamedTuple):
    ink: np.ndarray  # uint8, light on black, cropped to the digit.
    box: Box
    is_mask: bool  # Whether `ink` is 0 or 1, and still needs its stroke width normalized.


def detect_tight_crop(rgb: np.ndarray, single: bool = False) -> TightCrop | None:
    """Return the digit, or None if `rgb` is not a tight crop of one. `single` rules out a row."""
    height, width = rgb.shape[:2]
    is_tiny = max(height, width) <= MAX_TINY_SIDE
    single = single or is_tiny
    if height < 7 or width < 2 or width > (2 if single else MAX_ASPECT) * height:
        return None
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    thumbnail = downsample_image(grey, min(height // ANALYSIS_HEIGHT, width // 8))
    if np.ptp(thumbnail) < MIN_CONTRAST:
        return None
    # `core` is certainly ink. `mask` adds its faint edges, which connect broken strokes.
    _, core = cv2.threshold(thumbnail, 0, 1, cv2.THRESH_OTSU)
    if not crop_has_light_ink(thumbnail):
        grey, thumbnail, core = 255 - grey, 255 - thumbnail, 1 - core
    paper_level = _compute_level(thumbnail, 0.3, 1 - core)
    contrast = _compute_level(thumbnail, 0.9, core) - paper_level
    threshold = paper_level + STROKE_THRESHOLD * contrast
    mask = (thumbnail > threshold).view(np.uint8)
    if contrast < MIN_CONTRAST or not _fills_image(mask, single) or _covers_corner(mask):
        return None
    if is_solid := _is_solid(core):
        if not _is_digit_one(mask, contrast):
            return None
    elif _has_printed_lines(mask) or _has_uneven_illumination(thumbnail, core, contrast):
        return None

    mask = (grey > threshold).view(np.uint8)
    x, y, ink_width, ink_height = cv2.boundingRect(mask)
    box = x, y, x + ink_width, y + ink_height
    ink = _upsample_ink(grey, paper_level, contrast) if is_tiny else mask[y : box[3], x : box[2]]
    if ink_width == ink_height == width == height:  # A square digit was probably stretched.
        aspect = DIGIT_ONE_ASPECT if is_solid else TYPICAL_ASPECT
        ink = cv2.resize(ink, None, fx=aspect, fy=1, interpolation=cv2.INTER_AREA)
    return TightCrop(ink, box, is_mask=not is_tiny)


def crop_has_light_ink(grey: np.ndarray) -> bool:
    """Estimate polarity: a digit is connected, and avoids the corners and most of the border."""
    height, width = grey.shape
    _, light = cv2.threshold(grey, 0, 1, cv2.THRESH_OTSU)
    if width <= DIGIT_ONE_ASPECT * height:  # A 1 may cover corners, but covers the centre column.
        return bool(light[:, (width - 1) // 2 : width // 2 + 1].mean() > 0.5)
    corner_level = (grey[[0, 0, -1, -1], [0, -1, 0, -1]].mean() - grey.min()) / np.ptp(grey)
    score = 2 * (0.5 - corner_level) + (0.5 - _measure_border_fraction(light))
    if abs(score) < 0.5:  # Otherwise this slow term cannot change the sign.
        score += (_measure_connectedness(light) - _measure_connectedness(1 - light)) / 2
    return bool(score > 0)


def _fills_image(mask: np.ndarray, single: bool) -> bool:
    """Whether `mask` is consistent with a tight crop around one digit."""
    height, width = mask.shape
    left, _, ink_width, ink_height = cv2.boundingRect(mask)
    # A wide digit that was padded to a square fills only the width.
    is_padded = ink_width == width <= MAX_TINY_SIDE and 2 * ink_height >= height
    is_centred = abs(2 * left + ink_width - width) <= height / 5 + 1
    if not (is_centred and (ink_height >= MIN_HEIGHT_FRACTION * height or is_padded)):
        return False
    _, label_map, stats, _ = cv2.connectedComponentsWithStats(mask)
    labels = 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA])
    x, y, main_width, main_height, area = stats[labels[0]]
    # The sides of a box stay in the margins.
    interior = label_map[height // 5 : height - height // 5, width // 5 : width - width // 5]
    if np.count_nonzero(interior == labels[0]) < 0.05 * area:
        return False
    other_sizes = stats[labels[1:], 2:4] / (width, height)
    if (other_sizes > 0.85).any() or (not single and (other_sizes[:, 1] > 0.5).any()):
        return False  # A line, or another digit.
    # Other components may complete a digit that touches the border. Otherwise they are noise.
    touches_border = min(x, y) == 0 or x + main_width == width or y + main_height == height
    spans_ink = (main_width, main_height) == (ink_width, ink_height)
    return bool(spans_ink or (touches_border and main_height > 0.62 * ink_height))


def _is_solid(core: np.ndarray) -> bool:
    """Whether `core` is a bar or a blob, without the concavities of digits other than 1."""
    if cv2.distanceTransform(core, cv2.DIST_L2, 3).max() > max(core.shape) / 4 + 1:
        return True
    hull = cv2.fillConvexPoly(np.zeros_like(core), cv2.convexHull(cv2.findNonZero(core)), [1])
    has_loop = cv2.connectedComponents(1 - np.pad(core, 1), connectivity=4)[0] > 2
    return bool(core.sum() > 0.88 * hull.sum()) and not has_loop


def _is_digit_one(mask: np.ndarray, contrast: int) -> bool:
    """Whether a solid `mask` is a 1, and not a shadow, a highlight or the interior of a box."""
    height, width = mask.shape
    rows, columns = np.nonzero(mask)
    centroid = (rows.mean() + 0.5) / height, (columns.mean() + 0.5) / width
    if any(abs(coordinate - 0.5) > 0.15 for coordinate in centroid):
        return False
    if len(rows) < 0.4 * height**2:  # A bar.
        return contrast > 2 * MIN_CONTRAST
    is_stretched = height == width <= MAX_TINY_SIDE and _touches_all_borders(mask)
    return is_stretched and _measure_border_fraction(mask) < 0.8 and contrast > 4 * MIN_CONTRAST


def _has_printed_lines(mask: np.ndarray) -> bool:
    """Whether `mask` may be ruling, or the paper inside a box."""
    height, width = mask.shape
    if 2 * width > height and (
        _measure_border_fraction(mask) > 0.62
        or mask.mean() > (0.8 if _touches_all_borders(mask) else 0.66)
    ):
        return True  # No digit covers so much of its image.
    rows, columns = mask.mean(1) > 0.9, mask.mean(0) > 0.9
    if not (rows.any() or columns.any()) or width <= DIGIT_ONE_ASPECT * height:
        return False
    if rows.any() and mask[~rows][:, ~columns].sum() < 0.1 * mask.sum():
        return True  # The mask contains only lines.
    # A stroke can also span the image, but is thicker than a printed line.
    thick = apply_morphology(mask, cv2.MORPH_OPEN, 1 + height // 25 | 1)
    is_thin = (rows & (thick.mean(1) < 0.8)).any() or (columns & (thick.mean(0) < 0.8)).any()
    return height > MAX_TINY_SIDE and bool(is_thin)


def _covers_corner(mask: np.ndarray) -> bool:
    """Whether `mask` fills a corner, which a dark shadow can do and a round pen cannot."""
    height, width = mask.shape
    side = height // 12
    corners = (mask[::step_y, ::step_x][:side, :side] for step_y in (1, -1) for step_x in (1, -1))
    return height > MAX_TINY_SIDE and width > 0.4 * height and any(map(np.all, corners))


def _has_uneven_illumination(grey: np.ndarray, core: np.ndarray, contrast: int) -> bool:
    """Whether the paper away from the strokes varies too much for a global threshold."""
    paper = apply_morphology(1 - core, cv2.MORPH_ERODE, 3 + 2 * (len(grey) // 40))
    return _compute_level(grey, 0.95, paper) - _compute_level(grey, 0.05, paper) > 0.35 * contrast


def _upsample_ink(grey: np.ndarray, paper_level: int, contrast: int) -> np.ndarray:
    scale = UPSAMPLED_SIDE / max(grey.shape)
    ink = (grey.astype(np.float32) - paper_level) / contrast
    upsampled = cv2.resize(ink, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    # Clipping both ends removes paper noise, and sharpens the edges to match MNIST.
    sharpened = (np.clip((upsampled - 0.15) / 0.7, 0, 1) * 255).astype(np.uint8)
    return crop_to_mask(sharpened, sharpened > 50)


def _measure_connectedness(mask: np.ndarray) -> float:
    """Return the fraction of `mask` that is in its largest connected component."""
    areas = compute_component_stats(mask)[:, cv2.CC_STAT_AREA]
    return float(areas.max() / areas.sum())


def _measure_border_fraction(mask: np.ndarray) -> float:
    """Return the fraction of the border pixels that are set."""
    return float(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean())


def _touches_all_borders(mask: np.ndarray) -> bool:
    return cv2.boundingRect(mask)[2:] == mask.shape[::-1]
