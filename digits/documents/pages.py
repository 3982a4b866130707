"""The pages of PDFs, TIFFs and photos, as upright RGB arrays."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from digits.errors import UserError, summarize_error
from digits.images.files import find_image_files, warn_about_other_files
from digits.images.pages import MAX_PAGES, list_pages, parse_page_name
from digits.images.spec import InputSpec
from digits.transforms.preprocessing import create_preprocessor

PDF_DPI, MAX_PDF_SIDE = 200, 5000
HEIF_SUFFIXES = (".heic", ".heif")
# This preparation keeps a camera's resolution.
PAGE_SPEC = InputSpec(prepare="crop", channels=3)


class PageName(NamedTuple):
    input: str
    number: int  # From 1.
    image_name: str  # For a page that is not in a PDF.
    error: str = ""


class Page(NamedTuple):
    rgb: np.ndarray
    scale: float = 1  # The factor by which a very large image was reduced.


def list_page_names(paths: Iterable[str | os.PathLike[str]]) -> Iterator[PageName]:
    for path in (os.fspath(each) for each in paths):
        others: list[str] = []
        names = list(find_image_files(path, others)) if Path(path).is_dir() else list_pages(path)
        warn_about_other_files([each for each in others if not each.lower().endswith(".csv")])
        for name in names or [path]:
            if name.lower().endswith(".pdf"):
                yield from _list_pdf_pages(name)
            else:
                file, number = parse_page_name(name) or (name, 1)
                yield PageName(file, number, name)


def _list_pdf_pages(path: str) -> list[PageName]:
    import pypdfium2

    try:
        with closing(pypdfium2.PdfDocument(path)) as document:
            if len(document) > MAX_PAGES:
                return [PageName(path, 1, "", f"over the limit of {MAX_PAGES:,} pages")]
            return [PageName(path, index + 1, "") for index in range(len(document))]
    except (pypdfium2.PdfiumError, OSError) as error:
        return [PageName(path, 1, "", f"unreadable: {summarize_error(error)}")]


def load_page(name: PageName) -> Page:
    """Raises UserError if it cannot be decoded."""
    if name.error:
        raise UserError(name.error)
    if not name.image_name:
        return Page(_render_pdf_page(name))
    preprocessor = create_preprocessor(PAGE_SPEC)
    if not name.image_name.lower().endswith(HEIF_SUFFIXES):
        return Page(*preprocessor.decode(name.image_name))
    import pillow_heif

    try:
        return Page(*preprocessor.decode(pillow_heif.open_heif(name.image_name).to_pillow()))
    except (OSError, ValueError, EOFError, SyntaxError, RuntimeError) as error:
        raise UserError(f"unreadable: {summarize_error(error)}") from None


def _render_pdf_page(name: PageName) -> np.ndarray:
    import pypdfium2

    try:
        with closing(pypdfium2.PdfDocument(name.input)) as document:
            page = document[name.number - 1]
            scale = min(PDF_DPI / 72, MAX_PDF_SIDE / max(page.get_size()))
            return np.asarray(page.render(scale).to_pil().convert("RGB"))
    except (pypdfium2.PdfiumError, OSError) as error:
        raise UserError(f"unreadable: {summarize_error(error)}") from None
