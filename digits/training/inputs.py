"""How a new run's images become its model's input, given the data, the model and the settings."""

from digits.checkpoint.file import Checkpoint
from digits.config.schema import Config
from digits.data.datasets import ImageDataset
from digits.data.decoding import sample_images
from digits.data.input_spec import (
    adapt_spec,
    are_thumbnails,
    choose_spec,
    keep_resolution,
    measure_statistics,
)
from digits.data.sources.base import EncodedSource, SourceSplits, get_training_source
from digits.data.sources.python import DatasetSource
from digits.errors import UserError
from digits.images.cropping import DEFAULT_MIN_AREA, RandomCrop
from digits.images.spec import MNIST_STATISTICS, InputSpec
from digits.models.inputs import get_input_requirements
from digits.tasks import Task
from digits.training.request import Request


def choose_input_spec(
    request: Request, config: Config, sources: SourceSplits, task: Task, origin: Checkpoint | None
) -> InputSpec:
    if task.input_spec:
        return task.input_spec
    data, requirements = config.data, get_input_requirements(config.model)
    is_plain = data.prepare in ("auto", "ink") and not data.size and data.channels != "colour"
    if data.source == "mnist" and is_plain and not origin:
        return InputSpec()  # Sampling would find the same, after importing OpenCV.
    source = get_training_source(sources)
    can_crop = isinstance(source, EncodedSource)
    if (
        data.prepare == "crop"
        and not can_crop
        and not request.settings.is_overridden("data.prepare")
    ):
        data = data.model_copy(update={"prepare": "resize"})  # A recipe for photos, on arrays.
    if data.prepare == "crop" and not can_crop:
        raise UserError(
            f"data.prepare=crop needs image files or shards, unlike {source.origin}: "
            "use data.prepare=resize and augment.resized_crop"
        )
    sample, prepare = sample_images(source, task.label_rules), data.prepare
    if origin:
        has_new_classes = not set(task.classes) <= set(origin.metadata.classes)
        spec = adapt_spec(origin.metadata.input_spec, sample, data, has_new_classes)
        if not (config.model.normalize or requirements.statistics):
            spec = spec.model_copy(update={"mean": (), "std": ()})
        if spec.prepare == "crop" and not can_crop:
            spec = spec.model_copy(update={"prepare": "resize"})
    else:
        if prepare == "auto" and not task.detects_ink:
            data = data.model_copy(update={"prepare": "resize"})
        spec = choose_spec(sample, data, requirements.max_side)
        side = requirements.fixed_side if config.model.size == "auto" else config.model.size
        is_size_free = not data.size or request.settings.is_set_before("data.size", "model")
        # A pretrained classifier has seen such crops. Another task's target may depend on them.
        suits_crop = config.model.weights and task.is_crop_invariant and can_crop
        is_photo = not (spec.is_ink or spec.window or are_thumbnails(sample))
        if prepare == "crop" or (prepare == "auto" and suits_crop and is_photo):
            changes = {"height": min(spec.size), "width": min(spec.size), **requirements.crop}
            if isinstance(side, int) and is_size_free:
                changes |= {} if config.model.size == "auto" else {"height": side, "width": side}
            elif data.size:
                changes["height"], changes["width"] = data.size
            if requirements.statistics:  # A border crop is filled with the mean.
                changes["mean"], changes["std"] = requirements.statistics
            spec = spec.model_copy(update=changes | {"prepare": "crop"})
        elif isinstance(side, int) and is_size_free and not spec.is_ink:
            spec = keep_resolution(spec, sample, side)
    if spec.prepare == "crop" and data.crop_pct:
        spec = spec.model_copy(update={"crop_pct": data.crop_pct})
    scored = next(sources[name] for name in ("test", "validation", "train") if name in sources)
    if isinstance(scored, DatasetSource) and spec.prepare == "resize":
        spec = spec.model_copy(update={"source_size": scored.find_item_size()})
    return spec


def plan_random_crop(config: Config, spec: InputSpec) -> RandomCrop | None:
    if spec.prepare != "crop":
        return None
    height, width = config.data.train_size or spec.size
    if (height, width) != spec.size and config.model.kind == "sequential":
        raise UserError("data.train_size cannot differ, as a sequential model takes only one size")
    if (height, width) != spec.size and isinstance(config.model.size, int):
        raise UserError(
            f"data.train_size cannot differ, as this model resizes to {config.model.size}"
        )
    return RandomCrop((height, width), config.augment.resized_crop)


def set_default_crop_area(request: Request, config: Config, spec: InputSpec) -> Config:
    if spec.prepare != "crop" or request.settings.is_set("augment.resized_crop"):
        return config
    augment = config.augment.model_copy(update={"resized_crop": DEFAULT_MIN_AREA})
    return config.model_copy(update={"augment": augment})


def add_statistics(spec: InputSpec, config: Config, train: ImageDataset) -> InputSpec:
    statistics = get_input_requirements(config.model).statistics
    if config.model.normalize:
        statistics = MNIST_STATISTICS if spec.is_ink else measure_statistics(train)
    if not statistics:
        return spec
    return spec.model_copy(update={"mean": statistics[0], "std": statistics[1]})
