"""Undoing a page's skew and perspective, so that its rows and columns follow the axes."""

import itertools
import math
from typing import NamedTuple

import cv2
import numpy as np

from digits.errors import UserError

WORKING_SIDE = 2000  # The long side at which a page's layout is analysed.
MIN_SIDE = 40
# A dark region wider than a stroke is a shadow, unless it is a very dark blot smaller than a desk.
STROKE_KERNEL, BLOT_KERNEL = 21, 121
POINT_COUNT, MIN_POINT_INK = 6000, 20
MAX_SHEAR, MAX_PERSPECTIVE = 0.1, 0.15
MIN_GAIN = 1.25  # In sharpness, for anything but a rotation. Slanted writing must not cause it.


class StraightPage(NamedTuple):
    ink: np.ndarray  # At the working size, from 0 for paper to 255.
    to_original: np.ndarray  # The 3 x 3 homography from `ink` to the page's own pixels.


def straighten_page(rgb: np.ndarray) -> StraightPage:
    ink, scale = extract_page_ink(rgb), WORKING_SIDE / max(rgb.shape[:2])
    size = ink.shape[::-1]
    matrix = _estimate_homography(ink)
    corners = transform_points(matrix, np.array(list(itertools.product(*((0, n) for n in size)))))
    matrix = _create_translation(*-corners.min(0)) @ matrix
    ink = cv2.warpPerspective(ink, matrix, np.ptp(corners, 0).round().astype(int).tolist())
    return StraightPage(ink, np.linalg.inv(matrix @ np.diag([scale, scale, 1])))


def turn_page(page: StraightPage, turns: int) -> StraightPage:
    """By quarter turns anticlockwise."""
    for _ in range(turns):
        unturn = np.array([[0, -1, page.ink.shape[1] - 1], [1, 0, 0], [0, 0, 1]])
        page = StraightPage(np.ascontiguousarray(np.rot90(page.ink)), page.to_original @ unturn)
    return page


def extract_page_ink(rgb: np.ndarray) -> np.ndarray:
    """At the working size, the fraction of the paper's brightness that each pixel absorbs."""
    scale = WORKING_SIDE / max(rgb.shape[:2])
    red, green, blue = cv2.split(rgb)
    grey = cv2.min(cv2.min(red, green), blue)  # Coloured ink is dark in at least one channel.
    size = [max(1, round(side * scale)) for side in grey.shape[::-1]]
    if min(size) < MIN_SIDE:
        raise UserError(f"unreadable: one side is over {WORKING_SIDE // MIN_SIDE} times the other")
    grey = cv2.resize(grey, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    paper = cv2.morphologyEx(grey, cv2.MORPH_CLOSE, np.ones((STROKE_KERNEL,) * 2, np.uint8))
    surroundings = cv2.morphologyEx(paper, cv2.MORPH_CLOSE, np.ones((BLOT_KERNEL,) * 2, np.uint8))
    np.copyto(paper, surroundings, where=paper < surroundings // 2)
    return cv2.divide(cv2.subtract(paper, grey), cv2.max(paper, 100), scale=255)


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points[None].astype(float), matrix)[0]


def _create_translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def _estimate_homography(ink: np.ndarray) -> np.ndarray:
    """Find the warp under which the ink's projections onto both axes are sharpest."""
    threshold = max(MIN_POINT_INK, 3 * float(np.median(ink[::7, ::7])))
    if len(positions := np.flatnonzero(ink > threshold)) < 100:
        return np.eye(3)
    y, x = np.divmod(np.random.default_rng(0).choice(positions, POINT_COUNT), ink.shape[1])
    normalize = np.diag([2 / WORKING_SIDE, 2 / WORKING_SIDE, 1]) @ _create_translation(
        -x.mean(), -y.mean()
    )
    points = transform_points(normalize, np.stack([x, y], 1)).T

    def rotate(degrees: float) -> np.ndarray:
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])

    def score_angle(degrees: float) -> float:
        return float(_measure_sharpness(rotate(degrees)[:2, :2] @ points, 8).sum())

    coarse = max(np.arange(-45, 45, 0.5).tolist(), key=score_angle)
    rotation = rotate(max((coarse + np.arange(-0.5, 0.5, 0.05)).tolist(), key=score_angle))
    x, y = rotation[:2, :2] @ points
    (row_shear, row_tilt), (column_shear, column_tilt) = _fit_pencil(x, y), _fit_pencil(y, x)
    warp = np.array([[1, -column_shear, 0], [-row_shear, 1, 0], [row_tilt, column_tilt, 1]])
    return np.linalg.inv(normalize) @ warp @ rotation @ normalize


def _fit_pencil(along: np.ndarray, across: np.ndarray) -> tuple[float, float]:
    """The lines through one vanishing point are where `across - shear * along` is a multiple of
    `1 + tilt * along`. Return the shear and tilt that best fit the points."""

    def score(candidates: np.ndarray, bin_size: int) -> np.ndarray:
        shear, tilt = candidates.astype(np.float32).T[..., None]
        return _measure_sharpness((across - shear * along) / (1 + tilt * along), bin_size)

    along, across = along.astype(np.float32), across.astype(np.float32)
    best, radii = np.zeros(2), np.array([MAX_SHEAR, MAX_PERSPECTIVE])
    for step_count, bin_size in (8, 12), (3, 5), (2, 3):
        offsets = itertools.product(range(-step_count, step_count + 1), repeat=2)
        candidates = best + np.array(list(offsets)) * (radii := radii / step_count)
        best = candidates[score(candidates, bin_size).argmax()]
    warped, plain = score(np.stack([best, 0 * best]), 3)
    return (best[0], best[1]) if warped > MIN_GAIN * plain else (0, 0)


def _measure_sharpness(coordinates: np.ndarray, bin_size: int) -> np.ndarray:
    """For each row of `coordinates`, the energy of its histogram's fine detail."""
    bin_count = 4 * WORKING_SIDE // bin_size
    bins = ((coordinates / 8 + 0.5) * bin_count).astype(np.int32).clip(0, bin_count - 1)
    bins += bin_count * np.arange(len(bins), dtype=np.int32)[:, None]
    counts = np.bincount(bins.ravel(), minlength=len(bins) * bin_count).reshape(len(bins), -1)
    smooth = cv2.blur(counts.astype(np.float32), (2, 1))  # So that the bins' phase matters little.
    return np.square(smooth - cv2.blur(smooth, (11, 1))).sum(1)
