"""The comparison page of several runs."""

from pathlib import Path
from typing import NamedTuple

from digits.checkpoint.run_directory import Row, RunDirectory
from digits.report import charts
from digits.report.conclusion import format_conclusion
from digits.report.intervals import format_with_interval
from digits.report.page import ReportFigure, write_page
from digits.report.results import Group, Results, Run, format_setting
from digits.report.results_table import RESULTS_FILE, write_csv
from digits.report.style import apply_style, truncate_text
from digits.scores import (
    SPLIT_PREFIXES,
    format_score,
    get_final_scores,
    get_final_split,
    is_accuracy_misleading,
    is_percentage,
    select_plotted_score,
)

Table = list[list[str]]  # The header, then the rows.
MAX_INLINE_KEYS = 3  # More differing keys than this get a separate table.
MAX_CURVES = 14


class Comparison(NamedTuple):
    runs: Table
    settings: Table  # The differing keys, if there are more than MAX_INLINE_KEYS.
    ranking: Table  # A row for each group.
    conclusion: list[str]


def compare_runs(directories: list[RunDirectory], page_path: Path) -> Comparison:
    """Write the page and results.csv beside it, and return the page's tables."""
    results = Results(directories)
    inline_keys, settings = results.differing_keys, []
    if len(inline_keys) > MAX_INLINE_KEYS:
        settings = [["Key", *(run.name for run in results.runs)]]
        settings += [[key, *_format_settings(results.runs, key)] for key in inline_keys]
        inline_keys = []
    comparison = Comparison(
        _build_run_table(results, inline_keys),
        settings,
        _build_ranking_table(results),
        format_conclusion(results),
    )
    write_page(
        page_path,
        [_draw_curves(results, page_path.stem)],
        title=f"{len(directories)} runs compared",
        tables=[comparison.ranking, comparison.runs],
        conclusion=comparison.conclusion,
        settings=comparison.settings,
    )
    write_csv(results, page_path.with_name(RESULTS_FILE))
    return comparison


def _draw_curves(results: Results, name: str) -> ReportFigure:
    # Exclude failed runs, as a diverged loss would compress the range of every other curve.
    histories = [
        (group.label, runs)
        for group in results.groups
        if (runs := [run.rows for run in group.runs if "error" not in run.summary])
    ]
    score = select_plotted_score(results.score_names)
    with apply_style():
        png = charts.draw_group_curves(dict(histories[:MAX_CURVES]), score)
    subject = "best configurations" if len(histories) > MAX_CURVES else "configurations"
    caption = (
        f"The mean curves of the {subject}, with a band over the seeds. "
        "A training loss includes any label smoothing or mixup."
    )
    return ReportFigure(name, caption, png)


def _build_ranking_table(results: Results) -> Table:
    def format_mean(group: Group, key: str) -> str:
        mean, std = group.compute_mean(key), group.compute_std(key)
        if mean is None:
            return ""
        if std is None:
            return format_score(key, mean)
        std_text = f"{100 * std:.2f}" if is_percentage(key) else f"{std:.2g}"
        return f"{format_score(key, mean)} ± {std_text}"

    def format_seed_count(group: Group) -> str:
        count, total = (
            max(len(group.get_values(prefix + score)) for prefix in SPLIT_PREFIXES.values()),
            len(group.runs),
        )
        return f"{count} of {total}" if count < total else str(count)

    groups, score = results.groups, results.ranking_score
    suffix = "(mean ± s.d.)" if score == "accuracy" else f"{score.replace('_', ' ')} (mean ± s.d.)"
    count_title = "Seeds x folds" if "data.fold" in results.differing_keys else "Seeds"
    durations = [group.compute_mean("train_seconds") for group in groups]
    return _build_table(
        {
            "Setting": [group.label for group in groups],
            count_title: list(map(format_seed_count, groups)),
            f"Validation {suffix}": [format_mean(group, f"val_{score}") for group in groups],
            f"Test {suffix}": [format_mean(group, f"test_{score}") for group in groups],
            "Time": [f"{seconds:.1f} s" if seconds else "" for seconds in durations],
        }
    )


def _build_run_table(results: Results, inline_keys: list[str]) -> Table:
    def format_column(key: str, template: str) -> list[str]:
        return [template.format(run.summary[key]) if key in run.summary else "" for run in runs]

    runs = results.runs
    columns = {
        "Run": [run.name for run in runs],
        **{key: _format_settings(runs, key) for key in inline_keys},
        "Parameters": format_column("parameters", "{:,}"),
        "Time": format_column("train_seconds", "{:.1f} s"),
    }
    if results.ranking_score == "accuracy":
        columns["Validation"] = format_column("val_accuracy", "{:.2%}")
        test_title = "Test accuracy (95% interval)"
    else:
        score = results.ranking_score
        others = [("test", name) for name in results.score_names if name != score]
        for split, name in [("validation", score), *(others if score == "loss" else [])]:
            title = f"{split.capitalize()} {name.replace('_', ' ')}"
            template = "{:.2%}" if is_percentage(name) else "{:.4g}"
            columns[title] = format_column(SPLIT_PREFIXES[split] + name, template)
        test_title = f"Test {score.replace('_', ' ')}"
    columns[test_title] = [_format_result(run.summary, results.ranking_score) for run in runs]
    return _build_table(columns)


def _build_table(columns: dict[str, list[str]]) -> Table:
    """Transpose `columns` to rows, omitting the empty columns."""
    filled = [[title, *cells] for title, cells in columns.items() if any(cells)]
    return [list(row) for row in zip(*filled, strict=True)]


def _format_settings(runs: list[Run], key: str) -> list[str]:
    return [truncate_text(format_setting(run.settings.get(key, "")), 60) for run in runs]


def _format_result(summary: Row, score: str) -> str:
    if "error" in summary:
        return f"failed: {truncate_text(summary['error'], 60)}"
    if not summary["finished"]:
        return "unfinished"
    if get_final_split(summary) != "test":
        return "no test split"
    if score == "accuracy":
        text = format_with_interval(summary["test_accuracy"], summary["test_count"])
        if is_accuracy_misleading(scores := get_final_scores(summary)):
            text += f", balanced {scores['balanced_accuracy']:.2%}"
    else:
        text = format_score(score, summary[f"test_{score}"])
    if overlap_count := summary.get("test_seen_in_training"):
        text += f", but {overlap_count:,} test images were trained on"
    return text
