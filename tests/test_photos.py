"""`data.prepare=crop`, pretrained models by name, and the order of large data sets."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import create_run_loader, load_config, make_color_images
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms import RandomResizedCrop

import digits
from digits.checkpoint.file import open_model
from digits.checkpoint.run_data import create_training_loader
from digits.data import sampling
from digits.data.decoding import decode_sample
from digits.data.labels import match_labels
from digits.data.sources.catalog import read_source
from digits.distributed.ranks import Ranks
from digits.errors import UserError
from digits.images.cropping import RandomCrop
from digits.images.prepare import prepare
from digits.images.spec import InputSpec
from digits.models import timm_models

MODEL = "test_resnet.r160_in1k"


def make_photo(height, width, seed=0):
    coarse = np.random.RandomState(seed).randint(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture
def pretrained_network(monkeypatch, tmp_path):
    """A timm model with random weights, which stand for those on Hugging Face."""
    torch.manual_seed(0)
    network = timm.create_model(MODEL, zero_init_last=False).eval()
    torch.nn.init.normal_(network.fc.weight)
    save_file(network.state_dict(), path := tmp_path / "weights.safetensors")
    monkeypatch.setattr(timm_models, "find_weights_file", lambda *_: path)
    return network


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("size", "crop_pct"), [((32, 32), 0.875), ((24, 40), 0.95), ((31, 31), 1.15)]
)
def test_center_crop_equals_timm(mode, size, crop_pct):
    options = {"crop_pct": crop_pct, "crop_mode": mode, "interpolation": "bicubic"}
    options |= {"mean": (0.2, 0.5, 0.7), "std": (1, 1, 1)}
    spec = InputSpec(prepare="crop", channels=3, height=size[0], width=size[1], **options)
    transform = timm.data.create_transform((3, *size), normalize=False, **options)
    for photo_size in (375, 500), (333, 61), (17, 20):
        photo = make_photo(*photo_size)
        np.testing.assert_array_equal(prepare(photo, spec=spec)[0].planes, transform(photo))


@pytest.mark.parametrize("shape", [(375, 500), (60, 500)])
def test_random_windows_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    image, crop = torch.empty(1, *shape), RandomCrop((32, 32), 0.08)
    expected = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    windows = (crop.choose_window(*shape, d) for d in np.random.RandomState(0).rand(3000, 22))
    actual = [(y.start, x.start, y.stop - y.start, x.stop - x.start) for y, x in windows]
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(actual, 0), statistic(expected, 0), 0.05, 1.5)


def test_pretrained_name_gives_timms_probabilities(pretrained_network, run_evaluate):
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(pretrained_network)
    )
    make_photo(1500, 2100).save("large.jpg")
    with torch.no_grad():
        expected = pretrained_network(transform(Image.open("large.jpg"))[None])[0].softmax(0)
    model = digits.load(f"timm/{MODEL}")
    np.testing.assert_allclose(
        model.predict("large.jpg").digits[0].probabilities, expected, atol=1e-5
    )
    best = int(expected.argmax())
    for name in (model.classes[best].split()[0], "n01440764" if best else "n01443537"):
        Path("val", name).mkdir(parents=True)
        Path("val", name, "a.jpg").hardlink_to("large.jpg")
    assert run_evaluate(f"timm/{MODEL}", "--data", "val")["accuracy"] == 0.5
    names = ["n01440764", "1", "goldfish", "tench, Tinca tinca", "Cardigan, Cardigan Welsh corgi"]
    assert match_labels([*names, "cardigan", "unicorn"], model.classes) == [
        0,
        1,
        1,
        0,
        264,
        474,
        None,
    ]
    with pytest.raises(UserError, match="add --data"):
        model.evaluate()


@pytest.mark.slow
def test_pretrained_model_crops_by_default(pretrained_network, run_train, run_evaluate):
    for index, path in enumerate(make_color_images(30).save("data", suffix="jpg")):
        make_photo(150, 200, index).save(path)
    overrides = ["data.source=data", f"model.name=timm/{MODEL}", "data.train_size=64", "epochs=1"]
    run = run_train(*overrides, report=True)
    metadata = open_model(run.path).metadata
    spec, loader = metadata.input_spec, create_run_loader(metadata)
    assert (spec.prepare, spec.size, spec.crop_pct) == ("crop", (160, 160), 0.95)
    assert run.read_config()["augment"]["resized_crop"] == metadata.data.crop.min_area == 0.08
    assert loader[0].images.shape[1:] == (3, 64, 64)
    first, again, other = (loader.dataset.read(np.arange(5), seed)[0] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any((1, 2, 3)).all()
    assert run_evaluate(run.path)["loss"] == pytest.approx(run.read_summary()["test_loss"])


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("scale", [1, 6])
def test_training_crops_are_upright_and_unstretched(run_train, suffix, scale):
    exif = Image.Exif()
    exif[274] = 6
    for index, path in enumerate(make_color_images(12).save("data", suffix=suffix)):
        make_photo(40 * scale, 60 * scale, index).save(path, exif=exif if index % 2 else b"")
    overrides = ["data.prepare=crop", "data.size=40", "augment.resized_crop=0", "stop_at_step=0"]
    metadata = open_model(run_train("data.source=data", *overrides).path).metadata
    dataset = create_run_loader(metadata).dataset
    for pixels, row in zip(dataset.read(np.arange(len(dataset)))[0], dataset.rows, strict=True):
        [expected] = prepare(dataset.source.paths[row], spec=metadata.input_spec)
        assert np.abs(pixels - expected.planes.astype(float)).mean() < 5


def test_large_order_keeps_each_run_on_one_rank():
    count = 2 * sampling.WINDOW_SIZE + 1001
    sampler = sampling.StepSampler(count, 1024, 0, 3, 8, in_runs=True)
    order = sampler.compute_order(0)
    assert (np.sort(order) == np.arange(count)).all()
    assert (order != sampler.compute_order(1)).mean() > 0.99
    own = np.sort(sampler.select_indices(order, range(sampling.WINDOW_SIZE // 1024)), None)
    assert (np.diff(own) == 1).mean() > 0.85
    # With a sorted source of 1,000 classes, independent draws would give about 640.
    assert len(np.unique(order[:1024] * 1000 // count)) > 550


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_mixed_batches_do_not_depend_on_the_world_size(run_train, world_size):
    make_color_images(33).save("data")
    overrides = [
        "data.prepare=crop",
        "data.size=8",
        "batch_size=12",
        "augment={mixup: 1, flip: yes}",
    ]
    metadata = open_model(run_train("data.source=data", *overrides, "stop_at_step=0").path).metadata
    whole, ranks = create_run_loader(metadata), Ranks()
    ranks.rank, ranks.world_size = 1, world_size
    part = create_training_loader(metadata, whole.dataset, torch.device("cpu"), ranks)
    for step in range(4):
        for name in ("images", "mixed_labels", "mix"):
            expected = getattr(whole[step], name)[1::world_size]
            torch.testing.assert_close(getattr(part[step], name), expected)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["imagenet", "finetune-vit"])
def test_large_recipes_train(run_train, recipe):
    make_color_images(12).save("data")
    overrides = [
        "data.source=data",
        "data.size=32",
        "batch_size=4",
        "epochs=1",
        "model.weights=none",
    ]
    if recipe == "imagenet":
        overrides += ["data.train_size=24", "model.name=timm/test_resnet", "model.size=none"]
    else:
        overrides += ["model.name=timm/test_vit", "model.size=32"]
    assert run_train(*overrides, config=recipe).read_summary()["finished"]
    assert timm.get_pretrained_cfg(load_config(recipe, overrides[:1]).model.name[5:]).hf_hub_id


def test_content_key_does_not_depend_on_the_preparation():
    Path("data/a").mkdir(parents=True)
    make_photo(1200, 2000).save("data/a/large.jpg")
    [source] = read_source("data").values()
    crop, resize = (
        decode_sample(source, 0, InputSpec(prepare=name)) for name in ("crop", "resize")
    )
    assert crop.key == resize.key
