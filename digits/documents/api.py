"""The implementation of `digits.read`."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

from digits.documents.reading import Cell, DocumentReader
from digits.inference.predictor import Predictor


def read(
    pages: str | PathLike[str] | Iterable[str | PathLike[str]],
    model: str | PathLike[str] | Predictor,
    formats: str | Mapping[int | None, str] | None,
    template: str | PathLike[str] | None,
) -> list[Cell]:
    predictor = model if isinstance(model, Predictor) else Predictor([model], device="auto")
    by_column: Mapping[int | None, str] = (
        {None: formats} if isinstance(formats, str) else formats or {}
    )
    reader = DocumentReader(predictor, by_column, Path(template) if template else None)
    paths = [pages] if isinstance(pages, str | PathLike) else pages
    return [cell for page in reader.read_pages(paths) for cell in page.cells]
