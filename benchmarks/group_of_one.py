"""`digits train` with the step of several ranks, in a process group of one.

Its two graphs and the all-reduce between them show what that path costs the host.
"""

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from digits.cli import main
from digits.training.builder import StepBuilder
from digits.training.reducers import FlatReducer
from digits.training.step import TrainStep

build_single_step = StepBuilder.build_step


def build_split_step(*arguments: Any, **options: Any) -> TrainStep:
    step = build_single_step(*arguments, **options)
    reducer = FlatReducer(step.parameters)
    reducer.all_reduce()  # NCCL connects at the first collective, which belongs to start-up.
    return replace(step, reducer=reducer)


if __name__ == "__main__":
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    with patch.object(StepBuilder, "build_step", build_split_step):
        main()
    dist.destroy_process_group()
