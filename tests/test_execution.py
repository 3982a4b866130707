"""Captured, compiled and padded execution of the training step, on the CPU."""

import re
from pathlib import Path

import helpers
import pytest
import torch
from helpers import TIMING_KEYS, assert_runs_identical, load_tensors, start_ranks, wait_for_exit
from torch._dynamo.testing import CompileCounter

from digits.checkpoint.run_directory import RunDirectory
from digits.data.loader import StepLoader
from digits.training import builder, execution

# Each epoch has four batches of 33 images, which two ranks cannot divide equally, and one of 9.
OVERRIDES = ["data.limit=141", "batch_size=33", "epochs=2", "log_every=2", "precision=fp32"]
# train.py, printing the reducer and the execution mode of each stage.
INSTRUMENTED_SCRIPT = """
import sys, torch
from digits.cli import main
from digits.training import execution, job

optimize_step = execution._optimize_step

def log_optimize_step(step, mode):
    optimized = optimize_step(step, mode)
    print(f"<{type(step.reducer).__name__} {'eager' if optimized is step else 'replay'}>")
    return optimized

def compile_graph(graph, _inputs):
    print("<compiled>")
    return graph

compile_target = torch.compile
torch.compile = lambda target, **_: compile_target(target, backend=compile_graph, dynamic=False)
execution._optimize_step = log_optimize_step
job._draw_report = lambda *_: None
main(["train", *sys.argv[1:]])
"""


def assert_runs_close(actual, expected):
    torch.testing.assert_close(load_tensors(actual), load_tensors(expected), rtol=1e-4, atol=2e-5)
    for row, expected_row in zip(actual.read_rows(), expected.read_rows(), strict=True):
        assert row.keys() == expected_row.keys()
        for key in row.keys() - {*TIMING_KEYS, "watched"}:
            assert row[key] == pytest.approx(expected_row[key], rel=1e-4), (row["step"], key)


@pytest.fixture
def traces(monkeypatch):
    """For each call of `trace_on_cpu`, a list with one item for each replay of its result."""
    traces, trace_on_cpu = [], execution.trace_on_cpu

    def record_trace(segment, model):
        replay = trace_on_cpu(segment, model)
        traces.append(replays := [])
        return lambda: replays.append(replay())

    monkeypatch.setattr(execution, "trace_on_cpu", record_trace)
    return traces


@pytest.fixture
def enable_padding(monkeypatch):
    """A function that makes later runs pad their last batch, as they do on a GPU."""
    return lambda: monkeypatch.setattr(builder, "should_pad_last_batch", lambda *_: True)


@pytest.mark.slow
@pytest.mark.parametrize(("is_padded", "replay_count"), [(False, 8), (True, 10)])
def test_short_last_batch_traces_once(run_train, traces, enable_padding, is_padded, replay_count):
    if is_padded:
        enable_padding()
    assert run_train(*OVERRIDES).read_summary()["steps"] == 10
    assert list(map(len, traces)) == [replay_count]


@pytest.mark.slow
def test_short_last_batch_compiles_once(run_train, monkeypatch):
    counter, compile_module = CompileCounter(), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda target, **_: compile_module(target, backend=counter, dynamic=False)
    )
    torch.compiler.reset()
    overrides = [*OVERRIDES, "augment.rotate=10", "optimizer.name=muon", "average=0.5"]
    compiled = run_train(*overrides, "compile=yes")
    assert counter.frame_count == 5  # The transforms, the model, the loss, Muon and the EMA.
    assert_runs_close(compiled, run_train(*overrides, "capture=no", name="eager"))
    run_train(*overrides, "compile=auto", name="short")
    assert counter.frame_count == 5
    monkeypatch.setattr(execution, "MIN_SECONDS_TO_COMPILE", 1e-6)
    torch.compiler.reset()
    run_train(*overrides, "compile=auto", name="long")
    assert counter.frame_count == 11  # The same five again, and the probe of the compiler.


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["capture=no"],
        ["augment.rotate=10", "augment.mixup=1", "loss.class_weights=balanced", "average=0.9"],
        ["accumulate=3", "clip=0.5", "label_smoothing=0.1"],  # Two microbatches are all padding.
        ["data.stream=yes", "data.workers=0", "augment.mixup=1", "capture=no"],
        ["model.task=multilabel", "optimizer.lr=0.01"],
    ],
    ids=["eager", "mixup", "accumulation", "streamed", "multilabel"],
)
def test_padded_last_batch_matches_unpadded(run_train, enable_padding, monkeypatch, overrides):
    unpadded = run_train(*OVERRIDES, *overrides, name="unpadded")
    masks, get_batch = [], StepLoader.get_batch

    def record_mask(loader, step):
        masks.append((batch := get_batch(loader, step)).mask)
        return batch

    enable_padding()
    monkeypatch.setattr(StepLoader, "get_batch", record_mask)
    assert_runs_close(run_train(*OVERRIDES, *overrides), unpadded)
    assert {len(mask) for mask in masks} == {33}
    if "capture=no" in overrides:
        assert [int(mask.sum()) for mask in masks] == [33, 33, 33, 33, 9] * 2


@pytest.fixture
def train_ranks(fork_process, small_dataset, monkeypatch):
    """A function that returns the run, and the set of the ranks' reducers and execution modes."""
    Path("instrumented.py").write_text(INSTRUMENTED_SCRIPT)
    monkeypatch.setattr(helpers, "TRAIN_COMMAND", [helpers.TRAIN_COMMAND[0], "instrumented.py"])

    def train(*overrides, name, world_size=2):
        output = wait_for_exit(
            *start_ranks(
                fork_process,
                world_size,
                "--config=mlp",
                small_dataset,
                *overrides,
                f"run_dir={name}",
            )
        )
        assert "leaked" not in output
        run = RunDirectory(Path(name))
        assert run.read_summary()["world_size"] == world_size
        return run, set(re.findall(r"<(\w+Reducer \w+|compiled)>", output))

    return train


@pytest.mark.slow
def test_flat_reducer_matches_single_rank_and_ddp(run_train, train_ranks):
    overrides = [*OVERRIDES, "augment.rotate=10", "accumulate=2", "average=0.9", "clip=1"]
    overrides += ["stages=[{epochs: 0.5, freeze: body}, {}]", "schedule.name=linear"]
    flat, modes = train_ranks(*overrides, name="flat")
    assert modes == {"FlatReducer replay"}
    ddp, modes = train_ranks(*overrides, "capture=no", name="ddp")
    assert modes == {"DDPReducer eager"}
    assert_runs_close(flat, ddp)
    assert_runs_close(flat, run_train(*overrides))
    assert_runs_close(flat, train_ranks(*overrides, name="four", world_size=4)[0])


@pytest.mark.slow
def test_compiled_ranks_match_single_rank(run_train, train_ranks):
    overrides = [*OVERRIDES, "augment.rotate=10", "accumulate=2", "average=0.9"]
    compiled, modes = train_ranks(*overrides, "compile=yes", name="compiled")
    assert "compiled" in modes
    assert_runs_close(compiled, run_train(*overrides))


@pytest.mark.slow
def test_flat_reducer_resumes_exactly(train_ranks):
    overrides = [*OVERRIDES, "model.dropout=0.2", "optimizer.name=muon", "average=0.9"]
    uninterrupted, _ = train_ranks(*overrides, name="uninterrupted")
    train_ranks(*overrides, "stop_at_step=4", name="resumed")  # Before the short batch.
    resumed, modes = train_ranks(*overrides, name="resumed")
    assert modes == {"FlatReducer replay"}
    assert_runs_identical(resumed, uninterrupted)
