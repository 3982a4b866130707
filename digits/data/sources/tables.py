"""Pixel tables: CSV files of one 28x28 image per row, as Kaggle, pandas and spreadsheets write."""

import itertools
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from digits.data.sources.base import ArraySource, SourceSplits, check_sample_count
from digits.data.sources.csv_rows import (
    LABEL_NAMES,
    MAX_TITLE_ROWS,
    PANDAS_INDEX_NAMES,
    PIXEL_COUNT,
    SPLIT_NAMES,
    UNDECLARED_COLUMNS,
    AmbiguousColumnError,
    ColumnNames,
    MissingColumnError,
    Row,
    detect_separator,
    match_columns,
    normalize_name,
    open_rows,
    resolve_column,
)
from digits.data.sources.split_names import parse_split_name
from digits.errors import UserError

ID_NAME = re.compile(r"(.*_)?(id|key|index|row|file|file_?name)|id_.*|imageid")
MAX_TITLE_CELLS = 20
BLOCK_ROW_COUNT = 2000


class TableLayout(NamedTuple):
    path: Path
    separator: str
    first_line_number: int  # Of the data rows.
    width: int
    pixel_columns: Sequence[int] = ()
    label_column: int | None = None
    id_column: int | None = None
    split_column: int | None = None
    is_label_named: bool = False
    is_id_named: bool = False
    extra_columns: Mapping[str, int] = {}  # Any other named columns, including ids.


class Table(NamedTuple):
    images: np.ndarray  # N x 784.
    labels: list[str]  # Each list is empty if the table has no such column.
    ids: list[str]
    splits: list[str]
    extra_columns: dict[str, list[str]]


def read_table_splits(path: Path, columns: ColumnNames) -> SourceSplits:
    """All rows are in `train`, unless the table has a split column."""
    table = read_table(path, columns)
    if not table.labels:
        raise UserError(f"{path} has no label column: name one `label`, or set data.label_column")
    labels = np.array(table.labels)

    def create_source(rows: np.ndarray | slice, origin: object) -> ArraySource:
        source = ArraySource(table.images[rows], labels[rows], origin)
        source.extra_columns = {
            n: np.array(v)[rows].tolist() for n, v in table.extra_columns.items()
        }
        return source

    if not table.splits:
        return {"train": create_source(slice(None), path)}
    splits = [parse_split_name(name) or "" for name in table.splits]
    if "" in splits:
        name = table.splits[splits.index("")]
        raise UserError(f"{path}: split {name!r} is not train, validation or test")
    masks = {split: np.array(splits) == split for split in dict.fromkeys(splits)}
    return {split: create_source(mask, f"{path} ({split})") for split, mask in masks.items()}


def read_table(path: Path, columns: ColumnNames = UNDECLARED_COLUMNS) -> Table:
    layout = find_layout(path, columns)
    blocks, labels, ids, splits = [], [], [], []
    extra_columns: dict[str, list[str]] = {name: [] for name in layout.extra_columns}
    for rows in itertools.batched(_read_rows(layout), BLOCK_ROW_COUNT, strict=False):
        blocks.append(_parse_pixels(rows, layout))
        labels += _read_column(rows, layout, layout.label_column, "label")
        ids += _read_column(rows, layout, layout.id_column, "id")
        splits += _read_column(rows, layout, layout.split_column, "split")
        for name, index in layout.extra_columns.items():
            extra_columns[name] += [_get_cell(row, layout, index) for row in rows]
        check_sample_count(BLOCK_ROW_COUNT * len(blocks), path)
    if not blocks:
        raise UserError(f"{path} holds no images")
    if not layout.is_id_named and ids == list(map(str, range(len(ids)))):
        ids = []  # The default index of pandas, not the table's own ids.
    if not (layout.is_label_named or ids) and len(set(labels)) == len(labels) > 10:
        labels, ids = [], labels  # An unnamed column of distinct values holds ids.
    return Table(np.concatenate(blocks), labels, ids, splits, extra_columns)


def find_layout(path: Path, columns: ColumnNames) -> TableLayout:
    """Return the role of each column."""
    if columns.image:
        raise MissingColumnError(f"data.image_column: {path} has no column {columns.image!r}")
    separator = detect_separator(path)
    line_number, _, cells = _read_first_row(path, separator)
    header = cells if _is_header(cells) else []
    layout = TableLayout(path, separator, line_number + bool(header), len(cells))
    names = list(map(normalize_name, header))
    ids = [i for i, name in enumerate(names) if ID_NAME.fullmatch(name) and name not in LABEL_NAMES]
    indices, splits = match_columns(header, PANDAS_INDEX_NAMES), match_columns(header, SPLIT_NAMES)
    candidates = [index for index in range(len(cells)) if index not in ids + indices + splits]
    # The numbers in names such as pixel12 or 3x7 identify the pixel columns and their order.
    positions = {i: list(map(int, re.findall(r"\d+", names[i]))) for i in candidates if header}

    if columns.label:
        ends = candidates if len(candidates) > PIXEL_COUNT else []
        labels = [resolve_column(path, "data.label_column", columns.label, header, ends)]
    else:
        labels = match_columns(header, {"label"}) or match_columns(header, LABEL_NAMES)
    label = next(iter(labels), None)
    if label is None and len(candidates) == PIXEL_COUNT + 1:
        # Beside pixel0 to pixel783, a column with any other name is the label.
        others = [index for index, position in positions.items() if not position]
        label = others[0] if len(others) == 1 else _find_unnamed_label_column(layout, candidates)
    pixels = [index for index in candidates if index != label]
    if len(numbered := [index for index in pixels if positions.get(index)]) == PIXEL_COUNT:
        pixels = sorted(numbered, key=positions.__getitem__)
    if len(pixels) != PIXEL_COUNT:
        raise UserError(
            f"{path}, line {line_number}: {len(cells)} columns, with {len(pixels)} pixels, not 784"
        )
    used = {*pixels, label, *splits[:1], *indices}
    return layout._replace(
        pixel_columns=pixels,
        label_column=label,
        id_column=next((index for index in ids + indices if index != label), None),
        split_column=next((index for index in splits if index != label), None),
        is_label_named=bool(labels),
        is_id_named=bool(ids),
        extra_columns={name: index for index, name in enumerate(header) if index not in used},
    )


def _read_first_row(path: Path, separator: str) -> Row:
    """Return the first row that is not a title."""
    with open_rows(path, separator) as rows:
        for row in itertools.islice(rows, MAX_TITLE_ROWS + 1):
            if sum(map(bool, row.cells)) > MAX_TITLE_CELLS:
                return row
    raise UserError(f"{path} has no row of 784 pixels, and no row with an image file name")


def _is_header(cells: list[str]) -> bool:
    numbers = list(map(_parse_number, cells))
    # pandas numbers unnamed columns from 0, and no pixel value exceeds 255.
    is_numbered = len(cells) >= PIXEL_COUNT and all((n or 0) > 255 for n in numbers[300:-1])
    return is_numbered or numbers.count(None) > len(cells) / 2


def _find_unnamed_label_column(layout: TableLayout, candidates: list[int]) -> int:
    """Return the first or last of 785 `candidates`. The other one is a corner pixel."""
    first, last = candidates[0], candidates[-1]
    values: dict[int, list[float | None]] = {first: [], last: []}
    background = None  # The most frequent value in the first row.
    for row in _read_rows(layout):
        if background is None:
            background = statistics.mode(map(_parse_number, _split_row(row, layout)))
        for index, column in values.items():
            column.append(_parse_number(_get_cell(row, layout, index)))
    is_text = {index: column.count(None) > len(column) / 2 for index, column in values.items()}
    if is_text[first] != is_text[last]:
        return first if is_text[first] else last
    # If both ends are background, the labels are equal either way and the images differ by a shift
    # of one pixel. A non-numeric pixel is reported later, with its line number.
    for label, corner in ((first, last), (last, first)):
        if set(values[corner]) <= {background, None}:
            return label
    raise AmbiguousColumnError(
        f"{layout.path} may have its labels first or last: set data.label_column=first or "
        "data.label_column=last, or add a header that names the column `label`"
    )


def _read_rows(layout: TableLayout) -> Iterator[Row]:
    """Yield the data rows, each of which has `layout.width` cells."""
    padding = layout.separator + " \t\n"
    with open_rows(layout.path, layout.separator, lazy=True) as rows:
        for line_number, text, cells in rows:
            if line_number < layout.first_line_number:
                continue
            text = text.rstrip(padding)
            if (width := len(cells) or text.count(layout.separator) + 1) != layout.width:
                raise UserError(
                    f"{layout.path}, line {line_number}: {width} columns, expected {layout.width}"
                )
            # Release `cells` if splitting `text` can restore them: keeping them is slow.
            if cells:
                joined = layout.separator.join(cells)
                is_plain = '"' not in joined and "\n" not in joined
                if is_plain and joined.count(layout.separator) == width - 1:
                    text, cells = joined, []
            yield Row(line_number, text, cells)


def _split_row(row: Row, layout: TableLayout) -> list[str]:
    return row.cells or [cell.strip() for cell in row.text.split(layout.separator)]


def _get_cell(row: Row, layout: TableLayout, index: int) -> str:
    """Split `row.text` from the nearer end, and only as far as `index`."""
    if row.cells:
        return row.cells[index]
    if index < layout.width / 2:
        return row.text.split(layout.separator, index + 1)[index].strip()
    return row.text.rsplit(layout.separator, layout.width - index)[1].strip()


def _read_column(
    rows: Sequence[Row], layout: TableLayout, index: int | None, role: str
) -> list[str]:
    cells = [] if index is None else [_get_cell(row, layout, index) for row in rows]
    if "" in cells:
        line_number = rows[cells.index("")].line_number
        raise UserError(f"{layout.path}, line {line_number}: the {role} is missing")
    return cells


def _parse_pixels(rows: Sequence[Row], layout: TableLayout) -> np.ndarray:
    """Parse with NumPy, and cell by cell only if that fails or a value is out of range."""
    texts = [row.text for row in rows]
    for dtype in (np.uint8, np.float32):
        try:
            values = np.loadtxt(
                texts,
                dtype,
                None,
                layout.separator,
                usecols=layout.pixel_columns,
                ndmin=2,
                quotechar='"',
            )
        except ValueError:
            continue
        if len(values) == len(rows) and values.min() >= 0 and values.max() <= 255:
            return values
    return np.array([_parse_row_pixels(row, layout) for row in rows], np.float32)


def _parse_row_pixels(row: Row, layout: TableLayout) -> list[float]:
    cells, values = _split_row(row, layout), []
    for index in layout.pixel_columns:
        value = _parse_number(cells[index])
        if value is None or not 0 <= value <= 255:
            location = f"{layout.path}, line {row.line_number}, column {index + 1}"
            raise UserError(f"{location}: {cells[index]!r} is not from 0 to 255")
        values.append(value)
    return values


def _parse_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None
