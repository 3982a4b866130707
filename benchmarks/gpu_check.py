"""make gpu-check: the GPU tests and benchmarks, printed as tables for docs/performance.md."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image

from benchmarks.cases import build_cases, build_resnet50_case, format_table, run_case
from benchmarks.runners import ROOT


def run_tests() -> tuple[list[str], bool]:
    """A row for each test function, and whether all passed."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.xml")
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", f"--junitxml={report}"]
        status = subprocess.run([*command, "tests/test_gpu.py"], cwd=ROOT).returncode
        cases = ElementTree.parse(report).iter("testcase")
    outcomes: dict[str, Counter[str]] = {}
    for case in cases:
        name = case.attrib["name"].removeprefix("test_").partition("[")[0].replace("_", " ")
        outcome = next(
            (child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed"
        )
        outcomes.setdefault(name, Counter())[outcome] += 1
    rows = [
        f"| {name} | {', '.join(f'{n} {kind}' for kind, n in counts.items())} |"
        for name, counts in outcomes.items()
    ]
    return ["| Test | Result |", "|---|---|", *rows], status == 0


def write_random_images(directory: Path, size: tuple[int, int], class_size: int) -> Path:
    """Write ten classes of random JPEGs, for measuring speed only."""
    rng = np.random.default_rng(0)
    for split, count in (("train", class_size), ("test", class_size // 5)):
        for label in range(10):
            class_directory = directory / split / str(label)
            class_directory.mkdir(parents=True)
            for index, pixels in enumerate(rng.integers(256, size=(count, 32, 32, 3), dtype="u1")):
                Image.fromarray(pixels).resize(size).save(class_directory / f"{index}.jpg")
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("names", nargs="*", help="tests, or a benchmark case (default: all)")
    parser.add_argument("--images", type=Path, help="CIFAR-10's train and test (default: noise)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: torch.cuda.is_available() is False")
    start, passed = time.perf_counter(), True
    machine = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
    print(f"{machine}, torch {torch.__version__}, CUDA {torch.version.cuda}")
    with tempfile.TemporaryDirectory() as directory:
        images, photos = options.images or Path(directory, "small"), Path(directory, "photos")
        cases = build_cases(gpu=True, image_directory=images)
        del cases["cifar10"], cases["cifar10-joined"], cases["transfer"]  # These are for a CPU.
        cases["resnet50"] = build_resnet50_case(photos, epochs=20, batch_size=256)
        names = options.names or ["tests", *cases]
        if unknown := set(names) - {"tests", *cases}:
            parser.error(f"{', '.join(unknown)} is not among tests, {', '.join(cases)}")
        if "tests" in names:
            rows, passed = run_tests()
            print("", *rows, sep="\n", flush=True)
        if not options.images and any(name.startswith("cifar10") for name in names):
            write_random_images(images, (32, 32), 5000)
        if "resnet50" in names:
            write_random_images(photos, (500, 375), 512)
        for name in filter(cases.__contains__, names):
            try:
                print(f"\n{format_table(name, cases[name], run_case(cases[name], 1))}", flush=True)
            except SystemExit as failure:
                print(f"\n{name} failed:\n{failure}", flush=True)
                passed = False
    print(f"\n{time.perf_counter() - start:.0f} s in total")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
