"""python -m benchmarks.scaling: what one rank does in a step, in worlds of 1 to 512.

The real trainer runs on the CPU as rank 0 of torch's fake process group, whose collectives return
at once. Its work is counted. The last column is a projection from those counts, not a measurement.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import digits
from digits.models.batch_norm import convert_batch_norm
from digits.training.trainer import Trainer

HEADER = "| Ranks | Images | Collectives | MB | Operators | GFLOP | Host ms | Projected ms |"
WORLD_SIZES = (1, 8, 64, 512)
WARMUP_STEPS, TIMED_STEPS = 1, 3
# What the projection assumes of a GPU, of its host, and of the links within and between nodes of 8.
FLOPS, SECONDS_TO_LAUNCH = 200e12, 10e-6
BYTES_PER_SECOND, SECONDS_PER_COLLECTIVE = {8: 200e9, 512: 25e9}, {8: 30e-6, 512: 200e-6}


class OperatorCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators = self.collectives = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            self.collectives += 1
            self.bytes += sum(
                each.nbytes for each in tree_leaves(args[0]) if isinstance(each, Tensor)
            )
        elif not func.is_view:
            self.operators += 1
        return func(*args, **kwargs or {})


def all_reduce(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP needs a future that holds the result, which the fake group's does not."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future[Tensor]()
    done.set_result(bucket.buffer())
    return done


def print_row(trainer: Trainer) -> None:
    """Replaces `Trainer.train`, and ends the process."""
    if isinstance(module := trainer.train_step.module, nn.parallel.DistributedDataParallel):
        module.register_comm_hook(None, all_reduce)
    seconds = []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        trainer.step()
        seconds.append(time.perf_counter() - start)
    with OperatorCounter() as counts, FlopCounterMode(display=False) as flops:
        trainer.step()
    world_size, flop_count = trainer.context.world_size, flops.get_total_flops()
    # A CPU cannot run synchronised batch norm, so its two collectives a layer are added.
    as_on_gpus = convert_batch_norm(
        copy.deepcopy(trainer.model), trainer.config, world_size, on_gpu=True
    )
    collectives = counts.collectives + 2 * sum(
        isinstance(m, nn.SyncBatchNorm) for m in as_on_gpus.modules()
    )
    link = min(size for size in BYTES_PER_SECOND if size >= world_size)
    communication_seconds = (
        collectives * SECONDS_PER_COLLECTIVE[link] + 2 * counts.bytes / BYTES_PER_SECOND[link]
    )
    projected = (
        max(flop_count / FLOPS, counts.operators * SECONDS_TO_LAUNCH) + communication_seconds
    )
    images = trainer.builder.loader.sampler.local_size
    host_seconds = statistics.median(seconds[WARMUP_STEPS:])
    print(
        f"| {world_size} | {images:,} | {collectives} | {counts.bytes / 1e6:.1f} "
        f"| {counts.operators} | {flop_count / 1e9:,.1f} | {1000 * host_seconds:,.0f} "
        f"| {1000 * projected:.1f} |",
        flush=True,
    )
    os._exit(0)


def measure_step(recipe: str, world_size: int, run_dir: str) -> None:
    if world_size > 1:
        dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
        os.environ.update(
            WORLD_SIZE=str(world_size), RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1"
        )
    patch.object(Trainer, "train", print_row).start()
    patch("digits.distributed.context.monitor_ranks", lambda *_: nullcontext()).start()  # No peers.
    overrides = {"run_dir": run_dir, "wandb.mode": "disabled", "device": "cpu"}
    # Random images of the recipe's shape. Their content does not change the work.
    shape = (3, 32, 32) if recipe.startswith("cifar") else (1, 28, 28)
    train, test = (
        (torch.randint(256, (count, *shape), dtype=torch.uint8), torch.arange(count) % 10)
        for count in (30_000, 10)
    )
    digits.train(recipe, overrides, data={"train": train, "test": test})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["cifar10", "cifar10-large"])
    parser.add_argument("--world-size", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for recipe in options.recipes:
        if options.world_size:
            measure_step(recipe, options.world_size, os.environ["DIGITS_RUN_DIR"])
        print(f"\n{recipe}\n\n{HEADER}")
        print("|---" * 8 + "|", flush=True)
        for world_size in WORLD_SIZES:
            with tempfile.TemporaryDirectory() as run_dir:
                command = [
                    sys.executable,
                    "-m",
                    "benchmarks.scaling",
                    recipe,
                    f"--world-size={world_size}",
                ]
                done = subprocess.run(
                    command,
                    env=os.environ | {"DIGITS_RUN_DIR": run_dir},
                    stdout=subprocess.PIPE,
                    text=True,
                    check=True,
                )
            print(done.stdout.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
