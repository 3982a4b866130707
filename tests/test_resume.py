import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import train_in_process
from helpers import TRAIN_COMMAND, assert_runs_identical, get_last_step, snapshot_files, wait_until
from safetensors.torch import save_file

import digits
from digits.checkpoint.manager import CheckpointManager
from digits.checkpoint.run_directory import RunDirectory
from digits.errors import UserError
from digits.models import Classifier


@pytest.mark.slow
@pytest.mark.slow_except("bf16")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resume_from_any_step_is_exact(run_train, tiny_recipe, precision):
    uninterrupted = run_train(f"precision={precision}", config=tiny_recipe, name="uninterrupted")
    for step in (0, 1, 4, 5, 6, 10, 11, 29):
        run = run_train(f"precision={precision}", f"stop_at_step={step}", config=tiny_recipe)
        assert (run.read_summary()["finished"], run.read_summary()["steps"]) == (False, step)
    assert_runs_identical(run_train(f"precision={precision}", config=tiny_recipe), uninterrupted)


@pytest.mark.slow
def test_signal_during_validation_loses_no_row(run_train, tiny_recipe, monkeypatch):
    uninterrupted = run_train("data.validation=0.5", config=tiny_recipe, name="uninterrupted")
    infer = Classifier.infer

    def infer_with_sigterm(model, images):
        if len(images) == 250:
            os.kill(os.getpid(), signal.SIGTERM)
        return infer(model, images)

    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "infer", infer_with_sigterm)
        run = run_train("data.validation=0.5", config=tiny_recipe, status=143)
    assert run.read_summary()["steps"] == 6 and run.read_rows()[-1]["step"] < 6
    assert_runs_identical(run_train("data.validation=0.5", config=tiny_recipe), uninterrupted)


@pytest.mark.slow
def test_finished_run_is_unchanged_and_extendable(run_train, capsys):
    run = run_train("epochs=1")
    before = snapshot_files(run.path)
    run_train("epochs=1")
    assert "already finished" in capsys.readouterr().out and snapshot_files(run.path) == before
    assert_runs_identical(run_train("epochs=2"), run_train("epochs=2", name="uninterrupted"))


def test_resume_rejects_changed_keys(run_train):
    run = run_train("stop_at_step=3")
    before = snapshot_files(run.path)
    with pytest.raises(UserError, match=r"seed \(0 to 1\), optimizer\.lr"):
        run_train("seed=1", "optimizer.lr=1")
    assert snapshot_files(run.path) == before
    assert (
        run_train("precision=bf16", "log_every=2", "threads=1").read_summary()["precision"]
        == "bf16"
    )


def test_resume_accepts_moved_data_and_rejects_changed_data(run_train, small_dataset):
    run_train("stop_at_step=3")
    with np.load(small_dataset.partition("=")[2]) as file:
        arrays = dict(file)
    np.savez("moved.npz", **arrays)
    assert run_train("data.source=moved.npz", "stop_at_step=5").read_summary()["steps"] == 5
    arrays["x_train"][7, 14, 14] ^= 1
    np.savez("moved.npz", **arrays)
    with pytest.raises(UserError, match="has changed"):
        run_train("data.source=moved.npz")


@pytest.mark.slow
def test_resolved_config_reproduces_run(run_train, tiny_recipe):
    run = run_train(config=tiny_recipe)
    assert_runs_identical(run_train(config=run.config_file, name="again"), run)


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml", "checkpoints"])
def test_non_run_directory_is_not_modified(run_train, name):
    Path("run").mkdir()
    Path("run", name).write_text("user data")
    with pytest.raises(UserError, match="something other than a run"):
        run_train()
    assert [path.read_text() for path in Path("run").iterdir()] == ["user data"]


def test_run_lock_blocks_other_jobs_but_not_restart(run_train, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    stale_manager = CheckpointManager(run_train("stop_at_step=3").path)
    stale_manager.rewind(stale_manager.acquire_lock().metadata)
    with pytest.raises(UserError, match="in use by another job"):
        run_train()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert run_train().read_summary()["finished"]
    with pytest.raises(UserError, match="taken over"):
        stale_manager.append_row({"step": 4})
    stale_manager.close()


@pytest.mark.slow
def test_stale_worker_appends_no_row_after_takeover(run_train, monkeypatch):
    def check_lock_then_restart():
        CheckpointManager._check_lock(stale_manager)
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        run_train()

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    stale_manager = CheckpointManager(run_train("stop_at_step=3").path)
    stale_manager.rewind(stale_manager.acquire_lock().metadata)
    monkeypatch.setattr(stale_manager, "_check_lock", check_lock_then_restart)
    stale_manager.append_row(stale_manager.read_rows()[-1] | {"step": 4})
    stale_manager.close()
    assert_runs_identical(stale_manager, run_train(name="uninterrupted"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda content: content[:-9],
        lambda content: b"",
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: content.replace(b"digits_format", b"digits_f0rmat"),
        lambda content: content.replace(b'.weight":{"dtype"', b'.weighs":{"dtype"', 1),
    ],
)
def test_corrupt_checkpoint_falls_back_to_previous(run_train, tiny_recipe, capsys, corrupt_bytes):
    newest = run_train("stop_at_step=14", config=tiny_recipe).list_checkpoints()[0]
    newest.write_bytes(corrupt_bytes(newest.read_bytes()))
    with RunDirectory(Path("run")).metrics_file.open("a") as file:
        file.write('{"step": 15, "lo')
    run = run_train(config=tiny_recipe)
    assert "falling back" in capsys.readouterr().err
    assert_runs_identical(run, run_train(config=tiny_recipe, name="uninterrupted"))


def test_run_without_valid_checkpoint_is_not_restarted(run_train):
    for path in (run := run_train("stop_at_step=3")).list_checkpoints():
        path.write_bytes(b"")
    with pytest.raises(UserError, match="no older one"):
        run_train()
    assert run.read_rows()


@pytest.mark.slow
def test_full_disk_preserves_checkpoints(run_train, monkeypatch):
    run = run_train("stop_at_step=13")
    before = snapshot_files(run.checkpoint_dir)

    # The kernel then fails every write beyond this size, as on a full disk.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot write .*step-00000022.*too large"):
            run_train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot_files(run.checkpoint_dir) == before
    assert_runs_identical(run_train(), run_train(name="uninterrupted"))


@pytest.mark.slow
def test_epoch_extension_can_be_reverted(run_train, run_command):
    finished_checkpoint = snapshot_files(run_train("epochs=2").checkpoint_dir)[
        Path("run/checkpoints/step-00000022.safetensors").absolute()
    ]
    run = run_train("epochs=500", "stop_at_step=60")
    assert run.get_checkpoint_path(22).read_bytes() == finished_checkpoint[0]
    with pytest.raises(UserError, match="ask for more, or go back with epochs=2"):
        run_train("epochs=3")
    assert_runs_identical(run_train("epochs=2"), run_train("epochs=2", name="uninterrupted"))
    [undone_directory] = run.path.glob("undone-*")
    extended = run_train("epochs=6", name=undone_directory.relative_to(run.path.parent))
    assert_runs_identical(extended, run_train("epochs=6", name="six"))


@pytest.mark.slow
def test_run_config_targets_its_parent_directory(run_train):
    original = run_train("epochs=1").path
    before = snapshot_files(original)
    shutil.copytree(original, "copy")
    Path("copy/config.yaml").write_text(Path("run/config.yaml").read_text().partition("wandb:")[0])
    train_in_process("--config", "copy/config.yaml", "epochs=2")
    assert snapshot_files(original) == before
    assert RunDirectory(Path("copy")).read_summary()["steps"] == 22
    Path("derived.yaml").write_text("extends: run/config.yaml")
    for template in ("derived.yaml", shutil.copy("run/config.yaml", "template.yaml")):
        train_in_process("--config", template, "epochs=2")
    assert snapshot_files(original) == before


def test_run_with_deleted_checkpoints_is_not_overwritten(run_train):
    shutil.rmtree((run := run_train("epochs=1")).checkpoint_dir)
    before = snapshot_files(run.path)
    with pytest.raises(UserError, match="checkpoints are gone"):
        run_train(config="lenet")
    assert snapshot_files(run.path) == before


@pytest.mark.slow_except("summary.json-[]")
@pytest.mark.parametrize("content", [b"", b"\xff{[", b"[]", b'{"finished": true}'])
@pytest.mark.parametrize("name", ["summary.json", "config.yaml", "exhibits.npz"])
def test_corrupt_output_file_is_regenerated(run_train, run_command, name, content):
    accuracy = (run := run_train("epochs=1")).read_summary()["test_accuracy"]
    (run.path / name).write_bytes(content)
    if not content:
        run_command("report", run.path)
        assert f"{accuracy:.2%}" in run.report_file.read_text()
    assert run_train("epochs=1").read_summary()["test_accuracy"] == accuracy
    assert run.read_report_data().confusion.trace() == round(601 * accuracy)
    assert run.read_config()["epochs"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["hangup", "closed pipe", "nohup"])
def test_terminal_loss_saves_run_and_nohup_continues(spawn_process, small_dataset, scenario):
    run = RunDirectory(Path("run"))
    prefix = ["env", "--default-signal=HUP"]  # pytest itself may run under nohup.
    if scenario == "nohup":
        prefix.append("nohup")
    process = spawn_process(
        *prefix, *TRAIN_COMMAND, "--config=mlp", small_dataset, "epochs=99999", "run_dir=run"
    )
    wait_until(lambda: get_last_step(run))
    if scenario == "closed pipe":
        process.stdout.close()
    else:
        process.send_signal(signal.SIGHUP)
    if scenario == "nohup":
        step = get_last_step(run)
        wait_until(lambda: get_last_step(run) > step + 100)
        process.terminate()
    expected_signal = {"hangup": "SIGHUP", "closed pipe": "SIGPIPE", "nohup": "SIGTERM"}[scenario]
    assert process.wait(30) == 128 + signal.Signals[expected_signal]
    assert run.read_summary()["stopped_by"] == expected_signal
    assert run.read_summary()["steps"] >= get_last_step(run)


def test_unfinished_run_triggers_warning(run_train, run_command, capsys, mnist):
    [image_path] = mnist[1][:1].save("scans")
    untrained = run_train("stop_at_step=0", name="a").path
    unfinished = run_train("stop_at_step=3").path
    for arguments in (["evaluate"], ["predict", image_path], ["export", "out.pt"]):
        run_command(arguments[0], unfinished, *arguments[1:])
        assert "is unfinished: it is at step 3 of 55" in run_command.stderr
    run_train(f"init_from={untrained}", "epochs=1", name="tuned")
    assert "is untrained" in capsys.readouterr().err
    run_command("evaluate", "tuned")
    assert "note: tuned" not in run_command.stderr


def test_newer_format_and_non_checkpoint_files_are_rejected():
    save_file({"w": torch.ones(1)}, "newer.safetensors", {"digits_format": "3"})
    save_file({"w": torch.ones(1)}, "foreign.safetensors")
    torch.save({"w": torch.ones(1)}, "pickle.pt")
    for name, message in [
        ("newer.safetensors", "format 3"),
        ("foreign.safetensors", "not a digits checkpoint"),
        ("pickle.pt", "not a digits checkpoint"),
    ]:
        with pytest.raises(UserError, match=message):
            digits.load(name)


@pytest.mark.slow
def test_run_with_scaled_stages_can_be_extended(run_train, tiny_recipe):
    run_train("epochs=0.3", config=tiny_recipe)
    for epochs in (1, 2):
        run = run_train(f"epochs={epochs}", config=tiny_recipe)
    assert run.read_summary()["steps"] == 20
    assert run.read_config()["stages"][0]["epochs"] == pytest.approx(0.05)
