"""Removal of printed ink: ruled lines, boxes and the edges of the sheet.

Stored models depend on the exact output of both line removers, which differ as follows.

- `remove_axis_aligned_lines` edits the ink densities that a digit classifier receives. It finds
  whole rows and columns by projection, and interpolates across them.
- `remove_tilted_lines` edits a binary mask that only locates a line of writing. It finds lines by
  a Hough transform, and restores crossing strokes by morphology.
"""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from digits.handwriting.components import MIN_DIGIT_SIZE, ConnectedComponent
from digits.handwriting.image_ops import apply_morphology, dilate_square

HOUGH_COLUMNS = 24  # The number of columns that vote for a ruled line.


def remove_axis_aligned_lines(ink: np.ndarray) -> np.ndarray:
    """Erase thin lines that span the image, provided that other ink remains."""
    kernel = np.ones((1, 3), np.uint8)
    for axis in (0, 1):
        peak = ink.max()
        mask = (ink > peak // 6).view(np.uint8)
        profile = cv2.reduce(mask, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
        is_line = profile >= 0.97 * ink.shape[axis]
        if not is_line.any() or is_line.mean() > 0.2:
            continue
        is_erased = cv2.dilate(is_line.view(np.uint8)[None], kernel)[0].astype(bool)
        rows = (ink if axis else ink.T).copy()
        kept = rows[~is_erased]
        if (kept > peak // 4).any(1).sum() < MIN_DIGIT_SIZE or not _has_margin(kept):
            continue
        # A stroke that crosses a line has ink in the nearest kept row on both sides.
        next_index = np.searchsorted(np.flatnonzero(~is_erased), np.flatnonzero(is_erased))
        before, after = (
            cv2.dilate(kept.take(index, 0, mode="clip"), kernel)
            for index in (next_index - 1, next_index)
        )
        rows[is_erased] = np.minimum(rows[is_erased], np.minimum(before, after))
        ink = np.ascontiguousarray(rows if axis else rows.T)
    return ink


def _has_margin(ink: np.ndarray) -> bool:
    """Whether the ink spans under 90% of the height or width, which rules out a tight crop."""
    rows, columns = (np.flatnonzero((ink > ink.max() // 3).any(axis)) for axis in (1, 0))
    return np.ptp(rows) < 0.9 * ink.shape[0] or np.ptp(columns) < 0.9 * ink.shape[1]


def remove_tilted_lines(mask: np.ndarray) -> np.ndarray:
    """Erase nearly horizontal or vertical straight lines that span the image."""
    remainder, radius = mask.copy(), 2 + min(mask.shape) // 200
    for start, end in _find_horizontal_lines(mask):
        cv2.line(remainder, start, end, 0, 2 * radius)
    for start, end in _find_horizontal_lines(mask.T):
        cv2.line(remainder, start[::-1], end[::-1], 0, 2 * radius)
    remainder = apply_morphology(remainder, cv2.MORPH_OPEN, 3)
    return mask & dilate_square(remainder, 2 * radius + 3)  # Restore strokes that crossed a line.


def _find_horizontal_lines(mask: np.ndarray) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Return each line's end points, from a Hough transform of `HOUGH_COLUMNS` columns."""
    height, width = mask.shape
    x, max_rise = np.linspace(-0.97, 0.97, HOUGH_COLUMNS), int(min(0.05 * width, 0.2 * height))
    rises = np.arange(-max_rise, max_rise + 1, 2)  # From the image's centre to its right border.
    columns = np.zeros((HOUGH_COLUMNS, height + 2 * max_rise), np.uint8)
    columns[:, max_rise : max_rise + height] = mask[:, ((x + 1) * width / 2).astype(int)].T
    shifts = max_rise + np.rint(rises[:, None] * x).astype(int)
    windows = sliding_window_view(columns, height, 1)
    votes = windows[np.arange(HOUGH_COLUMNS), shifts].sum(1, np.uint8)
    rows = np.flatnonzero(votes.max(0) >= HOUGH_COLUMNS - 2)
    lines = zip(rows.tolist(), rises[votes[:, rows].argmax(0)].tolist(), strict=True)
    return [((0, row - rise), (width, row + rise)) for row, rise in lines]


def remove_box_components(
    components: list[ConnectedComponent], label_map: np.ndarray
) -> list[ConnectedComponent]:
    """Return the components that are not boxes, cell dividers or edges of the sheet."""
    kept = [
        component
        for component in components
        if not (_is_border_line(component, label_map) or _is_box(component, components, label_map))
    ]
    height, width = label_map.shape
    if width < 1.5 * height:
        return kept
    # A cell divider is vertical, nearly as tall as the image, and taller than every digit.
    dividers = [c for c in kept if c.height > 0.8 * height and _is_vertical_line(c, label_map)]
    heights = [c.height for c in kept if c not in dividers and c.height > 0.15 * height]
    min_divider_height = max(*heights, 1.25 * float(np.median(heights))) if heights else np.inf
    return [c for c in kept if not (c in dividers and c.height >= min_divider_height)]


def _is_border_line(component: ConnectedComponent, label_map: np.ndarray) -> bool:
    """Whether `component` is a line within the margins: part of a box or of the sheet's edge."""
    height, width = label_map.shape
    short_side = min(height, width)
    if short_side < 20 or 2 * width < height:  # In a tight crop, the digit is in the margins.
        return False
    is_line = component.size > min(0.3 * short_side, 8 * min(component.width, component.height))
    margin = round(0.1 * short_side)
    rows = slice(max(margin, component.top), min(height - margin, component.bottom))
    columns = slice(max(margin, component.left), min(width - margin, component.right))
    interior = label_map[rows, columns]
    return is_line and int((interior == component.labels[0]).sum()) < 0.03 * component.area


def _is_box(
    component: ConnectedComponent, components: list[ConnectedComponent], label_map: np.ndarray
) -> bool:
    """Whether `component` is a box, or a row of boxes, that encloses writing."""
    if not any(
        component.left < other.left < other.right < component.right
        and component.top < other.top < other.bottom < component.bottom
        and other.height > 0.2 * component.height
        for other in components[:40]
    ):
        return False
    mask = component.extract_mask(label_map)
    band = max(2, min(mask.shape) // 8)
    sides = mask[:band], mask[-band:], mask.T[:band], mask.T[-band:]
    return sum(side.any(0).mean() > 0.85 for side in sides) >= 3


def _is_vertical_line(component: ConnectedComponent, label_map: np.ndarray) -> bool:
    trim = component.height // 5
    mask = component.extract_mask(label_map)[trim : component.height - trim]
    return bool(mask[:, mask.mean(0) > 0.5].sum() > 0.8 * mask.sum())
