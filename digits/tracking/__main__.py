"""The mirror process, which `Tracker` starts for each run.

It reads its settings from stdin, replies with READY_REPLY or REJECTED_PREFIX, reads the run to
mirror, and uploads it until stdin closes. Any other line on stdout is a message for the user.
"""

import json
import os
import signal
import sys
import tempfile

from digits.errors import summarize_error
from digits.files import create_temporary_directory
from digits.terminal import discard_output


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # Slurm signals every process of a job.
    # wandb's service must not inherit stdout, or the pipe could stay open after this process exits.
    sys.stdout = os.fdopen(os.dup(1), "w")
    discard_output(1)
    # wandb creates temporary directories on import, and removes them only in its exit handlers.
    try:
        with create_temporary_directory() as directory:
            os.environ["TMPDIR"] = tempfile.tempdir = str(directory)
            from digits.tracking.mirror import run_mirror

            run_mirror(**json.loads(sys.stdin.readline()))
    except Exception as error:
        print(f"W&B: not mirroring ({summarize_error(error)})", flush=True)
    finally:
        os._exit(0)  # wandb's exit handlers wait for a server that may never respond.


if __name__ == "__main__":
    main()
