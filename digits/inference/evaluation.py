"""The one evaluation loop, for training, `digits evaluate` and the Python interface."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from digits.data.batch import to_model_input
from digits.data.fetchers import BatchFetcher, FetchRequest
from digits.data.splits import Split
from digits.distributed.ranks import SINGLE_PROCESS, Ranks
from digits.tasks import Metrics, Task
from digits.tasks.base import Forward
from digits.tasks.calibration import fit_temperature

MAX_CALIBRATION_VALUES = 1 << 22  # Of the outputs that are kept to fit the temperature.
MIN_CALIBRATION_IMAGES = 256


class OutputBatch(NamedTuple):
    outputs: Tensor  # On the CPU, as are the targets.
    targets: Tensor
    indices: np.ndarray


@dataclass(frozen=True)
class BatchedModel:
    """A model in evaluation mode, with its task and the ranks that share its work."""

    forward: Forward
    task: Task
    batch_size: int
    ranks: Ranks = SINGLE_PROCESS
    before_batch: Callable[[], object] = lambda: None  # Called equally often on every rank.

    def infer(self, fetcher: BatchFetcher, indices: np.ndarray) -> Iterator[OutputBatch]:
        """Ranks take batches in turn, so each image counts once. The last ones may be empty."""
        size, stride = self.batch_size, self.batch_size * self.ranks.world_size
        starts = (first + size * self.ranks.rank for first in range(0, len(indices), stride))
        chunks = [indices[start : start + size] for start in starts]
        with closing(fetcher.iterate(map(FetchRequest, chunks))) as stream:
            for chunk, (pixels, targets) in zip(chunks, stream, strict=False):
                self.before_batch()
                if len(chunk):
                    outputs = self.task.infer(self.forward, to_model_input(pixels))
                    yield OutputBatch(outputs.float().cpu(), targets.cpu(), chunk)

    def calibrate(self, fetcher: BatchFetcher, count: int) -> tuple[float, list[OutputBatch]]:
        """Fit a temperature on a bounded sample. Return it, and the sample's rescaled outputs."""
        batches = list(self.infer(fetcher, self.choose_calibration_sample(count)))
        pairs = [(batch.outputs, batch.targets) for batch in batches]
        temperature = fit_temperature(self.task, pairs, self.ranks, fetcher.device)
        return temperature, [b._replace(outputs=b.outputs / temperature) for b in batches]

    def choose_calibration_sample(self, count: int) -> np.ndarray:
        limit = min(
            self.task.max_calibration_images,
            max(MIN_CALIBRATION_IMAGES, MAX_CALIBRATION_VALUES // len(self.task.classes)),
        )
        return np.arange(0, count, -(-count // limit))


def evaluate_model(
    model: BatchedModel,
    split: Split,
    fetcher: BatchFetcher,
    apply_temperature: Callable[[float], None] | None = None,
    on_batch: Callable[[OutputBatch], object] = lambda _: None,
) -> Metrics:
    """With `apply_temperature`, the model is calibrated on the split in the same pass."""
    metrics, indices = model.task.create_metrics(), np.arange(len(split.dataset))
    calibrated: list[OutputBatch] = []
    if apply_temperature:
        temperature, calibrated = model.calibrate(fetcher, len(indices))
        apply_temperature(temperature)
        indices = np.delete(indices, model.choose_calibration_sample(len(indices)))
    for batch in chain(calibrated, model.infer(fetcher, indices) if len(indices) else ()):
        metrics.update(*batch)
        on_batch(batch)
    metrics.reduce(model.ranks)
    for dataset in split.unreadable:
        assert dataset.targets is not None
        metrics.add_unreadable(dataset.targets)
    return metrics
