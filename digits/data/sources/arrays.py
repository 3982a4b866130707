"""Binary image arrays: IDX, which is MNIST's format, and NumPy's .npz and .npy."""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from digits.data.sources.base import ArraySource, SourceSplits, check_sample_count
from digits.data.sources.split_names import parse_split_name, to_snake_case
from digits.errors import UserError, summarize_error
from digits.files import ARCHIVE_ERRORS
from digits.terminal import format_truncated_list, log_warning

IDX_IMAGES = re.compile(r"images[-._]idx[34][-._]ubyte(\.gz)?$", re.IGNORECASE)
IMAGES_WORD = re.compile(r"(?<![a-z])(x|images?|imgs?|data|features)(?![a-z])")
LABELS_WORDS = ("y", "labels", "label", "targets", "target")
MAX_UNCOMPRESSED_BYTES = 16 << 30
SIZE_LIMIT_MESSAGE = f"is over the limit of {MAX_UNCOMPRESSED_BYTES >> 30} GB when uncompressed"


def read_idx(path: Path) -> np.ndarray:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            magic, type_code, rank = struct.unpack(">HBB", file.read(4))
            if magic or type_code != 8 or rank not in (1, 3, 4):
                raise UserError(f"{path} is not an IDX file of bytes")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            check_sample_count(shape[0], path)
            if math.prod(shape) > MAX_UNCOMPRESSED_BYTES:
                raise UserError(f"{path} {SIZE_LIMIT_MESSAGE}")
            values = np.empty(shape, np.uint8)
            buffer, offset = values.reshape(-1).data, 0
            while size := file.readinto(buffer[offset : offset + (1 << 22)]):
                offset += size
            if offset < values.size:
                item = offset // math.prod(shape[1:]) + 1
                raise UserError(f"{path} is truncated in item {item:,} of {shape[0]:,}")
            if file.read(1):  # Reading to the end also checks gzip's checksum.
                raise UserError(f"{path} holds more than the {shape[0]:,} items it declares")
            return values
    except ARCHIVE_ERRORS as error:
        raise UserError(f"{path} is truncated or corrupt: {summarize_error(error)}") from None


def read_idx_images(path: Path) -> np.ndarray:
    images = read_idx(path)
    # Only EMNIST stores its images in column-major order.
    is_transposed = path.name.lower().startswith("emnist") and images.ndim > 2
    return images.swapaxes(1, 2).copy() if is_transposed else images


def read_idx_pair(images: Path) -> ArraySource:
    stem = re.escape(IDX_IMAGES.sub("", images.name))
    labels_pattern = re.compile(stem + r"labels[-._]idx1[-._]ubyte(\.gz)?", re.IGNORECASE)
    for path in sorted(images.parent.iterdir()):
        if labels_pattern.fullmatch(path.name) and path.is_file():
            return ArraySource(read_idx_images(images), read_idx(path), images)
    raise UserError(f"{images} has no labels-idx1-ubyte file beside it")


def _find_labels_name(name: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that labels the images in `name`: `y_train` for `x_train`."""
    name = to_snake_case(name)
    names_by_key = {re.sub("[-_]", "", other.lower()): other for other in names}
    candidates = [
        f"{name[: match.start()]}{word}{name[match.end() :]}"
        for match in IMAGES_WORD.finditer(name)
        for word in LABELS_WORDS
    ]
    matches = (names_by_key.get(re.sub("[-_]", "", candidate)) for candidate in candidates)
    return next(filter(None, matches), None)


def read_npy(path: Path) -> np.ndarray:
    """The array is memory-mapped, so it may be larger than memory."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (*ARCHIVE_ERRORS, ValueError, OverflowError) as error:
        raise UserError(f"cannot read {path} as a plain array: {summarize_error(error)}") from None


def find_npy_labels(images: Path) -> Path | None:
    name = _find_labels_name(images.name, [path.name for path in images.parent.iterdir()])
    return images.with_name(name) if name else None


def read_npy_pair(images: Path) -> ArraySource:
    if not (labels := find_npy_labels(images)):
        raise UserError(f"{images} has no labels file beside it, such as y.npy for x.npy")
    return ArraySource(read_npy(images), np.array(read_npy(labels)), images)


def _read_npz_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(item.file_size for item in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                raise UserError(f"{path} {SIZE_LIMIT_MESSAGE}: save it as .npy files")
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except UserError:
        raise
    except (*ARCHIVE_ERRORS, ValueError, MemoryError) as error:
        raise UserError(f"cannot read {path} as plain arrays: {summarize_error(error)}") from None


def read_npz_images(path: Path) -> np.ndarray:
    """Return the test images if the archive has any, and otherwise its first image array."""
    arrays = _read_npz_arrays(path)
    names = [name for name in arrays if IMAGES_WORD.search(name.lower()) or name == "arr_0"]
    if not names:
        raise UserError(
            f"{path} should hold x_test, x or images, not {format_truncated_list(list(arrays))}"
        )
    name = max(names, key=lambda name: parse_split_name(name) == "test")
    if len(names) > 1:
        log_warning(f"{path} has several image arrays: only {name} is read")
    return arrays[name]


def read_npz(path: Path) -> SourceSplits:
    arrays, splits, used = _read_npz_arrays(path), SourceSplits(), set()
    for images in arrays:
        if labels := _find_labels_name(images, arrays):
            split = parse_split_name(images) or "train"
            if split in splits:
                raise UserError(f"{path} holds two {split} sets, {images} being the second")
            splits[split] = ArraySource(arrays[images], arrays[labels], f"{path}: {images}")
            used |= {images, labels}
    if not splits:
        raise UserError(
            f"{path} should hold x_train and y_train, not {format_truncated_list(list(arrays))}"
        )
    if unused := [name for name in arrays if name not in used and arrays[name].ndim > 1]:
        log_warning(f"not used, as {path} has no labels for them: {format_truncated_list(unused)}")
    return splits
