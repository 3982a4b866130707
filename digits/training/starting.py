"""Step 0 of a new run. Every `auto` setting is resolved here, once."""

import math
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from digits import __version__
from digits.checkpoint.file import open_model
from digits.checkpoint.metadata import CheckpointMetadata, DataRecord
from digits.checkpoint.run_data import get_trained_keys, load_run_splits
from digits.checkpoint.run_directory import RESERVED_SCORE_NAMES
from digits.config.plugins import hash_plugin_sources
from digits.config.schema import Config, Optimizer
from digits.data.batch import to_model_input
from digits.data.checks import check_source
from digits.data.datasets import ImageDataset
from digits.data.loading import GeneratedSource
from digits.data.sources.base import SourceSplits, get_training_source
from digits.data.sources.catalog import get_public_name
from digits.data.split_rules import SplitRule, plan_split
from digits.data.splits import Splits, collect_keys
from digits.distributed.context import DistributedContext
from digits.distributed.seeding import preserve_generators, seed_generators
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.models import Classifier, build_model
from digits.models.inputs import get_input_requirements
from digits.models.whitening import initialize_whitening
from digits.optim.optimizers import get_default_rate
from digits.optim.plan import Plan
from digits.registry import TRANSFORMS
from digits.tasks import Task, get_task_class
from digits.tasks.criterion import check_per_sample, needs_calibration, supports_label_smoothing
from digits.terminal import log_warning
from digits.training import finetuning
from digits.training.checks import check_stages, probe_monitor
from digits.training.distillation import Teacher, load_teacher
from digits.training.inputs import (
    add_statistics,
    choose_input_spec,
    plan_random_crop,
    set_default_crop_area,
)
from digits.training.pruning import is_trial_directory
from digits.training.request import Request, replace_data
from digits.training.source_sharing import read_shared_sources
from digits.transforms.base import TransformContext

MAX_WHITENING_VALUES = 2 << 20  # Of the images from which a whitening layer is estimated.


@dataclass(frozen=True)
class InitialState:
    metadata: CheckpointMetadata
    task: Task
    splits: Splits
    model: Classifier
    score_names: list[str]  # `loss`, and the task's training scores.
    trained_keys: np.ndarray  # Content hashes of its training images, and of its ancestors'.
    teacher: Teacher | None
    checkpoint_state: dict[str, Any] = field(default_factory=dict)  # On resume.


def start_run(request: Request, run_dir: Path, context: DistributedContext) -> InitialState:
    config, origin = request.build_config(), None
    if init_from := config.init_from:
        origin = context.run_on_main(lambda: open_model(Path(init_from).expanduser()))
        config = finetuning.inherit_config(origin.metadata.config, request)
    task_class = context.run_on_all(lambda: get_task_class(config.model))
    sources = read_shared_sources(request, context, config.data)
    context.run_on_main(lambda: _check_sources(task_class, sources, config))
    rehearsal = SplitRule()
    if origin:
        classes, rehearse = context.run_on_main(
            lambda: finetuning.plan_finetuning(task_class, origin, sources, config)
        )
        config = finetuning.limit_epochs(request, replace_data(config, rehearse=rehearse), sources)
        rehearsal = finetuning.get_split_rule(origin.metadata, rehearse)
    else:
        classes = task_class.collect_classes(sources)
    if not classes:
        raise UserError(f"data.source={config.data.source} has only empty labels")
    task = task_class(classes)

    if Path(config.data.source).exists() and get_public_name(config.data.source):
        name = config.data.source
        log_warning(
            f"this recipe's {name} is the public data set: for yours, add data.source=./{name}"
        )
    rule = context.run_on_main(lambda: _plan_split(config, sources, task))
    record = DataRecord(fingerprint="", split=rule, rehearsal=rehearsal)
    spec = context.run_on_main(lambda: choose_input_spec(request, config, sources, task, origin))
    config = _resolve_auto_settings(config, spec, run_dir, context.device)
    teacher = load_teacher(config, spec, classes, context)
    config = set_default_crop_area(request, config, spec)
    record.crop = plan_random_crop(config, spec)
    splits = context.run_on_all(lambda: load_run_splits(sources, config, spec, task, record))
    train = splits.train.dataset
    task.check_splits(splits)
    if config.patience and not len(splits.validation):
        raise UserError("patience needs a validation split: add data.validation=0.1")
    if config.prune and not len(splits.validation):
        raise UserError("prune needs a validation split: add data.validation=0.1, or prune=no")
    is_calibrated = rule.calibrates_on_training or len(splits.validation) or len(splits.calibration)
    if not is_calibrated:
        log_warning("too few images can be spared for calibration, so confidences will be too low")
    if config.test_every_epoch and not len(splits.test):
        raise UserError("test_every_epoch needs a test split: add data.test=0.1")
    if not (origin and origin.metadata.input_spec.mean):
        spec = context.run_on_main(lambda: add_statistics(spec, config, train))
    record.fingerprint = context.run_on_all(splits.compute_fingerprint)
    if len(set(context.gather(record.fingerprint))) > 1:
        raise UserError(f"data.source={config.data.source} is not the same data on every machine")
    record.flourishes = _can_flourish(spec, task, train)
    _refuse_unused_overrides(request, config, spec, task, record)

    def build_initial_model() -> Classifier:
        """Only rank 0 reads pretrained weights. The others receive them from it."""
        seed_generators(config.seed)
        is_pretrained = context.is_main and not origin
        model = build_model(config.model, spec, len(classes), is_pretrained, request.network)
        if origin:
            finetuning.inherit_weights(model, classes, origin, config)
        elif is_pretrained and config.model.convs and config.model.convs[0].init == "whitening":
            count = min(len(train), max(1, MAX_WHITENING_VALUES // math.prod(spec.shape)))
            pixels = train.read(np.arange(count) * len(train) // count)[0]
            conv = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
            initialize_whitening(conv, model.prepare(to_model_input(torch.from_numpy(pixels))))
        return model

    model = context.run_on_all(build_initial_model)
    check_stages(config, plan := Plan(config, len(train)), model.network)
    metadata = CheckpointMetadata(
        config=config,
        classes=classes,
        input_spec=spec,
        data=record,
        total_steps=plan.step_count,
        asked_stages=request.settings.get_stage_lengths(),
        wandb_id=context.run_on_main(
            lambda: os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        ),
        version=__version__,
        teacher_checksum=teacher.checksum if teacher else None,
        plugins=context.run_on_all(lambda: hash_plugin_sources(config)),
    )
    inherited_keys = [get_trained_keys(origin)] if origin and context.is_main else []
    keys = collect_keys(train, *inherited_keys, *([teacher.trained_keys] if teacher else []))
    score_names = probe_task(task, model, train, config)
    return InitialState(metadata, task, splits, model, score_names, keys, teacher)


def probe_task(task: Task, model: Classifier, train: ImageDataset, config: Config) -> list[str]:
    """Check the task's loss and scores on two images, and return their names."""
    pixels, targets = map(torch.from_numpy, train.read(np.arange(2) % len(train)))
    with preserve_generators():
        outputs = model.infer(to_model_input(pixels).to(next(model.parameters()).device)).cpu()
    scores = task.compute_scores(outputs, targets)
    if names := sorted(RESERVED_SCORE_NAMES & scores.keys()):
        raise UserError(f"model.task={type(task).__name__}: a score cannot be named {names[0]}")
    scores = {"loss": task.compute_loss(outputs, targets), **scores}
    for name, values in scores.items():
        check_per_sample(values, 2, f"model.task={type(task).__name__} should give its {name}")
    if config.monitor:
        probe_monitor(config, task, outputs.float(), targets)
    return list(scores)


def set_default_rates(config: Config) -> Config:
    """A user's optimizer without `lr` gets its own default."""

    def set_rate(each: Optimizer) -> Optimizer:
        return each if each.lr else each.model_copy(update={"lr": get_default_rate(each.name)})

    stages = [
        s.model_copy(update={"optimizer": s.optimizer and set_rate(s.optimizer)})
        for s in config.stages
    ]
    return config.model_copy(update={"optimizer": set_rate(config.optimizer), "stages": stages})


def _check_sources(task_class: type[Task], sources: SourceSplits, config: Config) -> None:
    for source in sources.values():
        check_source(source, task_class.label_rules, config.data.check_labels)
    task_class.check_sources(sources, config)


def _plan_split(config: Config, sources: SourceSplits, task: Task) -> SplitRule:
    data = config.data
    # No model memorizes generated images or all of MNIST when it is warped, so their augmented
    # training images calibrate as well as held-out ones.
    is_warped_mnist = data.source == "mnist" and config.augment.rotate and not data.limit
    is_inexhaustible = is_warped_mnist or isinstance(get_training_source(sources), GeneratedSource)
    calibrates = needs_calibration(task, config) and not is_inexhaustible
    by_content = not get_public_name(data.source)  # A public data set never grows.
    return plan_split(sources, data, task.label_rules, by_content, calibrates)


def _resolve_auto_settings(
    config: Config, spec: InputSpec, run_dir: Path, device: torch.device
) -> Config:
    changes: dict[str, Any] = {"run_dir": str(run_dir)}
    if config.batch_size == "auto":
        changes["batch_size"] = 16 if device.type == "cpu" else 64
    if config.model.size == "auto" and config.model.kind in ("resnet", "timm"):
        size = get_input_requirements(config.model).choose_side(spec)
        changes["model"] = config.model.model_copy(update={"size": size})
    return set_default_rates(config.model_copy(update=changes))


def _can_flourish(spec: InputSpec, task: Task, train: ImageDataset) -> bool:
    """The transform picks its strokes by class index, so the targets must be indices."""
    targets = train.read(np.zeros(0, int))[1]
    context = TransformContext(spec, task.classes, torch.device("cpu"))
    are_indices = targets.ndim == 1 and targets.dtype.kind == "i"
    return are_indices and TRANSFORMS.load("flourish").is_applicable(context)


def _refuse_unused_overrides(
    request: Request,
    config: Config,
    spec: InputSpec,
    task: Task,
    record: DataRecord,
) -> None:
    """A recipe may hold keys for other data, but an override must have an effect on this run."""
    augment, data, model = config.augment, config.data, config.model
    rule = record.split
    holds_out = rule.test != 0 or rule.validation or rule.calibration or rule.fold_count
    uses_data_seed = data.limit or holds_out or config.init_from
    is_linear = model.kind == "sequential" and not (model.convs or model.hidden)
    grey = "these images, as they are grey"
    for key, is_unused, reason in (
        (
            "augment.flourish",
            augment.flourish and not record.flourishes,
            "these images, as they are not single handwritten digits in MNIST's frame",
        ),
        (
            "augment.thickness",
            augment.thickness and not spec.is_ink,
            "images other than handwriting",
        ),
        ("data.train_size", data.train_size and not record.crop, f"data.prepare={spec.prepare}"),
        ("data.crop_pct", data.crop_pct and not record.crop, f"data.prepare={spec.prepare}"),
        (
            "prune",
            config.prune and not is_trial_directory(Path(str(config.run_dir))),
            "a single run",
        ),
        ("data.stream", data.stream is False and record.crop, "data.prepare=crop"),
        ("data.stratify", data.stratify and not rule.is_stratified, "these labels or splits"),
        ("augment.saturation", augment.saturation and spec.channels == 1, grey),
        ("augment.hue", augment.hue and spec.channels == 1, grey),
        (
            "data.validation",
            data.validation and not rule.validation,
            "a source that has a validation split",
        ),
        ("data.seed", data.seed and not uses_data_seed, "these images, as none is held out"),
        (
            "label_smoothing",
            config.label_smoothing and not supports_label_smoothing(task),
            "this task, as its compute_loss has no label_smoothing parameter",
        ),
        (
            "optimizer.lr",
            is_linear and config.optimizer.name == "muon",
            "muon and no hidden layer: see optimizer.adam_lr",
        ),
    ):
        if is_unused and request.settings.is_overridden(key):
            raise UserError(f"{key} does nothing with {reason}")
