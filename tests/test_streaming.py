"""Data streamed during training, from disk or from a custom Dataset."""

import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    TRAIN_COMMAND,
    assert_runs_identical,
    get_last_step,
    load_tensors,
    make_color_images,
    start_ranks,
    wait_for_exit,
    wait_until,
)

from digits.checkpoint.run_directory import RunDirectory
from digits.errors import UserError

DATASET_SOURCE = """
import random
import numpy as np
import torch
from PIL import Image

class NoisyDataset(torch.utils.data.Dataset):
    classes = ["red", "green", "blue"]

    def __init__(self, count, fault):
        self.count, self.fault, self.rng = count, fault, np.random.default_rng()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        brightness = random.random() + np.random.rand() + self.rng.random()
        image = torch.rand(3, 8, 12) * 0.2 + brightness / 9
        image[index % 3] += 0.4
        if index == 101 and self.fault:
            return {"range": (image * 255, 0), "label": (image, 3), "item": image}[self.fault]
        if index % 2:
            image = Image.fromarray((image * 255).byte().permute(1, 2, 0).numpy())
        return image, index % 3

def create_splits(count=300, fault=None):
    return {"train": NoisyDataset(count, fault), "test": NoisyDataset(40, None)}
"""
SOURCE_OVERRIDE = "data.source=noisy:create_splits"


@pytest.fixture(autouse=True)
def dataset_plugin(write_plugin):
    write_plugin("noisy", DATASET_SOURCE)


@pytest.mark.slow
def test_streaming_matches_resident_training(run_train, tiny_recipe, capsys, monkeypatch):
    data = make_color_images(1500)
    np.save("x.npy", data.pixels / np.float32(255))
    np.save("y.npy", data.labels)
    overrides = ["data.source=x.npy", "epochs=2", "augment.mixup=0.5", "augment.flip=yes"]
    resident = run_train(*overrides, config=tiny_recipe, name="resident")
    assert "streamed" not in capsys.readouterr().out
    monkeypatch.setattr("digits.distributed.hardware.get_usable_memory", lambda: 8 << 20)
    run_train(*overrides, "stop_at_step=15", "data.workers=2", config=tiny_recipe)
    assert "streamed" in capsys.readouterr().out
    assert_runs_identical(run_train(*overrides, "data.workers=0", config=tiny_recipe), resident)


@pytest.mark.slow
def test_dataset_with_random_transforms_resumes_exactly(run_train, run_evaluate):
    uninterrupted = run_train(
        SOURCE_OVERRIDE, "data.validation=0.1", "data.workers=0", name="uninterrupted"
    )
    for step, worker_count in ((3, 2), (11, 1)):
        run_train(
            SOURCE_OVERRIDE,
            "data.validation=0.1",
            f"stop_at_step={step}",
            f"data.workers={worker_count}",
        )
    assert_runs_identical(run_train(SOURCE_OVERRIDE, "data.validation=0.1"), uninterrupted)
    with pytest.raises(UserError, match="--trust-code"):
        run_evaluate(uninterrupted.path)
    score = run_evaluate(uninterrupted.path, "--trust-code")
    assert (score["loss"], score["accuracy"]) == (uninterrupted.read_summary()["test_loss"], 1)
    assert score["classes"] == ["red", "green", "blue"]


@pytest.mark.slow
def test_dataset_randomness_differs_between_epochs(run_train):
    rows = run_train(SOURCE_OVERRIDE, "optimizer.lr=1e-30", "epochs=2").read_rows()
    first, second = (row["epoch_loss"] for row in rows if "epoch_loss" in row)
    assert abs(first - second) > 1e-5


@pytest.mark.slow
def test_two_ranks_match_single_process(run_train, fork_process):
    arguments = ["--config=mlp", SOURCE_OVERRIDE, "data.args.count=193", "epochs=2"]
    wait_for_exit(*start_ranks(fork_process, 2, *arguments, "run_dir=two"))
    single_run = run_train(*arguments[1:])
    torch.testing.assert_close(
        load_tensors(RunDirectory(Path("two"))), load_tensors(single_run), atol=1e-5, rtol=0
    )


@pytest.mark.slow
def test_large_dataset_memory_is_bounded_and_sigterm_saves(spawn_process):
    run, overrides = RunDirectory(Path("run")), ["data.args.count=5000000", "augment.elastic=1"]
    process = spawn_process(
        *TRAIN_COMMAND, "--config=mlp", SOURCE_OVERRIDE, *overrides, "data.workers=2", "run_dir=run"
    )
    wait_until(lambda: get_last_step(run) > 8)
    processes = [trainer := psutil.Process(process.pid), *trainer.children()]
    assert len(processes) == 3
    assert sum(member.memory_full_info().pss for member in processes) < 2 << 30
    for member in reversed(processes):
        member.send_signal(signal.SIGTERM)
    assert "saved at step" in wait_for_exit(process, expected_status=143)
    assert not psutil.wait_procs(processes[1:], 15)[1]


@pytest.mark.slow
@pytest.mark.slow_except("label-has label 3")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("range", "not in \\[0, 1\\]"),
        ("label", "has label 3"),
        ("item", "an image and a class index"),
    ],
)
def test_invalid_item_error_is_one_line(run_train, fault, message):
    with pytest.raises(UserError, match=f"item 101 .*{message}") as error:
        run_train(SOURCE_OVERRIDE, f"data.args.fault={fault}", "data.args.count=9000")
    assert "\n" not in str(error.value)


@pytest.mark.slow
def test_workers_need_no_shared_memory(run_train, monkeypatch):
    """A container has 64 MB of it by default."""

    def fail(*_, **__):
        raise RuntimeError("no space left on device")

    for method in ("_share_fd_cpu_", "_share_filename_cpu_", "_new_shared"):
        monkeypatch.setattr(torch.UntypedStorage, method, fail)
    for name, source in (("lazy", [SOURCE_OVERRIDE]), ("stored", [])):
        run = run_train(*source, "data.stream=yes", "data.workers=2", "epochs=1", name=name)
        assert run.read_summary()["finished"]
