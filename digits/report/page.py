"""A self-contained HTML page of tables and figures, with each figure also saved beside it."""

import base64
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from digits.errors import UserError
from digits.files import write_atomically

SIGNATURE = b"figure.wide { grid-column: 1 / -1; }"  # Identifies a page made from page.html.


class ReportFigure(NamedTuple):
    name: str
    caption: str
    png: bytes | None  # None if the figure has no data.
    is_wide: bool = True

    @property
    def uri(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png or b"").decode()


def write_page(
    path: Path, figures: list[ReportFigure], overwrite: bool = False, **content: Any
) -> None:
    """Unless `overwrite` is set, only a previous page and its embedded figures are replaced."""
    previous_page = path.read_bytes() if path.is_file() else b""

    def is_previous_output(file: Path) -> bool:
        if SIGNATURE not in previous_page or not file.is_file():
            return False
        return file == path or base64.b64encode(file.read_bytes()) in previous_page

    pngs = {path.with_name(f"{figure.name}.png"): figure.png for figure in figures}
    for file in [path, *filter(pngs.get, pngs)]:
        if not overwrite and file.exists() and not is_previous_output(file):
            raise UserError(f"{file} exists and is not part of a report: choose another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    for file, png in pngs.items():
        if png:
            write_atomically(file, png)
        elif is_previous_output(file):
            file.unlink()
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    write_atomically(
        path, jinja2.Template(source, autoescape=True).render(figures=figures, **content)
    )
