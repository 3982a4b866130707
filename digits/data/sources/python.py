"""Data from the user's own Python: map-style `Dataset`s, and arrays with their labels."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from digits.data.labels import LabelRules, Labels, format_label
from digits.data.sources.base import ArraySource, SampleSource, SourceSplits
from digits.data.sources.split_names import parse_split_name
from digits.distributed.seeding import derive_seed, preserve_generators, seed_generators
from digits.errors import UserError
from digits.images import arrays
from digits.images.decoding import drop_redundant_channels
from digits.images.high_depth import is_high_depth
from digits.images.spec import InputSpec
from digits.transforms.preprocessing import create_preprocessor

RANGE_TOLERANCE = 0.3  # Added noise can exceed [0, 1] by this much. Normalized pixels exceed it.
MAX_SCANNED_ITEMS = 100_000
MEASURED_ITEMS = 16


def convert_to_sources(data: Any, origin: str) -> SourceSplits:
    """`data` is a mapping of splits by name, or the training split alone."""
    sources = SourceSplits()
    for name, split in data.items() if isinstance(data, Mapping) else [("train", data)]:
        split_name = parse_split_name(str(name))
        if not split_name or split_name in sources:
            raise UserError(
                f"{origin} gives {name!r}, where the splits are train, validation, test"
            )
        if isinstance(split, tuple | list) and len(split) == 2 and not isinstance(split[0], tuple):
            images, labels = map(to_numpy, split)
            sources[split_name] = ArraySource(images, labels, f"{origin} ({split_name})")
        elif split is not None:
            sources[split_name] = DatasetSource(split, f"{origin} ({split_name})")
    if not sources:
        raise UserError(f"{origin} gives no data")
    return sources


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu()
    return np.asarray(values)


class DatasetSource(SampleSource):
    def __init__(self, dataset: Any, origin: str) -> None:
        is_map_style = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not is_map_style or isinstance(dataset, str | torch.utils.data.IterableDataset):
            kind = type(dataset).__name__
            raise UserError(
                f"{origin} should be a map-style Dataset or (images, labels), not {kind}"
            )
        if not len(dataset):
            raise UserError(f"{origin} holds no images")
        self.dataset, self.origin = dataset, origin
        self._generators = list({id(each): each for each in _find_generators(dataset)}.values())
        self._scanned_labels: dict[LabelRules, Labels] = {}
        self.declared_classes = names = _find_declared_classes(dataset)
        self.has_typed_labels = not names
        if names and len(set(names)) < len(names):
            raise UserError(f"{origin} has two classes of the same name")

    def __len__(self) -> int:
        return len(self.dataset)

    def get_labels(self, rules: LabelRules) -> Labels:
        if self.declared_classes and rules.has_classes and not rules.is_verbatim:
            return Labels(self.declared_classes, None)
        if len(self) > MAX_SCANNED_ITEMS and not self.declared_classes:
            raise UserError(
                f"{self.origin} needs a `classes` attribute, with a name for each class"
            )
        if rules not in self._scanned_labels:
            labels = self.read_labels(range(len(self)), rules)
            self._scanned_labels[rules] = Labels.from_values(labels)
        names, codes = self._scanned_labels[rules]
        if rules.has_classes and not rules.is_verbatim and all(map(str.isdecimal, names)):
            # Class indices, of which some may not occur.
            names = list(map(str, range(1 + min(max(map(int, names)), MAX_SCANNED_ITEMS))))
        return Labels(names, codes if rules.is_verbatim else None)

    def read_labels(self, indices: Sequence[int], rules: LabelRules) -> list[str]:
        with preserve_generators():
            return [self._read_item(index, 0, rules)[1] for index in indices]

    def read_image(self, index: int) -> np.ndarray:
        with preserve_generators():
            return self.read_sample(index, 0, InputSpec(window=self.pixel_range), LabelRules())[0]

    def find_item_size(self) -> tuple[int, ...] | None:
        """The size of its items, or None if they vary, so that the Dataset does not resize them."""
        indices = np.unique(np.linspace(0, len(self) - 1, MEASURED_ITEMS).astype(int)).tolist()
        size, *others = {self.read_image(index).shape[:2] for index in indices}
        return None if others else size

    def read_high_depth(self, index: int) -> np.ndarray | None:
        with preserve_generators():
            image = self._read_item(index, 0, LabelRules())[0]
        if isinstance(image, Image.Image):
            return np.asarray(image) if is_high_depth(image) else None
        values = self._to_array(image, index)
        return None if values.dtype == np.uint8 else values[0]

    def read_sample(
        self, index: int, seed: int, spec: InputSpec, rules: LabelRules
    ) -> tuple[np.ndarray, str]:
        """Return uint8 H x W x C and the label. This reseeds the global generators."""
        image, label = self._read_item(index, seed, rules)
        if isinstance(image, Image.Image):
            return drop_redundant_channels(create_preprocessor(spec).decode(image)[0]), label
        values = self._to_array(image, index)
        pixel_range = (0, 255) if values.dtype == np.uint8 else spec.window or (0, 1)
        return arrays.to_uint8(values, pixel_range)[0], label

    def _to_array(self, image: Any, index: int) -> np.ndarray:
        """Return 1 x H x W x C, as uint8 or in [0, 1]."""
        name = self.get_name(index)
        if isinstance(image, torch.Tensor):
            image = to_numpy(image)
            image = image.transpose(1, 2, 0) if image.ndim == 3 and len(image) in (1, 3) else image
        if not isinstance(image, np.ndarray):
            kind = type(image).__name__
            raise UserError(f"{name} should be a Pillow image or a tensor, not {kind}")
        values = arrays.to_channels_last(image[None], name)
        if values.dtype != np.uint8:
            minimum, maximum = values.min(), values.max()
            if not -RANGE_TOLERANCE <= minimum <= maximum <= 1 + RANGE_TOLERANCE:
                raise UserError(
                    f"{name} has values from {minimum:.3g} to {maximum:.3g}, not in [0, 1]: "
                    "leave normalising to the model (model.normalize)"
                )
        return values

    def get_name(self, index: int) -> str:
        return f"{self.origin}: item {index}"

    def _read_item(self, index: int, seed: int, rules: LabelRules) -> tuple[Any, str]:
        """Every generator is seeded from `seed` and `index`, so any process reads the same item."""
        seed_generators(derive_seed(seed, index), self._generators)
        item, classes = self.dataset[index], self.declared_classes
        try:
            image, label = item
            target = to_numpy(label)
            text = format_label(target, rules, classes)
        except TypeError, ValueError, IndexError:
            raise UserError(
                f"{self.get_name(index)} should be an image and a class index or multi-hot vector"
            ) from None
        if not (classes and rules.has_classes) or target.size > 1:
            return image, text
        if not (text.isdecimal() and int(text) < len(classes)):
            raise UserError(
                f"{self.get_name(index)} has label {text}, but there are {len(classes)} classes"
            )
        return image, classes[int(text)]


def _find_declared_classes(dataset: Any) -> list[str] | None:
    """The `classes` attribute, looking through wrappers such as Subset and ConcatDataset."""
    while dataset is not None and not hasattr(dataset, "classes"):
        wrapped = getattr(dataset, "dataset", None)
        dataset = wrapped or next(iter(getattr(dataset, "datasets", [])), None)
    return None if dataset is None else list(map(str, dataset.classes))


def _find_generators(value: Any, depth: int = 5) -> Iterator[Any]:
    """The random generators that a Dataset and its transforms keep as attributes."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
    if isinstance(value, kinds):
        yield value
    elif depth and not isinstance(value, type | type(np)):
        is_sequence = isinstance(value, list | tuple)
        children = value if is_sequence else getattr(value, "__dict__", {}).values()
        for child in children if len(children) < 100 else []:
            yield from _find_generators(child, depth - 1)
