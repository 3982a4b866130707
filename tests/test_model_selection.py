"""`monitor`, cross-validation, average precision and the table of errors."""

import csv
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_runs_identical, make_color_images
from PIL import Image

from digits.checkpoint.file import open_model
from digits.checkpoint.metadata import TrainState
from digits.checkpoint.run_data import load_evaluation_splits
from digits.config.schema import Config
from digits.data.partition import Partition
from digits.errors import UserError
from digits.report.conclusion import format_conclusion
from digits.report.results import Results
from digits.scores import format_final_score
from digits.tasks.classification import Classification
from digits.tasks.multilabel import MultiLabel


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("monitor", "mode", "expected"),
    [
        (None, "auto", 1),
        ("val_loss", "auto", 2),
        ("macro_f1", "auto", 3),
        ("r", "min", 4),
        ("r", "max", 2),
    ],
)
def test_monitor_selects_the_best_step(monitor, mode, expected):
    state, config = TrainState(), Config(monitor=monitor, monitor_mode=mode)
    rows = [(0.9, 3, 0.1, -2), (0.5, 1, 0.2, -1), (0.6, 2, 0.8, -3), (0.7, 4, 0.3, -5)]
    for step, row in enumerate(rows, 1):
        state.step = step
        state.record_validation(
            dict(zip(("accuracy", "loss", "macro_f1", "r"), row, strict=True)), config
        )
    assert (state.best_step, state.stale_epochs) == (expected, 4 - expected)


@pytest.mark.slow
def test_monitor_stops_resumes_and_ranks(run_train):
    overrides = "monitor=loss", "patience=2", "epochs=40", "data.validation=0.2"
    run_train(*overrides, "optimizer.lr=0.3", "stop_at_step=30", name="resumed")
    runs = [run_train(*overrides, f"optimizer.lr={lr}", name=lr) for lr in ("0.3", "0.1")]
    assert_runs_identical(run_train(*overrides, "optimizer.lr=0.3", name="resumed"), runs[0])
    best_losses = []
    for run in runs:
        losses = [row["val_loss"] for row in run.read_rows() if "val_loss" in row]
        assert run.read_summary()["best_val_loss"] == losses[-3] == min(losses)
        best_losses.append(min(losses))
    results = Results(runs)
    assert [group.compute_mean("val_loss") for group in results.groups] == sorted(best_losses)
    assert "Best by validation loss" in format_conclusion(results)[0]
    with pytest.raises(UserError, match="scores: loss, accuracy, balanced_accuracy"):
        run_train("monitor=f1")


@pytest.mark.slow
@pytest.mark.parametrize("group_column", ["none", "patient"])
def test_folds_partition_the_images_and_are_averaged(run_train, run_command, group_column):
    rng, rows = np.random.default_rng(0), ["file,label,patient"]
    labels = ["common"] * 48 + ["rare"] * 12 + ["single"]
    for index, label in enumerate(labels):
        Image.fromarray(rng.integers(256, size=(8, 8), dtype="u1")).save(f"{index}.png")
        rows.append(f"{index}.png,{label},{index // 2}")
    Path("a.csv").write_text("\n".join(rows))
    overrides = (
        "data.source=a.csv",
        "data.test=0",
        "data.folds=3",
        f"data.group_column={group_column}",
    )
    runs = [
        run_train(*overrides, f"data.fold={fold}", f"epochs={epochs}", name=f"cv/{epochs}-{fold}")
        for epochs in (1, 2)
        for fold in range(3)
    ]
    held_out = []
    for run in runs[:3]:
        metadata = open_model(run.path).metadata
        splits = load_evaluation_splits(metadata, Classification(metadata.classes), False)
        train, validation = splits.train.dataset, splits.validation.dataset
        assert np.bincount(validation.targets).tolist() == [16, 4] and len(train) == 41
        are_groups_apart = set(train.rows // 2).isdisjoint(validation.rows // 2)
        assert are_groups_apart == (group_column == "patient")
        held_out += validation.rows.tolist()
    assert sorted(held_out) == list(range(60))  # A class of one image always stays in training.
    output = run_command("report", "cv")[1]
    assert "Seeds x folds" in output and "Best by mean validation accuracy: epochs=" in output
    [row] = [row for row in read_csv("cv/results.csv") if row["run"] == "1-0"]
    scores = [run.read_summary()["val_accuracy"] for run in runs[:3]]
    assert float(row["val_accuracy_mean"]) == pytest.approx(statistics.mean(scores))
    assert float(row["val_accuracy_std"]) == pytest.approx(statistics.stdev(scores))
    assert "none is named the best" in format_conclusion(Results(runs[:5]))[0]


def test_folds_of_unequal_groups_are_stratified():
    rng = np.random.default_rng(0)
    for _ in range(20):
        patients = np.repeat(np.arange(40), rng.integers(5, 60, 40))
        partition = Partition.from_keys(patients.astype(np.uint64), [0, 0, 0], 0, are_groups=True)
        folds = partition.assign_folds(5, patients < 8)
        assert set(folds[patients < 8]) == set(range(5)) and np.ptp(np.bincount(folds)) < 80
        assert len(set(zip(patients, folds, strict=True))) == 40


def test_column_of_folds_is_obeyed(run_train):
    files = make_color_images(60).save("photos")
    rows = [f"{file},{file.parent.name},{index // 20}" for index, file in enumerate(files)]
    Path("a.csv").write_text("\n".join(["file,label,fold", *rows]))
    run = run_train("data.source=a.csv", "data.folds=3", "data.fold=2", "epochs=1")
    metadata = open_model(run.path).metadata
    splits = load_evaluation_splits(metadata, Classification(metadata.classes), False)
    assert splits.validation.dataset.rows.tolist() == list(range(40, 60)) and not len(splits.test)
    with pytest.raises(UserError, match="more than the 3 values of fold"):
        run_train("data.source=a.csv", "data.folds=4", "data.test=0", name="four")


def test_monitored_score_is_printed(run_train, capsys):
    run = run_train("monitor=macro_f1", "data.validation=0.2", "epochs=1")
    assert capsys.readouterr().out.count("macro f1") == 2
    assert "macro f1" in format_final_score(run.read_summary())


@pytest.mark.parametrize("scale", [0.5, 10])
def test_mean_average_precision_is_close_to_the_exact_value(scale):
    rng = np.random.default_rng(0)
    targets = rng.random((900, 4)) < [0.5, 0.1, 0.03, 0]
    logits = scale * (rng.normal(size=targets.shape) + targets - 1)
    metrics = MultiLabel([*"abcd"]).create_metrics()
    for rows in np.array_split(np.arange(900), 7):
        metrics.update(torch.tensor(logits[rows]), torch.tensor(targets[rows]).double(), rows)
    ranked = np.take_along_axis(targets, (-logits).argsort(0), 0).T[:3]
    expected = np.mean([(hits.cumsum() / np.arange(1, 901))[hits].mean() for hits in ranked])
    assert metrics.compute()["mean_average_precision"] == pytest.approx(expected, abs=0.003)


def test_errors_lists_the_wrong_labels_worst_first(run_train, run_command):
    files = make_color_images(200).save("photos")
    run, labels = run_train("data.source=photos"), [file.parent.name for file in files]
    rows = [f"{file},{label}" for file, label in zip(files, labels, strict=True)]
    other = next(label for label in labels if label != labels[5])
    rows[5] = f"{files[5]},{other}"
    Path("=broken.png").write_text("no image")
    Path("a.csv").write_text("\n".join(["file,label", *rows, f"=broken.png,{other}"]))
    assert run_command("evaluate", run.path, "--data=a.csv", "--errors=errors.csv")[0] == 0
    unreadable, wrong = read_csv("errors.csv")
    assert unreadable["file"].endswith("/=broken.png") and unreadable["loss"] == "inf"
    assert Path(wrong["file"]).samefile(files[5]) and float(wrong["loss"]) > 1
    assert (wrong["label"], wrong["prediction"]) == (other, labels[5])
    with pytest.raises(UserError, match="is an input"):
        run_command("evaluate", run.path, "--data=a.csv", "--errors=a.csv")


def test_errors_of_an_array_match_the_accuracy(run_train, run_evaluate, mnist):
    accuracy = run_evaluate(run_train("epochs=1").path, "--errors=errors.csv")["accuracy"]
    rows = read_csv("errors.csv")
    losses = [float(row["loss"]) for row in rows]
    assert len(rows) == round(601 * (1 - accuracy)) and losses == sorted(losses, reverse=True)
    for row in rows:
        index = int(row["file"].rpartition("[")[2][:-1])
        assert mnist[1].label_names[index] == row["label"] != row["prediction"]
