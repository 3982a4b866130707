import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    TRAIN_COMMAND,
    assert_runs_identical,
    get_last_step,
    load_tensors,
    reserve_port,
    start_ranks,
    wait_for_exit,
    wait_until,
    write_mock_cpu_script,
)

from digits.checkpoint.run_directory import RunDirectory
from digits.config.schema import Config
from digits.distributed import environment, hardware, watchdog
from digits.distributed.environment import Launch, read_launch
from digits.errors import UserError

# 2 epochs of 10 steps; each last batch has 1 image. The body is unfrozen after DDP wraps it.
BASE_OVERRIDES = [
    "data.limit=577",
    "epochs=2",
    "augment.rotate=10",
    "stages=[{epochs: 0.5, freeze: body}, {}]",
    "accumulate=2",
    "average=0.9",
    "schedule.name=linear",
]


def start_launcher(spawn_process, config_file, *arguments, **options):
    config_file = ROOT / f"configs/accelerate/{config_file}.yaml"
    return spawn_process(
        "accelerate", "launch", "--config_file", config_file, *arguments, **options
    )


def assert_runs_match(run, single_run, world_size):
    assert run.read_summary()["world_size"] == world_size
    torch.testing.assert_close(load_tensors(run), load_tensors(single_run), rtol=0, atol=2e-5)
    assert (run.read_report_data().confusion == single_run.read_report_data().confusion).all()
    for key in ("step", "lr", "loss", "accuracy"):
        assert [row[key] for row in run.read_rows()] == pytest.approx(
            [row[key] for row in single_run.read_rows()], rel=1e-4
        )


@pytest.mark.slow
def test_three_launched_processes_match_single_process(run_train, spawn_process, small_dataset):
    flags = ["--num_processes", 3, "--main_process_port", reserve_port()]
    arguments = ["--config", "lenet", small_dataset, *BASE_OVERRIDES, "run_dir=three"]
    output = wait_for_exit(
        start_launcher(
            spawn_process,
            "multi-cpu",
            *flags,
            ROOT / "train.py",
            *arguments,
            env={"ACCELERATE_USE_CPU": None},
        )
    )
    assert output.count("test accuracy") == 1
    assert_runs_match(RunDirectory(Path("three")), run_train(*BASE_OVERRIDES, config="lenet"), 3)


@pytest.mark.slow
def test_multi_node_without_shared_directory_matches_single_process(
    run_train, spawn_process, small_dataset
):
    flags = ["--main_process_ip", "127.0.0.1", "--main_process_port", reserve_port()]
    arguments = [
        ROOT / "train.py",
        "--config",
        "lenet",
        small_dataset,
        *BASE_OVERRIDES,
        "run_dir=two",
    ]
    Path("other").mkdir()
    wait_for_exit(
        *(
            start_launcher(
                spawn_process, "multi-node", *flags, "--machine_rank", rank, *arguments, cwd=cwd
            )
            for rank, cwd in enumerate([".", "other"])
        )
    )
    assert_runs_match(RunDirectory(Path("two")), run_train(*BASE_OVERRIDES, config="lenet"), 2)
    assert not list(Path("other").iterdir())


@pytest.mark.slow
def test_resume_across_world_sizes(run_train, fork_process, small_dataset):
    run_train(*BASE_OVERRIDES, "stop_at_step=3")
    for world_size, step in ((2, 8), (3, 14)):
        wait_for_exit(
            *start_ranks(
                fork_process,
                world_size,
                "--config=mlp",
                small_dataset,
                *BASE_OVERRIDES,
                "run_dir=run",
                f"stop_at_step={step}",
            )
        )
        assert RunDirectory(Path("run")).read_summary()["world_size"] == world_size
    assert_runs_match(run_train(*BASE_OVERRIDES), run_train(*BASE_OVERRIDES, name="single"), 1)


@pytest.mark.slow
def test_signal_to_one_rank_stops_all_and_resume_is_exact(
    fork_process, spawn_process, small_dataset, tiny_recipe, run_command
):
    arguments = ["--config", tiny_recipe, small_dataset, "epochs=8"]
    run, uninterrupted = RunDirectory(Path("run")), RunDirectory(Path("uninterrupted"))
    ranks = start_ranks(fork_process, 3, *arguments, "run_dir=run")
    wait_until(lambda: get_last_step(run) > 6)
    ranks[2].send_signal(signal.SIGUSR1)
    assert "stopped by SIGUSR1" in wait_for_exit(*ranks, expected_status=138)
    assert not run.read_summary()["finished"]
    # Spawned ranks get new hash seeds.
    for start_process, run_directory in ((spawn_process, run), (fork_process, uninterrupted)):
        wait_for_exit(*start_ranks(start_process, 3, *arguments, f"run_dir={run_directory.path}"))
    assert_runs_identical(run, uninterrupted)
    score = json.loads(run_command("evaluate", "run", "--json")[1])
    assert score["confusion"] == run.read_report_data().confusion.tolist()


FAULTY_PLUGIN_SOURCE = """
import os, time, torch

class FaultyCallback:
    def __init__(self, fault):
        self.fault = fault

    def on_step_end(self, trainer):
        if trainer.state.step == 3 and trainer.context.rank == 1:
            memory_error = torch.OutOfMemoryError("CUDA out of memory.")
            raise memory_error if self.fault == "memory" else KeyError("injected")
        if trainer.state.step == 3 and self.fault == "bug":
            time.sleep(600)  # Simulate a rank blocked in an NCCL collective.

class UnusedLayerModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.head = torch.nn.Linear(1, 1), torch.nn.Linear(784, 10)

    def forward(self, images):
        return self.head(images.flatten(1))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected_message"), [("memory", "raise accumulate"), ("bug", "KeyError: 'injected'")]
)
def test_rank_failure_is_reported_and_stops_all_ranks(
    fork_process, small_dataset, write_plugin, fault, expected_message
):
    write_plugin("faulty", FAULTY_PLUGIN_SOURCE)
    callbacks = f"callbacks=[{{name: 'faulty:FaultyCallback', args: {{fault: {fault}}}}}]"
    rank_0, rank_1 = start_ranks(fork_process, 2, "--config=mlp", small_dataset, callbacks)
    assert expected_message in wait_for_exit(rank_1, expected_status=1)
    rank_0.wait(30)
    output = wait_for_exit(rank_0, expected_status=1)
    assert "error: rank 1 failed" in output and "Traceback" not in output


@pytest.mark.slow
def test_unused_parameter_error_and_override(fork_process, small_dataset, write_plugin):
    write_plugin("faulty", FAULTY_PLUGIN_SOURCE)
    arguments = [
        "--config=mlp",
        small_dataset,
        "model.name=faulty:UnusedLayerModel",
        "stop_at_step=5",
        "run_dir=run",
    ]
    output = wait_for_exit(*start_ranks(fork_process, 2, *arguments), expected_status=1)
    assert "unused.weight, unused.bias took no part" in output and "Traceback" not in output
    wait_for_exit(*start_ranks(fork_process, 2, *arguments, "unused_parameters=yes"))


@pytest.mark.slow
def test_distributed_muon_and_profile_output(run_train, fork_process, small_dataset):
    overrides = ["optimizer.name=muon", "optimizer.lr=0.01", "epochs=1", "model.hidden=256,16,8"]
    output = wait_for_exit(
        *start_ranks(
            fork_process, 2, "--config=mlp", small_dataset, *overrides, "profile=yes", "run_dir=two"
        )
    )
    torch.testing.assert_close(
        load_tensors(RunDirectory(Path("two"))),
        load_tensors(run_train(*overrides)),
        atol=2e-3,
        rtol=0,
    )
    percentages = {
        name: float(percentage)
        for name, percentage in re.findall(r"^(\w+) +[\d.]+ s +([\d.]+)%$", output, re.M)
    }
    phase_names = "data forward backward communication optimizer evaluation saving other"
    assert list(percentages) == phase_names.split() and min(percentages.values()) > 0
    events = [
        event["name"] for event in json.loads(Path("two/trace.json").read_text())["traceEvents"]
    ]
    assert events.count("forward") == 5
    # addmm calls per step: 4 for the layers, and 6 per Muon matrix. Rank 0 has 1 of the 3 matrices.
    assert events.count("aten::addmm") // 5 == 4 + 6


@pytest.mark.slow
@pytest.mark.parametrize("override", ["optimizer.lr=0.5", "epochs=2", "init_from=other"])
def test_ranks_with_different_settings_are_refused(fork_process, small_dataset, override):
    def start_rank(*command, env):
        return fork_process(*command, "threads=1", *[override] * env["RANK"], env=env)

    ranks = start_ranks(start_rank, 2, "--config=mlp", small_dataset, "run_dir=run")
    output = wait_for_exit(*ranks, expected_status=1)
    assert f"ranks 0 and 1 differ in {override.partition('=')[0]}:" in output
    assert not Path("run").exists()


def test_watchdog_exits_on_missed_heartbeats_only(monkeypatch, capsys):
    exit_codes = []
    monkeypatch.setattr(os, "_exit", exit_codes.append)
    for name, value in {
        "POLL_SECONDS": 0.005,
        "GRACE_SECONDS": 0,
        "MAX_MISSED_HEARTBEATS": 3,
    }.items():
        monkeypatch.setattr(watchdog, name, value)
    store = torch.distributed.TCPStore("127.0.0.1", reserve_port(), is_master=True)
    with watchdog.monitor_ranks(store, 1, 2):
        wait_until(lambda: store.add(f"{watchdog.HEARTBEAT_KEY}1", 0))
    with watchdog.monitor_ranks(store, 0, 2):
        wait_until(lambda: store.add(f"{watchdog.HEARTBEAT_KEY}0", 0) > 20)
        assert not exit_codes
        store.set(f"{watchdog.HEARTBEAT_KEY}1", "7")
        wait_until(lambda: exit_codes)
    assert exit_codes == [1] and "rank 1 no longer answers" in capsys.readouterr().err


@pytest.mark.slow
def test_killed_rank_stops_other_rank(fork_process, small_dataset):
    rank_0, rank_1 = start_ranks(
        fork_process, 2, "--config=mlp", small_dataset, "epochs=9999", "run_dir=run"
    )
    wait_until(lambda: get_last_step(RunDirectory(Path("run"))))
    rank_1.kill()
    assert rank_0.wait(60) > 0


@pytest.mark.slow
def test_launcher_uses_all_cores_and_saves_on_sigterm(spawn_process, small_dataset):
    run = RunDirectory(Path("run"))
    script = ["--mixed_precision=bf16", write_mock_cpu_script()]
    arguments = [*script, "--config=mlp", small_dataset, "epochs=9999", "run_dir=run"]
    launcher = spawn_process("accelerate", "launch", *arguments, env={"OMP_NUM_THREADS": None})
    wait_until(lambda: get_last_step(run))
    launcher.terminate()
    launcher.wait(30)
    summary = run.read_summary()
    assert (summary["threads"], summary["precision"]) == (2, "bf16")
    assert summary["stopped_by"] == "SIGTERM" and summary["steps"] >= get_last_step(run)


@pytest.mark.slow
def test_launcher_process_count_mismatch_is_rejected(spawn_process):
    output = wait_for_exit(
        spawn_process("accelerate", "launch", "--cpu", "--num_processes=2", *TRAIN_COMMAND[1:]),
        expected_status=1,
    )
    assert "2 processes were asked for" in output and not Path("runs").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2"}, "each train a copy"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "each train a copy"),
        (
            {
                "SLURM_STEP_NUM_TASKS": "2",
                "WORLD_SIZE": "4",
                "LOCAL_WORLD_SIZE": "4",
                "TORCHELASTIC_RUN_ID": "x",
            },
            "not joined",
        ),
        ({"DIGITS_PROCESSES": "4"}, "allocation is for 4 processes, but 1"),
    ],
)
def test_unjoined_processes_are_rejected(monkeypatch, env, message):
    monkeypatch.setattr(os, "environ", env)
    with pytest.raises(UserError, match=message):
        read_launch()


@pytest.mark.parametrize(
    ("env", "local_world_size", "expected"),
    [
        ({}, 4, 4),
        ({"OMP_NUM_THREADS": "1"}, 1, 1),
        ({"OMP_NUM_THREADS": "1", "ACCELERATE_MIXED_PRECISION": "no"}, 1, 16),
        ({"SLURM_CPUS_ON_NODE": "6"}, 2, 3),
    ],
)
def test_thread_count_per_process(monkeypatch, env, local_world_size, expected):
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(environment, "CPU_QUOTA_FILE", Path("absent"))
    monkeypatch.setattr("psutil.cpu_count", lambda logical=True: 128 if logical else 64)
    assert (
        hardware.choose_threads(
            Config(),
            Launch(0, local_world_size, local_world_size, set(range(32))),
            local_world_size,
        )
        == expected
    )
