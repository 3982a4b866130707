"""Localization of a line of writing that occupies a small part of its image.

`stats` is N x 5: the left, top, width, height and area of each connected component.
"""

from typing import NamedTuple

import cv2
import numpy as np

from digits.errors import UserError
from digits.handwriting.components import Box
from digits.handwriting.image_ops import compute_component_stats, compute_quantile, dilate_square
from digits.handwriting.ink import crop_margin, estimate_peak
from digits.handwriting.ruling import remove_tilted_lines

MIN_HEIGHT_FRACTION = 0.66  # Writing below this fraction of the image's height is cropped.
TARGET_HEIGHT_FRACTION = 0.78  # Symbol height / crop height.
MIN_DENSITY = 24  # Of 255.
MAX_CELL_HEIGHT = 100  # Up to this height, a line that spans the image may be part of a digit.
MAX_NOISE_HEIGHT = 9  # In pixels. A component up to this height is noise, a point or a dash.
MIN_LEGIBLE_HEIGHT = 12  # In pixels, after a large photo has been downsampled.
MAX_COMPONENTS = 2000
MULTIPLE_LINES_ERROR = "unreadable: there is more than one line of writing, so crop to one"


class LineCrop(NamedTuple):
    ink: np.ndarray  # Deskewed.
    box: Box
    is_boxed: bool  # Whether the crop is of a printed box, in which the writing may still be small.


def crop_to_writing(ink: np.ndarray) -> LineCrop | None:
    """Return the line of writing, or None if `ink` needs no cropping."""
    image_height, image_width = ink.shape
    is_empty_cell = _is_cell(ink) and crop_margin(ink, 8).max() <= MIN_DENSITY
    if is_empty_cell or not len(stats := _find_components(ink)):
        return None
    left, top, width, height, area = stats.T
    symbol_height = _compute_weighted_median(height, area)
    is_clipped = (top <= 0) | (top + height >= image_height)
    is_symbol = height >= 0.5 * symbol_height
    if _has_stacked_symbols(stats[is_symbol], symbol_height, image_height):
        raise UserError(MULTIPLE_LINES_ERROR)
    if (height[is_clipped] > 0.3 * image_height).any():  # A tight crop, or background clutter.
        is_small = ~is_clipped & (height > MAX_NOISE_HEIGHT) & (height < 0.2 * image_height)
        if is_small.sum() > 2 and image_height > 2 * MAX_CELL_HEIGHT:
            raise UserError("unreadable: the image includes background, so crop it to the paper")
        return None
    is_illegible = image_height > 4 * MAX_CELL_HEIGHT and symbol_height <= MIN_LEGIBLE_HEIGHT
    if is_illegible and _spans_two_digits(stats):
        raise UserError("unreadable: the writing is too small in this image, so crop it")
    is_boxed = _encloses_symbol(stats[height.argmax()], stats)
    min_fraction = 0.9 if is_boxed else MIN_HEIGHT_FRACTION
    if height.max() >= min_fraction * image_height or _is_noise(stats, ink):
        return None

    x = left + width / 2
    slope = _estimate_slope(x[is_symbol], (top + height / 2)[is_symbol], symbol_height)
    tops, bottoms = top - slope * x, top + height - slope * x  # Deskewed.
    line = _select_line(stats, tops, bottoms, symbol_height, is_clipped)
    line_top, line_bottom = tops[line].min(), bottoms[line].max()
    crop_height = line_height = line_bottom - line_top
    if not is_boxed:
        if line_height > 2.2 * symbol_height and is_symbol[line].sum() >= 6:
            raise UserError(MULTIPLE_LINES_ERROR)  # The lines are too close to separate.
        crop_height = max(line_height / 0.9, symbol_height / TARGET_HEIGHT_FRACTION)
    if crop_height >= 0.9 * image_height:
        return None

    # A small component far from the line is noise, not a decimal point.
    right = left + width
    is_near = (right > left[line].min() - symbol_height) & (
        left < right[line].max() + symbol_height
    )
    is_near &= (bottoms > line_top) & (tops < line_bottom + 0.2 * symbol_height)
    start_x = max(0, round(left[is_near].min() - 0.3 * crop_height))
    end_x = min(image_width, round(right[is_near].max() + 0.3 * crop_height))
    start_y = round((line_top + line_bottom - crop_height) / 2 + slope * start_x)
    end_y = round(start_y + slope * (end_x - start_x))
    size = end_x - start_x, round(crop_height)
    matrix = np.array([[1, 0, start_x], [slope, 1, start_y]], float)
    crop = cv2.warpAffine(ink, matrix, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    box = start_x, min(start_y, end_y), end_x, max(start_y, end_y) + size[1]
    return LineCrop(crop, box, is_boxed)


def _select_line(
    stats: np.ndarray,
    tops: np.ndarray,
    bottoms: np.ndarray,
    symbol_height: float,
    is_clipped: np.ndarray,
) -> np.ndarray:
    """Return the component indices of the band of rows with the most ink.

    Raises UserError if another band contains writing.
    """
    _, _, width, height, area = stats.T
    indices = np.flatnonzero(np.maximum(width, height) > 0.3 * symbol_height)
    indices = indices[np.argsort(tops[indices])]
    band_bottoms = np.maximum.accumulate(bottoms[indices])
    starts_band = tops[indices][1:] > band_bottoms[:-1] + 0.2 * symbol_height
    bands = np.split(indices, 1 + np.flatnonzero(starts_band))
    main, *others = sorted(bands, key=lambda band: -area[band].sum())
    has_second_line = any(
        bottoms[band].max() - tops[band].min() > 0.5 * symbol_height
        and area[band].max() > 0.3 * np.median(area[main])
        and not is_clipped[band].all()
        for band in others
    )
    is_outside = ((bottoms < tops[main].min()) | (tops > bottoms[main].max())) & ~is_clipped
    is_symbol = height > max(MAX_NOISE_HEIGHT, 0.2 * symbol_height)
    if has_second_line or (is_outside & is_symbol).sum() > 2:
        raise UserError(MULTIPLE_LINES_ERROR)
    return main


def _has_stacked_symbols(stats: np.ndarray, symbol_height: float, image_height: int) -> bool:
    """Whether at least four symbols are directly above or below another, in a tight crop."""
    if not 0.25 * image_height < symbol_height < 0.55 * image_height:
        return False
    starts = stats[:100, :2]
    ends = starts + stats[:100, 2:4]
    overlaps = np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts)
    overlap_x, overlap_y = overlaps.T
    is_tall = stats[:100, 3] > 0.8 * symbol_height
    return ((overlap_x > 0) & (overlap_y < 0) & is_tall & is_tall[:, None]).any(1).sum() >= 4


def _is_cell(ink: np.ndarray) -> bool:
    """Whether the image is small enough to be one cell of a grid."""
    return max(ink.shape) < 2 * MAX_CELL_HEIGHT


def _is_noise(stats: np.ndarray, ink: np.ndarray) -> bool:
    """Whether all components are noise, or are small and in a cell's margins like box fragments."""
    centres = (stats[:, :2] + stats[:, 2:4] / 2) / ink.shape[::-1]
    is_central, max_height = (np.abs(centres - 0.5) < 0.35).all(1), stats[:, 3].max()
    is_box_fragments = _is_cell(ink) and max_height < 0.2 * len(ink) and not is_central.any()
    return bool(max_height <= MAX_NOISE_HEIGHT or is_box_fragments)


def _spans_two_digits(stats: np.ndarray) -> bool:
    """Whether the largest component and its horizontal neighbours are as wide as two digits."""
    distance_x, distance_y = np.abs(stats[:, :2] - stats[0, :2]).T
    is_near = (distance_x < 4 * MIN_LEGIBLE_HEIGHT) & (distance_y < MIN_LEGIBLE_HEIGHT / 2)
    return bool(stats[is_near, 2].sum() > MIN_LEGIBLE_HEIGHT)


def _encloses_symbol(component: np.ndarray, stats: np.ndarray) -> bool:
    starts, sizes = stats[:, :2], stats[:, 2:4]
    is_inside = (starts > component[:2]) & (starts + sizes < component[:2] + component[2:4])
    return bool((sizes[is_inside.all(1), 1] > 0.25 * component[3]).any())


def _is_unclipped_box(component: np.ndarray, stats: np.ndarray, image_height: int) -> bool:
    """Whether `component` encloses a symbol, and has paper above and below it."""
    _, top, _, height, _ = component
    has_margins = top > 0 and height < min(0.9 * image_height, image_height - top)
    return bool(has_margins) and _encloses_symbol(component, stats)


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    return float(values[order][np.searchsorted(weights[order].cumsum(), weights.sum() / 2)])


def _estimate_slope(x: np.ndarray, y: np.ndarray, symbol_height: float) -> float:
    """Return the median slope between pairs of symbol centres, which is robust to outliers."""
    order, half = np.argsort(x), (len(x) + 1) // 2
    run, rise = (values[order][half:] - values[order][: len(x) - half] for values in (x, y))
    if len(x) < 3 or run.min() < symbol_height:
        return 0
    slope = float(np.median(rise / run))
    return slope if abs(slope) < 0.4 and abs(slope) * np.ptp(x) > 0.3 * symbol_height else 0


def _find_components(ink: np.ndarray) -> np.ndarray:
    """Return `stats` by decreasing area, without ruling and fragments at the borders."""
    image_height, image_width = ink.shape
    # Keep the threshold low, as pencil may be much fainter than the box around it.
    noise, peak = compute_quantile(ink[::3], 0.7), estimate_peak(ink)
    threshold = max(min(0.3 * peak, MIN_DENSITY + 2 * noise), min(3 * noise, 0.4 * peak))
    mask = (ink > max(threshold, MIN_DENSITY)).view(np.uint8)
    mask = dilate_square(mask, 3)  # Close gaps in strokes.
    stats = _compute_subsampled_stats(mask)
    is_spanning = (stats[:, 2:4] > 0.9 * np.array(ink.shape[::-1])).any(1)
    is_legible = _is_cell(ink) and (stats[~is_spanning, 3] > 0.45 * image_height).any()
    spanning = stats[is_spanning]
    is_comb = len(spanning) == 1 and _is_unclipped_box(spanning[0], stats, image_height)
    if image_height > MAX_CELL_HEIGHT and len(spanning) and not (is_legible or is_comb):
        stats = _compute_subsampled_stats(remove_tilted_lines(mask))
    left, top, width, height, area = stats.T
    is_x_border = ((left <= 1) | (left + width >= image_width - 1)) & (width < 0.1 * min(ink.shape))
    is_x_border &= (height > 0.8 * image_height) | (height < 0.2 * image_height)  # Not a 1.
    is_y_border = ((top <= 1) | (top + height >= image_height - 1)) & (height < 0.12 * image_height)
    is_kept = ~is_x_border & ~is_y_border & (np.maximum(width, height) > 4)
    return stats[is_kept][np.argsort(-area[is_kept])[:MAX_COMPONENTS]]


def _compute_subsampled_stats(mask: np.ndarray) -> np.ndarray:
    """Dilated strokes are at least 3 pixels thick, so a large mask is labelled at stride 2."""
    stride = 2 if len(mask) > MAX_CELL_HEIGHT else 1
    height, width = (side // stride for side in mask.shape)
    subsampled = cv2.resize(mask, (max(width, 1), height), interpolation=cv2.INTER_NEAREST)
    return compute_component_stats(subsampled) * [stride, stride, stride, stride, stride**2]
