"""An image of each cell's own writing, without rules or its neighbours' strokes."""

from collections.abc import Iterator
from itertools import pairwise

import cv2
import numpy as np

from digits.documents.tables import Table
from digits.documents.writing import erase_rules, label_strokes

OVERHANG = 0.35  # Of the cell's height. Its own strokes are followed this far beyond it.
MIN_TRACE, MIN_TRACE_AREA = 16, 5  # A cell with less ink is blank without asking the model.


def extract_cells(ink: np.ndarray, table: Table) -> Iterator[np.ndarray | None]:
    """Yield dark ink on white, row by row. None is a cell without a trace of ink."""
    ink = erase_rules(ink, *table.rule_positions)
    labels, stats = label_strokes(ink)
    left, top, width, height, _ = stats.T
    # A stroke belongs to the cell of its centre, unless it spans two.
    rows = np.searchsorted(table.row_edges, top + height * 0.45) - 1
    columns = np.searchsorted(table.column_edges, left + width / 2) - 1
    labels = cv2.dilate(labels.astype(np.float32), np.ones((3, 3), np.uint8)).astype(np.int32)
    for row, (y, y_end) in enumerate(pairwise(map(round, table.row_edges))):
        for column, (x, x_end) in enumerate(pairwise(map(round, table.column_edges))):
            margin = round(OVERHANG * (y_end - y))
            is_shared = (height > y_end - y + margin) | (width > x_end - x + margin)
            is_own = (rows == row) & (columns == column) & ~is_shared
            is_shared[0], is_own[0] = True, False  # The faint ink that is in no stroke.
            first_y, first_x = max(0, y - margin), max(0, x - margin)
            window = np.s_[first_y : y_end + margin, first_x : x_end + margin]
            is_inside = np.zeros(labels[window].shape, bool)
            is_inside[
                max(0, y - first_y) : y_end - first_y, max(0, x - first_x) : x_end - first_x
            ] = True
            is_kept = is_own[labels[window]] | (is_shared[labels[window]] & is_inside)
            yield _to_image(ink[window] * is_kept)


def extract_field(ink: np.ndarray, box: tuple[float, float, float, float]) -> np.ndarray | None:
    """A template's box is one cell, whose sides may have rules."""
    left, top, right, bottom = box
    edges = [top, bottom], [left, right]
    return next(extract_cells(ink, Table(*edges, edges)))


def _to_image(ink: np.ndarray) -> np.ndarray | None:
    return 255 - ink if np.count_nonzero(ink > MIN_TRACE) >= MIN_TRACE_AREA else None
