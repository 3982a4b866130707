"""Figures drawn with matplotlib. Each `draw_` function returns a PNG, or None if it has no data."""

import itertools
import math
from typing import Any

import numpy as np

from digits.checkpoint.report_data import ReportData
from digits.checkpoint.run_directory import Row
from digits.report.intervals import compute_wilson_interval
from digits.report.plotting import Axes, Figure, colors, ticker
from digits.report.style import (
    BLUE,
    COLOURS,
    FIGURE_WIDTH,
    GREEN,
    GREY,
    ORANGE,
    render_png,
    truncate_text,
)
from digits.scores import format_score_name, is_percentage

MAX_POINTS = 400
MAX_CLASS_TICKS = 26
MAX_ANNOTATED_CLASSES = 16
MARKED_THRESHOLDS = (0.5, 0.9, 0.99)


def _extract_series(rows: list[Row], x_key: str, y_key: str) -> np.ndarray:
    """2 x N. More than MAX_POINTS rows are averaged in groups."""
    pairs = [(row[x_key], row[y_key]) for row in rows if y_key in row]
    points = np.array(pairs, float).reshape(-1, 2)
    if len(points) > MAX_POINTS:
        points = np.array([group.mean(0) for group in np.array_split(points, MAX_POINTS)])
    return points.T


def _format_axes(axes: Axes, score: str, x_key: str, zoom: bool) -> None:
    axes.set(xlabel=x_key.capitalize(), ylabel=format_score_name(score))
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=2))
    lines = [np.asarray(line.get_ydata()) for line in axes.lines]
    values = np.concatenate([[], *lines])
    if is_percentage(score):
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        # Exclude the first steps from the limits, as they would compress the remaining range.
        if zoom and score == "accuracy" and len(values) > 1:
            low = min(line[len(line) // 3 :].min() for line in lines if len(line))
            axes.set_ylim(max(0, low - (1 - low) * 1.5 - 0.005), 1 + (1 - low) * 0.05)
    elif len(values) and 0 < 8 * values.min() < values.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())


def draw_curves(rows: list[Row], second_score: str | None) -> bytes | None:
    """The loss and any `second_score`, by step and by epoch."""
    if not rows:
        return None
    figure = Figure((FIGURE_WIDTH, 6))
    figure.subplots_adjust(0.085, 0.09, 0.98, 0.91, 0.27, 0.33)
    stage_ends = [a for a, b in itertools.pairwise(rows) if a["stage"] != b["stage"]]
    scores = ["loss", second_score] if second_score else ["loss"]
    panels = itertools.product(("step", "epoch"), scores)
    for axes, (x_key, score) in zip(figure.subplots(2, len(scores)).flat, panels, strict=True):
        training = (score, "-") if x_key == "step" else (f"epoch_{score}", "o-")
        for (y_key, style), colour, label in [
            (training, BLUE, "Training"),
            ((f"val_{score}", "s--"), ORANGE, "Validation"),
            ((f"test_{score}", "^:"), GREEN, "Test"),
        ]:
            if (points := _extract_series(rows, x_key, y_key)).size:
                axes.plot(*points, style, color=colour, label=label, linewidth=1.3, markersize=4)
        _format_axes(axes, score, x_key, zoom=x_key == "step")
        for row in stage_ends:
            axes.axvline(row[x_key], color=GREY, linewidth=0.8, linestyle=":")
            text, transform = f"stage {row['stage'] + 2} →", axes.get_xaxis_transform()
            axes.text(row[x_key], 1.01, text, color=GREY, size=9, transform=transform)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="upper center", ncols=3)
    return render_png(figure)


def draw_group_curves(groups: dict[str, list[list[Row]]], second_score: str | None) -> bytes:
    """One mean curve for each group of runs, of the training loss and any `second_score`."""
    histories = [rows for runs in groups.values() for rows in runs]
    panels = [("loss", "loss", "Training")]
    if second_score:
        validation_key = f"val_{second_score}"
        if all(sum(validation_key in row for row in rows) > 1 for rows in histories):
            panels.append((validation_key, second_score, "Validation"))
        elif any(second_score in row for rows in histories for row in rows):
            panels.append((second_score, second_score, "Training"))
    legend_height = 0.22 * math.ceil(len(groups) / 2) + 0.2
    height = 3.4 + legend_height
    figure = Figure((FIGURE_WIDTH, height))
    figure.subplots_adjust(0.085, 0.55 / height, 0.98, 3.1 / height, 0.27)
    for index, (y_key, score, split) in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), index)
        styles = itertools.cycle(itertools.product(["-", "--"], COLOURS))
        for runs, (style, colour) in zip(groups.values(), styles, strict=False):
            x, values = _align_series([_extract_series(rows, "epoch", y_key) for rows in runs])
            axes.plot(x, np.nanmean(values, 0), style, color=colour, linewidth=1.2)
            if len(runs) > 1 and len(x):
                low, high = np.nanmin(values, 0), np.nanmax(values, 0)
                axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        _format_axes(axes, score, "epoch", zoom=split == "Training")
        axes.set_title(f"{split} {score.replace('_', ' ')}")
    labels = [truncate_text(label, 60) for label in groups]
    figure.legend(figure.axes[0].lines, labels, loc="upper center", ncols=2)
    return render_png(figure)


def _align_series(series: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate every series at the longest one's x values, with NaN after its own end."""
    x = max((points[0] for points in series), key=lambda x: x.max(initial=0))
    values = [np.interp(x, points[0], points[1], right=np.nan) for points in series if points.size]
    return x, np.array(values or [x])


def _select_class_ticks(data: ReportData) -> tuple[list[int], list[str], dict[str, Any]]:
    """The ticks' class indices, their names, and the text options that rotate long names."""
    class_names = data.class_names
    indices = list(range(0, len(class_names), 1 + len(class_names) // (MAX_CLASS_TICKS + 1)))
    names = [truncate_text(class_names[index], 11) for index in indices]
    rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    return indices, names, rotation if max(map(len, names)) > 2 else {}


def draw_confusion(data: ReportData) -> bytes | None:
    counts = data.confusion
    if not counts.size:
        return None
    indices, names, rotation = _select_class_ticks(data)
    figure, margin = Figure((5.4, 5.4)), 0.22 if rotation else 0.11
    axes = figure.add_axes((margin, margin, 0.93 - margin, 0.93 - margin))
    # On a linear scale the off-diagonal counts would all be nearly white.
    norm = colors.LogNorm(0.5, max(counts.max(), 1))
    axes.imshow(np.ma.masked_equal(counts, 0), "Blues", norm=norm, interpolation="nearest")
    if len(counts) <= MAX_ANNOTATED_CLASSES:
        size = min(9, 90 / len(counts))
        for true, predicted in np.argwhere(counts).tolist():
            count = counts[true, predicted]
            colour = "white" if norm(count) > 0.6 else "black"
            axes.text(predicted, true, count, ha="center", va="center", color=colour, size=size)
    axes.set(xlabel="Predicted", ylabel="True", title="Confusion matrix (logarithmic shading)")
    axes.set_xticks(indices, names, **rotation)
    axes.set_yticks(indices, names)
    axes.tick_params(length=0)
    axes.spines[:].set(visible=True, color="#cccccc")
    return render_png(figure)


def draw_class_accuracy(data: ReportData) -> bytes | None:
    present = np.flatnonzero(data.class_counts[:, 1])
    if not len(present):
        return None
    correct, totals = data.class_counts[present].T
    accuracies = correct / totals
    low, high = np.array(list(map(compute_wilson_interval, accuracies, totals, strict=True))).T
    indices, names, rotation = _select_class_ticks(data)
    figure, margin = Figure((5.4, 5.4)), 0.22 if rotation else 0.11
    axes = figure.add_axes((0.17, margin, 0.8, 0.93 - margin))
    overall = correct.sum() / totals.sum()
    axes.axhline(overall, color=GREY, linestyle="--", linewidth=1, label=f"All: {overall:.2%}")
    axes.vlines(present, low, high, BLUE, linewidth=1.3)
    axes.plot(present, accuracies, "o", color=BLUE)
    score = "Accuracy" if len(data.confusion) else "Recall"
    axes.set(xlabel="Class", ylabel=score, title=f"{score} by class, with 95% intervals")
    axes.set_xticks(indices, names, **rotation)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(axis="y")
    axes.legend(loc="lower left")
    return render_png(figure)


def draw_coverage(data: ReportData) -> bytes | None:
    if not len(data.coverage):
        return None
    thresholds, accepted, error = data.coverage.T
    figure = Figure((FIGURE_WIDTH, 3.2))
    axes = figure.add_axes((0.085, 0.17, 0.895, 0.73))
    axes.plot(accepted, error, color=BLUE, linewidth=1.5)
    for threshold in MARKED_THRESHOLDS:
        if len(indices := np.flatnonzero(thresholds >= threshold)):
            point = accepted[indices[0]], error[indices[0]]
            label = f"{threshold:.0%} or more: {point[0]:.1%} accepted, {point[1]:.2%} wrong"
            axes.plot(*point, "o", label=label)
    axes.set(
        xlabel=f"Fraction of {data.split_name} images accepted", ylabel="Error rate", xlim=(0, 1.01)
    )
    top = max(1.05 * error.max(), 0.01)
    axes.set_ylim(-0.02 * top, top)
    axes.set_title("Error against coverage")
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(axis="y")
    if len(axes.lines) > 1:
        axes.legend(loc="best", title="Confidence", alignment="left")
    return render_png(figure)
