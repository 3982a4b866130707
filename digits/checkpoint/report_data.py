"""The content of exhibits.npz, from which a report is drawn without the model or the data set."""

from dataclasses import dataclass

import numpy as np

from digits.decoding import format_symbol


@dataclass(frozen=True)
class ReportData:
    """Images are uint8, N x H x W or N x H x W x 3. Labels and predictions are text arrays."""

    classes: np.ndarray  # The C class names. Class "" stands for an insertion or a deletion.
    samples: np.ndarray  # Training images before augmentation.
    augmented: np.ndarray
    sample_labels: np.ndarray
    watched: np.ndarray  # The test images whose predictions metrics.jsonl records.
    watched_labels: np.ndarray
    images: np.ndarray  # Test examples, then the worst mistakes.
    first: np.ndarray  # The number of examples in `images`.
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray  # NaN if the task has none.
    is_ink: np.ndarray
    # N x 3: a confidence threshold, the fraction of images that reach it, and their error rate.
    coverage: np.ndarray
    confusion: np.ndarray  # C x C, true class by predicted class, or 0 x 0.
    confused_pairs: np.ndarray  # N x 3: true class, predicted class and count, from the largest.
    class_counts: np.ndarray  # C x 2, correct and total, or 0 x 2.
    # Correct, wrong and unreadable test images. Without accuracy: 0, evaluated and unreadable.
    counts: np.ndarray
    score_names: np.ndarray  # Of the test scores, without the prefix `test_`.
    score_values: np.ndarray
    accuracy_title: np.ndarray  # 0-d text, such as "accuracy" or "exact match".
    split_name: np.ndarray  # 0-d text: "test", or "validation" if the run has no test split.

    @property
    def scores(self) -> dict[str, float]:
        return dict(zip(self.score_names.tolist(), self.score_values.tolist(), strict=True))

    @property
    def has_accuracy(self) -> bool:
        return "accuracy" in self.scores

    @property
    def class_names(self) -> list[str]:
        return [format_symbol(name) for name in self.classes.tolist()]

    def format_label(self, label: int | str) -> str:
        """The display text of `label`, which older rows of metrics.jsonl give as a class index."""
        return str(label or "(blank)") if isinstance(label, str) else str(self.classes[label])


def migrate_report_data(
    arrays: dict[str, np.ndarray], test_scores: dict[str, float]
) -> dict[str, np.ndarray]:
    """Convert the arrays of formats 1 and 2, which lack `test_scores`, to ReportData's fields."""
    arrays = {"split_name": np.array("test"), "confused_pairs": np.zeros((0, 3), int)} | arrays
    if "counts" in arrays:
        return arrays
    arrays = {"is_ink": np.array(True), "coverage": np.zeros((0, 3))} | arrays
    classes, confusion = arrays["classes"], arrays["confusion"]
    unreadable_by_class = arrays.pop("missed", np.array(0))
    # Only a reader has `lines`. Its `confusion` counts symbols, and its labels are already text.
    counts, accuracy_title = arrays.pop("lines", np.zeros(0)), "exact match"
    if not len(counts):
        correct, accuracy_title = confusion.trace(), "accuracy"
        counts = np.array([correct, confusion.sum() - correct, unreadable_by_class.sum()])
        for key in ("sample_labels", "watched_labels", "labels", "predicted"):
            arrays[key] = classes[arrays[key]]
    class_totals = np.where(classes == "", 0, confusion.sum(1) + unreadable_by_class)
    scores = test_scores | {"accuracy": counts[0] / counts.sum()}
    return arrays | {
        "class_counts": np.stack([confusion.diagonal(), class_totals], 1),
        "counts": counts,
        "score_names": np.array(list(scores)),
        "score_values": np.array(list(scores.values())),
        "accuracy_title": np.array(accuracy_title),
    }
