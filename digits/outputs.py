"""An output may replace an earlier output of the same kind, but no input and no other file."""

import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from digits.errors import UserError
from digits.files import replace_atomically, write_atomically
from digits.terminal import log_warning

HEAD_BYTES = 4096


def check_output(
    path: Path,
    kind: str,
    suffixes: Sequence[str],
    is_kind: Callable[[bytes], bool],
    inputs: Sequence[Path],
) -> None:
    """Raise if `path` must not be written. `is_kind` receives an existing file's first bytes."""
    if path.suffix.lower() not in suffixes:
        expected = " or ".join(filter(None, suffixes))
        raise UserError(f"cannot write {kind} to {path}: its name should end in {expected}")
    if not path.parent.is_dir() or path.is_dir():
        raise UserError(f"cannot write {path}: name a file in a directory that exists")
    if not path.is_file():
        return
    if any(input_path.exists() and path.samefile(input_path) for input_path in inputs):
        raise UserError(f"{path} is an input, and would be overwritten")
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if head and not is_kind(head):
        raise UserError(f"{path} exists and is not {kind} that digits wrote: choose another name")


@contextmanager
def write_output(path: Path) -> Iterator[Path]:
    """Like `replace_atomically`, but back up a file that was edited since this function wrote it.

    The checksum of the output is recorded beside it, in `.NAME.sha256`.
    """
    target = path.resolve() if path.is_symlink() else path
    checksum_path = target.with_name(f".{target.name}.sha256")
    with replace_atomically(path) as partial:
        yield partial
        checksum = _compute_checksum(partial)
        if path.is_file() and path.stat().st_size:
            recorded = checksum_path.read_bytes() if checksum_path.is_file() else None
            if _compute_checksum(path) != recorded:
                _back_up_file(path)
    write_atomically(checksum_path, checksum)


def _compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _back_up_file(path: Path) -> None:
    candidates = (path.with_stem(f"{path.stem}-edited-{number}") for number in itertools.count(1))
    backup = next(name for name in candidates if not name.exists(follow_symlinks=False))
    shutil.copy(path, backup)
    log_warning(f"{path} may have been edited, so it is kept as {backup.name}")
