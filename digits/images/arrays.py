"""Arrays of images in any axis order, dtype and value range."""

import math

import numpy as np
from PIL import Image

from digits.errors import UserError
from digits.images.migrations import get_preprocess_options
from digits.images.spec import MNIST_SIZE, InputSpec

CHUNK_VALUES, SAMPLED_VALUES = 1 << 22, 1 << 16
OVERSHOOT = 1.1  # Resampling and rounding leave values a little outside their range.
MAX_SMALL_RANGE = 32  # Integer pixels with a maximum up to this use it as their range: 0 to 16.
MAX_SIDE = 16384
BACKGROUND_GRAY = 128  # For transparent pixels. Both black and white stay visible on it.

PixelRange = tuple[float, float]  # The stored values that become 0 and 255.


def to_channels_last(values: np.ndarray, origin: object) -> np.ndarray:
    """A view of a stack of images as N x H x W x C."""
    if values.dtype.kind not in "buif":
        raise UserError(f"{origin} should hold numbers, not {values.dtype}")
    shape = values.shape[1:]
    sides = [side for side in shape if side != 1]
    if len(sides) == 1 and math.isqrt(sides[0]) ** 2 == sides[0]:
        values = values.reshape(len(values), math.isqrt(sides[0]), math.isqrt(sides[0]), 1)
    elif len(shape) == 2:
        values = values[..., None]
    elif len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3):
        values = values.transpose(0, 2, 3, 1)
    if values.ndim != 4 or values.shape[3] not in (1, 3, 4) or not all(values.shape[1:]):
        raise UserError(
            f"{origin} should be N x H x W, with or without an axis of 1 or 3 channels, "
            f"not of shape {values.shape}"
        )
    if not len(values):
        raise UserError(f"{origin} holds no images")
    if max(values.shape[1:]) > MAX_SIDE:
        raise UserError(f"{origin} has images over the limit of {MAX_SIDE:,} pixels a side")
    return values


def is_stack(values: np.ndarray, spec: InputSpec, origin: object) -> bool:
    """Whether `values` is a batch of images for this `spec`, and not one image."""
    shape = values.shape
    if len(shape) == 2:
        is_flat = shape != spec.size and shape[1] in (784, spec.height * spec.width)
        return is_flat and not spec.is_variable_width  # A single line can have that width.
    if len(shape) != 3:
        return len(shape) > 3
    if shape[1:] == (784, 1) or (shape[1:] == spec.size and shape[0] != 3):
        return True
    is_channels_last = shape[2] in (1, 3, 4)
    is_channels_first = shape[0] == 3 and (spec.channels == 3 or spec.is_variable_width)
    if is_channels_last or is_channels_first:
        return False
    if (
        len(values) in (3, 4)
        and shape[1:] not in (spec.size, MNIST_SIZE)
        and _are_correlated(values[:3])
    ):
        raise UserError(
            f"{origin} may be one colour image or {len(values)} grey ones: "
            "give one as H x W x C, or several as N x H x W x 1"
        )
    return True


def _are_correlated(planes: np.ndarray) -> bool:
    """Whether any two planes correlate strongly, as the channels of one image do."""
    if planes.dtype.kind not in "buif" or not planes.size:
        return False
    with np.errstate(invalid="ignore", divide="ignore"):  # A constant plane gives NaN.
        correlations = np.corrcoef(planes.reshape(len(planes), -1))
    return bool((np.abs(np.triu(correlations, 1)) > 0.98).any())


def split_into_chunks(values: np.ndarray) -> list[slice]:
    step = max(1, CHUNK_VALUES // math.prod(values.shape[1:]))
    return [slice(start, start + step) for start in range(0, len(values), step)]


def infer_pixel_range(values: np.ndarray, origin: object, spec: InputSpec) -> PixelRange:
    if not uses_window(spec, values.dtype.itemsize > 1, origin):
        return 0, infer_pixel_max(values, origin, spec)
    assert spec.window
    sample = values[:: max(1, len(values) // 64)]
    check_window(sample.min(), sample.max(), spec.window, origin)
    return spec.window


def uses_window(spec: InputSpec, is_high_depth: bool, origin: object) -> bool:
    if spec.window and not (is_high_depth or spec.is_ink):
        raise UserError(
            f"{origin} has 8-bit values, and this model takes values from "
            f"{spec.window[0]:g} to {spec.window[1]:g}"
        )
    return bool(spec.window) and is_high_depth


def check_window(minimum: float, maximum: float, window: PixelRange, origin: object) -> None:
    if not (maximum >= window[0] and minimum <= window[1]):
        raise UserError(
            f"{origin} has values from {minimum:g} to {maximum:g}, and this model takes them from "
            f"{window[0]:g} to {window[1]:g}"
        )


def infer_pixel_max(values: np.ndarray, origin: object, spec: InputSpec | None = None) -> float:
    """The value that means full brightness. A trained model's `spec` resolves ambiguity."""
    images = values[:: max(1, len(values) // 64)]
    stride = max(1, math.isqrt(images.size // SAMPLED_VALUES))
    sample = images[:, ::stride, ::stride]
    positive = sample[sample > 0].astype(float)
    percentile_99 = float(np.quantile(positive, 0.99)) if len(positive) else 0
    if values.dtype == np.uint8 and percentile_99 > 127:
        return 255
    maximum = _find_maximum(values, origin)
    is_photo = spec and not spec.is_ink
    if spec and not get_preprocess_options(spec).infers_pixel_range:
        return 1 if maximum <= OVERSHOOT else 255
    if maximum <= OVERSHOOT and not (is_photo and values.dtype.kind in "iu"):
        return 1
    # Ink is at full strength in many pixels, but a photo can be dark with a few highlights.
    is_ink_stack = spec and not is_photo and len(values) > 1
    if (percentile_99 <= 1 and (positive % 1).any()) or (
        is_ink_stack and maximum > 2 * percentile_99
    ):
        raise UserError(
            f"{origin} has pixels up to {percentile_99:.3g}, but also one of {maximum:g}: clip them"
        )
    if spec and is_photo:
        return _match_training_range(maximum, values.dtype, spec.pixel_max, origin)
    if (positive % 1).any() and not MAX_SMALL_RANGE < maximum <= 255 * OVERSHOOT:
        raise UserError(f"{origin} has pixels up to {maximum:g}: scale them to 1 or to 255")
    if maximum <= (127 if is_ink_stack else MAX_SMALL_RANGE):
        return maximum
    if maximum <= 255 * OVERSHOOT:
        return 255
    return maximum if spec else 2 ** math.ceil(math.log2(maximum + 1)) - 1  # 12 or 16 bits.


def _find_maximum(values: np.ndarray, origin: object) -> float:
    extrema = np.array(
        [(values[part].min(), values[part].max()) for part in split_into_chunks(values)], float
    )
    minimum, maximum = extrema.min(), extrema.max()
    if not (math.isfinite(maximum) and minimum >= (1 - OVERSHOOT) * max(maximum, 1)):
        raise UserError(
            f"{origin} should hold pixels from 0 to 1 or 255, not {minimum:g} to {maximum:g}"
        )
    return float(maximum)


def _match_training_range(
    maximum: float, dtype: np.dtype, training_max: float, origin: object
) -> float:
    """Keep the training arrays' range, as a photo's class can depend on its brightness."""
    if maximum <= training_max * OVERSHOOT and not (dtype == np.uint8 and training_max > 255):
        return training_max
    if maximum <= 255 * OVERSHOOT:
        return 255
    raise UserError(
        f"{origin} has pixels up to {maximum:g}, where the model's went up to {training_max:g}"
    )


def quantize(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    if values.dtype == np.uint8 and pixel_range == (0, 255):
        return values
    low, high = pixel_range
    scaled = (values - np.float64(low) if low else values).astype(np.float32)
    scaled *= np.float32(255 / (high - low))
    return np.rint(scaled, out=scaled).clip(0, 255).astype(np.uint8)


def to_uint8(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """N x H x W x C as uint8, with one channel or three."""
    values = quantize(values, pixel_range)
    if values.shape[3] == 4:
        values = np.stack([np.asarray(composite_on_gray(Image.fromarray(each))) for each in values])
    return values


def to_rgb(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.broadcast_to(image, (*image.shape[:2], 3)))


def composite_on_gray(rgba: Image.Image) -> Image.Image:
    background = Image.new("RGBA", rgba.size, (*[BACKGROUND_GRAY] * 3, 255))
    return Image.alpha_composite(background, rgba).convert("RGB")


def resize(image: np.ndarray, spec: InputSpec) -> np.ndarray:
    """H x W x C, stretched to the spec's size so that none of it is cut off."""
    if image.shape == (*spec.size, spec.channels):
        return image
    converted = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    converted = converted.convert("RGB" if spec.channels == 3 else "L")
    resized = converted.resize(spec.size[::-1], Image.Resampling.BILINEAR, reducing_gap=3)
    return np.asarray(resized).reshape(*spec.size, spec.channels)
