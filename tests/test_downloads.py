"""torchvision's data sets, in their real formats, from a loopback server."""

import bz2
import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from helpers import LabeledImages, make_color_images, make_idx_files, read_splits, serve_http
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from digits.errors import UserError
from digits.images.spec import InputSpec

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class MirrorHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(200 if self.content else 404)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.requested_paths.append(self.path)
        self.wfile.write(self.content or b"")


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with serve_http(MirrorHandler) as server:
        server.files, server.requested_paths = {}, []
        monkeypatch.setenv("DIGITS_MIRROR", server.url)
        monkeypatch.setenv("DIGITS_DATA", str(tmp_path / "data"))
        yield server


@pytest.fixture
def samples(mnist):
    return mnist[0][:40]


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def kmnist(mirror, samples, monkeypatch):
    mirror.files = make_idx_files(samples, samples[:9])
    monkeypatch.setattr(
        datasets.KMNIST, "resources", [(n, compute_md5(c)) for n, c in mirror.files.items()]
    )
    return mirror


@pytest.mark.slow
@pytest.mark.skipif(
    not DEBIAN_FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist"
)
def test_real_fashion_mnist(mirror, monkeypatch):
    mirror.files = {path.name: path.read_bytes() for path in DEBIAN_FASHION_MNIST.glob("*.gz")}
    monkeypatch.setattr(
        datasets.FashionMNIST, "resources", [(n, compute_md5(c)) for n, c in mirror.files.items()]
    )
    train, test = read_splits("Fashion-MNIST").values()
    assert (len(train), len(test), test.classes[test.labels[0]]) == (60000, 10000, "Ankle boot")


def test_concurrent_jobs_download_once(kmnist, samples):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(read_splits, ["kmnist"] * 3))
    # torchvision requests each URL twice, to resolve redirects.
    assert len(kmnist.requested_paths) == 4 * 2
    assert all(np.array_equal(splits["train"].pixels, samples.pixels) for splits in results)


def test_failed_download_allows_manual_copy(kmnist, run_command):
    name = "t10k-labels-idx1-ubyte.gz"
    content, kmnist.files[name] = kmnist.files[name], b"an error page"
    with pytest.raises(UserError, match=rf"{name}.*put that file in .*data/KMNIST"):
        run_command("download", "kmnist")
    Path("data/KMNIST", name).write_bytes(content)
    kmnist.files.clear()
    assert run_command("download", "kmnist")[0] == 0 and len(read_splits("kmnist")["test"]) == 9


def test_emnist_is_transposed(mirror, samples, monkeypatch):
    transposed = LabeledImages(samples.pixels.swapaxes(1, 2), samples.labels, [])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in make_idx_files(transposed, transposed, "gzip/emnist-digits-").items():
            archive.writestr(name.replace("t10k", "test"), content)
        archive.extractall()
    mirror.files = {"gzip.zip": buffer.getvalue()}
    monkeypatch.setattr(datasets.EMNIST, "md5", compute_md5(buffer.getvalue()))
    for source in ("emnist", "gzip"):
        np.testing.assert_array_equal(read_splits(source)["test"].pixels, samples.pixels)


def test_qmnist_uses_first_label_column(mirror, samples, monkeypatch):
    columns = samples.labels[:, None] + 100 * np.arange(8)  # Only the first is the label.
    labels = struct.pack(">3I", 0x0C02, 40, 8) + columns.astype(">i4").tobytes()
    contents = [
        make_idx_files(samples, samples)["train-images-idx3-ubyte.gz"],
        gzip.compress(labels),
    ]
    for split in ("train", "test"):
        urls = [url for url, _ in datasets.QMNIST.resources[split]]
        mirror.files |= {url.rpartition("/")[2]: c for url, c in zip(urls, contents, strict=True)}
        monkeypatch.setitem(
            datasets.QMNIST.resources,
            split,
            list(zip(urls, map(compute_md5, contents), strict=True)),
        )
    np.testing.assert_array_equal(read_splits("qmnist")["test"].labels, samples.labels)


def test_usps_is_fitted_to_mnist_frame(mirror, samples, monkeypatch, trained_run, run_evaluate):
    lines = []
    for pixels, label in zip(samples.pixels, samples.labels, strict=True):
        values = (
            np.asarray(Image.fromarray(pixels[3:25, 3:25]).resize((16, 16))).ravel() / 127.5 - 1
        )
        lines.append(f"{label + 1} " + " ".join(f"{n}:{v:.4f}" for n, v in enumerate(values, 1)))
    content = bz2.compress("\n".join(lines).encode())
    for split, (url, name, _) in dict(datasets.USPS.split_list).items():
        mirror.files[name] = content
        monkeypatch.setitem(datasets.USPS.split_list, split, [url, name, compute_md5(content)])
    assert run_evaluate(trained_run, "--data", "usps")["accuracy"] >= 0.9
    stored = read_splits("usps", InputSpec(prepare="resize"))["test"].pixels
    assert stored.any(2).sum(1).max() <= 20  # Resizing to 28x28 would exceed 20 rows.


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
def test_colour_datasets(mirror, monkeypatch, name):
    images, dataset_class = make_color_images(12, (32, 32)), getattr(datasets, name.upper())
    if name == "svhn":
        buffer = io.BytesIO()  # Its 0 is labelled 10.
        savemat(
            buffer,
            {"X": images.pixels.transpose(1, 2, 3, 0), "y": np.array([10, 1, 2] * 4)[:, None]},
        )
        for split, (url, file, _) in dict(dataset_class.split_list).items():
            mirror.files[file] = buffer.getvalue()
            monkeypatch.setitem(
                dataset_class.split_list, split, [url, file, compute_md5(buffer.getvalue())]
            )
    else:
        rows = images.pixels.transpose(0, 3, 1, 2).reshape(12, -1)
        batch = pickle.dumps({"data": rows, "fine_labels": images.labels.tolist()})
        names, buffer = pickle.dumps({dataset_class.meta["key"]: images.classes}), io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for file, content in {"batch": batch, dataset_class.meta["filename"]: names}.items():
                member = tarfile.TarInfo(f"{dataset_class.base_folder}/{file}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        mirror.files = {dataset_class.filename: buffer.getvalue()}
        monkeypatch.setattr(dataset_class, "tgz_md5", compute_md5(buffer.getvalue()))
        monkeypatch.setitem(dataset_class.meta, "md5", compute_md5(names))
        for files in ("train_list", "test_list"):
            monkeypatch.setattr(dataset_class, files, [["batch", compute_md5(batch)]])
    test = read_splits(name, InputSpec(prepare="resize", channels=3, height=32, width=32))["test"]
    np.testing.assert_array_equal(test.pixels, images.pixels)
    assert test.label_names == (list("012" * 4) if name == "svhn" else images.label_names)
