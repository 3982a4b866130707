"""Size-limited text input and atomic file output."""

import fcntl
import os
import re
import shutil
import socket
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from digits.errors import UserError, summarize_error

MAX_TEXT_BYTES = 4 << 20
# Raised by corrupt archives. zipfile reports a corrupt flag as an unsupported feature.
ARCHIVE_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, struct.error, RuntimeError)
PARTIAL_SUFFIX = ".partial"
TEMPORARY_PREFIX, LOCK_NAME = "digits-", ".digits-owner"


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, raise PermissionError instead of reporting `path` as absent."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    return True


def escape_undecodable(name: str) -> str:
    r"""Write each byte of a file name that is not UTF-8 as in `\xe9`."""
    return os.fsencode(name).decode(errors="backslashreplace")


def unescape_undecodable(name: str) -> str:
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), name)


def read_text(path: Path) -> str:
    """Read a UTF-8 file of at most MAX_TEXT_BYTES, such as a config or a sweep list."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {summarize_error(error)}") from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds."""
    path = path.resolve() if path.is_symlink() else path
    if path.exists() and not path.is_file():
        raise UserError(f"cannot write {path}: it is not a plain file")
    temporary_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        sync_to_disk(temporary_path)
        temporary_path.replace(path)
        sync_to_disk(path.parent)
    except OSError as error:
        raise UserError(f"cannot write {path}: {summarize_error(error)}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            escape_undecodable(content).encode() if isinstance(content, str) else content
        )


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """The directory is locked while in use, so a later call can remove one that a kill left."""
    for path in Path(tempfile.gettempdir()).glob(f"{TEMPORARY_PREFIX}*/{LOCK_NAME}"):
        with suppress(OSError), path.open("r+b") as stale_lock:
            fcntl.flock(stale_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if stale_lock.read() == socket.gethostname().encode():  # A lock may be node-local.
                shutil.rmtree(path.parent)
    with (
        tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, ignore_cleanup_errors=True) as name,
        Path(name, LOCK_NAME).open("wb", buffering=0) as lock,
    ):
        with suppress(OSError):  # Without a lock, the directory is never taken for stale.
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(socket.gethostname().encode())
        yield Path(name)


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
