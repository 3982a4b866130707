"""Sources of many images in few files: finding the shards, their splits and their labels."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from digits.data.labels import MISSING_LABELS, LabelRules, Labels
from digits.data.sources.base import EncodedSource, SourceSplits, check_sample_count
from digits.data.sources.csv_rows import (
    LABEL_NAMES,
    AmbiguousColumnError,
    ColumnNames,
    MissingColumnError,
    match_columns,
    resolve_column,
)
from digits.data.sources.files import compute_file_signature
from digits.data.sources.parquet import ParquetShard
from digits.data.sources.shard import Shard
from digits.data.sources.split_names import parse_split_name
from digits.data.sources.tag_columns import check_tag_names, join_tags
from digits.data.sources.tar import open_tar_shards
from digits.errors import UserError
from digits.images.content import mix_bits
from digits.images.files import find_image_files, list_visible_entries
from digits.images.parallel import get_file_size
from digits.terminal import format_truncated_list, log_warning

SUFFIXES = (".parquet", ".tar", ".tar.gz", ".tgz")  # A compressed shard is refused by name.
NUMBER_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
MAX_DEPTH = 3
MAX_LOOSE_IMAGES = 3  # Beside shards, these are a README's figures. More are the data itself.


class ShardSource(EncodedSource):
    def __init__(self, shards: Sequence[Shard], origin: object) -> None:
        self.shards, self.origin = shards, str(origin)
        self.offsets = np.cumsum([0, *map(len, shards)])
        check_sample_count(len(self), origin)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def _locate(self, index: int) -> tuple[Shard, int]:
        number = int(self.offsets.searchsorted(index, "right")) - 1
        return self.shards[number], int(index - self.offsets[number])

    def read_image(self, index: int) -> bytes:
        shard, row = self._locate(index)
        return shard.read_image(row)

    def get_name(self, index: int) -> str:
        shard, row = self._locate(index)
        return shard.get_name(row)

    def get_byte_count(self, index: int) -> int:
        shard, _ = self._locate(index)
        return shard.byte_count // len(shard)

    def compute_signatures(self) -> np.ndarray:
        signatures = (
            np.frombuffer(compute_file_signature(str(shard.path), shard.image_column), "<u8")
            + np.arange(len(shard), dtype=np.uint64)
            for shard in self.shards
        )
        return mix_bits(np.concatenate(list(signatures)))

    def has_listed_size(self, index: int) -> bool:
        shard, _ = self._locate(index)
        return get_file_size(str(shard.path)) == shard.byte_count

    def read_label_columns(self, declared_name: str | None, is_optional: bool) -> bool:
        """Return whether any sample has a label."""
        header = list(dict.fromkeys(name for shard in self.shards for name in shard.columns))
        columns = {
            name: [v for each in self.shards for v in each.columns.get(name, [None] * len(each))]
            for name in header
        }
        class_lists = {n: names for each in self.shards for n, names in each.class_names.items()}
        try:
            selected = _select_label_columns(self.origin, header, list(class_lists), declared_name)
        except MissingColumnError:
            if not is_optional:
                raise
            return False
        self.extra_columns = {
            name: [value or "" for value in values]
            for name, values in columns.items()
            if name not in selected
        }
        if len(selected) > 1:
            check_tag_names(self.origin, selected)
            rows = enumerate(zip(*map(columns.__getitem__, selected), strict=True))
            self.names = [join_tags(self.get_name(n), selected, list(map(str, r))) for n, r in rows]
            self.declared_classes = selected
            return True
        labels = columns[selected[0]] if selected else []
        if not (is_labelled := [label not in (None, "-1") for label in labels]).count(True):
            return False
        if None in labels or (selected[0] in class_lists and not all(is_labelled)):
            raise UserError(f"{self.get_name(is_labelled.index(False))}: the label is missing")
        if selected[0] in class_lists:
            for shard in self.shards:
                if len(shard) and selected[0] not in shard.class_names:
                    raise UserError(f"{shard.path} lacks the class names that other shards have")
        self.names = list(map(str, labels))
        lists = (shard.class_names.get(selected[0], ()) for shard in self.shards)
        self.declared_classes = list(dict.fromkeys(chain.from_iterable(lists))) or None
        self.has_typed_labels = not self.declared_classes
        return True

    def get_labels(self, rules: LabelRules) -> Labels:
        labels = super().get_labels(rules)
        missing = MISSING_LABELS - {""} if rules.allows_empty else MISSING_LABELS
        for name in labels.names:
            if name.strip().lower() in missing and name not in (self.declared_classes or ()):
                raise UserError(f"{self.get_name(self.names.index(name))}: the label is missing")
        return labels


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def expand_pattern(pattern: str) -> list[Path]:
    """The shards that a glob matches. A range such as `{000..015}` must be complete."""
    if not (match := NUMBER_RANGE.search(pattern)):
        return [Path(p) for p in sorted(glob.glob(pattern, recursive=True)) if is_shard_name(p)]  # noqa: PTH207
    paths = []
    for number in range(int(match[1]), int(match[2]) + 1):
        name = pattern.replace(match[0], str(number).zfill(len(match[1])), 1)
        if not (matches := expand_pattern(name)):
            raise UserError(f"no shard called {name}")
        paths += matches
    return paths


def find_shards(directory: Path) -> list[Path]:
    """There are none if `directory` holds image files."""
    if any(islice(find_image_files(directory), MAX_LOOSE_IMAGES, None)):
        return []

    def list_shards(parent: Path, depth: int) -> list[Path]:
        paths = []
        for entry in list_visible_entries(parent):
            if entry.is_dir():
                paths += list_shards(Path(entry), depth - 1) if depth else []
            elif is_shard_name(entry.name):
                paths.append(Path(entry))
        return paths

    paths = list_shards(directory, MAX_DEPTH)
    for own in _group_by_split(paths, directory).values():
        if others := [path for path in own if path.parent != own[0].parent]:
            raise UserError(
                f"{own[0].parent} and {others[0].parent} may be different data sets: name one as "
                "the source, or give a glob that matches both"
            )
    return paths


def open_shards(paths: Sequence[Path], image_column: str | None, origin: object) -> ShardSource:
    if len({path.suffix.lower() == ".parquet" for path in paths}) > 1:
        raise UserError(f"{origin} has both Parquet and tar shards: give a glob of one kind")
    if paths[0].suffix.lower() != ".parquet":
        return ShardSource(open_tar_shards(paths, image_column), origin)
    return ShardSource([ParquetShard(path, image_column) for path in paths], origin)


def read_shards(
    paths: list[Path], origin: Path, preferred_splits: Sequence[str], columns: ColumnNames
) -> SourceSplits:
    """Read only the first of `preferred_splits` that has labels, or else all the splits."""
    if origin.is_dir() and (images := list(find_image_files(origin))):
        log_warning(f"not used, as they are in no shard: {format_truncated_list(images)}")
    groups, splits = _group_by_split(paths, origin), SourceSplits()
    if len(paths) == 1 and origin == paths[0]:
        groups = {"train": paths}
    for split in [name for name in preferred_splits if name in groups] or groups:
        name = f"{origin} ({split})" if len(groups) > 1 else origin
        _check_shard_count(groups[split])
        if not len(source := open_shards(groups[split], columns.image, name)):
            raise UserError(f"{name} holds no images")
        if source.read_label_columns(
            columns.label, is_optional := split == "test" and len(groups) > 1
        ):
            splits[split] = source
        elif is_optional:
            log_warning(f"not used, as they have no labels: {format_truncated_list(groups[split])}")
        else:
            hint = "; if it is an archive of class directories, extract it" * (
                paths[0].suffix == ".tar"
            )
            raise UserError(f"{name} has no labels{hint}")
        if splits and preferred_splits:
            break
    return splits


def _group_by_split(paths: list[Path], origin: Path) -> dict[str, list[Path]]:
    """A shard's name gives its split, or else the nearest directory within `origin` does."""
    groups, root = defaultdict[str | None, list[Path]](list), origin
    for path in paths:
        while not path.is_relative_to(root):  # `origin` may be a pattern.
            root = root.parent
        parts = reversed(path.relative_to(root).parts)
        groups[next(filter(None, map(parse_split_name, parts)), None)].append(path)
    if None in groups and "train" in groups:
        raise UserError(
            f"{groups[None][0]} is named for no split, unlike {groups['train'][0].name}: "
            "rename it, or give a glob that leaves it out"
        )
    return {split or "train": own for split, own in groups.items()}


def _check_shard_count(paths: Sequence[Path]) -> None:
    """A name such as `train-00002-of-00008` reveals an incomplete download."""
    totals = {int(m[1]) for path in paths if (m := re.search(r"\d-of-(\d+)", path.name))}
    if len(totals) == 1 and len(paths) < max(totals):
        log_warning(f"only {len(paths):,} of the {max(totals):,} shards like {paths[0]} are read")


def _select_label_columns(
    origin: str, header: list[str], class_columns: list[str], declared_name: str | None
) -> list[str]:
    if declared_name and header:
        names = [declared_name] if declared_name in header else declared_name.split(",")
        key, indices = "data.label_column", range(len(header))
        return [header[resolve_column(origin, key, n.strip(), header, indices)] for n in names]
    named = match_columns(header, {"label", "cls"}) or match_columns(header, LABEL_NAMES)
    candidates = [header[index] for index in named] or class_columns
    if header and not candidates:
        raise MissingColumnError(
            f"{origin} has no column `label`: set data.label_column to one of "
            + format_truncated_list(header, 8)
        )
    if len(candidates) > 1:
        raise AmbiguousColumnError(
            f"{origin} has several columns that could be the label "
            f"({format_truncated_list(candidates)}): set data.label_column"
        )
    return candidates
