"""The interface of a task. docs/extending.md shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from digits.config.schema import Config
from digits.data.batch import to_model_input
from digits.data.datasets import SourceDataset
from digits.data.labels import LabelRules, get_label_key
from digits.data.sources.base import SourceSplits
from digits.data.splits import Splits
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.scores import format_score
from digits.tasks.metrics import Metrics
from digits.tasks.readings import Glyph, Reading, format_value
from digits.terminal import format_truncated_list
from digits.transforms.preprocessing import PreprocessedImage

Forward = Callable[[Tensor], Tensor]


class Predictions(NamedTuple):
    values: Sequence[int | float | str]  # One for each image.
    confidence: np.ndarray | None = None  # The probability that each value is right.
    probabilities: np.ndarray | None = None  # N x classes.


class PretrainedModel(NamedTuple):
    """What a task may use of the model that `init_from` names."""

    classes: list[str]
    spec: InputSpec
    earlier_sources: list[str]  # Local data that it may have been trained on.
    read_source: Callable[[str], SourceSplits]  # With the CSV columns that it was trained on.
    load_forward: Callable[[], Forward] | None  # None if only the caller has the network.


class Task(ABC):
    """A subclass defines the four abstract methods. The others have defaults."""

    label_rules: ClassVar[LabelRules] = LabelRules()
    input_spec: ClassVar[InputSpec | None] = None  # If the task fixes it.
    # Whether `data.prepare=auto` may redraw handwriting, which discards its size, position and
    # stroke width.
    detects_ink: ClassVar[bool] = False
    # Whether a label still holds for a part of its image, so that `auto` may crop photos.
    is_crop_invariant: ClassVar[bool] = False
    accuracy_title: ClassVar[str] = "accuracy"
    empty_title: ClassVar[str] = "none"  # How an empty prediction is printed.
    max_calibration_images: ClassVar[int] = 10_000

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes

    @classmethod
    @abstractmethod
    def find_classes(cls, labels: Sequence[str]) -> list[str]:
        """Name the model's outputs, given the distinct labels of the data."""

    @abstractmethod
    def encode_targets(self, labels: Sequence[str]) -> np.ndarray:
        """Return a target for each label, stacked along the first axis."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return a loss for each sample. With a `label_smoothing` parameter, it is calibrated."""

    @abstractmethod
    def decode_predictions(self, outputs: Tensor) -> Predictions:
        """`outputs` is on the CPU."""

    def compute_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each sample's scores by name. The step calls this, so it should not sync."""
        return {}

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        """Return each sample's distance from the outputs of `distill.teacher`."""
        return (outputs - teacher_outputs).square().mean(1)

    def create_metrics(self) -> Metrics:
        return Metrics(self)

    def decode_targets(self, targets: np.ndarray) -> list[str]:
        """The labels as the report shows them."""
        return [format_value(np.ravel(target).tolist()) for target in targets]

    def format_classes(self) -> str:
        return f"classes {len(self.classes)}: {format_truncated_list(self.classes, 100)}"

    def format_scores(self, scores: Mapping[str, float]) -> str:
        """List the scores, leaving out the loss if there is an accuracy."""
        names = [name for name in scores if name != "loss" or "accuracy" not in scores]
        titles = {name: name.replace("_", " ") for name in names} | {
            "accuracy": self.accuracy_title
        }
        return ", ".join(f"{titles[name]} {format_score(name, scores[name])}" for name in names)

    # Inference.

    @property
    def reads_rows(self) -> bool:
        """Whether an image may be split into several objects, each with its own prediction."""
        return False

    def infer(self, forward: Forward, images: Tensor) -> Tensor:
        return forward(images)

    def combine_outputs(self, outputs: Tensor) -> Tensor:
        """From an ensemble's N x members x ... outputs to those of one model."""
        return outputs.mean(1)

    def read_images(
        self, forward: Forward, images: Sequence[Sequence[PreprocessedImage]]
    ) -> Iterator[Reading]:
        """Each item of `images` holds the objects that preprocessing found in one image."""
        objects = [each for image in images for each in image]
        outputs = forward(to_model_input(torch.from_numpy(np.stack([o.planes for o in objects]))))
        values, confidence, probabilities = self.decode_objects(outputs, images)
        glyphs = (
            Glyph(
                values[index],
                None if confidence is None else float(confidence[index]),
                each.box,
                each.pixels,
                None if probabilities is None else probabilities[index],
            )
            for index, each in enumerate(objects)
        )
        return (Reading(tuple(next(glyphs) for _ in image)) for image in images)

    def decode_objects(
        self, outputs: Tensor, images: Sequence[Sequence[PreprocessedImage]]
    ) -> Predictions:
        return self.decode_predictions(outputs)

    def with_format(self, pattern: str) -> Task:
        """Return the task that predicts only values which match the regular expression."""
        raise UserError("--format needs a model that reads text: for this one, see --pattern")

    def adapt_to_evaluation(self, labels: Sequence[str], ignored_symbols: str) -> Task:
        """Return the task with which `evaluate` scores data that has these labels."""
        if ignored_symbols:
            raise UserError("--ignore needs a model that reads text, such as --config numbers")
        return self

    # Starting a run.

    @classmethod  # noqa: B027
    def check_sources(cls, sources: SourceSplits, config: Config) -> None:
        """Refuse a new run's data before it is decoded."""

    def check_splits(self, splits: Splits) -> None:  # noqa: B027
        """Refuse or warn about a new run's data after it is split."""

    @classmethod
    def collect_classes(cls, sources: SourceSplits) -> list[str]:
        """The classes of all splits, in the order that the training split declares, if any."""
        ordered = [sources[name] for name in ("train", "validation", "test") if name in sources]
        declared = [] if cls.label_rules.is_verbatim else ordered[0].declared_classes or []
        labels = (name for source in ordered for name in source.get_labels(cls.label_rules).names)
        classes = cls.find_classes(list(dict.fromkeys([*declared, *labels])))
        positions = {get_label_key(name): n for n, name in enumerate(declared)}
        return sorted(classes, key=lambda name: positions.get(get_label_key(name), len(declared)))

    @classmethod
    def plan_finetuning(
        cls, pretrained: PretrainedModel, sources: SourceSplits, config: Config
    ) -> tuple[list[str], str | None]:
        """Return the new model's classes, and the source to rehearse."""
        classes, rehearse = cls.collect_classes(sources), config.data.rehearse
        own, known = (set(map(get_label_key, each)) for each in (classes, pretrained.classes))
        if own < known and rehearse == "auto":
            raise UserError(
                "your data lacks some of the model's classes: name a source that has them with "
                "data.rehearse=SOURCE, or drop them with data.rehearse=none"
            )
        classes = pretrained.classes if own == known or (own < known and rehearse) else classes
        return classes, None if rehearse == "auto" else rehearse

    def select_rehearsal(
        self, earlier: SourceDataset, order: np.ndarray, train_count: int
    ) -> np.ndarray:
        """Choose the images of `earlier` to mix in, given their shuffled `order`."""
        return order[:train_count]
