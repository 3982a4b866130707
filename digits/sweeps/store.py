"""State that a sweep's ranks share: the next trial index, the outcomes and the stop signal."""

import json
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist

from digits.distributed.context import TIMEOUT
from digits.distributed.control import CONTROL_TIMEOUT
from digits.distributed.environment import Launch, get_env_int
from digits.distributed.watchdog import monitor_ranks


class SweepStore:
    """A key-value store of JSON values. Trials do not communicate, so there is no process group."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        rendezvous = dist.rendezvous("env://", timeout=TIMEOUT) if launch.world_size > 1 else None
        self._store = dist.PrefixStore(
            f"sweep {get_env_int('TORCHELASTIC_RESTART_COUNT')}",
            next(rendezvous)[0] if rendezvous else dist.HashStore(),
        )
        self._store.set_timeout(CONTROL_TIMEOUT)

    def monitor_ranks(self) -> AbstractContextManager[None]:
        """If a rank dies, the others exit. Their workers detect the parent's exit and save."""
        rank, size = self._launch.rank, self._launch.world_size
        return monitor_ranks(self._store, rank, size) if size > 1 else nullcontext()

    def wait_for_ranks(self) -> None:
        """Rank 0 hosts the store, so it must not exit while others still read from it."""
        if self.increment_counter("waiting ranks") == self._launch.world_size:
            self["all waiting"] = True
        if self._launch.rank == 0:
            self._store.wait(["all waiting"])

    def increment_counter(self, key: str) -> int:
        """Return the new value."""
        return self._store.add(key, 1)

    def get_counter(self, key: str) -> int:
        return self._store.add(key, 0)

    def __contains__(self, key: str) -> bool:
        return self._store.check([key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def __getitem__(self, key: str) -> Any:
        """Block until `key` is set."""
        return json.loads(self._store.get(key))
