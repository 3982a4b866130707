"""Figures in place of those with a row for each class, when there are too many to read."""

import numpy as np

from digits.checkpoint.report_data import ReportData
from digits.report.plotting import Figure, ticker
from digits.report.style import BLUE, render_png, truncate_text

MAX_PLOTTED_CLASSES, PAIR_COUNT = 100, 20


def draw_confused_pairs(data: ReportData) -> bytes | None:
    if not (pairs := data.confused_pairs[:PAIR_COUNT].tolist()):
        return None
    names = data.class_names
    labels = [" → ".join(truncate_text(names[n], 15) for n in pair[:2]) for pair in pairs]
    figure = Figure((5.4, 5.4))
    axes = figure.add_axes((0.52, 0.11, 0.44, 0.82))
    axes.barh(range(len(pairs)), [count for *_, count in pairs], color=BLUE)
    axes.set_yticks(range(len(pairs)), labels, size=9)
    axes.set(xlabel="Images", title="True → predicted", ylim=(PAIR_COUNT - 0.5, -0.5))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    return render_png(figure)


def draw_recall_histogram(data: ReportData) -> bytes | None:
    correct, totals = data.class_counts[data.class_counts[:, 1] > 0].T
    if not len(totals):
        return None
    figure = Figure((5.4, 5.4))
    axes = figure.add_axes((0.17, 0.11, 0.8, 0.82))
    axes.hist(correct / totals, np.linspace(0, 1, 21).tolist(), color=BLUE, rwidth=0.9)
    axes.set(xlabel="Recall", ylabel="Classes", title=f"Recall of {len(totals):,} classes")
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(axis="y")
    return render_png(figure)
