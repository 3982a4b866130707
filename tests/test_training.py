import json
import math
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_runs_identical, create_run_loader, load_tensors
from safetensors.torch import load_file, save_file
from torch import nn

import digits
from digits.checkpoint.file import open_model
from digits.checkpoint.run_directory import RunDirectory
from digits.config.loading import find_recipes
from digits.data.sources.catalog import MNIST_DIRECTORY
from digits.errors import UserError
from digits.models import Classifier
from digits.optim.muon import Muon

PARAMETER_COUNTS = {
    "mlp": 101_770,
    "mlp-adam": 101_770,
    "mlp-deep": 109_386,
    "mlp-deep-sgd": 109_386,
    "lenet": 44_426,
    "cnn": 421_642,
    "resnet18": 11_181_642,
    "resnet18-large": 11_181_642,
    "default": 273_546,
    "fast": 144_298,
    "best": 451_050,
    "cifar10": 648_778,
    "cifar10-fast": 1_972_634,
    "cifar10-large": 16_236_938,
    "transfer": 5_489_482,
    "numbers": 272_491,
    "forms": 272_491,
    "numbers-large": 5_480_715,
}
CUSTOM_MODEL_SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        self.conv, self.out = nn.Conv2d(1, width, 5, 4), nn.Linear(36 * width, classes)

    def forward(self, x):
        return self.out(self.conv(x).relu().view(len(x), -1))
"""
create_sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.9)  # The `mlp` recipe's optimizer.


@pytest.mark.slow_except("mlp")
@pytest.mark.parametrize(
    "recipe", sorted(find_recipes().keys() - {"finetune", "finetune-vit", "imagenet"})
)
def test_recipe_trains_and_evaluate_matches_summary(run_train, run_command, mnist, recipe):
    train, test = mnist[0][:64], mnist[1][:51]
    np.savez(
        "a.npz", x_train=train.pixels, y_train=train.labels, x_test=test.pixels, y_test=test.labels
    )
    overrides = ["data.source=a.npz"]
    if recipe.startswith(("resnet", "transfer")):
        overrides += ["model.weights=none", "model.size=32"]
    if recipe.startswith("cifar10-"):
        overrides += ["data.size=9", "model.views=no"]
    summary = (run := run_train("epochs=1", *overrides, config=recipe)).read_summary()
    assert summary["finished"] and summary["parameters"] == PARAMETER_COUNTS[recipe]
    score = json.loads(run_command("evaluate", run.path / summary["checkpoint"], "--json")[1])
    assert (score["accuracy"], score["loss"]) == (summary["test_accuracy"], summary["test_loss"])
    confusion = score["confusion"]
    if recipe.startswith(("numbers", "forms")):
        confusion = confusion[1:]  # Row 0 counts insertions, not labels.
    assert score["count"] == sum(map(sum, confusion)) == 51


@pytest.mark.slow
def test_whitening_layer_decorrelates_patches_and_stays_frozen(run_train, mnist):
    convs = "model.convs=[{channels: 8, kernel: 2, init: whitening}, {channels: 9, init: identity}]"
    start, end = (
        digits.load(run_train(convs, f"stop_at_step={n}", name=str(n)).path).module.network
        for n in (0, 5)
    )
    images = torch.from_numpy(mnist[0][:650].pixels).view(-1, 1, 28, 28) / 255
    features = start[0](images).detach().transpose(0, 1).flatten(1)
    assert torch.allclose(features[::2].corrcoef(), torch.eye(4), atol=0.01)
    assert features.var(1).min() > 0.7 and torch.equal(start[0].weight, end[0].weight)
    assert torch.equal(start[2].weight[:8, :, 1, 1], torch.eye(8))
    assert not torch.equal(start[2].weight, end[2].weight)


@pytest.mark.slow
def test_default_recipe_is_accurate_and_calibrated(trained_run, mnist):
    assert RunDirectory(trained_run).read_summary()["test_accuracy"] > 0.985
    confidence, predicted = (
        digits.load(trained_run).compute_logits(mnist[1].pixels).softmax(1).max(1)
    )
    is_correct = predicted == torch.from_numpy(mnist[1].labels)
    assert confidence.mean() == pytest.approx(is_correct.float().mean().item(), abs=0.01)
    assert confidence[~is_correct].median() < 0.8


@pytest.mark.slow
def test_training_loop_matches_reference_loop(run_train):
    overrides = [
        "epochs=2",
        "optimizer.weight_decay=0.01",
        "label_smoothing=0.1",
        "clip=0.5",
        "accumulate=3",
        "average=0.5",
    ]
    initial_checkpoint = open_model(run_train(*overrides, "stop_at_step=0", config="lenet").path)
    model = initial_checkpoint.load_model().train()
    batches = create_run_loader(initial_checkpoint.metadata)
    weights, biases = ([p for p in model.parameters() if (p.ndim > 1) == n] for n in (True, False))
    groups = [{"params": weights, "weight_decay": 0.01}, {"params": biases}]
    optimizer = torch.optim.SGD(groups, 0.05, 0.9)
    ema_state, losses = {}, []
    for step in range(initial_checkpoint.metadata.total_steps):
        optimizer.zero_grad()
        images, labels, *_ = batches[step]
        loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        losses.append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        decay = min(0.5, step / (step + 9))
        ema_state = {
            k: decay * ema_state.get(k, 0) + (1 - decay) * v for k, v in model.state_dict().items()
        }
    run = run_train(*overrides, config="lenet")
    state = open_model(run.path).state
    torch.testing.assert_close(state["live"], dict(model.state_dict()))
    torch.testing.assert_close(state["model"], ema_state)
    assert [row["loss"] for row in run.read_rows()[:2]] == pytest.approx(losses[:2])


def train_exercise(run_train, override):
    """Train `mlp` with one override, and assert that accuracy exceeds 3 times chance level.

    Returns the run, its checkpoints at steps 0 and 3, and the first 3 batches.
    """
    initial, stepped = (
        open_model(run_train(override, "log_every=1", f"stop_at_step={step}").path)
        for step in (0, 3)
    )
    run = run_train(override, "log_every=1")
    assert run.read_summary()["finished"] and run.read_summary()["test_accuracy"] > 0.3
    loader = create_run_loader(initial.metadata)
    return run, initial, stepped, [loader[step] for step in range(3)]


def train_reference(network, optimizer, batches, rates=None):
    """Take one step per batch in plain PyTorch, and return the losses."""
    losses = []
    for step, batch in enumerate(batches):
        if rates:
            optimizer.param_groups[0]["lr"] = rates[step]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(batch.images), batch.labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same_weights(checkpoint, network):
    torch.testing.assert_close(checkpoint.load_model().network.state_dict(), network.state_dict())


@pytest.mark.slow_except("batch_norm")
@pytest.mark.parametrize(
    ("override", "expected_layers"),
    [
        (
            "model.hidden=64,32,16",
            [
                *(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()),
                *(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 10)),
            ],
        ),
        ("model.activation=sigmoid", [nn.Linear(784, 128), nn.Sigmoid(), nn.Linear(128, 10)]),
        ("model.activation=none", [nn.Linear(784, 128), nn.Linear(128, 10)]),
        (
            "model.batch_norm=yes",
            [nn.Linear(784, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)],
        ),
    ],
    ids=["hidden", "sigmoid", "no_activation", "batch_norm"],
)
def test_model_exercise_trains_expected_layers(run_train, override, expected_layers):
    _, initial, stepped, batches = train_exercise(run_train, override)
    network, reference = initial.load_model().network, nn.Sequential(nn.Flatten(), *expected_layers)
    assert list(map(repr, network)) == list(map(repr, reference))
    reference.load_state_dict(network.state_dict())
    train_reference(reference, create_sgd(reference.parameters()), batches)
    assert_same_weights(stepped, reference)


@pytest.mark.slow
def test_dropout_exercise_applies_dropout_in_training(run_train):
    run, initial, _, batches = train_exercise(run_train, "model.dropout=0.3")
    network = initial.load_model().network
    assert list(map(type, network)) == [nn.Flatten, nn.Linear, nn.ReLU, nn.Dropout, nn.Linear]
    assert network[3].p == 0.3
    [loss_without_dropout] = train_reference(network, create_sgd(network.parameters()), batches[:1])
    assert run.read_rows()[0]["loss"] != pytest.approx(loss_without_dropout, abs=1e-4)


@pytest.mark.slow
@pytest.mark.slow_except("adamw")
@pytest.mark.parametrize(
    ("override", "create_optimizer"),
    [
        ("optimizer.name=adam", torch.optim.Adam),
        ("optimizer.name=adamw", partial(torch.optim.AdamW, weight_decay=0)),
        ("optimizer.momentum=0", partial(create_sgd, momentum=0)),
        ("optimizer.lr=0.1", partial(create_sgd, lr=0.1)),
    ],
    ids=["adam", "adamw", "momentum", "lr"],
)
def test_optimizer_exercise_matches_torch(run_train, override, create_optimizer):
    run, initial, stepped, batches = train_exercise(run_train, override)
    network = initial.load_model().network
    train_reference(network, optimizer := create_optimizer(network.parameters()), batches)
    assert_same_weights(stepped, network)
    assert [row["lr"] for row in run.read_rows()] == pytest.approx([optimizer.defaults["lr"]] * 55)
    saved = stepped.state["optimizer"]
    for name, parameter in network.named_parameters():
        torch.testing.assert_close(saved["state"].get(name, {}), optimizer.state[parameter])
    # With weight_decay=0, only this flag distinguishes AdamW from Adam.
    flag = "decoupled_weight_decay"
    assert saved["param_groups"][0].get(flag) == optimizer.defaults.get(flag)


@pytest.mark.slow
def test_muon_exercise_applies_muon_to_hidden_weight_only(run_train):
    _, initial, stepped, batches = train_exercise(run_train, "optimizer.name=muon")
    network = initial.load_model().network
    hidden_weight, *others = network.parameters()
    groups = [{"params": [hidden_weight]}, {"params": others, "muon": False, "lr": 0.01}]
    train_reference(network, Muon(groups, 0.05, (0.9, 0.999)), batches)
    assert_same_weights(stepped, network)
    state = stepped.state["optimizer"]["state"]
    assert state.pop("1.weight").keys() == {"momentum_buffer", "norm", "scale"}
    assert [set(entry) for entry in state.values()] == [{"step", "exp_avg", "exp_avg_sq"}] * 3


def test_cosine_exercise_logs_and_applies_rates(run_train):
    run, initial, stepped, batches = train_exercise(run_train, "schedule.name=cosine")
    expected_rates = [0.05 * (1 + math.cos(math.pi * step / 55)) / 2 for step in range(55)]
    assert [row["lr"] for row in run.read_rows()] == pytest.approx(expected_rates)
    network = initial.load_model().network
    train_reference(network, create_sgd(network.parameters()), batches, expected_rates)
    assert_same_weights(stepped, network)


def test_bf16_exercise_autocasts_and_keeps_fp32_weights(run_train):
    run, initial, stepped, [batch, *_] = train_exercise(run_train, "precision=bf16")
    assert run.read_summary()["precision"] == "bf16"
    assert {weight.dtype for weight in stepped.state["model"].values()} == {torch.float32}
    network = initial.load_model().network
    errors = {}
    for uses_bf16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=uses_bf16):
            loss = nn.functional.cross_entropy(network(batch.images).float(), batch.labels)
        errors[uses_bf16] = abs(loss.item() - run.read_rows()[0]["loss"])
    assert errors[True] < errors[False] / 10


@pytest.mark.slow
def test_seed_exercise_changes_initial_weights_and_sample_order(run_train):
    _, initial, _, batches = train_exercise(run_train, "seed=1")
    baseline = open_model(run_train("stop_at_step=0", name="baseline").path)
    for name, weight in initial.state["model"].items():
        assert not torch.equal(weight, baseline.state["model"][name])
    assert not torch.equal(batches[0].labels, create_run_loader(baseline.metadata)[0].labels)


def test_per_epoch_test_accuracy_and_auto_batch_size(run_train):
    run = run_train("epochs=2", "test_every_epoch=yes", "batch_size=auto")
    assert run.read_config()["batch_size"] == 16
    assert [row["step"] for row in run.read_rows() if "test_accuracy" in row] == [41, 82]


def test_batch_norm_handles_last_batch_of_one(run_train):
    run = run_train("data.limit=65", "model.batch_norm=yes", "accumulate=2")
    assert run.read_summary()["finished"]


def test_schedule_restarts_in_each_stage(run_train):
    overrides = ["schedule={name: linear, warmup: 0.5}", "stages=[{epochs: 2}, {lr_scale: 0.1}]"]
    rows = run_train(*overrides, "epochs=4", "data.limit=128", "log_every=1").read_rows()
    rates = [row["lr"] / 0.05 for row in rows]
    assert rates == pytest.approx([0.5, 1, 1, 0.5, 0.05, 0.1, 0.1, 0.05])


def test_stages_freeze_and_unfreeze(run_train):
    overrides = ["stages=[{epochs: 1, freeze: body}, {}]", "epochs=2"]
    initial, frozen, unfrozen = (
        load_tensors(run_train(*overrides, f"stop_at_step={step}")) for step in (0, 11, 12)
    )
    body, head = "model.network.1.weight", "model.network.3.weight"
    assert torch.equal(initial[body], frozen[body]) and not torch.equal(initial[head], frozen[head])
    assert not torch.equal(frozen[body], unfrozen[body])


@pytest.mark.slow
def test_early_stopping_selects_best_checkpoint_across_resume(run_train, run_command):
    overrides = ["epochs=60", "patience=3", "data.validation=0.2", "optimizer.lr=0.2"]
    uninterrupted = run_train(*overrides, name="uninterrupted")
    scores = [
        (row["val_accuracy"], -row["val_loss"], row["step"])
        for row in uninterrupted.read_rows()
        if "val_loss" in row
    ]
    assert max(scores) == scores[-4] and len(scores) < 60
    run_train(*overrides, f"stop_at_step={scores[-2][2] + 1}")
    run_train(*overrides).summary_file.unlink()  # Simulate a kill during the test pass.
    summary = (run := run_train(*overrides)).read_summary()
    assert summary["steps"] == scores[-1][2]
    for model in (run.path, run.path / summary["best_checkpoint"]):
        assert (
            json.loads(run_command("evaluate", model, "--json")[1])["loss"] == summary["test_loss"]
        )
    assert len(run.list_checkpoints()) == 3


@pytest.mark.slow
def test_divergence_stops_run_and_keeps_last_finite_checkpoint(run_train, tmp_path, run_command):
    with pytest.raises(UserError, match=r"diverged.*step-00000011"):
        run_train("stages=[{epochs: 1}, {lr_scale: 1e30}]")
    run = RunDirectory(tmp_path / "run")
    assert run.list_checkpoints()[0] == run.get_checkpoint_path(11)
    assert all(tensor.isfinite().all() for tensor in load_tensors(run).values())
    assert "NaN" not in run.metrics_file.read_text()
    assert (
        "failed: training diverged"
        in run_command("report", run.path, run_train(name="converged").path)[1]
    )


def test_custom_model_import_requires_trust_code(run_train, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("custom_model.py").write_text(CUSTOM_MODEL_SOURCE)
    run = run_train("model.name=custom_model:Net", "model.args.width=4")
    del sys.modules["custom_model"]
    with pytest.raises(UserError, match="--trust-code"):
        digits.load(run.path)
    with pytest.raises(UserError, match=r"add model\.name=custom_model:Net"):
        run_train(f"init_from={run.path}", config="finetune", name="tuned")
    assert "custom_model" not in sys.modules
    assert digits.load(run.path, trust_code=True).module.network.conv.out_channels == 4
    with pytest.raises(UserError, match="width"):
        run_train("model.name=custom_model:Net", name="other")
    assert not Path("other").exists() and not Path("tuned").exists()


@pytest.mark.slow
def test_resnet_weights_load_from_file_and_hub_cache(run_train, monkeypatch):
    weights = torchvision.models.resnet18().state_dict()
    torch.save(weights, "local.pth")
    save_file(weights, "hub.safetensors")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: "hub.safetensors")
    for name, overrides in (("file", ["model.weights=local.pth"]), ("hub", [])):
        run = run_train("stop_at_step=0", *overrides, config="resnet18", name=name)
        assert torch.equal(
            load_file(run.list_checkpoints()[0])["model.network.conv1.weight"],
            weights["conv1.weight"],
        )
    Path("local.pth").unlink()
    assert digits.load("file").module.network.fc.out_features == 10
    with pytest.raises(UserError, match=r"no file called local\.pth"):
        run_train("model.weights=local.pth", config="resnet18", name="missing")


@pytest.mark.parametrize("override", ["precision=fp16", "cuda_graph=yes"])
def test_gpu_only_settings_are_rejected_on_cpu(run_train, override):
    with pytest.raises(UserError, match="GPU"):
        run_train(override)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["patience=2"], "needs a validation split"),
        (["augment.hue=0.1"], "augment.hue does nothing with these images"),
        (["data.seed=1"], "data.seed does nothing"),
        (["augment.flourish=0.5", "data.prepare=resize"], "augment.flourish does nothing"),
        (["data.prepare=ink", "data.channels=colour"], "data.channels=colour does nothing"),
        (["model.convs=[{channels: 65536, padding: 64}]", "model.hidden=65536"], "too many"),
        (["model.convs=[{channels: 8, residual: yes}]"], "keeps its input's shape"),
        (["model.convs=[{channels: 8}, {channels: 8, init: whitening}]"], "only to the first"),
        (["accumulate=1e9"], "more than the 64 images"),
        (["loss.class_weights=1,2"], "2 weights for 10 classes"),
        (["model.name=resnet118"], "did you mean resnet18?"),
    ],
)
def test_settings_incompatible_with_data_or_hardware_are_rejected(run_train, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        run_train(*overrides)
    assert not Path("run").exists()


@pytest.mark.slow
def test_flourish_is_independent_of_source_name(run_train):
    shutil.copytree(MNIST_DIRECTORY, "copy")
    overrides = ["data.limit=128", "data.validation=0.001", "epochs=1", "augment.flourish=0.9"]
    run_train("data.source=mnist", *overrides, "stop_at_step=1")
    assert_runs_identical(
        run_train("data.source=copy", *overrides),
        run_train("data.source=mnist", *overrides, name="b"),
    )
    baseline = run_train("data.source=mnist", *overrides[:3], name="baseline")
    assert (
        baseline.read_summary()["test_loss"]
        != RunDirectory(Path("run")).read_summary()["test_loss"]
    )


@pytest.mark.slow
def test_eval_batch_size_default_and_override(run_train, monkeypatch):
    batch_sizes, infer = set(), Classifier.infer
    monkeypatch.setattr(
        Classifier,
        "infer",
        lambda model, images: batch_sizes.add(len(images)) or infer(model, images),
    )
    wide_model_overrides = [
        "model.convs=[{channels: 512, kernel: 1}]",
        "model.global_pool=max",
        "data.limit=8",
    ]
    run_train(*wide_model_overrides, "epochs=1")
    assert max(batch_sizes) == (32 << 20) // (512 * 28 * 28 * 4)
    batch_sizes.clear()
    run_train("eval_batch_size=7", "epochs=1", name="set")
    assert max(batch_sizes) == 7
