"""Table parsing and column lookup, shared by pixel tables and manifests."""

import csv
import gzip
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from digits.data.sources import records
from digits.errors import UserError, summarize_error
from digits.files import ARCHIVE_ERRORS
from digits.images.files import is_image_name
from digits.terminal import format_truncated_list

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
# In order of precedence: a cell may contain a decimal comma, and a label may contain `|`.
SEPARATORS = ";\t,|"
IMAGE_NAMES = {"filename", "file_name", "file", "path", "filepath", "file_path", "image_path"}
IMAGE_NAMES |= {"image", "img", "input"}
LABEL_NAMES = {"label", "labels", "class", "category", "digit", "target", "y"}
LABEL_NAMES |= {"class_name", "class_id", "label_id", "category_id"}
SPLIT_NAMES = {"split", "subset", "set"}
PANDAS_INDEX_NAMES = {"", "unnamed:_0"}
PIXEL_COUNT = 28 * 28
MAX_ROW_LENGTH = 100_000
MAX_TITLE_ROWS = 100
HEAD_ROW_COUNT = MAX_TITLE_ROWS + 2  # Includes the header and the first data row.
EMPTY_ROW_CHARACTERS = SEPARATORS + ' "\n'


class ColumnNames(NamedTuple):
    """The values of `data.image_column` and `data.label_column`."""

    image: str | None = None
    label: str | None = None


UNDECLARED_COLUMNS = ColumnNames()


class AmbiguousColumnError(UserError):
    """Several columns could hold the images or the labels, and no key selects one."""


class MissingColumnError(UserError):
    """`data.image_column` or `data.label_column` matches no column."""


class DoubtfulLabelError(AmbiguousColumnError, MissingColumnError):
    """The only column that could hold the labels is named like an identifier."""


class Row(NamedTuple):
    line_number: int  # Of the row's first line.
    text: str
    cells: list[str]


def is_csv(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_table(name: str) -> bool:
    return name.lower().endswith((*SUFFIXES, ".txt", *records.SUFFIXES))


def normalize_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def normalize_header(line: str) -> str:
    """Join the names in `line` with commas, whatever its separator and quoting."""
    return ",".join(re.findall(r"\w+", line, re.ASCII))


def _trim_cells(cells: list[str]) -> list[str]:
    """Strip each cell, and drop the trailing empty cells that spreadsheets add."""
    cells = list(map(str.strip, cells))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def match_columns(header: Sequence[str], names: Collection[str]) -> list[int]:
    return [index for index, cell in enumerate(header) if normalize_name(cell) in names]


def resolve_column(
    path: object, key: str, name: str, header: Sequence[str], candidates: Sequence[int] = ()
) -> int:
    """Return the index of column `name`. `first` and `last` select from `candidates`."""
    exact_matches = [index for index, cell in enumerate(header) if cell == name]
    matches = exact_matches or match_columns(header, {normalize_name(name)})
    if len(matches) > 1:
        raise AmbiguousColumnError(f"{key}: {path} has {len(matches)} columns named {name!r}")
    if matches:
        return matches[0]
    if candidates and name in ("first", "last"):
        return candidates[0 if name == "first" else -1]
    actual = f"its header is {format_truncated_list(header, 8)}" if header else "it has no header"
    raise MissingColumnError(f"{key}: {path} has no column {name!r}: {actual}")


def detect_separator(path: Path, image_column: str | None = None) -> str:
    """Return the separator that yields a row of pixels, or else delimits the most image names."""
    if path.suffix.lower() in records.SUFFIXES:
        return ","
    with _open_lines(path) as lines:
        nonempty_lines = (line for line in lines if line.strip(EMPTY_ROW_CHARACTERS))
        head = "".join(itertools.islice(nonempty_lines, HEAD_ROW_COUNT))[:MAX_ROW_LENGTH]
    names = IMAGE_NAMES | {normalize_name(image_column or "image")}

    def score_separator(separator: str) -> tuple[bool, int, int]:
        reader = csv.reader(head.split("\n"), delimiter=separator, skipinitialspace=True)
        rows = [cells for cells in map(_trim_cells, reader) if len(cells) > 1]
        width = max(map(len, rows), default=0)
        if width >= PIXEL_COUNT and not image_column:
            return True, 0, 0
        matches = (any(map(is_image_name, row)) or bool(match_columns(row, names)) for row in rows)
        match_count = sum(matches)
        return False, match_count, 0 if match_count else width

    return max(SEPARATORS + " " * (path.suffix.lower() == ".txt"), key=score_separator)


@contextmanager
def open_rows(path: Path, separator: str, *, lazy: bool = False) -> Iterator[Iterator[Row]]:
    """Yield an iterator of the non-empty rows.

    With `lazy`, `cells` is empty for a row without quotes, and the caller splits `text`. This
    avoids creating a Python string for each pixel of a table.
    """
    if path.suffix.lower() in records.SUFFIXES:
        rows = records.read_record_rows(path)
        yield (Row(n, separator.join(c), cells) for n, c in rows if (cells := _trim_cells(c)))
        return
    with _open_lines(path) as lines:
        yield _parse_rows(lines, path, separator, lazy)


@contextmanager
def _open_lines(path: Path) -> Iterator[Iterator[str]]:
    try:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield iter(partial(file.readline, MAX_ROW_LENGTH + 1), "")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (*ARCHIVE_ERRORS, csv.Error) as error:
        raise UserError(f"cannot read {path}: {summarize_error(error)}") from None


def _parse_rows(lines: Iterator[str], path: Path, separator: str, lazy: bool) -> Iterator[Row]:
    line_number, text = 1, ""  # Of the row being parsed.
    # The reader is lenient, so the next quoted cell would end an unclosed quote and hide the rows
    # between the two. A row that spans lines must therefore be well formed.
    cell = f' *(?:"(?:[^"]|"")*+" *|(?![ "])[^{separator}\n]*+)'
    well_formed_row = re.compile(f"{cell}(?:[{separator}]{cell})*+\n?")

    def create_error(problem: str = "a quote is not closed") -> UserError:
        return UserError(f"{path}, line {line_number}: {problem}")

    def feed_lines() -> Iterator[str]:
        nonlocal text
        for line in lines:
            text += line
            if len(text) > MAX_ROW_LENGTH and text[MAX_ROW_LENGTH:] != "\n":
                subject = "the row is" if text == line else "a quote is not closed, or the row is"
                raise create_error(f"{subject} over the limit of {MAX_ROW_LENGTH:,} characters")
            yield "" if lazy and '"' not in text else line
        if text:
            raise create_error()

    reader = csv.reader(feed_lines(), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if reader.line_num > line_number and not well_formed_row.fullmatch(text):
            raise create_error()
        if text[0] not in EMPTY_ROW_CHARACTERS or text.strip(EMPTY_ROW_CHARACTERS):
            yield Row(line_number, text, _trim_cells(cells) if cells else cells)
        line_number, text = reader.line_num + 1, ""
