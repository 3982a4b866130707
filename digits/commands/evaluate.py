"""digits evaluate"""

from json import dumps
from pathlib import Path
from typing import Any

from digits.decoding import format_symbol
from digits.inference.error_table import ErrorTable
from digits.inference.predictor import Predictor
from digits.inference.scoring import Evaluation, score_predictor
from digits.report.intervals import format_with_interval
from digits.scores import format_score
from digits.terminal import escape_control_characters

MAX_PRINTED_CLASSES = 40  # With more, only --json gives the confusion matrix.
MAX_LISTED_CLASSES, WORST_CLASS_COUNT = 100, 20  # With more classes, only the worst are listed.


def run_command(
    models: list[Path],
    data: str | None,
    json: bool,
    ignore: str,
    errors: Path | None,
    batch_size: int | None,
    device: str,
    trust_code: bool,
) -> None:
    table = ErrorTable(errors, [Path(data)] if data else []) if errors else None
    evaluation = score_predictor(
        Predictor(models, trust_code, None, batch_size, device), data, ignore, table
    )
    if json:
        print(dumps(evaluation.results))
        return
    _print_scores(evaluation)
    if "thresholds" in evaluation.results:
        print("\nconfidence  accepted  wrong among those")
        for row in evaluation.results["thresholds"]:
            print("{confidence:>9.0%}+ {accepted:>9.2%} {error:>18.2%}".format(**row))
    if (
        "per_class" in evaluation.results
        and len(evaluation.results["classes"]) > MAX_LISTED_CLASSES
    ):
        _print_worst_classes(evaluation.results["per_class"])
    elif "per_class" in evaluation.results:
        _print_class_table(evaluation.results)


def _print_scores(evaluation: Evaluation) -> None:
    results, metrics, origin = evaluation
    scores, count = metrics.compute_headline(), metrics.count
    names = sorted(scores, key=lambda name: (name != "accuracy", name == "loss"))
    parts = [f"{name.replace('_', ' ')} {format_score(name, scores[name])}" for name in names]
    if "accuracy" in scores:
        parts[0] = (
            f"{metrics.task.accuracy_title} {format_with_interval(scores['accuracy'], count)}"
        )
    parts[0] += f" on {count:,} images"
    if results["unreadable"]:
        effect = "count as wrong" if "accuracy" in scores else "are not scored"
        parts.insert(1, f"of which {results['unreadable']:,} unreadable {effect}")
    print(escape_control_characters(", ".join(parts)))
    print(f"data: {escape_control_characters(origin)}")


def _print_worst_classes(per_class: dict[str, float]) -> None:
    print(f"\nthe lowest recall among the {len(per_class):,} classes scored (--json gives all)")
    for name in sorted(per_class, key=per_class.__getitem__)[:WORST_CLASS_COUNT]:
        print(f"{per_class[name]:>9.2%}  {escape_control_characters(format_symbol(name))}")


def _print_class_table(results: dict[str, Any]) -> None:
    classes = results["classes"]
    per_class = results["per_class"]
    confusion = results.get("confusion")
    names = [escape_control_characters(format_symbol(name)) for name in classes]
    columns = names if confusion and len(names) <= MAX_PRINTED_CLASSES else []
    name_width, count_width = max(4, *map(len, names)), len(str(max(map(max, confusion or [[0]]))))
    widths = [max(len(name), count_width) + 1 for name in columns]

    def print_row(name: str, score: str, cells: list[str]) -> None:
        print(
            f"{name:{name_width}} {score:>9}  ",
            *map(str.rjust, cells, widths, strict=False),
            sep="",
        )

    print("\n" + " " * (name_width + 13) + "predicted" if columns else "")
    print_row("true", "accuracy" if confusion else "recall", columns)
    for index, (name, title) in enumerate(zip(classes, names, strict=True)):
        cells = [str(count or ".") for count in confusion[index]] if confusion else []
        print_row(title, f"{per_class[name]:.2%}" if name in per_class else "", cells)
