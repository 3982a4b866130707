"""An ordered parallel map on all cores, in constant memory."""

import multiprocessing
import os
import pickle
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, count, islice
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from digits.distributed import signals
from digits.distributed.environment import count_usable_cores, get_env_int
from digits.errors import UserError
from digits.images.pages import parse_page_name

MAX_CHUNK_BYTES, MAX_CHUNK_ITEMS = 4 << 20, 200  # Of one worker task.
MAX_WORKERS = 32


def map_in_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], get_byte_count: Callable[[T], int]
) -> Generator[R]:
    """Workers inherit `function` through a fork, so only items and results are pickled."""
    chunks = _split_into_chunks(items, get_byte_count)
    # Every rank decodes at once. Unless Slurm has bound each to its own cores, they share them.
    rank_count = get_env_int("LOCAL_WORLD_SIZE", default=1)
    sharer_count = 1 if "SLURM_CPU_BIND_LIST" in os.environ else rank_count
    worker_count = min(count_usable_cores(None, sharer_count, rank_count), MAX_WORKERS)
    first_chunks = list(islice(chunks, 2 * worker_count))
    # A daemon process, such as a worker of the user's own pool, cannot have children.
    if len(first_chunks) < 3 or worker_count == 1 or multiprocessing.current_process().daemon:
        yield from map(function, chain.from_iterable(chain(first_chunks, chunks)))
        return
    import cv2  # noqa: F401 (its import is slow, so it precedes the fork)

    all_chunks = chain(first_chunks, chunks)
    with closing(map_chunks(function, all_chunks, min(worker_count, len(first_chunks)))) as results:
        yield from results


def map_chunks[T, R](
    function: Callable[[T], R],
    chunks: Iterator[list[T]],
    worker_count: int,
    initialize: Callable[[], object] = lambda: None,
) -> Generator[R]:
    """Results travel through sockets, as a container may have only 64 MB of shared memory."""
    # A spawned worker would rerun the user's script. Each has its own pipe, because a worker that
    # is killed while writing to a shared queue, as in ProcessPoolExecutor, blocks the reader.
    context, workers = multiprocessing.get_context("fork"), {}
    try:
        with signals.block_signals(), _stop_opencv_threads():
            for _ in range(worker_count):
                connection, child_connection = context.Pipe()
                arguments = function, initialize, child_connection, os.getpid()
                worker = context.Process(target=_serve, args=arguments, daemon=True)
                worker.start()
                child_connection.close()
                workers[connection] = worker
        yield from _dispatch_chunks(chunks, list(workers))
    finally:
        for connection, worker in workers.items():
            worker.kill()
            worker.join()
            connection.close()


@contextmanager
def _stop_opencv_threads() -> Iterator[None]:
    """They would not survive a fork."""
    with ExitStack() as stack:
        if cv2 := sys.modules.get("cv2"):
            stack.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(0)
        yield


def _dispatch_chunks(chunks: Iterator[list[Any]], connections: list[Connection]) -> Iterator[Any]:
    """Keep two chunks queued for each worker, and yield the results in order."""
    queues: dict[Any, deque[int]] = {connection: deque() for connection in connections}
    results, sent_count = dict[int, Any](), 0
    for index in count():
        while sent_count < index + 2 * len(queues) and (chunk := next(chunks, None)):
            connection = min(queues, key=lambda each: len(queues[each]))
            with suppress(ConnectionError):  # The next read reports it.
                connection.send(chunk)
            queues[connection].append(sent_count)
            sent_count += 1
        if index == sent_count:
            return
        while index not in results:
            for ready in cast(list[Connection], wait(connections)):
                try:
                    result = ready.recv()
                except EOFError, OSError:
                    raise UserError("a process that was reading images was killed") from None
                results[queues[ready].popleft()] = result
        if isinstance(results[index], Exception):
            raise results[index]
        yield from results.pop(index)


def get_file_size(path: str) -> int:
    if os.path.isfile(path):  # noqa: PTH113
        return os.path.getsize(path)  # noqa: PTH202
    return MAX_CHUNK_BYTES // 8 if parse_page_name(path) else 0


def _split_into_chunks[T](
    items: Iterable[T], get_byte_count: Callable[[T], int]
) -> Iterator[list[T]]:
    chunk, byte_count = [], 0
    for item in items:
        chunk.append(item)
        byte_count += get_byte_count(item)
        if byte_count >= MAX_CHUNK_BYTES or len(chunk) == MAX_CHUNK_ITEMS:
            yield chunk
            chunk, byte_count = [], 0
    if chunk:
        yield chunk


def _serve(
    function: Callable[[Any], Any],
    initialize: Callable[[], object],
    connection: Connection,
    parent_pid: int,
) -> None:
    """A worker keeps signals blocked, leaving them to its parent, and exits with it."""
    signals.watch_parent(parent_pid, lambda: os._exit(1))
    initialize()
    # A send blocks until the parent reads, and the parent may itself be sending the next chunk.
    sender = ThreadPoolExecutor(1)
    while chunk := connection.recv():
        try:
            message = pickle.dumps(list(map(function, chunk)))
        except UserError as error:
            message = pickle.dumps(UserError(str(error)))
        except Exception:  # The exception itself may not survive pickling.
            message = pickle.dumps(RuntimeError(f"in a worker process:\n{traceback.format_exc()}"))
        sender.submit(connection.send_bytes, message)
