"""Writing a cache's missing chunks, which any number of processes on any nodes do together.

A claim only avoids duplicate work: two writers of a chunk publish the same bytes atomically.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from digits.data.chunks import SUFFIX, Chunk, ChunkWriter, open_chunk
from digits.data.sources.base import EncodedSource
from digits.distributed import signals
from digits.files import PARTIAL_SUFFIX
from digits.images.parallel import map_in_parallel
from digits.terminal import track_progress

CLAIM_SECONDS = 15  # Without a new payload for this long, the other writers are considered failed.
POLL_SECONDS = 0.1

Layout = dict[Path, np.ndarray]  # The source's rows in each chunk.
Encoder = Callable[[int], tuple[int, bytes]]  # From a row to its key and payload.


def build_chunks(source: EncodedSource, missing: Layout, encode: Encoder) -> None:
    directory = next(iter(missing)).parent
    reusable = _index_reusable_records(directory, source, missing)

    def encode_row(row: int) -> tuple[int, bytes]:
        chunk, index = reusable.get(int(source.signatures[row]), (None, 0))
        if chunk and (payload := chunk.read_payload(index)):
            return int(chunk.records["key"][index]), payload
        return encode(row)

    progress, deadline = None, 0.0
    while missing := {path: rows for path, rows in missing.items() if not path.exists()}:
        signals.raise_if_stopped()
        if progress != (progress := (len(missing), _measure_partial_files(directory))):
            deadline = time.monotonic() + CLAIM_SECONDS
        count = max(0, sum(map(len, missing.values())) - len(reusable))
        title = f"decoding {count:,} images of {source.origin}" if count else ""
        if not _write_unclaimed(source, missing, encode_row, title, time.monotonic() > deadline):
            time.sleep(POLL_SECONDS)


def _write_unclaimed(
    source: EncodedSource, missing: Layout, encode: Encoder, title: str, is_forced: bool
) -> bool:
    """Return whether there was any chunk to claim."""
    claimed = deque[Path]()

    def claim_rows() -> Iterator[int]:
        for path, rows in missing.items():
            with suppress(FileExistsError):
                (claim := path.with_suffix(".claim")).touch(exist_ok=is_forced)
                stack.callback(claim.unlink, missing_ok=True)
                if not path.exists():
                    claimed.append(path)
                    yield from rows.tolist()

    with ExitStack() as stack:
        if (first := next(rows := claim_rows(), None)) is None:
            return False
        results = map_in_parallel(encode, itertools.chain([first], rows), source.get_byte_count)
        stack.enter_context(closing(results))
        if title and claimed[0] == next(iter(missing)):  # Only one writer shows its progress.
            results = track_progress(results, sum(map(len, missing.values())), title)
            stack.enter_context(closing(results))
        for result in results:
            path = claimed.popleft()
            # After a stop, the shorter chunk that this publishes is reused.
            with closing(ChunkWriter(path.parent)) as writer:
                signatures = source.signatures[missing[path]].tolist()
                samples = itertools.chain([result], results)
                for signature, (key, payload) in zip(signatures, samples, strict=False):
                    writer.append(signature, key, payload)
                    signals.raise_if_stopped()
    return True


def _index_reusable_records(
    directory: Path, source: EncodedSource, missing: Layout
) -> dict[int, tuple[Chunk, int]]:
    """Find the unchanged samples of the missing chunks in other chunks, by signature."""
    needed = np.sort(source.signatures[np.concatenate(list(missing.values()))])
    reusable = {}
    for chunk in filter(None, map(open_chunk, directory.glob(f"*{SUFFIX}"))):
        signatures = chunk.records["signature"]
        nearest = needed[needed.searchsorted(signatures).clip(max=len(needed) - 1)]
        for index in np.flatnonzero(nearest == signatures).tolist():
            reusable[int(signatures[index])] = chunk, index
    return reusable


def _measure_partial_files(directory: Path) -> int:
    byte_count = 0
    for path in directory.glob(f"*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            byte_count += path.stat().st_size
    return byte_count
