"""One split of a data source, before decoding and preprocessing."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from digits.data.labels import (
    MISSING_LABELS,
    MULTILABEL_HINT,
    LabelRules,
    Labels,
    format_label,
    normalize_label,
)
from digits.data.sources.split_names import FLAG_NAME, is_only_split_name, to_snake_case
from digits.errors import UserError
from digits.images import arrays
from digits.images.decoding import read_high_depth

MAX_IMAGES = 5_000_000


class SampleSource(ABC):
    """Yields each image by index, as encoded bytes or as a uint8 H x W x C array."""

    origin: str  # For messages.
    is_framed = True  # Whether the images are already cropped and sized, and not raw scans.
    declared_classes: list[str] | None = None  # In the user's own order.
    has_typed_labels = True  # False for directories and declared classes, which are deliberate.
    layout_errors: Sequence[str] = ()  # Data that may have been meant as part of this source.
    extra_columns: Mapping[str, Sequence[str]] = {}  # A table's other columns, by name.
    has_located_labels = False  # Whether its labels were matched to its images by reading them.
    max_trained_images: int | None = None  # Over all epochs, under the `finetune` recipe.
    pixel_range: arrays.PixelRange | None = None  # For `read_image`, in place of its own.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_image(self, index: int) -> bytes | np.ndarray: ...

    @abstractmethod
    def get_labels(self, rules: LabelRules) -> Labels: ...

    def read_labels(self, indices: Sequence[int], rules: LabelRules) -> list[str]:
        return self.get_labels(rules).select(np.array(indices)).to_list()

    def get_tag_columns(self) -> list[str]:
        """The tags that a multi-hot label covers. It says nothing of any other tag."""
        return self.declared_classes or []

    def find_split_columns(self) -> list[str]:
        """Flags such as fastai's `is_valid`, and columns of any name that hold split names."""
        return [
            name
            for name, values in self.extra_columns.items()
            if FLAG_NAME.fullmatch(to_snake_case(name))
            or (len(distinct := set(values)) > 1 and all(map(is_only_split_name, distinct)))
        ]

    def get_name(self, index: int) -> str:
        return f"{self.origin}:{index + 1}"

    def with_pixel_range(self, pixel_range: arrays.PixelRange | None) -> Self:
        source = copy.copy(self)
        source.pixel_range = pixel_range
        return source

    def get_label_location(self, index: int) -> str:
        return self.get_name(index)

    def read_high_depth(self, index: int) -> np.ndarray | None:
        """An image's stored values, unless they are of 8 bits."""
        return None

    def get_byte_count(self, index: int) -> int:
        """The approximate size of an image, to balance parallel decoding."""
        return 0

    @property
    def pixel_max(self) -> float:
        """The stored value that `read_image` maps to 255."""
        return 255


SourceSplits = dict[str, SampleSource]  # By name: train, and optionally validation and test.


class EncodedSource(SampleSource):
    """Images in a file format such as JPEG, with a label for each."""

    is_framed = False
    names: Sequence[str]  # The labels.

    @abstractmethod
    def read_image(self, index: int) -> bytes: ...

    @abstractmethod
    def compute_signatures(self) -> np.ndarray:
        """A uint64 for each sample, which changes if its image may have."""

    @abstractmethod
    def has_listed_size(self, index: int) -> bool:
        """Whether its file is as long as it was for `signatures`, perhaps on another machine."""

    @cached_property
    def signatures(self) -> np.ndarray:
        return self.compute_signatures()

    def read_high_depth(self, index: int) -> np.ndarray | None:
        return read_high_depth(self.read_image(index))

    @cached_property
    def _labels(self) -> Labels:
        return Labels.from_values(self.names)

    def get_labels(self, rules: LabelRules) -> Labels:
        return self._labels


class ArraySource(SampleSource):
    def __init__(self, values: np.ndarray, labels: np.ndarray, origin: object) -> None:
        self.values, self.origin = arrays.to_channels_last(values, origin), str(origin)
        check_sample_count(len(self.values), origin)
        has_vectors = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif"
        if not has_vectors:
            labels = (labels.astype(str) if labels.dtype.kind in "SO" else labels).reshape(-1)
        elif np.isin(labels, (0, 1)).all() and (labels.sum(1) != 1).any():  # Multi-hot.
            self.declared_classes = list(map(str, range(labels.shape[1])))
        if len(labels) != len(self.values):
            raise UserError(f"{origin} has {len(self):,} images but {len(labels):,} labels")
        self.raw_labels = labels

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def pixel_max(self) -> float:
        return arrays.infer_pixel_max(self.values, self.origin)

    def read_high_depth(self, index: int) -> np.ndarray | None:
        return None if self.values.dtype.itemsize == 1 else self.values[index]

    def read_image(self, index: int) -> np.ndarray:
        return arrays.to_uint8(self.values[index][None], self.pixel_range or (0, self.pixel_max))[0]

    def get_byte_count(self, index: int) -> int:
        return self.values[index].nbytes

    def get_labels(self, rules: LabelRules) -> Labels:
        if self.raw_labels.ndim == 1:
            names, codes = Labels.from_values(self.raw_labels)
        else:
            rows, codes = np.unique(self.raw_labels, return_inverse=True, axis=0)
            try:
                names = [format_label(row, rules) for row in rows]
            except ValueError as error:
                raise UserError(f"{self.origin}: {error}") from None
        is_text = self.raw_labels.dtype.kind == "U"
        missing = MISSING_LABELS - {""} if rules.allows_empty else MISSING_LABELS
        for code, name in enumerate([] if is_text and rules.is_verbatim else names):
            if name.strip().lower() in missing:
                hint = f"; {MULTILABEL_HINT}" if self.declared_classes else ""
                raise UserError(
                    f"{self.origin}: image {np.argmax(codes == code) + 1:,} has no label{hint}"
                )
        return Labels(names if is_text else list(map(normalize_label, names)), codes)


def check_sample_count(count: int, origin: object) -> None:
    if count > MAX_IMAGES:
        raise UserError(f"{origin} is over the limit of {MAX_IMAGES:,} images")


def get_training_source(sources: SourceSplits) -> SampleSource:
    """A source with one split is all training data, whatever that split is called."""
    if "train" not in sources and len(sources) > 1:
        origins = " and ".join(source.origin for source in sources.values())
        raise UserError(f"there is no training split beside {origins}")
    return sources.get("train") or next(iter(sources.values()))
