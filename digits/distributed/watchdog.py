"""Terminate every rank within seconds when one rank fails.

A rank blocked in an NCCL collective neither detects a dead peer nor handles signals, so a thread
exchanges heartbeats and failure reports through the process group's store.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from digits.errors import summarize_error
from digits.terminal import escape_control_characters

POLL_SECONDS = 1
GRACE_SECONDS = 5  # Time for a rank that is not blocked to exit normally.
MAX_MISSED_HEARTBEATS = 40
FAILURE_COUNT_KEY, CAUSE_KEY, HEARTBEAT_KEY = "digits/failures", "digits/cause", "digits/beat-"
FINISHED_OFFSET = -(2**40)  # Makes the heartbeat counter of a finished rank negative.


class PeerError(Exception):
    """Another rank failed first and has reported the cause."""


@contextmanager
def monitor_ranks(store: Any, rank: int, world_size: int) -> Iterator[None]:
    """Within the block, the first rank to fail raises its error and the others raise PeerError."""
    done = threading.Event()
    initial_failure_count = store.add(FAILURE_COUNT_KEY, 0)
    arguments = store.clone(), rank, world_size, initial_failure_count, done
    store.set(f"{HEARTBEAT_KEY}{rank}", "0")
    threading.Thread(target=_poll_ranks, args=arguments, daemon=True).start()
    try:
        yield
    except Exception as error:
        cause = "another process has ended"
        with suppress(RuntimeError):  # The store's host process may have exited.
            if store.add(
                FAILURE_COUNT_KEY, 1
            ) == initial_failure_count + 1 and not _is_peer_disconnect(error):
                store.set(CAUSE_KEY, f"rank {rank} failed: {summarize_error(error)}")
                cause = ""
            else:
                cause = _read_cause(store) or cause
        if not cause:
            raise
        raise PeerError(cause) from error
    finally:
        done.set()
        with suppress(RuntimeError):
            store.add(f"{HEARTBEAT_KEY}{rank}", FINISHED_OFFSET)


def _is_peer_disconnect(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and " by peer" in str(error)


def _read_cause(store: Any) -> str:
    time.sleep(0.1)  # CAUSE_KEY is set just after FAILURE_COUNT_KEY is incremented.
    return store.get(CAUSE_KEY).decode() if store.check([CAUSE_KEY]) else ""


def _poll_ranks(
    store: Any, rank: int, world_size: int, initial_failure_count: int, done: threading.Event
) -> None:
    """A killed rank reports no failure, so each rank also polls the next rank's heartbeat."""
    cause, last_heartbeat, silent_polls = "", 0, 0
    with suppress(RuntimeError):
        while store.add(FAILURE_COUNT_KEY, 0) == initial_failure_count:
            store.add(f"{HEARTBEAT_KEY}{rank}", 1)
            for neighbour in ((rank + 1 + n) % world_size for n in range(world_size)):
                if (heartbeat := store.add(f"{HEARTBEAT_KEY}{neighbour}", 0)) >= 0:
                    break  # Skip finished ranks: those of a sweep finish at different times.
            silent_polls = silent_polls + 1 if 0 < heartbeat == last_heartbeat else 0
            last_heartbeat = heartbeat
            if silent_polls > MAX_MISSED_HEARTBEATS:
                store.set(CAUSE_KEY, f"rank {neighbour} no longer answers")
                store.add(FAILURE_COUNT_KEY, 1)
            if done.wait(POLL_SECONDS):
                return
        cause = _read_cause(store)
    if not done.wait(GRACE_SECONDS):
        cause = cause or "another process has ended"
        print(f"error: {escape_control_characters(cause)}", file=sys.stderr, flush=True)
        os._exit(1)
