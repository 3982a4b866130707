"""The lock that gives one job a run's or a sweep's directory."""

import fcntl
import os
from pathlib import Path

from filelock import SoftFileLease, Timeout

from digits.distributed.environment import get_env_int
from digits.errors import InUseError, UserError

LEASE_SUFFIX = ".lease"
LEASE_SECONDS = 15  # After its holder on another node was killed.


class DirectoryLock:
    """An flock, which ends with its holder, and a lease, as an flock may cover only one node."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lease = SoftFileLease(
            f"{path}{LEASE_SUFFIX}", lease_duration=LEASE_SECONDS, thread_local=False
        )
        if self._is_held_by_earlier_attempt():  # After a node failure, it can still be alive.
            path.unlink(missing_ok=True)
            Path(self._lease.lock_file).unlink(missing_ok=True)
        self._file = path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lease.acquire(timeout=1.2 * LEASE_SECONDS)
        except BlockingIOError, Timeout:
            self._file.close()
            raise InUseError(f"{path.parent} is in use by another job") from None

    def record_owner(self) -> None:
        owner = f"{os.environ.get('SLURM_JOB_ID', '')} {get_env_int('SLURM_RESTART_COUNT')}"
        self._file.truncate(0)
        self._file.write(owner.encode())

    def check_held(self) -> None:
        owner = self._lease.owner
        if not (owner and owner.token == self._lease.token):
            raise UserError(f"{self.path.parent} was removed, or taken over by another launch")

    def close(self) -> None:
        self._lease.release()
        fcntl.flock(self._file, fcntl.LOCK_UN)  # A forked worker may still have the file open.
        self._file.close()

    def _is_held_by_earlier_attempt(self) -> bool:
        job, _, restarts = (self.path.read_text() if self.path.exists() else "").partition(" ")
        is_same_job = bool(job) and job == os.environ.get("SLURM_JOB_ID")
        return is_same_job and int(restarts or 0) < get_env_int("SLURM_RESTART_COUNT")
