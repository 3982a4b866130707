"""The results of several runs, grouped by configuration and ranked."""

import math
import os
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from digits.checkpoint.run_directory import Row, RunDirectory
from digits.config.keys import find_differences, flatten_keys
from digits.config.migration import load_stored_config
from digits.config.path_redaction import redact_paths
from digits.errors import UserError
from digits.report.provenance import find_version_differences
from digits.scores import get_final_scores, get_score_sign

# Runs that differ only in settings with these prefixes form one group.
UNGROUPED_KEYS = (
    "seed",
    "prune",
    "data.fold=",
    "wandb.",
    "checkpoints.",
    "log_every",
    "stop_at_step",
)
# So do runs that differ in these keys, unless a seed was run with several of their values.
EXECUTION_KEYS = (
    *("threads", "device", "capture", "cuda_graph", "compile", "profile", "eval_batch_size"),
    *("data.stream", "data.workers", "test_every_epoch", "deterministic"),
)
MAX_LABEL_KEYS, MAX_LABEL_LENGTH = 3, 80


@dataclass(frozen=True)
class Run:
    name: str
    directory: RunDirectory
    summary: Row  # Includes the `val_*` scores of the tested weights.
    rows: list[Row]
    settings: dict[str, object]  # Its values of the differing keys. Empty if it never started.

    @property
    def replicate(self) -> tuple[object, object]:
        return self.settings.get("seed"), self.settings.get("data.fold")


@dataclass(frozen=True)
class Group:
    """The runs of one configuration."""

    settings: dict[str, object]
    runs: list[Run]
    label: str = ""

    def get_values(self, key: str) -> list[float]:
        """One finite value for each seed and fold that ran to its end. A repeat is no sample."""
        by_replicate = {
            run.replicate: run.summary[key]
            for run in self.runs
            if run.summary["finished"] and not run.summary.get("pruned")
            if math.isfinite(run.summary.get(key, math.nan))
        }
        return list(by_replicate.values())

    def compute_mean(self, key: str) -> float | None:
        return statistics.mean(values) if (values := self.get_values(key)) else None

    def compute_std(self, key: str) -> float | None:
        return statistics.stdev(values) if len(values := self.get_values(key)) > 1 else None


class Results:
    def __init__(self, directories: list[RunDirectory]) -> None:
        names = _derive_run_names([directory.path.resolve() for directory in directories])
        by_name = dict(zip(names, directories, strict=True))
        summaries = {name: directory.read_summary() for name, directory in by_name.items()}
        configs = {name: _load_config(run) for name, run in by_name.items() if run.is_run()}
        differences = _find_config_differences(configs)
        differences |= find_version_differences(configs, summaries)
        self.configs, self.differing_keys, self.runs = configs, list(differences), []
        for name, directory in by_name.items():
            settings = {key: values[name] for key, values in differences.items() if name in values}
            rows, summary = directory.read_rows(), summaries[name]
            summary |= _get_validation_scores(rows, summary, configs.get(name, {}))
            self.runs.append(Run(name, directory, summary, rows, settings))

        started = [run for run in self.runs if run.name in configs]
        finished = [run for run in started if run.summary["finished"]]
        scores = [_list_score_names(run) for run in finished or started if run.rows or finished]
        self.score_names = list(dict.fromkeys(name for names in scores for name in names))
        default_score = "accuracy" if all("accuracy" in names for names in scores) else "loss"
        monitors = {_get_monitor(config, default_score) for config in configs.values()}
        monitor = monitors.pop() if len(monitors) == 1 else _get_monitor({}, default_score)
        self.ranking_score, self._ranking_sign = monitor
        self.tasks = {str(configs[run.name].get("model", {}).get("task")) for run in finished}
        is_validated = any(f"val_{self.ranking_score}" in run.summary for run in finished)
        self.split = "validation" if is_validated else "test"
        self.ranking_key = f"{'val' if is_validated else 'test'}_{self.ranking_score}"
        self.groups = sorted(_label_groups(_group_runs(started)), key=self.get_sort_key)

    def get_sort_key(self, group: Group) -> float:
        """Ascending from the best group. Different tasks' scores give no order."""
        mean = group.compute_mean(self.ranking_key)
        if mean is None or len(self.tasks) > 1:
            return math.inf
        return -self._ranking_sign * mean


def _load_config(directory: RunDirectory) -> Row:
    """The config in the current schema, so that keys that an older run lacks do not differ."""
    tree = directory.read_config()
    with suppress(UserError, ValueError, KeyError):
        return load_stored_config(tree).model_dump()
    return tree


def _find_config_differences(configs: dict[str, Row]) -> dict[str, Row]:
    """Each differing key's value by run name, for the runs to which the key applies."""
    flattened = {name: flatten_keys(config) for name, config in configs.items()}
    differences = {}
    for key in find_differences(*configs.values()):
        # A section's `name` determines its keys: optimizer.name=sgd has no optimizer.beta2.
        kind_key = f"{key.partition('.')[0]}.name"
        kinds = {config.get(kind_key) for config in flattened.values() if key in config}
        names = [n for n in configs if flattened[n].get(kind_key) in kinds or ".args" in key]
        values = [flattened[name].get(key) for name in names]
        if key != "run_dir" and any(value != values[0] for value in values):
            differences[key] = dict(zip(names, _redact_distinctly(values), strict=True))
    return differences


def _redact_distinctly(values: list[object]) -> list[object]:
    """Number the values that only their redacted paths tell apart, as in `.../scans (2)`."""
    redacted, variants = redact_paths(values), defaultdict[str, list[object]](list)
    for short, value in zip(redacted, values, strict=True):
        if value not in variants[repr(short)]:
            variants[repr(short)].append(value)
    return [
        f"{format_setting(short)} ({same.index(value) + 1})" if len(same) > 1 else short
        for short, value in zip(redacted, values, strict=True)
        for same in [variants[repr(short)]]
    ]


def _list_score_names(run: Run) -> list[str]:
    """An unfinished run's rows do not distinguish its other scores from callbacks' values."""
    if run.summary["finished"]:
        return list(get_final_scores(run.summary))
    return [name for name in ("loss", "accuracy") if name in run.rows[-1]]


def _get_monitor(config: Row, default_score: str) -> tuple[str, int]:
    """The score that selects the best, and its sign."""
    name = config.get("monitor") or default_score
    return name, get_score_sign(name, config.get("monitor_mode", "auto"))


def _get_validation_scores(rows: list[Row], summary: Row, config: Row) -> Row:
    """The `val_*` scores of the tested weights: the last ones or, with `patience`, the best."""
    if not (rows := [row for row in rows if "val_loss" in row or "val_accuracy" in row]):
        return {}
    row = rows[-1]
    if config.get("patience"):
        name, sign = _get_monitor(config, "accuracy" if "val_accuracy" in row else "loss")
        scored = (each for each in rows if f"val_{name}" in each)
        row = max(
            scored, key=lambda r: (sign * r[f"val_{name}"], -r.get("val_loss", 0)), default=row
        )
    keys = [f"val_{name}" for name in ("loss", "accuracy", *get_final_scores(summary))]
    return {key: row[key] for key in keys if key in row}


def _group_runs(runs: list[Run]) -> list[Group]:
    def group_ignoring(prefixes: tuple[str, ...]) -> list[Group]:
        groups: dict[str, Group] = {}
        for run in runs:
            settings = {k: v for k, v in run.settings.items() if not f"{k}=".startswith(prefixes)}
            groups.setdefault(repr(settings), Group(settings, [])).runs.append(run)
        return list(groups.values())

    def count_replicates(groups: list[Group]) -> int:
        return sum(len({run.replicate for run in group.runs}) for group in groups)

    fine, coarse = group_ignoring(UNGROUPED_KEYS), group_ignoring(UNGROUPED_KEYS + EXECUTION_KEYS)
    return coarse if count_replicates(coarse) == count_replicates(fine) else fine


def _label_groups(groups: list[Group]) -> list[Group]:
    """If over MAX_LABEL_KEYS keys differ, a label omits those that have their most common value."""
    if len(groups) == 1:
        return [replace(groups[0], label="all runs")]
    modes = {
        key: statistics.mode(repr(group.settings[key]) for group in groups if key in group.settings)
        for key in {key for group in groups for key in group.settings}
    }
    labels = [
        " ".join(
            f"{key}={format_setting(value)}"
            for key, value in group.settings.items()
            if len(modes) <= MAX_LABEL_KEYS or repr(value) != modes[key]
        )
        for group in groups
    ]
    labelled = []
    for group, label in zip(groups, labels, strict=True):
        if not (0 < len(label) <= MAX_LABEL_LENGTH and labels.count(label) == 1):
            label = f"that of run {group.runs[0].name}"
        labelled.append(replace(group, label=label))
    return labelled


def format_setting(value: object) -> str:
    if isinstance(value, list):  # A convolution or a stage is abbreviated to its first value.
        items = [next(iter(item.values())) if isinstance(item, dict) else item for item in value]
        return f"[{','.join(map(str, items))}]"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _derive_run_names(paths: list[Path]) -> list[str]:
    """Name each run by the fewest trailing path components that make all names unique."""
    root = os.path.commonpath([path.parent for path in paths])
    components = [path.relative_to(root).parts for path in paths]
    for depth in range(1, max(map(len, components)) + 1):
        names = ["/".join(parts[-depth:]) for parts in components]
        if len(set(names)) == len(names):
            break
    return names
