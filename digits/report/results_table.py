"""results.csv: one row for each run of a comparison."""

import codecs
import csv
import io
import math
from pathlib import Path

from digits.checkpoint.run_directory import Row
from digits.outputs import write_output
from digits.report.results import Group, Results
from digits.terminal import escape_csv_formula, log_warning

RESULTS_FILE = "results.csv"
LEADING_COLUMNS = ["run", "state", "rank"]
# These columns keep their positions for every task. Those of other scores follow them.
FIXED_COLUMNS = [
    *("val_accuracy", "test_accuracy", "test_loss", "train_seconds"),
    *("val_accuracy_mean", "val_accuracy_std", "test_accuracy_mean", "test_accuracy_std", "error"),
]


def write_csv(results: Results, path: Path) -> None:
    """Write a row for each run, with its group's rank, mean and standard deviation."""
    signature = ",".join(LEADING_COLUMNS).encode()
    content = path.read_bytes() if path.exists() else signature
    if not content.removeprefix(codecs.BOM_UTF8).startswith(signature):
        log_warning(f"{path} is not a results table, so it was left as it is: see --out")
        return
    score_keys = [f"{split}_{name}" for name in results.score_names for split in ("val", "test")]
    unstarted = Group({}, [run for run in results.runs if run.name not in results.configs])
    records = []
    for rank, group in enumerate([*results.groups, unstarted], 1):
        group_cells: Row = {"rank": rank if results.get_sort_key(group) < math.inf else None}
        for key in (f"val_{results.ranking_score}", f"test_{results.ranking_score}"):
            group_cells[f"{key}_mean"] = group.compute_mean(key)
            group_cells[f"{key}_std"] = group.compute_std(key)
        for run in group.runs:
            texts = run.settings | {"run": run.name, "error": run.summary.get("error", "")}
            record = {key: run.summary.get(key) for key in ("train_seconds", *score_keys)}
            record |= {key: escape_csv_formula(str(text)) for key, text in texts.items()}
            records.append(record | group_cells | {"state": _get_state(run.summary)})
    filled = [key for record in records for key, cell in record.items() if cell is not None]
    columns = dict.fromkeys([*LEADING_COLUMNS, *results.differing_keys, *FIXED_COLUMNS, *filled])
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(escape_csv_formula, columns))
    writer.writerows(map(record.get, columns) for record in records)
    with write_output(path) as temporary_path:
        temporary_path.write_text(buffer.getvalue(), "utf-8", "backslashreplace")


def _get_state(summary: Row) -> str:
    if summary["finished"]:
        return "pruned" if summary.get("pruned") else "finished"
    return "failed" if "error" in summary else "unfinished"
