"""Any number of tags for each image, as in `cat|dog`."""

import re
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from digits.config.schema import Config
from digits.data.labels import (
    TAG_SEPARATOR,
    LabelRules,
    get_class_indices,
    to_classes,
)
from digits.data.sources.base import SourceSplits, get_training_source
from digits.errors import UserError
from digits.tasks.base import Predictions, Task
from digits.tasks.metrics import Metrics, compute_macro_f1

MAX_TAGS = 1000  # Each image's target has a value for every tag.
OTHER_SEPARATOR = re.compile(r"[;,\s]|^\[")
# The histogram for average precision. Its bins are 0.004 wide around 0, and grow with the logit.
LOGIT_BIN_COUNT = 2048
LOGIT_EDGES = np.sinh(np.linspace(-4.5, 4.5, LOGIT_BIN_COUNT - 1))


class MultiLabel(Task):
    label_rules = LabelRules(allows_empty=True, has_classes=True, has_tags=True)
    is_crop_invariant = True
    accuracy_title = "exact match"

    @classmethod
    def check_sources(cls, sources: SourceSplits, config: Config) -> None:
        """Refuse tags with another separator, as each combination would become a tag."""
        source = get_training_source(sources)
        labels = [] if source.get_tag_columns() else source.get_labels(cls.label_rules).names
        label = next(filter(OTHER_SEPARATOR.search, labels), None)
        if label and not any(TAG_SEPARATOR in each for each in labels):
            raise UserError(
                f"{source.origin}: separate the tags in {label!r} with {TAG_SEPARATOR} alone; "
                f"if it is one tag, write it as '{label}{TAG_SEPARATOR}'"
            )

    @classmethod
    def find_classes(cls, labels: Sequence[str]) -> list[str]:
        return to_classes(
            (tag for label in labels for tag in _split_tags(label)), max_count=MAX_TAGS
        )

    def encode_targets(self, labels: Sequence[str]) -> np.ndarray:
        rows, tags = [], []
        for row, label in enumerate(labels):
            tags += (own_tags := _split_tags(label))
            rows += [row] * len(own_tags)
        targets = np.zeros((len(labels), len(self.classes)), np.float32)
        targets[rows, get_class_indices(tags, self.classes)] = 1
        return targets

    def decode_targets(self, targets: np.ndarray) -> list[str]:
        return [
            TAG_SEPARATOR.join(self.classes[n] for n in np.flatnonzero(t > 0.5)) for t in targets
        ]

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float = 0) -> Tensor:
        targets = targets * (1 - label_smoothing) + label_smoothing / 2
        return binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        targets = teacher_outputs.sigmoid()
        return self.compute_loss(outputs, targets) - self.compute_loss(teacher_outputs, targets)

    def compute_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": ((outputs > 0) == (targets > 0.5)).all(1)}

    def create_metrics(self) -> Metrics:
        return MultiLabelMetrics(self)

    def decode_predictions(self, outputs: Tensor) -> Predictions:
        probabilities, confidence = outputs.sigmoid().numpy(), outputs.abs().sigmoid().prod(1)
        return Predictions(self.decode_targets(probabilities), confidence.numpy(), probabilities)

    def combine_outputs(self, outputs: Tensor) -> Tensor:
        """The logits of the members' mean probabilities."""
        return logsigmoid(outputs).logsumexp(1) - logsigmoid(-outputs).logsumexp(1)


class MultiLabelMetrics(Metrics):
    """A tag's class counts give its recall. F1 is over the tags that occur or are predicted."""

    def update(self, outputs: Tensor, targets: Tensor, indices: np.ndarray) -> None:
        super().update(outputs, targets, indices)
        self._count_tags(outputs.numpy(), targets.numpy() > 0.5)

    def add_unreadable(self, targets: np.ndarray) -> None:
        super().add_unreadable(targets)
        self._count_tags(np.full(targets.shape, -np.inf), targets > 0.5)

    def _count_tags(self, logits: np.ndarray, true: np.ndarray) -> None:
        predicted, tag_count = logits > 0, true.shape[1]
        bins = np.searchsorted(LOGIT_EDGES, logits)
        if "logits" not in self.counts:
            self.counts["logits"] = np.zeros((tag_count, LOGIT_BIN_COUNT, 2), np.int32)  # type: ignore[assignment]
        np.add.at(
            np.asarray(self.counts["logits"]), (np.arange(tag_count), bins, true.astype(int)), 1
        )
        self.counts["tags"] += np.stack([predicted & true, true, predicted], 2).sum(0)

    def compute(self) -> dict[str, float]:
        correct, true, predicted = np.transpose(self.counts["tags"])
        return super().compute() | {
            "macro_f1": compute_macro_f1(correct, true, predicted),
            "micro_f1": float(2 * correct.sum() / max(1, (true + predicted).sum())),
            "mean_average_precision": self._compute_mean_average_precision(),
        }

    def _compute_mean_average_precision(self) -> float:
        """Over the tags that occur. The logits of one bin count as tied."""
        counts = np.asarray(self.counts["logits"])[:, ::-1]  # From the highest logits down.
        positives = counts[..., 1]
        precision = positives.cumsum(1) / counts.sum(2).cumsum(1).clip(1)
        averages = (positives * precision).sum(1) / positives.sum(1).clip(1)
        return float(averages.sum() / max(1, positives.any(1).sum()))

    def compute_class_counts(self) -> np.ndarray:
        return np.asarray(self.counts["tags"])[:, :2]


def _split_tags(label: str) -> list[str]:
    return [tag.strip() for tag in label.split(TAG_SEPARATOR) if tag.strip()]
