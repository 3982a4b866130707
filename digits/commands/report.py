"""digits report"""

import re
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from digits.checkpoint.report_data import ReportData
from digits.checkpoint.run_directory import RunDirectory
from digits.errors import UserError
from digits.report.comparison import compare_runs
from digits.report.results_table import RESULTS_FILE
from digits.report.single import draw_report
from digits.terminal import escape_control_characters

COMPARISON_FILE = "comparison.html"


def run_command(runs: list[Path], out: Path | None, trust_code: bool) -> None:
    directories = _deduplicate_runs([found for path in runs for found in find_runs(path)])
    if len(directories) == 1:
        _print_lines(_report_run(directories[0], out or directories[0].path, trust_code))
        return
    page_path = (out or (runs[0] if len(runs) == 1 else Path())) / COMPARISON_FILE
    comparison = compare_runs(directories, page_path)
    print_tables(comparison.runs, comparison.settings)
    if 1 < len(comparison.ranking) < len(comparison.runs):  # Some group has several runs.
        print_tables(comparison.ranking)
    _print_lines(*comparison.conclusion, page_path)


def _report_run(directory: RunDirectory, output_directory: Path, trust_code: bool) -> Path:
    if not directory.is_run():
        cause = directory.read_summary()["error"]
        raise UserError(f"{directory.path} failed before training started: {cause}")
    if RunDirectory(output_directory).is_run() and not output_directory.samefile(directory.path):
        raise UserError(f"{output_directory} is another run's directory: choose another --out")
    data = directory.read_report_data() or _collect_report_data(directory, trust_code)
    return draw_report(directory, data, output_directory)


def print_sweep_comparison(path: Path, trials: list[Path]) -> None:
    """Compare a sweep's `trials`, and any that an earlier grid left in `path`."""
    numbered = sorted(path.glob("[0-9]*/"), key=lambda trial: (len(trial.name), trial.name))
    directories = _deduplicate_runs([RunDirectory(trial) for trial in [*trials, *numbered]])
    if directories := list(filter(_is_run_or_failure, directories)):
        comparison = compare_runs(directories, path / COMPARISON_FILE)
        print()
        print_tables(comparison.ranking)
        _print_lines(*comparison.conclusion, f"see {path / COMPARISON_FILE} and {RESULTS_FILE}")


def _print_lines(*lines: object) -> None:
    print(*map(escape_control_characters, lines), sep="\n")


def print_tables(*tables: list[list[str]]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 1000
    for header, *rows in filter(None, tables):
        columns = (Column(escape_control_characters(title), overflow="fold") for title in header)
        table = Table(*columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(escape_control_characters, row))
        console.print(table, "")


def find_runs(path: Path) -> list[RunDirectory]:
    """The run at `path`, or the runs up to two levels below it, in natural order (2 before 10)."""
    if _is_run_or_failure(RunDirectory(path)):
        return [RunDirectory(path)]
    children = [*path.glob("*/"), *path.glob("*/*/")]
    children.sort(key=lambda child: re.sub(r"\d+", lambda match: match[0].zfill(12), str(child)))
    candidates = [RunDirectory(c) for c in children if not RunDirectory(c.parent).is_run()]
    if not (directories := list(filter(_is_run_or_failure, candidates))):
        raise UserError(f"{path} is not a run directory, and contains none")
    return directories


def _is_run_or_failure(directory: RunDirectory) -> bool:
    return directory.is_run() or directory.failure_file.exists()


def _deduplicate_runs(directories: list[RunDirectory]) -> list[RunDirectory]:
    return list({directory.path.resolve(): directory for directory in directories}.values())


def _collect_report_data(directory: RunDirectory, trust_code: bool) -> ReportData:
    """An unfinished run has no report data, so evaluate its newest checkpoint. This needs torch."""
    from digits.checkpoint.run_data import create_training_loader, load_evaluation_splits
    from digits.inference.predictor import Predictor
    from digits.inference.report_data import collect_report_data
    from digits.inference.scoring import evaluate_split

    predictor = Predictor([directory.path], trust_code)
    metadata, task = predictor.metadata, predictor.task
    splits = load_evaluation_splits(metadata, task, trust_code)
    loader = create_training_loader(metadata, splits.train.dataset, predictor.device)
    metrics = evaluate_split(predictor, task, splits.final)
    model = predictor.create_batched_model(task)
    return collect_report_data(model, predictor.spec, loader, splits, metrics)
