"""Encoded images, processed once into chunk files that later runs and other ranks memory-map."""

import hashlib
import os
import shutil
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from digits import __version__
from digits.data.cache_building import Layout, build_chunks
from digits.data.chunks import Chunk, get_chunk_path, open_chunk
from digits.data.decoding import (
    MAX_FAILURE_COUNT,
    MAX_FAILURE_FRACTION,
    DecodedSample,
    decode_sample,
)
from digits.data.sampling import RUN_LENGTH
from digits.data.sources.base import EncodedSource
from digits.data.sources.cache_directory import open_cache_directory
from digits.distributed.environment import get_env_int
from digits.errors import UserError, summarize_error
from digits.images.spec import InputSpec
from digits.terminal import log_warning

MEAN_CHUNK_SIZE = 1024  # Samples.
MAX_MAPPED_BYTES = 64 << 20  # Of payloads that are read between two releases of their pages.
# Chunks that have not been opened for this long are deleted: those of another source or
# preprocessing, and those that this source no longer needs, such as of a copy that a job staged.
MAX_UNUSED_DAYS, MAX_SUPERSEDED_DAYS = 30, 1
REFRESH_SECONDS = 3600


class ImageCache:
    """The ascending `rows` of a source, as pixels or, with `max_short_side`, as reduced files.

    A chunk is named by its samples' signatures, which also determine where it ends. A changed file
    therefore affects one chunk, and nodes with their own copies never replace each other's.
    """

    def __init__(
        self, source: EncodedSource, rows: np.ndarray, spec: InputSpec, max_short_side: int = 0
    ) -> None:
        self.source, self.rows, self.spec, self.max_short_side = source, rows, spec, max_short_side
        unused_fields = {"std"} if spec.crop_mode == "border" else {"mean", "std"}
        preprocessing = spec.model_dump_json(exclude=unused_fields), max_short_side
        identity = repr((source.origin, preprocessing, __version__))
        signatures = source.signatures[rows]
        self._starts = np.append(0, 1 + np.flatnonzero(signatures[:-1] % MEAN_CHUNK_SIZE == 0))
        with open_cache_directory() as root:
            directory = root / hashlib.sha256(identity.encode()).hexdigest()[:24]
            paths = [get_chunk_path(directory, s) for s in np.split(signatures, self._starts[1:])]
            layout = dict(zip(paths, np.split(rows, self._starts[1:]), strict=True))
            errors = None
            while errors is None:
                chunks = self._open_chunks(directory, layout)
                self._chunks = [chunks[path] for path in paths]
                self.keys, sizes = (
                    np.concatenate([chunk.records[name] for chunk in self._chunks])
                    for name in ("key", "size")
                )
                self.is_readable = sizes > 0
                errors = self._retry_failures()
        self.errors, self._mapped_bytes = errors, 0
        self._mapped_chunks = set[Chunk]()
        if not get_env_int("LOCAL_RANK"):
            _mark_used([directory, *paths])
            weakref.finalize(self, (is_closed := threading.Event()).set)
            threading.Thread(
                target=_keep_used, args=([directory, *paths], is_closed), daemon=True
            ).start()

    def read_payloads(self, rows: np.ndarray, prefetches: bool = False) -> Iterator[bytes]:
        """With `prefetches`, each sample's neighbours are expected to be read soon."""
        positions = self.rows.searchsorted(rows)
        locations = list(self._locate(positions))
        for chunk, index in locations if prefetches else ():
            chunk.prefetch(index - RUN_LENGTH, index + RUN_LENGTH)
        for row, (chunk, index) in zip(rows.tolist(), locations, strict=True):
            payload = chunk.read_payload(index) or self._repair_payload(row, chunk, index)
            self._mapped_chunks.add(chunk)
            self._mapped_bytes += len(payload)
            yield payload
        if self._mapped_bytes > MAX_MAPPED_BYTES:
            chunks, self._mapped_chunks, self._mapped_bytes = self._mapped_chunks, set(), 0
            for chunk in list(chunks):
                chunk.release_pages()

    def _locate(self, positions: np.ndarray) -> Iterator[tuple[Chunk, int]]:
        numbers = self._starts.searchsorted(positions, "right") - 1
        chunks = map(self._chunks.__getitem__, numbers.tolist())
        return zip(chunks, (positions - self._starts[numbers]).tolist(), strict=True)

    def _decode(self, row: int) -> DecodedSample:
        return decode_sample(self.source, row, self.spec, self.max_short_side)

    def _encode(self, row: int) -> tuple[int, bytes]:
        if not self.source.has_listed_size(row):
            name = self.source.get_name(row)
            raise UserError(f"{name} has just changed, or is not the same on every machine")
        key, values, _ = self._decode(row)
        return key, b"" if values is None else values.tobytes()

    def _open_chunks(self, directory: Path, layout: Layout) -> dict[Path, Chunk]:
        chunks: dict[Path, Chunk] = {}
        try:
            while True:
                chunks |= {p: c for p in layout.keys() - chunks.keys() if (c := open_chunk(p))}
                if not (missing := {p: rows for p, rows in layout.items() if p not in chunks}):
                    break
                directory.mkdir(exist_ok=True)
                _mark_used([directory, *chunks])
                for path in missing:
                    if path.exists() and not open_chunk(path):
                        path.unlink(missing_ok=True)
                build_chunks(self.source, missing, self._encode)
                _delete_unused(directory, MAX_SUPERSEDED_DAYS)
                _delete_unused(directory.parent, MAX_UNUSED_DAYS)
        except OSError as error:
            raise UserError(f"cannot write in {directory}: {summarize_error(error)}") from None
        return chunks

    def _retry_failures(self) -> list[str] | None:
        """Each failed sample's error, or None if one now decodes, as after a transient fault."""
        failed = np.flatnonzero(~self.is_readable)
        # With more than these the source is refused, and only the first few errors are shown.
        retried = failed[: MAX_FAILURE_COUNT + int(MAX_FAILURE_FRACTION * len(self.rows))]
        errors = [self._decode(row).error for row in self.rows[retried].tolist()]
        for error, (chunk, _) in zip(errors, self._locate(retried), strict=True):
            if not error:
                chunk.path.unlink(missing_ok=True)
        return errors + [""] * (len(failed) - len(retried)) if all(errors) else None

    def _repair_payload(self, row: int, chunk: Chunk, index: int) -> bytes:
        """Payloads are verified only as they are read, as a cache can be far larger than memory."""
        with suppress(OSError):
            chunk.path.unlink()
            log_warning(f"{chunk.path} was damaged, so its images are decoded again")
        key, payload = self._encode(row)
        if not payload or key != chunk.records["key"][index]:
            raise UserError(f"{self.source.get_name(row)} has changed during this run")
        return payload


def _mark_used(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            os.utime(path)


def _keep_used(paths: list[Path], is_closed: threading.Event) -> None:
    """On NFS, a mapped file that another node deletes would kill this process."""
    while not is_closed.wait(REFRESH_SECONDS):
        _mark_used(paths)


def _delete_unused(directory: Path, max_days: int) -> None:
    for path in directory.iterdir():
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > max_days * 86400:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
