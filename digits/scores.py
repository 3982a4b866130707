"""Selecting and formatting scores by name, for any task."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from digits.errors import UserError

SPLIT_PREFIXES = {"validation": "val_", "test": "test_"}
COUNT_NAMES = ("count", "seen_in_training")
MAX_BALANCE_GAP = 0.01  # Between accuracy and balanced accuracy, beyond which both are shown.


def select_plotted_score(names: Collection[str]) -> str | None:
    """The score to plot beside the loss: accuracy, or else the first other score in `names`."""
    if "accuracy" in names:
        return "accuracy"
    return next((name for name in names if name != "loss"), None)


def is_percentage(name: str) -> bool:
    return name.endswith(("accuracy", "error_rate", "_f1", "_precision"))


def get_score_sign(name: str, mode: str = "auto") -> int:
    """1 if a higher value is better, and -1 if a lower one is. `mode` is `monitor_mode`."""
    is_higher_better = is_percentage(name) and not name.endswith("error_rate")
    return 1 if mode == "max" or (mode == "auto" and is_higher_better) else -1


def check_monitor(name: str, mode: str, score_names: Collection[str]) -> None:
    if name not in score_names:
        raise UserError(f"monitor={name} is not among this task's scores: {', '.join(score_names)}")
    if mode == "auto" and not (name == "loss" or is_percentage(name)):
        raise UserError(f"monitor={name} needs monitor_mode=min or monitor_mode=max")


def format_score(name: str, value: float) -> str:
    if is_percentage(name):
        return f"{value:.2%}"
    return f"{value:.4f}" if name == "loss" and value < 10 else f"{value:.4g}"


def get_final_split(summary: Mapping[str, Any]) -> str:
    """The split on which a finished run was scored."""
    return "validation" if "val_count" in summary else "test"


def get_final_results(summary: Mapping[str, Any]) -> dict[str, Any]:
    """That split's scores and COUNT_NAMES in `summary`, without their prefix."""
    prefix = SPLIT_PREFIXES[get_final_split(summary)]
    return {key.removeprefix(prefix): v for key, v in summary.items() if key.startswith(prefix)}


def get_final_scores(summary: Mapping[str, Any]) -> dict[str, float]:
    results = get_final_results(summary).items()
    return {n: v for n, v in results if n not in COUNT_NAMES and isinstance(v, int | float)}


def format_final_score(summary: Mapping[str, Any]) -> str:
    """A finished run's main score, and any other that is monitored or that qualifies it."""
    scores = get_final_scores(summary)
    name = "accuracy" if "accuracy" in scores else "loss"
    names = [name, "balanced_accuracy"] if is_accuracy_misleading(scores) else [name]
    if (monitor := summary.get("monitor")) in scores and monitor not in names:
        names.append(str(monitor))
    parts = (f"{each.replace('_', ' ')} {format_score(each, scores[each])}" for each in names)
    return f"{get_final_split(summary)} {', '.join(parts)}"


def is_accuracy_misleading(scores: Mapping[str, float]) -> bool:
    return (
        abs(scores.get("balanced_accuracy", math.nan) - scores.get("accuracy", 0)) > MAX_BALANCE_GAP
    )


def format_score_name(name: str) -> str:
    """A task's one-word name keeps its case, as it is usually an abbreviation such as `mae`."""
    if "_" in name or name in ("loss", "accuracy"):
        return name.replace("_", " ").capitalize()
    return name
