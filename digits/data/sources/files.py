"""Image files with their labels, from a subdirectory for each class or from a manifest."""

import copy
import hashlib
import os
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from digits.data.sources.base import EncodedSource, check_sample_count
from digits.errors import UserError
from digits.files import escape_undecodable
from digits.images.decoding import read_image_file
from digits.images.files import (
    find_image_files,
    is_image_name,
    list_visible_entries,
    warn_about_other_files,
)
from digits.images.pages import get_file_path
from digits.images.parallel import MAX_CHUNK_BYTES, get_file_size, map_in_parallel

BLOCK_SIZE = 50_000  # Files whose signatures one process computes at a time.


class FileSource(EncodedSource):
    has_typed_labels = False

    def __init__(self, paths: Sequence[str], names: Sequence[str], origin: object) -> None:
        check_sample_count(len(paths), origin)
        self.paths, self.names, self.origin = paths, names, str(origin)

    def replace_paths(self, paths: Sequence[str], is_kept: Sequence[bool]) -> FileSource:
        if all(is_kept):
            source = copy.copy(self)
            source.paths = paths
            vars(source).pop("signatures", None)
            return source
        kept_paths, names = (list(compress(each, is_kept)) for each in (paths, self.names))
        return FileSource(kept_paths, names, self.origin)

    def __len__(self) -> int:
        return len(self.paths)

    def read_image(self, index: int) -> bytes:
        return read_image_file(self.paths[index])

    def compute_signatures(self) -> np.ndarray:
        def sign_block(start: int) -> bytes:
            return b"".join(map(_read_status, self.paths[start : start + BLOCK_SIZE]))

        starts = range(0, len(self), BLOCK_SIZE)
        blocks = map_in_parallel(sign_block, starts, lambda _: MAX_CHUNK_BYTES)
        signatures, self._sizes = np.frombuffer(b"".join(blocks), "<u8").reshape(-1, 2).T
        return signatures

    def has_listed_size(self, index: int) -> bool:
        return _read_status(self.paths[index])[8:] == self._sizes[index].tobytes()

    def get_name(self, index: int) -> str:
        return self.paths[index]

    def get_byte_count(self, index: int) -> int:
        return get_file_size(self.paths[index])


def compute_file_signature(path: str, part: str = "") -> bytes:
    return _read_status(path, part)[:8]


def _read_status(path: str, part: str = "") -> bytes:
    """A hash of a file's path, size and times, and then that size, in 8 bytes each."""
    try:
        status = os.stat(get_file_path(path) if ":" in path else path)  # noqa: PTH116 (Path is slow)
        # ctime changes even if a tool restores mtime.
        size, text = status.st_size, f"{path} {status.st_mtime_ns} {status.st_ctime_ns} {part}"
    except OSError, ValueError:
        size, text = 0, path
    packed_size = size.to_bytes(8, "little")
    content = text.encode(errors="surrogateescape") + packed_size
    return hashlib.blake2b(content, digest_size=8).digest() + packed_size


def read_class_directories(directories: Sequence[Path], origin: Path) -> FileSource:
    others: list[str] = []
    paths, names, by_name = list[str](), list[str](), dict[str, Path]()
    for directory in directories:
        name = escape_undecodable(directory.name)
        if by_name.setdefault(name, directory) != directory:
            raise UserError(f"{origin} has two directories that are written {name}: rename one")
        paths += find_image_files(directory, others)
        names += [name] * (len(paths) - len(names))
    warn_about_other_files(others)
    if not paths:
        raise UserError(f"{origin} has no directory of images per class, and no train or test file")
    source = FileSource(paths, names, origin)
    source.layout_errors = list(map(_format_broken_link, filter(_is_broken_link, others)))
    return source


def find_omitted_directories(directory: Path) -> list[str]:
    """An error message for each entry that may be a class or a split, but cannot be read as one."""
    hidden: list[str] = []
    list_visible_entries(directory, hidden)
    return find_broken_links(directory) + [
        f"{path} is hidden but holds images: rename it if it is a class, or else move it out"
        for path in hidden
        if Path(path).is_dir()
    ]


def find_broken_links(directory: Path) -> list[str]:
    """A link to a missing image file is left to be reported as unreadable."""
    paths = (each.path for each in list_visible_entries(directory) if each.is_symlink())
    return [_format_broken_link(p) for p in paths if _is_broken_link(p) and not is_image_name(p)]


def _is_broken_link(path: str) -> bool:
    return Path(path).is_symlink() and not Path(path).exists()


def _format_broken_link(path: str) -> str:
    return f"{path} links to {Path(path).readlink()}, which does not exist: repair or remove it"
