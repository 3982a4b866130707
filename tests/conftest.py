import importlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from filelock import FileLock
from forks import Fork
from helpers import ROOT, TINY_RECIPE, read_splits
from hypothesis import settings

from digits.checkpoint.run_directory import RunDirectory
from digits.cli import execute_command
from digits.training import job

settings.register_profile(
    "deterministic", derandomize=True, deadline=None, max_examples=40, database=None
)
settings.load_profile("deterministic")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_except(*ids): mark all cases slow except `ids`")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Apply `slow_except` to the cases of one parametrized test function."""
    items = yield
    if isinstance(items, list) and items and (marker := items[0].get_closest_marker("slow_except")):
        case_ids = [item.callspec.id for item in items]
        assert set(marker.args) <= set(case_ids), f"slow_except{marker.args} is not in {case_ids}"
        for item in items:
            if item.callspec.id not in marker.args:
                item.add_marker(pytest.mark.slow)
    return items


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test is slow if one of its fixtures trains a model to a useful accuracy."""
    for item in items:
        if {"trained_run", "base_run"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Isolate the tests from the network, a real Slurm cluster and the user's settings."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("WANDB_", "SLURM_", "SBATCH_", "ACCELERATE_", "DIGITS_", "OMP_")):
                patch.delenv(name)
        for name, value in {
            "WANDB_MODE": "disabled",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": "http://127.0.0.1:9",
            "WANDB_CONFIG_DIR": home / "wandb",
            "WANDB_CACHE_DIR": home / "wandb-cache",
            "NETRC": home / "netrc",
            "HF_HOME": home / "hf",
            "HF_HUB_OFFLINE": "1",
            "DIGITS_DATA": home / "data",
            "DIGITS_MIRROR": "http://127.0.0.1:9",
            "SLURM_CONF": home / "no-slurm.conf",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "ACCELERATE_USE_CPU": "true",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": ROOT,
            "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}",  # noqa: PTH120
        }.items():
            patch.setenv(name, str(value))
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def mnist():
    splits = read_splits("mnist")
    return splits["train"], splits["test"]


@pytest.fixture(scope="session")
def small_dataset(mnist, tmp_path_factory):
    """The `data.source` override for a dataset of 650 training and 601 test images."""
    path = tmp_path_factory.mktemp("data") / "small.npz"
    train, test = mnist[0][:650], mnist[1][:601]
    np.savez(
        path, x_train=train.pixels, y_train=train.labels, x_test=test.pixels, y_test=test.labels
    )
    return f"data.source={path}"


@contextmanager
def disable_reports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "_draw_report", lambda *_: None)
        yield


def train_in_process(*arguments, report=False, status=0):
    """Run `digits train` in this process, to avoid the import time."""
    with nullcontext() if report else disable_reports():
        assert execute_command(["train", *map(str, arguments)]) == status


@pytest.fixture
def write_plugin(monkeypatch):
    """write_plugin(name, source) writes a module to the working directory for one test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module_names = []

    def write_module(name, source):
        Path(f"{name}.py").write_text(textwrap.dedent(source))
        module_names.append(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()

    yield write_module
    for name in module_names:
        sys.modules.pop(name, None)


@pytest.fixture
def run_train(small_dataset, tmp_path):
    """run_train(*overrides, name=, config=) trains on `small_dataset`; returns a RunDirectory."""

    def run_recipe(*overrides, name="run", config="mlp", **options):
        if not any(str(override).startswith("data.source") for override in overrides):
            overrides = (small_dataset, *overrides)
        run = RunDirectory(tmp_path / name)
        train_in_process("--config", config, f"run_dir={run.path}", *overrides, **options)
        return run

    return run_recipe


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, isolated_environment):
    """The path of a finished MNIST run with a test accuracy above 98%."""
    path, base = tmp_path_factory.mktemp("trained") / "run", tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared-run"
    with FileLock(f"{shared}.lock"):  # Only the first of xdist's workers trains it.
        if not shared.exists():
            train_in_process("epochs=0.6", "batch_size=128", f"run_dir={shared}", report=True)
    return shutil.copytree(shared, path)


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory):
    """The path of a recipe that enables every feature whose state a resume must restore."""
    path = tmp_path_factory.mktemp("recipes") / "tiny.yaml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture
def spawn_process():
    """spawn_process(*command, env=) starts a subprocess."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    yield from manage_processes(partial(subprocess.Popen, text=True, **pipes))


@pytest.fixture
def fork_process():
    """Like `spawn_process`, for a Python script whose start-up is not under test."""
    yield from manage_processes(Fork)


def manage_processes(process_class):
    """Yield a function that starts processes, and kill those still running at teardown."""
    processes = []

    def start_process(*command, env=(), **options):
        env = {k: str(v) for k, v in (os.environ | dict(env)).items() if v is not None}
        processes.append(process := process_class(list(map(str, command)), env=env, **options))
        return process

    yield start_process
    for process in processes:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def run_command(capsys):
    """Run a command in this process, and return its exit status and stdout. Sets `.stderr`."""

    def run_arguments(*arguments):
        capsys.readouterr()
        status = execute_command(list(map(str, arguments)))
        output, run_arguments.stderr = capsys.readouterr()
        return status, output

    return run_arguments


@pytest.fixture
def run_evaluate(run_command):
    return lambda *arguments: json.loads(run_command("evaluate", *arguments, "--json")[1])


@pytest.fixture
def run_predict(run_command):
    return lambda *arguments: list(
        map(json.loads, run_command("predict", *arguments, "--json")[1].splitlines())
    )
