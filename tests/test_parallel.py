import os
import signal
import time

import psutil
import pytest

from digits.errors import UserError
from digits.images import parallel


@pytest.fixture(autouse=True)
def three_workers(monkeypatch):
    monkeypatch.setattr(parallel, "count_usable_cores", lambda *_: 3)
    children = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= children


def map_range(function, count=3000):
    return parallel.map_in_parallel(function, range(count), lambda _: 0)


def test_results_keep_their_order():
    def compute_slowly(index):
        time.sleep(0.05 if index % 700 == 0 else 0)
        return index, os.getpid(), bytes(5000)

    indices, pids, _ = zip(*map_range(compute_slowly), strict=True)
    assert list(indices) == list(range(3000)) and len(set(pids) - {os.getpid()}) == 3


def test_killed_worker_raises_error():
    with pytest.raises(UserError, match="was killed"):
        list(map_range(lambda index: index == 900 and os.kill(os.getpid(), signal.SIGKILL)))


def test_worker_exception_reaches_caller():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        list(map_range(lambda index: 1 / (index - 900)))


def test_closing_stops_workers():
    results = map_range(lambda _: bytes(100_000), 10**9)
    assert len(next(results)) == 100_000
    results.close()
