"""The cells as CSV or as a workbook, in each table's own grid. Every value stays text."""

import csv
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from digits.documents.reading import Cell
from digits.files import escape_undecodable
from digits.outputs import write_output
from digits.terminal import escape_control_characters, escape_csv_formula

DOUBTFUL_COLOR = "FFE699"
MAX_SHEET_NAME = 31

Checker = Callable[[Cell], str | None]  # Why a person should check a cell, if so.


class Grid(NamedTuple):
    title: str
    rows: list[list[Cell | str]]


def arrange_grids(cells: Sequence[Cell], field_names: Sequence[str]) -> list[Grid]:
    """A grid for each table or, with a template's `field_names`, one with a row for each page."""
    grids, form_rows = [], list[list[Cell | str]]()
    for (name, page, table), group in groupby(cells, attrgetter("input", "page", "table")):
        own, name = list(group), escape_control_characters(escape_undecodable(name))
        title = f"{name}, page {page}"
        if field_names:
            form_rows.append([name, str(page), *(own if table else [f"error: {own[0].reason}"])])
        elif table:
            rows = groupby(own, attrgetter("row"))
            grids.append(Grid(f"{title}, table {table}", [list(row) for _, row in rows]))
        else:
            grids.append(Grid(title, [[f"error: {own[0].reason}"]]))
    return [Grid("forms", [["input", "page", *field_names], *form_rows])] if field_names else grids


def write_csv(path: Path, grids: list[Grid], check: Checker) -> None:
    """A row with doubtful cells ends in one that names them. Several grids each get a title."""
    from openpyxl.utils import get_column_letter

    with write_output(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for index, (title, rows) in enumerate(grids):
            if len(grids) > 1:
                writer.writerows([[]] * bool(index) + [[escape_csv_formula(title)]])
            for row in rows:
                texts = [each.text if isinstance(each, Cell) else each for each in row]
                doubtful = [
                    n for n, each in enumerate(row, 1) if isinstance(each, Cell) and check(each)
                ]
                if doubtful:
                    texts.append(f"check {' '.join(map(get_column_letter, doubtful))}")
                writer.writerow(map(escape_csv_formula, texts))


def write_workbook(path: Path, grids: list[Grid], check: Checker) -> None:
    """A sheet for each grid. A doubtful cell is shaded, and has a comment that says why."""
    from openpyxl import Workbook
    from openpyxl.comments import Comment
    from openpyxl.styles import PatternFill

    workbook, fill = Workbook(), PatternFill("solid", DOUBTFUL_COLOR)
    workbook.remove(workbook.worksheets[0])
    for number, (title, rows) in enumerate(grids, 1):
        name = (
            re.sub(r"[\\/?*\[\]:']", "_", title.rpartition("/")[2])
            .replace(", page ", " p")
            .replace(", table ", " t")
        )
        sheet = workbook.create_sheet(f"{number} {name[len(f'{number} ') - MAX_SHEET_NAME :]}")
        for row_number, row in enumerate(rows, 1):
            for column, each in enumerate(row, 1):
                text = each.text if isinstance(each, Cell) else each
                cell = sheet.cell(row_number, column, escape_control_characters(text) or None)
                cell.data_type, cell.number_format = "s", "@"
                if isinstance(each, Cell) and (reason := check(each)):
                    cell.fill, cell.comment = fill, Comment(reason, "digits")
    with write_output(path) as partial:
        workbook.save(partial)
