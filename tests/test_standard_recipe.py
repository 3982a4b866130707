"""The standard recipe's augmentations, loss, optimizer groups and schedule, against timm's."""

import numpy as np
import pytest
import timm
import torch
from helpers import assert_runs_identical, load_config, load_tensors, make_color_images
from PIL import Image
from timm.data import auto_augment
from timm.data.mixup import cutmix_bbox_and_lam, mixup_target
from timm.loss import BinaryCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torchvision.transforms import RandomErasing

from digits.data.batch import Batch
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.optim.optimizers import OptimizerOptions, build_optimizer
from digits.optim.schedules import Schedule
from digits.tasks.classification import Classification
from digits.tasks.criterion import Criterion
from digits.transforms.base import EpochSeeds, TransformContext, TransformState
from digits.transforms.mixup import Mixer
from digits.transforms.pipeline import TransformPipeline
from digits.transforms.rand_augment import RandAugment

CPU, SIZE = torch.device("cpu"), (40, 56)
SPEC = InputSpec(prepare="resize", channels=3, height=SIZE[0], width=SIZE[1])
CONTEXT, SEEDS = TransformContext(SPEC, "abc", CPU), EpochSeeds(*torch.arange(5))
OPERATIONS = [
    *("AutoContrast", "Equalize", "Invert", "PosterizeIncreasing", "SolarizeIncreasing"),
    *("SolarizeAdd", "ColorIncreasing", "ContrastIncreasing", "BrightnessIncreasing"),
    *("SharpnessIncreasing", "Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
]


def apply_pipeline(augment, images):
    pipeline = TransformPipeline(load_config("mlp", {"augment": augment}).augment, CONTEXT)
    draws = torch.rand(len(images), pipeline.draw_count, generator=torch.manual_seed(0))
    indices = torch.arange(len(images))
    return pipeline(images.clone(), indices, indices, SEEDS, draws).images


@pytest.mark.parametrize("magnitude", [3, -9])
@pytest.mark.parametrize("name", OPERATIONS)
def test_rand_augment_operation_matches_timm(monkeypatch, name, magnitude):
    assert sorted(OPERATIONS) == sorted(auto_augment._RAND_INCREASING_TRANSFORMS)
    noise = np.random.default_rng(0).integers(30, 220, (10, 14, 3), np.uint8)
    image = Image.fromarray(noise).resize(SIZE[::-1], Image.Resampling.BILINEAR)
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: value * np.sign(magnitude))
    settings = {"img_mean": (128,) * 3, "interpolation": Image.Resampling.BILINEAR}
    expected = np.array(auto_augment.AugmentOp(name, 1, abs(magnitude), settings)(image), float)
    original = torch.tensor(np.array(image)).permute(2, 0, 1) / 255
    images, operation = torch.stack([original] * 2), torch.tensor([OPERATIONS.index(name), -1])
    RandAugment(9, CONTEXT).apply_operations(images, operation, torch.full((2,), magnitude / 10))
    errors = abs(images[0].permute(1, 2, 0).numpy() * 255 - expected)
    assert np.quantile(errors, 0.95) < 2  # Pillow does not blend an image's edge with the fill.
    assert torch.equal(images[1], original) and not torch.equal(images[0], original)


def test_rand_augment_leaves_a_quarter_of_the_images():
    images = torch.rand(1000, 3, *SIZE, generator=torch.manual_seed(1)) * 0.8
    augmented = apply_pipeline({"rand_augment": 9}, images)
    assert 0.21 < (augmented == images).flatten(1).all(1).float().mean() < 0.29
    assert augmented.min() >= -1e-6 and augmented.max() <= 1 + 1e-6


def test_erased_areas_match_torchvision():
    images = torch.ones(2000, 3, *SIZE)
    erase = RandomErasing(0.25, value=0.5)
    actual, expected = (
        (each == 0.5).float().mean((1, 2, 3))
        for each in (apply_pipeline({"erase": 0.25}, images), torch.stack([*map(erase, images)]))
    )
    assert (actual > 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert abs(actual[actual > 0].mean() - expected[expected > 0].mean()) < 0.015


@pytest.mark.parametrize("mixup", [0, 0.4])
def test_cutmix_weights_match_the_pixels_and_timm(mixup):
    count, augment = 3000, load_config("mlp", {"augment": {"cutmix": 1, "mixup": mixup}}).augment
    images = torch.cat([torch.ones(count, 1, *SIZE), torch.zeros(count, 1, *SIZE)])
    state = TransformState(images, indices := torch.arange(2 * count), indices, SEEDS, None)
    Mixer(augment, CONTEXT)(state, lambda values: values.tensor_split(2))
    assert torch.allclose(state.images.mean((1, 2, 3)), state.mix, atol=1e-5)
    is_cut = ((state.images == 0) | (state.images == 1)).flatten(1).all(1)
    assert is_cut.float().mean() == pytest.approx(0.5 if mixup else 1, abs=0.04)
    np.random.seed(0)
    expected = [cutmix_bbox_and_lam(SIZE, weight)[1] for weight in np.linspace(0, 1, count)]
    assert state.mix[is_cut].mean() == pytest.approx(np.mean(expected), abs=0.02)


@pytest.mark.parametrize(("smoothing", "threshold"), [(0.1, 0), (0, 0.2)])
def test_bce_matches_timm(smoothing, threshold):
    overrides = {
        "loss.name": "bce",
        "label_smoothing": smoothing,
        "loss.target_threshold": threshold,
    }
    criterion = Criterion(Classification([*"abc"]), load_config("mlp", overrides), None, CPU)
    outputs, labels = torch.randn(4, 3, generator=torch.manual_seed(0)), torch.tensor([0, 1, 1, 2])
    losses = criterion(outputs, Batch(None, labels, 4, labels.flip(0), torch.full((4,), 0.7)))
    reference = BinaryCrossEntropy(target_threshold=threshold or None)
    assert losses.mean() == pytest.approx(
        reference(outputs, mixup_target(labels, 3, 0.7, smoothing))
    )


@pytest.mark.parametrize("layer_decay", [1, 0.75])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_optimizer_groups_match_timm(name, layer_decay):
    network = timm.create_model("test_vit")
    overrides = {"name": name, "lr": 0.1, "weight_decay": 0.05, "layer_decay": layer_decay}
    config = load_config(
        "mlp", {"optimizer": overrides | ({"nesterov": True} if name == "sgd" else {})}
    )
    named, options = dict(network.named_parameters()), OptimizerOptions(network=network)
    actual, expected = (
        {
            parameter: (g["lr"] * g.get("lr_scale", 1), g["weight_decay"], g.get("nesterov"))
            for g in optimizer.param_groups
            for parameter in g["params"]
        }
        for optimizer in (
            build_optimizer(config.optimizer, named, (), (), options),
            create_optimizer_v2(network, name, 0.1, 0.05, layer_decay=layer_decay % 1 or None),
        )
    )
    assert [actual[each] for each in named.values()] == [expected[each] for each in named.values()]
    assert actual[network.pos_embed][1] == 0 and actual[network.head.weight][:2] == (0.1, 0.05)


def test_schedule_matches_timm_after_its_warmup():
    overrides = {"schedule": {"name": "cosine", "warmup_steps": 5, "min_lr": 0.01}}
    first, second = (torch.optim.SGD([torch.zeros(1)], 0.05) for _ in range(2))
    schedule = Schedule(
        load_config("mlp", overrides).schedule, None, first, range(40), 1, 0.05, False
    )
    reference = CosineLRScheduler(second, 35, 0.01, warmup_t=5, warmup_prefix=True)
    expected = [0.01, 0.02, 0.03, 0.04, 0.05, *(reference._get_lr(n)[0] for n in range(5, 40))]
    assert [0.05 * schedule.compute_factor(n) for n in range(40)] == pytest.approx(expected)


@pytest.mark.slow
def test_whole_recipe_learns_and_resumes_exactly(run_train):
    make_color_images(400).save("photos")
    overrides = [
        *("data.source=photos", "model.name=test_resnet", "model.weights=none", "epochs=8"),
        *("augment={rand_augment: 3, erase: 0.25, mixup: 0.1, cutmix: 1}", "loss.name=bce"),
        *("optimizer.lr=0.01", "optimizer.layer_decay=0.9", "schedule.warmup_steps=3"),
        *("schedule.min_lr=0.001", "data.size=32", "model.size=32"),
    ]
    whole = run_train(*overrides, config="transfer", name="whole")
    run_train(*overrides, "stop_at_step=13", config="transfer")
    assert_runs_identical(run_train(*overrides, config="transfer"), whole)
    assert whole.read_summary()["test_accuracy"] > 0.8


def test_captured_nesterov_step_matches_eager(run_train):
    overrides = "epochs=1", "optimizer.nesterov=yes", "optimizer.weight_decay=0.1", "loss.name=bce"
    captured, eager = (load_tensors(run_train(*overrides, f"capture={n}", name=n)) for n in "10")
    torch.testing.assert_close(captured, eager, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.layer_decay=0.5"], "needs a timm model"),
        (["optimizer.name=adam", "optimizer.nesterov=yes"], "does nothing"),
        (["schedule.min_lr=0.01"], "does nothing"),
        (["schedule.name=cosine", "schedule.min_lr=1"], "above the peak"),
        (
            ["schedule.name=cosine", "schedule.min_lr=0.01", "optimizer.name=torch.optim:Adam"],
            "above",
        ),
        (["schedule.warmup_steps=500"], "more than the 55 steps"),
        (
            ["stages=[{epochs: 1}, {optimizer: {layer_decay: 0.5}}]", "stop_at_step=0"],
            "a timm model",
        ),
        (["loss.target_threshold=0.2"], "does nothing"),
        (["loss.name=bce", "model.task=multilabel"], "is not for"),
    ],
)
def test_inapplicable_key_is_refused(run_train, overrides, message):
    with pytest.raises(UserError, match=message):
        run_train(*overrides)
