"""Operations on 8-bit images and binary masks that the preprocessors share."""

import cv2
import numpy as np


def compute_quantile(
    image: np.ndarray, fraction: float, mask: np.ndarray | None = None, dtype: type = np.float64
) -> int:
    """Return a quantile of the pixels under `mask`, or 0 if it is empty.

    `dtype` is the precision of the rank, `fraction` times the pixel count.
    """
    cumulative = cv2.calcHist([image], [0], mask, [256], [0, 256]).cumsum(dtype=dtype)
    return int(np.searchsorted(cumulative, fraction * cumulative[-1]))


def downsample_image(image: np.ndarray, factor: int) -> np.ndarray:
    """Average blocks of `factor` x `factor` pixels. A `factor` below 2 returns `image` itself."""
    if factor < 2:
        return image
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def crop_to_mask(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Crop `image` to the bounding box of `mask`."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return image[top : top + height, left : left + width]


def dilate_square(image: np.ndarray, kernel_size: int) -> np.ndarray:
    return cv2.dilate(image, np.ones((kernel_size, kernel_size), np.uint8))


def apply_morphology(image: np.ndarray, operation: int, kernel_size: int) -> np.ndarray:
    """Apply a `cv2.MORPH_*` operation with a square kernel."""
    return cv2.morphologyEx(image, operation, np.ones((kernel_size, kernel_size), np.uint8))


def compute_component_stats(mask: np.ndarray) -> np.ndarray:
    """Return N x 5: the left, top, width, height and area of each foreground component."""
    return cv2.connectedComponentsWithStats(mask)[2][1:]


def measure_perimeter(mask: np.ndarray) -> float:
    """Return the total length of the outer and inner contours."""
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    return sum(cv2.arcLength(contour, True) for contour in contours)
