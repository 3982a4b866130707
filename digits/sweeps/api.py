"""The implementation of `digits.sweep`."""

import csv
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from digits.checkpoint.run_directory import RunDirectory, RunResult, generate_run_dir
from digits.config.parsing import parse_mapping
from digits.config.search import RANGE, sample_values
from digits.config.sweeps import MAX_TRIALS, parse_trials
from digits.errors import UserError
from digits.files import create_temporary_directory
from digits.report.results_table import RESULTS_FILE
from digits.sweeps.plan import FAILURES_FILE, Sweep, lock_sweep_directory


@dataclass(frozen=True)
class SweepResult:
    path: Path  # The sweep directory.
    trials: list[RunResult] = field(repr=False)  # In the grid's order.
    table: list[dict[str, str]] = field(repr=False)  # The rows of results.csv, best first.


def sweep(
    recipe: str | os.PathLike[str],
    grid: Mapping[str, Iterable[Any]],
    overrides: Mapping[str, Any],
    per_gpu: int | None,
    trial_count: int | None,
) -> SweepResult:
    """Run `digits train` as a subprocess: the caller's threads and CUDA state are not fork-safe."""
    for key, values in grid.items():
        if trial_count and isinstance(values, str) and RANGE.fullmatch(values):
            continue
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise UserError(f"the grid's {key} should be a list of alternatives, not {values!r}")
    path = Path(overrides.get("run_dir") or generate_run_dir("sweep")).expanduser()
    shared_arguments = [
        "--config",
        os.fspath(recipe),
        *_format_overrides({**overrides, "run_dir": path}),
    ]
    if trial_count:
        lines = _sample_lines(grid, trial_count, {} if "prune" in overrides else {"prune": "yes"})
    else:
        combinations = itertools.product(*grid.values())
        lines = [_format_overrides(dict(zip(grid, each, strict=True))) for each in combinations]
    if not (grid and lines):
        raise UserError("the grid has no trials")
    with create_temporary_directory() as directory:
        (file := directory / "trials.txt").write_text("\n".join(map(shlex.join, lines)), "utf-8")
        plan = Sweep(parse_trials(shared_arguments, file, multirun=False))
        with lock_sweep_directory(path):
            jobs = plan.create_jobs(path, plan.assign_trial_numbers(path))
            (path / FAILURES_FILE).unlink(missing_ok=True)
        arguments = ["--sweep", str(file), *shared_arguments]
        if per_gpu:
            arguments.append(f"--per-gpu={per_gpu}")
        last_line = _run_train_command(arguments)
    if not ((path / FAILURES_FILE).exists() and (path / RESULTS_FILE).exists()):
        raise UserError(last_line.removeprefix("error: "))
    trials = [RunDirectory(job.directory).read_result() for job in jobs]
    for name, cause in json.loads((path / FAILURES_FILE).read_bytes()).items():
        # A trial that failed to resume still has the summary of its earlier launch.
        if "error" not in RunDirectory(path / name).read_summary():
            raise UserError(f"trial {name}: {cause}")
    with (path / RESULTS_FILE).open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table))
    return SweepResult(path, trials, rows)


def _sample_lines(
    grid: Mapping[str, Iterable[Any]], trial_count: int, defaults: dict[str, str]
) -> list[list[str]]:
    space = {
        key: [values]
        if isinstance(values, str)
        else [_format_overrides({key: v})[0].partition("=")[2] for v in values]
        for key, values in grid.items()
    }
    if not (0 < trial_count <= MAX_TRIALS and all(space.values())):
        raise UserError(f"trials should be from 1 to {MAX_TRIALS:,}, and no key's list empty")
    samples = sample_values(space, trial_count)
    return [[f"{key}={value}" for key, value in (defaults | each).items()] for each in samples]


def _format_overrides(overrides: Mapping[str, Any]) -> list[str]:
    arguments = []
    for key, value in parse_mapping(overrides).items():
        # A plug-in's argument takes its type from its syntax, so a string needs quotes.
        is_plain = isinstance(value, str) and "args." not in key
        arguments.append(f"{key}={value if is_plain else json.dumps(value)}")
    if any("__main__:" in argument for argument in arguments):
        raise UserError("trials run in other processes, so define your plug-ins in a module")
    return arguments


def _run_train_command(arguments: list[str]) -> str:
    """Relay the output and return its last line. On Ctrl-C, wait for the trials to save."""
    env, last_line = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}, ""
    command = [sys.executable, "-m", "digits", "train", *arguments]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            for last_line in process.stdout or []:
                print(last_line, end="", flush=True)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGTERM)
            print(process.communicate()[0], end="")
            raise
    return last_line.strip()
