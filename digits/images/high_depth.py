"""Images of more than 8 bits for each channel."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE

from digits.errors import UserError
from digits.images import arrays
from digits.images.arrays import PixelRange
from digits.images.migrations import get_preprocess_options
from digits.images.spec import InputSpec

MIN_LEVELS = 64  # Of the 256. Data that would span fewer gets a window.
OUTLIER_FRACTION = 0.01  # Of the images, such as dark frames, that do not widen the window.
MIN_FILTERED_SIDE = 32  # In a smaller image, a single pixel may be a feature.
MAX_STUCK_FRACTION = 0.02
WINDOW_MARGIN = 0.5  # Of its width, on each side, for the images outside the sample.


def is_high_depth(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;")


def has_16_bit_color(image: Image.Image) -> bool:
    """Whether Pillow will drop the low byte of a file that it has opened and not yet loaded."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(BITSPERSAMPLE, ())  # type: ignore[attr-defined]
    arguments = str([tile.args for tile in getattr(image, "tile", [])])
    return {"PNG": ";16" in arguments, "PPM": "65535" in arguments}.get(image.format or "", False)


def decode_16_bit_color(encoded: bytes) -> np.ndarray:
    """Return uint16 RGB, without any alpha channel."""
    import cv2

    values = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.ndim != 3:
        raise UserError("unreadable: its 16-bit colour cannot be decoded")
    return values[..., 2::-1]


def choose_pixel_range(values: np.ndarray, spec: InputSpec) -> PixelRange:
    """A photo keeps its brightness, and ink is brought to full range."""
    if not (spec.window or spec.is_ink or values.dtype.kind == "f"):
        pixel_max = spec.pixel_max if spec.pixel_max > 255 else 65535
        median = np.median(values.flat[:: 1 + values.size // 4096])
        if median > pixel_max and get_preprocess_options(spec).preserves_high_depth:
            arrays.check_window(median, values.max(), (0, pixel_max), "most of it")
        return 0, pixel_max
    minimum, maximum = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    if spec.window:
        arrays.check_window(minimum, maximum, spec.window, "it")
        return spec.window
    low = min(0, minimum)
    return low, low + (1 if maximum - low <= arrays.OVERSHOOT else max(255, maximum - low))


def measure_extrema(values: np.ndarray) -> tuple[float, float]:
    """The extreme values that fill 2 x 2 pixels, so that a dead or hot pixel does not count."""
    if min(values.shape[:2]) < MIN_FILTERED_SIDE:  # Then only a stuck pixel is ignored.
        is_stuck = np.isin(values, (0, 65535))
        values = values[~is_stuck] if is_stuck.mean() < MAX_STUCK_FRACTION else values
    lows = highs = values
    for axis in (0, 1) if values.ndim > 1 and min(values.shape[:2]) >= MIN_FILTERED_SIDE else ():
        lows, highs = lows.swapaxes(0, axis), highs.swapaxes(0, axis)
        lows, highs = np.fmax(lows[1:], lows[:-1]), np.fmin(highs[1:], highs[:-1])
    return float(np.fmin.reduce(lows, None)), float(np.fmax.reduce(highs, None))


def choose_window(extrema: Sequence[tuple[float, float]], pixel_max: float) -> PixelRange | None:
    """The range to stretch over 8 bits, if the images fill little of 0 to `pixel_max`."""
    lows, highs = np.transpose(extrema)
    low = np.nanquantile(lows, OUTLIER_FRACTION, method="lower")
    high = np.nanquantile(highs, 1 - OUTLIER_FRACTION, method="higher")
    if not 0 < (high - low) * 255 / pixel_max < MIN_LEVELS:
        return None
    margin = WINDOW_MARGIN * (high - low)
    # A background at the lowest possible value stays black.
    return float(max(low - margin, min(0, low))), float(high + margin)


def covers_window(window: PixelRange, other: PixelRange) -> bool:
    """Whether `window` holds the values for which `other` was chosen, without its margins."""
    margin = (other[1] - other[0]) * WINDOW_MARGIN / (1 + 2 * WINDOW_MARGIN)
    return window[0] <= other[0] + (margin if other[0] else 0) and other[1] - margin <= window[1]
