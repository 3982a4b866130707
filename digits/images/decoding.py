"""Decoding an image to upright 8-bit RGB, reduced if it is large."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from digits.errors import UserError, summarize_error
from digits.images import arrays, pages
from digits.images.high_depth import (
    MIN_LEVELS,
    choose_pixel_range,
    decode_16_bit_color,
    has_16_bit_color,
    is_high_depth,
)
from digits.images.migrations import get_preprocess_options
from digits.images.spec import InputSpec

# Only these are opened, as some of Pillow's other formats, such as EPS, run an external program.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "GIF", "WEBP", "PPM", "AVIF")
MAX_PIXELS = 150_000_000
MAX_BYTES = 1 << 30
WORKING_PIXELS = 1_000_000
CROP_WORKING_PIXELS = 12_000_000  # A camera's photo is not reduced, so that it matches timm's.
MAX_UNDIVIDED_PIXELS = 20_250_000  # A larger image is converted in strips, to save memory.
TRANSPOSES: dict[object, Image.Transpose] = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageInput = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
AlphaFlattener = Callable[[Image.Image], Image.Image]


def read_image_file(path: str | os.PathLike[str]) -> bytes:
    try:
        if page := pages.parse_page_name(path):
            return pages.read_page(*page, MAX_PIXELS)
        if Path(path).stat().st_size > MAX_BYTES:
            raise UserError(f"over the limit of {MAX_BYTES >> 30} GB")
        return Path(path).read_bytes()
    except UserError:
        raise
    except IsADirectoryError:
        raise UserError("unreadable: a directory with no images") from None
    except pages.DECODING_ERRORS as error:
        raise UserError(f"unreadable: {summarize_error(error)}") from None


def decode_image(
    image: ImageInput, spec: InputSpec, flatten_alpha: AlphaFlattener
) -> tuple[np.ndarray, float]:
    """Return H x W x 3, and the factor by which the image was downscaled."""
    if isinstance(image, np.ndarray):
        return _convert_to_rgb(_convert_array(image, spec), spec, flatten_alpha)
    if isinstance(image, Image.Image):
        arrays.uses_window(spec, is_high_depth(image), "it")
        return _convert_to_rgb(image, spec, flatten_alpha)
    if not isinstance(image, bytes | str | os.PathLike):
        raise UserError(f"expected a path, bytes, a Pillow image or an array, not {type(image)}")
    encoded = image if isinstance(image, bytes) else read_image_file(image)
    with _open_image(encoded) as opened:
        if (page_count := len(pages.find_page_frames(opened)[0])) > 1:
            raise UserError(
                f"unreadable: it has {page_count} pages: "
                "give it the suffix .tif, and name one as in FILE.tif:1"
            )
        width, factor = opened.width, _compute_excess(opened, spec)
        if factor >= 2:  # JPEG can decode directly at a reduced size.
            opened.draft(None, (int(opened.width / factor), int(opened.height / factor)))
        is_16_bit_color = has_16_bit_color(opened)
        arrays.uses_window(spec, is_16_bit_color or is_high_depth(opened), "it")
        loaded = _restore_low_byte(opened, encoded, spec) if is_16_bit_color else opened
        rgb, scale = _convert_to_rgb(loaded, spec, flatten_alpha)
        return rgb, scale * width / opened.width


def _compute_excess(image: Image.Image, spec: InputSpec) -> float:
    """The factor by which each side exceeds the working size."""
    max_pixels = CROP_WORKING_PIXELS if spec.prepare == "crop" else WORKING_PIXELS
    return (image.width * image.height / max_pixels) ** 0.5


def is_grey(rgb: np.ndarray) -> bool:
    return bool((rgb[0, :, 1:] == rgb[0, :, :1]).all() and (rgb[..., 1:] == rgb[..., :1]).all())


def drop_redundant_channels(rgb: np.ndarray) -> np.ndarray:
    return rgb[..., :1] if is_grey(rgb) else rgb


def read_high_depth(encoded: bytes) -> np.ndarray | None:
    """The stored values of an image of more than 8 bits, and None for any other."""
    with _open_image(encoded) as image:
        if has_16_bit_color(image):
            return decode_16_bit_color(encoded)
        return np.asarray(image) if is_high_depth(image) else None


@contextmanager
def _open_image(encoded: bytes) -> Iterator[Image.Image]:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(BytesIO(encoded), "r", FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise UserError("unreadable: not a PNG, JPEG, BMP, TIFF, GIF, WebP or AVIF image") from None
    except pages.DECODING_ERRORS as error:
        raise UserError(f"unreadable: {summarize_error(error)}") from None


def _restore_low_byte(image: Image.Image, encoded: bytes, spec: InputSpec) -> Image.Image:
    """The high byte of 16-bit colour suffices only if the values fill their range."""
    if not get_preprocess_options(spec).preserves_high_depth:
        return image
    if not spec.window:
        is_dark = spec.is_ink and max(high for _, high in image.getextrema()[:3]) < MIN_LEVELS  # type: ignore[misc]
        if not (is_dark or (not spec.is_ink and 255 < spec.pixel_max < 65535)):
            return image
    values = decode_16_bit_color(encoded)
    restored = Image.fromarray(_quantize_in_strips(values, spec))
    if image.mode == "RGBA":
        restored.putalpha(image.getchannel("A"))
    restored.info = {"exif": image.getexif().tobytes()} if image.format == "PNG" else {}
    return restored


def _convert_array(array: np.ndarray, spec: InputSpec) -> Image.Image:
    image = array[0] if array.shape[:-3] == (1,) else array  # It may be a batch of one.
    stack = arrays.to_channels_last(image[None], "the array")
    # Any alpha channel is kept, as it may hold the ink.
    [image] = arrays.quantize(stack, arrays.infer_pixel_range(stack, "the array", spec))
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def _quantize_in_strips(values: np.ndarray, spec: InputSpec) -> np.ndarray:
    pixel_range, pixels = choose_pixel_range(values, spec), np.empty(values.shape, np.uint8)
    for rows in arrays.split_into_chunks(values):
        pixels[rows] = arrays.quantize(np.nan_to_num(values[rows]), pixel_range)
    return pixels


def _convert_to_rgb(
    image: Image.Image, spec: InputSpec, flatten_alpha: AlphaFlattener
) -> tuple[np.ndarray, float]:
    image.load()  # This applies a TIFF's orientation tag, and removes it.
    # `exif_transpose` also rewrites the other tags, and fails if any of them is malformed.
    transpose = TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation))
    if is_high_depth(image):  # Pillow would clip these at 255.
        image = Image.fromarray(_quantize_in_strips(np.asarray(image), spec))
    if transpose is not None:
        image = image.transpose(transpose)
    factor = max(1, round(_compute_excess(image, spec)))

    def convert_part(part: Image.Image, flatten: AlphaFlattener) -> Image.Image:
        if part.has_transparency_data:
            part = flatten(part.convert("RGBA"))
        elif part.mode != "RGB":
            part = part.convert("RGB")
        return part.reduce(factor) if factor > 1 else part

    if factor == 1 or image.width * image.height <= MAX_UNDIVIDED_PIXELS:
        return np.asarray(convert_part(image, flatten_alpha)), factor
    # Ink's background depends on the whole image, so it is flattened after the reduction.
    flatten_strip = (lambda strip: strip) if spec.is_ink else flatten_alpha
    strip_height = factor * max(1, WORKING_PIXELS // (factor * image.width))
    boxes = (
        (0, top, image.width, min(top + strip_height, image.height))
        for top in range(0, image.height, strip_height)
    )
    strips = [np.asarray(convert_part(image.crop(box), flatten_strip)) for box in boxes]
    pixels = np.concatenate(strips)
    is_flat = pixels.shape[2] == 3
    return pixels if is_flat else np.asarray(flatten_alpha(Image.fromarray(pixels))), factor
