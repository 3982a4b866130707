"""Dispatch a sweep's trials to this rank's workers."""

import json
import signal
import time
from contextlib import ExitStack, closing
from multiprocessing.connection import wait
from pathlib import Path

import torch

from digits.checkpoint.pretrained import is_pretrained_name
from digits.checkpoint.run_directory import generate_run_dir
from digits.config.plugins import hash_plugin_sources
from digits.config.schema import Wandb
from digits.data.sources.catalog import cache_source
from digits.distributed import signals
from digits.distributed.environment import Launch
from digits.distributed.hardware import FP16_WITHOUT_GPU_MESSAGE
from digits.errors import UserError
from digits.files import path_exists, write_atomically
from digits.sweeps.plan import FAILURES_FILE, Job, Sweep, lock_sweep_directory
from digits.sweeps.progress import SweepProgress
from digits.sweeps.resources import WorkerResources, allocate_worker_resources
from digits.sweeps.store import SweepStore
from digits.sweeps.workers import (
    TrialOutcome,
    Worker,
    get_log_path,
    record_failure,
)
from digits.tracking.tracker import validate_settings

POLL_INTERVAL_SECONDS = 0.1


def run_sweep(sweep: Sweep, launch: Launch, per_gpu: int | None) -> tuple[Path, list[Job], int]:
    """Return the sweep directory, its jobs and, on rank 0, the number of failed trials."""
    torch.set_num_threads(1)  # A thread pool would not survive the workers' fork.
    allocations = allocate_worker_resources(sweep.configs, launch, per_gpu)
    if not allocations[0].gpu and any(config.precision == "fp16" for config in sweep.configs):
        raise UserError(FP16_WITHOUT_GPU_MESSAGE)
    store = SweepStore(launch)  # Before any download, which may outlast the timeout for joining.
    _check_tracking(sweep)
    _preload_shared_inputs(sweep)
    path = Path(sweep.run_dir or generate_run_dir("sweep")).expanduser()
    with ExitStack() as stack:
        if launch.rank == 0:
            try:
                stack.enter_context(lock_sweep_directory(path))
                store["plan"] = [str(path), sweep.assign_trial_numbers(path), ""]
            except UserError as error:  # Every rank raises it, or the others would wait.
                store["plan"] = [str(path), [], str(error)]
        directory, numbers, message = store["plan"]
        if message:
            store.wait_for_ranks()
            raise UserError(message)
        path, jobs = Path(directory), sweep.create_jobs(Path(directory), numbers)
        with (
            store.monitor_ranks(),
            signals.catch_signals(signal.SIGINT),
            closing(SweepProgress(jobs)) as progress,
        ):
            if launch.rank == 0:
                concurrency = _format_concurrency(allocations, launch)
                progress.print_line(f"{len(jobs)} trials in {path}, {concurrency}")
            _Dispatcher(jobs, allocations, launch, path, store, progress).run_trials()
            failures = {
                jobs[index].directory.name: outcome.error
                for index, outcome in progress.outcomes.items()
                if outcome.error
            }
            if launch.rank == 0:
                (path / FAILURES_FILE).parent.mkdir(exist_ok=True)
                write_atomically(path / FAILURES_FILE, json.dumps(failures, indent=2) + "\n")
    return path, jobs, len(failures)


def _format_concurrency(allocations: list[WorkerResources], launch: Launch) -> str:
    gpus = {resources.gpu for resources in allocations if resources.gpu}
    devices = f"{len(gpus)} GPUs" if gpus else "the CPU"
    suffix = f" in each of {launch.world_size} processes" if launch.world_size > 1 else ""
    slot_count = sum(resources.slot_count for resources in allocations)
    return f"{slot_count} at a time on {devices}{suffix}"


def _check_tracking(sweep: Sweep) -> None:
    """Validate each distinct `wandb` section. That imports wandb, so defaults are skipped."""
    sections = {
        repr(config.wandb): config.wandb for config in sweep.configs if config.wandb != Wandb()
    }
    validate_settings(list(sections.values()))


def _preload_shared_inputs(sweep: Sweep) -> None:
    """Load what forked workers inherit, and reject missing inputs before any trial starts."""
    for config in sweep.configs:
        hash_plugin_sources(config)
        for key, name in (
            ("init_from", config.init_from),
            ("distill.teacher", config.distill.teacher),
        ):
            if name and not (
                path_exists(path := Path(name).expanduser()) or is_pretrained_name(path)
            ):
                raise UserError(f"{key}: no run directory or checkpoint called {name}")
        cache_source(config.data)
    torch.optim.SGD([torch.zeros(1)])  # Creating the first optimizer takes a second of imports.


class _Dispatcher:
    def __init__(
        self,
        jobs: list[Job],
        allocations: list[WorkerResources],
        launch: Launch,
        path: Path,
        store: SweepStore,
        progress: SweepProgress,
    ) -> None:
        self.jobs, self.launch, self.path = jobs, launch, path
        self.store, self.progress = store, progress
        self.workers = [Worker(resources, jobs, launch, path) for resources in allocations]

    @property
    def busy_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.job_indices]

    def run_trials(self) -> None:
        try:
            self._dispatch_jobs()
            while self.busy_workers:
                workers = {worker.connection: worker for worker in self.busy_workers}
                ready = wait(workers, POLL_INTERVAL_SECONDS)
                for connection, worker in workers.items():
                    if connection in ready:
                        self._collect_outcomes(worker)
                self._poll_store()
        finally:
            for worker in self.busy_workers:  # Non-empty only if this process raised an exception.
                worker.request_stop(signal.SIGTERM)
            for worker in self.workers:
                worker.close()
        self.store.increment_counter("finished ranks")
        while self.launch.rank == 0:  # Rank 0 hosts the store, so it must exit last.
            all_finished = self.store.get_counter("finished ranks") == self.launch.world_size
            self._poll_store()
            if all_finished:
                break
            time.sleep(POLL_INTERVAL_SECONDS)

    def _dispatch_jobs(self) -> None:
        """Fill the free slots, those of the least busy worker first."""
        while not signals.received_signal:
            if not (free := [worker for worker in self.workers if worker.has_free_slot()]):
                return
            if (index := self.store.increment_counter("started trials") - 1) >= len(self.jobs):
                return
            min(free, key=lambda worker: len(worker.job_indices)).start_job(index)

    def _collect_outcomes(self, worker: Worker) -> None:
        outcomes = worker.receive_outcomes()
        for index, received in outcomes.items():
            outcome = received or self._record_crash(self.jobs[index], worker.process.exitcode)
            signals.received_signal = signals.received_signal or outcome.signal_number
            self.store[f"outcome {index}"] = outcome
        # A plug-in may have module-level state, so the next trial needs a new process.
        has_plugins = any(hash_plugin_sources(self.jobs[index].config) for index in outcomes)
        if not worker.job_indices and (has_plugins or not worker.process.is_alive()):
            worker.close()
            self.workers.remove(worker)
            self.workers.append(Worker(worker.resources, self.jobs, self.launch, self.path))
        self._dispatch_jobs()

    def _record_crash(self, job: Job, exit_code: int) -> TrialOutcome:
        if exit_code < 0:
            cause = f"its process was killed by {signal.Signals(-exit_code).name}"
        else:
            cause = f"its process exited with {exit_code}"
        record_failure(job, cause)
        return TrialOutcome(f"{cause}; see {get_log_path(self.path, job)}")

    def _poll_store(self) -> None:
        """Propagate any rank's stop signal and, on rank 0, print new outcomes."""
        if signals.received_signal:
            self.store["signal"] = signals.received_signal
        if "signal" in self.store:
            signals.request_stop(self.store["signal"])
            for worker in self.busy_workers:
                worker.request_stop(signals.received_signal)
        if self.launch.rank == 0:
            started_count = min(self.store.get_counter("started trials"), len(self.jobs))
            for index in set(range(started_count)) - self.progress.outcomes.keys():
                if f"outcome {index}" in self.store:
                    outcome = TrialOutcome(*self.store[f"outcome {index}"])
                    self.progress.record_outcome(index, outcome)
            self.progress.update(started_count)
