"""`--trials`: sampled ranges, and pruning."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import TRAIN_COMMAND, snapshot_files, wait_for_exit

from digits.config.sweeps import parse_trials
from digits.errors import UserError


def sample_overrides(count, *arguments):
    trials = parse_trials(arguments, None, True, count)
    return [dict(each.split("=") for each in trial.overrides) for trial in trials]


def test_ranges_are_sampled_reproducibly():
    space = ["optimizer.lr=loguniform(1e-4,1)", "clip=uniform(2, 4)", "model.hidden=[8],[8,8]"]
    samples = sample_overrides(300, *space)
    assert sample_overrides(5, *reversed(space)) == samples[:5]
    rates, clips = (np.array([float(s[key]) for s in samples]) for key in ("optimizer.lr", "clip"))
    np.testing.assert_allclose(np.quantile(np.log10(rates), [0, 0.5, 1]), [-4, -2, 0], atol=0.3)
    np.testing.assert_allclose(np.quantile(clips, [0, 0.5, 1]), [2, 3, 4], atol=0.15)
    assert {each["model.hidden"] for each in samples} == {"[8]", "[8,8]"}


@pytest.mark.parametrize(
    ("count", "argument", "message"),
    [
        (None, "clip=uniform(0,1)", "add --trials"),
        (2, "clip=loguniform(0,1)", "two positive numbers"),
        (2, "clip=uniform(2,1)", "the smaller one first"),
        (3, "clip=1,2", "only 2 different settings"),
    ],
)
def test_invalid_search(count, argument, message):
    with pytest.raises(UserError, match=message):
        sample_overrides(count, argument)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("monitor", "others", "is_pruned"),
    [("accuracy", 1, True), ("accuracy", 0, False), ("loss", 0, True), ("loss", 9, False)],
)
def test_trial_behind_the_median_is_pruned(run_train, monitor, others, is_pruned):
    row = {"step": 1, "stage": 0, "loss": 1, "seconds": 1, f"val_{monitor}": others}
    for number in "123":
        Path(number).mkdir()
        rows = (json.dumps(row | {"epoch": epoch}) + "\n" for epoch in range(1, 9))
        Path(number, "metrics.jsonl").write_text("".join(rows))
    overrides = ["data.validation=0.2", f"monitor={monitor}", "epochs=8"]
    summary = run_train(*overrides, "prune=yes", name="4").read_summary()
    assert summary.get("pruned", False) == is_pruned
    assert summary["steps"] == 8 * (2 if is_pruned else 8)
    assert run_train(*overrides, name="4").read_summary()["steps"] == 8 * 8


@pytest.mark.slow
def test_search_prunes_and_resumes(fork_process, small_dataset):
    arguments = ["-m", "--config=mlp", small_dataset, "data.validation=0.2", "run_dir=search"]
    arguments += ["optimizer.lr=loguniform(1e-5,0.1)"]
    assert "pruned at step" in wait_for_exit(fork_process(*TRAIN_COMMAND, *arguments, "--trials=9"))
    before = snapshot_files(Path("search/7/checkpoints"))
    wait_for_exit(fork_process(*TRAIN_COMMAND, *arguments, "--trials=10"))
    assert snapshot_files(Path("search/7/checkpoints")) == before
    rows = list(csv.DictReader(Path("search/results.csv").read_text().splitlines()))
    assert len(rows) == 10 and rows[0]["state"] == "finished"
    assert {row["rank"] for row in rows if row["state"] == "pruned"} == {""}
    assert float(rows[0]["optimizer.lr"]) > 0.005
