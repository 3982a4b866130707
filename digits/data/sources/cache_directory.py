"""Where decoded images and the indices of shards are kept."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from digits.data.sources.downloads import get_data_directory
from digits.files import create_temporary_directory


@contextmanager
def open_cache_directory() -> Iterator[Path]:
    """It is private, as DIGITS_DATA may be shared. If that is read-only, it is temporary."""
    directory = get_data_directory() / f"decoded-{os.getuid()}"
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    is_writable = os.access(directory, os.W_OK)
    with nullcontext(directory) if is_writable else create_temporary_directory() as path:
        yield path
