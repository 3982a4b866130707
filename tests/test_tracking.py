"""The real wandb client, `wandb sync` and agents, against a loopback server."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from helpers import ROOT, TRAIN_COMMAND, get_last_step, start_ranks, wait_for_exit, wait_until
from safetensors.torch import load_file
from wandb_server import API_KEY, run_wandb_server

from digits.checkpoint.file import open_model, read_checkpoint
from digits.checkpoint.run_directory import ReportData, RunDirectory
from digits.config.path_redaction import redact_paths
from digits.config.schema import Config, Wandb
from digits.errors import UserError
from digits.tracking.tracker import Tracker, validate_settings


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with run_wandb_server() as server:
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
        yield server


@pytest.fixture
def run_directory():
    """An untrained run directory, for tests of the mirror alone."""
    run = RunDirectory(Path("my run"))
    run.path.mkdir()
    run.config_file.write_text(yaml.safe_dump(Config().model_dump()))
    run.metrics_file.touch()
    return run


def simulate_launch(run_directory, steps, during_run=lambda: None, summary=(), **options):
    """Simulate a launch that logs `steps`, calls `during_run` and writes `summary`."""
    with closing(Tracker(Wandb(**options), is_main=True)) as tracker:
        tracker.check_settings()
        tracker.start_logging(run_directory, "id", {}, is_public_data=True)
        with run_directory.metrics_file.open("a") as file:
            file.writelines(json.dumps({"step": n, "loss": 1, "my/key": n}) + "\n" for n in steps)
        during_run()
        final_summary = {"finished": False, "steps": steps[-1], "train_seconds": 1} | dict(summary)
        run_directory.summary_file.write_text(json.dumps(final_summary))


def write_report_data(run_directory, labels, classes, confidence):
    """Write report data with two colour images, of which the second is listed as a mistake."""
    images = np.zeros((2, 40, 50, 3), np.uint8)
    report_data = ReportData(
        **dict.fromkeys(("samples", "augmented", "watched", "images"), images),
        **dict.fromkeys(("sample_labels", "watched_labels", "labels", "predicted"), labels),
        classes=np.array(classes, str),
        confusion=np.eye(len(classes), dtype=int),
        first=np.array(1),
        confidence=np.full(2, confidence, float),
        is_ink=np.array(False),
        coverage=np.zeros((0, 3)),
        confused_pairs=np.zeros((0, 3), int),
        class_counts=np.ones((len(classes), 2), int),
        counts=np.array([1, 1, 0]),
        score_names=np.array(["loss"]),
        score_values=np.ones(1),
        accuracy_title=np.array("accuracy"),
        split_name=np.array("test"),
    )
    np.savez(run_directory.report_data_file, **asdict(report_data))


def run_shell(command):
    subprocess.run(["bash", "-c", command], check=True, env=os.environ | {"WANDB_API_KEY": API_KEY})


def run_sync_command(output):
    """Run the last `wandb sync` command in `output` through the shell."""
    run_shell(re.findall("to upload later: (.*)", output)[-1])


def get_logged_steps(rows):
    return [row["step"] for row in rows if "loss" in row]


def read_table(server, name):
    [content] = [v for k, v in server.uploads.items() if k.startswith(f"media/table/{name}_")]
    return json.loads(content)


@pytest.mark.slow
def test_offline_run_syncs_as_one_run_across_ranks_and_restarts(
    run_train, fork_process, server, monkeypatch
):
    monkeypatch.delenv("WANDB_API_KEY")
    overrides = ["data.source=mnist", "data.limit=640", "data.validation=0.01", "epochs=2"]
    output = wait_for_exit(
        *start_ranks(fork_process, 2, "--config=mlp", *overrides, "run_dir=run", "stop_at_step=12")
    )
    assert output.count("W&B") == 1 and "offline (not logged in)" in output
    assert RunDirectory(Path("run")).read_summary()["stopped_by"] == "stop_at_step"
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    run = run_train(*overrides)
    assert not server.requests

    run_sync_command(output)
    [remote_run] = server.runs.values()
    assert (remote_run.name, remote_run.state) == (
        open_model(run.path).metadata.wandb_id,
        "finished",
    )
    expected = {"optimizer.lr": 0.05, "world_size": 1, "slurm_job_id": "42"}
    assert expected.items() <= remote_run.config.items()
    assert get_logged_steps(remote_run.history) == get_logged_steps(run.read_rows())
    assert {"lr", "accuracy", "images_per_second", "val_accuracy"} <= remote_run.history[-3].keys()
    assert remote_run.summary["test_accuracy"] == run.read_summary()["test_accuracy"]
    assert remote_run.summary.get("stopped_by") is None
    assert read_table(server, "mistakes")["columns"] == ["true", "predicted", "confidence"]
    assert any("mistake_images" in name for name in server.uploads)
    assert sum(row[2] for row in read_table(server, "confusion_matrix_table")["data"]) == 10000


@pytest.mark.slow
def test_online_resume_logs_every_step_and_init_from_starts_new_run(run_train, server):
    newest = run_train("stop_at_step=20").list_checkpoints()[0]
    newest.unlink()  # Steps 12 to 20 are then repeated.
    run = run_train()
    [remote_run] = server.runs.values()
    assert get_logged_steps(remote_run.history) == [1, 2, 4, 8, 11, 16, 16, 22, 32, 33, 44, 50, 55]
    assert (remote_run.state, remote_run.fields["project"]) == ("finished", "digits")
    assert remote_run.summary["test_accuracy"] == run.read_summary()["test_accuracy"]
    assert read_table(server, "mistakes")["columns"] == ["true", "predicted", "confidence"]
    assert not any(name.endswith((".png", ".safetensors")) for name in server.uploads)
    assert not any(
        API_KEY.encode() in path.read_bytes() for path in run.path.rglob("*") if path.is_file()
    )
    run_train(f"init_from={run.path}", "epochs=1", name="next")
    assert len(server.runs) == 2


@pytest.mark.slow
def test_sweep_trials_are_runs_in_one_group(small_dataset, spawn_process, server):
    grid = ["-m", "--config=mlp", small_dataset, "epochs=1", "seed=1,2,3", "run_dir=rates"]
    wait_for_exit(spawn_process(sys.executable, ROOT / "train.py", *grid))
    runs = [(r.fields["displayName"], r.fields["groupName"], r.state) for r in server.runs.values()]
    assert sorted(runs) == [(f"rates-{n}", "rates", "finished") for n in "123"]


@pytest.mark.slow
def test_each_config_is_validated_independently(monkeypatch):
    validate_settings([Wandb(project="a"), Wandb(project="b/c", mode="disabled"), Wandb(name="d")])
    with pytest.raises(UserError, match=r"^wandb\.project: .*'b/c'"):
        validate_settings([Wandb(project="a"), Wandb(project="b/c"), Wandb(project="d")])
    monkeypatch.setenv("WANDB_PROJECT", "a:b")  # Only the first config overrides it.
    with pytest.raises(UserError, match=r"^WANDB_PROJECT: .*'a:b'"):
        validate_settings([Wandb(project="a"), Wandb(name="d")])


@pytest.mark.slow
def test_text_model_logs_error_rate_and_mistakes(run_train, server):
    overrides = ["data.source=mnist-numbers", "data.limit=50", "epochs=1", "model.channels=4,8,8,8"]
    run = run_train(*overrides, config="numbers")
    [remote_run] = server.runs.values()
    rate = run.read_summary()["test_character_error_rate"]
    assert any(row.get("test_character_error_rate") == rate for row in remote_run.history)
    assert any(name.startswith("media/table/mistakes") for name in server.uploads)


@pytest.mark.slow
def test_online_launch_uploads_offline_rows(run_directory, server, capsys):
    simulate_launch(run_directory, [1, 2], mode="offline", summary={"stopped_by": "SIGTERM"})
    simulate_launch(run_directory, [3])
    run_sync_command(capsys.readouterr().out)
    remote_run = server.runs["id"]
    assert (get_logged_steps(remote_run.history), remote_run.state) == ([1, 2, 3], "finished")


@pytest.mark.parametrize("mode", ["online", "offline"])
@pytest.mark.slow
def test_no_host_details_are_sent_or_left_in_tmpdir(
    run_train, small_dataset, server, tmp_path, monkeypatch, capsys, mode
):
    run_shell(
        "git init -q && git remote add origin https://git.invalid/secret-remote && "
        "git -c user.name=a -c user.email=a@git.invalid commit -q --allow-empty -m first"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:  # A socket's path must be short.
        monkeypatch.setenv("TMPDIR", temporary_directory)
        run = run_train("epochs=1", f"wandb.mode={mode}", "wandb.images=yes", "wandb.artifact=yes")
        wait_until(
            lambda: all("torch" in path.name for path in Path(temporary_directory).iterdir()), 30
        )
    monkeypatch.delenv("TMPDIR")
    if mode == "offline":
        run_sync_command(capsys.readouterr().out)

    [remote_run] = server.runs.values()
    assert (remote_run.config["data.source"], remote_run.config["run_dir"]) == (
        ".../small.npz",
        ".../run",
    )
    private = [tmp_path.parent, ROOT, sys.prefix, "secret-remote", f'"{socket.gethostname()}"']
    pattern = "|".join(re.escape(str(text)) for text in private)
    received = b"\n".join(server.requests)
    assert re.findall(f".{{0,60}}(?:{pattern})".encode(), received) == []
    assert any(name.endswith(".png") for name in server.uploads)

    assert f"model-{remote_run.name}" in server.artifacts
    original = run.list_checkpoints()[0]
    Path("sent").write_bytes(server.uploads[f"model-{remote_run.name}/{original.name}"])
    uploaded, local = read_checkpoint(Path("sent")), read_checkpoint(original)
    torch.testing.assert_close(load_file("sent"), load_file(original), rtol=0, atol=0)
    assert uploaded.metadata.config.data.source == ".../small.npz"
    assert f"data.source={local.metadata.config.data.source}" == small_dataset


@pytest.mark.slow
def test_reports_contain_no_local_paths(run_train, small_dataset, run_command, tmp_path):
    first = run_train("wandb.mode=disabled", "epochs=1", name="private/first", report=True)
    second = run_train("wandb.mode=disabled", "epochs=1", f"init_from={first.path}", name="second")
    run_command("report", first.path, second.path)
    report, comparison = first.report_file.read_text(), Path("comparison.html").read_text()
    assert ".../small.npz" in report and ".../first" in comparison
    assert str(tmp_path.parent) not in report + comparison and "private" not in comparison


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("/home/ann/scans/", ".../scans"),
        ("/data/mnist", ".../mnist"),
        ("~ann/w.pt", ".../w.pt"),
        ("../../ann/w.pt", ".../w.pt"),
        ("file:///home/ann/w.pt", ".../w.pt"),
        (str(Path.home()), "~"),
        ({"args": {"files": ["/a/b.csv", 3, None]}}, {"args": {"files": [".../b.csv", 3, None]}}),
        *((same, same) for same in ("mnist", "timm/resnet18.a1_in1k", "runs/first", "/", "")),
    ],
)
def test_redact_paths(value, expected):
    assert redact_paths(value) == expected


@pytest.mark.slow
def test_colour_images_and_custom_metrics(run_directory, server):
    write_report_data(run_directory, np.array([0, 1]), ["cat", "dog"], confidence=1)
    summary = {"finished": True, "test_accuracy": 1, "test_loss": 0, "test_count": 1}
    simulate_launch(run_directory, [7], summary=summary)
    assert server.runs["id"].history[0]["my/key"] == 7
    [[*_, image]] = json.loads(server.uploads["run-id-mistakes/mistakes.table.json"])["data"]
    assert (image["height"], image["width"]) == (40, 50)


@pytest.mark.slow
def test_task_without_accuracy_or_confusion_matrix(run_directory, server, capsys):
    write_report_data(run_directory, np.array(["1.5", "2.5"]), [], confidence=np.nan)
    scores = {"test_loss": 4.0, "test_mae": 2.0}
    simulate_launch(run_directory, [7], summary={"finished": True, "test_count": 2} | scores)
    assert "could not send" not in capsys.readouterr().out
    history = server.runs["id"].history
    assert {k: v for row in history for k, v in row.items() if k.startswith("test_")} == scores
    [[*cells, _image]] = read_table(server, "mistakes")["data"]
    assert cells == ["2.5", "2.5", None]
    assert not any("confusion" in name for name in server.uploads)


@pytest.mark.slow
def test_disabled_mode_creates_no_files_or_requests(run_directory, server, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "x" * 65)  # Invalid, but ignored when W&B is disabled.
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        assert Tracker(Wandb(), is_main=True).process is None
        patch.delenv("WANDB_TAGS")
        patch.delenv("WANDB_MODE")
        run_shell("wandb disabled")
    simulate_launch(run_directory, [1])
    assert not (run_directory.path / "wandb").exists() and not server.requests


@pytest.mark.slow
def test_saved_offline_mode_sends_nothing_until_sync(run_directory, server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_DIR", str(Path("else where").absolute()))
    run_shell("wandb offline")
    simulate_launch(run_directory, [1])
    assert not server.requests
    run_sync_command(capsys.readouterr().out)
    assert get_logged_steps(server.runs["id"].history) == [1]


@pytest.mark.slow
def test_sync_during_run_does_not_skip_later_rows(run_directory, server):
    command = "wandb sync my*/wandb"

    def sync_during_run():
        wait_until(
            lambda: sum(f.stat().st_size for f in Path().glob("*/wandb/*/*.wandb")) > 100_000
        )
        run_shell(command)
        assert server.runs["id"].state != "finished"

    simulate_launch(run_directory, range(1000), sync_during_run, mode="offline")
    run_shell(command)
    remote_run = server.runs["id"]
    assert (remote_run.state, set(get_logged_steps(remote_run.history))) == (
        "finished",
        set(range(1000)),
    )


@pytest.mark.slow
def test_settings_precedence(run_directory, server, monkeypatch):
    def pop_run_fields():
        fields = server.runs.pop("id").fields
        return [fields.get(key) for key in ("project", "entity", "groupName", "tags")]

    run_shell("wandb init -p saved -e savers")
    simulate_launch(run_directory, [1])
    assert pop_run_fields() == ["saved", "savers", None, None]

    run_shell("wandb offline")
    variables = {"MODE": "online", "PROJECT": "set", "RUN_GROUP": "g", "TAGS": "a,b", "ENTITY": ""}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    simulate_launch(run_directory, [2])
    assert pop_run_fields() == ["set", "savers", "g", ["a", "b"]]

    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_PROJECT", "not/used")
    simulate_launch(
        run_directory, [3], mode="online", project="ours", entity="us", group="h", tags="c,d"
    )
    assert pop_run_fields() == ["ours", "us", "h", ["c", "d"]]


def test_invalid_line_does_not_discard_settings_file(monkeypatch):
    """Only load the settings: if base_url were lost, a run would contact the hosted service."""
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nbase_url=http://127.0.0.1:7\nmode=offline\nx=1")
    monkeypatch.delenv("WANDB_BASE_URL")
    monkeypatch.delenv("WANDB_API_KEY")
    code = (
        "from digits.tracking.settings import load_settings\n"
        f"settings = load_settings({Wandb().model_dump()}, {os.getpid()})\n"
        "print(settings.base_url, settings.mode)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["http://127.0.0.1:7", "offline"]


@pytest.mark.slow_except("options2-variables2--WANDB_TAGS: .* empty")
@pytest.mark.parametrize(
    ("options", "variables", "saved", "message"),
    [
        ({"tags": ["x" * 65]}, {}, "", r"wandb\.tags: .* 64 characters"),
        ({}, {"WANDB_PROJECT": "a:b"}, "", "WANDB_PROJECT: Invalid project name 'a:b'"),
        ({}, {"WANDB_TAGS": "a,,b"}, "", "WANDB_TAGS: .* empty"),
        ({}, {"WANDB_MODE": "ofline"}, "", "WANDB_MODE: .*'offline'"),
        ({}, {}, "project = a#b", "project in wandb's settings file: Invalid project name"),
    ],
)
def test_invalid_settings_are_rejected(monkeypatch, options, variables, saved, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Path("wandb").mkdir()
    Path("wandb/settings").write_text(f"[default]\n{saved}")
    with (
        closing(Tracker(Wandb(**options), is_main=True)) as tracker,
        pytest.raises(UserError, match=f"^{message}.*$"),
    ):
        tracker.check_settings()


@pytest.mark.slow
def test_invalid_settings_are_rejected_before_run_starts(run_train):
    with pytest.raises(UserError, match=r"^wandb\.project: Invalid project name 'a/b'"):
        run_train("wandb.project=a/b")
    assert not Path("run").exists()


@pytest.mark.parametrize("state", ["failing", "stalled"])
@pytest.mark.slow
def test_unavailable_server_falls_back_to_offline(
    run_directory, server, monkeypatch, capsys, state
):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    server.state = state
    simulate_launch(run_directory, [1, 2])
    server.state = "up"
    run_sync_command(capsys.readouterr().out)
    assert get_logged_steps(server.runs["id"].history) == [1, 2]


@pytest.mark.slow
def test_sync_command_completes_stalled_upload(run_train, server, monkeypatch, capsys):
    run_train("stop_at_step=12")
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    finish_logging, [remote_run] = Tracker.finish_logging, server.runs.values()

    def stall_once_connected(tracker):
        tracker.has_printed.wait(60)
        server.state = "stalled"
        finish_logging(tracker)

    monkeypatch.setattr(Tracker, "finish_logging", stall_once_connected)
    run = run_train("wandb.artifact=yes")
    output = capsys.readouterr().out
    assert "offline (the server does not answer)" in output and remote_run.state == "running"
    server.state = "up"
    run_sync_command(output)
    assert (remote_run.state, get_logged_steps(remote_run.history)) == (
        "finished",
        get_logged_steps(run.read_rows()),
    )
    assert remote_run.summary["test_accuracy"] == run.read_summary()["test_accuracy"]
    assert f"model-{remote_run.name}" in server.artifacts and read_table(server, "mistakes")["data"]


def find_wandb_services(process):
    services = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if "wandb-core" in child.name():
                services.append(child)
    return services


@pytest.mark.slow
def test_killed_service_loses_no_rows_and_signal_marks_preemption(run_directory, server, capsys):
    def kill_service():
        wait_until(lambda: (run_directory.path / "wandb/rows-held").exists())
        [service] = find_wandb_services(psutil.Process())
        service.kill()

    simulate_launch(
        run_directory, [1, 2, 3], kill_service, {"stopped_by": "SIGUSR1"}, mode="offline"
    )
    run_sync_command(capsys.readouterr().out)
    remote_run = server.runs["id"]
    assert (remote_run.state, remote_run.exit_code) == ("preempted", 138)
    assert get_logged_steps(remote_run.history) == [1, 2, 3]


@pytest.mark.slow
def test_crash_is_reported_as_failed(run_train, server):
    with pytest.raises(UserError, match="diverged"):
        run_train("optimizer.lr=1e30")
    assert [(run.state, run.exit_code) for run in server.runs.values()] == [("failed", 1)]


@pytest.mark.parametrize("mode", ["online", "offline"])
@pytest.mark.slow
def test_outcome_replaces_previous_launch(run_directory, server, capsys, mode):
    def get_outcome_keys(step, **summary):
        simulate_launch(run_directory, [step], summary=summary, mode=mode)
        if mode == "offline":
            run_sync_command(capsys.readouterr().out)
        return {"error", "test_accuracy", "test_mae"} & server.runs["id"].summary.keys()

    assert get_outcome_keys(1, error="boom") == {"error"}
    assert get_outcome_keys(2, test_accuracy=0.9, test_mae=2) == {"test_accuracy", "test_mae"}
    assert get_outcome_keys(3, error="boom") == {"error"}


@pytest.mark.slow
def test_next_launch_completes_killed_upload(run_train, server, monkeypatch, capsys):
    def kill_mirror(tracker):
        wait_until(Path("run/wandb/rows-held").exists)
        with suppress(psutil.NoSuchProcess):  # `finish_logging` is called twice.
            mirror = psutil.Process(tracker.process.pid)
            for process in [mirror, *mirror.children(recursive=True)]:
                process.kill()

    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "finish_logging", kill_mirror)
        run = run_train("epochs=1", "wandb.mode=offline")
    assert "repeat the command" in capsys.readouterr().out
    run_train("epochs=1", "wandb.mode=offline", "threads=2")
    run_sync_command(output := capsys.readouterr().out)
    [remote_run] = server.runs.values()
    assert get_logged_steps(remote_run.history) == get_logged_steps(run.read_rows())
    assert "repeat" not in output
    assert remote_run.summary["test_accuracy"] == run.read_summary()["test_accuracy"]
    assert remote_run.config["threads"] == run.read_summary()["threads"]
    run_train("epochs=1", "wandb.mode=offline")
    assert "W&B" not in capsys.readouterr().out


@pytest.mark.slow
def test_sweep_rejects_invalid_trial_setting(small_dataset, spawn_process):
    process = spawn_process(
        *TRAIN_COMMAND, "-m", "--config=mlp", small_dataset, "wandb.project=a,b/c", "run_dir=all"
    )
    assert "wandb.project" in process.communicate()[0] and process.returncode
    assert not Path("all").exists()


TRIAL_DIRECTORY = RunDirectory(Path("runs/sweep-s/trial1"))


@pytest.fixture
def queue_trial(server, run_command, small_dataset):
    """queue_trial(**settings) adds one trial to the sweep of configs/wandb/sweep.yaml."""
    run_command("init", ".")
    server.sweep = Path("configs/wandb/sweep.yaml").read_text()

    def add_trial(**settings):
        settings |= {"data.source": small_dataset.partition("=")[2], "precision": "fp32"}
        values = {key: {"value": value} for key, value in settings.items()}
        server.trials = [{"type": "run", "run_id": "trial1", "program": "train.py", "args": values}]

    return add_trial


@pytest.fixture
def start_agent_task(spawn_process):
    """Start agent.sbatch with stub Slurm commands, as the test cluster cannot reach the server."""
    Path("bin").mkdir()
    for name, body in {
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "scontrol": 'echo "$*" >>scontrol.log; echo JobState=RUNNING PreemptTime=2027',
        "python": "echo the wrong Python; exit 9",
    }.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    env = {
        "PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}",
        "DIGITS_PYTHON": sys.executable,
        "SLURM_JOB_ID": 7,
        "SLURM_ARRAY_JOB_ID": 7,
        "SLURM_ARRAY_TASK_ID": 2,
    }
    return lambda: spawn_process("bash", "slurm/agent.sbatch", "team/digits/s", env=env)


def read_requeued_jobs():
    return re.findall("requeue (.*)", Path("scontrol.log").read_text())


@pytest.mark.slow
def test_preempted_trial_is_requeued_and_resumed(
    queue_trial, start_agent_task, spawn_process, server
):
    queue_trial(**{"optimizer.lr": 1e-05, "epochs": 100000})
    task = start_agent_task()
    wait_until(lambda: get_last_step(TRIAL_DIRECTORY) and server.runs)
    for process in psutil.Process(task.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.terminate()  # Like Slurm, which terminates both wandb services.
    wait_for_exit(task)
    remote_run, step = server.runs["trial1"], TRIAL_DIRECTORY.read_summary()["steps"]
    assert (remote_run.state, remote_run.exit_code, read_requeued_jobs()) == (
        "preempted",
        143,
        ["7_2"],
    )
    assert remote_run.summary["stopped_by"] == "SIGTERM"

    agent = spawn_process("wandb", "agent", "--count=1", "--forward-signals", "team/digits/s")
    wait_until(lambda: get_last_step(TRIAL_DIRECTORY) > step + 5)
    agent.send_signal(signal.SIGUSR1)
    assert f"resuming at step {step:,}" in wait_for_exit(agent)
    assert (remote_run.state, remote_run.exit_code, len(server.trials)) == ("preempted", 138, 1)
    assert get_logged_steps(remote_run.history) == get_logged_steps(TRIAL_DIRECTORY.read_rows())
    assert list(server.runs) == ["trial1"]
    assert TRIAL_DIRECTORY.read_config()["optimizer"]["lr"] == 1e-05
    assert "val_accuracy" in remote_run.summary


@pytest.mark.slow
def test_agent_task_exits_with_trial_status(queue_trial, start_agent_task):
    queue_trial(epochs=-1)
    assert "error: epochs=-1" in wait_for_exit(start_agent_task(), expected_status=1)
    wait_for_exit(start_agent_task())  # The sweep has no trial left.
    assert read_requeued_jobs() == []


@pytest.mark.slow
def test_backlog_longer_than_the_timeout_is_uploaded(run_directory, server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "4")
    simulate_launch(run_directory, range(1, 30_001))
    [remote_run] = server.runs.values()
    assert len(remote_run.history) == 30_000 and "offline" not in capsys.readouterr().out
