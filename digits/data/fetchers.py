"""Getting a data set's samples onto the device: resident if they fit, and streamed otherwise."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from digits.config.schema import Data
from digits.data.batch import to_device
from digits.data.datasets import ConcatDataset, ImageDataset
from digits.distributed import hardware
from digits.images.parallel import map_chunks
from digits.transforms.base import select_rows

MAX_RESIDENT_FRACTION = 0.2  # Of the device's memory, for one split.
UPLOAD_CHUNK_BYTES = 4 << 20
MAX_WORKERS = 16

Samples = tuple[Tensor, Tensor]  # uint8 N x C x H x W, and the targets.


class FetchRequest(NamedTuple):
    indices: np.ndarray
    seed: int = 0


class BatchFetcher(ABC):
    device: torch.device

    @abstractmethod
    def fetch_request(self, request: FetchRequest) -> Samples: ...

    def iterate(self, requests: Iterable[FetchRequest]) -> Generator[Samples]:
        yield from map(self.fetch_request, requests)


class DeviceFetcher(BatchFetcher):
    """Fetches with device operations only, so it can be part of a captured step."""

    @abstractmethod
    def fetch(self, indices: Tensor, seed: Tensor) -> Samples: ...

    def derive_device_seed(self, request_seed: int) -> int:
        return request_seed

    def fetch_request(self, request: FetchRequest) -> Samples:
        seed = to_device(np.array([self.derive_device_seed(request.seed)]), self.device)
        return self.fetch(to_device(request.indices, self.device), seed[0])


class GeneratedDataset(ImageDataset):
    @abstractmethod
    def create_fetcher(self, device: torch.device) -> DeviceFetcher: ...


def create_fetcher(dataset: ImageDataset, config: Data, device: torch.device) -> BatchFetcher:
    parts = dataset.parts if isinstance(dataset, ConcatDataset) else []
    if len(dataset) and isinstance(dataset, GeneratedDataset):
        return dataset.create_fetcher(device)
    if isinstance(dataset, ConcatDataset) and any(isinstance(p, GeneratedDataset) for p in parts):
        return ConcatFetcher(dataset, device)
    byte_count = len(dataset) * math.prod(dataset.shape)
    fits = byte_count <= MAX_RESIDENT_FRACTION * hardware.get_device_memory(device)
    if (
        dataset.is_lazy
        or dataset.varies_by_epoch
        or not len(dataset)
        or (not fits if config.stream == "auto" else config.stream)
    ):
        return StreamingFetcher(dataset, device, config.workers)
    return ResidentFetcher.upload(dataset, device)


class ResidentFetcher(DeviceFetcher):
    def __init__(self, pixels: Tensor, targets: Tensor) -> None:
        self.pixels, self.targets, self.device = pixels, targets, pixels.device

    @classmethod
    def upload(cls, dataset: ImageDataset, device: torch.device) -> ResidentFetcher:
        count, chunk_size = len(dataset), max(1, UPLOAD_CHUNK_BYTES // math.prod(dataset.shape))
        pixels = torch.empty(count, *dataset.shape, dtype=torch.uint8, device=device)
        for start in range(0, count, chunk_size):
            end = min(start + chunk_size, count)
            pixels[start:end] = torch.from_numpy(dataset.read(np.arange(start, end))[0])
        return cls(pixels, torch.tensor(dataset.targets, device=device))

    def fetch(self, indices: Tensor, seed: Tensor) -> Samples:
        return self.pixels.index_select(0, indices), self.targets.index_select(0, indices)


class ConcatFetcher(DeviceFetcher):
    """Stored and generated samples in one batch, zero-padded to the widest."""

    def __init__(self, dataset: ConcatDataset, device: torch.device) -> None:
        self.dataset, self.device = dataset, device
        self.fetchers = [
            part.create_fetcher(device)
            if isinstance(part, GeneratedDataset)
            else ResidentFetcher.upload(part, device)
            for part in dataset.parts
        ]
        self._templates = [torch.from_numpy(a).to(device) for a in dataset.read(np.zeros(0, int))]

    def derive_device_seed(self, request_seed: int) -> int:
        for fetcher in self.fetchers:  # Only the generated part changes it.
            request_seed = fetcher.derive_device_seed(request_seed)
        return request_seed

    def fetch(self, indices: Tensor, seed: Tensor) -> Samples:
        pixels, targets = (
            each.new_zeros(len(indices), *each.shape[1:]) for each in self._templates
        )
        for fetcher, (start, end) in zip(
            self.fetchers, pairwise(self.dataset.offsets), strict=True
        ):
            is_inside = (indices >= start) & (indices < end)
            rows = select_rows(is_inside)
            samples = fetcher.fetch(indices[rows].clamp(start, end - 1) - start, seed)
            for output, values in zip((pixels, targets), samples, strict=True):
                mask = is_inside[rows].view(-1, *[1] * (values.ndim - 1))
                output[rows, ..., : values.shape[-1]] += values * mask
        return pixels, targets


class StreamingFetcher(BatchFetcher):
    """Workers prefetch. A request's result does not depend on which of them reads it."""

    def __init__(self, dataset: ImageDataset, device: torch.device, workers: int | None) -> None:
        self.dataset, self.device = dataset, device
        self.workers = min(torch.get_num_threads(), MAX_WORKERS) if workers is None else workers

    def fetch_request(self, request: FetchRequest) -> Samples:
        return self._upload(self._pin(self._read(request)))

    def iterate(self, requests: Iterable[FetchRequest]) -> Generator[Samples]:
        if not self.workers:
            yield from super().iterate(requests)
        elif self.dataset.is_lazy:  # The user's code holds the GIL, and uses global generators.
            chunks, initialize = ([each] for each in requests), partial(torch.set_num_threads, 1)
            with closing(map_chunks(self._read, chunks, self.workers, initialize)) as results:
                yield from map(self._upload, map(self._pin, results))
        else:
            with ThreadPoolExecutor(self.workers) as executor:
                futures = (executor.submit(lambda r: self._pin(self._read(r)), r) for r in requests)
                pending = deque(islice(futures, self.workers + 1))
                while pending:
                    yield self._upload(pending.popleft().result())
                    pending.extend(islice(futures, 1))

    def _read(self, request: FetchRequest) -> tuple[np.ndarray, np.ndarray]:
        return self.dataset.read(*request)

    def _pin(self, arrays: tuple[np.ndarray, np.ndarray]) -> Samples:
        pixels, targets = map(torch.from_numpy, arrays)
        if self.device.type != "cuda":
            return pixels, targets
        with torch.cuda.device(self.device):  # A new thread's current device is the first GPU.
            return pixels.pin_memory(), targets.pin_memory()

    def _upload(self, samples: Samples) -> Samples:
        pixels, targets = (each.to(self.device, non_blocking=True) for each in samples)
        return pixels, targets
