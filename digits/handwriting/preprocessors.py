"""`data.prepare=ink`, and the line input of a reader.

The image processing is imported inside the methods: OpenCV's import is slow, and training on
MNIST does not need it.
"""

from typing import Any

import numpy as np
from PIL import Image

from digits.errors import UserError
from digits.images import arrays
from digits.images.decoding import is_grey
from digits.images.migrations import get_preprocess_options
from digits.images.spec import LINE_STEP, MNIST_SIZE, measure_line_width
from digits.transforms.preprocessing import (
    BLANK_IMAGE_ERROR,
    ArrayConverter,
    Box,
    ImageSample,
    PreprocessedImage,
    Preprocessor,
    PreprocessResult,
    scale_box,
    squeeze_channels,
)


class InkPreprocessor(Preprocessor):
    """Redraws each digit light on dark, in MNIST's frame or in that of the training arrays."""

    def flatten_alpha(self, rgba: Image.Image) -> Image.Image:
        from digits.handwriting.ink import flatten_ink

        return flatten_ink(rgba)

    def preprocess(self, rgb: np.ndarray, scale: float, single: bool) -> list[PreprocessedImage]:
        from digits.handwriting.framing import convert_frame, frame_digits

        spec, (height, width, _) = self.spec, rgb.shape
        if (height, width) == spec.native_size and is_grey(rgb):
            [planes] = self.convert_framed(rgb[None, ..., :1])
            if not planes.any():
                raise UserError(BLANK_IMAGE_ERROR)
            return [PreprocessedImage(planes[0], scale_box((0, 0, width, height), scale))]
        results, options = [], get_preprocess_options(spec)
        for pixels, box, is_ambiguous in frame_digits(rgb, single, options.detects_crops):
            if spec.native_size and spec.native_frame:
                pixels = convert_frame(pixels, spec.native_size, spec.native_frame)
            pixels = squeeze_channels(arrays.resize(pixels[..., None], spec))
            results.append(PreprocessedImage(pixels, scale_box(box, scale), (0, 1), is_ambiguous))
        return results

    def is_framed(self, shape: tuple[int, ...]) -> bool:
        return shape[2] == 1 and shape[:2] in (MNIST_SIZE, self.spec.native_size)

    def convert_framed(self, images: np.ndarray) -> np.ndarray:
        if get_preprocess_options(self.spec).has_polarity_per_image:
            is_inverted = _is_dark_on_light(images, self.spec.dark_on_light)
            if is_inverted.any():
                images = np.where(is_inverted[:, None, None, None], 255 - images, images)
        return super().convert_framed(images)

    def create_converter(
        self, values: np.ndarray, pixel_range: arrays.PixelRange
    ) -> ArrayConverter:
        if not get_preprocess_options(self.spec).has_polarity_per_image:
            corners = arrays.to_uint8(values[:, ::27, ::27], pixel_range)
            if corners.mean() > 127:
                return lambda rows: self.convert_framed(255 - arrays.to_uint8(rows, pixel_range))
        return super().create_converter(values, pixel_range)

    def wrap_framed(self, planes: np.ndarray, box: Box) -> PreprocessResult:
        return super().wrap_framed(planes, box) if planes.any() else BLANK_IMAGE_ERROR

    @classmethod
    def is_suitable(cls, sample: ImageSample) -> bool:
        from digits.handwriting.detection import is_handwriting

        images = list(map(arrays.to_rgb, sample.images))
        return is_handwriting(images, sample.labels, sample.is_framed)

    @classmethod
    def finds_sequences(cls, sample: ImageSample) -> bool:
        from digits.handwriting.detection import has_digit_rows

        return has_digit_rows(list(map(arrays.to_rgb, sample.images)))

    @classmethod
    def measure_framing(cls, sample: ImageSample, keeps_size: bool) -> dict[str, Any]:
        """Grey arrays of one size keep their own frame, unless that is MNIST's."""
        from digits.handwriting.framing import match_mnist_frame, measure_frame

        if not sample.is_framed:
            return {}
        is_inverted = bool(np.mean([image.mean() for image in sample.images]) > 127)
        (height, width, channels), *other_shapes = {image.shape for image in sample.images}
        is_native = keeps_size
        if (height, width) == MNIST_SIZE:
            images = [arrays.to_rgb(image) for image in sample.images if image.any()]
            matches = [match_mnist_frame(image) is not None for image in images]
            is_native = sum(matches) < 0.99 * len(matches)
        fields: dict[str, Any] = {"dark_on_light": is_inverted}
        if is_native and channels == 1 and not other_shapes:
            inks = (255 - each[..., 0] if is_inverted else each[..., 0] for each in sample.images)
            fields |= {"native_size": (height, width), "native_frame": measure_frame(inks)}
        return fields

    @staticmethod
    def center_crop(digit: np.ndarray) -> np.ndarray:
        """Place a tightly cropped, light-on-dark digit in MNIST's frame."""
        from digits.handwriting.framing import fit_to_mnist_frame

        return fit_to_mnist_frame(digit)


class LinePreprocessor(Preprocessor):
    """Crops one line of writing to the spec's height, keeping its aspect ratio."""

    flatten_alpha = InkPreprocessor.flatten_alpha

    def preprocess(self, rgb: np.ndarray, scale: float, single: bool) -> list[PreprocessedImage]:
        from digits.handwriting.lines import frame_line

        strip, (left, top, right, bottom) = frame_line(rgb, self.spec.height)
        pixels = np.pad(strip, ((0, 0), (0, 2 * LINE_STEP)))[:, : measure_line_width(strip.max(0))]
        box = scale_box((max(left, 0), top, min(right, rgb.shape[1]), bottom), scale)
        columns = left * scale, (right * scale - left * scale) / strip.shape[1]
        return [PreprocessedImage(pixels, box, columns)]

    def is_framed(self, shape: tuple[int, ...]) -> bool:
        return False


def _is_dark_on_light(images: np.ndarray, default: bool) -> np.ndarray:
    """Each image gets `default`, unless its border disagrees. Then its mean level decides."""
    edges = images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]
    border = np.concatenate(edges, 1).mean((1, 2), np.float32)
    disagreeing = np.flatnonzero(border < 96 if default else border > 160)
    result = np.full(len(images), default)
    result[disagreeing] = images[disagreeing].mean((1, 2, 3), np.float32) > 127
    return result
