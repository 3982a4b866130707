"""Choosing a new run's input spec from its training images."""

from typing import Any

import numpy as np

from digits.config.schema import Data
from digits.data.datasets import ImageDataset
from digits.errors import UserError
from digits.images.high_depth import covers_window
from digits.images.migrations import upgrade_spec
from digits.images.spec import MNIST_SIZE, InputSpec
from digits.registry import PREPROCESSORS
from digits.transforms.preprocessing import ImageSample

MAX_MEASURED_VALUES = 1 << 23
MAX_KEPT_SIDE = 128  # Image files that all have one size keep it, up to this side.


def choose_spec(sample: ImageSample, config: Data, max_side: int) -> InputSpec:
    """Images of mixed or large sizes are reduced to `max_side`."""
    ink, shapes = PREPROCESSORS.load("ink"), {image.shape for image in sample.images}
    is_colour = any(map(_has_colour, sample.images))
    # An array of photos of paper would need a search for ink, which only `ink` asks for.
    may_be_ink = not (sample.is_framed and is_colour and len(shapes) == 1)
    detects_ink = config.prepare == "auto" and config.channels != "colour" and may_be_ink
    if config.prepare == "ink" or (detects_ink and ink.is_suitable(sample)):
        if config.channels == "colour":
            raise UserError(
                "data.channels=colour does nothing with data.prepare=ink, which is grey"
            )
        framing = ink.measure_framing(sample, keeps_size=config.prepare == "auto")
        height, width = config.size or framing.get("native_size", MNIST_SIZE)
        return InputSpec(
            height=height, width=width, pixel_max=sample.pixel_max, window=sample.window, **framing
        )
    height, width = config.size or _choose_size(sample, max_side)
    if config.channels == "auto":
        is_colour = is_colour or (sample.is_framed and any(shape[2] == 3 for shape in shapes))
    else:
        is_colour = config.channels == "colour"
    return InputSpec(
        prepare="resize",
        channels=3 if is_colour else 1,
        height=height,
        width=width,
        pixel_max=sample.pixel_max,
        window=sample.window,
    )


def are_thumbnails(sample: ImageSample) -> bool:
    """Small squares of one size have been cropped already."""
    (height, width), *others = {image.shape[:2] for image in sample.images}
    return not others and height == width <= MAX_KEPT_SIDE


def keep_resolution(spec: InputSpec, sample: ImageSample, side: int) -> InputSpec:
    """For a model that resizes to `side`: do not reduce the images below that first."""
    native_size = np.median([image.shape[:2] for image in sample.images], 0).astype(int)
    height, width = np.maximum(spec.size, np.minimum(native_size, side)).tolist()
    return spec.model_copy(update={"height": height, "width": width})


def adapt_spec(
    spec: InputSpec, sample: ImageSample, config: Data, has_new_classes: bool
) -> InputSpec:
    """The spec of a trained model, for fine-tuning it on other data."""
    prepare = spec.prepare if config.prepare == "auto" else config.prepare
    is_colour = sum(map(_has_colour, sample.images)) > len(sample.images) / 2
    if config.channels not in ("auto", "colour" if spec.channels == 3 else "grey"):
        raise UserError(f"data.channels={config.channels} does not fit init_from's model: {spec}")
    # If the classes are the model's own, the images are assumed to be of the same kind too.
    if config.prepare == "auto" and has_new_classes:
        prepare = prepare if PREPROCESSORS.load(prepare).is_suitable(sample) else "resize"
    if (
        prepare in ("resize", "crop")
        and spec.channels == 1
        and is_colour
        and config.channels == "auto"
    ):
        raise UserError(
            f"init_from's model takes grey images, and {config.source} has colour: "
            "add data.channels=grey to drop it, or use --config transfer"
        )
    changes: dict[str, Any] = {"prepare": prepare, "source_size": None}
    if not (spec.window and sample.window and covers_window(spec.window, sample.window)):
        changes["window"] = sample.window
    if sample.is_framed or sample.pixel_max > 255:
        changes |= {"pixel_max": sample.pixel_max, "dark_on_light": False}
    changes |= PREPROCESSORS.load(prepare).measure_framing(sample, config.prepare == "auto")
    if config.size:
        changes["height"], changes["width"] = config.size
    return upgrade_spec(spec).model_copy(update=changes)


def measure_statistics(dataset: ImageDataset) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, over a sample of the images."""
    count = min(len(dataset), max(64, MAX_MEASURED_VALUES // int(np.prod(dataset.shape))), 2000)
    indices = np.sort(np.random.default_rng(0).choice(len(dataset), count, replace=False))
    planes = dataset.read(indices)[0].swapaxes(0, 1)
    counts = np.array([np.bincount(plane.ravel(), minlength=256) for plane in planes])
    levels = np.arange(256) / 255
    frequencies = counts / counts.sum(1, keepdims=True)
    mean = frequencies @ levels
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(1)).clip(0.01)
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


def _has_colour(image: np.ndarray) -> bool:
    """JPEG can leave a faint tint in a grey image, so small differences are ignored."""
    return image.shape[2] == 3 and bool(np.abs(np.diff(image.astype(np.int16))).max() > 4)


def _choose_size(sample: ImageSample, max_side: int) -> list[int]:
    sizes = [image.shape[:2] for image in sample.images]
    size, limit = np.median(sizes, 0), 1024 if sample.is_framed else max(MAX_KEPT_SIDE, max_side)
    if len(set(sizes)) > 1 or size.max() > limit:
        size = size * min(1, max_side / size.max())
    return [max(1, round(side)) for side in size]
