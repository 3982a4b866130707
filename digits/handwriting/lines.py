"""Conversion of an image of a number to an ink image of fixed height, without segmentation.

The network is trained on ruling, boxes and wide margins, so an image is cropped only if its
writing would otherwise be too small to read.
"""

import cv2
import numpy as np

from digits.errors import UserError
from digits.handwriting.background import remove_background
from digits.handwriting.components import Box
from digits.handwriting.image_ops import compute_quantile, downsample_image
from digits.handwriting.ink import (
    MIN_PAPER_LEVEL,
    check_occlusion,
    compute_density,
    convert_hue_to_contrast,
    crop_margin,
    estimate_paper,
    estimate_peak,
    normalize_polarity,
)
from digits.handwriting.line_localization import crop_to_writing
from digits.handwriting.tight_crops import MAX_TINY_SIDE, crop_has_light_ink

X_SCALE = 1.15  # Horizontal stretch, so that each narrow digit spans several output frames.
MIN_DENSITY = 26  # Of 255. Fainter ink is treated as bleed-through, and is not fully normalized.
PAPER_SIDE = 56  # Approximate size in pixels at which the paper's brightness is estimated.
MAX_WIDTH = 16384  # Of the output: about 600 digits.


def frame_line(rgb: np.ndarray, height: int) -> tuple[np.ndarray, Box]:
    """Return the line, light on black, and the box of `rgb` that it covers, including margins."""
    ink = _extract_line_ink(remove_background(convert_hue_to_contrast(rgb)))
    left, top, right, bottom = 0, 0, ink.shape[1], ink.shape[0]
    for _ in range(2):  # The first pass may find only a box that encloses the writing.
        if len(ink) <= height or (crop := crop_to_writing(ink)) is None:
            break
        ink, (x, y, x_end, y_end), is_boxed = crop
        left, top, right, bottom = left + x, top + y, left + x_end, top + y_end
        if not is_boxed:
            break
    if _is_tightly_cropped(ink):  # A margin distinguishes a 1 from the side of a box.
        margin = max(1, len(ink) // 11)
        left, right = left - margin, right + margin
        ink = cv2.copyMakeBorder(ink, *[margin] * 4, cv2.BORDER_CONSTANT)
    width = max(1, round(X_SCALE * ink.shape[1] * height / len(ink)))
    if width > MAX_WIDTH:
        raise UserError(f"over the limit of {MAX_WIDTH // height} for the ratio of width to height")
    interpolation = cv2.INTER_AREA if len(ink) > height else cv2.INTER_CUBIC
    line = cv2.resize(ink, (width, height), interpolation=interpolation)
    # Writing may be fainter than its box, and downsampling lowers the density of thin strokes.
    peak, line_peak = estimate_peak(crop_margin(ink, 5)), estimate_peak(crop_margin(line, 5))
    if peak < MIN_DENSITY:
        peak, line_peak = estimate_peak(ink), estimate_peak(line)
    gain = 255 * min(1, peak / MIN_DENSITY / 1.3) ** 3 / max(line_peak, 1)
    box = left, max(top, 0), right, min(bottom, rgb.shape[0])
    return cv2.convertScaleAbs(line, alpha=gain), box


def _is_tightly_cropped(ink: np.ndarray) -> bool:
    """Whether strokes other than box lines reach both the top and the bottom margin."""
    mask, margin = ink > max(estimate_peak(ink) // 3, MIN_DENSITY), max(1, len(ink) // 12)
    is_full_column = (mask.mean(0, keepdims=True) > 0.7).view(np.uint8)
    is_box_side = cv2.dilate(is_full_column, np.ones((1, 2 * margin + 1), np.uint8))[0] > 0
    column_counts = (rows[:, ~is_box_side].any(0).sum() for rows in (mask[:margin], mask[-margin:]))
    return all(0 < count < 0.6 * ink.shape[1] for count in column_counts)


def _extract_line_ink(rgb: np.ndarray) -> np.ndarray:
    """Return each pixel's ink density from 0 to 255."""
    if max(rgb.shape) <= MAX_TINY_SIDE:  # Evenly lit, and possibly more ink than paper.
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        if np.ptp(grey) and crop_has_light_ink(grey):
            grey = 255 - grey
        paper = np.full_like(grey, np.quantile(grey, 0.85))
        return compute_density(grey, paper, MIN_PAPER_LEVEL // 2)
    grey = normalize_polarity(rgb)
    paper = estimate_paper(downsample_image(grey, min(grey.shape) // PAPER_SIDE))
    if paper.shape != grey.shape:
        paper = cv2.resize(paper, grey.shape[::-1])
    check_occlusion(paper)
    ink = compute_density(grey, paper, MIN_PAPER_LEVEL // 2)
    # `paper` is a local maximum, so noise gives blank pixels a small positive density.
    return cv2.subtract(ink, compute_quantile(ink[::3], 0.4))
