"""Preprocessed images with encoded targets, however they are stored."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from digits.data.labels import Labels, TargetEncoder
from digits.data.sources.base import SampleSource
from digits.errors import UserError
from digits.terminal import log_warning

Shape = tuple[int, int, int]  # C x H x W.


class ImageDataset(ABC):
    is_lazy = False  # Whether reading runs the user's code, whose output may vary by epoch.
    varies_by_epoch = False  # Whether our own code makes it vary.

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def read(self, indices: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 N x C x H x W and the targets. `seed` keys any randomness in an item."""

    @property
    def targets(self) -> np.ndarray | None:
        """Every target, or None if only reading every item would give them."""
        return None

    @property
    def keys(self) -> np.ndarray | None:
        """Each image's content hash as uint64, or None likewise."""
        return None

    @property
    def prefers_runs(self) -> bool:
        """Whether it is so large that it should be read in runs of consecutive samples."""
        return False

    def compute_checksum(self) -> int:
        assert self.keys is not None and self.targets is not None
        return zlib.crc32(self.targets.tobytes(), zlib.crc32(self.keys.astype("<u8").data))


@dataclass(frozen=True, eq=False)
class SourceDataset(ImageDataset):
    """Some rows of one source."""

    source: SampleSource
    encoder: TargetEncoder
    rows: np.ndarray
    labels: Labels  # Of those rows.

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, indices: np.ndarray) -> Self:
        return replace(self, rows=self.rows[indices], labels=self.labels.select(indices))

    @cached_property
    def targets(self) -> np.ndarray | None:
        if self.labels.codes is None:
            return None
        return self.encode(self.labels.names)[self.labels.codes]

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        try:
            targets = np.asarray(self.encoder.encode_targets(labels))
            if not (is_finite := np.isfinite(targets)).all():
                raise ValueError(f"{labels[int(np.argwhere(~is_finite)[0, 0])]!r} is not finite")
            return targets
        except UserError:
            raise
        except ValueError as error:  # As a user's task raises for a label that it cannot parse.
            raise UserError(f"{self.source.origin} has an invalid label: {error}") from None

    @property
    def is_readable(self) -> np.ndarray:
        return np.ones(len(self), bool)

    def prepare_for_training(self) -> Self:
        return self

    def prepare_for_scoring(self) -> SourceDataset:
        return self


class DecodedImages(NamedTuple):
    """All the images of a source, in memory or memory-mapped."""

    values: np.ndarray
    get_keys: Callable[[], np.ndarray]
    is_readable: np.ndarray
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray  # To uint8 N x C x H x W.


@dataclass(frozen=True, eq=False)
class StoredDataset(SourceDataset):
    images: DecodedImages

    @cached_property
    def shape(self) -> Shape:
        return self.images.convert(self.images.values[:1]).shape[1:]

    def read(self, indices: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        assert self.targets is not None
        return self._read_pixels(self.rows[indices]), self.targets[indices]

    def _read_pixels(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *self.shape), np.uint8)
        return np.ascontiguousarray(self.images.convert(self.images.values[rows]))

    @property
    def keys(self) -> np.ndarray:
        return self.images.get_keys()[self.rows]

    @property
    def is_readable(self) -> np.ndarray:
        return self.images.is_readable[self.rows]


class ConcatDataset(ImageDataset):
    """Data sets one after another. Images and targets are zero-padded to the widest."""

    def __init__(self, parts: Sequence[ImageDataset]) -> None:
        self.parts, self.is_lazy = parts, any(part.is_lazy for part in parts)
        self.varies_by_epoch = any(part.varies_by_epoch for part in parts)
        self.offsets = np.cumsum([0, *map(len, parts)]).tolist()

    def __len__(self) -> int:
        return self.offsets[-1]

    @property
    def shape(self) -> Shape:
        return max(part.shape for part in self.parts)

    def read(self, indices: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        positions, samples = [], []
        for part, (start, end) in zip(self.parts, pairwise(self.offsets), strict=True):
            positions.append(np.flatnonzero((start <= indices) & (indices < end)))
            samples.append(part.read(indices[positions[-1]] - start, seed))
        order = np.concatenate(positions).argsort()
        pixels, targets = map(_concatenate_padded, zip(*samples, strict=True))
        return pixels[order], targets[order]

    @cached_property
    def targets(self) -> np.ndarray | None:
        known = [part.targets for part in self.parts if part.targets is not None]
        return _concatenate_padded(known) if len(known) == len(self.parts) else None

    @property
    def keys(self) -> np.ndarray | None:
        known = [keys for part in self.parts if (keys := part.keys) is not None]
        return np.concatenate(known) if len(known) == len(self.parts) else None

    def compute_checksum(self) -> int:
        if self.is_lazy:
            return compute_probe_checksum(self)
        if self.targets is None:
            checksums = [part.compute_checksum() for part in self.parts]
            return zlib.crc32(np.array(checksums, "<u8").data)
        return super().compute_checksum()


def compute_probe_checksum(dataset: ImageDataset, item_count: int = 16) -> int:
    """A checksum of a few items, as reading all of them would take as long as an epoch."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, item_count).astype(np.int64))
    (pixels, targets), (pixels_again, _) = dataset.read(indices), dataset.read(indices)
    if np.array_equal(pixels, pixels_again):
        return zlib.crc32(targets.tobytes(), zlib.crc32(pixels.tobytes()))
    log_warning(
        "your Dataset uses a generator that cannot be seeded, so a resume will not be exact"
    )
    return zlib.crc32(targets.tobytes())


def _concatenate_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if arrays[0].ndim > 1:
        width, unpadded = max(each.shape[-1] for each in arrays), [(0, 0)] * (arrays[0].ndim - 1)
        arrays = [np.pad(each, [*unpadded, (0, width - each.shape[-1])]) for each in arrays]
    return np.concatenate(arrays)
