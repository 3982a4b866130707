"""A WebDataset shard: a tar file in which the members of one sample share a stem."""

import json
import os
import re
import secrets
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from digits.data.sources.cache_directory import open_cache_directory
from digits.data.sources.files import compute_file_signature
from digits.data.sources.records import format_cell
from digits.data.sources.shard import Shard
from digits.distributed import signals
from digits.errors import UserError, summarize_error
from digits.images.decoding import MAX_BYTES
from digits.images.files import is_image_name
from digits.images.parallel import MAX_CHUNK_BYTES, map_in_parallel

MEMBER_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)  # A key and a field.
TEXT_FIELD = re.compile(r"(.*\.)?(cls|cls2|class|index|inx|id|label|txt|text|json)")
MAX_TEXT_BYTES = 1 << 20
IMAGE_FIELD = "image"  # For a field that is only a suffix, so that JPEGs and PNGs may alternate.

Index = dict[str, dict[str, Any]]  # By key and field: text, or an image's offset, size and field.


class TarShard(Shard):
    def __init__(self, path: Path, index: Index, image_column: str | None) -> None:
        super().__init__(path)
        samples = index.values()
        fields = {name: value for sample in samples for name, value in sample.items()}
        images = [name for name, value in fields.items() if isinstance(value, list)]
        is_suffix = image_column and "." not in image_column and is_image_name(f".{image_column}")
        self.select_image_column(images, IMAGE_FIELD if is_suffix else image_column)
        entries = [sample.get(self.image_column) or (0, 0, "") for sample in samples]
        self.ranges = np.array([entry[:2] for entry in entries])
        self.members = [f"{key}.{entry[2]}" for key, entry in zip(index, entries, strict=True)]
        self.columns = {
            name: [None if name in images else sample.get(name) for sample in samples]
            for name in fields
            if name != self.image_column
        }

    def __len__(self) -> int:
        return len(self.ranges)

    def get_name(self, row: int) -> str:
        return f"{self.path}:{self.members[row]}"

    def read_image(self, row: int) -> bytes:
        offset, size = self.ranges[row].tolist()
        if not 0 < size <= MAX_BYTES:
            raise UserError(f"unreadable: its image has {size:,} bytes")
        try:
            with self.path.open("rb", 0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise UserError(f"unreadable: {summarize_error(error)}") from None


def open_tar_shards(paths: Sequence[Path], image_column: str | None) -> list[TarShard]:
    with open_cache_directory() as directory:
        open_shard = partial(_open_shard, directory, image_column)
        shards = []
        for shard in map_in_parallel(open_shard, paths, lambda _: MAX_CHUNK_BYTES):
            signals.raise_if_stopped()
            shards.append(shard)
        return shards


def _open_shard(cache_directory: Path, image_column: str | None, path: Path) -> TarShard:
    """Scanning a shard seeks to each of its members, so the result is kept."""
    index_path = cache_directory / f"{compute_file_signature(str(path)).hex()}.json"
    try:
        index = json.loads(index_path.read_bytes())
        os.utime(index_path)
    except OSError, ValueError:
        index = _scan_members(path)
        with suppress(OSError):
            temporary_path = index_path.with_suffix(f".{secrets.token_hex(8)}")
            temporary_path.write_text(json.dumps(index))
            temporary_path.replace(index_path)
    return TarShard(path, index, image_column)


def _scan_members(path: Path) -> Index:
    index = Index()
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if (match := MEMBER_NAME.fullmatch(member.name)) and not member.isdir():
                    sample = index.setdefault(match[1], {})
                    fields = _read_fields(archive, member, match[2])
                    if any(sample.get(name, value) != value for name, value in fields.items()):
                        raise ValueError(f"{member.name} conflicts with an earlier member")
                    sample |= fields
            file.seek(archive.offset)  # `tarfile` takes a damaged header for the end.
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise ValueError("it is cut short or damaged")
            if any(block.strip(b"\0") for block in iter(partial(file.read, MAX_TEXT_BYTES), b"")):
                raise ValueError("it has data after its end, as concatenated archives do")
    except (tarfile.TarError, ValueError, KeyError, RecursionError) as error:
        message = f"{path} is not an uncompressed WebDataset shard: {summarize_error(error)}"
        raise UserError(message) from None
    return index


def _read_fields(archive: tarfile.TarFile, member: tarfile.TarInfo, field: str) -> dict[str, Any]:
    """The keys of a JSON object are fields too."""
    name = field.lower()
    if is_image_name(f".{name}"):
        size = member.size if member.isreg() and not member.issparse() else 0
        return {name if "." in name else IMAGE_FIELD: [member.offset_data, size, field]}
    if not (TEXT_FIELD.fullmatch(name) and member.isreg() and member.size <= MAX_TEXT_BYTES):
        return {name: None}
    text = archive.extractfile(member).read().decode("utf-8-sig")  # type: ignore[union-attr]
    value = json.loads(text) if name.endswith("json") else text.strip()
    values = value if isinstance(value, dict) else {name.removesuffix(".txt"): value}
    return {key: None if each is None else format_cell(each) for key, each in values.items()}
