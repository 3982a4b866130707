"""Public data sets by name: downloaded through torchvision, verified, and cached as one .npz."""

import contextlib
import io
import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import SoftFileLease

from digits.errors import UserError, summarize_error
from digits.files import replace_atomically
from digits.registry import PREPROCESSORS

EMNIST_SPLITS = ("digits", "mnist", "letters", "balanced", "byclass", "bymerge")
# For each `data.source` name, the torchvision class and its keyword arguments.
DATASETS: dict[str, tuple[str, dict[str, str]]] = {
    "fashion-mnist": ("FashionMNIST", {}),
    "kmnist": ("KMNIST", {}),
    "qmnist": ("QMNIST", {}),
    "usps": ("USPS", {}),
    "cifar10": ("CIFAR10", {}),
    "cifar100": ("CIFAR100", {}),
    "svhn": ("SVHN", {}),
    "emnist": ("EMNIST", {"split": "digits"}),
    **{f"emnist-{split}": ("EMNIST", {"split": split}) for split in EMNIST_SPLITS},
}
TIMEOUT_SECONDS = 30


def get_data_directory() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("DIGITS_DATA") or cache / "digits").expanduser()


def get_archive_path(name: str) -> Path:
    return get_data_directory() / f"{name}.npz"


def download_dataset(name: str) -> Path:
    """Return the data set's .npz path. One process creates it while others wait on a lock."""
    path = get_archive_path(name)
    if not path.exists():
        kind, arguments = DATASETS[name]
        directory = get_data_directory() / kind
        directory.mkdir(parents=True, exist_ok=True)
        with SoftFileLease(directory / ".lease"):  # An flock may cover only one node.
            if not path.exists():
                arrays = _extract_splits(kind, arguments, directory)
                with replace_atomically(path) as partial, partial.open("wb") as file:
                    np.savez(file, **arrays)
    return path


def _extract_splits(kind: str, arguments: dict[str, str], directory: Path) -> dict[str, Any]:
    from torchvision import datasets

    dataset_class = getattr(datasets, kind)
    files = [
        _download_archive(urls, md5, directory) for urls, md5 in _list_resources(dataset_class)
    ]
    arrays = {}
    # torchvision does not verify extracted files that exist, so extract to a private directory.
    with tempfile.TemporaryDirectory(dir=directory) as root:
        raw_directory = Path(root, kind, "raw") if kind.endswith("MNIST") else Path(root)
        raw_directory.mkdir(parents=True, exist_ok=True)
        for file in files:
            (raw_directory / file.name).symlink_to(file.resolve())
        for split in ("train", "test"):
            selector = {"split": split} if kind == "SVHN" else {"train": split == "train"}
            with contextlib.redirect_stdout(io.StringIO()):
                dataset = dataset_class(root, download=True, **selector, **arguments)
            arrays[f"x_{split}"], arrays[f"y_{split}"] = _convert_to_arrays(kind, dataset)
    return arrays


def _list_resources(dataset: Any) -> list[tuple[list[str], str]]:
    """Return the URLs and the MD5 checksum of each archive."""
    match dataset.__name__:
        case "EMNIST":
            return [([dataset.url], dataset.md5)]
        case "CIFAR10" | "CIFAR100":
            return [([dataset.url], dataset.tgz_md5)]
        case "USPS" | "SVHN":
            return [([url], md5) for url, _, md5 in map(dataset.split_list.get, ("train", "test"))]
        case "QMNIST":
            return [([url], md5) for s in ("train", "test") for url, md5 in dataset.resources[s]]
    return [([url + name for url in dataset.mirrors], md5) for name, md5 in dataset.resources]


def _download_archive(urls: list[str], md5: str, directory: Path) -> Path:
    from torchvision.datasets.utils import check_integrity, download_url

    path = directory / urls[0].rpartition("/")[2]
    if check_integrity(path, md5):
        return path
    mirror = os.environ.get("DIGITS_MIRROR")
    for url in [f"{mirror.rstrip('/')}/{directory.name}/{path.name}"] if mirror else urls:
        print(f"Downloading {url}", file=sys.stderr)
        try:
            with replace_atomically(path) as partial:
                previous_timeout = socket.getdefaulttimeout()
                try:
                    socket.setdefaulttimeout(TIMEOUT_SECONDS)
                    download_url(url, directory, partial.name, md5)
                except Exception as error:  # urllib, http.client and torchvision errors differ.
                    raise UserError(summarize_error(error)) from None
                finally:
                    socket.setdefaulttimeout(previous_timeout)
            return path
        except UserError as error:
            last_error = error
    raise UserError(f"cannot download {url} ({last_error}): put that file in {directory}")


def _convert_to_arrays(kind: str, dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    if kind == "SVHN":
        return dataset.data, dataset.labels
    images, targets = np.asarray(dataset.data), np.asarray(dataset.targets)
    if kind == "QMNIST":
        return images, targets[:, 0]
    if kind == "USPS":  # 16x16, and cropped to the digit.
        return np.stack(list(map(PREPROCESSORS.load("ink").center_crop, images))), targets
    names = np.array(dataset.classes)[targets]
    return images.swapaxes(1, 2) if kind == "EMNIST" else images, names
