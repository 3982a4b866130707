"""Trials that share a process, as under --per-gpu, but on a CPU."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from helpers import assert_runs_identical, get_last_step, wait_for_exit, wait_until

from digits.checkpoint.run_directory import RunDirectory

pytestmark = pytest.mark.slow
SCRIPT = """
import sys
from digits.cli import main
from digits.sweeps import resources, running
running.allocate_worker_resources = lambda *_: [resources.WorkerResources(None, 1, slot_count=3)]
sys.exit(main())
"""


@pytest.fixture
def start_sweep(spawn_process, small_dataset):
    command = sys.executable, "-c", SCRIPT, "train", "-m", small_dataset, "run_dir=sweep"
    return lambda *arguments, **options: spawn_process(*command, *arguments, **options)


def get_trial(number):
    return RunDirectory(Path(f"sweep/{number}"))


def test_each_trial_equals_its_run_alone(start_sweep, run_train, tiny_recipe):
    overrides = ["log_every=1", "epochs=3"]
    grid = ["seed=1,2", "precision=fp32,bf16"]
    wait_for_exit(start_sweep(f"--config={tiny_recipe}", *grid, *overrides))
    for number, (seed, precision) in enumerate([(1, "fp32"), (1, "bf16"), (2, "fp32")], 1):
        settings = f"seed={seed}", f"precision={precision}"
        alone = run_train(*overrides, *settings, config=tiny_recipe, name=str(number))
        assert_runs_identical(get_trial(number), alone)
        log = Path(f"sweep/logs/{number}.txt").read_text()
        assert log.count("test accuracy") == 1 and f"sweep/{number}" in log
        assert f"{alone.read_summary()['test_accuracy']:.2%}" in log.splitlines()[-1]
    started = [get_trial(number).config_file.stat().st_mtime for number in (1, 2, 3)]
    assert max(started) < min(get_trial(n).summary_file.stat().st_mtime for n in (1, 2, 3))


def test_divergence_fails_only_its_own_trial(start_sweep):
    process = start_sweep("--config=mlp", "optimizer.lr=0.05,1e20,0.01", "log_every=1")
    assert "diverged" in wait_for_exit(process, expected_status=1)
    assert [get_trial(n).read_summary()["finished"] for n in (1, 2, 3)] == [True, False, True]


def test_killed_worker_is_replaced_and_a_signal_saves_every_trial(start_sweep):
    process = start_sweep("--config=mlp", "seed=range(6)", "epochs=9999", "log_every=1")
    wait_until(lambda: all(get_last_step(get_trial(number)) for number in (1, 2, 3)))
    [worker] = psutil.Process(process.pid).children()
    worker.kill()
    wait_until(lambda: all(get_last_step(get_trial(number)) for number in (4, 5, 6)))
    os.kill(process.pid, signal.SIGTERM)
    assert wait_for_exit(process, expected_status=1).count("killed by SIGKILL") == 3
    assert {get_trial(n).read_summary()["stopped_by"] for n in (4, 5, 6)} == {"SIGTERM"}
