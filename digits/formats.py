"""CTC decoding under a format, which is a regular expression. This module does not import torch.

A beam search lists the likeliest texts of the ink, and each is repaired into a valid value by
changing only its separators. The probabilities are never renormalized over the valid values, so ink
that does not fit the format has a low confidence.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import regex

from digits.decoding import UNKNOWN
from digits.errors import UserError

SEPARATORS, DECIMAL_MARKS = ".,:/- ", ".,"
BEAM_WIDTH, MIN_FRAME_PROBABILITY = 10, 2e-3
MAX_PREFIXES, MAX_REPAIR_STEPS = 8, 400  # These bound the work under a permissive format.
# A mark that the format forbids may be a speck. A value that drops it can win, but gains no
# confidence. It costs more than any number of separators that the ink lacks.
DELETION_COST, DELETION_WEIGHT = 100, 0.1


class Repair(NamedTuple):
    values: list[str]  # The valid values that need the fewest changes.
    deletion_count: int


class Format:
    """An empty value is always valid, as any field may be left blank."""

    def __init__(self, pattern: str) -> None:
        try:
            self._pattern = regex.compile(pattern)
        except regex.error as error:
            raise UserError(f"the format {pattern} is not a regular expression: {error}") from None
        self.pattern = pattern
        self._is_viable = lru_cache(1 << 16)(
            lambda text: self._list_prefixes(_remove_separators(text))
        )
        self._is_prefix = lru_cache(1 << 16)(partial(self._pattern.fullmatch, partial=True))
        self._repair = lru_cache(1 << 16)(self._find_repair)
        self._list_prefixes = lru_cache(1 << 16)(self._find_prefixes)

    def is_valid(self, text: str) -> bool:
        return not text or bool(self._pattern.fullmatch(text))

    def decode(self, logits: np.ndarray, classes: Sequence[str]) -> tuple[str, float]:
        """Return the best value and its confidence. `logits` is T x C, or members x T x C."""
        exponentials = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
        members = (exponentials / exponentials.sum(-1, keepdims=True)).reshape(
            -1, *logits.shape[-2:]
        )
        likelihoods = Counter[str]()
        for frames in members:
            likelihoods.update(self._search_beam(frames, classes))
        scores, confidences = defaultdict[str, float](float), defaultdict[str, float](float)
        for text, total in likelihoods.items():
            likelihood = total / len(members)
            values, deletion_count = self._repair(text)
            for value in values:
                scores[value] += likelihood / len(values) * DELETION_WEIGHT**deletion_count
                confidences[value] += 0 if deletion_count else likelihood / len(values)
        best = max(scores, key=scores.__getitem__, default="")
        return best, 0 if UNKNOWN in best else min(float(confidences[best]), 1)

    def _search_beam(self, frames: np.ndarray, classes: Sequence[str]) -> dict[str, float]:
        """Each text has the probabilities that it ends in a blank, and in its last symbol."""
        beam = {"": [1.0, 0.0]}
        is_likely = frames[:, 1:] > MIN_FRAME_PROBABILITY
        for frame, indices in zip(frames.tolist(), map(np.flatnonzero, is_likely), strict=True):
            extended = {text: [sum(ends) * frame[0], 0.0] for text, ends in beam.items()}
            for index in indices.tolist():
                symbol, probability = classes[index + 1], frame[index + 1]
                for text, (after_blank, after_symbol) in beam.items():
                    is_repeat = text.endswith(symbol)
                    extended[text][1] += after_symbol * probability * is_repeat
                    start = after_blank if is_repeat else after_blank + after_symbol
                    if self._is_viable(longer := text + symbol):
                        extended.setdefault(longer, [0.0, 0.0])[1] += start * probability
            ranked = sorted(extended.items(), key=lambda item: -sum(item[1]))
            beam = dict(ranked[:BEAM_WIDTH])
        return {text: sum(ends) for text, ends in beam.items()}

    def _find_prefixes(self, symbols: str) -> list[str]:
        """The shortest starts of valid values that have these symbols between their separators."""
        if not symbols:
            return [""]
        starts = self._list_prefixes(symbols[:-1])
        for _ in range(2):  # As in `12, 34`.
            longer = (start + separator for start in starts for separator in SEPARATORS)
            starts = list(dict.fromkeys([*starts, *filter(self._is_prefix, longer)]))
        prefixes = filter(self._is_prefix, (start + symbols[-1] for start in starts))
        return heapq.nsmallest(MAX_PREFIXES, prefixes, key=len)

    def _find_repair(self, text: str) -> Repair:
        """Dijkstra's search. It inserts separators, swaps decimal marks, and last deletes."""
        queue, visited, values, best_cost = [(0, 0, "")], set[tuple[int, str]](), list[str](), 0
        while queue and len(visited) < MAX_REPAIR_STEPS:
            cost, negated_position, output = heapq.heappop(queue)
            if values and cost > best_cost:
                break
            if (state := (position := -negated_position, output)) in visited:
                continue
            visited.add(state)
            if position == len(text) and self.is_valid(output):
                values, best_cost = [*values, output], cost
            # A dash at the start is a sign, which changes the value.
            moves = [
                (1 if output or each != "-" else DELETION_COST, 0, each) for each in SEPARATORS
            ]
            if symbol := text[position : position + 1]:
                moves.append((0, 1, symbol))
                moves += [(1, 1, mark) for mark in DECIMAL_MARKS if symbol in DECIMAL_MARKS]
                moves += [(DELETION_COST, 1, "")] if symbol in SEPARATORS else []
            for move_cost, step, addition in moves:
                if not addition or self._is_prefix(output + addition):
                    heapq.heappush(queue, (cost + move_cost, -position - step, output + addition))
        return Repair(values, best_cost // DELETION_COST)


def _remove_separators(text: str) -> str:
    return "".join(symbol for symbol in text if symbol not in SEPARATORS)
