"""Segmentation of ink into digits: label the components, drop printed ones, group the rest."""

from functools import reduce
from operator import or_

import cv2
import numpy as np

from digits.handwriting.components import Box, ConnectedComponent, group_components
from digits.handwriting.image_ops import apply_morphology
from digits.handwriting.ruling import remove_axis_aligned_lines, remove_box_components
from digits.handwriting.segmentation_checks import check_digits, create_rejection, has_dropped_ink

MAX_COMPONENTS = 300
MIN_CONFIDENT_DENSITY = 22  # Of 255. Fainter ink may be bleed-through from the reverse side.


def segment_digits(ruled_ink: np.ndarray, single: bool) -> list[tuple[Box, np.ndarray, bool]]:
    """Return each digit's box, its mask in that box, and whether it is ambiguous, left to right."""
    ink = remove_axis_aligned_lines(ruled_ink)
    if ink.max() < 16:
        return []
    # Hysteresis thresholding: keep a faint stroke only if some of its pixels are dark.
    density = int(np.median(ink[ink > ink.max() // 2]))
    mask = (ink > density // 4).view(np.uint8)
    if min(ink.shape) > 60:  # Close gaps in strokes. In a smaller image this would fill loops.
        mask = apply_morphology(mask, cv2.MORPH_CLOSE, 3)
    _, label_map, stats, _ = cv2.connectedComponentsWithStats(mask)
    labels = np.unique(label_map[ink > int(0.45 * density)])
    labels = labels[np.argsort(-stats[labels, cv2.CC_STAT_AREA])]
    areas = stats[labels, cv2.CC_STAT_AREA]
    if not single and (areas[MAX_COMPONENTS:] > 0.1 * np.median(areas[:10])).any():
        raise create_rejection(f"there are more than {MAX_COMPONENTS} connected components")
    labels = labels[:MAX_COMPONENTS]
    components = [
        ConnectedComponent(x, y, x + width, y + height, area, (label,))
        for label, (x, y, width, height, area) in zip(
            labels.tolist(), stats[labels].tolist(), strict=True
        )
    ]
    written = remove_box_components([c for c in components if c.size >= 2], label_map)
    digits = group_components(written, is_wide=ink.shape[1] > 1.5 * ink.shape[0])
    if not digits:
        return []
    ambiguous: set[ConnectedComponent] = set()
    if single:
        digits = [reduce(or_, digits)]
    else:
        ambiguous = check_digits(digits, written, {*components} - {*written}, label_map)
        if has_dropped_ink(ruled_ink, ink, density, digits):
            ambiguous.add(digits[0])
    is_faint = density < MIN_CONFIDENT_DENSITY
    return [
        (digit.box, digit.extract_mask(label_map).view(np.uint8), is_faint or digit in ambiguous)
        for digit in digits
    ]
