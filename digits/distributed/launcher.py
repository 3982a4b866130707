"""The options passed to `accelerate launch`.

The launcher does not export some of its options, and exports others so that an explicit choice
is indistinguishable from the default, so they are read from its command line and config file.
"""

import argparse
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from digits.errors import UserError
from digits.files import read_text

LAUNCHER_PATTERN = re.compile(
    r"accelerate( launch|-launch|\.commands\.launch|/commands/launch\.py)\b"
)
OPTION_NAMES = [
    "config_file",
    "mixed_precision",
    "gradient_accumulation_steps",
    "gpu_ids",
    "num_processes",
    "num_machines",
    "gradient_clipping",
    "num_cpu_threads_per_process",
]
UNSUPPORTED_FEATURES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
}


@dataclass(frozen=True)
class LauncherOptions:
    precision: str | None = None
    precision_is_flag: bool = False  # The `precision` key overrides a config file, but not a flag.
    requests_cpu: bool = False
    requests_gpu: bool = False
    multi_gpu: bool = False  # The --multi_gpu flag only, which can also start CPU processes.
    process_count: int = 0
    threads: int = 0


def is_accelerate_launch() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ


def read_launcher_options() -> LauncherOptions:
    """Raises UserError, naming the option, if the trainer does not support one."""
    for variable, name in UNSUPPORTED_FEATURES.items():
        if _get_env_bool(variable):
            raise UserError(f"the launcher's {name} is not supported: digits trains with DDP")
    flags = _parse_flags(_find_launcher_arguments()) if is_accelerate_launch() else {}
    options = _read_config_file(flags) | flags if flags else {}
    exported_steps = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
    steps = options.get("gradient_accumulation_steps") or exported_steps
    if str(steps) not in ("None", "1"):
        raise UserError(
            f"the launcher's gradient_accumulation_steps is not supported: set accumulate={steps}, "
            "which splits each batch of batch_size into micro-batches"
        )
    if "gradient_clipping" in options:
        raise UserError("the launcher's gradient_clipping is not supported: set clip")
    exported_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    # YAML reads a bare `no` as False.
    precision = {"no": "fp32", "false": "fp32"}.get(str(options.get("mixed_precision")).lower())
    requests_cpu = _get_env_bool("ACCELERATE_USE_CPU") or bool(options.get("use_cpu"))
    gpu_ids = options.get("gpu_ids")
    requests_cpu = requests_cpu or "-1" in str(gpu_ids).split(",")
    return LauncherOptions(
        precision=precision if exported_precision == "no" else exported_precision,
        precision_is_flag="mixed_precision" in flags,
        requests_cpu=requests_cpu,
        requests_gpu=not requests_cpu and gpu_ids is not None,
        multi_gpu=bool(flags.get("multi_gpu")),
        process_count=max(
            int(options.get(name) or 0) for name in ("num_processes", "num_machines")
        ),
        threads=int(options.get("num_cpu_threads_per_process") or 0),
    )


def _get_env_bool(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def _find_launcher_arguments() -> list[str]:
    """Return the launcher's command line without the training script's arguments."""
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            arguments = process.cmdline()
            if LAUNCHER_PATTERN.search(" ".join(arguments[:4])):
                script_arguments = sys.argv[1:]
                if script_arguments and arguments[-len(script_arguments) :] == script_arguments:
                    return arguments[: -len(script_arguments)]
                return arguments
    return []


def _parse_flags(arguments: list[str]) -> dict[str, Any]:
    if not arguments:
        return {}
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for name in OPTION_NAMES:
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
    parser.add_argument("--multi_gpu", "--multi-gpu", action="store_true", default=False)
    parser.add_argument("--cpu", action="store_true", default=False)
    return vars(parser.parse_known_args(arguments)[0])


def _read_config_file(flags: dict[str, Any]) -> dict[str, Any]:
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    default = Path(os.environ.get("HF_HOME", cache), "accelerate/default_config.yaml").expanduser()
    if "config_file" not in flags and (flags["cpu"] or not default.is_file()):
        return {}
    return yaml.safe_load(read_text(Path(flags.get("config_file", default)))) or {}
