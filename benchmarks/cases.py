"""Benchmark cases: the runners that do the same work, and the timing that compares them."""

import math
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runners import (
    Result,
    Runner,
    create_baseline_runner,
    create_baseline_sweep_runner,
    create_concurrent_runner,
    create_digits_runner,
    create_digits_sweep_runner,
    create_script_runner,
    run_minimal_script,
)
from digits.distributed.hardware import has_bf16


@dataclass(frozen=True)
class BenchmarkCase:
    runners: dict[str, Runner]  # Ratios are relative to the first.
    rounds: int = 3
    timing_key: str = "train_seconds"


def build_cases(
    gpu: bool = False, epochs: int = 0, image_directory: Path | None = None, tutorials: bool = False
) -> dict[str, BenchmarkCase]:
    def build_mnist_case(recipe: str, epochs: int) -> BenchmarkCase:
        runners = _create_variants(gpu, recipe, f"epochs={epochs}")
        for kind in ["resident", "tutorial", "lightning"] if tutorials else ["resident"]:
            runners[kind] = create_baseline_runner(kind, recipe, epochs)
        return BenchmarkCase(runners, 2 if gpu else 5)

    fast = _create_variants(gpu, "fast") | {"record": create_baseline_runner("record", "fast")}
    cases = {
        "fast": BenchmarkCase(fast, 3 if gpu else 10),
        "mlp": build_mnist_case("mlp", epochs or (2 if gpu else 5)),
        "lenet": build_mnist_case("lenet", epochs or 2),
        "cnn": build_mnist_case("cnn", epochs or (2 if gpu else 1)),
    }
    if image_directory:
        cases |= _build_cifar10_cases(gpu, image_directory.absolute())
        cases["transfer"] = _build_transfer_case(image_directory.absolute())
    return cases | (_build_gpu_cases(image_directory) if gpu else _build_cpu_cases())


def _create_variants(gpu: bool, recipe: str, *overrides: str) -> dict[str, Runner]:
    """digits with its defaults, and without CUDA graphs or bf16 where those apply."""
    runners = {"digits": create_digits_runner(recipe, *overrides)}
    if gpu:
        runners["digits eager"] = create_digits_runner(recipe, *overrides, "cuda_graph=no")
        runners["digits, NCCL group of one"] = create_digits_runner(
            recipe, *overrides, program=("-m", "benchmarks.group_of_one", "train")
        )
    elif has_bf16(gpu) and recipe not in ("mlp", "lenet"):  # These two default to fp32.
        runners["digits fp32"] = create_digits_runner(recipe, *overrides, "precision=fp32")
    return runners


def _build_cifar10_cases(gpu: bool, image_directory: Path) -> dict[str, BenchmarkCase]:
    arguments = ["cifar10", f"data.source={image_directory}"]
    one_epoch = _create_variants(gpu, *arguments, "epochs=1")
    one_epoch["digits streamed"] = create_digits_runner(*arguments, "epochs=1", "data.stream=yes")
    for workers in (0, 2):
        one_epoch[f"{workers} workers"] = create_script_runner(
            "image_folder", image_directory, workers
        )
    short_run = [*arguments, "stop_at_step=70", "threads=1", "device=cpu"]
    two_processes = {
        "distributed": create_digits_runner(*short_run, processes=2),
        "independent": create_concurrent_runner(create_digits_runner(*short_run, "batch_size=250")),
    }
    whole_command = {"digits": create_digits_runner(*arguments, launcher=True)}
    return {
        "cifar10-speed": BenchmarkCase(one_epoch, 2, "seconds_per_1000"),
        "cifar10-joined": BenchmarkCase(two_processes, 3, "warm_seconds_per_1000"),
        "cifar10": BenchmarkCase(whole_command, 3, "wall_seconds"),
    }


def _build_transfer_case(photo_directory: Path) -> BenchmarkCase:
    runners = {"digits": create_digits_runner("transfer", f"data.source={photo_directory}")}
    for name, epochs in ("resnet18.tv_in1k", 5), ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 3):
        runners[f"timm, {name}"] = create_script_runner(
            "timm_loop", photo_directory, epochs, 16, name
        )
    return BenchmarkCase(runners, 3, "wall_seconds")


def _build_gpu_cases(image_directory: Path | None) -> dict[str, BenchmarkCase]:
    sweep = {
        "digits": create_digits_sweep_runner("mlp", 48, "--per-gpu=24"),
        "resident": create_baseline_sweep_runner("resident", "mlp", 48, concurrency=8),
    }
    cases = {"sweep": BenchmarkCase(sweep, 1, "wall_seconds")}
    if image_directory:
        arguments = "cifar10-fast", f"data.source={image_directory.absolute()}"
        runners = {
            "digits": create_digits_runner(*arguments),
            "digits compiled": create_digits_runner(*arguments, "compile=yes", "deterministic=no"),
            "airbench": create_script_runner("airbench", image_directory.absolute()),
        }
        cases["cifar10-fast"] = BenchmarkCase(runners, 3, "warm_seconds_per_1000")
    return cases


def build_resnet50_case(photo_directory: Path, epochs: int, batch_size: int) -> BenchmarkCase:
    overrides = [
        *("model.name=timm/resnet50", "model.weights=none", "data.size=224", "deterministic=no"),
        *("data.prepare=crop", "augment={resized_crop: 0.08, flip: yes}"),
        "optimizer={name: adamw, lr: 0.0003, weight_decay: 0.05}",
        *(f"data.source={photo_directory}", f"epochs={epochs}", f"batch_size={batch_size}"),
    ]
    runners = {
        "digits": create_digits_runner("mlp", *overrides),
        "timm": create_script_runner("timm_loop", photo_directory, epochs, batch_size),
    }
    return BenchmarkCase(runners, 1, "wall_seconds")


def _build_cpu_cases() -> dict[str, BenchmarkCase]:
    def build_scaling_case(recipe: str, override: str) -> BenchmarkCase:
        runners = {
            f"{n} x 1 thread": create_digits_runner(recipe, "threads=1", override, processes=n)
            for n in (2, 1)
        }
        return BenchmarkCase(runners, 2)

    sweep = {
        "digits": create_digits_sweep_runner("mlp", 12),
        "resident": create_baseline_sweep_runner("resident", "mlp", 12),
    }
    whole_command = {
        "digits": create_digits_runner("default"),
        "digits, launched": create_digits_runner("default", launcher=True),
        "tutorial mlp": create_baseline_runner("tutorial", "mlp"),
    }
    resnet18 = _create_variants(False, "resnet18")
    resnet18["tutorial"] = create_baseline_runner("tutorial", "resnet18")
    startup = {
        "digits": create_digits_runner("default", "stop_at_step=1", launcher=True),
        "bare": run_minimal_script,
    }
    return {
        "sweep": BenchmarkCase(sweep, 3, "wall_seconds"),
        "default": BenchmarkCase(whole_command, 5, "wall_seconds"),
        "resnet18": BenchmarkCase(resnet18, 1),
        "scaling-lenet": build_scaling_case("lenet", "epochs=2"),
        "scaling-default": build_scaling_case("default", "epochs=2"),
        "scaling-resnet18": build_scaling_case("resnet18", "data.limit=3000"),
        "startup": BenchmarkCase(startup, 5, "startup_seconds"),
        "best": BenchmarkCase({"digits": create_digits_runner("best")}),
    }


def run_case(
    case: BenchmarkCase, rounds: int | None = None, first_seed: int = 100
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in case.runners}
    for seed in range(first_seed, first_seed + (rounds or case.rounds)):
        # Interleave the runners, so that background load affects them equally.
        for name, runner in case.runners.items():
            with tempfile.TemporaryDirectory() as directory:
                results[name].append(runner(Path(directory, "run"), seed))
    return results


def format_table(title: str, case: BenchmarkCase, results: dict[str, list[Result]]) -> str:
    timing = f"Median {case.timing_key} (range)"
    lines = [
        f"| {title} | Rounds | {timing} | Ratio to the first | Whole command, s | Accuracy, % |"
    ]
    lines.append("|---" * 6 + "|")
    reference = None
    for name, runs in results.items():
        times = [run[case.timing_key] for run in runs]
        median = statistics.median(times)
        reference, accuracy = reference or median, ""
        if scores := [100 * run["test_accuracy"] for run in runs if "test_accuracy" in run]:
            deviation = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
            accuracy = f"{statistics.mean(scores):.2f}{deviation}"
        seconds = f"{median:.3g} ({min(times):.3g} to {max(times):.3g})"
        whole = statistics.median(run.get("wall_seconds", math.nan) for run in runs)
        lines.append(
            f"| {name} | {len(runs)} | {seconds} | {median / reference:.2f} | {whole:.3g} "
            f"| {accuracy} |"
        )
    return "\n".join(lines)
