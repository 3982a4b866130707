"""Dividing a source's images among training, validation and test."""

from dataclasses import dataclass

import numpy as np

from digits.data.datasets import ConcatDataset, ImageDataset, SourceDataset
from digits.data.labels import TargetEncoder
from digits.data.loading import load_dataset
from digits.data.partition import SCORED_PART_COUNT, TRAIN, Partition, hash_groups
from digits.data.sources.base import SourceSplits, get_training_source
from digits.data.split_rules import (
    MAX_LAZY_TEST_IMAGES,
    TEST_FRACTION,
    SplitRule,
    read_groups,
    read_split_column,
)
from digits.errors import UserError
from digits.images.cropping import RandomCrop
from digits.images.spec import InputSpec
from digits.terminal import log_warning

SCAN_CHUNK_SIZE = 32
MAX_STORED_KEYS = 1_000_000  # Content hashes in a checkpoint.


@dataclass(frozen=True)
class Split:
    dataset: ImageDataset
    origin: str
    unreadable: tuple[SourceDataset, ...] = ()  # Each of these images counts as an error.

    @classmethod
    def from_dataset(cls, dataset: SourceDataset, origin: str) -> Split:
        if (is_readable := dataset.is_readable).all():
            return cls(dataset.prepare_for_scoring(), origin)
        readable, unreadable = np.flatnonzero(is_readable), np.flatnonzero(~is_readable)
        return cls(
            dataset.select(readable).prepare_for_scoring(), origin, (dataset.select(unreadable),)
        )

    def __len__(self) -> int:
        return len(self.dataset) + sum(map(len, self.unreadable))

    def concatenate(self, other: Split) -> Split:
        if not (len(self) and len(other)):
            return self if len(self) else other
        dataset = ConcatDataset([self.dataset, other.dataset])
        origin = f"{self.origin} and {other.origin}"
        return Split(dataset, origin, self.unreadable + other.unreadable)


@dataclass(frozen=True)
class Splits:
    train: Split
    validation: Split
    test: Split
    calibration: Split  # For the temperature, if there is no validation split.

    def to_dict(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def final_name(self) -> str:
        """The split on which the run is scored at its end."""
        return "test" if len(self.test) else "validation"

    @property
    def final(self) -> Split:
        return self.to_dict()[self.final_name]

    def compute_fingerprint(self) -> str:
        """A checksum of the images' content and targets. It ignores paths, so the data may move."""
        datasets = (split.dataset for split in self.to_dict().values())
        return "/".join(f"{len(d)}-{d.compute_checksum() if len(d) else 0:08x}" for d in datasets)


def load_splits(
    sources: SourceSplits,
    spec: InputSpec,
    encoder: TargetEncoder,
    rule: SplitRule,
    limit: int | None = None,
    crop: RandomCrop | None = None,
) -> Splits:
    source = get_training_source(sources)
    given = {
        name: Split.from_dataset(load_dataset(each, spec, encoder), each.origin)
        for name, each in sources.items()
        if each is not source
    }
    dataset = load_dataset(source, spec, encoder, crop)
    if rule.split_column:
        names = read_split_column(source, rule.split_column)
        for name in sorted(set(names.tolist()) - {"train"}):
            origin = f"{source.origin} (by {rule.split_column})"
            split = Split.from_dataset(dataset.select(np.flatnonzero(names == name)), origin)
            given[name] = given[name].concatenate(split) if name in given else split
        dataset = dataset.select(np.flatnonzero(names == "train"))

    max_fraction = MAX_LAZY_TEST_IMAGES / len(dataset) if dataset.is_lazy else 1
    default_test = 0 if "test" in given else min(TEST_FRACTION, max_fraction)
    test = default_test if rule.test is None else rule.test
    partition = _partition_dataset(dataset, [test, rule.validation, rule.calibration], rule)
    rest = partition.list_part(TRAIN)
    rest = rest[dataset.is_readable[rest]]
    if limit and rule.covers_classes and dataset.labels.codes is not None:  # One of each is first.
        firsts = np.sort(np.unique(dataset.labels.codes[rest], return_index=True)[1])
        rest = np.concatenate([rest[firsts], np.delete(rest, firsts)])
    rest = np.sort(rest[:limit])
    if not len(rest):
        raise UserError(f"{source.origin} is too small: no readable image is left for training")
    train = dataset if len(rest) == len(dataset) else dataset.select(rest)
    origin = "held out of the training set"
    if rule.group_column:
        origin += f" by {rule.group_column}"

    def combine_split(name: str, part: int) -> Split:
        is_fold = rule.fold_count and name == "validation"
        title = f"fold {rule.fold} of {rule.fold_count}, {origin}" if is_fold else origin
        split = Split.from_dataset(dataset.select(np.sort(partition.list_part(part))), title)
        return given[name].concatenate(split) if name in given else split

    splits = Splits(
        Split(train.prepare_for_training(), source.origin),
        combine_split("validation", 1),
        combine_split("test", 0),
        combine_split("calibration", 2),
    )
    is_fold_empty = rule.fold_count and not len(splits.validation.dataset)
    if not len(splits.final.dataset) or (test and not len(splits.test)) or is_fold_empty:
        unit = f"{rule.group_column} (see data.group_column)" if rule.group_column else "image"
        raise UserError(
            f"{source.origin} is too small: it has no readable {unit} to spare for scoring, "
            "as each class keeps one for training"
        )
    return splits


def _partition_dataset(
    dataset: SourceDataset, fractions: list[float], rule: SplitRule
) -> Partition:
    holds_out = any(fractions) or rule.fold_count
    keys = dataset.keys if rule.by_content and holds_out else None
    if keys is None:
        partition = Partition.from_shuffle(len(dataset), fractions, rule.seed)
    else:
        if rule.group_column:
            groups = np.array(read_groups(dataset.source, rule.group_column))[dataset.rows]
            keys = hash_groups(groups.tolist(), keys)
        partition = Partition.from_keys(keys, fractions, rule.seed, bool(rule.group_column))
    codes = dataset.labels.codes
    if rule.is_stratified:
        if codes is None:
            raise UserError("data.stratify cannot read a Dataset's labels in advance")
        partition.stratify(codes)
    if rule.covers_classes and any(fractions):
        members = _find_class_members(dataset, partition)
        partition.cover_classes(*members, scored_count=0 if codes is None else SCORED_PART_COUNT)
    if rule.fold_count:
        partition.parts[_assign_folds(dataset, partition, rule) == rule.fold] = 1
        if rule.covers_classes:
            partition.cover_classes(*_find_class_members(dataset, partition), scored_count=0)
    return partition


def _assign_folds(dataset: SourceDataset, partition: Partition, rule: SplitRule) -> np.ndarray:
    assert rule.fold_count
    if rule.fold_names:
        groups = read_groups(dataset.source, str(rule.group_column))
        return np.array([rule.fold_names.index(groups[row]) for row in dataset.rows])
    codes = dataset.labels.codes if rule.covers_classes else None
    folds = partition.assign_folds(
        rule.fold_count, np.zeros(len(dataset)) if codes is None else codes
    )
    if (count := len(np.unique(folds[folds >= 0]))) < rule.fold_count:
        unit = f"values of {rule.group_column}" if rule.group_column else "distinct images"
        raise UserError(f"data.folds={rule.fold_count} is more than the {count} {unit} in training")
    return folds


def _find_class_members(
    dataset: SourceDataset, partition: Partition
) -> tuple[np.ndarray, np.ndarray]:
    """Return samples and their classes. A Dataset is read only until each class has been seen."""

    def list_members(samples: np.ndarray, targets: np.ndarray) -> np.ndarray:
        rows, classes = np.nonzero(targets) if targets.ndim > 1 else (slice(None), targets)
        return np.stack([samples[rows], classes]).astype(np.int64)

    if (targets := dataset.labels.codes) is not None:
        if dataset.encoder.label_rules.has_tags:
            targets = dataset.encode(dataset.labels.names)[targets]
        readable = np.flatnonzero(dataset.is_readable)
        return tuple(list_members(readable, targets[readable]))
    trained, held_out = partition.list_part(TRAIN), np.flatnonzero(partition.parts != TRAIN)
    candidates = np.concatenate([trained[:MAX_LAZY_TEST_IMAGES], held_out])
    members, unseen = [], set(range(len(dataset.encoder.classes)))
    for samples in np.array_split(candidates, 1 + len(candidates) // SCAN_CHUNK_SIZE):
        labels = dataset.source.read_labels(
            dataset.rows[samples].tolist(), dataset.encoder.label_rules
        )
        members.append(list_members(samples, dataset.encode(labels)))
        if not (unseen := unseen - set(members[-1][1].tolist())):
            break
    return tuple(np.concatenate(members, 1))


def collect_keys(dataset: ImageDataset, *earlier_keys: np.ndarray) -> np.ndarray:
    """The sorted content hashes that a checkpoint keeps, to detect overlap with a test set."""
    known = [keys for keys in (*earlier_keys, dataset.keys) if keys is not None]
    keys = np.sort(np.concatenate([np.zeros(0, np.uint64), *known]))
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]][:MAX_STORED_KEYS]


def count_overlap(dataset: ImageDataset, sorted_keys: np.ndarray) -> int | None:
    """None if either side's images are not hashed, as the items of a Dataset are not."""
    if not (len(sorted_keys) and len(dataset)) or (keys := dataset.keys) is None:
        return None
    nearest = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return int((sorted_keys[nearest] == keys).sum())


def warn_about_overlaps(splits: Splits, trained_keys: np.ndarray) -> None:
    validation, test = splits.validation.dataset, splits.test.dataset
    for count, name, other in (
        (count_overlap(validation, trained_keys), "validation", "training"),
        (len(validation) and count_overlap(test, collect_keys(validation)), "test", "validation"),
        (count_overlap(test, trained_keys), "test", "training"),
    ):
        if count:
            log_warning(
                f"{count:,} {name} images are also {other} images, which inflates the score"
            )
