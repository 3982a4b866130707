"""From a source to a data set, under a model's input spec and a task's target encoding."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from digits.data.cache import ImageCache
from digits.data.cached_datasets import CachedDataset, RandomCropDataset
from digits.data.datasets import (
    DecodedImages,
    Shape,
    SourceDataset,
    StoredDataset,
    compute_probe_checksum,
)
from digits.data.decoding import decode_samples, report_failures
from digits.data.labels import TargetEncoder, get_label_key
from digits.data.sources.base import ArraySource, EncodedSource, SampleSource
from digits.data.sources.python import DatasetSource
from digits.distributed.seeding import preserve_generators
from digits.errors import UserError
from digits.images import arrays
from digits.images.content import hash_images, hash_stored_values
from digits.images.cropping import RandomCrop
from digits.images.spec import LINE_HEIGHT, LINE_STEP, InputSpec
from digits.terminal import format_truncated_list
from digits.transforms.preprocessing import create_preprocessor

MAX_LINES = 500_000
WIDTH_HEADROOM = 1.12  # A training line is padded by this factor, for augmentation to stretch into.
MAX_SQUEEZE = 1.5
MAX_WIDTH_RATIO, ALWAYS_ALLOWED_WIDTH = 6, 1024

# Each source's most recent result, for the next trial of a sweep.
_decoded = WeakKeyDictionary[SampleSource, tuple[InputSpec, DecodedImages]]()


class GeneratedSource(SampleSource):
    """A source whose samples are generated on the training device."""

    @abstractmethod
    def create_dataset(self, spec: InputSpec, encoder: TargetEncoder) -> SourceDataset: ...


def load_dataset(
    source: SampleSource, spec: InputSpec, encoder: TargetEncoder, crop: RandomCrop | None = None
) -> SourceDataset:
    """`crop` is for a source that is trained on."""
    if isinstance(source, GeneratedSource):
        return source.create_dataset(spec, encoder)
    if encoder.label_rules.has_tags and (columns := source.get_tag_columns()):
        covered = set(map(get_label_key, columns))
        if missing := [tag for tag in encoder.classes if get_label_key(tag) not in covered]:
            raise UserError(
                f"{source.origin} has no column for the tag {missing[0]!r}: its header or "
                f"`classes` attribute gives only {format_truncated_list(columns, 12)}"
            )
    fields = encoder, np.arange(len(source)), source.get_labels(encoder.label_rules)
    if isinstance(source, DatasetSource) and not spec.is_variable_width:
        return LazyDataset(source, *fields, spec)
    if isinstance(source, EncodedSource) and not spec.is_variable_width:
        images = ImageCache(source, fields[1], spec, crop.max_short_side if crop else 0)
        report_failures(images.errors, source)
        if crop:
            return RandomCropDataset(source, *fields, images, crop)
        return CachedDataset(source, *fields, images)
    if source not in _decoded or _decoded[source][0] != spec:
        _decoded[source] = spec, _decode_source(source, spec)
    dataset_class = LineDataset if spec.is_variable_width else StoredDataset
    return dataset_class(source, *fields, _decoded[source][1])


def _decode_source(source: SampleSource, spec: InputSpec) -> DecodedImages:
    if spec.is_variable_width:
        if len(source) > MAX_LINES:
            raise UserError(f"{source.origin} is over the limit of {MAX_LINES:,} lines")
        return _decode_into_memory(source, spec)
    assert isinstance(source, ArraySource)
    values, preprocessor = source.values, create_preprocessor(spec)
    pixel_range = arrays.infer_pixel_range(values, source.origin, spec)

    @cache
    def get_keys() -> np.ndarray:
        chunks = (values[rows] for rows in arrays.split_into_chunks(values))
        if spec.window and values.dtype.itemsize > 1:
            return np.concatenate(list(map(hash_stored_values, chunks)))
        return np.concatenate([hash_images(arrays.to_uint8(each, pixel_range)) for each in chunks])

    if not preprocessor.is_framed(values.shape[1:]):
        return _decode_into_memory(source.with_pixel_range(pixel_range), spec)._replace(
            get_keys=get_keys
        )
    convert = preprocessor.create_converter(values, pixel_range)
    return DecodedImages(values, get_keys, np.ones(len(source), bool), convert)


def _decode_into_memory(source: SampleSource, spec: InputSpec) -> DecodedImages:
    count, errors = len(source), []
    keys, is_readable = np.zeros(count, np.uint64), np.ones(count, bool)
    values = (
        np.empty(count, object) if spec.is_variable_width else np.zeros((count, *spec.shape), "u1")
    )
    in_parallel = not isinstance(source, DatasetSource)  # Its torch threads may not survive a fork.
    for index, sample in enumerate(decode_samples(source, range(count), spec, in_parallel)):
        keys[index], is_readable[index] = sample.key, not sample.error
        if sample.error:
            errors.append(sample.error)
        else:
            values[index] = sample.values
    report_failures(errors, source)
    return DecodedImages(values, lambda: keys, is_readable)


@dataclass(frozen=True, eq=False)
class LineDataset(StoredDataset):
    """Images of different widths, which are read padded to the widest."""

    width: int = 0  # If set, every batch has this width, and wider lines are squeezed to fit.

    @cached_property
    def widths(self) -> np.ndarray:
        lines = self.images.values[self.rows]
        return np.array([LINE_STEP if line is None else line.shape[2] for line in lines], int)

    @cached_property
    def shape(self) -> Shape:
        return 1, LINE_HEIGHT, self.width or int(self.widths.max(initial=LINE_STEP))

    def select(self, indices: np.ndarray) -> Self:
        return replace(super().select(indices), width=0)

    def _read_pixels(self, rows: np.ndarray) -> np.ndarray:
        import cv2  # Its import is slow.

        pixels = np.zeros((len(rows), *self.shape), np.uint8)
        for [padded], [line] in zip(pixels, self.images.values[rows], strict=True):
            if self.width and line.shape[1] > (max_width := int(self.width / WIDTH_HEADROOM)):
                line = cv2.resize(line, (max_width, len(line)), interpolation=cv2.INTER_AREA)
            padded[:, : line.shape[1]] = line
        return pixels

    def get_training_widths(self) -> np.ndarray:
        """The widths after the few widest lines have been squeezed."""
        typical = np.quantile(self.widths, 0.95, method="lower")
        if self.widths.max() > max(MAX_WIDTH_RATIO * typical, ALWAYS_ALLOWED_WIDTH):
            raise UserError(
                f"{self.source.get_name(self.rows[self.widths.argmax()])} is over "
                f"{MAX_WIDTH_RATIO} times as long as most of the lines, which would all be padded "
                "to it: leave it out, or cut it into parts"
            )
        return np.minimum(self.widths, max(typical, self.widths.max() / MAX_SQUEEZE))

    def prepare_for_training(self) -> Self:
        max_width = WIDTH_HEADROOM * self.get_training_widths().max()
        return replace(self, width=LINE_STEP * (2 + int(max_width / LINE_STEP)))


@dataclass(frozen=True, eq=False)
class LazyDataset(SourceDataset):
    """A user's `Dataset`, whose items are read and preprocessed at each access."""

    source: DatasetSource
    spec: InputSpec
    is_lazy = True

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def read(self, indices: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        pixels, labels = np.empty((len(indices), *self.shape), np.uint8), []
        with preserve_generators():
            for position, row in enumerate(self.rows[indices].tolist()):
                image, label = self.source.read_sample(
                    row, seed, self.spec, self.encoder.label_rules
                )
                pixels[position] = self._preprocess(image, row)
                labels.append(label)
        if not labels:
            return pixels, self.encode(self.labels.names[:1])[:0]
        return pixels, self.encode(labels)

    def _preprocess(self, image: np.ndarray, row: int) -> np.ndarray:
        preprocessor = create_preprocessor(self.spec)
        if preprocessor.is_framed(image.shape):
            return preprocessor.convert_framed(image[None])[0]
        try:
            return preprocessor.preprocess(arrays.to_rgb(image), 1, True)[0].planes
        except UserError as error:
            raise UserError(f"{self.source.get_name(row)}: {error}") from None

    def compute_checksum(self) -> int:
        return compute_probe_checksum(self)
