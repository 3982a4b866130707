"""Launcher options and device selection, with a mocked `torch.cuda`."""

import os
from pathlib import Path

import pytest
import torch
from helpers import ROOT, load_config, wait_for_exit, write_mock_cpu_script

from digits.checkpoint.run_directory import RunDirectory
from digits.distributed import devices, hardware, launcher
from digits.distributed.environment import read_launch
from digits.distributed.launcher import LauncherOptions
from digits.errors import UserError

CONFIG_DIRECTORY = ROOT / "configs/accelerate"
TWO_TASKS = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}
TWO_TASKS |= {"SLURM_GTIDS": "0,1", "MASTER_ADDR": "127.0.0.1"}
TWO_RANKS = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}


@pytest.fixture
def select_device(monkeypatch):
    """select_device(...) mocks the launcher and hardware, and returns whether a GPU is used."""

    def select_mocked_device(
        device="auto", flags=None, env=(), gpus=0, is_usable=True, capability=(9, 0), cuda="13.0"
    ):
        def init_cuda():
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

        exported = {} if flags is None else {"ACCELERATE_MIXED_PRECISION": "no", "HF_HOME": "hf"}
        monkeypatch.setattr(os, "environ", exported | dict(env))
        monkeypatch.setattr(
            launcher, "_find_launcher_arguments", lambda: ["accelerate", "launch", *map(str, flags)]
        )
        monkeypatch.setattr(devices, "NVIDIA_DEVICE_DIRECTORY", Path())
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for name, return_value in {
            "is_available": bool(gpus and is_usable),
            "device_count": gpus,
            "get_arch_list": ["sm_75", "sm_90", "compute_90"],
            "get_device_capability": capability,
            "get_device_name": "Tesla V100",
        }.items():
            monkeypatch.setattr(
                torch.cuda, name, lambda *_, return_value=return_value: return_value
            )
        monkeypatch.setattr(torch.cuda, "init", init_cuda)
        return devices.select_gpu(device, read_launch())

    return select_mocked_device


@pytest.mark.parametrize(
    ("machine", "is_gpu", "local_rank"),
    [
        ({}, False, None),
        ({"gpus": 1}, True, None),
        ({"gpus": 1, "flags": ["--gpu_ids", "GPU-1a2b"]}, True, None),
        ({"gpus": 1, "is_usable": False, "device": "cpu"}, False, None),
        ({"gpus": 1, "flags": ["--config_file", CONFIG_DIRECTORY / "cpu.yaml"]}, False, None),
        (
            {"flags": ["--config_file", CONFIG_DIRECTORY / "multi-node.yaml"], "env": TWO_RANKS},
            False,
            "1",
        ),
        ({"flags": [], "env": {"MASTER_PORT": "29500"}}, False, None),
        ({"gpus": 1, "env": {"SLURM_GPUS_PER_TASK": "1"}}, True, None),
        ({"gpus": 1, "env": {"LOCAL_RANK": "0"}}, True, None),
        ({"gpus": 2, "env": TWO_TASKS}, True, "1"),
        ({"gpus": 1, "env": TWO_TASKS | {"SLURM_GPUS_PER_TASK": "1"}}, True, "0"),
        ({"gpus": 1, "env": TWO_TASKS | {"SLURM_TRES_BIND": "gres/gpu:per_task:1"}}, True, "0"),
        ({"gpus": 1, "env": TWO_RANKS | {"DIGITS_BACKEND": "gloo"}}, True, "0"),
    ],
)
def test_device_selection_and_local_rank(select_device, machine, is_gpu, local_rank):
    assert (select_device(**machine), os.environ.get("LOCAL_RANK")) == (is_gpu, local_rank)


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"device": "cuda"}, "torch sees no GPU"),
        ({"flags": ["--config_file", CONFIG_DIRECTORY / "gpu.yaml"]}, "requests a GPU"),
        (
            {"flags": [f"--config-file={CONFIG_DIRECTORY}/multi-gpu.yaml"], "env": TWO_RANKS},
            "requests a GPU",
        ),
        (
            {"gpus": 1, "is_usable": False},
            "driver is too old .* needs CUDA 13.0: update it, or install",
        ),
        ({"gpus": 1, "capability": (7, 0)}, "no kernels for the Tesla V100"),
        ({"gpus": 1, "env": TWO_RANKS}, "2 processes on this node, but only 1 GPUs"),
        ({"env": {"SLURM_GPUS_ON_NODE": "2"}}, "Slurm allocated 2 GPUs"),
        ({"gpus": 1, "device": "cuda", "env": {"ACCELERATE_USE_CPU": "True"}}, "contradicts"),
        ({"flags": ["--gradient_accumulation_steps", "4"]}, "set accumulate=4"),
        ({"env": {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}}, "set accumulate=4"),
        ({"flags": ["--gradient_clipping", "1"]}, "set clip"),
        ({"flags": ["--num_machines", "2"]}, "2 processes were asked for, but 1 started"),
        ({"env": {"ACCELERATE_USE_FSDP": "true"}}, "FSDP is not supported"),
        ({"env": {"ACCELERATE_USE_DEEPSPEED": "true"}}, "DeepSpeed is not supported"),
    ],
)
def test_unsupported_launch_is_rejected(select_device, machine, message):
    with pytest.raises(UserError, match=message):
        select_device(**machine)


def test_cpu_build_with_gpu_present_is_rejected(select_device):
    assert not select_device(cuda=None)
    Path("nvidia0").touch()
    with pytest.raises(UserError, match="this torch has no CUDA"):
        select_device(cuda=None)


@pytest.mark.parametrize(
    ("recipe", "requested", "launcher_precision", "gpu", "has_bf16", "expected"),
    [
        ("cnn", "auto", None, False, True, "bf16"),
        ("cnn", "auto", None, False, False, "fp32"),
        ("mlp", "auto", None, False, True, "fp32"),
        ("mlp", "auto", "bf16", False, False, "bf16"),
        ("cnn", "fp32", "bf16", False, True, "fp32"),
        ("mlp", "auto", None, True, True, "bf16"),
        ("mlp", "auto", None, True, False, "fp16"),
        ("mlp", "auto", "fp32", True, True, "fp32"),
    ],
)
def test_precision_selection(recipe, requested, launcher_precision, gpu, has_bf16, expected):
    config = load_config(recipe, [f"precision={requested}"])
    assert (
        hardware.choose_precision(config, LauncherOptions(launcher_precision), gpu, has_bf16)
        == expected
    )


def test_conflicting_precision_is_rejected():
    config = load_config("mlp", ["precision=bf16"])
    with pytest.raises(UserError, match="contradicts"):
        hardware.choose_precision(config, LauncherOptions("fp16", True), True, True)
    with pytest.raises(UserError, match="not supported by every GPU"):
        hardware.choose_precision(config, LauncherOptions(), True, False)


@pytest.mark.slow
def test_accelerate_precision_and_thread_flags_apply(spawn_process, small_dataset):
    flags = ["--mixed_precision", "no", "--num_cpu_threads_per_process", "1"]
    arguments = ["--config=cnn", small_dataset, "stop_at_step=0", "run_dir=run", "--local-rank=0"]
    command = ["accelerate", "launch", *flags, write_mock_cpu_script(), *arguments]
    wait_for_exit(spawn_process(*command, env={"MASTER_PORT": 29500}))
    summary = RunDirectory(Path("run")).read_summary()
    assert (summary["precision"], summary["threads"]) == ("fp32", 1)
