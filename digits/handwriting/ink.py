"""Separation of ink from paper, for any colours and illumination."""

import cv2
import numpy as np
from PIL import Image

from digits.errors import UserError
from digits.handwriting.image_ops import compute_quantile, downsample_image

POLARITY_SIDE = 96  # Approximate size in pixels at which polarity is estimated.
MIN_PAPER_LEVEL = 100  # Of 255.
MIN_CONTRAST = 20  # Of 255, on evenly lit paper.
MIN_PAPER_CHROMA = 50  # Paper counts as coloured if its channel means span this range.


def extract_ink(rgb: np.ndarray, single: bool) -> np.ndarray | None:
    """Return each pixel's ink density from 0 to 255, or None for a blank image.

    With `single`, the image is known to show one digit, so the occlusion check is skipped.
    """
    grey = normalize_polarity(rgb)
    if min(grey.shape) > 200:  # Suppress noise, which would be classified as ink.
        grey = cv2.blur(grey, (3, 3))
    paper = estimate_paper(grey)
    if not single:
        check_occlusion(paper)
    ink = compute_density(grey, paper, MIN_PAPER_LEVEL)
    # `paper` is a local maximum, so noise gives blank pixels a small positive density.
    bias, upper = compute_quantile(ink, 0.4), compute_quantile(ink, 0.6)
    noise_floor = bias + min(8 * (upper - bias), 2 * bias + 8)
    if int(ink.max()) < max(noise_floor, min(3 * bias, 100)) + MIN_CONTRAST:
        return None
    return cv2.subtract(ink, noise_floor)


def compute_density(grey: np.ndarray, paper: np.ndarray, min_paper_level: int) -> np.ndarray:
    """Return the fraction of `paper`'s brightness that each pixel absorbs, from 0 to 255.

    `min_paper_level` bounds the divisor, because the fraction is mostly noise in dark regions.
    """
    return cv2.divide(cv2.subtract(paper, grey), cv2.max(paper, min_paper_level), scale=255)


def estimate_peak(ink: np.ndarray) -> int:
    """Return the maximum density, ignoring up to 20 outlier pixels."""
    return compute_quantile(ink, 1 - min(20, min(ink.shape) / 4) / ink.size)


def crop_margin(ink: np.ndarray, divisor: int) -> np.ndarray:
    """Remove `min(ink.shape) // divisor` pixels from every side."""
    margin = min(ink.shape) // divisor
    return ink[margin : len(ink) - margin, margin : ink.shape[1] - margin]


def convert_hue_to_contrast(rgb: np.ndarray) -> np.ndarray:
    """Darken ink that differs from coloured paper in hue but not in brightness."""
    if np.ptp(cv2.mean(rgb)[:3]) < MIN_PAPER_CHROMA:
        return rgb
    paper = [compute_quantile(channel, 0.5) for channel in cv2.split(rgb)]
    similarity = 255 - np.maximum.reduce(cv2.split(cv2.absdiff(rgb, np.full_like(rgb, paper))))
    grey_detail, hue_detail = (
        cv2.norm(image, cv2.blur(image, (15, 15)))
        for image in (normalize_polarity(rgb), similarity)
    )
    return cv2.merge([similarity] * 3) if hue_detail > 2.5 * grey_detail else rgb


def normalize_polarity(rgb: np.ndarray) -> np.ndarray:
    """Return one channel in which the ink is darker than the paper."""
    red, green, blue = cv2.split(rgb)
    if _has_light_ink(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)):
        return 255 - cv2.max(cv2.max(red, green), blue)
    return cv2.min(cv2.min(red, green), blue)  # Coloured ink is dark in at least one channel.


def _has_light_ink(grey: np.ndarray) -> bool:
    """Test the skew of the residual from a wide median filter, which estimates the paper."""
    grey = downsample_image(grey, min(max(grey.shape) // POLARITY_SIDE, min(grey.shape) // 16))
    margin = min(max(grey.shape) // 2, 30)
    padded = cv2.copyMakeBorder(grey, *[margin] * 4, cv2.BORDER_REFLECT)
    medians = cv2.medianBlur(padded[1::3, 1::3], max(3, 2 * margin // 3 | 1))
    residual = padded.astype(np.float32) - cv2.resize(medians, padded.shape[::-1])
    return bool((residual * residual * residual)[margin:-margin, margin:-margin].sum() > 0)


def estimate_paper(grey: np.ndarray) -> np.ndarray:
    """Remove the strokes by a morphological closing, which preserves the edges of shadows."""
    radius = max(4, min(grey.shape) // 5)
    kernel, inner = np.ones((2 * radius + 1,) * 2, np.uint8), np.s_[radius:-radius, radius:-radius]

    def pad_image(image: np.ndarray) -> np.ndarray:
        return cv2.copyMakeBorder(image, *[radius] * 4, cv2.BORDER_REPLICATE)

    # Extend an illumination gradient into the padding, but not a stroke along the border.
    dilated = cv2.dilate(pad_image(grey), kernel)
    border_level = pad_image(dilated[inner])
    np.copyto(dilated, border_level, where=dilated < border_level - border_level // 4)
    return cv2.erode(dilated, kernel)[inner]


def check_occlusion(paper: np.ndarray) -> None:
    """Raise UserError if `paper` has a dark region that, unlike a shadow, touches no border."""
    darkest, brightest, *_ = cv2.minMaxLoc(paper)
    if darkest < 0.35 * brightest:
        is_dark = (paper < (darkest + brightest) / 2).view(np.uint8)
        left, top, width, height = cv2.boundingRect(is_dark)
        if min(left, top, paper.shape[1] - left - width, len(paper) - top - height) > 0:
            raise UserError("unreadable: a solid patch may cover some of the writing")


def flatten_ink(image: Image.Image) -> Image.Image:
    """Convert RGBA to RGB, with a background that preserves the ink's contrast."""
    rgba = np.asarray(image)
    alpha = rgba[..., 3]
    if alpha.min() == 255:
        return image.convert("RGB")
    opaque = rgba[alpha > alpha.max() // 2, :3]
    if not len(opaque):
        return Image.new("RGB", image.size)
    colour = np.median(opaque[:: 1 + len(opaque) // 5000], axis=0)
    # The alpha channel is the ink, unless the opaque region is a sheet with ink on it.
    has_contrast = (np.abs(opaque.mean(1) - colour.mean()) > 60).mean() > 0.002
    rows, columns = np.flatnonzero(alpha.any(1)), np.flatnonzero(alpha.any(0))
    if not (has_contrast and len(opaque) > 0.6 * len(rows) * len(columns)):
        return Image.fromarray(alpha).convert("RGB")
    background = Image.new("RGBA", image.size, (*colour.astype(int).tolist(), 255))
    return Image.alpha_composite(background, image).convert("RGB")
