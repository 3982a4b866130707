"""Finding the solid, dotted or faint rules of a straightened page. Lengths are working pixels."""

from typing import NamedTuple

import cv2
import numpy as np

STRIP_WIDTH = 16  # A rule inks a strip from side to side, which writing rarely does.
DOT_GAP = 7  # The longest gap that is bridged in a dotted rule.
RIDGE_DISTANCES = (5, 9)  # To the paper beside a thin rule, and beside a thick or double one.
MIN_CONTRAST = 5
WINDOW_STRIPS, MIN_COVERAGE = 11, 0.6
MAX_DRIFT = 5  # Of a rule from a straight line.
MIN_SPACING = 13  # Closer rules are one double rule.


class Rule(NamedTuple):
    position: float  # The y of a horizontal rule.
    start: float
    end: float

    @property
    def length(self) -> float:
        return self.end - self.start


class RuleMap:
    """The horizontal rules of `ink`. For the vertical ones, pass its transpose."""

    def __init__(self, ink: np.ndarray) -> None:
        bridged = cv2.dilate(ink, np.ones((3, DOT_GAP), np.uint8))
        opened = cv2.erode(bridged, np.ones((1, STRIP_WIDTH + DOT_GAP), np.uint8))
        profiles = opened[:, STRIP_WIDTH // 2 :: STRIP_WIDTH].astype(np.int16)
        is_ridge = np.zeros(profiles.shape, bool)
        for distance in RIDGE_DISTANCES:
            padded = np.pad(profiles, ((distance, distance), (0, 0)))
            sides = np.maximum(padded[: -2 * distance], padded[2 * distance :])
            is_ridge |= profiles - sides >= np.maximum(MIN_CONTRAST, profiles // 2)
        self._hits = cv2.dilate(is_ridge.view(np.uint8), np.ones((3, 1), np.uint8))

    def measure_coverage(self, x: np.ndarray) -> np.ndarray:
        """For each y, the fraction of the strips at `x` that look like a rule."""
        strips = np.unique(x // STRIP_WIDTH).astype(int).clip(0, self._hits.shape[1] - 1)
        return self._hits[:, strips].sum(1) / max(1, len(strips))

    def find_rules(self) -> list[Rule]:
        coverage = cv2.blur(self._hits.astype(np.float32), (WINDOW_STRIPS, 1))
        mask = (coverage > MIN_COVERAGE).view(np.uint8)
        _, _, stats, centroids = cv2.connectedComponentsWithStats(mask)
        pieces = [
            Rule(y, STRIP_WIDTH * (left - 1), STRIP_WIDTH * (left + width + 1))
            for (left, _, width, *_), (_, y) in zip(
                stats[1:].tolist(), centroids[1:].tolist(), strict=True
            )
        ]
        return _join_pieces(pieces)


def _join_pieces(pieces: list[Rule]) -> list[Rule]:
    """Join the collinear pieces of a rule that writing or fading has interrupted."""
    rules: list[Rule] = []
    for piece in sorted(pieces, key=lambda each: each.start):
        for index, rule in enumerate(rules):
            max_gap = max(rule.length, piece.length, WINDOW_STRIPS * STRIP_WIDTH) / 2
            if (
                abs(rule.position - piece.position) <= MAX_DRIFT
                and piece.start - rule.end < max_gap
            ):
                weight = piece.length / (rule.length + piece.length)
                position = rule.position + weight * (piece.position - rule.position)
                rules[index] = Rule(position, rule.start, max(rule.end, piece.end))
                break
        else:
            rules.append(piece)
    return rules
