"""One class for each image."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from digits.config.schema import Config
from digits.data.checks import refuse_quantities
from digits.data.datasets import SourceDataset
from digits.data.decoding import sample_images
from digits.data.labels import (
    TAG_SEPARATOR,
    LabelRules,
    find_similar_labels,
    get_class_indices,
    get_label_key,
    normalize_label,
    to_classes,
)
from digits.data.sources.base import SampleSource, SourceSplits, get_training_source
from digits.data.splits import Splits
from digits.errors import UserError
from digits.registry import PREPROCESSORS
from digits.scores import is_accuracy_misleading
from digits.tasks import rehearsal
from digits.tasks.base import Predictions, PretrainedModel, Task
from digits.tasks.metrics import Metrics, compute_macro_f1
from digits.terminal import format_truncated_list, log_warning
from digits.transforms.preprocessing import PreprocessedImage

MULTI_DIGIT_NUMBER = re.compile(r"-?\d[\d.,]*\d[.,-]*")
AMBIGUITY_SMOOTHING = 0.5  # Label smoothing for a component that may not be one digit.
MIN_IMBALANCE = 1.5  # Between the sizes of the largest and the smallest class.
ROW_TEMPERATURE = 1.35  # Segmenting a row adds errors that calibration has not seen.


class Classification(Task):
    label_rules = LabelRules(has_classes=True)
    detects_ink = is_crop_invariant = True

    @classmethod
    def find_classes(cls, labels: Sequence[str]) -> list[str]:
        return to_classes(labels)

    @classmethod
    def collect_classes(cls, sources: SourceSplits) -> list[str]:
        """Two spellings that occur in one split, such as `007` and `7`, are two classes."""
        labels = [source.get_labels(cls.label_rules).names for source in sources.values()]
        if not any(map(find_similar_labels, labels)):
            return super().collect_classes(sources)
        declared = get_training_source(sources).declared_classes or []
        classes = to_classes(chain.from_iterable(labels), keeps_spelling=True)
        return list(dict.fromkeys([*declared, *classes]))

    def encode_targets(self, labels: Sequence[str]) -> np.ndarray:
        return get_class_indices(labels, self.classes)

    def decode_targets(self, targets: np.ndarray) -> list[str]:
        return [self.classes[target] for target in targets]

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float = 0) -> Tensor:
        return cross_entropy(outputs, targets, reduction="none", label_smoothing=label_smoothing)

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        student, teacher = outputs.log_softmax(1), teacher_outputs.log_softmax(1)
        return kl_div(student, teacher, reduction="none", log_target=True).sum(1)

    def compute_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        hard_targets = targets.argmax(1) if targets.ndim > 1 else targets  # A callback may soften.
        return {"accuracy": outputs.argmax(1) == hard_targets}

    def create_metrics(self) -> Metrics:
        return ClassificationMetrics(self)

    def decode_predictions(self, outputs: Tensor) -> Predictions:
        return self._decode_probabilities(outputs.softmax(1).numpy())

    def decode_objects(
        self, outputs: Tensor, images: Sequence[Sequence[PreprocessedImage]]
    ) -> Predictions:
        outputs[[len(image) > 1 for image in images for _ in image]] /= ROW_TEMPERATURE
        probabilities = outputs.softmax(1).numpy()
        rows = [each.is_ambiguous for image in images for each in image]
        probabilities[rows] += AMBIGUITY_SMOOTHING * (1 / len(self.classes) - probabilities[rows])
        return self._decode_probabilities(probabilities)

    def _decode_probabilities(self, probabilities: np.ndarray) -> Predictions:
        values = [self._class_values[index] for index in probabilities.argmax(1).tolist()]
        return Predictions(values, probabilities.max(1), probabilities)

    @cached_property
    def _class_values(self) -> list[int | str]:
        return [int(n) if n.isdecimal() and n == str(int(n)) else n for n in self.classes]

    @property
    def reads_rows(self) -> bool:
        return all(len(name) == 1 for name in self.classes)

    def combine_outputs(self, outputs: Tensor) -> Tensor:
        """The logarithm of the members' mean probabilities."""
        return outputs.log_softmax(2).logsumexp(1).log_softmax(1)

    @classmethod
    def check_sources(cls, sources: SourceSplits, config: Config) -> None:
        train = get_training_source(sources)
        names = train.get_labels(cls.label_rules).names
        if tagged := [name for name in names if TAG_SEPARATOR in name]:
            raise UserError(
                f"{train.origin} has images with several labels, such as {tagged[0]}: "
                "set model.task=multilabel"
            )
        if config.data.prepare == "auto" and not train.is_framed:
            cls._refuse_whole_numbers(train)
        if config.data.check_labels:
            refuse_quantities(train, names)
        known = set(map(get_label_key, names))
        for source in [] if config.init_from else sources.values():
            if known.isdisjoint(map(get_label_key, source.get_labels(cls.label_rules).names)):
                raise UserError(f"no label of {source.origin} is among those of {train.origin}")

    @classmethod
    def _refuse_whole_numbers(cls, train: SampleSource) -> None:
        """Each number would become a class, and the model could read no other."""
        names, codes = train.get_labels(cls.label_rules)
        is_number = np.array(
            [bool(MULTI_DIGIT_NUMBER.fullmatch(normalize_label(n))) for n in names]
        )
        if len(indices := np.flatnonzero(is_number[codes])) < 0.3 * len(train):
            return
        # Class directories are often numbered too, so the images must agree.
        sample = sample_images(train, cls.label_rules, indices)
        numbers = np.array(names)[is_number].tolist()
        are_strips = np.median([image.shape[1] / len(image) for image in sample.images]) > 1.9
        are_varied = 3 * len(numbers) > len(indices)
        if (are_strips and are_varied) or PREPROCESSORS.load("ink").finds_sequences(sample):
            raise UserError(
                f"{train.origin} seems to hold whole numbers, such as "
                f"{format_truncated_list(numbers, 3)}: train --config numbers and fine-tune that, "
                "or add data.prepare=resize to make each a class"
            )

    def check_splits(self, splits: Splits) -> None:
        if len(self.classes) < 2:
            raise UserError(
                f"{splits.train.origin} has only the class {self.classes[0]}, and needs two: "
                "if that is a directory that holds the classes, name it as the source"
            )
        for name, split in ("training", splits.train), (splits.final_name, splits.final):
            if (targets := split.dataset.targets) is not None:
                counts = np.bincount(targets, minlength=len(self.classes))
                if absent := self.decode_targets(np.flatnonzero(counts == 0)):
                    log_warning(
                        f"no {name} image is of the classes {format_truncated_list(absent)}"
                    )

    @classmethod
    def plan_finetuning(
        cls, pretrained: PretrainedModel, sources: SourceSplits, config: Config
    ) -> tuple[list[str], str | None]:
        return rehearsal.plan_rehearsal(cls, pretrained, sources, config.data.rehearse)

    def select_rehearsal(
        self, earlier: SourceDataset, order: np.ndarray, train_count: int
    ) -> np.ndarray:
        return rehearsal.select_per_class(self.classes, earlier.labels, order, train_count)


class ClassificationMetrics(Metrics):
    def update(self, outputs: Tensor, targets: Tensor, indices: np.ndarray) -> None:
        super().update(outputs, targets, indices)
        rank = (outputs > outputs.gather(1, targets[:, None])).sum(1)
        self.counts["top5"] += int((rank < 5).sum())
        self.confusion.update(map(tuple, torch.stack([targets, outputs.argmax(1)], 1).tolist()))

    def add_unreadable(self, targets: np.ndarray) -> None:
        super().add_unreadable(targets)
        self.counts.update(("unreadable", target) for target in targets.tolist())

    def compute(self) -> dict[str, float]:
        """Balanced accuracy is over the classes that occur, and F1 also over those predicted."""
        correct, true, predicted = self._count_by_class()
        return super().compute() | {
            "balanced_accuracy": float((correct / true.clip(1))[true > 0].mean()),
            "macro_f1": compute_macro_f1(correct, true, predicted),
            "top5_accuracy": self.counts["top5"] / self.count,
        }

    def compute_headline(self) -> dict[str, float]:
        scores, sizes = self.compute(), self._count_by_class()[1]
        names = ["loss", "accuracy"]
        if sizes.max() >= MIN_IMBALANCE * sizes[sizes > 0].min() or is_accuracy_misleading(scores):
            names.append("balanced_accuracy")
        return {name: scores[name] for name in names}

    def compute_class_counts(self) -> np.ndarray:
        return self._count_by_class()[:2].T

    def _count_by_class(self) -> np.ndarray:
        """Each class's correct, true and predicted counts."""
        counts = np.zeros((3, len(self.task.classes)), np.int64)
        for (true, predicted), count in self.confusion.items():
            counts[0, true] += count if true == predicted else 0
            counts[1, true] += count
            counts[2, predicted] += count
        counts[1] += [self.counts["unreadable", index] for index in range(counts.shape[1])]
        return counts
