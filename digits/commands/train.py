"""digits train: arguments and settings are validated before torch is imported."""

import argparse
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from digits import __version__
from digits.distributed import signals
from digits.errors import UserError, summarize_error
from digits.terminal import escape_control_characters, log_warning

if TYPE_CHECKING:
    from digits.config.sweeps import Trial

USAGE = """\
usage: accelerate launch train.py [--config NAME|PATH] [key=value ...]
       digits train [--config NAME|PATH] [key=value ...]

  --config NAME|PATH  a recipe below, or a YAML file of yours (default: default)
  --print-config      print the settings that would be used, and exit
  --multirun, -m      train every combination, as in optimizer.lr=0.01,0.1 seed=1,2,3
  --trials N          sample N of them, and ranges such as optimizer.lr='loguniform(0.001,0.1)'
  --sweep FILE        train once for each line of overrides in FILE
  --task N            train only the Nth trial of either
  --per-gpu N         how many trials share a GPU (default: 1)
  --version           print the version, and exit
"""


def run_command(arguments: list[str]) -> int:
    if "--help" in arguments or "-h" in arguments:
        print(_format_help())
        return 0
    if "--version" in arguments:
        print(f"digits {__version__}")
        return 0
    from digits.config.sweeps import parse_trials

    options, arguments = _parse_options(arguments)
    is_sweep = (options.sweep or options.multirun) and options.task is None
    try:
        # Install the handlers before importing torch, which takes seconds.
        with signals.catch_signals(*signals.EXTERNAL_SIGNALS):
            trials = parse_trials(arguments, options.sweep, options.multirun, options.trials)
            if options.task is not None:
                trials = [_select_trial(trials, options.task)]
                arguments = trials[0].overrides
            if task := os.environ.get("DIGITS_ARRAY_TASK"):
                trials = [
                    _assign_array_directory(trial, task, bool(options.task)) for trial in trials
                ]
                arguments = trials[0].overrides
            if options.print_config:
                return _print_configs(trials)
            signal_number = (
                _train_sweep(trials, options.per_gpu) if is_sweep else _train_single_run(*trials[0])
            )
            return _get_exit_status(signal_number) if signal_number else 0
    except Exception as error:
        if not (is_sweep or options.print_config):
            _record_failed_trial(arguments, error, options.task is not None)
        raise
    finally:
        signals.clear_stop_request()


def _get_exit_status(signal_number: int) -> int:
    if "DIGITS_PROCESSES" in os.environ:
        # srun kills every task once one fails, and rank 0 may still be uploading to W&B.
        return 128 + signal_number if os.environ.get("RANK", "0") == "0" else 0
    if "WANDB_SWEEP_ID" in os.environ:
        # An agent shuts down after a few exit statuses above 0, but not after deaths by a signal.
        sys.stdout.flush()
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
    return 128 + signal_number


def _parse_options(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return this command's options and the remaining arguments: --config and overrides."""
    from digits.config.parsing import parse_assignments

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--print-config", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--sweep", type=Path, action="append")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--task", type=int)
    parser.add_argument("--per-gpu", type=int)
    parser.add_argument("--local-rank", "--local_rank")  # Passed by torch.distributed.launch.
    try:
        options, remaining = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    options.sweep, *extra_files = options.sweep or [None]
    if extra_files:
        raise UserError("--sweep is given twice: put all the lines in one file")
    if options.trials is not None and (options.trials < 1 or not options.multirun):
        raise UserError("--trials takes a positive integer, with --multirun")
    has_trials = options.sweep or options.multirun
    if options.task is not None and not has_trials:
        raise UserError("--task needs --sweep FILE or --multirun")
    if options.per_gpu is not None and (options.per_gpu < 1 or not has_trials or options.task):
        raise UserError(
            "--per-gpu takes a positive integer, with --multirun or --sweep and no --task"
        )
    return options, [
        _format_assignment(name, value) for name, value in parse_assignments(remaining)
    ]


def _select_trial(trials: list[Trial], task: int) -> Trial:
    if not 1 <= task <= len(trials):
        raise UserError(
            f"the sweep has no task {task}: it has {len(trials)}, as in --array=1-{len(trials)}"
        )
    if int(os.environ.get("SLURM_ARRAY_TASK_COUNT", len(trials))) < len(trials):
        log_warning(
            f"this job array omits some trials: to run all of them, use --array=1-{len(trials)}"
        )
    return trials[task - 1]


def _assign_array_directory(trial: Trial, task: str, is_trial: bool) -> Trial:
    """Give array task `task` a subdirectory of the recipe's run_dir, as for a run_dir override."""
    from digits.checkpoint.run_directory import RunDirectory, generate_run_dir
    from digits.config.loading import Settings

    settings, default_directory = Settings.read(*trial), Path(generate_run_dir(trial.recipe))
    run_dir = settings.build_config().run_dir
    directory = Path(run_dir or default_directory).expanduser()
    if run_dir and not settings.is_overridden("run_dir"):
        if not RunDirectory(directory).is_run():
            directory /= task
        elif is_trial:  # The recipe is a run's own config.yaml, and the trials are new runs.
            directory = default_directory
        trial = trial._replace(overrides=[*trial.overrides, f"run_dir={directory}"])
    if is_trial:  # A line of a sweep list may set a run_dir outside the sweep directory.
        sweep_directory = (
            (directory if directory.name == task else default_directory).resolve().parent
        )
        os.environ.setdefault("WANDB_RUN_GROUP", sweep_directory.name)
    return trial


def _print_configs(trials: list[Trial]) -> int:
    from digits.config.loading import Settings
    from digits.config.parsing import format_yaml

    documents = []
    for config in (Settings.read(*trial).build_config() for trial in trials):
        documents.append(config.model_dump(mode="json"))
        if config.init_from:  # The rest of the model is not known before its checkpoint is read.
            documents[-1]["model"] = config.model.model_dump(mode="json", exclude_unset=True)
    print(format_yaml(*documents), end="")
    return 0


def _train_single_run(recipe: str, overrides: list[str]) -> int:
    """Return the number of the signal that stopped training, or 0."""
    from digits.config.loading import Settings
    from digits.distributed.environment import read_launch
    from digits.tracking.tracker import Tracker
    from digits.training.request import Request

    request = Request(Settings.read(recipe, overrides))
    config, launch = request.build_config(), read_launch()
    with closing(Tracker(config.wandb, launch.rank == 0)) as tracker:
        from digits.training.job import run_job

        return run_job(request, launch, tracker).signal_number


def _train_sweep(trials: list[Trial], per_gpu: int | None) -> int:
    """Return the number of the signal that stopped the sweep, or 0."""
    from digits.checkpoint.run_directory import format_resume_hint
    from digits.distributed.environment import read_launch
    from digits.sweeps.plan import Sweep

    sweep, launch = Sweep(trials), read_launch()
    from digits.sweeps.running import run_sweep

    path, jobs, failure_count = run_sweep(sweep, launch, per_gpu)
    if launch.rank:
        return signals.received_signal
    if signals.received_signal:
        print(escape_control_characters(f"stopped and saved: {format_resume_hint(path)}"))
    else:
        from digits.commands.report import print_sweep_comparison

        print_sweep_comparison(path, [job.directory for job in jobs])
    will_requeue = signals.received_signal and "DIGITS_PROCESSES" in os.environ
    if failure_count and not will_requeue:
        raise UserError(
            f"{failure_count} of {len(jobs)} trials failed; their output is in {path}/logs"
        )
    return signals.received_signal


def _record_failed_trial(arguments: list[str], error: Exception, is_task: bool) -> None:
    """Record `error` in an unattended trial's run directory, so that the comparison lists it."""
    from digits.checkpoint.run_directory import RunDirectory, generate_run_dir
    from digits.config.path_redaction import redact_message_paths

    is_trial = "SLURM_ARRAY_TASK_ID" in os.environ or "WANDB_SWEEP_ID" in os.environ
    if (is_trial or is_task) and os.environ.get("RANK", "0") == "0":
        run_dirs = [
            argument.partition("=")[2] for argument in arguments if argument.startswith("run_dir=")
        ]
        with suppress(UserError, OSError):
            if run_dirs or is_trial:
                path = Path(run_dirs[-1] if run_dirs else generate_run_dir("trial")).expanduser()
                RunDirectory(path).record_failure(redact_message_paths(summarize_error(error)))


def _format_assignment(name: str, value: str) -> str:
    """Append the array task id to run_dir, as all tasks of a job array get the same arguments."""
    if name == "run_dir" and (task := os.environ.get("DIGITS_ARRAY_TASK")):
        value = f"{value.rstrip('/')}/{task}"
    return f"--config={value}" if name == "config" else f"{name}={value}"


def _format_help() -> str:
    from digits.config.keys import KEYS
    from digits.config.loading import find_recipes
    from digits.files import read_text

    lines = [USAGE, "recipes:"]
    for name, path in sorted(find_recipes().items()):
        first_line = read_text(path).partition("\n")[0]
        description = first_line[1:].strip() if first_line.startswith("#") else ""
        lines.append(f"  {name:24} {description}")
    lines += ["", "keys:"]
    lines += [f"  {name:24} {field.description}" for name, field in KEYS.items()]
    return "\n".join(lines)
