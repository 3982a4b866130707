"""What the host does in a captured step of a large world, under torch's fake process group."""

import sys

import pytest
from helpers import wait_for_exit

SCRIPT = """
import os, sys
from benchmarks import scaling
from digits.training import execution

def count_calls(trainer):
    trainer.step()
    replays.clear()
    with scaling.OperatorCounter() as counts:
        for _ in range(10):
            trainer.step()
    print("calls:", len(replays), counts.collectives, counts.operators, flush=True)
    os._exit(0)

replays = []
execution.trace_on_cpu = lambda *_: lambda: replays.append(None)
scaling.print_row = count_calls
scaling.measure_step("lenet", int(sys.argv[1]), "run")
"""


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [8, 512])
def test_step_is_two_replays_and_one_collective(spawn_process, world_size):
    output = wait_for_exit(spawn_process(sys.executable, "-c", SCRIPT, world_size))
    assert "calls: 20 10 0" in output
