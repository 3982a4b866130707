"""Which configuration is the best, and whether its margin is significant."""

import math

from digits.report.provenance import have_different_images
from digits.report.results import Group, Results
from digits.terminal import format_truncated_list

SIGNIFICANCE_LEVEL = 0.05


def format_conclusion(results: Results) -> list[str]:
    """Sentences that name the best group, and state whether its margin is significant."""
    if len(results.tasks) > 1:
        tasks = format_truncated_list(sorted(results.tasks), 3)
        return [f"These runs differ in model.task ({tasks}), so they are not ranked."]
    ranked = [group for group in results.groups if group.get_values(results.ranking_key)]
    if len(ranked) < 2:
        return []
    best, *others = ranked
    summaries = {run.name: run.summary for group in ranked for run in group.runs}
    finished = ([run for run in group.runs if run.summary["finished"]] for group in ranked)
    folds = {frozenset(run.settings.get("data.fold") for run in runs) for runs in finished}
    if len(folds) > 1 or have_different_images(results.configs, summaries, results.split):
        lines = [f"These runs had different {results.split} images, so none is named the best."]
    else:
        statistic = f"mean {results.split}" if len(best.runs) > 1 else results.split
        lines = [
            f"Best by {statistic} {results.ranking_score.replace('_', ' ')}: {best.label}.",
            _describe_significance(best, others, results.ranking_key),
        ]
    if unranked := [
        group.label
        for group in results.groups
        if group.get_values(f"test_{results.ranking_score}") and group not in ranked
    ]:
        lines.append(f"Not ranked (no validation set): {format_truncated_list(unranked, 3)}.")
    if results.split == "test":
        lines.append("To choose by the test set flatters the winner: add data.validation=0.1.")
    return lines


def _describe_significance(best: Group, others: list[Group], key: str) -> str:
    repeated = [group for group in others if group.compute_std(key) is not None]
    if best.compute_std(key) is None or others[0] not in repeated:
        return "One seed is too few for a significance test: add seed=1,2,3 to a --multirun."
    if tied := [group.label for group in repeated if _is_within_noise(best, group, key)]:
        return f"It is within noise of {format_truncated_list(tied, 3)}."
    if single_seed := [group.label for group in others if group not in repeated]:
        return f"One seed is too few to compare it with {format_truncated_list(single_seed, 3)}."
    return "Its margin exceeds the noise between seeds."


def _is_within_noise(first: Group, second: Group, key: str) -> bool:
    """Whether Welch's t-test finds no significant difference. Each group needs two seeds."""
    from scipy.stats import ttest_ind_from_stats  # A slow import.

    # `ttest_ind` would warn of a sample whose values are all equal.
    first_statistics, second_statistics = (
        (group.compute_mean(key), group.compute_std(key), len(group.get_values(key)))
        for group in (first, second)
    )
    _, p_value = ttest_ind_from_stats(*first_statistics, *second_statistics, equal_var=False)
    return math.isnan(p_value) or bool(p_value > SIGNIFICANCE_LEVEL)  # NaN if all values are equal.
