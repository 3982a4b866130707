"""The files of a run directory, and read access to them."""

import json
import os
import secrets
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import yaml
from safetensors import SafetensorError, safe_open

from digits.checkpoint.report_data import ReportData, migrate_report_data
from digits.errors import UserError
from digits.files import ARCHIVE_ERRORS, read_text, write_atomically
from digits.scores import SPLIT_PREFIXES, get_final_scores, get_final_split

Row = dict[str, Any]
REQUIRED_ROW_KEYS = ("step", "epoch", "stage", "loss", "seconds")
ROW_KEYS = {"step", "epoch", "stage", "lr", "images_per_second", "seconds", "watched"}
RESERVED_SCORE_NAMES = ROW_KEYS | {  # With the other keys of `evaluate --json`.
    *("loss", "count", "unreadable", "seen_in_training"),
    *("thresholds", "classes", "per_class", "confusion", "confused_pairs"),
}
TAIL_BYTES = 8192


@dataclass(frozen=True)
class RunResult:
    path: Path  # The run directory.
    summary: Row  # Its summary.json.
    history: list[Row] = field(repr=False)  # The rows of its metrics.jsonl.


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.summary_file = path / "summary.json"
        self.report_data_file = path / "exhibits.npz"
        self.report_file = path / "report.html"
        self.failure_file = path / "failure.txt"  # The cause of a sweep trial's failure.
        self.trace_file = path / "trace.json"
        self.lock_file = path / ".digits-lock"
        self.checkpoint_dir = path / "checkpoints"

    def is_run(self) -> bool:
        """A directory that only has a copy of a run's config.yaml is not a run."""
        return bool(self.list_checkpoints()) or (
            self.lock_file.exists() and self.config_file.exists()
        )

    def record_failure(self, cause: str, even_if_begun: bool = False) -> None:
        """Write failure.txt, unless the directory contains other files.

        With `even_if_begun`, also write it for a started run that has no summary.
        """
        if (
            (even_if_begun and self.is_run() and not self.summary_file.exists())
            or not self.path.exists()
            or set(self.path.iterdir()) <= {self.failure_file}
        ):
            self.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self.failure_file, f"{cause}\n")

    def get_checkpoint_path(self, step: int) -> Path:
        return self.checkpoint_dir / f"step-{step:08d}.safetensors"

    def list_checkpoints(self) -> list[Path]:
        """Newest first."""
        try:  # `glob` would hide a PermissionError as an empty result.
            files = list(self.checkpoint_dir.iterdir())
        except FileNotFoundError, NotADirectoryError, ValueError:
            return []
        pattern = f"step-{'[0-9]' * 8}.safetensors"
        return sorted((file for file in files if file.match(pattern)), reverse=True)

    def read_config(self) -> dict[str, Any]:
        """From config.yaml or, if that is damaged, from the newest checkpoint's header."""
        if self.has_valid_config():
            return yaml.safe_load(read_text(self.config_file))
        for path in self.list_checkpoints():
            with (
                suppress(SafetensorError, ValueError, KeyError, TypeError),
                safe_open(path, "np") as file,
            ):
                return json.loads(file.metadata()["about"])["config"]
        raise UserError(f"{self.config_file} is damaged, and no checkpoint holds a copy")

    def has_valid_config(self) -> bool:
        with suppress(UserError, yaml.YAMLError, TypeError, KeyError):
            return "artifact" in yaml.load(read_text(self.config_file), yaml.BaseLoader)["wandb"]
        return False

    def read_rows(self) -> list[Row]:
        """The complete rows of metrics.jsonl. A killed process can leave a partial last row."""
        lines = self.metrics_file.read_bytes().split(b"\n") if self.metrics_file.exists() else []
        return [row for line in lines[:-1] if (row := _parse_record(line, REQUIRED_ROW_KEYS))]

    def read_last_row(self) -> Row | None:
        with suppress(FileNotFoundError), self.metrics_file.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            line = file.read().rpartition(b"\n")[0].rpartition(b"\n")[2]
            return _parse_record(line, REQUIRED_ROW_KEYS)
        return None

    def read_result(self) -> RunResult:
        return RunResult(self.path, self.read_summary(), self.read_rows())

    def read_summary(self) -> Row:
        """A run whose summary is absent or damaged is unfinished until it is run again."""
        if self.failure_file.exists():
            cause = self.failure_file.read_text(errors="replace").strip()
            return {"finished": False, "error": cause}
        content = self.summary_file.read_bytes() if self.summary_file.exists() else b""
        summary = _parse_record(content, ("finished", "steps", "train_seconds"))
        if summary and summary["finished"]:
            prefix = SPLIT_PREFIXES[get_final_split(summary)]
            summary = _parse_record(content, (f"{prefix}loss", f"{prefix}count"))
        return summary or {"finished": False}

    def read_report_data(self) -> ReportData | None:
        """None if the file is absent or damaged, as it can be recreated from the checkpoint."""
        final_scores = get_final_scores(self.read_summary())
        with (
            suppress(*ARCHIVE_ERRORS, LookupError, ValueError, TypeError, SyntaxError, TokenError),
            self.report_data_file.open("rb") as file,
        ):
            return ReportData(**migrate_report_data(dict(np.load(file)), final_scores))
        return None


def generate_run_dir(recipe: str) -> str:
    """The default value of run_dir."""
    env = os.environ
    if "WANDB_SWEEP_ID" in env and "WANDB_RUN_ID" in env:
        return f"runs/sweep-{env['WANDB_SWEEP_ID']}/{env['WANDB_RUN_ID']}"
    unique = f"runs/{Path(recipe).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return env.get("DIGITS_RUN_DIR") or unique


def format_resume_hint(path: Path) -> str:
    """For a task of a job array, run_dir is the parent of the task's `path`."""
    path = path.parent if path.name == os.environ.get("DIGITS_ARRAY_TASK") else path
    return f"to resume, run the same command with run_dir={shlex.quote(str(path))}"


def _parse_record(content: bytes, numeric_keys: tuple[str, ...]) -> Row | None:
    """The JSON object in `content`, or None unless it has a number for each of `numeric_keys`."""
    with suppress(ValueError):
        record = json.loads(content)
        if isinstance(record, dict) and all(
            isinstance(record.get(key), int | float) for key in numeric_keys
        ):
            return record
    return None
