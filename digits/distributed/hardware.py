"""Hardware-dependent settings: precision, thread count and memory limit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

from digits.config.schema import Config
from digits.distributed.environment import (
    Launch,
    count_usable_cores,
    get_env_int,
    get_omp_thread_count,
    get_usable_memory,
)
from digits.distributed.launcher import LauncherOptions, is_accelerate_launch
from digits.errors import UserError
from digits.terminal import log_warning

MIN_BF16_CHANNELS = 32  # In narrower convolutions, the casts cancel bf16's gain on a CPU.
FP16_WITHOUT_GPU_MESSAGE = "precision fp16 needs a GPU: on a CPU use bf16 or fp32"
FP32_BACKENDS: list[Any] = [
    attrgetter(name)(torch.backends)
    for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
]


def set_tf32(is_allowed: bool) -> None:
    """torch has two interfaces for this, and reading the older one fails if they disagree."""
    torch.backends.cudnn.allow_tf32 = is_allowed
    torch.set_float32_matmul_precision("high" if is_allowed else "highest")
    for backend in FP32_BACKENDS:
        backend.fp32_precision = "tf32" if is_allowed else "ieee"


@contextmanager
def preserve_backend_settings() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        for backend in FP32_BACKENDS:  # Restored last, as the older interface overwrites them.
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        for name in ("deterministic", "benchmark", "allow_tf32"):
            with suppress(RuntimeError):
                stack.callback(setattr, cudnn, name, getattr(cudnn, name))
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield


@contextmanager
def use_exact_fp32(device: torch.device) -> Iterator[None]:
    """Without TF32, a GPU's scores and predictions are a CPU's."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(preserve_backend_settings())
            set_tf32(False)
        yield


def has_bf16(gpu: bool) -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False) if gpu else cpu_has_bf16()


def choose_precision(
    config: Config, launcher: LauncherOptions, gpu: bool, all_have_bf16: bool
) -> str:
    precision = (launcher.precision or "auto") if config.precision == "auto" else config.precision
    if launcher.precision_is_flag and precision != launcher.precision:
        raise UserError(f"precision={precision} contradicts the launcher's --mixed_precision")
    if launcher.precision not in (None, precision):
        log_warning(
            f"precision={precision} replaces the {launcher.precision} of the launcher's config file"
        )
    if precision == "auto" and gpu:
        return "bf16" if all_have_bf16 else "fp16"
    if precision == "auto":
        is_wide = any(conv.channels >= MIN_BF16_CHANNELS for conv in config.model.convs)
        benefits_from_bf16 = is_wide or config.model.kind in ("reader", "resnet", "timm")
        return "bf16" if all_have_bf16 and benefits_from_bf16 else "fp32"
    if precision not in ("fp32", "bf16", "fp16"):
        raise UserError(f"the launcher's {precision} is not supported: use bf16 or fp16")
    if precision == "fp16" and not gpu:
        raise UserError(FP16_WITHOUT_GPU_MESSAGE)
    if precision == "bf16" and gpu and not all_have_bf16:
        raise UserError(
            "precision bf16 is not supported by every GPU of this run: use fp16 or fp32"
        )
    return precision


def cpu_has_bf16() -> bool:
    """Whether the CPU has bf16 instructions and oneDNN may use them. Emulation is far slower."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def choose_threads(config: Config, launch: Launch, process_count: int) -> int:
    """Return this process's thread count, where `process_count` ranks share its CPUs."""
    requested_counts = {config.threads, launch.options.threads} - {None, 0}
    if len(requested_counts) > 1:
        raise UserError(
            f"threads={config.threads} contradicts the launcher's "
            f"num_cpu_threads_per_process={launch.options.threads}"
        )
    core_count = count_usable_cores(launch.cpus, process_count, launch.local_world_size)
    omp_thread_count = get_omp_thread_count()
    if launch.options.requests_cpu and is_accelerate_launch():
        # With --cpu, accelerate sets OMP_NUM_THREADS from the whole machine's core count.
        omp_thread_count = min(omp_thread_count, core_count)
    return config.threads or launch.options.threads or omp_thread_count or core_count


def get_device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        trials_per_gpu = get_env_int("DIGITS_GPU_SHARERS", default=1)
        return torch.cuda.get_device_properties(device).total_memory // trials_per_gpu
    return get_usable_memory()
