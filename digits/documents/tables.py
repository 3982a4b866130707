"""Finding the tables of a straightened page, as the coordinates of their rows and columns."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from digits.documents.rules import MIN_SPACING, STRIP_WIDTH, Rule, RuleMap
from digits.documents.writing import RULE_RADIUS, Symbols, erase_rules, label_strokes

CROSSING_TOLERANCE = 24
MIN_COVERAGE, MIN_EXPECTED_COVERAGE = 0.55, 0.25  # Of a rule; and of one where the spacing has one.
MAX_FAINT_ROWS, MIN_UNRULED_ROWS = 3, 4  # Between two clear rules.
MAX_ROW_RATIO = 1.3  # A row that is this much taller than usual may hold even two lines.
MIN_OPEN_SIDE = 0.5  # Of the usual spacing, for a row or column that lacks its outer rule.


class Table(NamedTuple):
    row_edges: list[float]
    column_edges: list[float]
    rule_positions: tuple[list[float], list[float]]  # The y and the x of the rules to erase.
    is_ruled: bool = True

    @property
    def cell_count(self) -> int:
        return (len(self.row_edges) - 1) * (len(self.column_edges) - 1)


def detect_tables(ink: np.ndarray) -> list[Table]:
    """Each set of rules that cross, and then the other writing between them, from the top down."""
    row_map, column_map = RuleMap(ink), RuleMap(np.ascontiguousarray(ink.T))
    row_rules, column_rules, tables = row_map.find_rules(), column_map.find_rules(), []
    for rows, columns in _group_crossing_rules(row_rules, column_rules):
        # Often only a few rules reach the outer columns, but stray strokes extend the columns.
        x_span, y_span = _measure_span(rows, 0.05), _measure_span(columns, 0.4)
        column_edges = _find_edges(column_map.measure_coverage(np.arange(*y_span)), x_span)
        # Dashes that stand for no value can line up too, but they stop short of the columns' rules.
        x = np.add.outer(column_edges, (-STRIP_WIDTH / 2, STRIP_WIDTH / 2)).ravel()
        start, end = _measure_span(rows, 0.5)
        row_edges = _find_edges(row_map.measure_coverage(x[(start < x) & (x < end)]), y_span)
        edges = row_edges, column_edges
        if all(edges) and (table := _divide_unruled_rows(ink, Table(*edges, edges))).cell_count > 1:
            tables.append(table)
    tables.sort(key=lambda table: (table.row_edges[0], table.column_edges[0]))
    positions = [rule.position for rule in row_rules], [rule.position for rule in column_rules]
    remainder = erase_rules(ink, *positions)
    for table in tables:
        ends = ((round(each[0]), round(each[-1])) for each in (table.row_edges, table.column_edges))
        remainder[*(slice(max(0, a - RULE_RADIUS), b + RULE_RADIUS) for a, b in ends)] = 0
    _, stats = label_strokes(remainder)
    limits = sorted(edge for table in tables for edge in (table.row_edges[0], table.row_edges[-1]))
    for top, bottom in pairwise([0, *limits, len(ink)]):
        symbols = Symbols(stats, (top, bottom), (0, ink.shape[1]))
        if row_edges := np.clip(symbols.find_row_edges(), top, bottom).tolist():
            tables.append(Table(row_edges, symbols.find_column_edges(), positions, is_ruled=False))
    return tables


def _divide_unruled_rows(ink: np.ndarray, table: Table) -> Table:
    """A register may rule only its columns, its header and its totals."""
    _, stats = label_strokes(erase_rules(ink, *table.rule_positions))
    edges, x_span = list(table.row_edges), (table.column_edges[0], table.column_edges[-1])
    max_height = MAX_ROW_RATIO * np.median(np.diff(edges))
    for top, bottom in pairwise(table.row_edges):
        inner = Symbols(stats, (top, bottom), x_span).find_row_edges()[1:-1]
        if len(inner) >= MIN_UNRULED_ROWS - 1 or bottom - top > max_height:
            edges += inner
    return table._replace(row_edges=sorted(edges))


def _group_crossing_rules(
    rows: list[Rule], columns: list[Rule]
) -> list[tuple[list[Rule], list[Rule]]]:
    def find_reached(rules: list[Rule], others: list[Rule]) -> np.ndarray:
        _, starts, ends = np.reshape(rules, (-1, 3)).T[..., None]
        positions = np.array([each.position for each in others])
        return (starts - CROSSING_TOLERANCE < positions) & (positions < ends + CROSSING_TOLERANCE)

    graph = np.zeros((len(rows) + len(columns),) * 2, bool)
    graph[: len(rows), len(rows) :] = find_reached(rows, columns) & find_reached(columns, rows).T
    count, labels = connected_components(graph, directed=False)
    groups = (
        (
            [rule for rule, own in zip(rows, labels, strict=False) if own == label],
            [rule for rule, own in zip(columns, labels[len(rows) :], strict=True) if own == label],
        )
        for label in range(count)
    )
    return [group for group in groups if min(map(len, group)) > 1]


def _measure_span(rules: list[Rule], quantile: float) -> tuple[float, float]:
    """Where the longer rules start and end, leaving out this fraction of them at each side."""
    longest = max(rule.length for rule in rules)
    _, starts, ends = np.array([rule for rule in rules if rule.length > 0.6 * longest]).T
    return max(0, float(np.quantile(starts, quantile))), float(np.quantile(ends, 1 - quantile))


def _find_edges(coverage: np.ndarray, limits: tuple[float, float]) -> list[float]:
    """The positions of the rules between `limits`, and those limits where they have no rule."""
    low, high = max(0, int(limits[0]) - CROSSING_TOLERANCE), int(limits[1]) + CROSSING_TOLERANCE
    positions = low + np.flatnonzero(coverage[low:high] > MIN_COVERAGE)
    runs = np.split(positions, 1 + np.flatnonzero(np.diff(positions) > MIN_SPACING))
    if len(edges := [float(run.mean()) for run in runs if len(run)]) < 2:
        return [limits[0], *edges, limits[1]] if edges else []
    spacing = float(np.median(np.diff(edges)))
    if edges[0] - limits[0] > CROSSING_TOLERANCE + MIN_OPEN_SIDE * spacing / 2:
        edges.insert(0, limits[0])
    if limits[1] - edges[-1] > CROSSING_TOLERANCE + MIN_OPEN_SIDE * spacing / 2:
        edges.append(limits[1])
    return _add_faint_edges(edges, coverage, spacing)


def _add_faint_edges(edges: list[float], coverage: np.ndarray, spacing: float) -> list[float]:
    """A wide gap is divided wherever the usual spacing predicts a rule, and a trace of it shows."""
    found, radius = [], round(0.25 * spacing)
    for start, end in pairwise(edges):
        count = round((end - start) / spacing)
        for expected in np.linspace(start, end, count + 1)[1:-1] if count <= MAX_FAINT_ROWS else ():
            window = coverage[(first := round(expected) - radius) : round(expected) + radius + 1]
            if window.max(initial=0) > MIN_EXPECTED_COVERAGE:
                found.append(first + float(np.flatnonzero(window == window.max()).mean()))
    return sorted(edges + found)
