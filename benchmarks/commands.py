"""python -m benchmarks.commands: the time and peak memory of each command, by input size."""

import itertools
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.runners import OFFLINE_ENVIRONMENT
from digits.data.sources.base import ArraySource
from digits.data.sources.catalog import read_source

SAMPLE_COUNTS = (100, 60_000, 600_000)
FILE_COUNTS = (1, 1000, 10_000)
LINE_COUNTS = (60, 600, 6000)
TRIAL_COUNTS = (1, 12, 120)
TRAIN_MLP = "digits train --config mlp epochs=1"
FINETUNE_READER = "digits train --config finetune init_from=reader"
# Each command runs once for each of its sizes, which is substituted for {n}.
COMMANDS: dict[str, Sequence[int]] = {
    "digits train --help": [1],
    "digits train --print-config": [1],
    "digits init project": [1],
    "digits train --config fast run_dir=run": [1, 1],
    TRAIN_MLP + " run_dir=mlp-{n} data.source={n}.npz": SAMPLE_COUNTS,
    "digits train --config mlp epochs=2 run_dir=mlp-60000 data.source=60000.npz": [1],
    TRAIN_MLP + " --multirun 'seed=range({n})' run_dir=sweep-{n}": TRIAL_COUNTS,
    "digits evaluate run": [1],
    "digits evaluate run --data {n}.csv": SAMPLE_COUNTS,
    "digits predict run images/{n} --json": FILE_COUNTS,
    "digits predict run photo.jpg": [1],
    "digits predict run 60000.csv --csv out.csv": [1],
    "digits export run out.pt": [1],
    "digits export run out.onnx": [1],
    "digits report run": [1],
    "digits report sweep-{n}": TRIAL_COUNTS[1:],
    "digits train --config numbers epochs=0.5 run_dir=reader": [1],
    "digits predict reader lines/{n} --json": FILE_COUNTS,
    "digits predict reader lines/{n} --min-confidence 1 --review review.html": FILE_COUNTS,
    "digits evaluate reader --data lines-{n}.csv": FILE_COUNTS,
    FINETUNE_READER + " data.source=lines-{n}.csv epochs=6": LINE_COUNTS,
    "digits export reader reader.onnx": [1],
    "digits.load('run').predict(glob('images/{n}/*'))": FILE_COUNTS,
    "digits.load('reader').predict(glob('lines/{n}/*'))": FILE_COUNTS,
    "digits.train('mlp', {{'epochs': 1, 'data.source': '{n}.npz'}})": SAMPLE_COUNTS,
    "digits.sweep('mlp', {{'seed': range({n})}}, {{'epochs': 1}})": TRIAL_COUNTS[:2],
}


def write_inputs() -> None:
    """Write MNIST's training images, repeated as needed, in every input format."""
    train = read_source("mnist")["train"]
    assert isinstance(train, ArraySource)
    pixels, labels = train.values.transpose(0, 3, 1, 2), train.raw_labels.astype(np.int64)
    table = np.column_stack([labels, pixels.reshape(-1, 784)])[:1000].tolist()
    lines = [",".join(map(str, row)) + "\n" for row in table]
    for count in SAMPLE_COUNTS:
        indices = np.arange(count) % len(labels)
        np.savez(f"{count}.npz", x=pixels[indices], y=labels[indices])
        with Path(f"{count}.csv").open("w") as file:
            file.writelines(lines[index % 1000] for index in range(count))

    Path("all").mkdir()
    rows = ["filename,label"]
    for index in range(max(FILE_COUNTS)):
        Image.fromarray(255 - pixels[index, 0]).resize((112, 112)).save(f"all/images-{index}.jpg")
        digit_indices = slice(5 * index, 5 * index + 5)
        line_image = Image.fromarray(255 - np.hstack(list(pixels[digit_indices, 0, :, 3:-3])))
        line_image.resize((220, 56)).save(name := f"all/lines-{index}.jpg")
        rows.append(f"{name},{''.join(map(str, labels[digit_indices]))}")
    for count in (*FILE_COUNTS, *LINE_COUNTS):
        Path(f"lines-{count}.csv").write_text("\n".join(rows[: 1 + count]))
    for kind, count in itertools.product(("images", "lines"), FILE_COUNTS):
        Path(kind, str(count)).mkdir(parents=True)
        for index in range(count):
            Path(kind, str(count), f"{index}.jpg").hardlink_to(f"all/{kind}-{index}.jpg")
    Image.open("all/images-0.jpg").convert("RGB").resize((4000, 3000)).save("photo.jpg")


def measure_command(command: str) -> None:
    if command.startswith("digits."):
        arguments = ["-c", f"import digits; from glob import glob; {command}"]
    else:
        arguments = ["-m", *shlex.split(command)]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.DEVNULL,
        env=os.environ | OFFLINE_ENVIRONMENT,
    )
    _, status, usage = os.wait4(process.pid, 0)
    measurements = f"{time.perf_counter() - start:6.2f} s {usage.ru_maxrss / 2**20:5.2f} GB"
    print(measurements, command, "(failed)" if status else "", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        # Use a separate process, as child processes inherit their parent's peak memory.
        writer = multiprocessing.Process(target=write_inputs)
        writer.start()
        writer.join()
        for command, sizes in COMMANDS.items():
            for size in sizes:
                measure_command(command.format(n=size))


if __name__ == "__main__":
    main()
