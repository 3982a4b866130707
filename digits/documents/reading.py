"""Reading every cell of some pages."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from digits.documents.cells import extract_cells, extract_field
from digits.documents.forms import Template
from digits.documents.geometry import StraightPage, straighten_page, transform_points, turn_page
from digits.documents.pages import PageName, list_page_names, load_page
from digits.documents.tables import Table, detect_tables
from digits.errors import UserError
from digits.inference.predictor import Predictor
from digits.tasks.readings import Reading, TextReading
from digits.transforms.preprocessing import PreprocessResult

ORIENTATION_CELL_COUNT = 16
MIN_UPRIGHT_SCORE = 0.6  # A page that scores this is not tried in other orientations.
MIN_UNRULED_SCORE = 0.3  # Below this, unruled writing is not a table of numbers.
TURN_MARGIN = 1.2  # Another orientation must score this much better.
BLANK = TextReading((), line_confidence=1)

CellImage = np.ndarray | None  # None if it has no ink.
Box = tuple[float, float, float, float]  # Left, top, right and bottom.


@dataclass(frozen=True)
class Cell:
    """One value. A page that gives none is one Cell with a `reason` and no position."""

    input: str
    page: int
    table: int | None = None
    row: int | None = None
    column: int | None = None
    box: tuple[int, ...] | None = None  # In the page's own pixels.
    text: str = ""
    confidence: float = 0
    field: str | None = None  # Its name in the template.
    reason: str | None = None  # Why it could not be read.


class PageReading(NamedTuple):
    cells: list[Cell]
    rgb: np.ndarray | None = None
    straight: StraightPage | None = None
    straight_boxes: Sequence[Box] = ()
    images: Sequence[CellImage] = ()  # What the model was shown of each cell.


class DocumentReader:
    """`formats` has a regular expression for some columns, from 1, and under None for the rest."""

    def __init__(
        self, predictor: Predictor, formats: Mapping[int | None, str], template_path: Path | None
    ) -> None:
        if not predictor.spec.is_variable_width:
            raise UserError("pages need a model that reads text, such as one of --config numbers")
        self.predictor, self.formats = predictor, dict(formats)
        self.template = Template(template_path) if template_path else None
        for column, field in enumerate(self.template.fields.values() if self.template else (), 1):
            self.formats |= {column: field.format} if field.format else {}
        self._tasks = {each: predictor.task.with_format(each) for each in self.formats.values()}

    def get_format(self, column: int | None) -> str | None:
        return self.formats.get(column, self.formats.get(None))

    def read_pages(self, paths: Iterable[str | os.PathLike[str]]) -> Iterator[PageReading]:
        for name in list_page_names(dict.fromkeys(paths)):
            try:
                yield self._read_page(name)
            except UserError as error:
                yield PageReading([Cell(name.input, name.number, reason=str(error))])

    def _read_page(self, name: PageName) -> PageReading:
        rgb, scale = load_page(name)
        if self.template:
            page, names = self.template.align_form(rgb), list(self.template.fields)
            boxes: list[Box] = list(map(tuple, self.template.boxes.tolist()))
            positions = [(1, 1, column) for column in range(1, len(boxes) + 1)]
            images = [extract_field(page.ink, box) for box in boxes]
        else:
            page, tables, images = self._find_upright_tables(straighten_page(rgb))
            boxes, positions, names = [], [], []
            for number, table in enumerate(tables, 1):
                rows, columns = (enumerate(pairwise(edges), 1) for edges in table[:2])
                for (row, (top, bottom)), (column, (left, right)) in product(rows, columns):
                    boxes.append((left, top, right, bottom))
                    positions.append((number, row, column))
        readings = self._read_cells(images, [self.get_format(column) for *_, column in positions])
        for index, reading in enumerate(readings):
            if self.template and not reading.text and self.template.has_stray_ink(page.ink, index):
                readings[index] = Reading((), "its box is empty, but there is writing beside it")
        cells = [
            Cell(
                name.input,
                name.number,
                *position,
                box=_map_to_page(box, page, scale),
                text=reading.text,
                confidence=reading.confidence or 0,
                field=names[index] if names else None,
                reason=reading.reason,
            )
            for index, (position, box, reading) in enumerate(
                zip(positions, boxes, readings, strict=True)
            )
        ]
        return PageReading(cells, rgb, page, boxes, images)

    def _find_upright_tables(
        self, page: StraightPage
    ) -> tuple[StraightPage, list[Table], list[CellImage]]:
        """The reader's confidence tells which way up the writing is, and whether it is numbers."""
        tables = _extract_tables(page)
        sample = (
            _sample_writing(max(tables, key=lambda each: (each[0].is_ruled, len(each[1])))[1])
            if tables
            else []
        )
        if (score := self._score_writing(sample)) < MIN_UPRIGHT_SCORE:
            turned = ([np.rot90(each, turns) for each in sample] for turns in (1, 2, 3))
            scores = [TURN_MARGIN * score, *map(self._score_writing, turned)]
            if turns := int(np.argmax(scores)):
                tables = _extract_tables(page := turn_page(page, turns))
        kept = [
            (table, images)
            for table, images in tables
            if table.is_ruled or self._score_writing(_sample_writing(images)) >= MIN_UNRULED_SCORE
        ]
        if not kept:
            raise UserError("no table or column of numbers was found")
        return page, [table for table, _ in kept], [each for _, images in kept for each in images]

    def _preprocess(self, grey: CellImage) -> PreprocessResult:
        try:
            return self.predictor.preprocessor.preprocess(cv2.merge([grey] * 3), 1, True)
        except UserError as error:
            return str(error)

    def _score_writing(self, images: Sequence[np.ndarray]) -> float:
        readings = self._read_cells(images, [None] * len(images))
        confidences = [r.confidence or 0 for r in readings if set(r.text) & set("023456789")]
        return sum(confidences) / max(1, len(images))

    def _read_cells(
        self, images: Sequence[CellImage], formats: Sequence[str | None]
    ) -> list[Reading]:
        readings: list[Reading] = [BLANK] * len(images)
        for pattern in set(formats):
            indices = [
                n for n, each in enumerate(formats) if each == pattern and images[n] is not None
            ]
            task = self._tasks[pattern] if pattern else self.predictor.task
            results = (self._preprocess(images[index]) for index in indices)
            for index, reading in zip(
                indices, self.predictor.read_preprocessed(results, task), strict=True
            ):
                readings[index] = reading
        return readings


def _extract_tables(page: StraightPage) -> list[tuple[Table, list[CellImage]]]:
    return [(table, list(extract_cells(page.ink, table))) for table in detect_tables(page.ink)]


def _sample_writing(images: Sequence[CellImage]) -> list[np.ndarray]:
    """The cells with the least ink are left out, as a turn would make their dashes ones."""
    inked = sorted(
        (each for each in images if each is not None), key=lambda each: (255 - each).sum()
    )
    inked = inked[len(inked) // 2 :]
    return inked[:: 1 + len(inked) // ORIENTATION_CELL_COUNT]


def _map_to_page(box: Box, page: StraightPage, scale: float) -> tuple[int, ...]:
    corners = transform_points(page.to_original, np.array(list(product(box[::2], box[1::2]))))
    return tuple(np.rint(scale * np.append(corners.min(0), corners.max(0))).astype(int).tolist())
