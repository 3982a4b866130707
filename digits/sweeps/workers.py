"""Worker processes. Each trains trials on one GPU or a subset of the cores."""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from digits.checkpoint.run_directory import RunDirectory
from digits.config.path_redaction import redact_message_paths
from digits.data.sources.catalog import cache_source
from digits.distributed import signals
from digits.distributed.environment import Launch
from digits.errors import InUseError, UserError, summarize_error
from digits.sweeps.concurrency import open_executor, redirect_output
from digits.sweeps.plan import Job
from digits.sweeps.resources import WorkerResources
from digits.tracking.tracker import Tracker
from digits.training.job import run_job

# Each trial has world size 1 and its own W&B run.
EXCLUDED_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "WANDB_RUN_ID")
# Accelerate also reads the world size from MPI's variables, which srun sets on some clusters.
MPI_PREFIXES = ("PMI_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "MPI_LOCAL")
IDLE_STOP_STATUS = 75  # A worker's exit status if it gets a stop signal between trials.


class TrialOutcome(NamedTuple):
    error: str = ""
    messages: tuple[str, ...] = ()  # The "note:" and "W&B:" lines of the trial's output.
    signal_number: int = 0


class Worker:
    """The parent's handle on a worker process."""

    def __init__(
        self, resources: WorkerResources, jobs: list[Job], launch: Launch, sweep_directory: Path
    ) -> None:
        self.resources, self.was_stopped = resources, False
        self.job_indices: set[int] = set()  # Of the trials in progress.
        # Forking shares the imported modules and the data, but CUDA is not fork-safe.
        context = multiprocessing.get_context("spawn" if resources.gpu else "fork")
        self.connection, child_connection = context.Pipe()
        arguments = child_connection, resources, jobs, launch, sweep_directory
        self.process = context.Process(target=_run_worker, args=arguments)  # type: ignore[attr-defined]
        if resources.gpu:
            resource_tracker.ensure_running()  # Starting it later would unblock the signals.
        with signals.block_signals():  # The child unblocks them once it has handlers.
            self.process.start()
        child_connection.close()

    def has_free_slot(self) -> bool:
        """A dead worker takes a job only if it has none, so that its death is noticed."""
        count = len(self.job_indices)
        return not count or (count < self.resources.slot_count and self.process.is_alive())

    def start_job(self, job_index: int) -> None:
        self.job_indices.add(job_index)
        with suppress(BrokenPipeError):  # `receive_outcomes` reports a dead process.
            self.connection.send(job_index)

    def receive_outcomes(self) -> dict[int, TrialOutcome | None]:
        """By job index: the next trial to end, or None for each one if the process has died."""
        try:
            index, outcome = self.connection.recv()
            outcomes = {index: outcome}
        except EOFError, ConnectionError:
            self.process.join()
            is_stopped = self.process.exitcode == IDLE_STOP_STATUS
            outcome = TrialOutcome(signal_number=signal.SIGTERM) if is_stopped else None
            outcomes = dict.fromkeys(self.job_indices, outcome)
        self.job_indices -= outcomes.keys()
        return outcomes

    def request_stop(self, signal_number: int) -> None:
        if not self.was_stopped and self.process.is_alive():
            os.kill(self.process.pid, signal_number)
        self.was_stopped = True

    def close(self) -> None:
        with suppress(OSError):
            self.connection.send(None)
        self.process.join()
        self.connection.close()


def record_failure(job: Job, cause: str) -> None:
    with suppress(UserError, OSError):
        RunDirectory(job.directory).record_failure(redact_message_paths(cause), even_if_begun=True)


def get_log_path(sweep_directory: Path, job: Job) -> Path:
    return sweep_directory / "logs" / f"{job.directory.name}.txt"


def _run_worker(
    connection: Connection,
    resources: WorkerResources,
    jobs: list[Job],
    launch: Launch,
    sweep_directory: Path,
) -> None:
    for name in list(os.environ):
        if name in EXCLUDED_VARIABLES or name.startswith(MPI_PREFIXES):
            del os.environ[name]
    os.environ["DIGITS_MEMORY_SHARERS"] = str(resources.trials_per_node)
    os.environ["DIGITS_GPU_SHARERS"] = str(resources.trials_per_gpu)
    if resources.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = resources.gpu
    os.environ.setdefault("WANDB_RUN_GROUP", sweep_directory.resolve().name)
    name_prefix = os.environ.get("WANDB_NAME") or sweep_directory.resolve().name
    # If the sweep is killed, its trials save and exit.
    signals.watch_parent(os.getppid(), lambda: signals.request_stop(signal.SIGTERM))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A Ctrl-C during exit prints no traceback.

    def run_trial(index: int) -> None:
        job = jobs[index]
        os.environ["WANDB_NAME"] = f"{name_prefix}-{job.directory.name}"
        threads = job.config.threads or resources.thread_count
        options = replace(launch.options, process_count=0, multi_gpu=False, threads=threads)
        trial_launch = Launch(0, 1, 1, launch.cpus, options)
        outcome = _train_trial(job, trial_launch, get_log_path(sweep_directory, job))
        with suppress(ConnectionError):  # The other trials must still save.
            connection.send((index, outcome))

    with (
        signals.catch_signals(*signals.STOP_SIGNALS),
        open_executor(resources.slot_count) as submit,
        suppress(EOFError, ConnectionError),
    ):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        while (index := _receive_job_index(connection)) is not None:
            submit(partial(run_trial, index))


def _receive_job_index(connection: Connection) -> int | None:
    while not connection.poll(0.2):
        if signals.received_signal:
            sys.exit(IDLE_STOP_STATUS)
    return connection.recv()


def _train_trial(job: Job, launch: Launch, log_path: Path) -> TrialOutcome:
    if job.is_finished_without_checkpoints():
        return TrialOutcome()
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("a+", 1, errors="backslashreplace") as file:
        start_offset, cause = file.tell(), ""
        redirect_output(file)
        try:
            cache_source(job.config.data)
            with closing(Tracker(job.config.wandb, is_main=True)) as tracker:
                run_job(job.create_request(), launch, tracker, draws_report=False)
        except (Exception, SystemExit) as error:
            if isinstance(error, UserError):
                cause = str(error)
                print(f"error: {cause}")
            else:
                cause = f"{type(error).__name__}: {summarize_error(error)}"
                print(traceback.format_exc())
            if not isinstance(error, InUseError):
                record_failure(job, cause)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        file.seek(start_offset)
        messages = tuple(line.strip() for line in file if line.startswith(("note:", "W&B:")))
    if cause:
        gc.collect()  # The traceback's reference cycles still hold the trial's tensors.
    return TrialOutcome(cause, messages, signals.received_signal)
