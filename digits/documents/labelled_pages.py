"""A source of cells, from pages that each have a CSV with a block of their values."""

import csv
import re
import zlib
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from digits.checkpoint.pretrained import BUILTIN_READER
from digits.data.sources.base import EncodedSource, SourceSplits
from digits.distributed import signals
from digits.documents.reading import DocumentReader, PageReading
from digits.errors import UserError
from digits.files import read_text
from digits.inference.predictor import Predictor
from digits.terminal import format_truncated_list, log_warning, track_progress

# The block's position must match this many of its values, and this many times more than any other.
MIN_MATCHED_FRACTION, MIN_MATCH_RATIO = 0.4, 1.5
MIN_SHIFTED_MATCHES = 2
MIN_GROUPED_PAGES = 4  # With fewer, cells are held out in place of whole pages.
MAX_TRAINED_CELLS = 60_000  # Over all epochs.


class LabelledCell(NamedTuple):
    name: str
    image: bytes
    label: str
    page: str


class CellSource(EncodedSource):
    has_located_labels, max_trained_images = True, MAX_TRAINED_CELLS

    def __init__(self, cells: list[LabelledCell], origin: Path) -> None:
        self.cells, self.names, self.origin = cells, [cell.label for cell in cells], str(origin)
        if len(set(pages := [cell.page for cell in cells])) >= MIN_GROUPED_PAGES:
            self.extra_columns = {"group": pages}

    def __len__(self) -> int:
        return len(self.cells)

    def read_image(self, index: int) -> bytes:
        return self.cells[index].image

    def get_name(self, index: int) -> str:
        return self.cells[index].name

    def compute_signatures(self) -> np.ndarray:
        return np.array([zlib.crc32(cell.image) for cell in self.cells], np.uint64)

    def has_listed_size(self, index: int) -> bool:
        return True


def read_labelled_pages(directory: Path, label_files: Mapping[Path, Path]) -> SourceSplits:
    """The built-in reader locates each block, so the cells do not depend on the run."""
    reader = DocumentReader(Predictor([BUILTIN_READER]), {}, None)
    cells, failures = list[LabelledCell](), []
    for path in track_progress(label_files, len(label_files), f"finding the cells of {directory}"):
        signals.raise_if_stopped()
        blocks = _read_blocks(label_files[path])
        try:
            cells += _label_cells(list(reader.read_pages([path])), blocks)
        except UserError as error:
            failures.append(f"{path.name} ({error})")
    if not cells:
        raise UserError(f"no page of {directory} can be used: {format_truncated_list(failures, 3)}")
    if failures:
        log_warning(f"these pages are not used: {format_truncated_list(failures, 50)}")
    return {"train": CellSource(cells, directory)}


def _read_blocks(path: Path) -> list[np.ndarray]:
    """Rows x columns of text, for each separator that the file may have."""
    text, blocks = read_text(path), []
    for separator in dict.fromkeys([*(each for each in ";\t," if each in text), ";"]):
        try:
            rows = list(csv.reader(text.splitlines(), delimiter=separator))
        except csv.Error as error:
            raise UserError(f"cannot read {path}: {error}") from None
        blocks.append(np.full((len(rows), max(map(len, rows), default=0)), "", object))
        for row, cells in zip(blocks[-1], rows, strict=True):
            row[: len(cells)] = [cell.strip().removeprefix("'") for cell in cells]
    return blocks


def _label_cells(pages: list[PageReading], blocks: list[np.ndarray]) -> Iterator[LabelledCell]:
    candidates = [
        (int(_match_values(texts, expected).sum()), page, block, texts, indices)
        for block, expected in zip(blocks, map(_to_digits, blocks), strict=True)
        for page in pages
        for texts, indices in _list_windows(page, block.shape)
    ]
    if not candidates:
        reason = None if pages[0].cells[0].table else pages[0].cells[0].reason
        raise UserError(reason or "no table has {} rows and {} columns".format(*blocks[0].shape))
    (count, page, block, texts, indices), *others = sorted(candidates, key=lambda each: -each[0])
    value_count = np.count_nonzero(expected := _to_digits(block))
    runner_up = others[0][0] if others else 0
    if count <= max(MIN_MATCHED_FRACTION * value_count, MIN_MATCH_RATIO * runner_up):
        raise UserError(f"only {count} of its {value_count} values match at any one position")
    if _has_shifted_part(texts, expected):
        raise UserError("its CSV has a row or column more or fewer than the page")
    for index, label in zip(indices.flat, block.flat, strict=True):
        cell, image = page.cells[index], page.images[index]
        if image is not None and not cell.reason:  # Any other cell is never shown to the model.
            name = f"{cell.input}, page {cell.page}, row {cell.row}, column {cell.column}"
            yield LabelledCell(name, cv2.imencode(".png", image)[1].tobytes(), label, cell.input)


def _match_values(texts: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (texts == expected) & (expected != "")


def _has_shifted_part(texts: np.ndarray, expected: np.ndarray) -> bool:
    """Whether the first or last rows or columns match their neighbours better than themselves."""
    own = _match_values(texts, expected).astype(int)
    for axis, shift in product((0, 1), (1, -1)):
        gains = (_match_values(np.roll(texts, shift, axis), expected) - own).sum(1 - axis)
        if max(gains.cumsum().max(), gains[::-1].cumsum().max()) >= MIN_SHIFTED_MATCHES:
            return True
    return False


def _list_windows(
    page: PageReading, shape: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the digits and the indices of the cells under each position of a block."""
    digits = _to_digits(np.array([cell.text for cell in page.cells], object))
    for table in {cell.table for cell in page.cells if cell.table}:
        own = [index for index, cell in enumerate(page.cells) if cell.table == table]
        grid = np.reshape(own, (page.cells[own[-1]].row or 1, -1))
        for top, left in product(
            *(range(n - size + 1) for n, size in zip(grid.shape, shape, strict=True))
        ):
            indices = grid[top : top + shape[0], left : left + shape[1]]
            yield digits[indices], indices


def _to_digits(texts: np.ndarray) -> np.ndarray:
    """A spreadsheet's value may differ from the ink in its separators and outer zeros."""
    return np.vectorize(lambda text: re.sub(r"\D", "", text).strip("0"), otypes=[object])(texts)
