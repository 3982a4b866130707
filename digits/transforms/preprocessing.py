"""From an image to a model's input, for training, evaluation and prediction alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from digits.errors import UserError
from digits.images import arrays
from digits.images.arrays import PixelRange
from digits.images.cropping import crop_center
from digits.images.decoding import ImageInput, decode_image
from digits.images.spec import InputSpec
from digits.registry import PREPROCESSORS

BLANK_IMAGE_ERROR = "blank: no digit was found"

Box = tuple[int, int, int, int]  # Left, top, right and bottom.
ArrayConverter = Callable[[np.ndarray], np.ndarray]


class PreprocessedImage(NamedTuple):
    pixels: np.ndarray  # uint8, H x W, or H x W x 3 for a colour model.
    box: Box  # In the upright image's pixels.
    # For a line: the x of its first column in the image, and the width of a column there.
    columns: tuple[float, float] = (0, 1)
    is_ambiguous: bool = False  # Whether it may be something other than one digit.

    @property
    def planes(self) -> np.ndarray:
        """The pixels as C x H x W."""
        return self.pixels[None] if self.pixels.ndim == 2 else self.pixels.transpose(2, 0, 1)

    @property
    def input(self) -> np.ndarray:
        """The model's input: float32 C x H x W in [0, 1]."""
        return self.planes / np.float32(255)


PreprocessResult = list[PreprocessedImage] | str  # A string is the error message.


class ImageSample(NamedTuple):
    """Some training images, from which the input spec is inferred."""

    images: list[np.ndarray]  # uint8, H x W x 1 or 3.
    labels: Sequence[str]
    pixel_max: float
    is_framed: bool  # Whether the images are already cropped and sized, as in an array.
    window: PixelRange | None = None


class Preprocessor:
    """Stretches the whole image to the spec's size. Subclasses locate content in the image."""

    def __init__(self, spec: InputSpec) -> None:
        self.spec = spec

    def decode(self, image: ImageInput) -> tuple[np.ndarray, float]:
        return decode_image(image, self.spec, self.flatten_alpha)

    def flatten_alpha(self, rgba: Image.Image) -> Image.Image:
        return arrays.composite_on_gray(rgba)

    def preprocess(self, rgb: np.ndarray, scale: float, single: bool) -> list[PreprocessedImage]:
        """`rgb` is smaller than the original by `scale`. With `single`, it holds one object."""
        self._check_size(rgb.shape[:2])
        pixels, box = self.frame_image(self._restore_range(rgb))
        return [PreprocessedImage(pixels, scale_box(box, scale))]

    def frame_image(self, rgb: np.ndarray) -> tuple[np.ndarray, Sequence[float]]:
        """Return the model's pixels, and their box in `rgb`."""
        return squeeze_channels(arrays.resize(rgb, self.spec)), (0, 0, rgb.shape[1], rgb.shape[0])

    def _restore_range(self, rgb: np.ndarray) -> np.ndarray:
        is_in_training_range = self.spec.pixel_max < 255 and 1 < rgb.max() <= self.spec.pixel_max
        if is_in_training_range and not self.spec.window:
            [rgb] = arrays.to_uint8(rgb[None], (0, self.spec.pixel_max))
        return rgb

    def try_preprocess(self, image: ImageInput, single: bool = False) -> PreprocessResult:
        try:
            return self.preprocess(*self.decode(image), single)
        except UserError as error:
            return str(error)

    def is_framed(self, shape: tuple[int, ...]) -> bool:
        """Whether arrays of this H x W x C need only `convert_framed`, and not `preprocess`."""
        return True

    def convert_framed(self, images: np.ndarray) -> np.ndarray:
        """From uint8 N x H x W x C to N x C x H x W in the spec's channels and size."""
        if images.shape[1:] != (*self.spec.size, self.spec.channels):
            images = np.stack([arrays.resize(image, self.spec) for image in images])
        return images.transpose(0, 3, 1, 2)

    def create_converter(self, values: np.ndarray, pixel_range: PixelRange) -> ArrayConverter:
        """Return the function that converts any rows of the framed array `values`."""
        self._check_size(values.shape[1:3])
        return lambda rows: self.convert_framed(arrays.to_uint8(rows, pixel_range))

    def wrap_framed(self, planes: np.ndarray, box: Box) -> PreprocessResult:
        return [PreprocessedImage(squeeze_channels(planes.transpose(1, 2, 0)), box)]

    def preprocess_array(
        self, values: np.ndarray, origin: object, single: bool = False
    ) -> Iterator[PreprocessResult]:
        """Preprocess each image of an array, as training would."""
        values = arrays.to_channels_last(values, origin)
        pixel_range = arrays.infer_pixel_range(values, origin, self.spec)
        box, is_framed = (0, 0, values.shape[2], values.shape[1]), self.is_framed(values.shape[1:])
        convert = self.create_converter(values, pixel_range)
        for rows in arrays.split_into_chunks(values):
            if is_framed:
                yield from (self.wrap_framed(planes, box) for planes in convert(values[rows]))
            else:
                images = arrays.to_uint8(values[rows], pixel_range)
                yield from (self.try_preprocess(image, single) for image in images)

    @classmethod
    def is_suitable(cls, sample: ImageSample) -> bool:
        """Whether `data.prepare=auto` may choose this preprocessor."""
        return True

    @classmethod
    def finds_sequences(cls, sample: ImageSample) -> bool:
        """Whether most images hold several of the objects that this preprocessor locates."""
        return False

    @classmethod
    def measure_framing(cls, sample: ImageSample, keeps_size: bool) -> dict[str, Any]:
        """The `InputSpec` fields that describe how the training arrays are framed."""
        return {}

    def _check_size(self, size: tuple[int, ...]) -> None:
        if (expected := self.spec.source_size) and size != expected:
            raise UserError(
                f"the size is {size[0]} x {size[1]}, and this model's Dataset gave images of "
                f"{expected[0]} x {expected[1]}: resize or crop the image as that Dataset does"
            )


class CropPreprocessor(Preprocessor):
    """Resizes with the aspect ratio kept, and takes the centre."""

    def frame_image(self, rgb: np.ndarray) -> tuple[np.ndarray, Sequence[float]]:
        return crop_center(rgb, self.spec)

    def is_framed(self, shape: tuple[int, ...]) -> bool:
        return False


def create_preprocessor(spec: InputSpec) -> Preprocessor:
    return PREPROCESSORS.load(spec.prepare)(spec)


def scale_box(box: Sequence[float], scale: float) -> Box:
    left, top, right, bottom = (round(scale * edge) for edge in box)
    return left, top, right, bottom


def squeeze_channels(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels
