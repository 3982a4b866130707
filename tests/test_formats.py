"""Runs that earlier releases stored: format 1 by digits 0.1.0, and format 2 by 0.2.0.

`format-1-scans` is `format-1-finished` stopped at step 6. fixtures/format_2.py wrote format-2/.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import train_in_process
from fixtures.format_2 import RECIPES, write_dataset
from helpers import ROOT, TIMING_KEYS, load_tensors, save_scans, snapshot_files

import digits
from digits.checkpoint.file import open_model
from digits.checkpoint.run_data import reload_splits
from digits.checkpoint.run_directory import RunDirectory
from digits.data.sources.csv_rows import ColumnNames
from digits.scores import get_final_scores
from digits.tasks import Classification

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def scans_override(mnist):
    save_scans(mnist[0][:150], "scans")
    return "data.source=scans"


@pytest.fixture(params=RECIPES)
def dataset_name(request):
    write_dataset(request.param)
    return request.param


def copy_run(fixture_name, destination):
    return RunDirectory(Path(shutil.copytree(FIXTURES / fixture_name, destination)))


def assert_exports_stored_weights(run_command, run):
    assert run_command("export", run.path, "exported.pt")[0] == 0
    prefix = "model.network."
    expected = {
        k.removeprefix(prefix): v for k, v in load_tensors(run).items() if k.startswith(prefix)
    }
    torch.testing.assert_close(torch.load("exported.pt"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_format_1_resumes_with_stages_and_ema(run_evaluate, capsys):
    run = copy_run("format-1", "run")
    assert run_evaluate("run")["accuracy"] == pytest.approx(0.2215, abs=0.001)
    assert open_model(run.path).state.keys() >= {"model", "live", "optimizer"}
    rows = run.read_rows()
    train_in_process("--config", "run/config.yaml")
    assert "saved by digits 0.1.0" in capsys.readouterr().err
    assert run.read_rows()[: len(rows)] == rows and run.read_summary()["test_accuracy"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("stop_steps", [[], [9]], ids=["direct", "via format 2"])
def test_format_1_resume_matches_release(scans_override, stop_steps):
    run = copy_run("format-1-scans", "run")
    for stop_step in [*stop_steps, None]:
        train_in_process("--config", "run/config.yaml", scans_override, f"stop_at_step={stop_step}")
    reference = RunDirectory(FIXTURES / "format-1-finished")
    actual_tensors, expected_tensors = load_tensors(run), load_tensors(reference)
    for name in (name for name in expected_tensors if name.startswith("model.")):
        torch.testing.assert_close(actual_tensors[name], expected_tensors[name], atol=2e-3, rtol=0)
    for key in ("loss", "lr", "val_loss"):
        expected = [row.get(key, 0) for row in reference.read_rows()]
        assert [row.get(key, 0) for row in run.read_rows()] == pytest.approx(expected, rel=1e-3)
    assert run.read_summary()["test_count"] == 15
    assert run.read_summary()["test_loss"] == pytest.approx(
        reference.read_summary()["test_loss"], rel=1e-3
    )


@pytest.mark.slow
def test_format_1_report_export_and_finetuning(scans_override, run_command, run_train):
    run = copy_run("format-1-finished", "old")
    original_files = snapshot_files(run.path)
    run_command("report", "old", "--out", "pages")
    assert "86.67%" in Path("pages/report.html").read_text()
    assert_exports_stored_weights(run_command, run)
    train_in_process("--config", "old/config.yaml", scans_override)
    finetuned = run_train("init_from=old", "epochs=3", config="finetune")
    assert finetuned.read_summary()["test_accuracy"] > 0.5
    assert snapshot_files(run.path) == original_files
    assert "data.prepare" not in run_command("report", "old", finetuned.path)[1]


def test_format_1_comparison_across_datasets_has_no_best_run(run_command, run_train):
    copy_run("format-1-finished", "old")
    output = run_command("report", "old", run_train("epochs=1", "data.validation=0.1").path)[1]
    assert "different validation images" in output and "Best by" not in output


@pytest.mark.slow
def test_format_2_resume_matches_release(dataset_name):
    run = copy_run(f"format-2/{dataset_name}-stopped", "run")
    reference = RunDirectory(FIXTURES / f"format-2/{dataset_name}-finished")
    train_in_process("--config", "run/config.yaml", "run_dir=run", "stop_at_step=none")
    torch.testing.assert_close(load_tensors(run), load_tensors(reference), rtol=1e-3, atol=2e-3)
    for row, expected_row in zip(run.read_rows(), reference.read_rows(), strict=True):
        for key in expected_row.keys() - {*TIMING_KEYS, "watched"}:
            assert row[key] == pytest.approx(expected_row[key], rel=2e-3), (row["step"], key)
    summary, expected_summary = run.read_summary(), reference.read_summary()
    for key in expected_summary.keys() - {"train_seconds", "version"}:
        expected = expected_summary[key]
        if isinstance(expected, float):
            expected = pytest.approx(expected, rel=2e-3)
        assert summary[key] == expected, key


@pytest.mark.slow
def test_format_2_evaluation_report_export_and_finetuning(
    dataset_name, run_command, run_evaluate, run_train
):
    run = copy_run(f"format-2/{dataset_name}-finished", "old")
    original_files = snapshot_files(run.path)
    summary = run.read_summary()
    results = run_evaluate("old")
    assert results["count"] == summary["test_count"]
    for name, expected in get_final_scores(summary).items():
        assert results[name] == pytest.approx(expected, rel=1e-4), name
    assert run_command("report", "old", "--out", "pages")[0] == 0
    assert f"<dd>{summary['test_accuracy']:.2%}" in Path("pages/report.html").read_text()
    assert_exports_stored_weights(run_command, run)
    train_in_process("--config", "old/config.yaml", "run_dir=old")

    overrides = ["init_from=old", f"data.source={dataset_name}", "epochs=1"]
    finetuned = run_train(*overrides, "stop_at_step=0", config="finetune")
    initial, stored = (digits.load(each.path).module.state_dict() for each in (finetuned, run))
    torch.testing.assert_close(initial, stored, rtol=0, atol=0)
    assert run_train(*overrides, config="finetune").read_summary()["finished"]
    assert snapshot_files(run.path) == original_files


def test_rehearsed_table_without_stored_columns_is_reloaded(run_train, mnist):
    """0.2.0 guessed the label column of a noisy table, and did not record it."""
    data = mnist[0][:200]
    pixels = np.maximum(
        data.pixels.reshape(200, -1), np.random.RandomState(0).randint(20, size=(200, 784))
    )
    np.savetxt("table.csv", np.column_stack([pixels, data.labels]), "%d", ",")
    base_run = run_train("data.source=table.csv", "data.label_column=last", "epochs=1", name="base")
    run = run_train(f"init_from={base_run.path}", "data.rehearse=table.csv", "stop_at_step=1")
    metadata = open_model(run.path).metadata
    assert metadata.data.rehearsal.columns.label == "last"
    metadata.data.rehearsal.columns = ColumnNames()
    splits = reload_splits(metadata, Classification(metadata.classes))
    assert splits.compute_fingerprint() == metadata.data.fingerprint
