"""digits.train, in this process and in a real Jupyter kernel."""

import gc
import os
import random
import signal
import sys
import weakref
from pathlib import Path

import nbformat
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from conftest import disable_reports
from helpers import ROOT, TRAIN_COMMAND, make_color_images, wait_for_exit
from nbclient import NotebookClient
from torch import nn
from torch.utils.data import TensorDataset

import digits
from digits.errors import UserError
from digits.training.trainer import Trainer


@pytest.fixture(autouse=True)
def disabled_reports():
    with disable_reports():
        yield


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(180, 3))


@pytest.mark.slow
def test_earlier_trainers_are_garbage_collected(small_dataset, monkeypatch):
    trainers, alive_flags, original_train = [], [], Trainer.train

    def record_trainer(trainer):
        alive_flags.append([reference() is not None for reference in trainers])
        trainers.append(weakref.ref(trainer))
        return original_train(trainer)

    monkeypatch.setattr(Trainer, "train", record_trainer)
    overrides = {"epochs": 1, "data.source": small_dataset.partition("=")[2]}
    with pytest.raises(UserError, match="diverged"):
        digits.train("mlp", overrides | {"optimizer.lr": 1e20})
    for _ in range(2):
        digits.train("mlp", overrides)
    assert alive_flags == [[], [False], [False, False]] and trainers[-1]() is None


@pytest.mark.slow
def test_repeated_training_preserves_process_state(small_dataset):
    def get_process_state():
        return (
            random.getstate(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            signal.getsignal(signal.SIGTERM),
            gc.get_freeze_count(),
            torch.backends.cudnn.deterministic,
        )

    caller_accelerator = Accelerator(mixed_precision="bf16")
    before = get_process_state()
    results = []
    for precision in ("fp32", "bf16", "fp32"):
        overrides = {
            "epochs": 1,
            "precision": precision,
            "threads": 2,
            "data": {"source": Path(small_dataset.partition("=")[2])},
        }
        results.append(digits.train("mlp", overrides))
        assert results[-1].summary["precision"] == precision
    first, second, third = (result.history[-1]["loss"] for result in results)
    assert first == third != second and len({result.path for result in results}) == 3
    assert get_process_state() == before and caller_accelerator.mixed_precision == "bf16"
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.parametrize("data_format", ["arrays", "Dataset"])
def test_module_trains_in_place_on_in_memory_data_and_resumes(data_format):
    data, test = make_color_images(90), make_color_images(30, seed=1)
    images = [torch.from_numpy(split.pixels).permute(0, 3, 1, 2) / 255 for split in (data, test)]
    pairs = [(data.pixels, data.labels), (test.pixels, test.labels)]
    if data_format == "Dataset":
        pairs = [
            TensorDataset(x, torch.from_numpy(y)) for x, (_, y) in zip(images, pairs, strict=True)
        ]
    splits = dict(zip(("train", "test"), pairs, strict=True))
    overrides = {
        "batch_size": 16,
        "optimizer.lr": 0.1,
        "epochs": 5,
        "average": 0.5,
        "stages": [{"epochs": 4}, {"freeze": "body"}],
    }

    uninterrupted, resumed = build_network(), build_network()
    result = digits.train("cnn", overrides, model=uninterrupted, data=splits)
    assert result.summary["test_accuracy"] == 1 and all(
        p.requires_grad for p in uninterrupted.parameters()
    )
    digits.train(
        "cnn", overrides | {"run_dir": "run", "stop_at_step": 7}, model=build_network(), data=splits
    )
    digits.train("cnn", overrides | {"run_dir": "run"}, model=resumed, data=splits)
    loaded = digits.load(result.path, model=build_network()).module
    assert torch.equal(uninterrupted(images[1]), resumed(images[1]))
    torch.testing.assert_close(uninterrupted(images[1]), loaded(images[1]))
    with pytest.raises(UserError, match="pass model=Sequential"):
        digits.load(result.path)


class InterruptCallback:
    def on_step_end(self, trainer):
        if trainer.state.step == 3:
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.slow
def test_sigint_saves_checkpoint_and_raises_keyboard_interrupt(small_dataset):
    overrides = {
        "data.source": small_dataset.partition("=")[2],
        "run_dir": "run",
        "callbacks": [InterruptCallback],
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore SIGINT.
    with pytest.raises(KeyboardInterrupt):
        digits.train("mlp", overrides)
    assert Path("run/checkpoints/step-00000003.safetensors").exists()
    assert digits.train("mlp", overrides).summary["finished"]


@pytest.mark.slow
def test_training_in_jupyter_kernel(small_dataset, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(Path("jupyter").absolute()))
    make_color_images(700).save("photos")
    cells = [
        "import digits, torch\n"
        "def mse_loss(logits, labels): return (logits - torch.eye(3)[labels]).square().mean(1)\n"
        "result = digits.train('mlp', {'data.source': 'photos', 'loss.name': mse_loss})",
        f"%run {ROOT / 'train.py'} --config mlp {small_dataset} precision=bf16 run_dir=second",
        "import matplotlib.pyplot as plt\nplt.plot([row['loss'] for row in result.history]);",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=200).execute()
    assert len(list(Path().rglob("report.html"))) == 2
    assert "image/png" in notebook.cells[2].outputs[0].data


@pytest.mark.slow
def test_invalid_matplotlib_backend_is_ignored(spawn_process, trained_run):
    arguments = [TRAIN_COMMAND[0], "-m", "digits", "report", trained_run, "--out", "out"]
    wait_for_exit(spawn_process(*arguments, env={"MPLBACKEND": "uninstalled_backend"}))
    assert Path("out/curves.png").exists()


@pytest.mark.slow
def test_forked_child_predicts_after_its_parent(trained_run, spawn_process):
    script = f"""
import multiprocessing, numpy, torch, digits
torch.set_num_threads(2)
model, images = digits.load({str(trained_run)!r}), numpy.eye(28)[None].repeat(500, 0)
def predict_last():
    return model.predict(images)[-1].text
expected = predict_last()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(predict_last).get(60) == expected
"""
    wait_for_exit(spawn_process(sys.executable, "-c", script))
