"""Kill training processes at seeded random times. Set FAULT_ROUNDS=100 for the long version."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from helpers import TRAIN_COMMAND, assert_runs_identical, get_last_step, wait_until

from digits.checkpoint.run_directory import RunDirectory

pytestmark = pytest.mark.slow
ROUND_COUNT = int(os.environ.get("FAULT_ROUNDS", "4"))
FAULTS = [
    "while saving",
    signal.SIGKILL,
    signal.SIGTERM,
    "while saving",
    signal.SIGKILL,
    signal.SIGINT,
    signal.SIGUSR1,
]


def test_killed_run_matches_uninterrupted_run(run_train, spawn_process, tiny_recipe, small_dataset):
    overrides, rng = [f"epochs={6 * min(ROUND_COUNT, 10)}", "precision=fp32"], random.Random(0)
    reference = run_train(*overrides, config=tiny_recipe, name="reference")
    partial_write_count = 0
    for first_round in range(0, ROUND_COUNT, 10):
        run = RunDirectory(Path(f"run-{first_round}"))
        for round_index in range(first_round, min(first_round + 10, ROUND_COUNT)):
            target_step = get_last_step(run) + rng.randrange(1, 25)
            command = [
                *TRAIN_COMMAND,
                "--config",
                tiny_recipe,
                small_dataset,
                *overrides,
                f"run_dir={run.path}",
            ]
            process = spawn_process(*command, "checkpoints.seconds=0.01")
            partial_write_count += inject_fault(
                process, run, target_step, FAULTS[round_index % len(FAULTS)], rng
            )
            assert not run.read_summary()["finished"]
        assert_runs_identical(
            run_train(*overrides, config=tiny_recipe, name=run.path.name), reference
        )
    print(f"{ROUND_COUNT} kills, {partial_write_count} of them during a checkpoint write")
    assert partial_write_count


def inject_fault(process, run, target_step, fault, rng):
    """Inject `fault` after `target_step`. Return whether it interrupted a checkpoint write."""

    def is_saving():
        return any(run.checkpoint_dir.glob(".*.partial"))

    wait_until(lambda: get_last_step(run) >= target_step, interval=0.002)
    time.sleep(rng.random() / 100)
    while fault == "while saving":  # Suspend the process, then check that the write is unfinished.
        wait_until(is_saving, interval=0)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if is_saving():
            fault = signal.SIGKILL
        else:
            process.send_signal(signal.SIGCONT)
    process.send_signal(fault)
    assert process.wait(30) == (-fault if fault == signal.SIGKILL else 128 + fault)
    return is_saving()
