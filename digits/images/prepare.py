"""The public entry to preprocessing, for use with an exported model. It needs no torch."""

from digits.images.decoding import ImageInput
from digits.images.spec import InputSpec
from digits.transforms.preprocessing import PreprocessedImage, create_preprocessor

MNIST_SPEC = InputSpec()


def prepare(
    picture: ImageInput, single: bool = False, spec: InputSpec = MNIST_SPEC
) -> list[PreprocessedImage]:
    """Return the whole image, its line of writing, or its digits from left to right.

    With `single`, the image is known to hold one digit, so separate strokes belong to it.
    Raises ValueError for a blank or unreadable image.
    """
    preprocessor = create_preprocessor(spec)
    return preprocessor.preprocess(*preprocessor.decode(picture), single)
