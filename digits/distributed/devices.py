"""Device selection. A GPU that is present but unusable is an error, not a fallback to the CPU."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from digits.distributed.environment import Launch, get_env_int
from digits.errors import UserError, summarize_error
from digits.terminal import log_warning

NVIDIA_DEVICE_DIRECTORY = Path("/dev")
BUILD_HINT = "pytorch.org lists the builds"


def select_gpu(device: str, launch: Launch) -> bool:
    options = launch.options
    if device == "cuda" and options.requests_cpu:
        raise UserError("device=cuda contradicts the launcher, which was told to use the CPU")
    if device == "cpu" or options.requests_cpu:
        return False
    if not torch.cuda.is_available():
        _check_cpu_fallback(device, launch)
        return False
    _check_architecture()
    _assign_gpu(launch)
    return True


def select_inference_device(device: str | torch.device) -> torch.device:
    """`auto` takes a GPU only if torch can use it, as a CPU gives the same predictions."""
    if (name := str(device)) == "auto":
        with suppress(UserError):
            return select_inference_device("cuda" if torch.cuda.is_available() else "cpu")
        return torch.device("cpu")
    try:
        selected = torch.device(name)
    except RuntimeError:
        raise UserError(f"device should be auto, cpu, cuda or cuda:N, not {name!r}") from None
    if selected.type == "cuda":
        if not torch.cuda.is_available():
            raise UserError(_diagnose_unusable_gpu() or "the device is cuda, but torch sees no GPU")
        _check_architecture()
    return selected


def _check_cpu_fallback(device: str, launch: Launch) -> None:
    """Raise UserError with the reason why CUDA is unavailable, unless no GPU is expected."""
    if diagnosis := _diagnose_unusable_gpu():
        raise UserError(f"{diagnosis}; or set device=cpu")
    if allocated_gpus := get_env_int("SLURM_GPUS_ON_NODE"):
        raise UserError(
            f"Slurm allocated {allocated_gpus} GPUs on this node, but torch can use none: "
            "check the driver with nvidia-smi, or set device=cpu"
        )
    if device == "cuda":
        raise UserError("device=cuda, but torch sees no GPU")
    if launch.options.requests_gpu:
        raise UserError(
            "the launcher's gpu_ids requests a GPU, but torch sees none; or set device=cpu"
        )
    if launch.options.multi_gpu:
        log_warning(
            "--multi_gpu found no GPU, so its processes train on the CPU; "
            "set device=cuda to make this an error"
        )


def _diagnose_unusable_gpu() -> str | None:
    """Return why torch cannot use the installed GPU, or None if no GPU is visible."""
    if torch.version.cuda is None:
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        is_cpu_job = "SLURM_JOB_ID" in os.environ and not get_env_int("SLURM_GPUS_ON_NODE")
        if is_hidden or is_cpu_job or not any(NVIDIA_DEVICE_DIRECTORY.glob("nvidia[0-9]*")):
            return None
        return f"there is a GPU, but this torch has no CUDA: install one that has ({BUILD_HINT})"
    if not torch.cuda.device_count():  # Queries NVML, which works with any driver version.
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "too old" not in str(error) and "insufficient" not in str(error):
            return f"there is a GPU, but CUDA does not start ({summarize_error(error)})"
    return (
        f"the NVIDIA driver is too old for this torch, which needs CUDA {torch.version.cuda}: "
        f"update it, or install torch for the CUDA version that nvidia-smi shows ({BUILD_HINT})"
    )


def _check_architecture() -> None:
    architectures = [
        int(match[1])
        for name in torch.cuda.get_arch_list()
        if (match := re.search(r"sm_(\d+)", name))
    ]
    major, minor = torch.cuda.get_device_capability(0)
    if architectures and 10 * major + minor < min(architectures):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(0)}: "
            f"install a build for an older CUDA ({BUILD_HINT}); or set device=cpu"
        )


def _assign_gpu(launch: Launch) -> None:
    """Adjust LOCAL_RANK, which Accelerate and DDP use as the device index."""
    gpu_count, env = torch.cuda.device_count(), os.environ
    if launch.world_size == 1:
        return
    binding = " ".join(env.get(name, "") for name in ("SLURM_TRES_BIND", "SLURM_TRES_PER_TASK"))
    is_bound = "gpu" in binding or "SLURM_GPUS_PER_TASK" in env or "SLURM_GPU_BIND" in env
    if gpu_count >= launch.local_world_size:
        return
    if launch.shares_gpus:
        env["LOCAL_RANK"] = str(get_env_int("LOCAL_RANK") % gpu_count)
    elif is_bound and launch.is_srun_task:  # Each Slurm task sees only its own GPUs.
        env["LOCAL_RANK"] = "0"
    else:
        raise UserError(
            f"{launch.local_world_size} processes on this node, but only {gpu_count} GPUs"
        )
