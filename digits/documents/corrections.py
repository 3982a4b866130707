"""Merging the values that a person has checked into a new reading of the same pages."""

import re
from dataclasses import replace
from pathlib import Path

from digits.data.sources.csv_rows import detect_separator, normalize_name, open_rows
from digits.documents.reading import Cell
from digits.errors import UserError
from digits.files import escape_undecodable
from digits.terminal import escape_csv_formula

COLUMNS = ("input", "page", "table", "row", "column", "text", "box")
TEXT_COLUMN = COLUMNS.index("text")


def format_correction(cell: Cell) -> list[str]:
    """Its row in a file of corrections."""
    name, text = (escape_csv_formula(escape_undecodable(each)) for each in (cell.input, cell.text))
    position = map(str, (cell.page, cell.table, cell.row, cell.column))
    return [name, *position, text, " ".join(map(str, cell.box or ()))]


class Corrections:
    def __init__(self, path: Path) -> None:
        self.path, self._rows = path, dict[tuple[str, ...], list[str]]()
        with open_rows(path, detect_separator(path)) as rows:
            headers = (tuple(map(normalize_name, row.cells)) for row in rows)
            if not any(header in (COLUMNS, COLUMNS[:-1]) for header in headers):
                raise UserError(f"{path} has no header {','.join(COLUMNS)}")
            for line_number, _, cells in rows:
                row = [*cells, "", ""][: len(COLUMNS)]
                if len(cells) > len(COLUMNS) or not re.fullmatch(r"(-?\d+( -?\d+){3})?", row[-1]):
                    raise UserError(
                        f"{path}, line {line_number}: put a text with a comma in quotes"
                    )
                if self._rows.setdefault(_get_key(row), row)[TEXT_COLUMN] != row[TEXT_COLUMN]:
                    raise UserError(f"{path}, line {line_number}: this cell was corrected above")
        self._unused = set(self._rows)

    def list_rows(self) -> list[list[str]]:
        return list(self._rows.values())

    def apply(self, cell: Cell) -> Cell:
        """A correction's box must still be that cell, as the cells may have been renumbered."""
        if not (cell.box and (row := self._rows.get(key := _get_key(format_correction(cell))))):
            return cell
        left, top, right, bottom = map(int, row[-1].split() or cell.box)
        x, y = (left + right) / 2, (top + bottom) / 2
        if not (cell.box[0] <= x <= cell.box[2] and cell.box[1] <= y <= cell.box[3]):
            return cell
        self._unused.discard(key)
        return replace(cell, text=row[TEXT_COLUMN].removeprefix("'"), confidence=1, reason=None)

    def refuse_unused(self) -> None:
        if self._unused:
            name, page, table, row, column = min(self._unused)
            raise UserError(
                f"{self.path} corrects {len(self._unused):,} cells that were not read or have "
                f"moved, as in {name}, page {page}, table {table}, row {row}, column {column}"
            )


def _get_key(row: list[str]) -> tuple[str, ...]:
    return str(Path(row[0].removeprefix("'")).resolve()), *row[1:TEXT_COLUMN]
