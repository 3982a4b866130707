"""A sweep's output: one line for each completed trial, and the overall progress."""

import re
import sys

from digits.checkpoint.run_directory import Row, RunDirectory
from digits.distributed.signals import handle_broken_pipe
from digits.scores import format_final_score
from digits.sweeps.plan import Job
from digits.sweeps.workers import TrialOutcome
from digits.terminal import ProgressDisplay, escape_control_characters


class SweepProgress:
    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.outcomes: dict[int, TrialOutcome] = {}
        self._printed_prefixes: set[str] = set()
        self._display = ProgressDisplay(len(jobs), sys.stdout)

    def print_line(self, line: str) -> None:
        with handle_broken_pipe():
            print(escape_control_characters(line), flush=True)

    def record_outcome(self, index: int, outcome: TrialOutcome) -> None:
        job, self.outcomes[index] = self.jobs[index], outcome
        for message in outcome.messages:
            # Messages that differ only in the trial's URL or sync command are printed once.
            prefix = message.partition(";")[0].partition("://")[0]
            if prefix not in self._printed_prefixes:
                self._printed_prefixes.add(prefix)
                message = re.sub(r"run-\w+\.wandb", "run-*.wandb", message)
                all_trials = f"{job.directory.parent}/*"
                self.print_line(message.replace(str(job.directory.absolute()), all_trials))
        if outcome.error:
            result = f"failed: {outcome.error}"
        else:
            result = format_summary(RunDirectory(job.directory).read_summary())
        self.print_line(f"trial {job.directory.name}  {job.label}  {result}")

    def update(self, started_count: int) -> None:
        """Trials start in order, so those below `started_count` with no outcome are running."""
        if not self._display.is_due:
            return
        running = [self.jobs[index] for index in range(started_count) if index not in self.outcomes]
        completed = len(self.outcomes) + sum(map(_read_completed_fraction, running))
        description = (
            f"{len(self.outcomes)}/{len(self.jobs)} trials ended, {len(running)} running, "
            f"{completed / len(self.jobs):.0%} in all"
        )
        with handle_broken_pipe():
            self._display.update(completed, description)

    def close(self) -> None:
        with handle_broken_pipe():
            self._display.close()


def format_summary(summary: Row) -> str:
    if not summary["finished"]:
        return f"saved at step {summary['steps']:,}" if "steps" in summary else "not begun"
    prefix = f"pruned at step {summary['steps']:,}, " if summary.get("pruned") else ""
    return f"{prefix}{format_final_score(summary)}, {summary['train_seconds']:.1f} s"


def _read_completed_fraction(job: Job) -> float:
    row = RunDirectory(job.directory).read_last_row()
    return min(1, row["epoch"] / job.config.epochs) if row else 0
