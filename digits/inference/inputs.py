"""The images in what a user names: files, directories, manifests, tables and arrays."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from digits.data.sources import manifests
from digits.data.sources.catalog import is_array_file, read_image_array
from digits.data.sources.csv_rows import is_table
from digits.data.sources.manifest_columns import detect_manifest
from digits.data.sources.shards import expand_pattern, find_shards, is_shard_name, open_shards
from digits.errors import UserError
from digits.images.arrays import is_stack
from digits.images.files import find_image_files, has_images, warn_about_other_files
from digits.images.pages import list_pages
from digits.images.parallel import get_file_size, map_in_parallel
from digits.transforms.preprocessing import Preprocessor, PreprocessResult


class InputItem(NamedTuple):
    name: str
    preprocessed: PreprocessResult
    id: str = ""  # Of a table's or an array's row. An image file has none.


def is_pixel_file(path: Path) -> bool:
    return (
        is_array_file(path)
        and not path.is_dir()
        and not (is_table(path.name) and detect_manifest(path))
    )


def preprocess_inputs(
    inputs: list[Path], preprocessor: Preprocessor, single: bool, preview: Path | None
) -> Iterator[InputItem]:
    preprocess = partial(preprocessor.try_preprocess, single=single)
    inputs = [each for path in inputs for each in _list_shards(path) or [path]]
    for (is_array, is_shard), paths in itertools.groupby(
        inputs, lambda path: (is_pixel_file(path), is_shard_name(path.name) and path.is_file())
    ):
        if is_shard:
            for path in paths:
                yield from _preprocess_shard(path, preprocess)
        elif is_array:
            for path in paths:
                images, ids = read_image_array(path)
                if path.suffix.lower() in (".npy", ".npz") and not is_stack(
                    images, preprocessor.spec, path
                ):
                    yield InputItem(str(path), preprocess(np.asarray(images)), "1")
                    continue
                for row, preprocessed in enumerate(
                    preprocessor.preprocess_array(images, path, single), 1
                ):
                    yield InputItem(
                        f"{path}:{row}", preprocessed, ids[row - 1] if ids else str(row)
                    )
        else:
            files, ahead = itertools.tee(
                file for path in paths for file in _list_files(path, preview)
            )
            results = map_in_parallel(preprocess, ahead, get_file_size)
            yield from map(InputItem, files, results, strict=True)


def _list_shards(path: Path) -> list[Path]:
    if path.is_dir():
        return [] if has_images(path) else find_shards(path)
    return [] if path.exists() else expand_pattern(str(path))


def _preprocess_shard(
    path: Path, preprocess: Callable[[bytes], PreprocessResult]
) -> Iterator[InputItem]:
    source = open_shards([path], None, path)

    def preprocess_row(row: int) -> InputItem:
        try:
            return InputItem(source.get_name(row), preprocess(source.read_image(row)))
        except UserError as error:
            return InputItem(source.get_name(row), str(error))

    return map_in_parallel(preprocess_row, range(len(source)), source.get_byte_count)


def _list_files(path: Path, preview: Path | None) -> Iterator[str]:
    """A directory's or a manifest's images. An empty directory is reported as a failure."""
    if not path.is_dir():
        names = manifests.list_manifest_files(path) if is_table(path.name) else [str(path)]
        yield from itertools.chain.from_iterable(map(list_pages, names))
        return
    others: list[str] = []
    files = find_image_files(path, others)
    if preview and preview.exists():  # An earlier preview is not one of the user's images.
        files = (f for f in files if not (f.endswith(preview.name) and preview.samefile(f)))
    yield next(files, str(path))
    yield from files
    warn_about_other_files(others)
