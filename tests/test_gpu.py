"""pytest -m gpu, or `make gpu-check`."""

import signal
from pathlib import Path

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

import digits
from digits.checkpoint.file import open_model
from digits.checkpoint.run_directory import RunDirectory
from digits.config.loading import find_recipes
from digits.errors import UserError
from digits.optim.schedules import Schedule

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
LINES = ["data.source=mnist-numbers", "data.limit=1300"]
SELF_CHECK_REPLAYS = 4  # Two graphs in each of two stages. A run that falls back has no more.


@pytest.fixture(autouse=True)
def enable_gpu(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")


@pytest.fixture
def replays(monkeypatch):
    """Grows by one at each replay of a CUDA graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


def compute_distance(one, other, start):
    """Between two runs' weights, relative to the second's distance from `start`."""
    a, b, origin = (
        torch.cat(
            [
                v.flatten()
                for k, v in sorted(load_tensors(run).items())
                if k.startswith("model.") and k.endswith(("weight", "bias"))
            ]
        )
        for run in (one, other, start)
    )
    return float((a - b).norm() / (b - origin).norm())


def skip_if_unsupported(precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "recipe", sorted(find_recipes().keys() - {"finetune", "finetune-vit", "imagenet"})
)
def test_recipe_learns_and_matches_cpu_score(run_train, run_evaluate, recipe, precision):
    skip_if_unsupported(precision)
    extra = ["model.weights=none"] if recipe.startswith(("resnet", "transfer")) else []
    extra += {
        "transfer": ["model.name=resnet18", "data.size=32"],
        "cifar10-large": ["data.size=16", "model.views=no"],
        "numbers": LINES,
        "numbers-large": LINES,
        "forms": ["data.source=mnist-forms", *LINES[1:]],
    }.get(recipe, [])
    run = run_train("epochs=3", "batch_size=32", f"precision={precision}", *extra, config=recipe)
    summary = run.read_summary()
    losses = [row["epoch_loss"] for row in run.read_rows() if "epoch_loss" in row]
    assert (summary["device"], summary["precision"]) == ("cuda", precision) and losses[-1] < losses[
        0
    ]
    if precision == "fp32":
        assert run_evaluate(run.path, "--device=cpu")["loss"] == pytest.approx(
            summary["test_loss"], rel=1e-3
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["mlp-adam", "lenet", "tiny", "numbers", "resnet18"])
def test_graph_replay_equals_eager(run_train, tiny_recipe, monkeypatch, replays, recipe, precision):
    skip_if_unsupported(precision)
    config = tiny_recipe if recipe == "tiny" else recipe
    overrides = ["epochs=3", "schedule.name=linear", f"precision={precision}"]
    overrides += {"numbers": LINES, "resnet18": ["model.weights=none"]}.get(recipe, [])
    start = run_train(*overrides, "stop_at_step=0", config=config, name="start")
    eager = run_train(*overrides, "cuda_graph=no", config=config, name="eager")
    assert not replays
    run_train(*overrides, "stop_at_step=12", config=config)
    tolerance = 0.005 if precision == "fp32" else 0.05
    replays.clear()
    assert compute_distance(run_train(*overrides, config=config), eager, start) < tolerance
    assert len(replays) > SELF_CHECK_REPLAYS

    # The comparison would detect a rate that stays at its value from the capture.
    compute_factor = Schedule._compute_built_in_factor
    monkeypatch.setattr(
        Schedule,
        "_compute_built_in_factor",
        lambda self, step: compute_factor(self, step.clamp(max=self.steps.start + 3)),
    )
    assert (
        compute_distance(run_train(*overrides, config=config, name="frozen"), eager, start)
        > 2 * tolerance
    )


@pytest.mark.parametrize(
    "overrides",
    [
        ["augment.mixup=0.5", "accumulate=3", "optimizer.name=adamw"],
        ["loss.class_weights=balanced", "optimizer.momentum=0", "clip=0.5"],
        ["optimizer.name=muon", "optimizer.weight_decay=0.1", "data.stream=yes"],
        ["model.name=test_resnet", "model.weights=none", "loss.name=torch.nn:MultiMarginLoss"],
        [
            "augment={rand_augment: 9, erase: 0.5, cutmix: 1}",
            "loss.name=bce",
            "optimizer.nesterov=1",
        ],
        ["model.task=multilabel", "label_smoothing=0.1", "average=0.9"],
        ["augment={flourish: 0.5, elastic: 1, flip: yes, contrast: 0.2}", "model.dropout=0.3"],
    ],
    ids=" ".join,
)
def test_graph_replay_equals_eager_with_any_option(run_train, replays, overrides):
    overrides = [*overrides, "epochs=2", "schedule.name=linear", "precision=fp32"]
    start, eager = (
        run_train(*overrides, "cuda_graph=no", f"stop_at_step={n}", name=str(n)) for n in (0, 99)
    )
    assert compute_distance(run_train(*overrides), eager, start) < 0.005
    assert len(replays) > SELF_CHECK_REPLAYS


def test_data_dependent_model_is_not_captured(run_train, write_plugin, replays):
    source = """
        import torch
        class Net(torch.nn.Linear):
            def __init__(self, *_, **__):
                super().__init__(784, 10)
            def forward(self, images):
                return super().forward(images.flatten(1) * (2 if images.mean() > 0.1 else 1))
    """
    write_plugin("own", source)
    assert run_train("epochs=1", "model.name=own:Net").read_summary()["finished"] and not replays


def test_one_capture_serves_every_batch(run_train, replays, monkeypatch):
    captures, capture_end = [], torch.cuda.CUDAGraph.capture_end
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "capture_end", lambda graph: captures.append(capture_end(graph))
    )
    step_count = run_train("epochs=3", config="cnn").read_summary()["steps"]
    # One graph loads an epoch's block and one takes a step. The self-check replays each once.
    assert len(captures) == 2 and len(replays) == step_count + 3 + 2


def test_replay_that_differs_falls_back_to_eager(run_train, replays, monkeypatch, capsys):
    eager = run_train("epochs=1", "cuda_graph=no", name="eager")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    assert_runs_identical(run_train("epochs=1"), eager)
    assert "training without a CUDA graph" in capsys.readouterr().err
    with pytest.raises(UserError, match="replay differs"):
        run_train("epochs=1", "cuda_graph=yes", name="required")


def test_required_graph_of_a_syncing_model_is_refused(write_plugin, spawn_process, small_dataset):
    source = """
        import torch
        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(784, 10)
            def forward(self, images):
                return super().forward(images.flatten(1) * float(images.mean()))
    """
    write_plugin("own", source)
    process = spawn_process(
        *TRAIN_COMMAND, "--config=mlp", small_dataset, "model.name=own:Net", "cuda_graph=yes"
    )
    assert "error: cuda_graph=yes cannot capture" in wait_for_exit(process, expected_status=1)


def start_gpu_ranks(spawn_process, backend, *overrides):
    """Two ranks. NCCL accepts them on one card only if they appear to be on different hosts."""
    if torch.cuda.device_count() > 1:
        return start_ranks(spawn_process, 2, *overrides)

    def spawn_on_one_card(*command, env):
        if backend == "gloo":
            return spawn_process(*command, env=env | {"DIGITS_BACKEND": "gloo"})
        host = {"NCCL_HOSTID": f"host{env['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}
        return spawn_process(*command, env=env | host | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1})

    return start_ranks(spawn_on_one_card, 2, *overrides)


@pytest.mark.parametrize("graph", ["cuda_graph=yes", "cuda_graph=no"])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_ranks_match_one_and_resume_exactly(
    run_train, spawn_process, small_dataset, backend, graph
):
    overrides = [
        "epochs=2",
        "precision=fp32",
        "batch_size=51",
        "optimizer.name=muon",
        "average=0.5",
        graph,
    ]
    start, single = (
        run_train(*overrides, f"stop_at_step={n}", config="lenet", name=str(n)) for n in (0, 99)
    )
    for name, stop in (("whole", None), ("resumed", 7), ("resumed", None)):
        options = "--config=lenet", small_dataset, f"run_dir={name}", f"stop_at_step={stop}"
        wait_for_exit(*start_gpu_ranks(spawn_process, backend, *options, *overrides))
    whole, resumed = RunDirectory(Path("whole")), RunDirectory(Path("resumed"))
    assert_runs_identical(resumed, whole)
    assert whole.read_summary()["world_size"] == 2 and compute_distance(whole, single, start) < 0.05


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_two_nccl_ranks_stop_together_and_resume(spawn_process, small_dataset, stop):
    def start(name):
        options = "--config=lenet", small_dataset, f"run_dir={name}", "log_every=1"
        return start_gpu_ranks(spawn_process, "nccl", *options, "epochs=60")

    stopped, ranks = RunDirectory(Path("stopped")), start("stopped")
    wait_until(lambda: get_last_step(stopped) > 15)
    ranks[1].send_signal(stop)
    statuses = [rank.wait(90) for rank in ranks]  # NCCL may abort before the watchdog exits.
    assert statuses == [143, 143] if stop == signal.SIGTERM else all(statuses)
    wait_for_exit(*start("stopped"), *start("whole"))
    assert_runs_identical(stopped, RunDirectory(Path("whole")))


@pytest.mark.parametrize("other_user", ["another program", "a sweep's trials"])
def test_no_graph_by_default_on_a_nearly_full_gpu(run_train, replays, monkeypatch, other_user):
    if other_user == "another program":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (1 << 20, 80 << 30))
    else:
        total = torch.cuda.get_device_properties(0).total_memory
        monkeypatch.setenv("DIGITS_GPU_SHARERS", str(total >> 25))  # 32 MB each.
    eager = run_train("epochs=1", config="cnn", name="eager")
    assert not replays
    assert_runs_identical(run_train("epochs=1", "cuda_graph=yes", config="cnn"), eager)
    assert replays


def test_fine_tuning_a_reader_by_graph_equals_eager(run_train, replays):
    base = run_train(*LINES, "epochs=2", config="numbers", name="base")
    overrides = [f"init_from={base.path}", "epochs=2", "precision=fp32"]
    eager = run_train(*overrides, "cuda_graph=no", config="finetune", name="eager")
    replays.clear()
    assert compute_distance(run_train(*overrides, config="finetune"), eager, base) < 0.005
    assert len(replays) > SELF_CHECK_REPLAYS


@pytest.mark.parametrize("graph", ["cuda_graph=no", "cuda_graph=yes"])
@pytest.mark.parametrize("recipe", ["cnn", "tiny", "numbers"])
def test_resume_is_exact(run_train, tiny_recipe, recipe, graph):
    skip_if_unsupported("bf16")
    config = tiny_recipe if recipe == "tiny" else recipe
    overrides = ["epochs=2", graph, *LINES * (recipe == "numbers")]
    run_train(*overrides, "stop_at_step=9", config=config)
    assert_runs_identical(
        run_train(*overrides, config=config), run_train(*overrides, config=config, name="whole")
    )


def test_fp16_with_accumulation_and_clipping(run_train):
    overrides = ["accumulate=4", "clip=0.5", "epochs=3"]
    run_train(*overrides, "precision=fp16", "stop_at_step=7")
    half = run_train(*overrides, "precision=fp16")
    full = run_train(*overrides, "precision=fp32", name="full")
    assert open_model(half.path).state["scaler"]["scale"] > 1
    assert half.read_summary()["test_loss"] == pytest.approx(
        full.read_summary()["test_loss"], rel=0.1
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "muon"])
def test_resume_between_cpu_and_gpu(run_train, optimizer):
    overrides = [
        "epochs=2",
        "optimizer.lr=0.003",
        "precision=fp32",
        "augment={rotate: 10, flourish: 0.5}",
        "average=0.5",
        f"optimizer.name={optimizer}",
    ]
    start, whole = (
        run_train(*overrides, f"stop_at_step={n}", config="lenet", name=str(n)) for n in (0, 99)
    )
    run_train(*overrides, "stop_at_step=5", config="lenet")
    assert (
        run_train(*overrides, "stop_at_step=14", "device=cpu", config="lenet").read_summary()[
            "device"
        ]
        == "cpu"
    )
    assert compute_distance(run_train(*overrides, config="lenet"), whole, start) < 0.02


def test_streaming_and_predict(run_train):
    files = make_color_images(400).save("photos")
    overrides = ["data.source=photos", "epochs=2", "batch_size=32", "augment.mixup=0.5"]
    start, resident = (
        run_train(*overrides, f"stop_at_step={n}", config="cifar10", name=str(n)) for n in (0, 99)
    )
    assert (
        compute_distance(
            run_train(*overrides, "data.stream=yes", config="cifar10"), resident, start
        )
        < 0.005
    )
    on_cpu, on_gpu = (
        digits.load(resident.path).to(device).predict(files[:20]) for device in ("cpu", "cuda")
    )
    for expected, reading in zip(on_cpu, on_gpu, strict=True):
        assert reading.probabilities == pytest.approx(expected.probabilities, abs=1e-2)


def test_sync_batch_norm_matches_single_rank(run_train, spawn_process, small_dataset, monkeypatch):
    """Over NCCL on two cards, or sharing one over gloo."""
    overrides = ["epochs=1", "precision=fp32", "batch_size=50", "optimizer.lr=0.02", "average=0.5"]
    start, single = (
        run_train(*overrides, f"stop_at_step={n}", config="fast", name=str(n)) for n in (0, 99)
    )
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("DIGITS_BACKEND", "gloo")
    distances = {}
    for choice in ("auto", "no"):
        wait_for_exit(
            *start_ranks(
                spawn_process,
                2,
                "--config=fast",
                small_dataset,
                *overrides,
                f"sync_batch_norm={choice}",
                f"run_dir={choice}-sync",
            )
        )
        distances[choice] = compute_distance(RunDirectory(Path(f"{choice}-sync")), single, start)
    assert distances["auto"] < min(0.05, distances["no"] / 3)


def test_compile_equals_eager(run_train, replays):
    overrides = ["epochs=1", "precision=fp32", "augment.rotate=10", "optimizer.name=muon"]
    start, eager = (run_train(*overrides, f"stop_at_step={n}", name=str(n)) for n in (0, 99))
    replays.clear()
    assert compute_distance(run_train(*overrides, "compile=yes"), eager, start) < 0.005
    assert len(replays) > SELF_CHECK_REPLAYS


@pytest.mark.parametrize("recipe", ["lenet", "tiny"])
def test_trials_on_streams_equal_their_runs_alone(
    run_train, spawn_process, small_dataset, tiny_recipe, recipe
):
    config = tiny_recipe if recipe == "tiny" else recipe
    sweep = "-m", f"--config={config}", "seed=1,2,3,4,5,6", "--per-gpu=4", "run_dir=sweep"
    overrides = "epochs=20", "model.dropout=0.2"
    output = wait_for_exit(spawn_process(*TRAIN_COMMAND, *sweep, small_dataset, *overrides))
    assert "4 at a time on 1 GPUs" in output or torch.cuda.device_count() > 1
    assert "without a CUDA graph" not in output
    for seed in (1, 3, 6):
        alone = run_train(*overrides, f"seed={seed}", config=config, name=str(seed))
        assert_runs_identical(RunDirectory(Path(f"sweep/{seed}")), alone)
