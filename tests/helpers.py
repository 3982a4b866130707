"""Helpers that several test files share. Shared fixtures are in conftest.py."""

import gzip
import socket
import struct
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from digits.checkpoint.run_data import create_training_loader, reload_splits
from digits.config.loading import Settings
from digits.data.loading import load_dataset
from digits.data.sources.catalog import read_source
from digits.images.spec import InputSpec
from digits.tasks import Classification, TextRecognition, get_task_class

ROOT = Path(__file__).parents[1]
TRAIN_COMMAND = [sys.executable, ROOT / "train.py"]
TINY_RECIPE = """
model:
  convs: [{channels: 8, kernel: 5, stride: 2, pool: true}, {channels: 8, kernel: 3}]
  hidden: [32]
  batch_norm: true
  dropout: 0.2
augment: {rotate: 10, shift: 2, elastic: 1, thickness: 0.3}
optimizer: {name: muon, lr: 0.05}
schedule: {name: cosine, warmup: 0.2}
stages:
  - {epochs: 0.5, freeze: body, optimizer: {name: sgd}}
  - {lr_scale: 0.5}
data: {validation: 0.1}
label_smoothing: 0.1
average: 0.9
clip: 5
epochs: 3
log_every: 3
"""
TIMING_KEYS = ("seconds", "images_per_second")
RESERVED_SOCKETS = []


@dataclass(frozen=True)
class LabeledImages:
    pixels: np.ndarray  # N x H x W, or N x H x W x 3.
    labels: np.ndarray
    classes: list

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, indices):
        return LabeledImages(self.pixels[indices], self.labels[indices], self.classes)

    @property
    def label_names(self):
        return [self.classes[label] for label in self.labels]

    def save(self, root, classes=None, suffix="png"):
        """Write the images to one directory per class under `root`, and return their paths."""
        paths = []
        for index, (pixels, label) in enumerate(zip(self.pixels, self.labels, strict=True)):
            paths.append(Path(root, (classes or self.classes)[label], f"{index:04}.{suffix}"))
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(paths[-1])
        return paths


def load_config(recipe="default", overrides=()):
    return Settings.read(recipe, overrides).build_config()


def read_dataset(dataset):
    pixels, labels = dataset.read(np.arange(len(dataset)))
    pixels = pixels[:, 0] if pixels.shape[1] == 1 else pixels.transpose(0, 2, 3, 1)
    return LabeledImages(pixels, labels, dataset.encoder.classes)


def read_splits(source, spec=None):
    """Read each split of `source`, preprocessed for `spec` (default: MNIST's input spec)."""
    sources = read_source(str(source)).items()
    return {
        split: read_dataset(load_classification_dataset(split_source, spec or InputSpec()))
        for split, split_source in sources
    }


def list_classes(source):
    return Classification.collect_classes({"train": source})


def list_labels(source):
    return source.get_labels(TextRecognition.label_rules).to_list()


def load_classification_dataset(source, spec):
    return load_dataset(source, spec, Classification(list_classes(source)))


def create_run_loader(metadata):
    task = get_task_class(metadata.config.model)(metadata.classes)
    train = reload_splits(metadata, task).train.dataset
    return create_training_loader(metadata, train, torch.device("cpu"))


def make_color_images(image_count, size=(20, 36), seed=0):
    """Return noisy images whose class is determined only by the color of one patch."""
    rng, labels = np.random.RandomState(seed), np.arange(image_count) % 3
    pixels = rng.randint(0, 90, (image_count, *size, 3), np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        top, left = (rng.randint(side // 2) for side in size)
        image[top : top + size[0] // 2, left : left + size[1] // 2, label] += 160
    return LabeledImages(pixels, labels, ["red", "green", "blue"])


def save_scans(images, root):
    """Save `images` inverted and upscaled 3x. Every third is cropped to its bounding box."""
    for index, (pixels, label) in enumerate(zip(images.pixels, images.labels, strict=True)):
        rows, columns = (np.flatnonzero(pixels.any(axis)) for axis in (1, 0))
        if index % 3 == 0 and label != 1:
            pixels = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        Path(root, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(255 - pixels.repeat(3, 0).repeat(3, 1)).save(f"{root}/{label}/{index}.png")


def load_tensors(run):
    return load_file(run.list_checkpoints()[0])


def assert_runs_identical(actual, expected):
    """Assert bit-identical checkpoint tensors, and equal metrics rows except for TIMING_KEYS."""
    torch.testing.assert_close(load_tensors(actual), load_tensors(expected), rtol=0, atol=0)
    actual_rows, expected_rows = actual.read_rows(), expected.read_rows()
    assert [row["step"] for row in actual_rows] == [row["step"] for row in expected_rows]
    for actual_row, expected_row in zip(actual_rows, expected_rows, strict=True):
        assert actual_row.keys() == expected_row.keys()
        for key in actual_row.keys() - set(TIMING_KEYS):
            value = expected_row[key]
            if key != "watched":
                value = pytest.approx(value, rel=1e-9)
            assert actual_row[key] == value, key


def snapshot_files(path):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in path.rglob("*") if p.is_file()}


def wait_until(condition, timeout=120, interval=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        time.sleep(interval)
    return result


def get_last_step(run):
    rows = run.read_rows()
    return rows[-1]["step"] if rows else 0


def reserve_port():
    """Return a free port, kept bound as in train.sbatch so that no other test is assigned it."""
    RESERVED_SOCKETS.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    return reservation.getsockname()[1]


def start_ranks(start_process, world_size, *arguments):
    """Start `world_size` gloo ranks directly, to avoid the launcher's start-up time."""
    shared_env = {
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": reserve_port(),
    }
    return [
        start_process(
            *TRAIN_COMMAND, *arguments, env=shared_env | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in range(world_size)
    ]


def write_mock_cpu_script():
    """Write a train.py substitute that mocks 2 cores of 2 threads each, with bf16 support."""
    Path("mock_cpu.py").write_text(
        "import pathlib, sys, psutil\n"
        "from digits.cli import main\n"
        "from digits.distributed import environment, hardware\n"
        "environment._get_cpu_affinity = lambda: {0, 1, 2, 3}\n"
        "environment.CPU_QUOTA_FILE = pathlib.Path('absent')\n"
        "psutil.cpu_count = lambda logical=True: 4 if logical else 2\n"
        "hardware.cpu_has_bf16 = lambda: True\n"
        "main(['train', *sys.argv[1:]])\n"
    )
    return "mock_cpu.py"


def wait_for_exit(*processes, expected_status=0):
    """Assert that `processes` exit with `expected_status`, and return their combined output."""
    output = "".join(process.communicate(timeout=240)[0] for process in processes)
    statuses = [process.returncode for process in processes]
    assert statuses == [expected_status] * len(processes), output
    return output


def encode_idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def make_idx_files(train, test, prefix=""):
    return {
        f"{prefix}{split}-{kind}-ubyte.gz": gzip.compress(encode_idx(array))
        for split, images in (("train", train), ("t10k", test))
        for kind, array in (("images-idx3", images.pixels), ("labels-idx1", images.labels))
    }


@contextmanager
def serve_http(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
