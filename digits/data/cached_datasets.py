"""Data sets that read from an `ImageCache`."""

from dataclasses import dataclass

import numpy as np

from digits.data.cache import ImageCache
from digits.data.datasets import Shape, SourceDataset
from digits.data.sampling import WINDOW_SIZE
from digits.images.cropping import RandomCrop


@dataclass(frozen=True, eq=False)
class CachedDataset(SourceDataset):
    """The cache holds the model's input."""

    cache: ImageCache

    @property
    def shape(self) -> Shape:
        return self.cache.spec.shape

    @property
    def keys(self) -> np.ndarray:
        return self.cache.keys[self.cache.rows.searchsorted(self.rows)]

    @property
    def is_readable(self) -> np.ndarray:
        return self.cache.is_readable[self.cache.rows.searchsorted(self.rows)]

    @property
    def prefers_runs(self) -> bool:
        return len(self) > WINDOW_SIZE

    def read(self, indices: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        assert self.targets is not None
        return self._read_pixels(self.rows[indices], seed), self.targets[indices]

    def _read_pixels(self, rows: np.ndarray, seed: int) -> np.ndarray:
        content = bytearray().join(self.cache.read_payloads(rows))
        return np.frombuffer(content, np.uint8).reshape(len(rows), *self.shape)


@dataclass(frozen=True, eq=False)
class RandomCropDataset(CachedDataset):
    """The cache holds encoded images, from which each epoch takes a new crop."""

    crop: RandomCrop
    varies_by_epoch = True

    @property
    def shape(self) -> Shape:
        return self.cache.spec.channels, *self.crop.size

    def _read_pixels(self, rows: np.ndarray, seed: int) -> np.ndarray:
        payloads = self.cache.read_payloads(rows, self.prefers_runs)
        return self.crop.decode_crops(payloads, rows, seed, self.shape[0])

    def prepare_for_scoring(self) -> SourceDataset:
        if not len(self):
            return self
        cache = ImageCache(self.cache.source, np.unique(self.rows), self.cache.spec)
        return CachedDataset(self.source, self.encoder, self.rows, self.labels, cache)
