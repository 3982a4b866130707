"""Plug-ins: a custom loss, optimizer, schedule and callbacks."""

import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    assert_runs_identical,
    create_run_loader,
    load_tensors,
    start_ranks,
    wait_for_exit,
)
from torch.nn.functional import cross_entropy

import digits
from digits.checkpoint.file import open_model
from digits.checkpoint.run_directory import RunDirectory
from digits.checkpoint.serialization import pack_state, unpack_state
from digits.errors import UserError

PLUGIN_SOURCE = """
import collections
import random
import numpy
import torch
from torch.nn.functional import cross_entropy

def focal_loss(logits, labels, gamma=2):
    losses = cross_entropy(logits, labels, reduction="none")
    return (1 - (-losses).exp()) ** gamma * losses

def reduced_loss(logits, labels):
    return cross_entropy(logits, labels)

class LearnableLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logit_scale = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("counts", torch.ones(10))

    def forward(self, logits, labels):
        self.counts += labels.bincount(minlength=10)
        logits = logits * self.logit_scale + self.counts.log()
        return cross_entropy(logits, labels, reduction="none")

class TwoGroupAdam(torch.optim.Adam):
    def __init__(self, parameters, **arguments):
        vectors = [p for p in parameters if p.ndim < 2]
        matrices = [p for p in parameters if p.ndim > 1]
        super().__init__([{"params": matrices}, {"params": vectors, "lr": 0.02}], **arguments)

class MixedStateOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.state["step_count"] = self.state.get("step_count", 0) + 1
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["sum"] = state.get("sum", 0) * 0.9 + p.grad.view(-1).double() / 3
            assert state.setdefault("mode", "text") == "text"
            state.setdefault("norms", collections.deque(maxlen=2)).append(p.grad.norm())
            state["update_counts"] = state.get("update_counts", numpy.zeros(2)) + 1
            p *= 1 - sum(state["norms"]) * state["update_counts"].sum() / 1e4
            lr = self.param_groups[0]["lr"]
            p -= lr * state["sum"].view_as(p) / self.state["step_count"] ** 0.1

class RandomDecaySchedule:
    factor = 1.0
    def __call__(self, fraction):
        self.factor *= random.uniform(0.8, 1)
        return self.factor
    def state_dict(self):
        return {"factor": self.factor}
    def load_state_dict(self, state):
        self.factor = state["factor"]

def linear_ramp(fraction):
    return fraction

class NoiseCallback:
    def __init__(self, noise=0.1):
        self.noise, self.mean = noise, torch.zeros(())
    def on_batch(self, trainer, batch):
        self.mean = 0.9 * self.mean + 0.1 * batch.images.sum() / 5000
        noise = self.noise * random.random() * torch.randn_like(batch.images)
        return batch._replace(images=batch.images - self.mean + noise)
    def before_optimizer_step(self, trainer):
        trainer.log("grad_norm", trainer.grad_norm)
    def on_step_end(self, trainer):
        trainer.log("steps_done", trainer.state.step)
    def on_validation(self, trainer, scores):
        trainer.log("error", 1 - scores["epoch_accuracy"])
    def state_dict(self):
        return {"mean": self.mean}
    def load_state_dict(self, state):
        self.mean = state["mean"]

class RateLogger:
    def before_optimizer_step(self, trainer):
        for index, group in enumerate(trainer.optimizer.param_groups):
            trainer.log(f"rate_{index}", group["lr"])

def build_non_optimizer(parameters, lr):
    return 1

class MisspelledHook:
    def on_step_ended(self, trainer): ...

class UnserializableCallback(NoiseCallback):
    def state_dict(self):
        return {"file": print}
"""
STATEFUL_PLUGIN_OVERRIDES = [
    "loss.name=custom:LearnableLoss",
    "schedule.name=custom:RandomDecaySchedule",
    "callbacks=custom:NoiseCallback",
]


@pytest.fixture(autouse=True)
def custom_plugin(write_plugin):
    write_plugin("custom", PLUGIN_SOURCE)


@pytest.mark.slow
@pytest.mark.slow_except("loss.name=custom:LearnableLoss")
@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer.name=timm.optim:Lamb"],
        [
            "optimizer.name=timm.optim:AdamP",
            "optimizer.args={weight_decay: 0.1, betas: [0.8, 0.9]}",
        ],
        ["optimizer.name=timm.optim:MADGRAD"],
        ["optimizer.name=torch.optim:NAdam"],
        ["optimizer.name=torch.optim:LBFGS", "optimizer.lr=0.05", "optimizer.args.max_iter=2"],
        ["optimizer.name=custom:TwoGroupAdam"],
        ["optimizer.name=custom:MixedStateOptimizer"],
        STATEFUL_PLUGIN_OVERRIDES,
    ],
    ids=lambda overrides: overrides[0],
)
def test_resume_restores_plugin_state(run_train, overrides):
    overrides = [*overrides, "epochs=2", "data.limit=256", "log_every=3"]
    uninterrupted = run_train(*overrides, config="lenet", name="uninterrupted")
    for step in (0, 2, 5):
        run_train(*overrides, f"stop_at_step={step}", config="lenet")
    assert_runs_identical(run_train(*overrides, config="lenet"), uninterrupted)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using backward")
def test_second_order_optimizer_learns(run_train):
    run = run_train("optimizer.name=timm.optim:Adahessian", "optimizer.lr=0.05")
    assert run.read_summary()["test_accuracy"] > 0.6


@pytest.mark.slow
def test_resume_restores_per_rank_state(fork_process, small_dataset):
    arguments = ["--config=mlp", small_dataset, *STATEFUL_PLUGIN_OVERRIDES, "epochs=1"]
    for run_overrides in (
        ["run_dir=uninterrupted"],
        ["run_dir=run", "stop_at_step=5"],
        ["run_dir=run"],
    ):
        wait_for_exit(*start_ranks(fork_process, 2, *arguments, *run_overrides))
    run = RunDirectory(Path("run"))
    assert_runs_identical(run, RunDirectory(Path("uninterrupted")))
    rank_0_state, rank_1_state = open_model(run.path).state["plugins"]
    assert rank_0_state["schedule"] == rank_1_state["schedule"]
    assert rank_0_state["loss"]["logit_scale"] == rank_1_state["loss"]["logit_scale"] != 1
    assert rank_0_state["loss"]["counts"].sum() + rank_1_state["loss"]["counts"].sum() == 20 + 650


CLASS_WEIGHTS = torch.arange(1.0, 11)


@pytest.mark.slow_except("focal")
@pytest.mark.parametrize(
    ("overrides", "compute_reference_loss"),
    [
        (
            ["loss.name=custom:focal_loss", "loss.args.gamma=3", "accumulate=40"],
            lambda logits, batch: (
                -((1 - (p := logits.softmax(1)[range(64), batch.labels])) ** 3 * p.log()).mean()
            ),
        ),
        (
            [f"loss.class_weights={CLASS_WEIGHTS.tolist()}"],
            lambda logits, batch: (
                cross_entropy(logits, batch.labels, CLASS_WEIGHTS, reduction="sum") / 64
            ),
        ),
        (
            ["loss.name=torch.nn:CrossEntropyLoss", f"loss.args.weight={CLASS_WEIGHTS.tolist()}"],
            lambda logits, batch: (
                cross_entropy(logits, batch.labels, CLASS_WEIGHTS, reduction="sum") / 64
            ),
        ),
        (
            ["augment.mixup=1"],
            lambda logits, batch: cross_entropy(
                logits,
                torch.eye(10)[batch.mixed_labels].lerp(
                    torch.eye(10)[batch.labels], batch.mix[:, None]
                ),
            ),
        ),
    ],
    ids=["focal", "class weights", "torch loss class", "mixup"],
)
def test_step_matches_reference_loss(run_train, overrides, compute_reference_loss):
    initial_checkpoint = open_model(run_train(*overrides, "stop_at_step=0").path)
    model = initial_checkpoint.load_model().train()
    batch = create_run_loader(initial_checkpoint.metadata)[0]
    loss = compute_reference_loss(model(batch.images), batch)
    loss.backward()
    run = run_train(*overrides, "stop_at_step=1")
    assert run.read_rows()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(
            load_tensors(run)[f"model.{name}"], parameter - 0.05 * parameter.grad
        )


@pytest.mark.slow
def test_balanced_class_weights_equalize_priors(run_train):
    # The images are identical, so the model can learn only the class priors.
    np.savez(
        "imbalanced.npz",
        x_train=np.full((100, 4, 4), 99),
        y_train=np.arange(100) < 10,
        x_test=np.full((2, 4, 4), 99),
        y_test=[False, True],
    )
    for overrides, expected in (([], 0.1), (["loss.class_weights=balanced"], 0.5)):
        run = run_train(
            "data.source=imbalanced.npz",
            "batch_size=100",
            "epochs=120",
            *overrides,
            name=str(expected),
        )
        assert digits.load(run.path).predict(np.full((4, 4), 99)).probabilities[1] == pytest.approx(
            expected, abs=0.02
        )


def test_schedule_receives_stage_fraction_and_scales_each_group(run_train):
    overrides = [
        "schedule.name=custom:linear_ramp",
        "stages=[{epochs: 1}, {}]",
        "optimizer.name=custom:TwoGroupAdam",
        "callbacks=custom:RateLogger",
    ]
    rows = run_train(*overrides, "epochs=2", "data.limit=256", "log_every=1").read_rows()
    for key, peak_lr in {"lr": 0.001, "rate_0": 0.001, "rate_1": 0.02}.items():
        assert [row[key] / peak_lr for row in rows] == pytest.approx([0, 0.25, 0.5, 0.75] * 2)


def test_callbacks_modify_batches_and_log(run_train):
    run = run_train(
        "callbacks=[{name: 'custom:NoiseCallback', args: {noise: 50}}]", "clip=0.01", "epochs=1"
    )
    assert [row["steps_done"] for row in run.read_rows()] == [1, 2, 3.5, 6.5, 10]
    last_row = run.read_rows()[-1]
    assert last_row["error"] == pytest.approx(1 - last_row["epoch_accuracy"])
    assert last_row["error"] > 0.8
    assert last_row["grad_norm"] > 1  # It is measured before clipping.


def test_changed_plugin_warns_and_predict_does_not_import_it(
    run_train, write_plugin, capsys, mnist
):
    overrides = [*STATEFUL_PLUGIN_OVERRIDES, "optimizer.name=custom:MixedStateOptimizer"]
    for step in (1, 2):
        run_train(*overrides, f"stop_at_step={step}")
    assert "changed" not in capsys.readouterr().err
    write_plugin("custom", PLUGIN_SOURCE + "# Modified.")
    run = run_train(*overrides)
    assert "the source of custom:LearnableLoss has changed" in capsys.readouterr().err
    assert run.read_summary()["version"] == digits.__version__
    Path("custom.py").unlink()
    del sys.modules["custom"]
    assert digits.load(run.path).predict(mnist[1].pixels[0]).digit == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.name=custom:reduced_loss", "a loss for each of 64 samples"),
        ("loss.name=custom:missing", "has no attribute 'missing'"),
        ("loss={name: 'custom:focal_loss', args: {gama: 1}}", "unexpected keyword argument 'gama'"),
        ("optimizer.name=custom:NoiseCallback", "unexpected keyword argument 'lr'"),
        ("optimizer.name=custom:build_non_optimizer", "does not make a torch.optim.Optimizer"),
        ("callbacks=custom:MisspelledHook", "on_step_ended, which is not one of the hooks"),
        ("callbacks=custom:UnserializableCallback", "cannot save callback_0.file"),
    ],
)
def test_invalid_plugin_error_names_cause(run_train, override, message):
    with pytest.raises(UserError, match=message):
        run_train(override)


def test_nested_state_round_trip():
    builtin_state = {
        1: (2.5, None, "a"),
        "a.b": {float("inf")},
        "a": {"b": deque([1], 3)},
        "c": [torch.half],
    }
    state = builtin_state | {
        "numbers": [np.arange(3), np.float32(0.1), torch.ones(0, dtype=torch.bfloat16)]
    }
    restored = unpack_state(*pack_state(state))
    assert repr(restored) == repr(state)


def test_plugin_annotations_may_use_type_checking_imports(run_train, write_plugin):
    source = """
        import typing, torch
        if typing.TYPE_CHECKING:
            from torch import Tensor
        def build_model(num_classes: Tensor) -> Tensor:
            return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, num_classes))
        def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
            return torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    """
    write_plugin("typed", source)
    assert run_train(
        "epochs=1", "model.name=typed:build_model", "loss.name=typed:compute_loss"
    ).read_summary()["finished"]
