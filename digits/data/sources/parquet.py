"""A Parquet shard as Hugging Face writes it: encoded images, and class names in its metadata."""

import json
import os
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from digits.data.sources.records import format_cell
from digits.data.sources.shard import Shard
from digits.errors import UserError, summarize_error

BATCH_SIZE = 32  # Rows, as a row group can be of any size.
BUFFER_BYTES = 1 << 20

_lock = threading.Lock()  # For the cursor.


class ParquetShard(Shard):
    def __init__(self, path: Path, image_column: str | None) -> None:
        super().__init__(path)
        with _report_errors(f"cannot read {path}"), _open_file(path) as file:
            schema, metadata = file.schema_arrow, file.metadata
            images = [field.name for field in schema if _is_image_type(field.type)]
            self.select_image_column(images, image_column)
            sizes = (metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))
            self.group_starts = list(accumulate(sizes, initial=0))
            self.columns = {
                name: [None] * len(self) for name in images if name != self.image_column
            }
            names = [n for n in schema.names if n not in images and not n.startswith("__index_")]
            table = file.read(names, use_threads=False)
            for name in names:
                self._add_column(name, table[name].to_pylist(), _read_class_names(schema, name))

    def __len__(self) -> int:
        return self.group_starts[-1]

    def _add_column(self, name: str, values: list[Any], classes: list[str] | None) -> None:
        def get_class_name(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(get_class_name, value))
            if not classes or value is None:
                return value
            if value not in range(-1, len(classes)):
                raise UserError(
                    f"{self.path}: {name} has {len(classes)} names, and a value {value}"
                )
            return None if value < 0 else classes[value]

        named = map(get_class_name, values) if classes else values
        self.columns[name] = [None if value is None else format_cell(value) for value in named]
        if classes:
            self.class_names[name] = classes

    def read_image(self, row: int) -> bytes:
        group = bisect_right(self.group_starts, row) - 1
        with _lock, _report_errors("unreadable"):
            value = _open_cursor(self, group, os.getpid()).read(row - self.group_starts[group])
        if not (image := value.get("bytes") if isinstance(value, dict) else value):
            raise UserError("unreadable: the shard does not embed this image")
        return image


class _Cursor:
    """Reads one row group's images, which is fast in ascending order."""

    def __init__(self, shard: ParquetShard, group: int) -> None:
        self._file, self._column, self._group = _open_file(shard.path), shard.image_column, group
        self._rewind()

    def _rewind(self) -> None:
        self._batches = self._file.iter_batches(
            BATCH_SIZE, [self._group], [self._column], use_threads=False
        )
        self._start, self._values = 0, list[Any]()

    def read(self, row: int) -> Any:
        if row < self._start:
            self._rewind()
        while row >= self._start + len(self._values):
            if (batch := next(self._batches, None)) is None:
                self._rewind()
                raise UserError("unreadable: its row group is damaged")
            self._start, self._values = self._start + len(self._values), batch.column(0)
        return self._values[row - self._start].as_py()


@lru_cache(1)
def _open_cursor(shard: ParquetShard, group: int, _pid: int) -> _Cursor:
    return _Cursor(shard, group)


def _open_file(path: Path) -> Any:
    """Without Arrow's threads, which would not survive the decoding workers' fork."""
    from pyarrow.parquet import ParquetFile  # Its import is slow.

    return ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)


@contextmanager
def _report_errors(prefix: str) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError) as error:
        raise UserError(f"{prefix}: {summarize_error(error)}") from None


def _is_image_type(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def _read_class_names(schema: Any, column: str) -> list[str] | None:
    """The names of a `ClassLabel` or of a list of them. A repeated name is numbered."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        counts, names = Counter[str](), []
        for name in map(str, feature["names"]):
            counts[name] += 1
            names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
        return names
    return None
