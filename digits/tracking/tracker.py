"""The training process's handle on the W&B mirror process. No training step waits for it."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from digits.checkpoint.run_directory import Row, RunDirectory
from digits.config.schema import Wandb
from digits.distributed import signals
from digits.distributed.cooperative import allow_switch
from digits.errors import UserError

READY_REPLY, REJECTED_PREFIX = "ready", "rejected: "  # The mirror's first line.
UNSENT_MARKER = "wandb/unsent"  # Exists in the run directory until the mirror has sent everything.
REPLY_TIMEOUT_SECONDS = 60  # Importing wandb from a cluster's file system can be slow.
# Long enough for an offline `wandb.init`, which would stall the training threads if it overlapped.
START_TIMEOUT_SECONDS = 0.3
SIGNAL_TIMEOUT_SECONDS = 2  # The launcher kills its workers after 5 seconds.
PREEMPTION_TIMEOUT_SECONDS = 20  # Slurm kills a job after 30 seconds.


def is_disabled(config: Wandb) -> bool:
    """Check the config and environment, without importing wandb. The mirror checks its files."""
    if config.mode != "auto":
        return config.mode == "disabled"
    mode, flag = (os.environ.get(name, "").lower() for name in ("WANDB_MODE", "WANDB_DISABLED"))
    return mode == "disabled" or flag in ("true", "1")


def has_unsent_data(directory: RunDirectory) -> bool:
    return (directory.path / UNSENT_MARKER).exists()


def validate_settings(configs: Sequence[Wandb]) -> None:
    """Raise UserError if wandb rejects any of `configs`. One mirror process checks them all."""
    if enabled := [config for config in configs if not is_disabled(config)]:
        with closing(Tracker(enabled[-1], is_main=True, other_configs=enabled[:-1])) as tracker:
            tracker.check_settings()


def _start_mirror_process() -> subprocess.Popen[str]:
    import_paths = [*filter(None, sys.path), str(Path(__file__).parents[2])]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "digits.tracking"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # It must not receive Ctrl-C. It exits when its stdin closes.
    )


class Tracker:
    """Starts the mirror immediately, so that it imports wandb while this process imports torch."""

    def __init__(self, config: Wandb, is_main: bool, other_configs: Sequence[Wandb] = ()) -> None:
        """The mirror uses `config`, and only validates `other_configs`."""
        self.process: subprocess.Popen[str] | None = None
        self.directory: RunDirectory | None = None  # Set by `start_logging`.
        self.settings_error, self.output = "", sys.stdout
        self.has_replied, self.has_printed = threading.Event(), threading.Event()
        if is_main and not is_disabled(config):
            self.process = _start_mirror_process()
            sections = [section.model_dump(mode="json") for section in (*other_configs, config)]
            self._send_message({"sections": sections, "trainer_pid": os.getpid()})
            self.relay = threading.Thread(target=self._relay_output, daemon=True)
            self.relay.start()

    def _send_message(self, message: Row) -> None:
        assert self.process
        with suppress(BrokenPipeError):  # A failure in the mirror does not stop training.
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def _print_message(self, line: str) -> None:
        with suppress(OSError, ValueError):  # The training loop handles a closed stdout.
            print(line, end="", file=self.output, flush=True)

    def _relay_output(self) -> None:
        assert self.process and self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith(REJECTED_PREFIX):
                    self.settings_error = line.removeprefix(REJECTED_PREFIX).strip()
                elif line.strip() != READY_REPLY:
                    self._print_message(line)
                    self.has_printed.set()
                self.has_replied.set()
        self.has_replied.set()
        self.has_printed.set()
        self.process.wait()

    def check_settings(self) -> None:
        """Raise UserError if wandb rejects the settings. It blocks, so import torch first."""
        if self.process:
            with allow_switch():
                self.has_replied.wait(REPLY_TIMEOUT_SECONDS)
        if self.settings_error:
            raise UserError(self.settings_error)

    def start_logging(
        self, directory: RunDirectory, run_id: str, run_info: Row, is_public_data: bool
    ) -> None:
        """Start mirroring `directory`. `run_info` is added to the W&B run's config."""
        if self.process:
            self.directory = directory
            self._send_message(
                {
                    "directory": str(directory.path),
                    "run_id": run_id,
                    "run_info": run_info,
                    "is_public_data": is_public_data,
                    "initial_row_count": len(directory.read_rows()),
                }
            )
            with allow_switch():
                self.has_printed.wait(START_TIMEOUT_SECONDS)

    def finish_logging(self) -> None:
        """Notify the mirror that the run directory is complete."""
        if self.process and self.process.stdin:
            with suppress(BrokenPipeError):
                self.process.stdin.close()

    def close(self) -> None:
        """Wait for the mirror, which has its own timeouts. A stop signal shortens the wait."""
        if not self.process:
            return
        self.finish_logging()
        # The mirror can outlive this process, but not a Slurm job. A W&B agent must not request
        # its next trial before the server has requeued this one.
        must_wait = "SLURM_JOB_ID" in os.environ or "WANDB_SWEEP_ID" in os.environ
        with allow_switch():
            while self.directory and self.relay.is_alive() and not signals.received_signal:
                self.relay.join(0.02)
            self.relay.join(PREEMPTION_TIMEOUT_SECONDS if must_wait else SIGNAL_TIMEOUT_SECONDS)
        if self.directory and has_unsent_data(self.directory) and not self.relay.is_alive():
            self._print_message("W&B: the upload is incomplete; repeat the command to finish it\n")
