"""What a new run takes from `init_from`: the model, its weights and its classes."""

import math
from pathlib import Path

from digits.checkpoint.file import Checkpoint
from digits.checkpoint.metadata import CheckpointMetadata
from digits.config.plugins import is_import_path
from digits.config.schema import Config, Data
from digits.data.labels import LabelRules, match_labels
from digits.data.sources.base import SourceSplits, get_training_source
from digits.data.sources.catalog import (
    inherit_columns,
    is_available_offline,
    read_with_columns,
    resolve_typed_source,
)
from digits.data.sources.manifests import ManifestSource
from digits.data.split_rules import SplitRule
from digits.errors import UserError
from digits.models import Classifier, build_model
from digits.tasks import Task
from digits.tasks.base import Forward, PretrainedModel
from digits.training.request import Request, replace_data


def inherit_config(origin: Config, request: Request) -> Config:
    """The new run's config, with the model of `init_from` except where the user set a key."""
    config = request.build_config(origin.model)
    for key, name in (("model.name", config.model.name), ("model.task", config.model.task_name)):
        if is_import_path(name) and not request.settings.is_set(key):
            raise UserError(f"init_from needs your code: add {key}={name} to import it")
    if (
        request.settings.is_overridden("model.weights")
        and config.model.weights != origin.model.weights
    ):
        raise UserError("model.weights does nothing with init_from, which brings its own")
    return config


def plan_finetuning(
    task_class: type[Task], origin: Checkpoint, sources: SourceSplits, config: Config
) -> tuple[list[str], str | None]:
    """Return the new model's classes, and the source to rehearse."""
    classes, spec = origin.metadata.classes, origin.metadata.input_spec
    if spec.is_variable_width != bool(
        task_class.input_spec and task_class.input_spec.is_variable_width
    ):
        raise UserError("init_from cannot make a reader of lines from a classifier, or the reverse")
    _check_label_column(origin.metadata.config.data, config.data, sources, task_class.label_rules)
    if config.data.rehearse not in ("auto", None):
        config = replace_data(config, rehearse=resolve_typed_source(str(config.data.rehearse)))

    def load_forward() -> Forward:
        # It is the user's model.name that is imported, and never the checkpoint's.
        model = build_model(config.model, spec, len(classes))
        model.load_weights(origin.state["model"], f"init_from={config.init_from}")
        return model.infer

    def read_earlier_source(source: str) -> SourceSplits:
        return read_with_columns(source, get_split_rule(origin.metadata, source).columns)

    loader = None if config.model.kind == "object" else load_forward
    pretrained = PretrainedModel(
        classes, spec, _list_earlier_sources(origin.metadata), read_earlier_source, loader
    )
    return task_class.plan_finetuning(pretrained, sources, config)


def _check_label_column(origin: Data, data: Data, sources: SourceSplits, rules: LabelRules) -> None:
    """Refuse a file whose default label column is not the one that the origin trained on."""
    source = get_training_source(sources)
    if data.label_column or not (origin.label_column and isinstance(source, ManifestSource)):
        return
    columns = inherit_columns(data.source, origin)._replace(image=data.image_column)
    inherited = get_training_source(read_with_columns(data.source, columns))
    if inherited.get_labels(rules).to_list() != source.get_labels(rules).to_list():
        raise UserError(
            f"init_from was trained with data.label_column={origin.label_column}, which is not the "
            f"default label column of {source.origin}: set data.label_column"
        )


def _list_earlier_sources(origin: CheckpointMetadata) -> list[str]:
    """Local sources that the model may have trained on. None needs an import or a download."""
    names = filter(None, (origin.config.data.source, origin.config.data.rehearse))
    sources = [name for name in names if Path(name).is_absolute() or is_available_offline(name)]
    if origin.input_spec.prepare == "ink" and origin.classes == list("0123456789"):
        sources.append("mnist")
    return sources


def get_split_rule(origin: CheckpointMetadata, rehearse: str | None) -> SplitRule:
    """What the origin held out of the rehearsed source stays out of training."""
    data = origin.config.data
    if rehearse in (None, data.rehearse):
        return origin.data.rehearsal
    rule = origin.data.split
    if rehearse != data.source:
        rule = SplitRule(seed=rule.seed, validation=rule.validation, by_content=rule.by_content)
    return rule.model_copy(update={"columns": inherit_columns(str(rehearse), data)})


def inherit_weights(
    model: Classifier, classes: list[str], origin: Checkpoint, config: Config
) -> None:
    weights = origin.state["model"]
    if config.model.kind == origin.metadata.config.model.kind == "sequential":
        # Dropout renumbers the layers, so they are matched in order.
        weights = origin.load_model().state_dict()
        if len(weights) == len(model.state_dict()):
            weights = dict(zip(model.state_dict(), weights.values(), strict=True))
    rows = match_labels(classes, origin.metadata.classes)
    model.inherit_weights(weights, rows, f"init_from={config.init_from} (see --config finetune)")


def limit_epochs(request: Request, config: Config, sources: SourceSplits) -> Config:
    """A few pages hold thousands of cells, which need far fewer epochs than the recipe's."""
    source, settings = get_training_source(sources), request.settings
    if (
        not source.max_trained_images
        or settings.recipe != "finetune"
        or settings.is_overridden("epochs")
    ):
        return config
    epochs = min(config.epochs, float(math.ceil(source.max_trained_images / len(source))))
    return config.model_copy(update={"epochs": epochs})
