"""`data.prepare=crop`: a centre crop for evaluation, and random resized crops for training."""

import math
import warnings
from collections.abc import Iterable
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from digits.errors import UserError
from digits.images.content import mix_bits
from digits.images.spec import InputSpec

MAX_LOG_ASPECT = math.log(4 / 3)
ATTEMPT_COUNT = 10  # For a random box that fits, as in torchvision.
DEFAULT_MIN_AREA = 0.08
OVERSAMPLING = 2  # A cached image's short side is at most this multiple of the crop's.
MAX_CACHED_SIDE, JPEG_QUALITY = 16384, 90
MAX_ASPECT = 500  # Resizing a thinner image by its short side would exhaust the memory.

Box = tuple[float, float, float, float]  # Left, top, right and bottom.


def crop_center(rgb: np.ndarray, spec: InputSpec) -> tuple[np.ndarray, Box]:
    """Return the pixels that timm's evaluation transform gives, and their box in `rgb`."""
    height, width = rgb.shape[:2]
    _check_aspect(rgb)
    new_height, new_width = (math.floor(side / spec.crop_pct) for side in spec.size)
    ratios, fill = (height / new_height, width / new_width), None
    if spec.crop_mode == "center" and new_height == new_width:
        short = min(height, width)
        new_height, new_width = int(new_height * height / short), int(new_width * width / short)
    elif spec.crop_mode != "squash":
        ratio = min(ratios) if spec.crop_mode == "center" else max(ratios)
        new_height, new_width = (max(1, round(side / ratio)) for side in (height, width))
        fill = tuple(round(255 * value) for value in spec.mean) if len(spec.mean) == 3 else None
    resampling = Image.Resampling[spec.interpolation.upper()]
    resized = Image.fromarray(rgb).resize((new_width, new_height), resampling)
    top, left = (
        round(excess / 2) if excess >= 0 else -(-excess // 2)
        for excess in (new_height - spec.height, new_width - spec.width)
    )
    canvas = Image.new("RGB", spec.size[::-1], fill or 0)
    canvas.paste(resized, (-left, -top))
    x, y = width / new_width, height / new_height
    right, bottom = min(new_width, left + spec.width), min(new_height, top + spec.height)
    pixels = np.asarray(canvas if spec.channels == 3 else canvas.convert("L"))
    return pixels, (max(0, left) * x, max(0, top) * y, right * x, bottom * y)


def reduce_image(rgb: np.ndarray, encoded: bytes, max_short_side: int) -> np.ndarray:
    """The bytes of a file that OpenCV decodes to `rgb`, or to a smaller copy if that is large."""
    import cv2  # Its import is slow.

    _check_aspect(rgb)
    sides = rgb.shape[1::-1]
    scale = min(max_short_side / min(sides), MAX_CACHED_SIDE / max(sides))
    if scale >= 1:
        with warnings.catch_warnings(action="ignore"), Image.open(BytesIO(encoded)) as image:
            is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            is_plain = image.format == "JPEG" and image.mode in ("RGB", "L") and image.size == sides
            if is_plain and is_upright:
                return np.frombuffer(encoded, np.uint8)
        return cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1]
    size = [max(1, round(side * scale)) for side in sides]
    bgr = cv2.cvtColor(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]


def _check_aspect(rgb: np.ndarray) -> None:
    if max(rgb.shape[:2]) > MAX_ASPECT * min(rgb.shape[:2]):
        raise UserError(f"one side is over {MAX_ASPECT} times as long as the other")


class RandomCrop(NamedTuple):
    size: tuple[int, int]  # Height and width.
    min_area: float  # As a fraction of the image. With 0, the crop is the largest central one.

    @property
    def max_short_side(self) -> int:
        return OVERSAMPLING * max(self.size)

    def decode_crops(
        self, payloads: Iterable[bytes], rows: np.ndarray, seed: int, channel_count: int
    ) -> np.ndarray:
        """Return uint8 N x C x H x W. Each crop is a function of its row and `seed`."""
        import cv2

        pixels = np.empty((len(rows), channel_count, *self.size), np.uint8)
        mode = cv2.IMREAD_COLOR_RGB if channel_count == 3 else cv2.IMREAD_GRAYSCALE
        keys = mix_bits(rows.astype(np.uint64) + mix_bits(np.array([seed], np.uint64)))
        draws = mix_bits(keys[:, None] + np.arange(2 + 2 * ATTEMPT_COUNT, dtype=np.uint64))
        uniform = ((draws >> 11) / 2.0**53).tolist()
        for payload, planes, own_draws in zip(payloads, pixels, uniform, strict=True):
            image = cv2.imdecode(np.frombuffer(payload, "u1"), mode | cv2.IMREAD_IGNORE_ORIENTATION)
            rows_and_columns = self.choose_window(len(image), image.shape[1], own_draws)
            cv2.split(cv2.resize(image[rows_and_columns], self.size[::-1]), list(planes))
        return pixels

    def choose_window(self, height: int, width: int, draws: list[float]) -> tuple[slice, slice]:
        """torchvision's `RandomResizedCrop`, with the aspect ratio relative to the output's."""
        aspect, (y, x, *attempts) = self.size[1] / self.size[0], draws
        for index in range(0, len(attempts) if self.min_area else 0, 2):
            area = height * width * (self.min_area + attempts[index] * (1 - self.min_area))
            ratio = aspect * math.exp((2 * attempts[index + 1] - 1) * MAX_LOG_ASPECT)
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                break
        else:
            slack = math.exp(MAX_LOG_ASPECT) if self.min_area else 1
            rows = max(1, min(height, round(width / aspect * slack)))
            columns, y, x = max(1, min(width, round(height * aspect * slack))), 0.5, 0.5
        top, left = int(y * (height - rows + 1)), int(x * (width - columns + 1))
        return slice(top, top + rows), slice(left, left + columns)
