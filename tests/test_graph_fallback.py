"""The decisions around a CUDA graph, on a CPU, with a recorder that traces in its place."""

from contextlib import nullcontext

import pytest
import torch
from helpers import assert_runs_identical, load_config
from torch.fx.experimental.proxy_tensor import make_fx

from digits.distributed.devices import select_inference_device
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.models import build_model
from digits.speed.purity import SideEffectError, forbid_side_effects
from digits.training import builder, execution
from digits.training.display import warn_about_small_batch

MODEL_SOURCE = """
import logging, random, numpy, torch
calls = []

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(784, 10)
        self.count = 0

    def forward(self, images):
        features = torch.nn.functional.dropout(images.view(len(images), -1), 0.1, self.training)
        return super().forward(self.change(features) if self.training else features)

    def change(self, features):
        {}
        return features
"""


@pytest.fixture
def replays(monkeypatch):
    """Grows at each replay. As in a CUDA graph, a replay keeps the Python values that it saw."""
    calls = []

    class Recorder:
        def __init__(self, _device): ...

        def warm_up(self, function):
            function()
            return True

        def record(self, segment):
            module = make_fx(lambda: segment() and None)()
            return torch.no_grad()(lambda: calls.append(module()))

    def choose_execution(config, *_):
        return execution.Execution(False, config.cuda_graph is not False)

    monkeypatch.setattr(execution, "GraphRecorder", Recorder)
    monkeypatch.setattr(builder, "choose_execution", choose_execution)
    monkeypatch.setattr(
        execution,
        "_capture_on_cpu",
        lambda step: execution._capture_on_gpu(step) if execution._is_static(step) else {},
    )
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("features = torch.cat([features.relu()[:, :700], features[:, 700:].tanh()], 1)", None),
        ("self.count += 1; features = features * min(self.count / 5, 1)", "assigns"),
        ("calls.append(1); features = features * (1 + len(calls) % 2)", "calls list.append"),
        ("features = features * random.uniform(0.99, 1)", "calls random"),
        ("features = features * float(numpy.random.uniform(0.999, 1))", "not static"),
        ("logging.debug('step')", "calls logging"),
        ("features = features * (2 if features.mean() > 0.13 else 1)", "cannot be captured"),
    ],
    ids=["static", "counter", "list", "random", "numpy", "logging", "branch"],
)
def test_only_a_static_model_is_replayed(
    run_train, write_plugin, replays, capsys, statement, cause
):
    runs = []
    for name in ("auto", "no"):
        write_plugin("own", MODEL_SOURCE.format(statement))
        runs.append(run_train("model.name=own:Net", "epochs=1", f"cuda_graph={name}", name=name))
    assert_runs_identical(*runs)
    errors = capsys.readouterr().err
    assert (cause in errors and not replays) if cause else (len(replays) > 10 and not errors)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("torch.dropout(weight * count, 0.5, True).sum().backward()", None),
        ("import tabnanny", None),
        ("count.add_(1)", "modifies a CPU tensor"),
        ("torch.rand((), generator=generator)", "random numbers on the host"),
    ],
)
def test_host_tensors_may_be_read_but_not_changed(statement, cause):
    namespace = {"__name__": "own", "torch": torch, "generator": torch.Generator()}
    namespace |= {"count": torch.ones(()), "weight": torch.ones(3, device="meta").requires_grad_()}
    exec(f"def forward(): {statement}", namespace)
    expectation = pytest.raises(SideEffectError, match=cause) if cause else nullcontext()
    with expectation:
        # The inspecting code must itself be in a package that counts as static.
        exec(
            "with inspection: forward()",
            {
                "__name__": "digits.training",
                "inspection": forbid_side_effects(torch.device("meta")),
                "forward": namespace["forward"],
            },
        )
    assert namespace["count"] == 1


@pytest.mark.parametrize("wrong_index", [None, 0, 1, 2, 3])
def test_self_check_sees_each_kind_of_state(wrong_index):
    """The state is a weight, the counter, large totals and a small EMA, with two constants."""
    constants = [torch.tensor([True]), torch.tensor([-torch.inf, torch.nan])]
    initial = [torch.zeros(2), torch.tensor(7), torch.zeros(1).double(), torch.zeros(2), *constants]
    expected = [a + b for a, b in zip(initial, (1, 1, 1e4, 1e-3), strict=False)] + constants
    actual = list(expected)
    if wrong_index is not None:
        actual[wrong_index] = initial[wrong_index] if wrong_index else torch.full((2,), torch.nan)
    groups = [actual[:1], actual[1:3], actual[3:4], actual[4:]]
    assert execution._matches_update(initial, expected, groups) == (wrong_index is None)


@pytest.mark.slow
def test_timm_model_and_static_loss_are_replayed(run_train, replays):
    overrides = ["model.name=test_resnet", "model.weights=none", "model.size=28", "stop_at_step=3"]
    run_train(*overrides, "loss.name=torch.nn:MultiMarginLoss")
    assert len(replays) > 3


@pytest.mark.parametrize(("batch_size", "is_small"), [(64, True), (2**17, False)])
def test_small_batch_on_many_gpus_is_named(capsys, batch_size, is_small):
    config = load_config("cnn", [f"batch_size={batch_size}"])
    warn_about_small_batch(config, build_model(config.model, InputSpec(), 10), 8)
    assert ("about batch_size=4096 with" in capsys.readouterr().err) == is_small


def test_deterministic_key_sets_and_restores_the_backend(run_train, write_plugin):
    source = """
        import torch
        class Check:
            def on_step_end(self, trainer):
                assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.deterministic
    """
    write_plugin("own", source)
    overrides = ["precision=bf16", "data.validation=0.2", "epochs=1"]
    fast = run_train(*overrides, "deterministic=no", "callbacks=own:Check")
    exact = run_train(*overrides, name="exact")
    assert not torch.backends.cudnn.benchmark
    assert fast.read_summary()["test_loss"] == pytest.approx(exact.read_summary()["test_loss"])
    losses = [run.read_rows()[-1]["val_loss"] for run in (fast, exact)]
    assert 0 < abs(losses[0] - losses[1]) < 0.01


def test_inference_takes_a_usable_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="GPU"):
        select_inference_device("cuda")
    assert select_inference_device(torch.device("cpu")).type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    for capability, expected in (((9, 0), "cuda"), ((7, 0), "cpu")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, value=capability: value)
        assert select_inference_device("auto").type == expected
