"""Metrics that accumulate batch by batch and reduce across ranks. No outputs are kept."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from digits.distributed.ranks import Ranks

if TYPE_CHECKING:
    from digits.tasks.base import Task

CONFIDENCE_THRESHOLDS = (0, 0.5, 0.8, 0.9, 0.95, 0.99)
# The lower edges of the confidence histogram, which are finer towards 1.
BIN_EDGES = np.union1d(np.arange(100) / 100, 1 - np.geomspace(0.0095, 1e-6, 100))
MAX_WORST_SAMPLES = 30
MAX_MATRIX_CLASSES, MAX_CONFUSED_PAIRS = 1024, 1000


class Metrics:
    """The means of the task's loss and scores. A subclass may add to `totals` and `compute`."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.totals = Counter[str]()  # Of each score over the samples.
        self.counts = Counter[object]()  # `evaluated`, `unreadable`, and a subclass's own.
        self.confusion = Counter[tuple[int, int]]()  # By true and predicted class.
        self.histogram = np.zeros((len(BIN_EDGES), 2), np.int64)  # Right and wrong, by confidence.
        # The most confident errors or, with no accuracy, the highest losses: (that value, -index).
        self.worst_samples: list[tuple[float, int]] = []

    def update(self, outputs: Tensor, targets: Tensor, indices: np.ndarray) -> None:
        """Add a batch, on the CPU. `indices` are its samples' positions in the split."""
        scores = self.task.compute_scores(outputs, targets)
        scores = {"loss": self.task.compute_loss(outputs, targets), **scores}
        confidence = self.task.decode_predictions(outputs).confidence
        self.add_scores(
            {name: s.double().numpy() for name, s in scores.items()}, confidence, indices
        )

    def add_scores(
        self, scores: Mapping[str, np.ndarray], confidence: np.ndarray | None, indices: np.ndarray
    ) -> None:
        self.counts["evaluated"] += len(indices)
        self.totals.update({name: float(values.sum()) for name, values in scores.items()})
        is_wrong = scores["accuracy"] < 1 if "accuracy" in scores else np.ones(len(indices), bool)
        if "accuracy" in scores and confidence is not None:
            bins = np.searchsorted(BIN_EDGES, confidence, "right") - 1
            np.add.at(self.histogram, (bins, is_wrong.astype(int)), 1)
        else:
            confidence = scores["loss"]
        self._keep_worst(
            [*zip(confidence[is_wrong].tolist(), (-indices[is_wrong]).tolist(), strict=True)]
        )

    def add_unreadable(self, targets: np.ndarray) -> None:
        """Images that could not be decoded count against the accuracy, but have no other score."""
        self.counts["unreadable"] += len(targets)

    def reduce(self, ranks: Ranks) -> None:
        """Add the other ranks' state, in rank order so that every rank gets the same sums."""
        states = ranks.gather(
            (self.totals, self.counts, self.confusion, self.histogram, self.worst_samples)
        )
        Metrics.__init__(self, self.task)
        for totals, counts, confusion, histogram, worst_samples in states:
            self.totals.update(totals)
            self.counts.update(counts)
            self.confusion.update(confusion)
            self.histogram += histogram
            self._keep_worst(worst_samples)

    @property
    def count(self) -> int:
        return self.counts["evaluated"] + self.counts["unreadable"]

    def compute(self) -> dict[str, float]:
        return {
            name: total / (self.count if name == "accuracy" else self.counts["evaluated"])
            for name, total in self.totals.items()
        }

    def compute_headline(self) -> dict[str, float]:
        """The scores that are printed."""
        return self.compute()

    def compute_coverage(self, thresholds: Sequence[float] | None = None) -> np.ndarray:
        """Rows of a confidence threshold, the fraction that reaches it, and their error rate."""
        if not self.histogram.any():
            return np.zeros((0, 3))
        right, wrong = self.histogram[::-1].cumsum(0)[::-1].T
        table = np.stack(
            [BIN_EDGES, (right + wrong) / self.count, wrong / (right + wrong).clip(1)], 1
        )
        is_used = self.histogram.any(1) | np.isin(BIN_EDGES, CONFIDENCE_THRESHOLDS)
        return table[is_used if thresholds is None else np.isin(BIN_EDGES, thresholds)]

    def compute_confusion_matrix(self) -> np.ndarray:
        """True class by predicted class, or 0 x 0 if the task has none or too many classes."""
        if not self.confusion or len(self.task.classes) > MAX_MATRIX_CLASSES:
            return np.zeros((0, 0), np.int64)
        matrix = np.zeros((len(self.task.classes),) * 2, np.int64)
        for cell, count in self.confusion.items():
            matrix[cell] = count
        return matrix

    def list_confused_pairs(self) -> np.ndarray:
        """Rows of a true class, another that was predicted and their count, from the largest."""
        rows = ((*pair, count) for pair, count in self.confusion.items() if pair[0] != pair[1])
        largest = heapq.nsmallest(MAX_CONFUSED_PAIRS, rows, key=lambda row: (-row[2], row))
        return np.array(largest, np.int64).reshape(-1, 3)

    def compute_class_counts(self) -> np.ndarray:
        """The correct and total counts of each class, or 0 x 2 if the task has none."""
        matrix = self.compute_confusion_matrix()
        return np.stack([matrix.diagonal(), matrix.sum(1)], 1)

    def list_warnings(self) -> list[str]:
        return []

    def _keep_worst(self, samples: list[tuple[float, int]]) -> None:
        self.worst_samples = heapq.nlargest(MAX_WORST_SAMPLES, self.worst_samples + samples)


def compute_macro_f1(correct: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the classes that occur or are predicted, given each one's counts."""
    f1 = (2 * correct / (true + predicted).clip(1))[true + predicted > 0]
    return float(f1.sum() / max(1, len(f1)))
