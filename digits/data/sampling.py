"""Which images each step takes."""

import math

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from digits.distributed.seeding import derive_seed

# A large data set is read in runs of consecutive samples, which suits a network file system. Each
# of the lanes shuffles its own few runs, and the order takes one sample from every lane in turn.
RUN_LENGTH, RUNS_PER_LANE, LANE_COUNT = 16, 16, 512
WINDOW_SIZE = RUN_LENGTH * RUNS_PER_LANE * LANE_COUNT


class StepSampler(DistributedSampler[int]):
    """Step k of an epoch takes positions kB to (k + 1)B of one shuffled order, at any world size.

    Ranks take each batch's images in turn, so a rank's `local_size` is the same at every step. If
    the world size divides B, that is `DistributedSampler`'s own order.
    """

    def __init__(
        self,
        count: int,
        batch_size: int,
        seed: int,
        rank: int,
        world_size: int,
        in_runs: bool = False,
    ) -> None:
        super().__init__(range(count), world_size, rank, seed=derive_seed(seed, "order"))  # type: ignore[arg-type]
        self.count, self.batch_size = count, min(batch_size, count)
        self.steps_per_epoch = math.ceil(count / batch_size)
        self.positions = np.arange(rank, self.batch_size, world_size)  # In the global batch.
        self.local_size, self.in_runs = len(self.positions), in_runs

    def compute_order(self, epoch: int) -> np.ndarray:
        generator = torch.Generator().manual_seed(self.seed + epoch)
        if self.in_runs:
            return _shuffle_runs(self.count, generator)
        return torch.randperm(self.count, generator=generator).numpy()

    def select_indices(self, order: np.ndarray, steps: range, shift: int = 0) -> np.ndarray:
        """This rank's `steps` x `local_size` indices, with each batch rotated by `shift`.

        Past its end, the order wraps around.
        """
        positions = (self.positions + shift) % self.batch_size
        return order[(np.array(steps)[:, None] * self.batch_size + positions) % self.count]

    def get_global_size(self, step: int) -> int:
        return min(self.batch_size, self.count - step % self.steps_per_epoch * self.batch_size)

    def get_local_size(self, step: int) -> int:
        return len(range(self.rank, self.get_global_size(step), self.num_replicas))


def _shuffle_runs(count: int, generator: torch.Generator) -> np.ndarray:
    """If the world size divides the batch size and LANE_COUNT, only one rank reads each run."""
    run_count, windowed_count = -(-count // RUN_LENGTH), count // WINDOW_SIZE * WINDOW_SIZE
    starts = RUN_LENGTH * torch.randperm(run_count, generator=generator)
    order = (starts[:, None] + torch.arange(RUN_LENGTH)).flatten()
    offset = torch.randint(count, (), generator=generator)  # Moves the runs' boundaries.
    order = (order[order < count] + offset) % count
    lanes = order[:windowed_count].view(-1, LANE_COUNT, RUN_LENGTH * RUNS_PER_LANE)
    lanes = lanes.gather(2, torch.rand(lanes.shape, generator=generator).argsort(stable=True))
    rest = order[windowed_count:][torch.randperm(count - windowed_count, generator=generator)]
    return torch.cat([lanes.mT.flatten(), rest]).numpy()
