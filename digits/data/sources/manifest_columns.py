"""Finding a manifest's header, and the role of each of its columns."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from digits.data.sources.csv_rows import (
    HEAD_ROW_COUNT,
    IMAGE_NAMES,
    LABEL_NAMES,
    PANDAS_INDEX_NAMES,
    PIXEL_COUNT,
    SPLIT_NAMES,
    UNDECLARED_COLUMNS,
    AmbiguousColumnError,
    ColumnNames,
    DoubtfulLabelError,
    Row,
    detect_separator,
    match_columns,
    normalize_header,
    normalize_name,
    open_rows,
    resolve_column,
)
from digits.data.sources.locator import ImageLocator
from digits.data.sources.split_names import get_file_split, is_group_name
from digits.data.sources.tag_columns import (
    BINARY_VALUE,
)
from digits.errors import UserError
from digits.images.files import is_image_name
from digits.images.pages import get_file_path
from digits.terminal import format_truncated_list

ID_NAMES = PANDAS_INDEX_NAMES | {"id", "index", "image_id", "imageid"}
# A column that may identify images without their suffix.
IMAGE_ID_NAME = re.compile(r"(image|img|photo|file)?_?(id|name|code)(_code)?")
BOX_LABEL_NAME = "predictionstring"  # ImageNet's on Kaggle: a class, and then its boxes.
CORRECTION_NAMES = {"correction", "corrected", "correct", "truth", "actual"}
PREDICTIONS_HEADER = "input,digit,confidence,reason"
PREDICT_COLUMNS = (*PREDICTIONS_HEADER.split(","), "check")


class Manifest(NamedTuple):
    path: Path
    separator: str
    header: list[str]  # As written. Empty if the file has none.
    first_line_number: int  # Of the data rows.
    width: int
    image_column: int
    split_column: int | None
    reason_column: int | None  # Only in the output of `predict`.
    named_label_columns: list[int]  # Selected by `data.label_column`, or else by a standard name.
    other_columns: list[int]  # Neither images, ids nor splits.
    is_label_declared: bool
    locator: ImageLocator | None  # If the paths are not relative to the file's directory.


def detect_manifest(
    path: Path, columns: ColumnNames = UNDECLARED_COLUMNS, locates_images: bool = True
) -> Manifest | None:
    """Return the role of each column, or None if `path` is not a manifest."""
    separator = detect_separator(path, columns.image)
    with open_rows(path, separator) as rows:
        head = list(itertools.islice(rows, HEAD_ROW_COUNT))
    is_pixel_table = any(len(row.cells) >= PIXEL_COUNT for row in head) and not columns.image
    if is_pixel_table:
        return None
    if (start := _find_data_start(path, head, columns)) is None:
        if not (locates_images and (found := _find_id_column(path, head))):
            return None
        start, columns = found[0], columns._replace(image=found[1])
    header, data = head[start - 1].cells if start else [], [row.cells for row in head[start:]]
    first_line_number = head[start - 1].line_number + 1 if start else 1
    width = max(len(header), len(data[0]) if data else 0, 2)

    excluded = match_columns(header, ID_NAMES | SPLIT_NAMES)
    image, image_columns = _find_image_column(path, header, data, columns.image)
    others = [index for index in range(width) if index not in (*excluded, *image_columns, image)]
    labels = _find_named_label_columns(path, header, others, columns.label)
    if not (header or labels) and width == 6 and all(map(_has_label_and_box, data)):
        labels = [1]
    if image in labels:
        raise UserError(f"{path}: {header[image]!r} cannot be both the image and the label column")
    if labels and max(labels) < len(header) and columns.label not in ("first", "last"):
        width = len(header)  # A longer row may have an unquoted separator in its label.
    splits = [index for index in match_columns(header, SPLIT_NAMES) if index not in labels]
    reasons = match_columns(header, {"reason"}) if match_columns(header, {"input"}) else []
    names = [cells[image] for cells in data if cells[image:]]
    is_direct = not names or any(Path(get_file_path(str(path.parent / n))).exists() for n in names)
    locator = (
        _create_locator(path, header) if locates_images and not (is_direct or reasons) else None
    )
    return Manifest(
        path,
        separator,
        header,
        first_line_number,
        width,
        image_column=image,
        split_column=next(iter(splits), None),
        reason_column=next(iter(reasons), None),
        named_label_columns=labels,
        other_columns=others,
        is_label_declared=bool(columns.label),
        locator=locator,
    )


def _find_data_start(path: Path, head: list[Row], columns: ColumnNames) -> int | None:
    """Return the index in `head` of the first data row. The row before it is the header."""
    label_names = LABEL_NAMES | set(map(normalize_name, (columns.label or "label").split(",")))
    required = [{normalize_name(columns.image)}] if columns.image else [IMAGE_NAMES, label_names]

    def has_image(row: Row) -> bool:
        return any(map(is_image_name, row.cells))

    def is_header(row: Row) -> bool:
        return all(match_columns(row.cells, names) for names in required) and not has_image(row)

    def is_title(row: Row, rest: list[Row]) -> bool:
        """A title such as `Labels for batch1.pdf` also ends in an image suffix."""
        if any((path.parent / cell).exists() for cell in row.cells if is_image_name(cell)):
            return is_header(rest[0])
        if len(row.cells) == 1 and " " in row.cells[0] and len(rest[-1].cells) > 1:
            return True
        return not has_image(rest[0]) and any(map(has_image, rest))

    for index, row in enumerate(head):
        if is_header(row):
            return index + 1
        if has_image(row) and not ((rest := head[index + 1 :]) and is_title(row, rest)):
            # After a header such as `filename,cat,dog`, a row without an image is still data.
            headers = (i for i in range(index) if match_columns(head[i].cells, IMAGE_NAMES))
            return next((i + 1 for i in headers if len(head[i].cells) > 1), index)
    return None


def _has_label_and_box(cells: list[str]) -> bool:
    """A row of Tiny ImageNet's val_annotations.txt."""
    return bool(re.fullmatch(r"n\d{8}( \d+){4}", " ".join(cells[1:])))


def _create_locator(path: Path, header: list[str]) -> ImageLocator:
    split = None if match_columns(header, SPLIT_NAMES) else get_file_split(path)
    return ImageLocator(path.parent, split)


def _find_id_column(path: Path, head: list[Row]) -> tuple[int, str] | None:
    """Return the index of the first data row, and the header of a column that names images."""
    for start, (_, _, header) in enumerate(head, 1):
        names = map(normalize_name, header)
        indices = [i for i, n in enumerate(names) if n in IMAGE_NAMES or IMAGE_ID_NAME.fullmatch(n)]
        if indices and (len(header) > 1 or all(len(row.cells) == 1 for row in head)):
            locator = _create_locator(path, header)
            for index in sorted(indices, key=lambda index: normalize_name(header[index]) == "id"):
                cells = [row.cells[index] for row in head[start:] if row.cells[index:]]
                if 2 * sum(map(locator.has_image, cells)) > len(cells):
                    return start, header[index]
            break
    return None


def _find_image_column(
    path: Path, header: list[str], data: list[list[str]], declared_name: str | None
) -> tuple[int, list[int]]:
    """Return the column to read, and all columns in which at least half the rows name an image."""
    counts = [sum(map(is_image_name, c)) for c in itertools.zip_longest(*data, fillvalue="")]
    detected = [i for i, count in enumerate(counts) if count >= min(len(data) / 2, max(counts)) > 0]
    if declared_name:
        return resolve_column(path, "data.image_column", declared_name, header, detected), detected
    named = match_columns(header, IMAGE_NAMES)
    # Under a standard header, file names need no image suffix.
    fallback = named if named and match_columns(header, LABEL_NAMES) else detected or named
    candidates = [index for index in detected if index in named] or fallback
    if len(candidates) > 1:
        raise AmbiguousColumnError(
            f"{path} has several columns of image files ({_format_columns(header, candidates)}): "
            "name one `filename` in a header, or set data.image_column to a name, first or last"
        )
    return candidates[0], detected


def _find_named_label_columns(
    path: Path, header: list[str], candidates: list[int], declared_name: str | None
) -> list[int]:
    if declared_name:
        names = [declared_name] if declared_name in header else declared_name.split(",")
        key = "data.label_column"
        return [resolve_column(path, key, name.strip(), header, candidates) for name in names]
    if labels := match_columns(header, {"label"}):
        return labels
    if labels := match_columns(header, {BOX_LABEL_NAME}):
        return labels
    is_y_coordinate = match_columns(header, {"x"})
    labels = match_columns(header, LABEL_NAMES - {"y"} if is_y_coordinate else LABEL_NAMES)
    if labels and match_columns(header, {"input"}):  # The output of `predict`.
        labels += match_columns(header, CORRECTION_NAMES)
    return labels


def find_label_columns(manifest: Manifest) -> list[int]:
    """Return no column, the label column, or two or more tag columns of 0/1 values."""
    header, candidates = manifest.header, manifest.named_label_columns
    if manifest.is_label_declared or len(candidates) == 1:
        return candidates
    if not candidates:
        nonempty, binary = set[int](), set[int]()
        for _, cells in read_rows(manifest):
            nonempty |= {index for index in manifest.other_columns if cells[index]}
            binary |= {index for index in nonempty - binary if BINARY_VALUE.fullmatch(cells[index])}
        if len(nonempty) == 1 and is_group_name(
            name := dict(enumerate(header)).get(max(nonempty), "")
        ):
            raise DoubtfulLabelError(
                f"{manifest.path} has no column `label`: if {name} is the class, "
                f"set data.label_column={name}"
            )
        if len(nonempty) <= 1:
            return list(nonempty)
        names = dict(enumerate(map(normalize_name, header)))
        candidates = manifest.other_columns
        tags = [index for index in candidates if not names.get(index, "").endswith("_id")]
        if len(tags) > 1 and all(index in binary and index in names for index in tags):
            return tags
    raise AmbiguousColumnError(
        f"{manifest.path} has several columns that could be the label "
        f"({_format_columns(header, candidates)}): name one `label` in a header, or set "
        "data.label_column to a name, first, last, or the names of 0/1 columns as in a,b,c"
    )


def is_predict_output(manifest: Manifest) -> bool:
    return normalize_header(",".join(manifest.header)).startswith(PREDICTIONS_HEADER)


def read_rows(manifest: Manifest) -> Iterator[tuple[str, list[str]]]:
    """Yield each data row's location, for messages, and its cells, padded to `manifest.width`."""
    with open_rows(manifest.path, manifest.separator) as rows:
        for line_number, _, cells in rows:
            if line_number < manifest.first_line_number:
                continue
            location = f"{manifest.path}, line {line_number}"
            if len(cells) > manifest.width:
                raise UserError(f"{location}: {len(cells)} columns, expected {manifest.width}")
            cells += [""] * (manifest.width - len(cells))
            if not cells[manifest.image_column]:
                raise UserError(f"{location}: the file name is missing")
            yield location, cells


def _format_columns(header: list[str], indices: list[int]) -> str:
    names = dict(enumerate(header))
    return format_truncated_list([names.get(index) or f"column {index + 1}" for index in indices])
