"""Connected components of ink, and their grouping into digits."""

from dataclasses import dataclass

import numpy as np

from digits.transforms.preprocessing import Box

MIN_DIGIT_SIZE = 7  # In pixels. A smaller component is noise, even if it is the only one.


@dataclass(frozen=True)
class ConnectedComponent:
    """A connected component, or a union of several, with its bounding box."""

    left: int
    top: int
    right: int
    bottom: int
    area: int
    labels: tuple[int, ...]  # Its values in the label map. The first is the main component's.

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def size(self) -> int:
        return max(self.width, self.height)

    @property
    def box(self) -> Box:
        return self.left, self.top, self.right, self.bottom

    def __or__(self, other: ConnectedComponent) -> ConnectedComponent:
        return ConnectedComponent(
            min(self.left, other.left),
            min(self.top, other.top),
            max(self.right, other.right),
            max(self.bottom, other.bottom),
            self.area + other.area,
            self.labels + other.labels,
        )

    def measure_gaps(self, other: ConnectedComponent) -> tuple[int, int]:
        """Return the x and y gaps between the bounding boxes. A negative gap is an overlap."""
        gap_x = max(self.left, other.left) - min(self.right, other.right)
        return gap_x, max(self.top, other.top) - min(self.bottom, other.bottom)

    def extract_mask(self, label_map: np.ndarray, main_only: bool = False) -> np.ndarray:
        """Return a boolean mask the size of the bounding box."""
        region = label_map[self.top : self.bottom, self.left : self.right]
        if main_only or len(self.labels) == 1:
            return region == self.labels[0]
        return np.isin(region, self.labels)


def group_components(
    components: list[ConnectedComponent], is_wide: bool
) -> list[ConnectedComponent]:
    """Merge components into digits of similar height, and return those from left to right."""
    if not components or max(component.size for component in components) < MIN_DIGIT_SIZE:
        return []
    groups = sorted(components, key=lambda component: -component.area)
    while pair := _find_closest_pair(groups):
        first, second = pair
        groups[first] |= groups.pop(second)
    largest = max(groups, key=lambda group: group.height * group.area)
    digits = [group for group in groups if _exceeds_fraction(group, largest, 0.45)]
    if is_wide or len(digits) > 1:  # In a row, a small group is more likely a digit than noise.
        digits += [
            group
            for group in groups
            if group not in digits
            and _exceeds_fraction(group, largest, 0.27)
            and group.measure_gaps(largest)[1] < 0
        ]
    return sorted(digits, key=lambda digit: digit.left + digit.right)


def _exceeds_fraction(
    group: ConnectedComponent, largest: ConnectedComponent, fraction: float
) -> bool:
    return group.height > fraction * largest.height and group.area > fraction**2 / 2 * largest.area


def _find_closest_pair(groups: list[ConnectedComponent]) -> tuple[int, int] | None:
    """Return the indices of the two closest groups that belong to one digit."""
    scale = max(group.height for group in groups)

    def measure_distance(a: ConnectedComponent, b: ConnectedComponent) -> float:
        gap_x, gap_y = a.measure_gaps(b)
        return max(gap_x / min(a.width, b.width), -1) + max(0, gap_y) / scale

    pairs = [
        (measure_distance(a, b), i, j)
        for i, a in enumerate(groups[:40])
        if a.size > 0.25 * scale
        for j, b in enumerate(groups[i + 1 :], i + 1)
        if _is_same_digit(a, b, scale)
    ]
    return min(pairs)[1:] if pairs else None


def _is_same_digit(large: ConnectedComponent, small: ConnectedComponent, scale: int) -> bool:
    gap_x, gap_y = large.measure_gaps(small)
    if small.size < 0.15 * scale:  # Noise, unless it is a fragment of a broken stroke.
        return max(gap_x, gap_y) < 0.04 * scale
    if gap_y > 0.25 * scale:
        return False
    shorter, taller = sorted((large.height, small.height))
    if -gap_y > 0.7 * shorter and shorter > 0.65 * taller:  # Adjacent, with similar heights.
        overlaps = -gap_x > 0.55 * min(large.width, small.width)
        return overlaps and (large | small).width < 1.1 * taller
    if shorter > 0.3 * scale and -gap_y > 0.3 * shorter and small.width < 1.5 * small.height:
        return gap_x < 0.05 * scale and (large | small).width < 1.2 * (large | small).height
    return gap_x < 0.15 * scale
