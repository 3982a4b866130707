"""The single writer of a run directory: locking it, and changing it so that a kill is safe."""

import json
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np

from digits.checkpoint.file import (
    Checkpoint,
    DamagedError,
    read_checkpoint,
    read_newest_checkpoint,
    write_checkpoint,
)
from digits.checkpoint.lock import LEASE_SUFFIX, DirectoryLock
from digits.checkpoint.metadata import CheckpointMetadata, TrainState
from digits.checkpoint.run_directory import ReportData, Row, RunDirectory
from digits.config.loading import format_config_header
from digits.config.parsing import format_yaml
from digits.distributed.cooperative import allow_switch
from digits.errors import UserError, summarize_error
from digits.files import (
    PARTIAL_SUFFIX,
    escape_undecodable,
    replace_atomically,
    sync_to_disk,
    write_atomically,
)
from digits.terminal import log_info


class CheckpointManager(RunDirectory):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._lock: DirectoryLock | None = None
        self._created_directory = False
        self._best_steps: list[int | None] = []  # Of the checkpoints that can be resumed from.
        self._writer = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None

    def acquire_lock(self) -> Checkpoint | None:
        """Lock the directory, changing nothing else in it, and return where to resume from."""
        if escape_undecodable(str(self.path)) != str(self.path):
            raise UserError(f"run_dir={self.path} is not UTF-8, which safetensors needs")
        if self.path.exists() and not (self.path.is_dir() and self._is_run_or_empty()):
            raise UserError(f"{self.path} holds something other than a run: choose another run_dir")
        self._created_directory = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = DirectoryLock(self.lock_file)
        saved = read_newest_checkpoint(self)
        if saved is None and (self.read_rows() or self.summary_file.exists()):
            raise UserError(
                f"{self.path} holds a run whose checkpoints are gone: choose another run_dir"
            )
        return saved

    def close(self) -> None:
        """Unlock. A run that failed before it began leaves no directory."""
        self._writer.shutdown()
        if self._lock is not None:
            self._lock.close()
            if self.path.is_dir() and list(self.path.iterdir()) == [self.lock_file]:
                self.lock_file.unlink()
                if self._created_directory:
                    self.path.rmdir()

    def _is_run_or_empty(self) -> bool:
        # A kill while the first files were written leaves only these.
        return self.is_run() or all(
            path in (self.lock_file, self.failure_file)
            or path.suffix in (PARTIAL_SUFFIX, LEASE_SUFFIX)
            for path in self.path.iterdir()
        )

    def _check_lock(self) -> None:
        assert self._lock
        self._lock.check_held()

    def rewind(self, metadata: CheckpointMetadata) -> None:
        """Discard whatever the directory holds from after this checkpoint."""
        state = metadata.state
        assert self._lock
        self._lock.record_owner()
        self.write_config(metadata)
        self.checkpoint_dir.mkdir(exist_ok=True)
        for path in self.list_checkpoints():
            if path > self.get_checkpoint_path(state.step):
                path.rename(path.with_suffix(".damaged"))
        outdated = [self.failure_file, self.summary_file, self.report_data_file, self.report_file]
        # safetensors writes through a temporary file of its own.
        partial_files = [
            *self.checkpoint_dir.glob(f".*{PARTIAL_SUFFIX}"),
            *self.checkpoint_dir.glob(".tmp*"),
        ]
        for path in [*outdated, *partial_files]:
            path.unlink(missing_ok=True)
        with self.metrics_file.open("a+b") as file:
            file.seek(0)
            rows = file.read(state.metrics_bytes)
        # A new file, as a worker from before a node failure may still have the old one open.
        write_atomically(self.metrics_file, rows[: rows.rfind(b"\n") + 1])
        self._best_steps = [state.best_step]

    def write_config(self, metadata: CheckpointMetadata) -> None:
        settings = metadata.config.model_dump(mode="json", exclude={"stop_at_step"})
        text = format_yaml(settings)
        write_atomically(
            self.config_file, format_config_header(str(metadata.config.run_dir)) + text
        )

    def archive_after(self, step: int) -> Path:
        """Move what came after `step` into a run directory of its own, inside this one."""
        newest = self.list_checkpoints()[0].stem
        archive = RunDirectory(Path(tempfile.mkdtemp(prefix=f"undone-{newest}-", dir=self.path)))
        shutil.copymode(self.path, archive.path)
        archive.checkpoint_dir.mkdir()
        for path in (self.config_file, self.metrics_file, self.summary_file, self.report_data_file):
            if path.exists():
                shutil.copy(path, archive.path)
        for path in reversed(self.list_checkpoints()):  # The newest goes last, in case of a kill.
            move = shutil.move if path > self.get_checkpoint_path(step) else shutil.copy
            move(path, archive.checkpoint_dir)
        return archive.path

    def append_row(self, row: Row) -> None:
        if self._pending_save and self._pending_save.done():
            self.wait_for_save()
        try:
            with self.metrics_file.open("a") as file:
                self._check_lock()  # Only now, so that a takeover after it leaves us the old file.
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {self.metrics_file}: {summarize_error(error)}") from None

    def save(self, checkpoint: Checkpoint) -> None:
        """Copy the state, and write it in the background."""
        self.wait_for_save()
        self._check_lock()
        state, keep = checkpoint.metadata.state, checkpoint.metadata.config.checkpoints.keep
        state.metrics_bytes = self.metrics_file.stat().st_size
        # A fall-back to an older checkpoint needs the one that was best at that time.
        self._best_steps = [*self._best_steps, state.best_step][-keep:]
        steps = [step for step in (*self._best_steps, *state.finishes) if step is not None]
        kept, path = set(map(self.get_checkpoint_path, steps)), self.get_checkpoint_path(state.step)
        header, tensors = checkpoint.pack()

        def write_and_prune() -> None:
            sync_to_disk(self.metrics_file)
            write_checkpoint(path, header, tensors, self._check_lock)
            tensors.clear()
            for old_path in set(self.list_checkpoints()[keep:]) - kept:
                old_path.unlink()

        self._pending_save = self._writer.submit(write_and_prune)

    def wait_for_save(self) -> None:
        """Raise the error of the last save, if it failed."""
        pending, self._pending_save = self._pending_save, None
        if pending:
            with allow_switch():
                pending.result()

    def read_best(self, state: TrainState) -> Checkpoint | None:
        self.wait_for_save()
        try:
            return read_checkpoint(self.get_checkpoint_path(state.best_step or state.step))
        except DamagedError as error:
            log_info(f"{error}; keeping the last weights instead of the best")
            return None

    def write_summary(self, summary: Row, report_data: ReportData | None) -> None:
        self._check_lock()
        self.report_file.unlink(missing_ok=True)  # One that was drawn in mid-run.
        if report_data:
            with replace_atomically(self.report_data_file) as partial, partial.open("wb") as file:
                np.savez(file, **asdict(report_data))
        write_atomically(self.summary_file, json.dumps(summary, indent=2) + "\n")
