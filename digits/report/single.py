"""The report of one run."""

from pathlib import Path

from digits.checkpoint.report_data import ReportData
from digits.checkpoint.run_directory import Row, RunDirectory
from digits.config.keys import flatten_keys
from digits.config.path_redaction import redact_paths
from digits.report import charts, grids, many_classes
from digits.report.intervals import format_with_interval
from digits.report.page import ReportFigure, write_page
from digits.report.style import apply_style
from digits.scores import format_score, format_score_name, get_final_results, select_plotted_score


def draw_report(directory: RunDirectory, data: ReportData, output_directory: Path) -> Path:
    """Write the page and its figures in `output_directory`, and return the page's path."""
    rows, config = directory.read_rows(), directory.read_config()
    with apply_style():
        figures = _draw_figures(data, rows, config)
    page_path = output_directory / directory.report_file.name
    write_page(
        page_path,
        figures,
        overwrite=output_directory.resolve() == directory.path.resolve(),
        title=directory.path.resolve().name,
        overview=_build_overview(directory.read_summary(), rows, data),
        settings=[("Key", "Value"), *flatten_keys(redact_paths(config)).items()],
    )
    return page_path


def _draw_figures(data: ReportData, rows: list[Row], config: Row) -> list[ReportFigure]:
    score = select_plotted_score(data.scores)
    curves = f"Loss and {score.replace('_', ' ')}" if score else "Loss"
    curves += ". Each training value is the mean since the previous point"
    if config.get("label_smoothing"):
        curves += "; the training loss includes label smoothing"
    if config.get("loss", {}).get("name", "cross_entropy") != "cross_entropy":
        curves += "; the training loss is loss.name, and the others are the task's default loss"
    split = str(data.split_name)
    confusion = f"{split.capitalize()} set counts by true and predicted class."
    if "" in data.classes.tolist():
        confusion += ' The class "none" counts insertions and deletions.'
    per_class = "The fraction of each class's occurrences that were predicted."
    draw_confusion, draw_classes = charts.draw_confusion, charts.draw_class_accuracy
    if len(data.classes) > many_classes.MAX_PLOTTED_CLASSES:
        draw_classes = many_classes.draw_recall_histogram
        if len(data.confused_pairs) or not data.confusion.size:
            confusion = f"The most frequent mistakes on the {split} set."
            draw_confusion = many_classes.draw_confused_pairs
    coverage = "The predictions above a confidence threshold: their fraction and their error rate."
    mistakes, predictions = (
        f"The {split} images with the highest loss.",
        f"A sample of the {split} set.",
    )
    if data.has_accuracy:
        mistakes = f"The worst mistakes on the {split} set."
        predictions += " A cross and a frame mark a mistake."
    learning = f"Predictions for the same {split} images during training."
    return [
        ReportFigure("curves", f"{curves}.", charts.draw_curves(rows, score)),
        ReportFigure("confusion", confusion, draw_confusion(data), is_wide=False),
        ReportFigure("per-class", per_class, draw_classes(data), is_wide=False),
        ReportFigure("coverage", coverage, charts.draw_coverage(data)),
        ReportFigure("mistakes", mistakes, grids.draw_mistakes(data)),
        ReportFigure("predictions", predictions, grids.draw_predictions(data)),
        ReportFigure("samples", "A sample of the training set.", grids.draw_samples(data)),
        ReportFigure("learning", learning, grids.draw_learning_animation(data, rows)),
    ]


def _build_overview(summary: Row, rows: list[Row], data: ReportData) -> dict[str, str]:
    correct, _, unreadable = data.counts
    total, overview = data.counts.sum(), {}
    split = str(data.split_name)
    if data.has_accuracy:
        title = f"{split.capitalize()} {data.accuracy_title} (95% interval)"
        overview[title] = format_with_interval(correct / total, total)
    for name, value in data.scores.items():
        if name != "accuracy":
            overview[f"{format_score_name(name)} ({split})"] = format_score(name, value)
    if not summary["finished"]:
        overview["State"] = "unfinished"
    if unreadable:
        treatment = "counted as wrong" if data.has_accuracy else "not evaluated"
        overview[f"Unreadable, {treatment}"] = f"{unreadable:,}"
    if overlap_count := get_final_results(summary).get("seen_in_training"):
        overview[f"{split.capitalize()} images also in training"] = f"{overlap_count:,}"
    if rows:
        overview["Steps"] = f"{summary.get('steps', rows[-1]['step']):,}"
        overview["Time"] = f"{summary.get('train_seconds', rows[-1]['seconds']):.1f} s"
    if summary.keys() >= {"parameters", "world_size", "device", "precision"}:
        overview["Parameters"] = f"{summary['parameters']:,}"
        hardware = "{world_size} \N{MULTIPLICATION SIGN} {device}, {precision}"
        overview["Hardware"] = hardware.format(**summary)
    return overview
