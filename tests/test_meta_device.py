"""What can be proved about a GPU without one: on the meta device, and with a CPU's GradScaler."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import load_config, load_tensors, make_color_images
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from digits.checkpoint.file import open_model
from digits.distributed.context import DistributedContext
from digits.errors import UserError
from digits.training import job
from digits.training.execution import choose_execution
from digits.training.step import TrainStep
from digits.training.trainer import Trainer

META, aten = torch.device("meta"), torch.ops.aten
PHOTOS = [
    "data.source=photos",
    "augment={flip: yes, crop: 2, resized_crop: 0.5, hue: 0.1, contrast: 0.2, mixup: 1}",
    *("augment.cutmix=1", "augment.rand_augment=9", "augment.erase=0.5"),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


class GPURules(TorchDispatchMode):
    """Fails where a GPU would refuse an operation or synchronize, and records each operation."""

    SYNCS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten.equal)

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket, kwargs or {}
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.is_meta for each in inputs):
            is_masked = "index" in str(name) and any(t.dtype == torch.bool for t in inputs[1:])
            is_download = kwargs.get("device", META) != META or (
                name is aten.copy_ and not args[0].is_meta
            )
            assert not (name in self.SYNCS or is_masked or is_download), f"host sync in {name}"
            # Most kernels take a scalar from the host, but the fused ones do not.
            on_host = [t for t in inputs if not t.is_meta and (t.ndim or "_fused_" in str(name))]
            assert not on_host, f"mixed devices in {name}"
        elif kwargs.get("device") == META and name is aten._to_copy:
            assert kwargs.get("non_blocking"), "host sync in a copy to the device"
        # A graph fixes shapes, Python numbers and the values of host tensors.
        arguments = tree_map_only(
            torch.Tensor, lambda t: t.shape if t.is_meta else t.tolist(), (args, kwargs)
        )
        if operation.namespace == "aten":
            self.calls.append((str(name), repr(arguments)))
        return None if "_fused_" in str(name) else operation(*args, **kwargs)


class TrainingStopped(BaseException):
    pass


@pytest.fixture
def run_on_meta(run_train, monkeypatch):
    """Run some steps on the meta device, and return each segment's calls in each of its runs."""

    def run(step_count, *overrides, **options):
        mode, build_trainer, call_step, runs = GPURules(), job.build_trainer, TrainStep.__call__, {}

        def record_segment(segment):
            mode.calls = []
            segment()
            runs.setdefault(segment.__name__, []).append(mode.calls[:])

        def build_and_step(initial, manager, context, profiler):
            context.device = META
            trainer = build_trainer(initial, manager, context, profiler)
            with mode:
                for _ in range(step_count):
                    trainer.step()
            raise TrainingStopped

        with monkeypatch.context() as patch, pytest.raises(TrainingStopped):
            patch.setattr(job, "build_trainer", build_and_step)
            patch.setattr(TrainStep, "__call__", lambda step: call_step(step, record_segment))
            for module in ("sgd", "adam"):  # They know that the meta device has no fused kernels.
                check = "_device_dtype_check_for_fused"
                patch.setattr(sys.modules[f"torch.optim.{module}"], check, lambda *_, **__: None)
            run_train("cuda_graph=no", *overrides, **options)
        return runs

    return run


def list_operations(runs):
    return {name for segment_runs in runs.values() for calls in segment_runs for name, _ in calls}


def assert_static(runs):
    """The first run may create the optimizer's state."""
    assert runs.keys() == {"load_block", "train_batch"}
    for name, (_, expected, *others) in runs.items():
        assert others and all(calls == expected for calls in others), f"{name} changes"


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        ["augment.flourish=0.5", "accumulate=2", "loss.class_weights=balanced"],
        [*PHOTOS, "optimizer.name=adamw", "loss.name=bce", "data.stream=yes", "data.workers=0"],
        [*PHOTOS, "optimizer.weight_decay=0.1", "model.task=multilabel"],
    ],
    ids=["handwriting", "streamed photos", "multilabel"],
)
@pytest.mark.slow_except("handwriting-False", "streamed photos-False", "multilabel-False")
def test_step_is_static_and_never_syncs(run_train, run_on_meta, tiny_recipe, overrides, is_resumed):
    """Each epoch is two full batches and a batch of one image."""
    make_color_images(400).save("photos")
    overrides = [*overrides, "data.limit=65", "batch_size=32", "stages=none"]
    if is_resumed:
        run_train(*overrides, "stop_at_step=2", config=tiny_recipe)
    runs = run_on_meta(7, *overrides, config=tiny_recipe)
    assert_static(runs)
    expected = {"aten.convolution_backward", "aten._fused_adamw_", "aten._foreach_mul_", "aten.cos"}
    assert expected <= list_operations(runs)


def test_stages_never_sync(run_on_meta, tiny_recipe):
    assert {"aten._fused_sgd_", "aten._fused_adamw_"} <= list_operations(
        run_on_meta(7, config=tiny_recipe)
    )


@pytest.mark.slow
def test_reader_step_is_static_and_never_syncs(run_train, run_on_meta):
    overrides = [
        "data.source=mnist-forms",
        "data.limit=70",
        "batch_size=50",
        "model.channels=4,8,8,8",
    ]
    assert_static(runs := run_on_meta(3, *overrides, config="numbers"))
    assert {"aten.grid_sampler_2d", "aten.logaddexp"} <= list_operations(runs)
    base = run_train(*overrides, "epochs=1", config="numbers", name="base")
    overrides = [f"init_from={base.path}", "batch_size=50"]
    assert_static(run_on_meta(3, *overrides, config="finetune", name="tuned"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("float(batch.images.sum())", "host sync"),
        ("batch.images @ torch.eye(28)", "mixed devices"),
        ("batch.images.mul_(trainer.state.step)", "train_batch changes"),
        ("batch.images.mul_(torch.tensor(trainer.state.step))", "train_batch changes"),
    ],
)
def test_checks_detect_faults(run_on_meta, write_plugin, fault, message):
    write_plugin(
        "faulty", f"import torch\nclass Faulty:\n    def on_batch(_, trainer, batch): {fault}"
    )
    with pytest.raises(AssertionError, match=message):
        assert_static(run_on_meta(3, "callbacks=faulty:Faulty"))


def is_captured(recipe="mlp", overrides=(), precision="bf16", world_size=1, model=None):
    """Whether such a run on a GPU would record a CUDA graph."""
    state = SimpleNamespace(dynamo_plugin=SimpleNamespace(backend="NO"))
    runtime = SimpleNamespace(precision=precision, accelerator=SimpleNamespace(state=state))
    context = SimpleNamespace(
        device=torch.device("cuda"), world_size=world_size, gather=lambda x: [x]
    )
    config = load_config(recipe, {"compile": False} | dict(overrides))
    return choose_execution(config, model or nn.Linear(9, 9), None, context, runtime).is_captured


@pytest.mark.parametrize("recipe", ["mlp", "default", "resnet18", "numbers"])
def test_built_in_recipes_are_captured(recipe):
    assert is_captured(recipe) and is_captured(recipe, precision="fp32", world_size=8)
    assert is_captured(recipe, precision="fp16") and is_captured(recipe, {"compile": True})
    with torch.autograd.set_detect_anomaly(True):
        assert not is_captured(recipe)


def test_ranks_use_ddp_for_large_gradients_or_sync_batch_norm():
    large, synchronized = nn.Linear(4096, 4096, device=META), nn.SyncBatchNorm(4)
    assert is_captured(model=large) and not is_captured(model=large, world_size=2)
    assert not is_captured(model=synchronized, world_size=2)
    with pytest.raises(UserError, match="without sync_batch_norm"):
        is_captured(overrides={"cuda_graph": True}, model=synchronized, world_size=2)


@pytest.mark.parametrize(
    "setting",
    [
        ("cuda_graph", False),
        ("optimizer.name", "torch.optim:RMSprop"),
        ("callbacks", "types:SimpleNamespace"),
        ("profile", True),
    ],
)
def test_steps_with_python_hooks_are_not_captured(setting):
    assert not is_captured(overrides=[setting])


@pytest.fixture
def enable_scaler(monkeypatch):
    """Loss scaling as in fp16, with arithmetic that stays fp32."""
    create_runtime, step, weights = DistributedContext.create_runtime, Trainer.step, {}

    def create_runtime_with_scaler(context, config):
        accelerator = (runtime := create_runtime(context, config)).accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
        accelerator.state._mixed_precision = "fp16"
        accelerator.prepare_model = lambda model, **_: model
        return runtime

    def step_with_overflow(trainer):
        """One layer's gradient is NaN at step 2."""
        with trainer.model.network[1].weight.register_hook(
            lambda grad: grad * (torch.nan if trainer.state.step == 2 else 1)
        ):
            step(trainer)
        weights[trainer.state.step] = copy.deepcopy(trainer.model.state_dict())

    def enable():
        monkeypatch.setattr(DistributedContext, "create_runtime", create_runtime_with_scaler)
        monkeypatch.setattr(Trainer, "step", step_with_overflow)
        return weights

    return enable


@pytest.mark.slow
@pytest.mark.parametrize("clip", [0, 0.1])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "muon", "timm.optim:Lamb"])
def test_fp16_unscales_gradients_and_skips_overflows(run_train, enable_scaler, optimizer, clip):
    overrides = [f"optimizer.name={optimizer}", f"clip={clip}", "accumulate=2", "precision=fp32"]
    overrides.append("capture=no")  # A trace would not run the hook that causes the overflow.
    plain = run_train(*overrides, "stop_at_step=2", name="plain")
    weights = enable_scaler()
    for step in (3, 5):
        run = run_train(*overrides, f"stop_at_step={step}")
    expected = {k[6:]: v for k, v in load_tensors(plain).items() if k[:6] == "model."}
    torch.testing.assert_close(weights[2], expected)
    torch.testing.assert_close(weights[3], weights[2], rtol=0, atol=0)
    for name, value in weights[5].items():
        assert value.isfinite().all() and not torch.equal(value, weights[3][name])
    assert open_model(run.path).state["scaler"]["scale"] == 2**15
