"""Runners, each of which times one workload in a new process."""

import gzip
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from digits.checkpoint.run_directory import RunDirectory
from digits.data.sources.catalog import MNIST_DIRECTORY
from digits.distributed.environment import count_usable_cores

ROOT = Path(__file__).parents[1]
ACCELERATE_LAUNCH = [sys.executable, "-m", "accelerate.commands.launch"]
WARMUP_STEPS = 16
OFFLINE_ENVIRONMENT = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
MINIMAL_SCRIPT = """
import torch
from accelerate import Accelerator
Accelerator()
torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
print("run", flush=True)
"""
Result = dict[str, Any]
Runner = Callable[[Path, int], Result]  # Takes a directory that does not exist yet, and a seed.


def _time_command(*command: object, env: Mapping[str, str] | None = None) -> tuple[Result, str]:
    """Return timings and output. Start-up ends at the header's last line, just before step 1."""
    result, output, start = {}, "", time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | OFFLINE_ENVIRONMENT | dict(env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or []:
            output += line
            if line.startswith("run"):
                result["startup_seconds"] = time.perf_counter() - start
    if process.returncode:
        sys.exit(output)
    return result | {"wall_seconds": time.perf_counter() - start}, output


def _use_empty_caches(directory: Path) -> dict[str, str]:
    """The variables that give a run no decoded images and no compiled kernels."""
    names = "DIGITS_DATA", "TORCHINDUCTOR_CACHE_DIR"
    return {name: str(directory.with_name(name.lower())) for name in names}


def create_digits_runner(
    recipe: str,
    *overrides: str,
    processes: int = 0,
    launcher: bool = False,
    program: Sequence[str] = ("train.py",),
) -> Runner:
    command: list[object] = list(ACCELERATE_LAUNCH) if launcher else [sys.executable]
    if processes > 1:
        config = ROOT / "configs/accelerate/multi-cpu.yaml"
        command = [*ACCELERATE_LAUNCH, "--config_file", config, "--num_processes", processes]

    def run_workload(directory: Path, seed: int) -> Result:
        timings, _ = _time_command(
            *command,
            *program,
            "--config",
            recipe,
            f"seed={seed}",
            f"run_dir={directory}",
            *overrides,
            env=_use_empty_caches(directory),
        )
        run_directory = RunDirectory(directory)
        # End at the last row before an epoch's validation, which the baselines do not have.
        rows = [row for row in run_directory.read_rows() if "epoch_loss" not in row]
        batch_size = run_directory.read_config()["batch_size"]
        warm_rows = [row for row in rows if row["step"] >= WARMUP_STEPS]
        if rows:
            timings["seconds_per_1000"] = (
                1000 * rows[-1]["seconds"] / (rows[-1]["step"] * batch_size)
            )
        if len(warm_rows) > 1:
            seconds, steps = (warm_rows[-1][key] - warm_rows[0][key] for key in ("seconds", "step"))
            timings["warm_seconds_per_1000"] = 1000 * seconds / (steps * batch_size)
        return run_directory.read_summary() | timings

    return run_workload


def create_digits_sweep_runner(recipe: str, trial_count: int, *options: str) -> Runner:
    def run_workload(directory: Path, seed: int) -> Result:
        grid = f"seed=range({seed * trial_count},{(seed + 1) * trial_count})"
        command = ["train.py", "--multirun", "--config", recipe, grid, f"run_dir={directory}"]
        timings, _ = _time_command(sys.executable, *command, *options)
        scores = [
            RunDirectory(directory / str(n + 1)).read_summary()["test_accuracy"]
            for n in range(trial_count)
        ]
        return timings | {"test_accuracy": statistics.mean(scores)}

    return run_workload


def create_baseline_sweep_runner(
    kind: str, recipe: str, trial_count: int, concurrency: int = 0
) -> Runner:
    """Run one single-threaded script for each seed, by default with one at a time on each core."""

    def run_workload(directory: Path, seed: int) -> Result:
        _extract_mnist(directory)
        command = [sys.executable, "-m", "benchmarks.baselines", kind, recipe, directory]
        seeds, start = range(seed * trial_count, (seed + 1) * trial_count), time.perf_counter()
        with ThreadPoolExecutor(concurrency or count_usable_cores()) as pool:
            runs = list(
                pool.map(lambda n: _time_command(*command, n, env={"OMP_NUM_THREADS": "1"}), seeds)
            )
        scores = [_parse_result(output)["test_accuracy"] for _, output in runs]
        return {
            "wall_seconds": time.perf_counter() - start,
            "test_accuracy": statistics.mean(scores),
        }

    return run_workload


def _extract_mnist(directory: Path) -> None:
    raw_directory = directory / "MNIST/raw"  # The path that torchvision expects.
    raw_directory.mkdir(parents=True)
    for path in MNIST_DIRECTORY.glob("*.gz"):
        (raw_directory / path.stem).write_bytes(gzip.decompress(path.read_bytes()))


def create_concurrent_runner(runner: Runner) -> Runner:
    """Run two independent copies of `runner` concurrently, and sum their throughput."""

    def run_workload(directory: Path, seed: int) -> Result:
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(runner, [directory, directory.with_name("other")], [seed] * 2))
        return {
            "warm_seconds_per_1000": 1
            / sum(1 / result["warm_seconds_per_1000"] for result in results)
        }

    return run_workload


def create_baseline_runner(kind: str, recipe: str, epochs: object = "") -> Runner:
    def run_workload(directory: Path, seed: int) -> Result:
        _extract_mnist(directory)
        timings, output = _time_command(
            sys.executable, "-m", "benchmarks.baselines", kind, recipe, directory, seed, epochs
        )
        return _parse_result(output) | timings

    return run_workload


def create_script_runner(name: str, image_directory: Path, *arguments: object) -> Runner:
    def run_workload(directory: Path, seed: int) -> Result:
        command = sys.executable, "-m", f"benchmarks.{name}", image_directory, seed, *arguments
        timings, output = _time_command(*command, env=_use_empty_caches(directory))
        return _parse_result(output) | timings

    return run_workload


def _parse_result(output: str) -> Result:
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def run_minimal_script(directory: Path, _seed: int) -> Result:
    directory.mkdir()
    (directory / "minimal.py").write_text(MINIMAL_SCRIPT)
    return _time_command(*ACCELERATE_LAUNCH, directory / "minimal.py")[0]
