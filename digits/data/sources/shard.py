"""One file of many samples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from digits.data.sources.csv_rows import (
    IMAGE_NAMES,
    AmbiguousColumnError,
    match_columns,
    resolve_column,
)
from digits.errors import UserError
from digits.terminal import format_truncated_list


class Shard(ABC):
    image_column: str

    def __init__(self, path: Path) -> None:
        self.path, self.byte_count = path, path.stat().st_size
        self.columns: dict[str, list[str | None]] = {}  # All but the images. None is no value.
        self.class_names: dict[str, list[str]] = {}  # For the columns that declare their classes.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_image(self, row: int) -> bytes: ...

    def get_name(self, row: int) -> str:
        return f"{self.path}:{row + 1}"

    def select_image_column(self, candidates: Sequence[str], declared_name: str | None) -> None:
        if not candidates:
            raise UserError(f"{self.path} holds no encoded images")
        indices = match_columns(candidates, IMAGE_NAMES) or range(len(candidates))
        if declared_name:
            key, every = "data.image_column", range(len(candidates))
            indices = [resolve_column(self.path, key, declared_name, candidates, every)]
        if len(indices) > 1:
            raise AmbiguousColumnError(
                f"{self.path} has several columns of images ({format_truncated_list(candidates)}): "
                "set data.image_column"
            )
        self.image_column = candidates[indices[0]]
