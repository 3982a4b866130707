"""Upload a run directory to W&B while it is written. A failure here does not stop training.

A session lasts from `wandb.init` to `finish`. The run directory is the complete record, so a failed
session is retried by a new one that uploads the missing rows.
"""

import glob
import json
import os
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil
import wandb

from digits.checkpoint.run_directory import Row, RunDirectory
from digits.config.keys import flatten_keys
from digits.config.path_redaction import redact_paths
from digits.errors import UserError, summarize_error
from digits.files import write_atomically
from digits.tracking.results import TEST_PREFIX, log_results
from digits.tracking.settings import PROGRAM, load_settings
from digits.tracking.tracker import READY_REPLY, REJECTED_PREFIX, UNSENT_MARKER

FINISH_TIMEOUT_SECONDS = 13
ARTIFACT_TIMEOUT_SECONDS = 300
OFFLINE_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 2
MIN_UPLOADED_ROWS_PER_SECOND = 500
MAX_SESSIONS = 4  # Slurm's SIGTERM kills the client's service, and often arrives twice.
COMPLETE_SUFFIX = ".whole"  # Marks the offline file of a session that finished.
SYNCED_SUFFIX = ".wandb.synced"  # Marks an offline file that `wandb sync` skips.
# With the test_* keys, these describe how a launch ended. W&B would keep their old values.
FAILURE_KEYS = ("error", "stopped_by")


class Mirror:
    def __init__(
        self,
        settings: wandb.Settings,
        directory: str,
        run_id: str,
        run_info: Row,
        is_public_data: bool,
        initial_row_count: int,
    ) -> None:
        self.directory, self.run_id = RunDirectory(Path(directory).absolute()), run_id
        self.config = self.directory.read_config()
        self.run_info, self.is_public_data = run_info, is_public_data
        # The client's timeout drops unsent data, whereas `wait_for_end` saves it offline.
        self.finish_timeout, settings.finish_timeout = settings.finish_timeout, 0
        self.settings = settings
        self.is_online = settings.mode not in ("offline", "dryrun")
        self.offline_reason = ""
        self.wandb_directory = self.directory.path / "wandb"
        self.wandb_directory.mkdir(exist_ok=True)
        (self.directory.path / UNSENT_MARKER).touch()
        # An artifact's manifest discloses the directory in which its files were staged.
        os.environ.setdefault("WANDB_DATA_DIR", tempfile.gettempdir())
        # The number of rows stored on the server or in complete offline files.
        self.row_count_file = self.wandb_directory / "rows-held"
        # The test_* keys that any launch has sent. Offline, the server cannot be queried for them.
        self.test_keys_file = self.wandb_directory / "test-keys"
        # Any rows in W&B beyond this count predate a resume from an earlier checkpoint.
        self.logged_row_count = initial_row_count
        self.log_call_count, self.last_log_time = 0, 0.0
        self.training_ended = threading.Event()
        self.last_message = ""

    def run_sessions(self) -> None:
        for sessions_left in reversed(range(MAX_SESSIONS)):
            try:
                return self._upload_run(self._start_session())
            except Exception as error:
                reset_client()
                if not sessions_left:
                    print_message(f"W&B: stopped mirroring ({summarize_error(error)})")
                elif sessions_left == 1:
                    self._switch_to_offline(summarize_error(error))

    def wait_for_end(self, session: threading.Thread) -> None:
        sys.stdin.read()
        self.training_ended.set()
        uploads_artifact = (
            self.config["wandb"]["artifact"] and self.directory.read_summary()["finished"]
        )
        default_timeout = ARTIFACT_TIMEOUT_SECONDS if uploads_artifact else FINISH_TIMEOUT_SECONDS
        self._join_while_progressing(session, self.finish_timeout or default_timeout)
        if session.is_alive() and self.is_online:
            self._switch_to_offline("the server does not answer")
            kill_service()  # The only way to interrupt a call that is blocked on the server.
        self._join_while_progressing(session, OFFLINE_TIMEOUT_SECONDS)
        if session.is_alive():
            print_message("W&B: stopped mirroring (the client does not answer)")

    def _join_while_progressing(self, session: threading.Thread, timeout: float) -> None:
        """The timeout counts from the last logged row, and grows with the rows of a backlog."""
        start, initial_count = time.monotonic(), self.log_call_count
        while session.is_alive():
            allowance = (self.log_call_count - initial_count) / MIN_UPLOADED_ROWS_PER_SECOND
            if time.monotonic() > max(start, self.last_log_time) + timeout + allowance:
                return
            session.join(0.1)

    def _switch_to_offline(self, reason: str) -> None:
        if self.is_online:
            self.is_online, self.offline_reason = False, f" ({reason[:80]})"

    def _start_session(self) -> Any:
        if self.is_online:
            try:
                run = self._init_run("online")
                self._print_once(f"W&B: {run.url}")
                return run
            except ConnectionError:  # The connection to the local service, not to the server.
                raise
            except Exception as error:
                is_missing_key = (
                    isinstance(error, wandb.errors.UsageError) and "key" in str(error).lower()
                )
                self._switch_to_offline(
                    "not logged in" if is_missing_key else summarize_error(error)
                )
                reset_client()  # The service still holds the run's id.
        run = self._init_run("offline")
        root, file = shlex.quote(run.settings.wandb_dir), shlex.quote(f"run-{run.id}.wandb")
        # Without WANDB_PROGRAM, `wandb sync` sends its own path as the run's program.
        command = f"WANDB_PROGRAM={PROGRAM} wandb sync {root}/offline-run-*/{file}"
        if self.config["wandb"]["artifact"]:
            command = f"(cd {shlex.quote(str(self.directory.path))} && {command})"
        self._print_once(f"W&B: offline{self.offline_reason}; to upload later: {command}")
        return run

    def _print_once(self, line: str) -> None:
        if line != self.last_message:
            print_message(line)
        self.last_message = line

    def _init_run(self, mode: Any) -> Any:
        return wandb.init(
            id=self.run_id,
            resume="allow",  # Also offline, or `wandb sync` overwrites each earlier session.
            mode=mode,
            dir=os.environ.get("WANDB_DIR") or self.directory.path,
            name=self.settings.run_name or self.directory.path.name,
            # W&B sweeps set flattened keys.
            config=redact_paths(flatten_keys(self.config)) | self.run_info,
            allow_val_change=True,
            settings=self.settings,
        )

    def _upload_run(self, run: Any) -> None:
        # W&B drops rows whose step decreases, as it can on resume, so `step` is logged as a metric.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        row_count = 0
        stored_row_count = min(self.logged_row_count, self._count_stored_rows(run))
        self.row_count_file.write_text(str(stored_row_count))
        earlier_files = list_earlier_offline_files(run)
        # A file truncated by SIGKILL makes `wandb sync` fail. This session logs its rows again.
        exclude_from_sync(
            [file for file in earlier_files if not file.with_suffix(COMPLETE_SUFFIX).exists()]
        )
        self._replace_outcome(run, {"finished": False})
        for row_count, row in enumerate(self._tail_rows(), 1):
            if row_count > stored_row_count:
                row.pop("watched", None)
                run.log(redact_paths(row))
                self.logged_row_count = row_count
                self.log_call_count, self.last_log_time = self.log_call_count + 1, time.monotonic()
        self._finish_run(run)
        if run.offline:
            file = Path(run.settings.sync_file)
            wandb.teardown()  # `finish` can return before the service has closed the file.
            file.with_suffix(COMPLETE_SUFFIX).touch()
            # A sync during the run uploaded only part of the file.
            file.with_suffix(SYNCED_SUFFIX).unlink(missing_ok=True)
        else:  # The server has their rows, and syncing them later would restore an old state.
            exclude_from_sync(earlier_files)
        self.row_count_file.write_text(str(row_count))
        (self.directory.path / UNSENT_MARKER).unlink(missing_ok=True)

    def _count_stored_rows(self, run: Any) -> int:
        """Return how many leading rows W&B has. Online, it follows from the summary's `step`."""
        if not run.offline:
            step = run.summary.get("step", -1)
            return len(list(takewhile(lambda row: row["step"] <= step, self.directory.read_rows())))
        with suppress(OSError, ValueError):
            return int(self.row_count_file.read_text())
        return 0

    def _tail_rows(self) -> Iterator[Row]:
        partial_line, is_last = b"", False
        with self.directory.metrics_file.open("rb") as file:
            while not is_last:
                is_last = self.training_ended.wait(POLL_INTERVAL_SECONDS)
                *lines, partial_line = (partial_line + file.read()).split(b"\n")
                yield from map(json.loads, lines)

    def _finish_run(self, run: Any) -> None:
        summary, results_error = self.directory.read_summary(), None
        self._replace_outcome(run, redact_paths(summary))
        exit_code = 0 if "steps" in summary and "error" not in summary else 1
        if stopping_signal := signal.Signals.__members__.get(summary.get("stopped_by", "")):
            run.mark_preempting()  # With an exit code other than 0, a sweep requeues the trial.
            exit_code = 128 + stopping_signal
        if summary["finished"]:
            try:
                log_results(run, self.directory, self.is_public_data)
            except Exception as error:  # Still finish the run, to keep the logged rows.
                results_error = summarize_error(error)
        run.finish(exit_code=exit_code)
        if results_error:  # Report it only after `finish`, as a failed session is retried.
            print_message(f"W&B: could not send the tables or the checkpoint ({results_error})")

    def _replace_outcome(self, run: Any, summary: Row) -> None:
        """Set W&B's summary to `summary`, deleting the outcome keys of earlier launches."""
        test_keys = {key for key in summary if key.startswith(TEST_PREFIX)}
        with suppress(OSError, ValueError):
            test_keys.update(json.loads(self.test_keys_file.read_text()))
        if not self.test_keys_file.exists():  # The run may predate this file.
            test_keys.update(key for key in run.summary if key.startswith(TEST_PREFIX))
        write_atomically(self.test_keys_file, json.dumps(sorted(test_keys)))
        for key in {*FAILURE_KEYS, *test_keys} - summary.keys():
            del run.summary[key]
        run.summary.update(summary)


def list_earlier_offline_files(run: Any) -> list[Path]:
    current_file = Path(run.settings.sync_file)
    files = Path(run.settings.wandb_dir).glob(f"offline-run-*/{glob.escape(current_file.name)}")
    return [file for file in files if file != current_file]


def exclude_from_sync(files: list[Path]) -> None:
    for file in files:
        file.with_suffix(SYNCED_SUFFIX).touch()


def print_message(line: str) -> None:
    with suppress(OSError):
        print(line, flush=True)


def kill_service() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def reset_client() -> None:
    """Make the next `wandb.init` start a new service, without waiting for the old one."""
    kill_service()
    with suppress(Exception, SystemExit):  # A dead service can cause either.
        wandb.teardown()
    os.environ.pop("WANDB_SERVICE", None)


def run_mirror(sections: list[dict[str, Any]], trainer_pid: int) -> None:
    """Validate each `wandb` section, then use the last to mirror the run that stdin specifies."""
    try:
        try:
            for options in sections[:-1]:
                # `load_settings` modifies the environment and the client's global settings.
                environment = dict(os.environ)
                load_settings(options, trainer_pid)
                reset_client()
                os.environ.update(environment)
            settings = load_settings(sections[-1], trainer_pid)
        except UserError as error:
            return print_message(f"{REJECTED_PREFIX}{error}")
        print_message(READY_REPLY)
        if settings and (run_request := sys.stdin.readline()):
            mirror = Mirror(settings, **json.loads(run_request))
            session = threading.Thread(target=mirror.run_sessions, daemon=True)
            session.start()
            mirror.wait_for_end(session)
    finally:
        kill_service()
