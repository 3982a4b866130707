"""The collectives that data loading, optimizers and evaluation need."""

from torch import Tensor


class Ranks:
    """A single process, in which every collective is a no-op. `DistributedContext` extends it."""

    rank = 0
    world_size = 1

    def gather[T](self, value: T) -> list[T]:
        return [value]

    def reduce(self, tensor: Tensor, reduction: str = "sum") -> Tensor:
        return tensor


SINGLE_PROCESS = Ranks()
