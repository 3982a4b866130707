"""Per-line random numbers for layout and rendering."""

import math

from torch import Tensor

from digits.distributed.seeding import draw_uniform


class CounterRNG:
    """Each draw is N x `columns`, and depends only on `seed`, the line index and the draw order."""

    def __init__(self, seed: Tensor, indices: Tensor, max_columns: int) -> None:
        self._values, self._offset = draw_uniform(seed, indices, max_columns), 0

    def draw_uniform(self, low: Tensor | float, high: Tensor | float, columns: int = 1) -> Tensor:
        self._offset += columns
        assert self._offset <= self._values.shape[1], f"max_columns is below {self._offset}"
        return low + (high - low) * self._values[:, self._offset - columns : self._offset]

    def draw_triangular(self, limit: Tensor | float, columns: int = 1) -> Tensor:
        """Draw from -`limit` to `limit`, with the mode at 0."""
        return self.draw_uniform(0, limit, columns) - self.draw_uniform(0, limit, columns)

    def draw_log_uniform(self, low: float, high: float, columns: int = 1) -> Tensor:
        return self.draw_uniform(math.log(low), math.log(high), columns).exp()

    def draw_bernoulli(self, probability: Tensor | float, columns: int = 1) -> Tensor:
        return self.draw_uniform(0, 1, columns) < probability

    def draw_index(self, count: Tensor | int, columns: int = 1) -> Tensor:
        return self.draw_uniform(0, count, columns).long()
