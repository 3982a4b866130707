"""Workbooks and JSON Lines, as the rows of text that a CSV file would give."""

import json
import re
import warnings
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from digits.data.labels import TAG_SEPARATOR
from digits.errors import UserError, summarize_error
from digits.terminal import format_truncated_list, log_warning

SUFFIXES = (".xlsx", ".jsonl")
MAX_BYTES = 1 << 30  # Unpacked.

Rows = list[tuple[int, list[str]]]  # Each with its line number.


def format_cell(value: Any) -> str:
    """A list is a set of tags."""
    if isinstance(value, list) and not any(isinstance(each, list | dict) for each in value):
        return TAG_SEPARATOR.join(map(format_cell, value)) + TAG_SEPARATOR * (len(value) == 1)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def read_record_rows(path: Path) -> Rows:
    try:
        return _read_rows(path, path.stat().st_ctime_ns)
    except OSError as error:
        raise UserError(f"cannot read {path}: {summarize_error(error)}") from None


@lru_cache(3)
def _read_rows(path: Path, _change_time: int) -> Rows:
    return _read_workbook(path) if path.suffix.lower() == ".xlsx" else _read_json_lines(path)


def _read_json_lines(path: Path) -> Rows:
    _check_size(path, path.stat().st_size)
    records = {}
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    records[line_number] = {**json.loads(line)}
            except ValueError, TypeError, RecursionError:
                raise UserError(f"{path}, line {line_number}: not a JSON object") from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = ((n, [format_cell(record.get(key)) for key in header]) for n, record in records.items())
    return [(0, header), *rows]


def _read_workbook(path: Path) -> Rows:
    import openpyxl  # Its import is slow.

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible_first = sorted(workbook, key=lambda sheet: sheet.sheet_state != "visible")
            sheets = {sheet.title: rows for sheet in visible_first if (rows := _read_sheet(sheet))}
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise UserError(f"{path} is not an Excel workbook: {summarize_error(error)}") from None
    if others := list(sheets)[1:]:
        log_warning(f"these sheets of {path} are not used: {format_truncated_list(others)}")
    return next(iter(sheets.values()), [])


def _read_sheet(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # Some writers declare too few rows.
    rows = enumerate((list(map(_format_workbook_cell, row)) for row in sheet.iter_rows()), 1)
    return [(number, cells) for number, cells in rows if any(cells)]


def _format_workbook_cell(cell: Any) -> str:
    """A number format such as `000` shows leading zeros."""
    text = format_cell(cell.value)
    is_padded = (
        cell.data_type == "n" and text.isdecimal() and re.fullmatch("0+", cell.number_format)
    )
    return text.zfill(len(cell.number_format)) if is_padded else text


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 30} GB")
