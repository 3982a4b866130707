"""Detection of handwriting in a data source, for `data.prepare=auto`."""

from collections.abc import Sequence

import cv2
import numpy as np

from digits.errors import UserError
from digits.handwriting.framing import frame_digits
from digits.handwriting.image_ops import apply_morphology, dilate_square
from digits.handwriting.ink import estimate_paper, normalize_polarity
from digits.handwriting.tight_crops import detect_tight_crop
from digits.images.decoding import is_grey

MAX_SIDE = 160  # Larger images are downsampled to this size.
MIN_HANDWRITING_FRACTION = 0.6  # Of a source's images.
MAX_CLASS_DISTANCE = 0.24  # An appearance feature (0 to 1) that differs more may encode the label.
MIN_CLASS_SIZE = 4  # Classes with fewer images are not tested.
# The least area of a character, in squares of its greatest width. A hand with its fingers has
# about 3, a digit in MNIST 9, and one in pen 14. A grey scan may be as bold as a marker's.
MIN_GREY_ELONGATION, MIN_COLOUR_ELONGATION = 4, 6
MIN_NEIGHBOUR_CORRELATION = 0.2


def is_handwriting(images: Sequence[np.ndarray], labels: Sequence[object], is_framed: bool) -> bool:
    """Whether RGB `images` are thin strokes on plain paper, and ink preprocessing keeps `labels`.

    That preprocessing discards colour, polarity, position and size. Unless `is_framed`, each image
    must also show one character.
    """
    features = list(map(_extract_appearance, images))
    if sum(each is not None for each in features) < max(1, MIN_HANDWRITING_FRACTION * len(images)):
        return False
    classes = [[i for i, each in enumerate(labels) if each == label] for label in set(labels)]
    if not is_framed and any(
        np.mean([_has_one_character(images[i]) for i in indices]) < 0.3
        for indices in classes
        if len(indices) >= MIN_CLASS_SIZE
    ):
        return False
    by_class = [[row for i in indices if (row := features[i]) is not None] for indices in classes]
    by_class = [rows for rows in by_class if len(rows) >= MIN_CLASS_SIZE]
    if len(by_class) < 2:
        return True
    means, stds = zip(*((np.mean(rows, 0), np.std(rows, 0)) for rows in by_class), strict=True)
    return not (np.ptp(means, axis=0) > np.maximum(MAX_CLASS_DISTANCE, 3 * np.mean(stds, 0))).any()


def has_digit_rows(images: Sequence[np.ndarray]) -> bool:
    """Whether over half of `images` are handwriting of more than one character."""
    row_count = sum(
        _extract_appearance(image) is not None and not _has_one_character(image) for image in images
    )
    return 2 * row_count > len(images)


def _has_one_character(rgb: np.ndarray) -> bool:
    try:
        return len(frame_digits(rgb, single=False)) == 1
    except UserError:
        return False


def _extract_appearance(rgb: np.ndarray) -> np.ndarray | None:
    """Return the features that ink preprocessing discards, or None if `rgb` is not handwriting."""
    if min(rgb.shape[:2]) < 8:
        return None
    if (scale := MAX_SIDE / max(rgb.shape)) < 1:
        size = [max(8, round(side * scale)) for side in rgb.shape[1::-1]]
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    min_elongation = MIN_GREY_ELONGATION if is_grey(rgb) else MIN_COLOUR_ELONGATION
    grey = normalize_polarity(rgb)
    paper = estimate_paper(grey)
    ink = cv2.subtract(paper, grey)
    peak = int(ink.max())
    mask = (ink > peak // 3).view(np.uint8)
    is_paper = ~dilate_square(mask, 3).view(bool)
    if peak >= 20 and is_paper.any() and _has_thin_strokes(mask, min_elongation):
        # An object wider than a stroke remains in `paper`, where it has a steep gradient.
        gradient = apply_morphology(paper, cv2.MORPH_GRADIENT, 3)
        if (gradient > peak / 8).mean() < 0.04 and np.quantile(ink[is_paper], 0.9) < peak / 6:
            return _compute_features(rgb, ink > peak // 2, is_paper)
    crop = None if _is_noise(grey) else detect_tight_crop(rgb, single=True)
    if crop and _has_thin_strokes((crop.ink > crop.ink.max() // 2).view(np.uint8), min_elongation):
        is_dark = grey < grey.mean()
        return _compute_features(rgb, is_dark, ~is_dark)
    return None


def _is_noise(grey: np.ndarray) -> bool:
    """Whether neighbouring pixels are nearly independent, which they are not along a stroke."""
    values = grey.astype(np.float32)
    mean_square = np.mean([np.square(np.diff(values, axis=axis)).mean() for axis in (0, 1)])
    return bool(mean_square > 2 * (1 - MIN_NEIGHBOUR_CORRELATION) * values.var())


def _has_thin_strokes(mask: np.ndarray, min_elongation: float) -> bool:
    """Whether the strokes are thin and, except for a 1, fill under 55% of their bounding box."""
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    if len(contours) > 4 + min(mask.shape) // 4:  # Noise or texture.
        return False
    _, _, width, height = cv2.boundingRect(mask)
    stroke_width = 2 * cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 3).max() - 1
    is_sparse = mask.sum() < 0.55 * width * height or width < 0.3 * height
    is_elongated = mask.sum() >= min_elongation * stroke_width**2
    return bool(is_sparse and is_elongated and stroke_width < 0.3 * max(width, height))


def _compute_features(rgb: np.ndarray, is_ink: np.ndarray, is_paper: np.ndarray) -> np.ndarray:
    """Return the chroma of ink and paper, the polarity, and the ink's centre and size."""
    colours = np.array([np.median(rgb[mask], 0) for mask in (is_ink, is_paper)]) / 255
    brightness = colours.mean(1, keepdims=True)
    bounds = cv2.boundingRect(is_ink.view(np.uint8))
    left, top, width, height = np.divide(bounds, is_ink.shape[::-1] * 2)
    geometry = left + width / 2, top + height / 2, max(width, height)
    return np.array([*(colours - brightness).ravel(), brightness.argmax(), *geometry])
