"""Validate every trial before any starts, and assign its run directory. No torch is imported."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from digits.checkpoint.lock import DirectoryLock
from digits.checkpoint.run_directory import Row, RunDirectory
from digits.config.keys import flatten_keys, is_mutable_on_resume
from digits.config.loading import Settings
from digits.config.parsing import parse_assignments
from digits.config.schema import Config
from digits.config.sweeps import Trial
from digits.errors import UserError
from digits.files import PARTIAL_SUFFIX, write_atomically
from digits.training.request import Request

INDEX_FILE = "sweep.json"  # Maps each trial number to its settings.
LOCK_FILE = ".sweep-lock"
REPORT_PREFIXES = ("comparison.", "results.", "results-edited-", ".results.")
FAILURES_FILE = "logs/failures.json"  # Maps each failed trial of the last launch to its error.


@dataclass(frozen=True)
class Job:
    directory: Path
    label: str  # The overrides that distinguish this trial from the others.
    request: Request
    config: Config

    def create_request(self) -> Request:
        """Return `request` with run_dir set to `directory`."""
        *base_layers, overrides = self.request.settings.layers
        layers = [*base_layers, overrides | {"run_dir": str(self.directory)}]
        return Request(Settings(self.request.settings.recipe, layers))

    def is_finished_without_checkpoints(self) -> bool:
        """Whether the trial's checkpoints were deleted after it finished, to save space."""
        run = RunDirectory(self.directory)
        if run.list_checkpoints() or not (
            run.read_summary()["finished"] and run.has_valid_config()
        ):
            return False
        return float(run.read_config()["epochs"]) == self.config.epochs


class Sweep:
    def __init__(self, trials: list[Trial]) -> None:
        assignments = [
            {"--config": trial.recipe} | dict(parse_assignments(trial.overrides))
            for trial in trials
        ]
        run_dirs = [overrides.pop("run_dir", None) for overrides in assignments]
        if len(set(run_dirs)) > 1:
            raise UserError("a sweep has one run_dir: a line can have its own only with --task")
        swept_keys = _find_varying_keys(assignments)
        self.labels = [
            " ".join(
                f"{key.lstrip('-')}={overrides[key]}" for key in swept_keys if key in overrides
            )
            for overrides in assignments
        ]
        self.requests: list[Request] = []
        self.configs: list[Config] = []
        numbers_by_config: dict[str, int] = {}
        for number, (trial, label) in enumerate(zip(trials, self.labels, strict=True), 1):
            try:
                self.requests.append(Request(Settings.read(*trial)))
                self.configs.append(self.requests[-1].build_config())
            except UserError as error:
                suffix = f" ({label})" if label else ""
                raise UserError(f"trial {number}{suffix}: {error}") from None
            serialized = json.dumps(self.configs[-1].model_dump(mode="json", exclude={"run_dir"}))
            first = numbers_by_config.setdefault(serialized, number)
            if first != number:
                raise UserError(f"trials {first} and {number} have the same settings")
        self.run_dir = run_dirs[0] or self._get_recipe_run_dir()

    def _get_recipe_run_dir(self) -> str | None:
        """Return the recipes' common run_dir, unless a recipe is a run's own config.yaml."""
        first, *others = {config.run_dir for config in self.configs}
        is_existing_run = first and RunDirectory(Path(first).expanduser()).is_run()
        return None if others or is_existing_run else first

    def assign_trial_numbers(self, path: Path) -> list[int]:
        """Number the trials. One that `path` already holds keeps its number if the grid changes.

        Trials are matched by their resolved settings, not by the syntax of their overrides.
        """
        recorded, requested = _read_index(path), list(map(_get_non_default_settings, self.configs))
        # The run may have rejected the `epochs` that the index recorded.
        for number, settings in enumerate(recorded, 1):
            if (run := RunDirectory(path / str(number))).has_valid_config():
                settings["epochs"] = float(run.read_config()["epochs"])
        # A key that may change on resume identifies a trial only if it is swept.
        identifying_keys = {*_find_varying_keys(requested), "data.source"}

        def get_identity(settings: Row) -> str:
            keys = [
                key for key in settings if key in identifying_keys or not is_mutable_on_resume(key)
            ]
            return json.dumps({key: settings[key] for key in keys}, sort_keys=True)

        indices_by_identity = defaultdict[str, list[int]](list)
        for index, settings in enumerate(recorded):
            indices_by_identity[get_identity(settings)].append(index)
        numbers = []
        for settings in requested:
            indices = indices_by_identity[get_identity(settings)]
            indices = [index for index in indices if recorded[index] == settings] or indices
            if len(indices) != 1:
                indices = [len(recorded)]
                recorded.append(settings)
            recorded[indices[0]] = settings
            numbers.append(indices[0] + 1)
        write_atomically(
            path / INDEX_FILE, json.dumps(dict(enumerate(recorded, 1)), indent=2) + "\n"
        )
        return numbers

    def create_jobs(self, path: Path, numbers: list[int]) -> list[Job]:
        directories = [path / str(number) for number in numbers]
        return list(map(Job, directories, self.labels, self.requests, self.configs, strict=True))


@contextmanager
def lock_sweep_directory(path: Path) -> Iterator[None]:
    check_sweep_directory(path)
    path.mkdir(parents=True, exist_ok=True)
    with closing(DirectoryLock(path / LOCK_FILE)) as lock:
        lock.record_owner()
        yield


def check_sweep_directory(path: Path) -> None:
    """Raise UserError unless `path` is absent, empty or a sweep directory."""
    children = path.iterdir() if path.is_dir() else []
    entries = [
        entry
        for entry in children
        if entry.suffix != PARTIAL_SUFFIX and not entry.name.startswith(LOCK_FILE)
    ]
    trials = [entry for entry in entries if entry.name.isdecimal() and entry.is_dir()]
    # A job array leaves no index, but `digits report` may have compared its trials.
    reports = [entry for entry in entries if trials and entry.name.startswith(REPORT_PREFIXES)]
    is_sweep = (path / INDEX_FILE).exists() or len(trials + reports) == len(entries)
    if path.is_file() or not is_sweep:
        content = "one run" if RunDirectory(path).is_run() else "something other than a sweep"
        raise UserError(f"{path} holds {content}: choose another run_dir")


def _get_non_default_settings(config: Config) -> Row:
    """Omit defaults, so that keys added by a later release do not change a trial's identity."""
    changed = config.model_dump(mode="json", exclude={"run_dir"}, exclude_defaults=True)
    return flatten_keys(changed) | {"epochs": float(config.epochs)}


def _find_varying_keys(rows: Sequence[Row]) -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if len({repr(row.get(key, ...)) for row in rows}) > 1]


def _read_index(path: Path) -> list[Row]:
    if not (path / INDEX_FILE).exists():
        return []
    try:
        return list(map(dict, json.loads((path / INDEX_FILE).read_bytes()).values()))
    except ValueError, TypeError, AttributeError:
        raise UserError(f"{path / INDEX_FILE} is damaged: choose another run_dir") from None
