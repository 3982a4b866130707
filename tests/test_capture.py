"""Compare the captured and replayed training step with the eager step."""

import pytest
import torch
from helpers import load_tensors
from torch import nn

from digits.speed import kernels, narrow_convs, recorders

BRANCHING_MODEL_SOURCE = """
from torch import nn

class Net(nn.Linear):
    branches_taken = []

    def __init__(self, classes):
        super().__init__(784, classes)

    def forward(self, x):
        if self.training:
            self.branches_taken.append(float(x.mean()) > 0.13)
        return super().forward(x.flatten(1)) * (2 if x.mean() > 0.13 else 1)
"""


@pytest.fixture
def captured_graphs(monkeypatch):
    """The call targets of each captured graph, with AVX-512 support mocked."""
    graphs = []
    monkeypatch.setattr(kernels, "has_avx512", lambda: True)

    def record_graph(module):
        graphs.append([node.target for node in kernels.optimize_graph(module).graph.nodes])
        return module

    monkeypatch.setattr(recorders, "optimize_graph", record_graph)
    return graphs


@pytest.mark.slow_except("mlp-overrides0")
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("mlp", []),
        ("lenet", []),
        (
            "lenet",
            [
                "model.batch_norm=yes",
                "model.dropout=0.3",
                "accumulate=2",
                "batch_size=128",
                "clip=1",
                "data.limit=640",
            ],
        ),
        ("lenet", ["model.convs=[{channels: 4, kernel: 4, pool: yes}]"]),
        (
            "cnn",
            [
                "model.convs=[{channels: 8, kernel: 5}]",
                "model.activation=none",
                "model.global_pool=max",
                "model.hidden=256,128",
            ],
        ),
        ("mlp-deep", ["augment.mixup=1", "loss.class_weights=balanced", "label_smoothing=0.1"]),
        ("cnn", ["stages=[{epochs: 0.5, freeze: body}, {}]", "average=0.5"]),
    ],
)
def test_replay_matches_eager_step(run_train, captured_graphs, recipe, overrides):
    overrides = [
        *overrides,
        "epochs=1.2",
        "precision=fp32",
        "optimizer.name=sgd",
        "optimizer.lr=0.02",
    ]
    eager = run_train(*overrides, "capture=no", config=recipe, name="eager")
    assert not captured_graphs
    replayed = run_train(*overrides, config=recipe)
    assert kernels.matmul_onednn in captured_graphs[-1]
    torch.testing.assert_close(load_tensors(replayed), load_tensors(eager), rtol=0, atol=2e-4)
    for key in ("loss", "accuracy"):
        assert [row[key] for row in replayed.read_rows()] == pytest.approx(
            [row[key] for row in eager.read_rows()], rel=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("has_avx512", [True, False])
def test_lenet_kernels_depend_on_cpu(run_train, captured_graphs, monkeypatch, has_avx512):
    monkeypatch.setattr(kernels, "has_avx512", lambda: has_avx512)
    overrides = ["stop_at_step=3"]
    eager = run_train(*overrides, "capture=no", config="lenet", name="eager")
    replayed = run_train(*overrides, config="lenet")
    assert (kernels.matmul_onednn in captured_graphs[0]) == has_avx512
    assert torch.ops.aten.index_select.default not in captured_graphs[0]
    torch.testing.assert_close(load_tensors(replayed), load_tensors(eager), rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 10, 16), (6, 14, 12), (6, 13, 12)])
def test_narrow_convs_match_torch(shape):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(shape[0], 5, 3), nn.MaxPool2d(2), nn.Conv2d(5, 4, 3)).double()
    images = torch.randn(4, *shape, dtype=torch.double, requires_grad=True)

    def compute_output_and_gradients():
        output = layers(images)
        return output, torch.autograd.grad(output.square().sum(), [images, *layers.parameters()])

    with narrow_convs.optimize_narrow_convs(layers):
        assert ["forward" in vars(layer) for layer in layers] == [True, False, True]
        optimized = compute_output_and_gradients()
    torch.testing.assert_close(optimized, compute_output_and_gradients())


def test_custom_model_is_not_captured(run_train, write_plugin, captured_graphs):
    write_plugin("branching", BRANCHING_MODEL_SOURCE)
    run = run_train("model.name=branching:Net", "epochs=2")
    from branching import Net

    assert not captured_graphs
    assert len(Net.branches_taken) == run.read_summary()["steps"]
    assert len(set(Net.branches_taken)) == 2
