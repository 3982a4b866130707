"""python -m benchmarks.pages: the accuracy and CPU time of digits.read, on one thread.

Each page has a CSV file of the same stem, with one block of its values. The block is scored where
it matches best. Values are compared as numbers, and a dash or a zero counts as empty.
"""

import argparse
import csv
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import digits
from digits.documents.reading import Cell


def parse_value(text: str) -> float:
    try:
        return float(text.strip("-") or 0)
    except ValueError:
        return np.nan


def score_page(cells: Sequence[Cell], expected: np.ndarray) -> tuple[int, int]:
    """Count the non-empty values that are right, and the cells that are confidently wrong."""
    scores = []
    for _, group in groupby(cells, lambda cell: cell.table):
        table = list(group)
        readings = [(parse_value(cell.text), cell.confidence or 0) for cell in table]
        grid = np.reshape(readings, (table[-1].row or 1, -1, 2))
        if np.less(grid.shape[:2], expected.shape).any():
            continue
        blocks = sliding_window_view(grid, expected.shape, (0, 1)).reshape(-1, 2, *expected.shape)
        for values, confidence in blocks:
            is_correct = values == expected
            correct_count = int((is_correct & (expected != 0)).sum())
            scores.append((correct_count, int((~is_correct & (confidence >= 0.9)).sum())))
    return max(scores, default=(0, 0))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pages", description=__doc__)
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGE")
    parser.add_argument("--model", default="builtin:numbers")
    parser.add_argument("--format")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    model, totals = digits.load(options.model), np.zeros(5)
    print("| Page | Values right, % | Cells wrong at 90% or more, % | CPU seconds |")
    print("|---" * 4 + "|")

    def print_row(name: str, counts: np.ndarray, page_count: int) -> None:
        correct, wrong, value_count, cell_count, seconds = counts
        scores = f"{100 * correct / value_count:.1f} | {100 * wrong / cell_count:.1f}"
        print(f"| {name} | {scores} | {seconds / page_count:.1f} |", flush=True)

    for page in options.pages:
        rows = csv.reader(page.with_suffix(".csv").read_text().splitlines())
        expected = np.array([list(map(parse_value, row)) for row in rows])
        start = time.process_time()
        cells = digits.read(page, model, format=options.format)
        seconds = time.process_time() - start
        counts = np.array(
            [*score_page(cells, expected), np.count_nonzero(expected), expected.size, seconds]
        )
        print_row(page.name, counts, 1)
        totals += counts
    print_row("All", totals, len(options.pages))


if __name__ == "__main__":
    main()
