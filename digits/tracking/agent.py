"""python -m digits.tracking.agent SWEEP: train one trial of a W&B sweep and exit with its status.

`wandb agent` is unsuitable for a batch job: it runs the first `python` on PATH, exits with 0 even
if the trial fails, and is terminated by the signal that asks the trial to save.
"""

import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Interrupted(BaseException):
    """Derives from BaseException, because the agent's loop catches Exception."""


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def run_trial(sweep_id: str) -> int:
    received_signals: list[int] = []
    trials: list[Any] = []

    def handle_signal(number: int, _frame: FrameType | None) -> None:
        received_signals.append(number)
        ignore_stop_signals()
        raise Interrupted

    with suppress(Interrupted):
        for number in STOP_SIGNALS:
            signal.signal(number, handle_signal)
        from wandb import wandb_agent

        class TrialProcess(wandb_agent.AgentProcess):
            def __init__(self, command: list[str], **options: Any) -> None:
                command = [
                    sys.executable if argument == "python" else argument for argument in command
                ]
                super().__init__(command=command, **options)
                trials.append(self)

        wandb_agent.AgentProcess = TrialProcess  # type: ignore[misc, assignment]
        wandb_agent.agent(sweep_id, count=1)
        ignore_stop_signals()

    if not trials:  # The sweep has finished, or a signal arrived before the trial started.
        return 128 + received_signals[0] if received_signals else 0
    [trial] = trials
    if received_signals:
        trial.terminate()  # The signal may have been sent only to this process.
    status = trial.wait()
    if trial.last_sigterm_time is not None:  # The server terminated the trial early.
        return 0
    if received_signals and status in [
        code for number in STOP_SIGNALS for code in (-number, 128 + number)
    ]:
        return 128 + received_signals[0]
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(run_trial(sys.argv[1]))
