"""The stages and events of a run, by step. Step N is the state after N updates."""

import math
from bisect import bisect_right
from itertools import accumulate

from digits.config.schema import Config, Stage


class Plan:
    def __init__(self, config: Config, image_count: int) -> None:
        self.log_every, self.stages = config.log_every, config.stages or [Stage()]
        self.steps_per_epoch = math.ceil(image_count / int(config.batch_size))
        self.step_count = max(1, round(config.epochs * self.steps_per_epoch))
        ends = accumulate(stage.epochs or 0 for stage in self.stages[:-1])
        self._starts = [0, *(round(end * self.steps_per_epoch) for end in ends)]

    def get_stage_index(self, step: int) -> int:
        """The stage that takes the run from `step` to the next."""
        return bisect_right(self._starts, step) - 1

    def get_stage_steps(self, index: int) -> range:
        start, end = [*self._starts, self.step_count][index : index + 2]
        return range(start, min(end, self.step_count))

    def should_validate(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0 or step == self.step_count

    def should_watch(self, step: int) -> bool:
        """Whether to log the watched images' predictions: at powers of two, and at validation."""
        return step.bit_count() == 1 or self.should_validate(step)

    def should_log(self, step: int) -> bool:
        return step % self.log_every == 0 or self.should_watch(step) or step in self._starts
