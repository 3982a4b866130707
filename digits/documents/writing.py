"""Separating a straightened page's writing from its rules, and finding its rows and columns."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d, label
from scipy.signal import find_peaks

from digits.documents.rules import DOT_GAP

RULE_RADIUS, MIN_RULE_LENGTH, RULE_MARGIN = 9, 121, 25
MIN_INK, MIN_SYMBOL_HEIGHT, MAX_SYMBOL_HEIGHT = 32, 9, 300
MIN_COLUMN_GAP = 1.5  # In symbol heights.


def erase_rules(ink: np.ndarray, rows: Sequence[float], columns: Sequence[float]) -> np.ndarray:
    """Return `ink` without the rules at these positions. Strokes that cross one are kept."""
    return np.ascontiguousarray(_erase_rows(_erase_rows(ink, rows).T, columns).T)


def _erase_rows(ink: np.ndarray, positions: Sequence[float]) -> np.ndarray:
    ink = ink.copy()
    for position in map(round, positions):
        if not len(
            band := ink[max(0, position - 2 * RULE_RADIUS) : max(0, position + 2 * RULE_RADIUS)]
        ):
            continue
        bridged = cv2.dilate(band, np.ones((1, DOT_GAP + 2), np.uint8))
        rule = cv2.morphologyEx(bridged, cv2.MORPH_OPEN, np.ones((1, MIN_RULE_LENGTH), np.uint8))
        rule = cv2.dilate(rule, np.ones((1, MIN_RULE_LENGTH // 4), np.uint8))
        rule[:RULE_RADIUS] = rule[-RULE_RADIUS:] = 0
        limit = cv2.addWeighted(rule, 1.15, rule, 0, RULE_MARGIN)
        remainder = band * ((rule < MIN_INK // 2) | (band > limit))
        crossing = cv2.morphologyEx(remainder, cv2.MORPH_CLOSE, np.ones((9, 1), np.uint8))
        touching = cv2.dilate(
            cv2.erode(remainder, np.ones((2, 2), np.uint8)), np.ones((3, 3), np.uint8)
        )
        np.minimum(band, np.maximum(crossing, touching), out=band)
    return ink


def label_strokes(ink: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label of each pixel, and each label's left, top, width, height and area."""
    threshold = max(MIN_INK, 3 * int(np.median(ink[::5, ::5])))
    _, labels, stats, _ = cv2.connectedComponentsWithStats((ink > threshold).view(np.uint8))
    return labels, stats


class Symbols:
    """The strokes in a region that may be digits or dashes, in page coordinates."""

    def __init__(
        self, stats: np.ndarray, rows: tuple[float, float], columns: tuple[float, float]
    ) -> None:
        left, top, width, height, area = stats[1:].T
        x, y = left + width / 2, top + height / 2
        is_inside = (rows[0] < y) & (y < rows[1]) & (columns[0] < x) & (x < columns[1])
        is_tall = is_inside & (height >= MIN_SYMBOL_HEIGHT) & (height <= MAX_SYMBOL_HEIGHT)
        is_tall &= width < 8 * height
        # Weighted by area, so that specks do not count.
        order = np.argsort(height[is_tall])
        weights = np.sqrt(area[is_tall][order]).cumsum()
        self.height = (
            float(height[is_tall][order][weights.searchsorted(weights[-1] / 2)])
            if len(order)
            else 0
        )
        size = np.maximum(width, height)
        self.stats = stats[1:][
            is_inside & (size > 0.5 * self.height) & (height < 2.5 * self.height)
        ]

    def find_row_edges(self) -> list[float]:
        """The edges between and around the lines of writing, if there are any."""
        if not (len(self.stats) and self.height):
            return []
        _, top, width, height, _ = self.stats.T
        margin = round(3 * self.height)
        centers, lengths = margin + top + height // 2, np.minimum(width + height, 2 * self.height)
        profile = gaussian_filter1d(
            np.bincount(centers, lengths, centers.max() + margin), self.height / 3
        )
        peaks, properties = find_peaks(profile, distance=self.height, prominence=0)
        peaks = peaks[properties["prominences"] > 0.5 * profile[peaks]] - margin
        if not len(peaks):
            return []
        pitch = float(np.median(np.diff(peaks))) if len(peaks) > 1 else 2 * self.height
        # A row that is left empty shows as a gap of twice the pitch.
        gaps = (
            np.linspace(a, b, max(1, round((b - a) / pitch)), False) for a, b in pairwise(peaks)
        )
        lines = np.concatenate([*gaps, peaks[-1:]])
        return [
            lines[0] - pitch / 2,
            *((lines[1:] + lines[:-1]) / 2).tolist(),
            lines[-1] + pitch / 2,
        ]

    def find_column_edges(self) -> list[float]:
        """Columns are separated by a gap that at most a title or a stray stroke crosses."""
        left, _, width, _, _ = self.stats.T
        reach = round(MIN_COLUMN_GAP * self.height / 2)
        size = (left + width).max() + 2 * reach + 2
        depth = (
            np.bincount(left + 1, minlength=size)
            - np.bincount(left + width + 2 * reach + 1, minlength=size)
        ).cumsum()
        is_column = depth > (0.1 * depth.max() if depth.max() >= 20 else 0)
        runs, _ = label(depth > 0)  # A sparse column is a run of its own.
        is_column |= (runs > 0) & ~np.isin(runs, runs[is_column])
        starts, ends = (np.flatnonzero(np.diff(is_column)) - reach).reshape(-1, 2).T
        inner = ((ends[:-1] + starts[1:]) / 2).tolist()
        return [float(left.min() - reach), *inner, float((left + width).max() + reach)]
