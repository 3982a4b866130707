"""Start-up on a cluster: node-local locks, staged data, stops while decoding, and long waits."""

import fcntl
import re
import signal
import sys
from functools import partial
from pathlib import Path

import helpers
import numpy as np
import pytest
from helpers import (
    load_classification_dataset,
    make_color_images,
    read_splits,
    start_ranks,
    wait_for_exit,
)

from digits.checkpoint import lock
from digits.checkpoint.manager import CheckpointManager
from digits.data import cache, cache_building
from digits.data.sources import files
from digits.data.sources.catalog import read_source
from digits.distributed import signals
from digits.errors import UserError
from digits.images import parallel
from digits.images.spec import InputSpec

SPEC = InputSpec(prepare="resize", channels=3, height=20, width=36)


@pytest.fixture
def decoded_rows(monkeypatch, tmp_path):
    rows, decode_sample = [], cache.decode_sample

    def record_row(source, row, *arguments):
        rows.append(row)
        return decode_sample(source, row, *arguments)

    monkeypatch.setenv("DIGITS_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(parallel, "count_usable_cores", lambda *_: 1)
    monkeypatch.setattr(cache, "decode_sample", record_row)
    monkeypatch.setattr(cache, "MEAN_CHUNK_SIZE", 16)
    return rows


@pytest.mark.slow
def test_run_is_locked_where_flock_is_node_local(run_train, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    holder = CheckpointManager(run_train("stop_at_step=3").path)
    holder.acquire_lock()
    with pytest.raises(UserError, match="in use by another job"):
        run_train()
    [lease] = holder.path.glob("*.lease")
    of_killed_node = lease.read_text().replace("host=", "host=other-")
    holder.close()
    lease.write_text(of_killed_node)
    assert run_train().read_summary()["finished"]


def test_copies_at_one_path_keep_their_own_entries(decoded_rows, monkeypatch):
    make_color_images(40).save("data")
    read_status = files._read_status
    for node in (0, 1, 0, 1):  # Each node's copy has its own file times.
        monkeypatch.setattr(files, "_read_status", partial(read_status, part=node))
        read_splits("data", SPEC)
    assert len(decoded_rows) == 2 * 40


def test_decoding_continues_after_a_stop_and_a_killed_writer(decoded_rows, monkeypatch):
    (data := make_color_images(60)).save("data", "aaa")

    def stop_at_row_25():
        if len(decoded_rows) == 25:
            raise signals.StopRequested(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(signals.StopRequested):
        patch.setattr(signals, "raise_if_stopped", stop_at_row_25)
        read_splits("data", SPEC)
    build_chunks = cache.build_chunks

    def build_after_stale_claims(source, missing, encode):
        for path in missing:
            path.with_suffix(".claim").touch()
        build_chunks(source, missing, encode)

    monkeypatch.setattr(cache, "build_chunks", build_after_stale_claims)
    monkeypatch.setattr(cache_building, "CLAIM_SECONDS", 0.3)
    np.testing.assert_array_equal(read_splits("data", SPEC)["train"].pixels, data.pixels)
    assert sorted(decoded_rows) == list(range(60))
    assert {path.suffix for path in Path("cache").glob("*/*/*")} == {".chunk"}


SLOW_RANK_SCRIPT = """
import datetime, os, sys, time
from digits.cli import main
from digits.data import cache
from digits.data.sources import files
from digits.distributed import context
from digits.training import job

def decode_slowly(source, row, *arguments, decode=cache.decode_sample):
    os.write(1, f"<{os.environ['RANK']} {row}>".encode())
    time.sleep(0.02)
    return decode(source, row, *arguments)

def start_late(*arguments, start_run=job.start_run):
    time.sleep(7 * (os.environ["RANK"] == "1"))
    return start_run(*arguments)

context.TIMEOUT = datetime.timedelta(seconds=6)
def refuse_access(*_):
    raise AssertionError("only rank 0 may list or stat the images")

if os.environ["RANK"] == "1":
    files.find_image_files = files.FileSource.compute_signatures = refuse_access
cache.MEAN_CHUNK_SIZE, cache.decode_sample = 5, decode_slowly
job.start_run, job._draw_report = start_late, lambda *_: None
main(["train", *sys.argv[1:]])
"""


@pytest.mark.slow
def test_ranks_share_decoding_and_wait_beyond_the_step_timeout(fork_process, monkeypatch, tmp_path):
    make_color_images(90).save("data")
    Path("slow.py").write_text(SLOW_RANK_SCRIPT)
    monkeypatch.setenv("DIGITS_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(helpers, "TRAIN_COMMAND", [sys.executable, "slow.py"])
    ranks = start_ranks(fork_process, 2, "--config=mlp", "data.source=data", "epochs=1")
    decoded = re.findall(r"<(\d) (\d+)>", wait_for_exit(*ranks))
    assert sorted(int(row) for _, row in decoded) == list(range(90))
    assert {rank for rank, _ in decoded} == {"0", "1"}


def test_file_that_differs_from_its_listing_is_not_cached(decoded_rows):
    paths = make_color_images(4).save("data")
    [source] = read_source("data").values()
    assert len(source.signatures) == 4
    paths[1].write_bytes(paths[0].read_bytes() + b"\0" * 99)
    with pytest.raises(UserError, match="not the same on every machine"):
        load_classification_dataset(source, SPEC)
