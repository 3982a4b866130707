"""Checks for ink that a single-digit classifier cannot represent, and would misread by dropping.

Ink that is certainly not a row of digits raises UserError. Uncertain digits are flagged ambiguous.
"""

from itertools import pairwise

import cv2
import numpy as np

from digits.errors import UserError
from digits.handwriting.components import ConnectedComponent
from digits.handwriting.image_ops import compute_component_stats, dilate_square, measure_perimeter

# Aspect ratios, width / height. Digits above the first two are rejected.
MAX_ISOLATED_ASPECT, MAX_ROW_ASPECT = 2.3, 1.75
# Digits above the first are ambiguous, and those above the second if their strokes are long.
MAX_CONFIDENT_ASPECT, STROKE_CHECK_ASPECT = 1.2, 0.75
MAX_STROKE_LENGTH = 3.1  # The total for one digit, in digit heights.
MAX_TRIPLE_CROSSING_FRACTION = 0.3  # Of a digit's rows. Those beside a loop cross three strokes.
MIN_DENSITY = 12  # Of 255.
PUNCTUATION_REASON = "there is a point, a comma or a dash"


def create_rejection(reason: str) -> UserError:
    return UserError(f"unreadable: {reason}; the model of --config numbers may read it")


def check_digits(
    digits: list[ConnectedComponent],
    written: list[ConnectedComponent],
    printed: set[ConnectedComponent],
    label_map: np.ndarray,
) -> set[ConnectedComponent]:
    """Return the ambiguous digits, or raise UserError if the ink is not one row of digits.

    `written` components were grouped into `digits`, and `printed` ones were removed as boxes.
    """
    is_row = len(digits) > 1
    max_aspect = MAX_ROW_ASPECT if is_row else MAX_ISOLATED_ASPECT
    if any(digit.width > max_aspect * digit.height for digit in digits):
        raise create_rejection("a connected component is too wide for one digit")
    gaps = [left.measure_gaps(right) for left, right in pairwise(digits)]
    if any(gap_y > 0 for _, gap_y in gaps):
        raise create_rejection("the connected components are not in one row")
    height = float(np.median([digit.height for digit in digits]))
    centre_y = np.median([(digit.top + digit.bottom) / 2 for digit in digits])
    if any(digit.height < 0.5 * height and digit.top > centre_y + 0.2 * height for digit in digits):
        raise create_rejection(PUNCTUATION_REASON)
    pen_width = float(np.median([d.area / (d.height + 2 * d.width) for d in digits]))
    ambiguous = {digit for digit in digits if _has_ambiguous_shape(digit, digits, label_map)}
    min_gap = min(gap_x for gap_x, _ in gaps) if len(gaps) > 1 else 0
    for pair, (gap_x, _) in zip(pairwise(digits), gaps, strict=True):
        if not 0.03 * height <= gap_x < max(1.5 * height, 2 * min_gap):
            ambiguous.update(pair)  # They may be fragments of one digit, or in two numbers.

    digit_by_label = {label: digit for digit in digits for label in digit.labels}
    component_by_label = {component.labels[0]: component for component in written}
    for label, component in component_by_label.items():
        is_grouped = label in digit_by_label
        digit = digit_by_label.get(label) or min(digits, key=lambda d: d.measure_gaps(component)[0])
        if component is (main := component_by_label[digit.labels[0]]):
            continue
        if _is_punctuation(component, main, digit, height, pen_width):
            if is_row and main.measure_gaps(component)[0] > 0:
                raise create_rejection(PUNCTUATION_REASON)
            ambiguous.add(digit)
        elif component.size > 0.3 * height and component.area > 0.3 * height * pen_width:
            is_bar = component.area < 0.5 * main.area and component.height < 0.4 * height
            if not ((is_grouped and is_bar) or _is_in_vertical_margin(component, len(label_map))):
                ambiguous.add(digit)
        elif is_grouped and component.area > 0.5 * main.area:  # Vertically stacked symbols.
            ambiguous.add(digit)
    for box in printed:
        is_wide = box.width > 1.5 * box.height > height
        residual = _measure_off_line_area(box, label_map) if is_wide else 0
        if residual > height * pen_width:
            raise create_rejection("a digit touches its box")
        if residual > 0.15 * height * pen_width:
            ambiguous.add(digits[0])  # A sign or a point may touch the box.
        if height > 0.7 * len(label_map) and box.height > max(0.6 * height, 2 * box.width):
            ambiguous.add(digits[0])  # The stroke at the border may be a 1.
    return ambiguous


def has_dropped_ink(
    ruled_ink: np.ndarray, ink: np.ndarray, density: int, digits: list[ConnectedComponent]
) -> bool:
    """Whether ink that was erased as ruling, or was below the threshold, may be writing."""
    height = digits[0].height
    if height > 0.7 * len(ink) and (ruled_ink - ink > density // 2).mean(0).max() > 0.6:
        return True  # Beside digits that fill the image, an erased vertical line may be a 1.
    if len(digits) == 1 and ink.shape[1] < 1.5 * len(ink):
        return False
    faint = (ink > max(MIN_DENSITY, density // 10)).view(np.uint8)
    for left, top, right, bottom in (digit.box for digit in digits):
        faint[max(0, top - 3) : bottom + 3, max(0, left - 3) : right + 3] = 0
    _, _, widths, heights, areas = compute_component_stats(faint).T
    is_symbol = (areas > (0.07 * height) ** 2) & (widths < 3 * height) & (heights < 1.3 * height)
    return bool(is_symbol.any())


def is_ambiguous_crop(mask: np.ndarray) -> bool:
    """Whether the mask of a tight crop is too wide for one digit, or has separate symbols."""
    left, top, width, height, area = compute_component_stats(mask).T
    main, centre_x = area.argmax(), left + width / 2
    is_beside = (centre_x < left[main]) | (centre_x > left[main] + width[main])
    is_punctuation = is_beside & (top > 0.3 * len(mask)) & (area > 0.02 * area[main])
    has_several_symbols = is_punctuation.any() or (height > 0.25 * len(mask)).sum() > 1
    return bool(has_several_symbols) or _exceeds_one_digit(mask)


def _has_ambiguous_shape(
    digit: ConnectedComponent, digits: list[ConnectedComponent], label_map: np.ndarray
) -> bool:
    """Whether `digit` may be two digits, an empty box, or a line other than a 1."""
    image_height, image_width = label_map.shape
    mask = digit.extract_mask(label_map).view(np.uint8)
    sides = cv2.minAreaRect(cv2.findNonZero(mask))[1]
    if min(sides) > 0.2 * max(sides):
        # A bold digit also consists of long horizontal runs, but fills more of its bounding box.
        is_box = mask.mean() < 0.4 and _measure_off_line_area(digit, label_map) < 0.03 * digit.area
        return is_box or _exceeds_one_digit(mask)
    if not (others := [other for other in digits if other is not digit]):
        is_off_centre = not 0.3 < (digit.left + digit.right) / 2 / image_width < 0.7
        return is_off_centre and image_width < 1.5 * image_height
    height, row_area = np.median([(other.height, other.area / other.height) for other in others], 0)
    is_slash = digit.height > 1.2 * height or digit.width > 0.65 * digit.height
    is_at_border = min(digit.left, image_width - digit.right) < 0.15 * image_height
    return bool(is_slash or is_at_border or digit.area < 0.25 * row_area * digit.height)


def _exceeds_one_digit(mask: np.ndarray) -> bool:
    """Whether `mask` is wider, or has more strokes, than one digit."""
    height, width = mask.shape
    crossings = np.count_nonzero(np.diff(mask, prepend=0, append=0), 1) // 2
    if (crossings >= 3).mean() > MAX_TRIPLE_CROSSING_FRACTION:
        return True
    return width > MAX_CONFIDENT_ASPECT * height or (
        width > STROKE_CHECK_ASPECT * height
        and measure_perimeter(mask) / 2 > MAX_STROKE_LENGTH * height
    )


def _is_punctuation(
    component: ConnectedComponent,
    main: ConnectedComponent,
    digit: ConnectedComponent,
    height: float,
    pen_width: float,
) -> bool:
    """Whether `component` is small and beside `main`, not above it like the top bar of a 5."""
    gap_x, gap_y = main.measure_gaps(component)
    is_beside = gap_x > -0.5 * component.width and max(gap_x, gap_y) < 1.5 * height
    if not is_beside or component.height > 0.45 * height or component.area < 0.5 * pen_width**2:
        return False
    is_dash = component.width > max(2 * component.height, 0.2 * height)
    relative_y = ((component.top + component.bottom) / 2 - digit.top) / digit.height
    return (0.25 if is_dash else 0.6) < relative_y < 1.35


def _is_in_vertical_margin(component: ConnectedComponent, image_height: int) -> bool:
    """Whether `component` is in the top or bottom 15%, like part of a box or of another line."""
    margin = 0.15 * image_height
    return component.bottom < margin or component.top > image_height - margin


def _measure_off_line_area(component: ConnectedComponent, label_map: np.ndarray) -> int:
    """Count the main component's pixels outside its long horizontal and vertical lines."""
    mask = component.extract_mask(label_map, main_only=True)
    rows, columns = ((mask.mean(axis, keepdims=True) > 0.6).view(np.uint8) for axis in (1, 0))
    return int(mask[dilate_square(rows | columns, 5) == 0].sum())
