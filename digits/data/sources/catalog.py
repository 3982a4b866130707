"""What `data.source` names: a public data set, a directory, a file or the user's own function."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from digits.config.plugins import bind_arguments, import_object, is_import_path
from digits.config.schema import OBJECT_PREFIX, Data
from digits.data.sources import arrays, downloads, layout, shards, tables
from digits.data.sources.base import SourceSplits
from digits.data.sources.csv_rows import ColumnNames, MissingColumnError, is_csv
from digits.data.sources.label_files import find_labelled_pages, is_data_file
from digits.errors import UserError
from digits.files import path_exists
from digits.registry import DIRECTORY_READERS, SOURCES
from digits.terminal import format_truncated_list, log_warning

MNIST_DIRECTORY = Path(__file__).parents[1] / "mnist"

_cached_sources: dict[tuple[str, ColumnNames], SourceSplits] = {}


def _list_bundled_names() -> list[str]:
    return ["mnist", *SOURCES.import_paths]


def get_public_name(source: str) -> str | None:
    names = {n.replace("-", ""): n for n in (*_list_bundled_names(), *downloads.DATASETS)}
    return names.get(re.sub("[-_ ]", "", source.lower()))


def is_available_offline(name: str) -> bool:
    is_downloaded = name in downloads.DATASETS and downloads.get_archive_path(name).exists()
    return is_downloaded or name in _list_bundled_names()


def resolve_source(source: str) -> str:
    """Return a public name, an absolute path or an import path. `./mnist` is a path."""
    if name := get_public_name(source):
        return name
    path = Path(source).expanduser()
    if source and (path_exists(path) or shards.expand_pattern(str(path))):
        return str(path.absolute())
    if is_import_path(source):
        return source
    if source.startswith(OBJECT_PREFIX):
        raise UserError(
            "this run's data was passed to digits.train: pass it again, or name a source"
        )
    names = [n for n in (*_list_bundled_names(), *downloads.DATASETS) if "emnist-" not in n]
    raise UserError(
        f"no file or directory called {source}, and it is not one of {', '.join(names)}"
    )


def resolve_typed_source(source: str) -> str:
    """As `resolve_source`, but a name that the user typed means a local path if there is one."""
    if get_public_name(source) and source in os.listdir():  # noqa: PTH208 (exact in letter case)
        return str(Path(source).absolute())
    return resolve_source(source)


def read_source(
    config: Data | str, preferred_splits: Sequence[str] = (), finds_label_files: bool = True
) -> SourceSplits:
    """Of a directory, only the first of `preferred_splits` that it has is read."""
    config = Data(source=config) if isinstance(config, str) else config
    source, columns = resolve_source(config.source), get_column_names(config)
    if finds_label_files and (cached := _cached_sources.get((source, columns))):
        return cached
    if get_public_name(source) or is_import_path(source):
        layout.reject_column_names(source, columns)
    if source in SOURCES.import_paths:
        return SOURCES.load(source)()
    if is_import_path(source):
        return _call_user_function(source, config.args)
    path = Path(source)
    if source == "mnist":
        path = MNIST_DIRECTORY
    elif source in downloads.DATASETS:
        path = downloads.download_dataset(source)
    if paths := _list_shards(path) if finds_label_files else []:
        if path.is_dir() and any(map(is_data_file, [*path.glob("*"), *path.glob("*/*")])):
            with suppress(UserError):  # The shards may be only an archive of these files.
                sources = layout.read_directory(path, preferred_splits, columns)
                log_warning(f"not used, as there is other data: {format_truncated_list(paths)}")
                return sources
        sources = shards.read_shards(paths, path, preferred_splits, columns)
    elif finds_label_files and path.is_dir() and (pages := find_labelled_pages(path)):
        layout.reject_column_names(path, columns)
        sources = DIRECTORY_READERS.load("pages")(path, pages)
    elif path.is_dir():
        sources = layout.read_directory(path, preferred_splits, columns, finds_label_files)
    else:
        sources = layout.read_file(path, columns)
    for split in sources.values() if get_public_name(source) else ():
        split.origin = source
    return sources


def _list_shards(path: Path) -> list[Path]:
    if path.is_dir():
        return shards.find_shards(path)
    if path.is_file():
        return [path] if shards.is_shard_name(path.name) else []
    return shards.expand_pattern(str(path))


def inherit_columns(source: str, training: Data) -> ColumnNames:
    """The column keys of a run that may apply to `source`. A position suits only its own file."""
    columns = get_column_names(training)
    if resolve_source(source) == training.source:
        return columns
    return ColumnNames(*(None if name in ("first", "last") else name for name in columns))


def read_with_columns(
    source: str,
    columns: ColumnNames,
    preferred_splits: Sequence[str] = (),
    finds_label_files: bool = True,
) -> SourceSplits:
    """Read `source` with inherited `columns`, unless it does not have them."""
    with suppress(MissingColumnError):
        config = Data(source=source, image_column=columns.image, label_column=columns.label)
        return read_source(config, preferred_splits, finds_label_files)
    return read_source(source, preferred_splits, finds_label_files)


def cache_source(config: Data) -> None:
    """Keep a source for all runs in this process and its forks, such as a sweep's trials."""
    if not is_import_path(source := resolve_source(config.source)):  # That runs for each trial.
        _cached_sources[source, get_column_names(config)] = read_source(config)


def get_column_names(config: Data) -> ColumnNames:
    return ColumnNames(config.image_column, config.label_column)


def _call_user_function(path: str, arguments: Mapping[str, Any]) -> SourceSplits:
    from digits.data.sources.python import convert_to_sources  # These import torch.
    from digits.distributed.seeding import preserve_generators, seed_generators

    with preserve_generators():
        function = import_object("data.source", path)
        function = bind_arguments("data.source", path, function, 0, arguments)
        seed_generators(0)  # So that a `random_split` is the same on every rank and on resume.
        return convert_to_sources(function(), path)


class ImageArray(NamedTuple):
    images: np.ndarray
    ids: list[str]  # A table's own, if it has any.


def is_array_file(path: Path) -> bool:
    """Whether the name is that of a file of many images."""
    is_binary = path.suffix.lower() in (".npz", ".npy") or arrays.IDX_IMAGES.search(path.name)
    return bool(is_binary) or is_csv(path.name)


def read_image_array(path: Path) -> ImageArray:
    """Read such a file's images, with or without labels. Of an .npz, the test images."""
    if is_csv(path.name):
        table = tables.read_table(path)
        return ImageArray(table.images, table.ids)
    readers = {".npz": arrays.read_npz_images, ".npy": arrays.read_npy}
    return ImageArray(readers.get(path.suffix.lower(), arrays.read_idx_images)(path), [])
