"""Decoding and preprocessing a source's images, and reporting those that fail."""

import hashlib
import os
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from digits.data.labels import LabelRules
from digits.data.sources.base import ArraySource, SampleSource
from digits.distributed import signals
from digits.errors import UserError
from digits.images.arrays import PixelRange
from digits.images.content import hash_images, hash_stored_values
from digits.images.cropping import reduce_image
from digits.images.decoding import WORKING_PIXELS, drop_redundant_channels
from digits.images.high_depth import choose_pixel_range, choose_window, measure_extrema
from digits.images.parallel import map_in_parallel
from digits.images.spec import InputSpec
from digits.terminal import format_truncated_list, log_warning, track_progress
from digits.transforms.preprocessing import ImageSample, create_preprocessor

SAMPLE_SIZE = 200
MEASURED_VALUES = 2048  # Of each high-depth image in the sample.
# A source is refused if its unreadable images exceed both this count and this fraction.
MAX_FAILURE_COUNT, MAX_FAILURE_FRACTION = 5, 0.05


class DecodedSample(NamedTuple):
    key: int  # A hash of the content or, if that cannot be decoded, of the file name.
    values: np.ndarray | None  # uint8 C x H x W, or the bytes of a reduced file.
    error: str = ""


def decode_sample(
    source: SampleSource, index: int, spec: InputSpec, max_short_side: int = 0
) -> DecodedSample:
    """With `max_short_side`, the image is reduced and encoded again, and not preprocessed."""
    preprocessor, name = create_preprocessor(spec), source.get_name(index)
    key = int.from_bytes(hashlib.blake2b(os.fsencode(Path(name).name), digest_size=8).digest())
    try:
        rgb, scale = preprocessor.decode(image := source.read_image(index))
        hashed = rgb
        if (
            spec.prepare == "crop" and rgb.size > 3 * 2 * WORKING_PIXELS
        ):  # As other models reduce it.
            hashed = create_preprocessor(spec.model_copy(update={"prepare": "resize"})).decode(
                image
            )[0]
        key = int(hash_images(drop_redundant_channels(hashed)[None])[0])
        if spec.window and (values := source.read_high_depth(index)) is not None:
            key = int(hash_stored_values(values[None])[0])
        if max_short_side and isinstance(image, bytes):
            return DecodedSample(key, reduce_image(rgb, image, max_short_side))
        return DecodedSample(key, preprocessor.preprocess(rgb, scale, True)[0].planes)
    except UserError as error:
        return DecodedSample(key, None, f"{name}: {error}")


def decode_samples(
    source: SampleSource, indices: Sequence[int], spec: InputSpec, in_parallel: bool = True
) -> Generator[DecodedSample]:
    """Yield the samples in order, showing progress. Raises StopRequested on a signal."""

    def decode_one(index: int) -> DecodedSample:
        return decode_sample(source, index, spec)

    samples = map(decode_one, indices)
    if in_parallel:
        samples = map_in_parallel(decode_one, indices, source.get_byte_count)  # type: ignore[assignment]
    title = f"decoding {len(indices):,} images of {source.origin}"
    with closing(track_progress(samples, len(indices), title)) as tracked:
        for sample in tracked:
            signals.raise_if_stopped()
            yield sample


def report_failures(errors: Sequence[str], source: SampleSource) -> None:
    """Name every image that could not be read, or refuse the source if there are many."""
    count = len(source)
    if len(errors) > max(MAX_FAILURE_COUNT, MAX_FAILURE_FRACTION * count) or len(errors) == count:
        raise UserError(
            f"{len(errors):,} of the {count:,} images of {source.origin} cannot be used: "
            + format_truncated_list(errors, 3)
        )
    for error in errors:
        log_warning(error)


def choose_sample_indices(count: int) -> np.ndarray:
    size = min(SAMPLE_SIZE, count)
    # With jitter, as a fixed stride could hit only one class if the classes are interleaved.
    jitter = np.random.RandomState(0).randint(count // size, size=size)
    return np.arange(size) * count // size + jitter


def sample_images(
    source: SampleSource, rules: LabelRules, candidates: np.ndarray | None = None
) -> ImageSample:
    """Decode some images from throughout the source, or from throughout `candidates`."""
    candidates = np.arange(len(source)) if candidates is None else candidates
    indices = candidates[choose_sample_indices(len(candidates))].tolist()
    pixel_max, window = _measure_range(source, indices)
    source, preprocessor = (
        source.with_pixel_range(window),
        create_preprocessor(InputSpec(window=window)),
    )
    images, errors = {}, []
    for index in indices:
        try:
            image = source.read_image(index)
            if isinstance(image, bytes):
                image = drop_redundant_channels(preprocessor.decode(image)[0])
            images[index] = image
        except UserError as error:
            if source.is_framed:  # The fault is not that of one file.
                raise
            errors.append(f"{source.get_name(index)}: {error}")
    if not images:
        raise UserError(f"the images of {source.origin} cannot be used: {errors[0]}")
    labels = source.read_labels(list(images), rules)
    return ImageSample(list(images.values()), labels, pixel_max, source.is_framed, window)


def _measure_range(source: SampleSource, indices: list[int]) -> tuple[float, PixelRange | None]:
    """Return the value of full brightness, and a window if the images fill little of that range."""
    pixel_max, is_array = source.pixel_max, isinstance(source, ArraySource)
    extrema, samples, has_8_bit_images = [], [], False
    for index in indices:
        with suppress(UserError):  # Decoding reports it.
            if (values := source.read_high_depth(index)) is None:
                has_8_bit_images = True
                continue
            if not (values.dtype.kind == "f" or is_array):
                pixel_max = max(pixel_max, 2 ** int(values.max()).bit_length() - 1)
            extrema.append(measure_extrema(values))
            samples.append(values.flat[:: 1 + values.size // MEASURED_VALUES])
    if has_8_bit_images or not samples:
        return pixel_max, None
    values, full_scale = np.concatenate(samples), pixel_max
    if not is_array:
        full_scale = choose_pixel_range(values, InputSpec(prepare="resize", pixel_max=pixel_max))[1]
    levels = np.nan_to_num(values * (255 / full_scale))
    is_lossless = np.allclose(levels, levels.round(), 0, 1e-3) and np.ptp(levels)
    return pixel_max, None if is_lossless else choose_window(extrema, full_scale)
