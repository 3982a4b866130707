"""Fine-tuning a classifier without forgetting the classes that the new data lacks."""

from contextlib import nullcontext, suppress
from itertools import compress

import numpy as np

from digits.data.labels import Labels, match_labels
from digits.data.sources.base import SampleSource, SourceSplits, get_training_source
from digits.errors import UserError
from digits.tasks.base import PretrainedModel, Task
from digits.terminal import format_truncated_list

MIN_CLASS_FRACTION = 0.1  # A class below this fraction of the largest would be forgotten.
MIN_IMAGES_PER_CLASS = 300


def plan_rehearsal(
    task: type[Task], pretrained: PretrainedModel, sources: SourceSplits, rehearse: str | None
) -> tuple[list[str], str | None]:
    """A model keeps its classes if the data's are among them, and rehearses any that are rare."""
    known, classes = pretrained.classes, task.collect_classes(sources)
    explicit = None if rehearse == "auto" else rehearse
    indices = match_labels(classes, known)
    if None in indices or len(set(indices)) < len(indices):
        return classes, explicit
    counts = _count_labels(task, get_training_source(sources), known)
    if rehearse is None:
        return known if counts.all() else classes, None
    if not (is_rare := counts < MIN_CLASS_FRACTION * counts.max()).any():
        return known, explicit
    for candidate in [explicit] if explicit else pretrained.earlier_sources:
        with nullcontext() if explicit else suppress(UserError):  # It may no longer exist.
            earlier = get_training_source(pretrained.read_source(candidate))
            if _count_labels(task, earlier, known)[is_rare].all():
                return known, candidate
    rare = list(compress(known, is_rare))
    raise UserError(
        f"your data has few or no {format_truncated_list(rare)}, which the model would forget: "
        "name a source that has them with data.rehearse=SOURCE, or accept that with "
        "data.rehearse=none"
    )


def select_per_class(
    classes: list[str], labels: Labels, order: np.ndarray, train_count: int
) -> np.ndarray:
    per_class = max(MIN_IMAGES_PER_CLASS, train_count // len(classes))
    if labels.codes is None:
        return order[: per_class * len(classes)]
    targets = _match_classes(labels.names, classes)[labels.codes[order]]
    by_class = np.argsort(targets, kind="stable")
    ranks = np.arange(len(targets)) - targets[by_class].searchsorted(targets[by_class])
    return order[by_class[(ranks < per_class) & (targets[by_class] >= 0)]]


def _count_labels(task: type[Task], source: SampleSource, classes: list[str]) -> np.ndarray:
    """The image count of each of `classes`. A Dataset's classes are assumed to be balanced."""
    names, codes = source.get_labels(task.label_rules)
    targets = _match_classes(names, classes)[slice(None) if codes is None else codes]
    return np.bincount(targets[targets >= 0], minlength=len(classes))


def _match_classes(names: list[str], classes: list[str]) -> np.ndarray:
    return np.array([-1 if index is None else index for index in match_labels(names, classes)], int)
