"""Pretrained weights, heads, optimizer groups and memory layouts of timm's and users' models."""

import copy

import numpy as np
import pytest
import timm
import torch
from helpers import load_config, make_color_images
from torch import nn

import digits
from digits.checkpoint.file import open_model
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.models import build_model
from digits.models.parameters import find_matrix_names
from digits.speed.layers import optimize_layers

SPEC = InputSpec(prepare="resize", channels=3, height=64, width=64)


def build_timm_model(name, weights="none", reads_weights=True, *overrides):
    config = load_config("mlp", [f"model.name=timm/{name}", f"model.weights={weights}", *overrides])
    return build_model(config.model, SPEC, 3, reads_weights)


@pytest.mark.parametrize("prefix", ["", "model.", "module.backbone."])
def test_weights_load_under_a_wrapper_prefix(prefix):
    state = timm.create_model("test_resnet", num_classes=7).state_dict()
    wrapped = {prefix + name: value for name, value in state.items()}
    torch.save({"state_dict": wrapped, "epoch": 3}, "weights.pt")
    loaded = build_timm_model("test_resnet", "weights.pt").network.state_dict()
    assert all(torch.equal(loaded[n], value) for n, value in state.items() if n[:3] != "fc.")


@pytest.mark.parametrize(
    ("name", "other"), [("test_resnet", "test_convnext"), ("resnet10t", "resnet18d")]
)
def test_weights_of_another_architecture_are_refused(name, other):
    torch.save(timm.create_model(other).state_dict(), "weights.pt")
    with pytest.raises(UserError, match=r"model\.weights=weights\.pt (and|does not fit)"):
        build_timm_model(name, "weights.pt", True, "model.args.drop_rate=0.1")


def test_reloaded_model_has_the_pretrained_architecture():
    torch.save(timm.create_model("fbnetc_100").state_dict(), "weights.pt")
    models = (build_timm_model("fbnetc_100", "weights.pt", reads) for reads in (True, False))
    assert [model.network.bn1.eps for model in models] == [1e-3, 1e-3]


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body, self.norm = nn.Linear(8, 3), nn.Linear(192, 8), nn.LayerNorm(8)
        self.token, self.scale = nn.Parameter(torch.ones(1, 1, 8)), nn.Parameter(torch.ones(8, 1))

    def forward(self, images):
        features = self.body(images.flatten(1)) * self.scale.T + self.token[0]
        return self.head(self.norm(features)).to(self.body.weight.dtype)


def test_head_is_the_last_layer_that_runs():
    network, colors = HeadFirst(), make_color_images(30, size=(8, 8))
    before = copy.deepcopy(network.state_dict())
    overrides = {"epochs": 1, "stages": [{"freeze": "body"}]}
    digits.train("mlp", overrides, model=network, data=(colors.pixels, colors.labels))
    changed = {n for n, value in network.state_dict().items() if not torch.equal(value, before[n])}
    assert changed == {"head.weight", "head.bias"}


@pytest.mark.slow
def test_muon_takes_only_weight_matrices():
    assert find_matrix_names(HeadFirst()) == {"head.weight", "body.weight"}
    names = find_matrix_names(timm.create_model("test_vit", init_values=1e-5))
    assert "blocks.0.attn.qkv.weight" in names and not names & {"cls_token", "pos_embed"}
    colors = make_color_images(30, size=(8, 8))
    overrides = {"epochs": 9, "optimizer.name": "muon"}
    result = digits.train("mlp", overrides, model=HeadFirst(), data=(colors.pixels, colors.labels))
    state = open_model(result.path).state["optimizer"]["state"]
    assert [name for name in state if "norm" in state[name]] == ["body.weight"]


def test_fixed_size_model_gets_full_resolution_under_transfer(run_train):
    make_color_images(30, size=(200, 300)).save("photos")
    overrides = [
        "data.source=photos",
        "model.name=test_vit",
        "model.weights=none",
        "stop_at_step=0",
    ]
    assert open_model(run_train(*overrides, config="transfer").path).metadata.input_spec.size == (
        160,
        160,
    )


class RateRecorder:
    def on_train_start(self, trainer):
        np.save("rates.npy", [group["lr"] for group in trainer.optimizer.param_groups])


def test_layer_decay_scales_the_rates(run_train):
    run_train(
        *("model.name=test_vit", "model.weights=none", "model.size=32", "stop_at_step=1"),
        *("optimizer.name=timm.optim:create_optimizer_v2", "optimizer.lr=0.1"),
        *("optimizer.args={opt: adamw, layer_decay: 0.5}", f"callbacks={__name__}:RateRecorder"),
    )
    rates = np.unique(np.load("rates.npy"))
    assert len(rates) > 4 and rates == pytest.approx(0.1 * 0.5 ** np.arange(len(rates))[::-1])


FAMILIES = [
    *("repvgg_a0", "mobileone_s0", "regnetx_002", "resnet10t", "mobilenetv3_small_050"),
    *("efficientnet_lite0", "ghostnet_050", "densenet121", "convnext_atto", "dla34"),
    *("test_nfnet", "xception41", "tf_mixnet_s", "edgenext_xx_small", "repghostnet_050"),
]


@pytest.mark.slow_except("regnetx_002")
@pytest.mark.parametrize("name", FAMILIES)
def test_optimized_layout_has_the_plain_gradients(name):
    config = load_config("mlp", [f"model.name=timm/{name}", "model.weights=none"])
    # In evaluation mode, batch norm does not amplify the rounding errors.
    plain = build_model(config.model, SPEC, 3).network.eval()
    optimize_layers(optimized := copy.deepcopy(plain), config)
    images = torch.rand(4, *SPEC.shape, generator=torch.Generator().manual_seed(0))
    for network in plain, optimized:
        network(images).square().sum().backward()
    for expected, actual in zip(plain.parameters(), optimized.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() <= 0.05 * expected.grad.norm() + 1e-9


@pytest.mark.slow
def test_fp32_precision_setting_is_restored():
    colors, backends = make_color_images(30), torch.backends
    before = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
    backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    try:
        digits.train("mlp", {"epochs": 1}, data=(colors.pixels, colors.labels))
        after = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
        assert after == ("tf32", "ieee")
    finally:
        backends.cudnn.allow_tf32 = True
        backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision = before
