"""Finding the images of a manifest that omits their directory or suffix, as Kaggle's do."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from digits.data.sources.split_names import parse_split_name
from digits.errors import UserError
from digits.images.files import is_image_name, list_visible_entries

MAX_DEPTH = 5


class ImageLocator:
    """Searches below `directory`. With a `split`, it skips the directories of the other splits."""

    def __init__(self, directory: Path, split: str | None) -> None:
        self._files = defaultdict[str, list[tuple[str, str | None]]](list)  # By name and by stem.
        for entry, own_split in _walk_images(directory, split, None, MAX_DEPTH):
            for key in (entry.name, entry.name.rpartition(".")[0]):
                self._files[key].append((entry.path, own_split))

    def has_image(self, name: str) -> bool:
        return name.replace("\\", "/").rpartition("/")[2] in self._files

    def find_image(self, name: str, split: str | None) -> str | None:
        """`name` is the end of a path, with or without its suffix."""
        ending = "/" + name.replace("\\", "/")
        matches = [
            (path, own_split)
            for path, own_split in self._files.get(ending.rpartition("/")[2], ())
            if path.endswith(ending) or path.rpartition(".")[0].endswith(ending)
        ]
        # Ids can restart in each split's directory, and held-out images can lie in `train`.
        for tier in (split, None, "train"):
            if len(paths := [path for path, own in matches if own == tier or not split]) > 1:
                raise UserError(f"{name} may be {paths[0]} or {paths[1]}: list its whole path")
            if paths:
                return paths[0]
        return None


def _walk_images(
    directory: str | Path, split: str | None, own_split: str | None, depth: int
) -> Iterator[tuple[os.DirEntry[str], str | None]]:
    """Yield each image, and the split that its outermost such directory names."""
    entries = list_visible_entries(directory)
    splits = {each.name: parse_split_name(each.name) for each in entries if each.is_dir()}
    # `test.csv` may list a part of `train/`, if there is no `test/`.
    allowed = (None, split) if split in splits.values() else (None, "train")
    for entry in entries:
        if entry.name not in splits:
            if is_image_name(entry.name):
                yield entry, own_split
        elif depth and (own_split or not split or splits[entry.name] in allowed):
            yield from _walk_images(entry.path, split, own_split or splits[entry.name], depth - 1)
