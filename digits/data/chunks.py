"""A chunk file: the payloads of some samples, then their records, a record count and a checksum."""

import hashlib
import mmap
import secrets
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from digits.files import PARTIAL_SUFFIX

SUFFIX = ".chunk"
FIELDS = ("signature", "key", "offset", "size", "checksum")  # A size of 0 marks a failed sample.
RECORD = np.dtype([(name, "<u8") for name in FIELDS])
FOOTER = struct.Struct("<II")


class Chunk:
    """It stays readable if its file is deleted, and holds no file descriptor."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        count, checksum = FOOTER.unpack(self._content[-FOOTER.size :])
        index = self._content[-FOOTER.size - count * RECORD.itemsize : -FOOTER.size]
        if not count or zlib.crc32(index) != checksum:
            raise ValueError(f"{path} has a damaged index")
        self.path, self.records = path, np.frombuffer(index, RECORD)

    def read_payload(self, index: int) -> bytes | None:
        """None if it is damaged."""
        _, _, offset, size, checksum = self.records[index].item()
        payload = self._content[offset : offset + size]
        return payload if zlib.crc32(payload) == checksum else None

    def prefetch(self, start: int, stop: int) -> None:
        """Ask the kernel for the payloads of these records in one read."""
        records = self.records[max(0, start) : stop]
        first = int(records["offset"][0]) // mmap.PAGESIZE * mmap.PAGESIZE
        end = int(records["offset"][-1] + records["size"][-1])
        self._content.madvise(mmap.MADV_WILLNEED, first, end - first)

    def release_pages(self) -> None:
        """They stay in the page cache, but no longer count as this process's memory."""
        self._content.madvise(mmap.MADV_DONTNEED)


def open_chunk(path: Path) -> Chunk | None:
    """None if the file is absent or its index is damaged."""
    with suppress(FileNotFoundError, ValueError, struct.error):
        return Chunk(path)
    return None


def get_chunk_path(directory: Path, signatures: np.ndarray) -> Path:
    return directory / f"{hashlib.sha256(signatures.tobytes()).hexdigest()[:32]}{SUFFIX}"


class ChunkWriter:
    def __init__(self, directory: Path) -> None:
        self._path = directory / f"{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
        self._file = self._path.open("wb")
        self._records: list[tuple[int, ...]] = []

    def __len__(self) -> int:
        return len(self._records)

    def append(self, signature: int, key: int, payload: bytes) -> None:
        self._records.append((signature, key, self._file.tell(), len(payload), zlib.crc32(payload)))
        self._file.write(payload)

    def close(self) -> None:
        """Publish the records so far, under the name that their signatures give."""
        records = np.array(self._records, RECORD)
        try:
            with self._file as file:
                file.write(records.tobytes() + FOOTER.pack(len(self), zlib.crc32(records.data)))
            if len(self):
                self._path.replace(get_chunk_path(self._path.parent, records["signature"]))
        finally:
            self._path.unlink(missing_ok=True)
