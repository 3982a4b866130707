"""Images per CPU second under the A3 augmentations, against timm's loader.

    python -m benchmarks.input_pipeline PHOTOS

PHOTOS has a directory for each class. They are tiled into 500 x 375 JPEGs, so that each keeps a
photo's detail, and stored as files, as Parquet and as tar. Every loader runs in this process on
one thread, after a first epoch, and ends with standardized, mixed float batches.
"""

import argparse
import io
import os
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from timm.data import FastCollateMixup, create_dataset, create_loader

from digits.config.loading import Settings
from digits.data.loader import StepLoader
from digits.data.loading import load_dataset
from digits.data.sources.catalog import read_source
from digits.images.cropping import RandomCrop
from digits.images.spec import InputSpec
from digits.models.classifier import Preprocess
from digits.models.resnet import STATISTICS
from digits.speed.runtime import retain_freed_memory
from digits.tasks import Classification
from digits.transforms.base import TransformContext

IMAGE_COUNT, BATCH_SIZE, SIDE, CLASS_COUNT = 1024, 128, 160, 8
JPEG_QUALITY = 90


def write_data(photo_directory: Path, directory: Path) -> None:
    photos = [Image.open(path).convert("RGB") for path in sorted(photo_directory.glob("*/*.jpg"))]
    files, labels = [], [index % CLASS_COUNT for index in range(IMAGE_COUNT)]
    with tarfile.open(directory / "train.tar", "w") as archive:
        for index, label in enumerate(labels):
            image = Image.new("RGB", (500, 375))
            for tile in range(4):
                photo = ImageOps.fit(photos[(index + 149 * tile) % len(photos)], (250, 188))
                image.paste(photo, (tile % 2 * 250, tile // 2 * 188))
            (path := directory / "files" / str(label) / f"{index}.jpg").parent.mkdir(
                0o777, True, True
            )
            image.save(path, quality=JPEG_QUALITY)
            files.append({"bytes": path.read_bytes()})
            for suffix, content in (("jpg", files[-1]["bytes"]), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{index}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    pq.write_table(pa.table({"image": files, "label": labels}), directory / "train.parquet", 100)
    print(f"{statistics.mean(len(each['bytes']) for each in files) / 1000:.0f} kB an image")


def create_digits_epoch(path: Path) -> Callable[[int], None]:
    overrides = [f"data.source={path}", f"batch_size={BATCH_SIZE}", "data.workers=0"]
    config = Settings.read("imagenet", [*overrides, "augment.resized_crop=0"]).build_config()
    mean, std = STATISTICS
    spec = InputSpec(prepare="crop", channels=3, height=SIDE, width=SIDE, mean=mean, std=std)
    task, source = Classification(list(map(str, range(CLASS_COUNT)))), read_source(config.data)
    dataset = load_dataset(source["train"], spec, task, RandomCrop(spec.size, 0.08))
    loader = StepLoader(dataset, config, TransformContext(spec, task.classes, torch.device("cpu")))
    standardize, step_count = Preprocess(spec, None), loader.sampler.steps_per_epoch

    def run_epoch(epoch: int) -> None:
        for step in range(epoch * step_count, (epoch + 1) * step_count):
            standardize(loader[step].images)

    return run_epoch


def create_timm_epoch(path: Path) -> Callable[[int], None]:
    loader = create_loader(
        create_dataset("", str(path)),
        (3, SIDE, SIDE),
        BATCH_SIZE,
        is_training=True,
        auto_augment="rand-m6-mstd0.5-inc1",
        interpolation="random",
        collate_fn=FastCollateMixup(0.1, 1.0, label_smoothing=0, num_classes=CLASS_COUNT),
        num_workers=0,
        persistent_workers=False,
        device=torch.device("cpu"),
    )

    def run_epoch(_epoch: int) -> None:
        for _ in loader:
            pass

    return run_epoch


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.input_pipeline", description=__doc__
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as name, retain_freed_memory():
        os.environ["DIGITS_DATA"] = str((directory := Path(name)) / "cache")
        write_data(options.photos, directory)
        loaders = {"timm": create_timm_epoch(directory / "files")}
        for source in ("files", "train.parquet", "train.tar"):
            loaders[f"digits, {source.removeprefix('train.')}"] = create_digits_epoch(
                directory / source
            )
        rates: dict[str, list[float]] = {name: [] for name in loaders}
        for epoch in range(1 + options.rounds):
            for name, run_epoch in loaders.items():
                start = time.process_time()
                run_epoch(epoch)
                rates[name].append(IMAGE_COUNT / (time.process_time() - start))
    print("| Loader | Median images per CPU second (range) | Ratio |", "|---|---|---|", sep="\n")
    for name, (_, *own) in rates.items():
        median, peer = statistics.median(own), statistics.median(rates["timm"][1:])
        print(f"| {name} | {median:.0f} ({min(own):.0f} to {max(own):.0f}) | {median / peer:.2f} |")


if __name__ == "__main__":
    main()
