"""Exact match, character error rate and the confusion of symbols."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest

import numpy as np
from torch import Tensor

from digits.data.labels import normalize_text
from digits.decoding import compute_likelihoods
from digits.tasks.base import Task
from digits.tasks.metrics import Metrics

MIN_LIKELIHOOD = 1e-300
PUNCTUATION = ".,- "
MIN_OMITTED_FRACTION = 0.04


class TextMetrics(Metrics):
    """In the confusion matrix, the blank's row holds insertions and its column deletions."""

    def __init__(self, task: Task, ignored_symbols: str = "") -> None:
        super().__init__(task)
        self.ignored_symbols = ignored_symbols
        self._class_indices = {name: index for index, name in enumerate(task.classes)}

    def update(self, outputs: Tensor, targets: Tensor, indices: np.ndarray) -> None:
        """Ignored symbols leave the texts, but the confidences stay those of `predict`."""
        predictions = self.task.decode_predictions(outputs)
        true = list(map(self._strip_ignored, self.task.decode_targets(targets.numpy())))
        predicted = [self._strip_ignored(str(text)) for text in predictions.values]
        # An ignored symbol's probability goes to the blank.
        blanks = [n for n, name in enumerate(self.task.classes) if name in self.ignored_symbols]
        logits = outputs.numpy().copy()
        logits[..., 0] = np.logaddexp.reduce(logits[..., blanks], -1)
        logits[..., blanks[1:]] = -np.inf
        labels = [[self._class_indices[symbol] for symbol in text] for text in true]
        likelihoods = compute_likelihoods(list(logits), labels).clip(MIN_LIKELIHOOD)
        self.totals["loss"] -= np.log(likelihoods).sum().item()
        self.add_texts(true, predicted, predictions.confidence, indices)

    def add_texts(
        self,
        true: Sequence[str],
        predicted: Sequence[str],
        confidence: np.ndarray | None,
        indices: np.ndarray,
    ) -> None:
        self.add_scores({"accuracy": np.array(true) == np.array(predicted)}, confidence, indices)
        for texts in zip(true, predicted, strict=True):
            pairs = align_texts(*texts)
            self.confusion.update(
                (self._class_indices[a], self._class_indices[b]) for a, b in pairs
            )
            self.counts.update(("predicted", symbol) for symbol in set(texts[1]))
        self.confusion[0, 0] += 0  # Blank lines alone still have a matrix.

    def add_unreadable(self, targets: np.ndarray) -> None:
        super().add_unreadable(targets)
        self.counts["unreadable symbols"] += int(np.count_nonzero(targets))

    def compute(self) -> dict[str, float]:
        matrix, unread_count = self.compute_confusion_matrix(), self.counts["unreadable symbols"]
        edit_count, symbol_count = int(matrix.sum() - matrix.trace()), int(matrix[1:].sum())
        rate = (edit_count + unread_count) / max(1, symbol_count + unread_count)
        return super().compute() | {"character_error_rate": rate}

    def compute_class_counts(self) -> np.ndarray:
        counts = super().compute_class_counts()
        counts[:1] = 0  # Insertions have no true class.
        return counts

    def list_warnings(self) -> list[str]:
        labelled = {self.task.classes[true] for true, _ in self.confusion}
        predicted = Counter({mark: self.counts["predicted", mark] for mark in PUNCTUATION})
        if not find_omitted_punctuation(predicted, self.counts["evaluated"], labelled):
            return []
        marks = "".join(mark for mark in PUNCTUATION if mark not in labelled)
        return [f"predictions have marks that no label has: --ignore '{marks}' scores without them"]

    def _strip_ignored(self, text: str) -> str:
        return normalize_text("".join(s for s in text if s not in self.ignored_symbols))


def find_omitted_punctuation(
    line_counts: Counter[str],
    total: int,
    labelled: Collection[str],
    min_fraction: float = MIN_OMITTED_FRACTION,
) -> list[str]:
    """The marks that no label has, but that are predicted in too many lines to be errors."""
    min_count = max(3, min_fraction * total)
    return [m for m in PUNCTUATION if m not in labelled and line_counts[m] >= min_count]


def align_texts(true: str, predicted: str) -> Iterator[tuple[str, str]]:
    """Pair up the symbols with the fewest edits. An unmatched symbol is paired with ""."""
    from rapidfuzz.distance import Levenshtein

    for _, start, end, other_start, other_end in Levenshtein.opcodes(true, predicted).as_list():
        yield from zip_longest(true[start:end], predicted[other_start:other_end], fillvalue="")
