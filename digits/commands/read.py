"""digits read"""

import sys
from dataclasses import asdict
from json import dumps
from pathlib import Path

from digits.documents import spreadsheets
from digits.documents.corrections import Corrections
from digits.documents.reading import Cell, DocumentReader
from digits.documents.review import add_doubtful_cells, create_review_page
from digits.errors import UserError
from digits.inference.predictor import Predictor
from digits.inference.review_page import check_review_path
from digits.outputs import check_output
from digits.terminal import escape_control_characters, log_info


def run_command(
    pages: list[Path],
    model: Path,
    value_format: str | None,
    column_formats: list[tuple[int, str]],
    template: Path | None,
    json: bool,
    output: Path | None,
    min_confidence: float,
    review: Path | None,
    corrections: Path | None,
    batch_size: int | None,
    device: str,
    trust_code: bool,
) -> int:
    def check_cell(cell: Cell) -> str | None:
        is_doubtful = not cell.confidence >= min_confidence
        return cell.reason or (
            f"confidence under {100 * min_confidence:g}%" if is_doubtful else None
        )

    inputs = [*pages, *filter(None, (template, corrections))]
    if output:  # `write_output` keeps a copy of any file that it did not write.
        check_output(output, "a table", (".xlsx", ".csv"), lambda _: True, inputs)
    if review:
        check_review_path(review, inputs)
    corrected = Corrections(corrections) if corrections else None
    formats: dict[int | None, str] = {None: value_format} if value_format else {}
    predictor = Predictor([model], trust_code, None, batch_size, device)
    reader = DocumentReader(predictor, formats | dict(column_formats), template)
    cells, review_page = list[Cell](), create_review_page(corrected)
    for page in reader.read_pages(pages):
        page = page._replace(cells=list(map(corrected.apply, page.cells))) if corrected else page
        cells += page.cells
        if review:
            add_doubtful_cells(review_page, page, reader, check_cell)
        for cell in page.cells:
            if json:
                print(
                    dumps(
                        {name: value for name, value in asdict(cell).items() if value is not None}
                    )
                )
            if not cell.table:
                log_info(f"{cell.input}, page {cell.page}: {cell.reason}")
    if corrected:
        corrected.refuse_unused()
    values = [cell for cell in cells if cell.table]
    if values and (absent := {column for column, _ in column_formats} - {c.column for c in values}):
        raise UserError(f"--column-format names column {min(absent)}, which no table has")

    grids = spreadsheets.arrange_grids(
        cells, list(reader.template.fields) if reader.template else []
    )
    if output and values:
        is_csv = output.suffix.lower() == ".csv"
        (spreadsheets.write_csv if is_csv else spreadsheets.write_workbook)(
            output, grids, check_cell
        )
    elif not (json or output):
        _print_grids(grids, check_cell)
    doubtful_count = sum(bool(check_cell(cell)) for cell in values)
    if review:
        review_page.write(review, doubtful_count, len(values))
    log_info(
        f"{doubtful_count:,} of {len(values):,} cells to check" + f": open {review}" * bool(review)
    )
    if failure_count := len(cells) - len(values):
        print(f"error: {failure_count:,} of the pages could not be read", file=sys.stderr)
    return int(failure_count > 0)


def _print_grids(grids: list[spreadsheets.Grid], check: spreadsheets.Checker) -> None:
    for title, rows in grids:
        texts = [
            [e if isinstance(e, str) else e.text + "*" * bool(check(e)) for e in row]
            for row in rows
        ]
        width = min(24, max(len(text) for row in texts for text in row))
        print(title)
        for row in texts:
            print(escape_control_characters("  ".join(text.rjust(width) for text in row)))
