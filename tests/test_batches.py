from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as torchvision_functional
from helpers import make_color_images
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from digits.config.schema import Augment, Config, Data
from digits.data.batch import to_model_input
from digits.data.datasets import ImageDataset
from digits.data.loader import LoaderOptions, StepLoader
from digits.data.sampling import StepSampler
from digits.distributed.seeding import draw_uniform
from digits.images.content import hash_images
from digits.images.spec import InputSpec
from digits.transforms.base import EpochSeeds, TransformContext
from digits.transforms.pipeline import TransformPipeline

CPU = torch.device("cpu")
PHOTO_SPEC = InputSpec(prepare="resize", channels=3, height=20, width=36)


class IndexedDataset(ImageDataset):
    """Each image's target is its index."""

    def __init__(self, pixels):
        self.pixels = pixels

    def __len__(self):
        return len(self.pixels)

    shape = property(lambda self: self.pixels.shape[1:])
    targets = property(lambda self: np.arange(len(self)))

    def read(self, indices, seed=0):
        return self.pixels[indices], indices


def create_loader(pixels, config, rank=0, world_size=1, **options):
    pixels = np.zeros((pixels, 1, 28, 28), np.uint8) if isinstance(pixels, int) else pixels
    context = TransformContext(PHOTO_SPEC if pixels.shape[1] == 3 else InputSpec(), [], CPU)
    ranks = SimpleNamespace(rank=rank, world_size=world_size)
    return StepLoader(IndexedDataset(pixels), config, context, ranks, LoaderOptions(**options))


def make_photos(image_count):
    return np.ascontiguousarray(make_color_images(image_count).pixels.transpose(0, 3, 1, 2))


def gather_batch(loaders, step):
    batches = [loader[step] for loader in loaders]
    labels = torch.cat([batch.labels for batch in batches])
    assert all(batch.global_size == len(labels) for batch in batches)
    return sorted(labels.tolist()), torch.cat([batch.images for batch in batches])[labels.argsort()]


def augment_images(pixels, draws=None, spec=PHOTO_SPEC, labels=None, **settings):
    pipeline = TransformPipeline(Augment(**settings), TransformContext(spec, "0123456789", CPU))
    indices, seeds = torch.arange(len(pixels)), EpochSeeds(*torch.zeros(5, dtype=torch.int64))
    uniform = draw_uniform(0, indices, pipeline.draw_count)
    draws = uniform if draws is None else torch.full_like(uniform, draws)
    images = to_model_input(torch.as_tensor(pixels))
    return pipeline(images, labels, indices, seeds, draws).images


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("world_size", [1, 3])
def test_padded_last_batch_masks_padding(world_size, stream):
    config = Config(batch_size=16, augment={"rotate": 10, "mixup": 1}, data={"stream": stream})
    for rank in range(world_size):
        arguments = make_photos(37), config, rank, world_size
        # Garbage collection of an unclosed streaming loader blocks for 5 s per worker.
        with (
            closing(create_loader(*arguments)) as loader,
            closing(create_loader(*arguments, pads_last_batch=True)) as padded_loader,
        ):
            short, full, padded = loader[5], padded_loader[4], padded_loader[5]
        assert padded_loader.has_full_batch and padded.images.shape == full.images.shape
        assert full.mask.all() and (full.global_size, padded.global_size) == (16, 5)
        for field in ("images", "labels", "mixed_labels", "mix"):
            assert torch.equal(getattr(padded, field)[padded.mask], getattr(short, field))


@pytest.mark.slow
@given(st.integers(1, 200), st.integers(1, 80), st.integers(1, 7), st.integers(0, 3))
def test_each_sample_occurs_once_for_any_world_size(sample_count, batch_size, world_size, epoch):
    config, steps_per_epoch = Config(batch_size=batch_size), -(-sample_count // batch_size)
    single_loader = create_loader(sample_count, config)
    loaders = [create_loader(sample_count, config, rank, world_size) for rank in range(world_size)]
    steps = range(epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch)
    batch_indices = [gather_batch(loaders, step)[0] for step in steps]
    assert batch_indices == [gather_batch([single_loader], step)[0] for step in steps]
    assert sorted(np.concatenate(batch_indices)) == list(range(sample_count))


@pytest.mark.slow
@pytest.mark.slow_except("False")
@pytest.mark.parametrize("stream", [False, True])
def test_augmentation_is_independent_of_rank_and_streaming(stream):
    all_augmentations = dict.fromkeys(Augment.model_fields, 0.3) | {
        "flip": True,
        "flip_vertical": True,
    }
    config = Config(augment=all_augmentations | {"crop": 2})
    distributed_config = config.model_copy(update={"data": Data(stream=stream, workers=1)})
    pixels = make_photos(1025)  # The last batch has 1 image, so 2 ranks get empty batches.
    loaders = [create_loader(pixels, distributed_config, rank, 3) for rank in range(3)]
    for step in (200, 3, 16, 17):
        expected = gather_batch([create_loader(pixels, config)], step)
        torch.testing.assert_close(gather_batch(loaders, step)[1], expected[1], atol=1e-4, rtol=0)
    for rank_loader in loaders:
        rank_loader.close()
    # Each step is an epoch.
    rotating_loader = create_loader(make_photos(64), Config(augment={"rotate": 10}))
    assert not torch.allclose(*(gather_batch([rotating_loader], step)[1] for step in (0, 1)))


def test_rank_order_matches_distributed_sampler():
    sampler = StepSampler(100, 9, 5, rank=2, world_size=3)
    reference_sampler = DistributedSampler(range(100), 3, 2, seed=sampler.seed)
    reference_sampler.set_epoch(4)
    # The last index of `reference_sampler` is padding.
    indices = sampler.select_indices(sampler.compute_order(4), range(11))
    assert indices.ravel().tolist() == list(reference_sampler)[:-1]


def test_sample_order_differs_by_seed_and_epoch():
    orders = {
        tuple(create_loader(64, Config(seed=seed))[epoch].labels.tolist())
        for seed in range(3)
        for epoch in range(3)
    }
    assert len(orders) == 9


def test_draw_uniform_matches_splitmix64():
    # SplitMix64's published outputs for state 0, truncated to 24 bits of each 32-bit half.
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    expected = [(output >> shift & 0xFFFFFF) / 2**24 for output in outputs for shift in (0, 32)]
    assert draw_uniform(0, torch.tensor([1, 2]), 2).flatten().tolist() == expected


def test_image_hashes_are_stable_and_unique(mnist):
    keys = hash_images(mnist[0].pixels[..., None])
    assert len(set(keys.tolist())) == 60000 and keys[0] == 0xC0609723203D9413


@pytest.mark.parametrize(
    "name", ["rotate", "scale", "shear", "shift", "elastic", "thickness", "flourish"]
)
def test_augmentation_changes_are_bounded(mnist, name):
    pixels, labels = (torch.from_numpy(array[:200]) for array in (mnist[0].pixels, mnist[0].labels))
    strength = {"rotate": 10, "shift": 1, "elastic": 1}.get(name, 0.2)
    images = augment_images(pixels[:, None], spec=InputSpec(), labels=labels, **{name: strength})
    change = (images[:, 0] - pixels / 255).abs().mean((1, 2))
    assert 0.0005 < change.mean() < 0.08 and images.min() >= 0 and images.max() <= 1.0001
    if name == "flourish":
        assert set(labels[change > 1e-4].tolist()) == {1, 6, 7, 9}


def test_flip_alternates_between_epochs():
    pixels = make_photos(64)
    flipping_loader = create_loader(pixels, Config(augment={"flip": True}))
    originals = torch.from_numpy(pixels) / 255
    first, second = (gather_batch([flipping_loader], epoch)[1] for epoch in (0, 1))
    torch.testing.assert_close(first, second.flip(3), atol=1e-4, rtol=0)
    assert 20 < ((first - originals).abs().amax((1, 2, 3)) < 1e-4).sum() < 44


def test_crop_uses_integer_offsets_and_reflection():
    pixels = make_photos(300)
    padded = torch.from_numpy(np.pad(pixels, [(0, 0), (0, 0), (2, 2), (2, 2)], "symmetric")) / 255
    windows = padded.unfold(2, 20, 1).unfold(3, 36, 1)
    errors = (windows - augment_images(pixels, crop=2)[:, :, None, None]).abs().amax((1, 4, 5))
    min_errors, window_indices = errors.flatten(1).min(1)
    assert min_errors.max() < 1e-4 and set(window_indices.tolist()) == set(range(25))


def test_resized_crop_respects_bounds_and_area_fraction():
    rows, columns = np.indices((20, 36))
    ramps = np.stack([rows * 12, columns * 7, rows]).astype(np.uint8)[None].repeat(500, 0)
    images = augment_images(ramps, resized_crop=0.4)
    row_gradients, column_gradients = images[:, 0].diff(dim=1), images[:, 1].diff(dim=2)
    areas = row_gradients[:, 10, 0] * column_gradients[:, 0, 18] * 255**2 / (12 * 7)
    # Reflected padding would have negative gradients.
    assert min(row_gradients.min(), column_gradients.min()) > -1e-4
    assert 0.39 < areas.min() < 0.42 and 0.95 < areas.max() < 1.01


def test_rotation_preserves_angles_in_non_square_image():
    pixels = make_photos(2)
    rotated = augment_images(pixels, draws=1.0, rotate=90)[..., 8:28]
    torch.testing.assert_close(
        rotated, torch.from_numpy(pixels)[..., 8:28].rot90(1, (2, 3)) / 255, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_color_jitter_matches_torchvision(name):
    expected = getattr(torchvision_functional, f"adjust_{name}")(
        torch.from_numpy(make_photos(3)) / 255, 1.3
    )
    torch.testing.assert_close(
        augment_images(make_photos(3), 1.0, **{name: 0.3}), expected, atol=1e-3, rtol=0
    )


def test_hue_shift_of_one_third_permutes_channels():
    expected = torch.from_numpy(make_photos(3)).roll(1, 1) / 255
    torch.testing.assert_close(
        augment_images(make_photos(3), 1.0, hue=1 / 3), expected, atol=1e-5, rtol=0
    )


def test_mixup_weights_follow_beta_distribution():
    pixels = make_photos(2000)
    batch = create_loader(pixels, Config(batch_size=2000, augment={"mixup": 1}))[0]
    originals, mix = torch.from_numpy(pixels) / 255, batch.mix.view(-1, 1, 1, 1)
    torch.testing.assert_close(
        batch.images, mix * originals[batch.labels] + (1 - mix) * originals[batch.mixed_labels]
    )
    # Beta(1, 1) is uniform, and the primary image has the larger weight.
    assert batch.mix.quantile(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx(
        [0.5, 0.75, 1], abs=0.02
    )
    assert len(set(batch.mixed_labels.tolist())) > 1100
