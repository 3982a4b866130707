"""Everything that depends on a checkpoint's format version. Files are never rewritten."""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from digits.checkpoint.metadata import CheckpointMetadata, DataRecord, TrainState
from digits.checkpoint.serialization import Tensors, unpack_state
from digits.config.migration import migrate_format_1_config
from digits.config.schema import Config
from digits.data.sources.base import SourceSplits
from digits.data.sources.csv_rows import AmbiguousColumnError, ColumnNames
from digits.data.sources.files import FileSource
from digits.data.split_rules import SplitRule
from digits.data.splits import Splits
from digits.errors import UserError
from digits.images.pages import get_file_path, list_pages, parse_page_name
from digits.images.spec import MNIST_STATISTICS, InputSpec
from digits.models import Classifier, resnet
from digits.models.parameters import find_declared_head_names, find_matrix_names

FORMAT = 2
FORMAT_1_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".gif", ".webp")
FORMAT_1_SUFFIXES += (".pgm", ".ppm")  # type: ignore[assignment]
CHECKSUM_CHUNK_SIZE = 8192


class RunOptions(NamedTuple):
    """The behaviour that a run keeps from the format in which it began."""

    filter_sources: Callable[[SourceSplits], SourceSplits] = lambda sources: sources
    compute_fingerprint: Callable[[Splits], str] = Splits.compute_fingerprint
    has_tabulated_draws: bool = False
    has_unit_row_muon: bool = False
    # The names of the head's parameters, and of those that Muon may take for matrices.
    find_parameter_roles: Callable[[Classifier], tuple[set[str], set[str]]] = lambda model: (
        model.head_names,
        find_matrix_names(model.network),
    )
    passes_network_to_optimizer: bool = True
    thickens_photos: bool = False
    decays_vectors: bool = False
    has_local_reads: bool = True
    finds_label_files: bool = True


def get_run_options(record: DataRecord) -> RunOptions:
    options = RunOptions()
    if record.revision <= 2:
        options = RunOptions(
            filter_sources=_keep_first_pages,
            find_parameter_roles=_find_roles_by_shape,
            passes_network_to_optimizer=False,
            thickens_photos=True,
            decays_vectors=True,
            has_local_reads=False,
            finds_label_files=False,
        )
    if record.revision == 1:
        options = options._replace(
            filter_sources=lambda sources: _keep_first_pages(_filter_format_1_sources(sources)),
            compute_fingerprint=_compute_format_1_fingerprint,
            has_tabulated_draws=True,
            has_unit_row_muon=True,
        )
    return options


def _find_roles_by_shape(model: Classifier) -> tuple[set[str], set[str]]:
    matrices = {name for name, each in model.network.named_parameters() if each.ndim > 1}
    return find_declared_head_names(model.network), matrices


def _keep_first_pages(sources: SourceSplits) -> SourceSplits:
    filtered = dict(sources)
    for name, source in sources.items():
        if isinstance(source, FileSource):
            paths = [list_pages(path)[0] for path in source.paths]
            is_kept = [not (page := parse_page_name(path)) or page[1] == 1 for path in paths]
            if paths != list(source.paths) or not all(is_kept):
                filtered[name] = source.replace_paths(paths, is_kept)
    return filtered


def load_candidates[T](load: Callable[[ColumnNames], T], stored: ColumnNames) -> Iterator[T]:
    """A run may predate the column keys that its CSV needs. Its fingerprint then selects them."""
    try:
        yield load(stored)
    except AmbiguousColumnError:
        for choice in ({"label": "first"}, {"label": "last"}, {"image": "first"}):
            with suppress(UserError):
                yield load(stored._replace(**choice))


def matches_declared_format(header: dict[str, str]) -> bool:
    """The checksum does not cover `digits_format`."""
    return (header["digits_format"] == "1") == ("state" not in header)


def migrate_checkpoint(
    header: dict[str, str], tensors: Tensors
) -> tuple[CheckpointMetadata, dict[str, Any]]:
    """Return the metadata and the state of a checkpoint in any format."""
    about = json.loads(header["about"])
    if header["digits_format"] == "1":
        return _migrate_format_1(about, tensors)
    if "split" not in (record := about["data"]):
        record["split"] = _create_split_rule(about["config"]["data"], record["by_content"])
    metadata = CheckpointMetadata.model_validate(about)
    return metadata, unpack_state(json.loads(header["state"]), tensors)


def _migrate_format_1(
    about: dict[str, Any], tensors: Tensors
) -> tuple[CheckpointMetadata, dict[str, Any]]:
    config = migrate_format_1_config(about["config"])
    training_images = int(about["data_fingerprint"].partition("-")[0])
    steps_per_epoch = math.ceil(training_images / int(config.batch_size))
    source = config.data.source
    metadata = CheckpointMetadata(
        config=config,
        classes=about["classes"],
        input_spec=_create_format_1_spec(config),
        data=DataRecord(
            fingerprint=about["data_fingerprint"],
            revision=1,
            split=_create_split_rule(config.data.model_dump(), by_content=False),
            flourishes=source == "mnist",
        ),
        total_steps=max(1, round(config.epochs * steps_per_epoch)),
        asked_stages=[stage.epochs or 0 for stage in config.stages[:-1]],
        wandb_id=about["wandb_id"],
        version="0.1.0",
        temperature=about["temperature"],
        state=TrainState.model_validate(about["progress"]),
    )
    state: dict[str, Any] = {"scaler": about["scaler"]}
    for full_name, tensor in tensors.items():
        group, _, name = full_name.partition(".")
        state.setdefault(group, {})[name] = tensor
    optimizer: dict[str, Tensors] = {}
    for full_name, tensor in state.get("optimizer", {}).items():
        name, _, key = full_name.rpartition(".")
        optimizer.setdefault(name, {})[key] = tensor
    state["optimizer"] = {"state": optimizer}
    return metadata, state


def _create_split_rule(config: dict[str, Any], by_content: bool) -> SplitRule:
    return SplitRule(seed=config["seed"], validation=config["validation"], by_content=by_content)


def _create_format_1_spec(config: Config) -> InputSpec:
    """Everything was 28x28 and treated as handwriting, except for Fashion-MNIST."""
    statistics = MNIST_STATISTICS if config.model.normalize else ((), ())
    mean, std = resnet.STATISTICS if config.model.kind == "resnet" else statistics
    is_handwriting = config.data.source != "fashion-mnist"
    return InputSpec(prepare="ink" if is_handwriting else "resize", mean=mean, std=std, revision=1)


def _filter_format_1_sources(sources: SourceSplits) -> SourceSplits:
    """Format 1 had no validation split, and skipped images of other types."""
    filtered = {name: source for name, source in sources.items() if name != "validation"}
    for name, source in filtered.items():
        if isinstance(source, FileSource):
            is_kept = [get_file_path(p).lower().endswith(FORMAT_1_SUFFIXES) for p in source.paths]
            filtered[name] = source.replace_paths(source.paths, is_kept)
    return filtered


def _compute_format_1_fingerprint(splits: Splits) -> str:
    """Each split's size, and a CRC of its preprocessed pixels followed by its targets."""
    parts = []
    for dataset in (split.dataset for split in splits.to_dict().values()):
        crc, count = 0, len(dataset)
        for start in range(0, count, CHECKSUM_CHUNK_SIZE):
            pixels, _ = dataset.read(np.arange(start, min(start + CHECKSUM_CHUNK_SIZE, count)))
            crc = zlib.crc32(pixels.data, crc)
        assert dataset.targets is not None
        parts.append(f"{count}-{zlib.crc32(dataset.targets.tobytes(), crc):08x}")
    return "/".join(parts)
