"""Optimized layers compared with torch's, and Muon, the EMA and test-time augmentation."""

import copy

import pytest
import timm
import torch
from torch import nn

from digits.config.schema import Config, Optimizer
from digits.models import Classifier
from digits.models.batch_norm import convert_batch_norm
from digits.optim.ema import EMA
from digits.optim.muon import Muon
from digits.optim.optimizers import OptimizerOptions, build_optimizer
from digits.speed.pooling import MaxPool2x2
from digits.speed.small_maps import SmallMapConv2d


def compute_output_and_gradients(layer, feature_maps, *parameters):
    output = layer(feature_maps.requires_grad_())
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad(
        output, [feature_maps, *parameters], weights.to(output.dtype)
    )


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_max_pool_matches_torch(memory_format):
    torch.manual_seed(0)
    feature_maps = torch.randn(64, 6, 24, 20).contiguous(memory_format=memory_format)
    assert torch.equal(MaxPool2x2(2)(feature_maps), nn.MaxPool2d(2)(feature_maps))


@pytest.mark.parametrize(
    ("map_size", "conv_arguments"), [(2, (3, 1, 1)), (4, (3, 2, 1)), (3, (1, 2, 0)), (1, (3, 1, 1))]
)
def test_small_map_convolution_matches_torch(map_size, conv_arguments):
    layer = SmallMapConv2d(5, 7, *conv_arguments).double()  # Autocast does not cast float64.
    feature_maps = torch.randn(3, 5, map_size, map_size, dtype=torch.double)
    with torch.autocast("cpu"):
        actual = compute_output_and_gradients(layer, feature_maps, layer.weight)
    assert "Convolution" not in actual[0].grad_fn.name()
    torch.testing.assert_close(
        actual, compute_output_and_gradients(layer, feature_maps, layer.weight)
    )


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (40, 6)])
def test_muon_update_has_near_unit_singular_values(shape):
    torch.manual_seed(0)
    weight = torch.randn(shape)
    weight *= len(weight) ** 0.5 / weight.norm()
    before, weight.grad = weight.clone(), 100 * torch.randn(shape)
    Muon([weight], 1.0, (0.7, 0.99)).step()
    assert (torch.linalg.svdvals((before - weight).flatten(1)) - 1).abs().max() < 0.35
    assert ((before - weight) * weight.grad).sum() > 0


def apply_muon_steps(weight, step_count=1, **settings):
    weight = weight.clone()
    optimizer = Muon([weight], **{"lr": 0.1, "betas": (0.7, 0.99)} | settings)
    for seed in range(step_count):
        weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        optimizer.step()
    return weight


def test_muon_preserves_weight_scale():
    weight = torch.randn(8, 30, generator=torch.Generator().manual_seed(9)) / 50
    torch.testing.assert_close(apply_muon_steps(weight, lr=1e-9), weight)
    torch.testing.assert_close(
        apply_muon_steps(100 * weight, 5), 100 * apply_muon_steps(weight, 5), atol=1e-4, rtol=0
    )
    assert 0.9 < apply_muon_steps(weight, 200).norm() / weight.norm() < 1.1
    assert apply_muon_steps(0 * weight, 20).norm() > 1


def test_muon_decays_weights_but_not_biases():
    network = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    parameters, before = dict(network.named_parameters()), copy.deepcopy(network.state_dict())
    config = Optimizer(name="muon", lr=0.1, adam_lr=0.01, weight_decay=0.5)
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    build_optimizer(
        config, parameters, {"1.weight", "1.bias"}, {"0.weight"}, OptimizerOptions()
    ).step()
    factors = [float((parameters[name].detach() / before[name]).mean()) for name in parameters]
    assert factors == pytest.approx([0.95, 1, 0.995, 1])


@pytest.mark.parametrize(
    ("settings", "world_size", "expected"),
    [
        ({"batch_size": 62}, 2, True),
        ({}, 2, False),
        ({"sync_batch_norm": True}, 2, True),
        ({"sync_batch_norm": False}, 64, False),
        ({"batch_size": 2}, 1, False),
    ],
)
def test_sync_batch_norm_selection_preserves_output(settings, world_size, expected):
    network, images = timm.create_model("test_efficientnet").eval(), torch.rand(1, 3, 32, 32)
    before = network(images)
    network = convert_batch_norm(network, Config(**settings), world_size, on_gpu=True).eval()
    assert any(isinstance(layer, nn.SyncBatchNorm) for layer in network.modules()) == expected
    assert torch.equal(network(images), before)


def test_ema_preserves_infinite_buffer():
    network = nn.Linear(1, 1)
    network.register_buffer("mask", torch.tensor(-torch.inf))
    (ema := EMA(network, 0.9)).update(torch.tensor(5))
    assert ema.model.mask == -torch.inf


@pytest.mark.parametrize(
    ("views", "mirror", "expected"),
    [
        (True, False, [7, 11, 13, 14]),  # Mean of 5 views: each pixel and its 2 neighbors.
        (False, True, [7.5, 7.5, 30, 30]),
        (True, True, [9, 9, 13.5, 13.5]),
    ],
)
def test_views_and_mirror_are_averaged(views, mirror, expected):
    model = Classifier(nn.Identity(), nn.Flatten(), views, mirror).eval()
    assert model(torch.tensor([[[[5.0, 10], [20, 40]]]]))[0].tolist() == pytest.approx(expected)
