"""A run's own data, loaded in the same way at its start, on resume and for later evaluation."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from digits.checkpoint.file import Checkpoint
from digits.checkpoint.metadata import CheckpointMetadata, DataRecord
from digits.checkpoint.migrations import get_run_options, load_candidates
from digits.checkpoint.pretrained import NO_SOURCE
from digits.config.plugins import is_import_path
from digits.config.schema import Config
from digits.data.datasets import ImageDataset, SourceDataset
from digits.data.labels import get_label_key
from digits.data.loader import LoaderOptions, StepLoader
from digits.data.sources.base import SourceSplits
from digits.data.sources.catalog import (
    get_column_names,
    get_public_name,
    read_source,
    read_with_columns,
)
from digits.data.sources.csv_rows import ColumnNames
from digits.data.splits import Split, Splits, collect_keys, load_splits
from digits.distributed.ranks import SINGLE_PROCESS, Ranks
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.tasks import Task, get_task_class
from digits.transforms.base import TransformContext


def load_run_splits(
    sources: SourceSplits, config: Config, spec: InputSpec, task: Task, record: DataRecord
) -> Splits:
    sources = get_run_options(record).filter_sources(sources)
    splits = load_splits(sources, spec, task, record.split, config.data.limit, record.crop)
    if config.data.rehearse in (None, "auto"):
        return splits
    rule = record.rehearsal
    earlier_sources = read_with_columns(
        str(config.data.rehearse), rule.columns, (), get_run_options(record).finds_label_files
    )
    earlier_sources = get_run_options(record).filter_sources(earlier_sources)
    earlier = load_splits(earlier_sources, spec, task, rule, crop=record.crop).train
    assert isinstance(earlier.dataset, SourceDataset)
    order = np.random.RandomState(config.seed).permutation(len(earlier))
    indices = np.sort(task.select_rehearsal(earlier.dataset, order, len(splits.train)))
    rehearsed = earlier.dataset.select(indices).prepare_for_training()
    origin = f"{len(indices):,} of {earlier.origin}"
    return replace(splits, train=splits.train.concatenate(Split(rehearsed, origin)))


def reload_splits(
    metadata: CheckpointMetadata,
    task: Task,
    read_sources: Callable[..., SourceSplits] = read_source,
    includes_rehearsal: bool = True,
) -> Splits:
    """The splits of a stored run, provided that its data has not changed."""
    config, record, first_compared = metadata.config, metadata.data, 0
    if not includes_rehearsal and config.data.rehearse not in (None, "auto"):
        data = config.data.model_copy(update={"rehearse": None})
        # The training split's fingerprint includes the rehearsed images.
        config, first_compared = config.model_copy(update={"data": data}), 1

    def read_own_sources(columns: ColumnNames) -> SourceSplits:
        keys = {"image_column": columns.image, "label_column": columns.label}
        return read_sources(
            config.data.model_copy(update=keys),
            finds_label_files=get_run_options(record).finds_label_files,
        )

    def load_with_rehearsal(sources: SourceSplits, columns: ColumnNames) -> Splits:
        rule = record.rehearsal.model_copy(update={"columns": columns})
        candidate = record.model_copy(update={"rehearsal": rule})
        return load_run_splits(sources, config, metadata.input_spec, task, candidate)

    for sources in load_candidates(read_own_sources, get_column_names(config.data)):
        classes = task.collect_classes(sources)
        if not set(map(get_label_key, classes)) <= set(map(get_label_key, metadata.classes)):
            continue
        load = partial(load_with_rehearsal, sources)
        for splits in load_candidates(load, record.rehearsal.columns):
            actual = get_run_options(record).compute_fingerprint(splits).split("/")
            if actual[first_compared:] == record.fingerprint.split("/")[first_compared:]:
                return splits
    raise UserError(
        f"data.source={config.data.source} has changed: it is not the data that this run began on"
    )


def load_evaluation_splits(metadata: CheckpointMetadata, task: Task, trust_code: bool) -> Splits:
    """A source that is code is imported only with `trust_code`."""
    data = metadata.config.data
    if data.source == NO_SOURCE:
        raise UserError(
            f"{metadata.config.model.name} has no test set of its own: add --data SOURCE"
        )
    if is_import_path(data.source) and not trust_code:
        raise UserError(
            f"this run's data is {data.source}: pass --trust-code to import and run that code"
        )
    return reload_splits(metadata, task, includes_rehearsal=False)


def get_trained_keys(checkpoint: Checkpoint) -> np.ndarray:
    """The content hashes of the images that a model was trained on, as far as they are known."""
    if "trained_on" in checkpoint.state:
        # A view would keep the whole file mapped.
        return checkpoint.state["trained_on"].numpy().view(np.uint64).copy()
    metadata, source = checkpoint.metadata, checkpoint.metadata.config.data.source
    if source == "mnist" or not get_public_name(source):  # Nothing is downloaded for this.
        with suppress(UserError):
            task = get_task_class(metadata.config.model, trust_code=False)(metadata.classes)
            return collect_keys(load_evaluation_splits(metadata, task, False).train.dataset)
    return np.zeros(0, np.uint64)


def create_training_loader(
    metadata: CheckpointMetadata,
    train: ImageDataset,
    device: torch.device,
    ranks: Ranks = SINGLE_PROCESS,
    pads_last_batch: bool = False,
) -> StepLoader:
    config, run_options = metadata.config, get_run_options(metadata.data)
    unused = {} if metadata.data.flourishes else {"flourish": 0}
    if not (metadata.input_spec.is_ink or run_options.thickens_photos):
        unused["thickness"] = 0
    if metadata.data.crop:  # The data set has cropped already.
        unused["resized_crop"] = 0
    config = config.model_copy(update={"augment": config.augment.model_copy(update=unused)})
    spec = metadata.input_spec.model_copy(
        update={"height": train.shape[1], "width": train.shape[2]}
    )
    options = LoaderOptions(
        pads_last_batch, run_options.has_tabulated_draws, run_options.has_local_reads
    )
    return StepLoader(
        train, config, TransformContext(spec, metadata.classes, device), ranks, options
    )
