"""Agreement among the ranks on when to save and when to stop."""

import time

import torch

from digits.distributed import signals
from digits.distributed.context import DistributedContext

SYNC_SECONDS = 0.25
MAX_STEPS_BETWEEN_SYNCS = 64


class PreemptionHandler:
    """A collective costs as much as a small model's step, so ranks sync only every few steps."""

    def __init__(self, context: DistributedContext, save_seconds: float) -> None:
        self.context, self.save_seconds = context, save_seconds
        self.is_save_due = False
        self._last_sync = self._last_save = time.monotonic()
        self._interval = self._countdown = 1

    def step(self) -> None:
        """Call at every step. It syncs about four times a second."""
        self._countdown -= 1
        if self._countdown <= 0:
            ideal_interval = int(self._interval * SYNC_SECONDS / max(self.sync(), 1e-6))
            max_interval = MAX_STEPS_BETWEEN_SYNCS if self.context.world_size > 1 else 1
            self._interval = self._countdown = max(
                1, min(ideal_interval, 2 * self._interval, max_interval)
            )

    def sync(self) -> float:
        """Raise StopRequested if any rank has a signal. Return the seconds since the last sync."""
        now = time.monotonic()
        values = [signals.received_signal, now - self._last_sync, now - self._last_save]
        if self.context.world_size > 1:
            tensor = torch.tensor(values, device=self.context.device)
            values = self.context.reduce(tensor, "max").tolist()
        signal_number, since_sync, since_save = values
        self._last_sync, self.is_save_due = now, since_save >= self.save_seconds
        if signal_number:
            raise signals.StopRequested(int(signal_number))
        return since_sync

    def mark_saved(self) -> None:
        self._last_save, self.is_save_due = time.monotonic(), False

    def reset_interval(self) -> None:
        """Sync at the next step, as a new stage's steps may be far slower."""
        self._interval = self._countdown = 1
