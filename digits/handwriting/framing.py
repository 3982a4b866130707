"""Conversion of an image's digits to MNIST's frame: fitted to 20x20, centred by mass in 28x28."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from digits.errors import UserError
from digits.handwriting.background import remove_background
from digits.handwriting.components import Box
from digits.handwriting.image_ops import crop_to_mask, measure_perimeter
from digits.handwriting.ink import convert_hue_to_contrast, extract_ink
from digits.handwriting.segmentation import segment_digits
from digits.handwriting.segmentation_checks import is_ambiguous_crop
from digits.handwriting.tight_crops import detect_tight_crop
from digits.transforms.preprocessing import BLANK_IMAGE_ERROR

Frame = tuple[float, float, float]  # The centre of mass's x and y, and the ink's longer side.
REDRAW_SIDE = 80  # A digit's longer side in pixels while its stroke width is normalized.
STROKE_FRACTION = 0.1  # Stroke width / REDRAW_SIDE. With antialiasing, this matches MNIST.


class FramedDigit(NamedTuple):
    pixels: np.ndarray
    box: Box
    is_ambiguous: bool = False  # Whether it may be something other than one digit.


def frame_digits(rgb: np.ndarray, single: bool, detects_crops: bool = True) -> list[FramedDigit]:
    """Return the digits from left to right. Raises UserError if there is none."""
    if (pixels := match_mnist_frame(rgb)) is not None:
        return [FramedDigit(pixels, (0, 0, 28, 28))]
    if detects_crops:
        rgb = convert_hue_to_contrast(rgb)
        if crop := detect_tight_crop(rgb, single):
            digit = _normalize_stroke_width(crop.ink) if crop.is_mask else crop.ink
            is_ambiguous = crop.is_mask and not single and is_ambiguous_crop(crop.ink)
            return [FramedDigit(fit_to_mnist_frame(digit), crop.box, is_ambiguous)]
    sheet = rgb if single else remove_background(rgb)
    ink = extract_ink(sheet, single) if min(rgb.shape[:2]) > 1 else None
    single = single or max(rgb.shape) <= 32  # Strokes fragment at this size, and no row fits.
    if ink is None or not (digits := segment_digits(ink, single)):
        raise UserError(BLANK_IMAGE_ERROR)
    return [
        FramedDigit(fit_to_mnist_frame(_normalize_stroke_width(mask)), box, is_ambiguous)
        for box, mask, is_ambiguous in digits
    ]


def match_mnist_frame(rgb: np.ndarray) -> np.ndarray | None:
    """Return `rgb` as light on dark grey if it is 28x28 with MNIST's digit size and position."""
    if rgb.shape[:2] != (28, 28):
        return None
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    grey = 255 - grey if np.median(grey) > 127 else grey
    ink = np.where(grey > 40, grey, 0)  # Ignore JPEG noise.
    _, _, width, height = cv2.boundingRect(ink)
    if np.median(grey) > 8 or grey.max() < 200 or not 14 <= max(width, height) <= 21:
        return None
    return grey if all(abs(coordinate - 14) < 1.5 for coordinate in _find_centroid(ink)) else None


def _normalize_stroke_width(mask: np.ndarray) -> np.ndarray:
    """Dilate or erode the strokes of a binary mask to MNIST's width, and return 8-bit pixels."""
    coverage = _resize_longer_side(mask * 255, REDRAW_SIDE)
    # After downsampling, a thin stroke covers only a small fraction of any pixel.
    threshold = coverage.max() // 4 if max(mask.shape) > REDRAW_SIDE else 127
    mask = cv2.copyMakeBorder((coverage > threshold).view(np.uint8), *[8] * 4, cv2.BORDER_CONSTANT)
    # A stroke has two sides, so its width is 2 * area / perimeter.
    width = 2 * np.count_nonzero(mask) / max(1, measure_perimeter(mask))
    radius = (STROKE_FRACTION * REDRAW_SIDE - width) / (2 - 2 * STROKE_FRACTION)
    if radius >= 0:
        density = radius + 1 - cv2.distanceTransform(1 - mask, cv2.DIST_L2, 3)
    else:  # Limit the erosion, which would break a stroke where it is already thin.
        density = cv2.distanceTransform(mask, cv2.DIST_L2, 3) + max(radius, -width / 4) / 2
    image = (np.clip(density, 0, 1) * 255).astype(np.uint8)
    cropped = crop_to_mask(image, image > 64)
    return cropped if cropped.size else coverage


def fit_to_mnist_frame(digit: np.ndarray) -> np.ndarray:
    """Scale and centre a tightly cropped digit, light on black, in MNIST's frame."""
    resized = _resize_longer_side(digit, 20)
    (height, width), (x, y) = resized.shape, _find_centroid(resized)
    left, top = min(max(round(14 - x), 0), 28 - width), min(max(round(14 - y), 0), 28 - height)
    frame = np.zeros((28, 28), np.uint8)
    frame[top : top + height, left : left + width] = resized
    return frame


def measure_frame(images: Iterable[np.ndarray]) -> Frame:
    """Return the median frame of grey images that are light on dark."""
    inks = [np.where(image > (np.median(image) + image.max()) / 2, image, 0) for image in images]
    frames = [
        (*_find_centroid(ink), max(cv2.boundingRect(ink)[2:]) + 1) for ink in inks if ink.any()
    ]
    x, y, side = np.median(frames or [(14, 14, 20)], 0).round(1).tolist()
    return x, y, side


def convert_frame(digit: np.ndarray, size: tuple[int, int], frame: Frame) -> np.ndarray:
    """Map `digit` from MNIST's frame to `frame`, in an image of `size` (height, width)."""
    x, y, side = frame
    scale = side / 20
    matrix = np.array([[scale, 0, x - 14 * scale], [0, scale, y - 14 * scale]])
    return cv2.warpAffine(digit, matrix, size[::-1])


def _resize_longer_side(image: np.ndarray, length: int) -> np.ndarray:
    scale = length / max(image.shape)
    size = [max(1, round(side * scale)) for side in image.shape[::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def _find_centroid(image: np.ndarray) -> tuple[float, float]:
    moments = cv2.moments(image)
    mass = moments["m00"] or 1
    return moments["m10"] / mass, moments["m01"] / mass
