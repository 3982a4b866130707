"""Manifests: tables of `filename,label` rows, with paths relative to the file's directory."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from digits.data.labels import (
    MISSING_LABELS,
    MULTILABEL_HINT,
    LabelRules,
    Labels,
    get_label_key,
)
from digits.data.sources.base import SourceSplits, check_sample_count
from digits.data.sources.csv_rows import (
    PANDAS_INDEX_NAMES,
    normalize_name,
)
from digits.data.sources.files import FileSource
from digits.data.sources.manifest_columns import (
    BOX_LABEL_NAME,
    PREDICT_COLUMNS,
    Manifest,
    detect_manifest,
    find_label_columns,
    is_predict_output,
    read_rows,
)
from digits.data.sources.split_names import get_file_split, is_only_split_name, parse_split_name
from digits.data.sources.tag_columns import check_tag_names, is_binary, join_tags, refuse_other_tags
from digits.errors import UserError
from digits.files import unescape_undecodable
from digits.images.pages import get_file_path

ROUNDED_NUMBER = re.compile(r"-?\d([.,]\d+)?[eE]\+\d\d")
SPREADSHEET_PRECISION = 15  # In significant digits.
LONG_NUMBER = re.compile(rf"[1-9]\d{{{SPREADSHEET_PRECISION},}}")


class ManifestRow(NamedTuple):
    location: str  # For messages.
    path: str
    label: str
    extra_cells: list[str]


class ManifestSource(FileSource):
    has_typed_labels = True

    def __init__(
        self,
        rows: list[ManifestRow],
        origin: object,
        extra_names: Sequence[str],
        tags: Sequence[str],
        binary_column: str | None,
        is_label_declared: bool,
    ) -> None:
        """`binary_column` names a lone label column of 0/1 values, which may be a tag."""
        self.locations, paths, names, extra_cells = zip(*rows, strict=True)
        super().__init__(paths, names, origin)
        self.extra_columns = dict(zip(extra_names, zip(*extra_cells, strict=True), strict=True))
        self.declared_classes = list(tags)  # If there are several label columns.
        self.binary_column, self.is_label_declared = binary_column, is_label_declared

    def get_label_location(self, index: int) -> str:
        return self.locations[index]

    def get_tag_columns(self) -> list[str]:
        if not self.binary_column:
            return super().get_tag_columns()
        if not self.is_label_declared:
            refuse_other_tags(self.origin, self.binary_column, self.extra_columns)
        return [self.binary_column]

    def get_labels(self, rules: LabelRules) -> Labels:
        if rules.has_tags and self.binary_column:
            tags = self.get_tag_columns()
            return Labels.from_values([join_tags("", tags, [name]) for name in self.names])
        if self.declared_classes and not rules.allows_empty and "" in self.names:
            raise UserError(f"{self.origin} has rows with no class set: {MULTILABEL_HINT}")
        if not rules.allows_empty and "" in self.names:
            raise UserError(
                f"{self.locations[self.names.index('')]}: the label is missing; if that means a "
                "blank image, use the model of --config numbers"
            )
        return self._verbatim_labels if rules.is_verbatim else super().get_labels(rules)

    @cached_property
    def _verbatim_labels(self) -> Labels:
        first_names: dict[str, str] = {}
        for location, path, name in zip(self.locations, self.paths, self.names, strict=True):
            if first_names.setdefault(path, name) != name:
                raise UserError(f"{location}: this image was labelled {first_names[path]} above")
            if ROUNDED_NUMBER.fullmatch(name):
                raise UserError(f"{location}: a spreadsheet has rounded the label to {name}")
        tails = [name[SPREADSHEET_PRECISION:] for name in self.names if LONG_NUMBER.fullmatch(name)]
        if len(tails) >= 5 and not "".join(tails).strip("0"):
            raise UserError(
                f"{self.origin}: a spreadsheet has turned each label's digits after the "
                f"{SPREADSHEET_PRECISION}th into 0; if they are right, put a ' before each label"
            )
        return Labels.from_values(list(map(_unescape_cell, self.names)))


def read_manifest(manifest: Manifest) -> SourceSplits:
    """All rows are in `train`, unless the manifest has a split column."""
    path, label_columns = manifest.path, find_label_columns(manifest)
    if not label_columns:
        raise UserError(f"{path} has no label column")
    tags = [manifest.header[index] for index in label_columns] if len(label_columns) > 1 else []
    check_tag_names(path, tags)
    used = {manifest.image_column, manifest.split_column, *label_columns}
    names = dict(enumerate(manifest.header))
    extra_columns = {
        index: names.get(index) or f"column {index + 1}"
        for index in range(manifest.width)
        if index not in used and normalize_name(names.get(index, "?")) not in PANDAS_INDEX_NAMES
    }
    if is_predict_output(manifest):
        extra_columns = {index: n for index, n in extra_columns.items() if n not in PREDICT_COLUMNS}
    splits: dict[str, list[ManifestRow]] = {}
    first_labels: dict[str, str] = {}
    for location, cells in read_rows(manifest):
        if tags:
            label = join_tags(location, tags, [cells[index] for index in label_columns])
        else:
            label = _read_label(manifest, location, cells, label_columns[0])
        split_name = "train" if manifest.split_column is None else cells[manifest.split_column]
        if not (split := parse_split_name(split_name)):
            raise UserError(f"{location}: split {split_name!r} is not train, validation or test")
        file = _resolve_image_path(manifest, cells, split)
        if not _is_same_label(first_labels.setdefault(file, label), label):
            name = cells[manifest.image_column]
            raise UserError(f"{location}: {name} was labelled {first_labels[file]} above")
        extra_cells = [cells[index] for index in extra_columns]
        splits.setdefault(split, []).append(ManifestRow(location, file, label, extra_cells))
        check_sample_count(len(first_labels), path)
    if not splits:
        raise UserError(f"{path} lists no images")
    has_binary_labels = not tags and is_binary(list(first_labels.values()))
    sources = {
        split: ManifestSource(
            rows,
            f"{path} ({split})" if len(splits) > 1 else path,
            list(extra_columns.values()),
            tags,
            names.get(label_columns[0]) if has_binary_labels else None,
            manifest.is_label_declared,
        )
        for split, rows in splits.items()
    }
    if manifest.split_column is None:
        _add_split_directories(sources["train"], path.parent)
    return dict(sources)


def _add_split_directories(source: ManifestSource, root: Path) -> None:
    """Paths such as `train/1.png` and `test/2.png` assign splits, as a column would."""
    prefix_length = len(os.path.join(root, ""))  # noqa: PTH118
    directories = [path[prefix_length:].partition("/")[0] for path in source.paths]
    names = set(directories)
    are_splits = len(names) > 1 and all(map(is_only_split_name, names))
    if are_splits and names.isdisjoint(source.names) and not source.find_split_columns():
        source.extra_columns = {**source.extra_columns, "directory": directories}


def has_directory_labels(manifest: Manifest) -> bool:
    """Whether each label is only the name or number of the top directory in its image's path."""
    label_column, *other_tags = find_label_columns(manifest)
    if other_tags or manifest.split_column is not None:
        return False
    root = manifest.path.parent
    pairs = {
        (
            cells[label_column],
            os.path.relpath(_resolve_image_path(manifest, cells), root).partition("/")[0],
        )
        for _, cells in read_rows(manifest)
    }
    labels, directories = map(set, zip(*pairs, strict=True)) if pairs else (set(), set())
    are_indices = all(map(str.isdecimal, labels)) and len(pairs) == len(labels) == len(directories)
    return all(starmap(_is_same_label, pairs)) or (
        are_indices and not any(map(str.isdecimal, directories))
    )


def list_manifest_files(path: Path) -> Iterator[str]:
    """Yield the image paths of a manifest, which needs no label column."""
    if not (manifest := detect_manifest(path)):
        raise UserError(f"{path} lists no image files that exist")
    for _, cells in read_rows(manifest):
        yield _resolve_image_path(manifest, cells)


def _read_label(manifest: Manifest, location: str, cells: list[str], column: int) -> str:
    label = cells[column]
    if manifest.header[column:] and normalize_name(manifest.header[column]) == BOX_LABEL_NAME:
        label = "|".join(dict.fromkeys(label.split()[::5]))
    if manifest.reason_column is not None:
        label, reason = _unescape_cell(label), cells[manifest.reason_column]
        if re.fullmatch(r"[\d.]+", reason):
            raise UserError(
                f"{location}: the columns are shifted: put a label with a comma in quotes"
            )
        # `predict` writes an empty label for both a blank image and an unreadable one.
        if reason.startswith("unreadable") and not label:
            raise UserError(f"{location}: this image was unreadable: label it, or delete its row")
    if label and label.lower() in MISSING_LABELS:
        raise UserError(f"{location}: the label is missing")
    return label


def _is_same_label(first: str, second: str) -> bool:
    return get_label_key(first) == get_label_key(second)


def _unescape_cell(cell: str) -> str:
    """Remove the apostrophe that stops a spreadsheet from parsing text as a number or formula."""
    return cell[1:] if re.match(r"'[-+=@.\d]", cell) else cell


def _image_exists(name: str | Path) -> bool:
    return Path(get_file_path(str(name))).exists()


def _resolve_image_path(manifest: Manifest, cells: list[str], split: str | None = None) -> str:
    name, directory = cells[manifest.image_column].removeprefix("./"), manifest.path.parent
    if manifest.locator:
        split = get_file_split(manifest.path) if manifest.split_column is None else split
        if located := manifest.locator.find_image(name, split):
            return located
    if "\\x" in name and not _image_exists(directory / name):  # As `predict` writes such a name.
        unescaped = unescape_undecodable(name)
        if _image_exists(directory / unescaped) or _image_exists(unescaped):
            name = unescaped
    file = os.path.join(directory, name)  # noqa: PTH118 (a Path for each row is slow)
    if manifest.reason_column is not None:  # `predict` writes paths from its working directory.
        name = name if _image_exists(file) else _unescape_cell(name)
        matches = [
            path for path in (directory / name, Path(name).absolute()) if _image_exists(path)
        ]
        if len({Path(get_file_path(str(path))).resolve() for path in matches}) > 1:
            raise UserError(
                f"{name} exists both beside {manifest.path} and in the working directory: "
                "move the manifest to the directory that its paths are relative to"
            )
        file = str(matches[0]) if matches else file
    is_windows_path = "\\" in name and not os.path.exists(file)  # noqa: PTH110
    return file.replace("\\", "/") if is_windows_path else file
