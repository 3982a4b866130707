"""Grids and lists of trials from one command, and their comparison."""

import csv
import json
import os
import shutil
import signal
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from helpers import (
    TRAIN_COMMAND,
    assert_runs_identical,
    get_last_step,
    load_config,
    start_ranks,
    wait_for_exit,
    wait_until,
)
from scipy.stats import ttest_ind

import digits
from digits.checkpoint.run_directory import RunDirectory, format_resume_hint
from digits.config.sweeps import parse_alternatives, parse_trials
from digits.distributed import watchdog
from digits.distributed.environment import Launch
from digits.errors import UserError
from digits.report.conclusion import _is_within_noise
from digits.report.results import Group, Run
from digits.sweeps import api, resources
from digits.sweeps.plan import Sweep, lock_sweep_directory
from digits.sweeps.progress import format_summary

FAULTY_CALLBACK = """
import os, signal

class Faulty:
    def on_step_end(self, trainer):
        if trainer.config.seed == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if trainer.config.seed == 3:
            raise KeyError("mine")
        if trainer.config.seed == 1:
            raise SystemExit
"""


def pin_to_one_core():
    """Make trials run sequentially, and restore SIGINT, which a background job inherits ignored."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def get_trial(number):
    return RunDirectory(Path("sweep", str(number)))


def assign_numbers(*arguments, directory="sweep"):
    sweep = Sweep(parse_trials(arguments, None, multirun=True))
    with lock_sweep_directory(Path(directory)):
        return sweep.assign_trial_numbers(Path(directory))


def read_results():
    return list(csv.DictReader(Path("sweep/results.csv").read_text().splitlines()))


@pytest.fixture
def start_sweep(spawn_process, fork_process, small_dataset):
    def start_process(*arguments, **options):
        launch = spawn_process if options else fork_process  # Only `spawn` accepts Popen's options.
        return launch(
            *TRAIN_COMMAND, "--config=mlp", small_dataset, "run_dir=sweep", *arguments, **options
        )

    return start_process


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.01,0.1", ["0.01", "0.1"]),
        ("[128],[256,128]", ["[128]", "[256,128]"]),
        ("{flip: yes, crop: 2},none", ["{flip: yes, crop: 2}", "none"]),
        ("'a,b',c", ["a,b", "c"]),
        ("['a]', b]", ["['a]', b]"]),
        ("bob's,ann's", ["bob's", "ann's"]),
        ("range(1,6,2)", ["1", "3", "5"]),
        ("", [""]),
    ],
)
def test_parse_alternatives(text, expected):
    assert parse_alternatives("key", text) == expected


def test_last_key_varies_fastest():
    trials = parse_trials(["--config", "mlp,cnn", "--seed", "1,2", "run_dir=a,b"], None, True)
    assert trials == [(r, [f"seed={s}", "run_dir=a,b"]) for r in ("mlp", "cnn") for s in (1, 2)]


def test_parse_sweep_file():
    path = Path("sweep.txt")
    text = "\ufeff# it's rates\r\n\r\nseed=1 # one\r\n--config cnn wandb.name='é $(b), *' a=x#y\r\n"
    path.write_bytes(text.encode())
    assert parse_trials(["epochs=1"], path, False) == [
        ("default", ["epochs=1", "seed=1"]),
        ("cnn", ["epochs=1", "wandb.name=é $(b), *", "a=x#y"]),
    ]
    path.write_text('seed=1\n"')
    with pytest.raises(UserError, match="line 2: No closing quotation"):
        parse_trials([], path, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer.lr=0.1,fast"], r"trial 2 \(optimizer.lr=fast\)"),
        (["seed=choice(1,2)"], "list the choices"),
        (["seed=1,2,"], "empty choice"),
        (["optimizer.lr=0.1,1e-1"], "trials 1 and 2 have the same settings"),
        (["data.source=mnist,nowhere"], "no file or directory called nowhere"),
        (["seed=range(1000)", "epochs=range(1,1000)"], "over the limit"),
        (["accumulate=1,9999"], "trial 2 .* more than the 500 images"),
        (["precision=fp32,fp16"], "needs a GPU"),
        (["seed=1,2", "--task=3"], "--array=1-2"),
    ],
)
def test_invalid_value_is_rejected_before_any_trial(run_command, arguments, message):
    with pytest.raises(UserError, match=message):
        run_command("train", "--multirun", *arguments)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_trials_match_single_runs_and_are_grouped_by_seed(start_sweep, run_train, run_command):
    shared = ["epochs=2", "data.validation=0.2", "threads=1"]
    output = wait_for_exit(
        start_sweep("-m", *shared, "optimizer.lr=0.0001,0.05,0.0501", "seed=1,2,3")
    )
    assert_runs_identical(get_trial(5), run_train(*shared, "optimizer.lr=0.05", "seed=2"))
    rows = read_results()
    assert [row["optimizer.lr"] for row in rows[6:]] == ["0.0001"] * 3
    scores = [get_trial(n).read_rows()[-1]["val_accuracy"] for n in (1, 2, 3)]
    assert float(rows[6]["val_accuracy_mean"]) == statistics.mean(scores)
    assert float(rows[6]["val_accuracy_std"]) == statistics.stdev(scores)
    assert "Best by mean validation accuracy: optimizer.lr=0.05" in output
    assert "within noise of optimizer.lr=0.05" in output and "0.0001." not in output
    assert not get_trial(1).report_file.exists()
    run_command("report", get_trial(1).path)
    assert get_trial(1).report_file.exists()


@pytest.mark.slow
def test_failed_trial_does_not_stop_others(start_sweep, write_plugin):
    write_plugin("faults", FAULTY_CALLBACK)
    output = wait_for_exit(
        start_sweep("-m", "epochs=1", "callbacks=faults:Faulty", "seed=range(1,6)"),
        expected_status=1,
    )
    assert "killed by SIGKILL" in output and "KeyError: 'mine'" in output
    assert "3 of 5 trials failed" in output and "Traceback" in Path("sweep/logs/3.txt").read_text()
    states = {row["run"]: row["state"] for row in read_results()}
    assert [states[n] for n in "12345"] == ["failed"] * 3 + ["finished"] * 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_stopped_sweep_saves_and_resumes(start_sweep, run_train, signal_number):
    Path("list.txt").write_text("seed=1 epochs=150\nseed=2 epochs=1\nseed=3 epochs=1\n")
    arguments = ["--sweep=list.txt", "threads=1"]
    process = start_sweep(*arguments, preexec_fn=pin_to_one_core)
    wait_until(lambda: get_last_step(get_trial(1)) > 50)
    children = psutil.Process(process.pid).children()
    while process.poll() is None:  # An impatient user repeats Ctrl-C.
        process.send_signal(signal_number)
        time.sleep(0.02)
    status = 130 if signal_number == signal.SIGINT else -signal_number
    assert "Traceback" not in wait_for_exit(process, expected_status=status)
    assert not psutil.wait_procs(children, 20)[1]
    assert get_trial(1).read_summary()["stopped_by"] and not get_trial(3).path.exists()
    wait_for_exit(start_sweep(*arguments))
    assert_runs_identical(get_trial(1), run_train("epochs=150", "threads=1", "seed=1"))
    assert [row["state"] for row in read_results()] == ["finished"] * 3
    if signal_number == signal.SIGINT:  # Deleting checkpoints to save space is not a failure.
        shutil.rmtree(get_trial(2).checkpoint_dir)
        assert "failed" not in wait_for_exit(start_sweep(*arguments))


@pytest.mark.slow
def test_plugin_state_is_isolated_between_trials(start_sweep, write_plugin):
    write_plugin(
        "once",
        """
        runs = []

        class Once:
            def on_train_start(self, trainer):
                assert not runs
                runs.append(trainer)
        """,
    )
    wait_for_exit(
        start_sweep("-m", "epochs=1", "callbacks=once:Once", "seed=1,2", preexec_fn=pin_to_one_core)
    )
    assert [row["state"] for row in read_results()] == ["finished"] * 2


def test_extended_grid_keeps_trial_numbers():
    assert assign_numbers("clip=1,2", "seed=1,2", "epochs=1") == [1, 2, 3, 4]
    assert assign_numbers("seed=1,2,3", "clip=1,2", "epochs=3") == [1, 3, 2, 4, 5, 6]
    assert assign_numbers("seed=1", "clip=1", "epochs=3,4") == [1, 7]
    assert json.loads(Path("sweep/sweep.json").read_text())["7"]["epochs"] == 4
    assert assign_numbers("seed=01,2", "clip=1.0", "epochs=3", "optimizer.momentum=0.7") == [1, 2]
    with pytest.raises(UserError, match="something other than a sweep"):
        assign_numbers("seed=1,2", directory=".")


def test_large_sweep_index_is_read():
    assert assign_numbers("seed=1,2") == [1, 2]
    with Path("sweep/sweep.json").open("a") as file:
        file.write(" " * 5_000_000)
    assert assign_numbers("seed=2,3") == [2, 3]


def test_trial_numbers_survive_intermediate_grids():
    assert assign_numbers("seed=1,2", "epochs=3") == [1, 2] and assign_numbers(
        "seed=1", "epochs=6"
    ) == [1]
    assert assign_numbers("seed=1,2", "epochs=6") == [1, 2]
    grid = ["--config=finetune", "init_from=a", "data.source=mnist", "data.rehearse=auto,none"]
    assert assign_numbers(*grid) == [3, 4]


def test_recipe_run_dir_is_sweep_directory():
    Path("mine.yaml").write_text("run_dir: there")
    assert Sweep(parse_trials(["--config=mine.yaml", "seed=1,2"], None, True)).run_dir == "there"


@pytest.mark.slow
def test_concurrent_launch_does_not_modify_running_trials(start_sweep):
    arguments = ["-m", "epochs=9999", "seed=1"]
    first = start_sweep(*arguments)
    wait_until(lambda: get_last_step(get_trial(1)))
    output = wait_for_exit(start_sweep(*arguments), expected_status=1)
    assert output == "error: sweep is in use by another job\n"
    assert not get_trial(1).failure_file.exists()
    first.terminate()
    wait_for_exit(first, expected_status=143)


@pytest.mark.parametrize(
    "run_dir_arguments", [["--run-dir", "all"], ["RUN_DIR=all"], ["--run_dir=all/"]]
)
def test_array_task_gets_subdirectory(run_command, monkeypatch, run_dir_arguments):
    monkeypatch.setenv("DIGITS_ARRAY_TASK", "2")
    assert "run_dir: all/2\n" in run_command("train", "--print-config", *run_dir_arguments)[1]


def test_array_task_gets_subdirectory_of_recipe_run_dir(run_command, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"DIGITS_ARRAY_TASK": "2"})
    Path("mine.yaml").write_text("extends: mlp\nrun_dir: all")
    arguments = ["--config=mine.yaml", "--multirun", "epochs=1,2", "--task=2", "--print-config"]
    assert "run_dir: all/2\n" in run_command("train", *arguments)[1]
    assert os.environ["WANDB_RUN_GROUP"] == "all"
    assert format_resume_hint(Path("my runs/2")).endswith("run_dir='my runs'")


def test_rejected_epochs_are_not_recorded(run_train):
    assert assign_numbers("--config=mlp", "epochs=2") == [1]
    run_train("epochs=2", name="sweep/1")
    assert assign_numbers("--config=mlp", "epochs=1") == [1]
    assert assign_numbers("--config=mlp", "epochs=1,2") == [2, 1]


@pytest.mark.slow
def test_edited_data_or_code_forms_separate_groups(run_train, run_command, write_plugin, mnist):
    def train_two_seeds(first, count, factor):
        np.savez("own.npz", x=mnist[0].pixels[:count], y=mnist[0].labels[:count])
        sys.modules.pop("own_loss", None)
        write_plugin("own_loss", f"def loss(logits, labels): return {factor} * logits.logsumexp(1)")
        for seed in (first, first + 1):
            arguments = [
                "data.source=own.npz",
                "loss.name=own_loss:loss",
                f"seed={seed}",
                "epochs=1",
            ]
            run_train(*arguments, name=f"all/{seed}")
        return run_command("report", "all")[1]

    assert "version" not in train_two_seeds(1, 200, 1)
    Path("own_loss.py").write_text("# An edit that nothing has imported.")
    run_train("data.source=own.npz", "loss.name=own_loss:loss", "seed=9", "epochs=1", name="all/9")
    assert "version" not in run_command("report", "all")[1]
    output = train_two_seeds(3, 200, 0.5)
    assert "code version=2" in output and "data version" not in output and "Best by" in output
    output = train_two_seeds(5, 400, 0.5)
    assert "data version=2" in output and "different test images" in output
    assert "Best by" not in output


@pytest.mark.slow
def test_runs_without_validation_are_not_ranked(run_train, run_command):
    run_train("epochs=2", name="all/old")
    for seed, (rate, threads) in enumerate([(0.01, 1), (0.01, 2), (1e-5, 1), (1e-5, 1)]):
        arguments = [f"optimizer.lr={rate}", f"seed={seed}", f"threads={threads}"]
        run_train("epochs=1", "data.validation=0.2", *arguments, name=f"all/{seed}")
    output = run_command("report", "all")[1]
    assert "Best by mean validation accuracy" in output and "Not ranked" in output
    rows = csv.DictReader(Path("all/results.csv").read_text().splitlines())
    assert [row["rank"] for row in rows] == ["1", "1", "2", "2", ""]


def test_watchdog_skips_finished_rank(monkeypatch):
    monkeypatch.setattr(watchdog, "POLL_SECONDS", 0.001)
    store = torch.distributed.HashStore()
    store.add(f"{watchdog.HEARTBEAT_KEY}1", watchdog.FINISHED_OFFSET)
    store.add(f"{watchdog.HEARTBEAT_KEY}2", 5)
    with watchdog.monitor_ranks(store, 0, 3):
        wait_until(lambda: store.check([watchdog.CAUSE_KEY]), 3)
    assert store.get(watchdog.CAUSE_KEY) == b"rank 2 no longer answers"


@pytest.mark.slow
def test_ranks_divide_sweep_file(fork_process, small_dataset, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")  # Set by srun on some clusters.
    Path("list.txt").write_text("".join(f"seed={n}\n" for n in range(4)) + "--config lenet\n")
    arguments = ["--sweep=list.txt", "--config=mlp", small_dataset, "epochs=1", "run_dir=sweep"]
    output = wait_for_exit(*start_ranks(fork_process, 2, *arguments))
    assert output.count("test accuracy ") == 5 and "in each of 2 processes" in output
    assert [get_trial(n).read_summary()["world_size"] for n in range(1, 6)] == [1] * 5
    assert [Path(f"sweep/logs/{n}.txt").read_text().count("plan ") for n in range(1, 6)] == [1] * 5


@pytest.mark.slow
def test_signal_to_one_rank_saves_all_trials(fork_process, small_dataset):
    arguments = ["-m", "--config=mlp", small_dataset, "epochs=9999", "seed=1,2", "run_dir=sweep"]
    ranks = start_ranks(fork_process, 2, *arguments)
    wait_until(lambda: get_last_step(get_trial(1)) and get_last_step(get_trial(2)))
    ranks[1].terminate()
    assert "stopped and saved" in wait_for_exit(*ranks, expected_status=143)
    assert [get_trial(n).read_summary()["stopped_by"] for n in (1, 2)] == ["SIGTERM"] * 2


@pytest.mark.slow
def test_killed_rank_saves_all_trials_and_fails_sweep(fork_process, small_dataset):
    arguments = ["-m", "--config=mlp", small_dataset, "epochs=9999", "seed=1,2", "run_dir=sweep"]
    store_host, other = start_ranks(fork_process, 2, *arguments)
    wait_until(lambda: get_last_step(get_trial(1)) and get_last_step(get_trial(2)))
    store_host.kill()
    assert other.wait(60) == 1
    wait_until(lambda: all(get_trial(n).read_summary().get("stopped_by") for n in (1, 2)), 30)


@pytest.mark.parametrize(
    ("visible", "local_size", "per_gpu", "override", "expected"),
    [
        (None, 1, None, "compile=no", "0 1 2"),
        ("4,5,7", 1, 2, "compile=no", "44 55 77"),
        ("4,5,7", 3, 2, "compile=no", "55"),
        ("4", 1, 10, "compile=no", "44444444 44"),
        ("4", 1, 2, "compile=yes", "4 4"),
        ("4", 1, 2, "callbacks=types:SimpleNamespace", "4 4"),
        (None, 2, None, "compile=no", "1"),
    ],
)
def test_gpu_allocation(monkeypatch, visible, local_size, per_gpu, override, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    monkeypatch.setenv("LOCAL_RANK", str(int(local_size > 1)))
    configs = Sweep(parse_trials(["seed=range(20)", override], None, True)).configs
    allocations = resources.allocate_worker_resources(
        configs, Launch(0, local_size, local_size, {0}), per_gpu
    )
    assert " ".join(each.gpu * each.slot_count for each in allocations) == expected
    assert {each.trials_per_gpu for each in allocations} == {per_gpu or 1}


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"test_accuracy": 0.975, "test_loss": 0.1}, "test accuracy 97.50%, 2.0 s"),
        ({"test_accuracy": 0.0, "test_loss": 9.0}, "test accuracy 0.00%, 2.0 s"),
        ({"test_mae": 3.0, "test_loss": 12.3456}, "test loss 12.35, 2.0 s"),
    ],
)
def test_trial_line_shows_accuracy_or_loss(scores, expected):
    assert format_summary({"finished": True, "train_seconds": 2.0} | scores) == expected


@pytest.mark.slow
def test_python_api(small_dataset, capsys):
    shared = {"epochs": 1, "data.source": small_dataset.partition("=")[2], "run_dir": Path("sweep")}
    result = digits.sweep("mlp", {"model.hidden": [[2], [32, 16]], "seed": range(2)}, shared)
    hidden = [RunDirectory(run.path).read_config()["model"]["hidden"] for run in result.trials]
    assert hidden == [[2], [2], [32, 16], [32, 16]] and result.trials[0].history
    assert [row["model.hidden"] for row in result.table] == ["[32, 16]"] * 2 + ["[2]"] * 2
    assert "flatters the winner" in capsys.readouterr().out
    with pytest.raises(ValueError, match="trial 1: cannot resume"):
        digits.sweep("mlp", {"model.hidden": [[2]], "seed": [0]}, shared | {"epochs": 0.5})
    with pytest.raises(ValueError, match="trial 2"):
        digits.sweep("mlp", {"epochs": [1, -1]})


def test_python_api_preserves_strings():
    overrides = {"model.name": "a:B", "model.args": {"mode": "off", "names": ["10", 10], "size": 3}}
    assert (
        load_config("mlp", api._format_overrides(overrides)).model.args == overrides["model.args"]
    )


@pytest.mark.parametrize("difference", [0, 0.0005, 0.002, 0.0021, 0.004, 0.02])
def test_within_noise_matches_welch_test(difference):
    samples = [0.9 + difference + d for d in (-0.001, 0, 0.001)], [0.8985, 0.9, 0.9005, 0.901]
    one, other = (
        Group({}, [Run("", None, {"finished": True, "x": x}, [], {"seed": x}) for x in scores])
        for scores in samples
    )
    assert _is_within_noise(one, other, "x") == (ttest_ind(*samples, equal_var=False).pvalue > 0.05)


@pytest.mark.slow
def test_single_seed_group_is_not_compared(run_train, run_command):
    for name, seeds in {"0.05": "12", "1e-5": "12", "1e-6": "1"}.items():
        for seed in seeds:
            run_train("epochs=1", f"optimizer.lr={name}", f"seed={seed}", name=f"all/{name}-{seed}")
    assert "too few to compare it with optimizer.lr=1e-06." in run_command("report", "all")[1]


def test_user_results_csv_is_not_overwritten(run_train, run_command):
    Path("results.csv").write_text("mine")
    run_command(
        "report", run_train("epochs=1", name="a").path, run_train("epochs=2", name="b").path
    )
    assert Path("results.csv").read_text() == "mine" and "left as it is" in run_command.stderr


@pytest.mark.slow
def test_print_config_and_version_do_not_import_torch(spawn_process):
    arguments = ["--config=lenet", "optimizer.lr=1e-3"]
    output = wait_for_exit(
        spawn_process(
            *TRAIN_COMMAND, "--print-config", *arguments, env={"PYTHONPROFILEIMPORTTIME": 1}
        )
    )
    assert " yaml\n" in output and " torch\n" not in output
    output = "".join(x for x in output.splitlines(True) if not x.startswith("import time:"))
    assert yaml.safe_load(output)["optimizer"]["lr"] == 0.001 and not list(Path().iterdir())
    Path("copy.yaml").write_text(output)
    assert load_config("copy.yaml") == load_config("lenet", arguments[1:])
    for command in (TRAIN_COMMAND, [sys.executable, "-m", "digits"]):
        output = wait_for_exit(
            spawn_process(*command, "--version", env={"PYTHONPROFILEIMPORTTIME": 1})
        )
        assert f"digits {digits.__version__}\n" in output and " torch\n" not in output
