"""Run a Python script in a process forked from a server that has already imported torch."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "accelerate"])


class Fork:
    """A substitute for `Popen([python, script, ...])` that captures stdout and stderr.

    All forks share one hash seed, so they cannot detect a dependence on set iteration order.
    """

    def __init__(self, command, env):
        assert command[0] == sys.executable
        self.stdout = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._process = CONTEXT.Process(
            target=_run_script, args=(command[1:], env, self.stdout.name)
        )
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, "timed out"
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self.stdout.read(), None


def _run_script(arguments, env, output_path):
    os.environ.clear()
    os.environ.update(env)
    with Path(output_path).open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    torch.seed()  # Reseed, as a new interpreter would.
    np.random.seed()
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
