"""Label text: normalizing it, and matching one source's labels to a model's classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import compress
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from digits.errors import UserError
from digits.terminal import format_truncated_list

MAX_CLASSES = 100_000
MISSING_LABELS = {"", "nan", "n/a", "#n/a", "null"}  # As spreadsheets and pandas write no value.
TAG_SEPARATOR = "|"
SYNSET = re.compile(r"n\d{8} .+")
MULTILABEL_HINT = "if the columns are tags, set model.task=multilabel"


class Labels(NamedTuple):
    """The distinct labels of a split, and each sample's index into them."""

    names: list[str]
    codes: np.ndarray | None  # None if only reading each sample gives its label.

    @classmethod
    def from_values(cls, values: np.ndarray | Sequence[str]) -> Labels:
        if isinstance(values, np.ndarray):
            names, codes = np.unique(values, return_inverse=True)
            return cls(list(map(str, names)), codes)
        indices = {name: index for index, name in enumerate(sorted(set(values)))}
        return cls(list(indices), np.fromiter(map(indices.get, values), np.int64, len(values)))

    def select(self, indices: np.ndarray) -> Labels:
        """The labels of some samples, without the names that no longer occur."""
        if self.codes is None:
            return self
        is_present = np.bincount(codes := self.codes[indices], minlength=len(self.names)) > 0
        return Labels(list(compress(self.names, is_present)), (is_present.cumsum() - 1)[codes])

    def to_list(self) -> list[str]:
        assert self.codes is not None
        return [self.names[code] for code in self.codes.tolist()]


class LabelRules(NamedTuple):
    is_verbatim: bool = False  # Whether `07` and `7` are different labels.
    allows_empty: bool = False
    # Whether a numeric label is a class index or a one-hot or multi-hot row, and not a quantity.
    has_classes: bool = False
    has_tags: bool = False  # Whether a label is a set of classes.


class TargetEncoder(Protocol):
    """The part of a `Task` that loading data needs."""

    label_rules: ClassVar[LabelRules]
    classes: list[str]

    def encode_targets(self, labels: Sequence[str]) -> np.ndarray: ...


def normalize_label(name: str) -> str:
    """7, 07, 7.0 and 7.0e+00, as NumPy saves it, are one label. 7,000 is another."""
    name = name.strip()
    is_number = re.fullmatch(r"\d{1,15}([.,]\d*)?([eE][-+]\d\d?)?", name)
    has_thousands = re.fullmatch(r"\d+,\d{3}", name)
    if is_number and not has_thousands and (number := float(name.replace(",", "."))).is_integer():
        return str(int(number))
    return name


def normalize_text(label: str) -> str:
    """Normalize a label that is read symbol by symbol: one space for any run, and one dash."""
    text = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFC", label))
    return " ".join(text.split())


def casefold_label(name: str) -> str:
    """`Zero` and `zero` are one class, but the letters `A` and `a` are two."""
    name = unicodedata.normalize("NFC", name)
    return name.casefold() if len(name) > 1 else name


def get_label_key(name: str) -> str:
    """The same for all spellings of a label, such as `07` and `7`, or `Cat` and `cat`."""
    return casefold_label(normalize_label(name))


def sort_labels(names: Iterable[str]) -> list[str]:
    """The distinct names: integers by value, then the rest alphabetically."""
    return sorted(
        set(names), key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name)
    )


def find_similar_labels(names: Iterable[str]) -> list[list[str]]:
    """The groups of two or more names that differ only in spelling."""
    groups = defaultdict[str, dict[str, str]](dict)
    for name in names:
        groups[get_label_key(name)][_to_spelling(name)] = name
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def to_classes(
    labels: Iterable[str], keeps_spelling: bool = False, max_count: int = MAX_CLASSES
) -> list[str]:
    """The sorted class names. Unless `keeps_spelling`, one stands for all of its spellings."""
    classes: dict[str, str] = {}
    for label in labels:
        if keeps_spelling:
            classes.setdefault(_to_spelling(label), label.strip())
        else:
            classes.setdefault(get_label_key(label), normalize_label(label))
    if len(classes) > max_count:
        raise UserError(f"the data has {len(classes):,} labels, over the limit of {max_count:,}")
    return sort_labels(classes.values())


def match_labels(names: Iterable[str], classes: Sequence[str]) -> list[int | None]:
    """The index of the class of each name, or of the only class that it is a spelling of."""
    return list(map(_create_matcher(tuple(classes)), names))


@lru_cache(4)
def _create_matcher(classes: tuple[str, ...]) -> Callable[[str], int | None]:
    exact = {_to_spelling(name): index for index, name in enumerate(classes)}
    by_key: dict[str, int | None] = {}
    for index, key in enumerate(map(get_label_key, classes)):
        by_key[key] = None if key in by_key else index
    if all(map(SYNSET.fullmatch, classes)):
        by_key = _list_synset_aliases(classes) | by_key
    return cache(lambda name: exact.get(_to_spelling(name), by_key.get(get_label_key(name))))


def _list_synset_aliases(classes: Sequence[str]) -> dict[str, int | None]:
    """Data sets name an ImageNet class by its index, WordNet id, description or first word."""
    aliases, exact, counts = dict[str, int | None](), dict[str, int | None](), Counter[str]()
    for index, name in enumerate(classes):
        synset_id, _, description = name.casefold().partition(" ")
        first_name = description.partition(",")[0]
        aliases[first_name] = None if first_name in aliases else index
        counts[description] += 1
        number = counts[description]  # Hugging Face writes the second crane as crane2.
        names = (
            [description]
            if number == 1
            else [f"{description}{number}", f"{description} ({number})"]
        )
        exact |= dict.fromkeys([str(index), synset_id, *names], index)
    return aliases | exact


def get_class_indices(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    indices = match_labels(names, classes)
    if None in indices:
        raise UserError(
            f"the data has a label {names[indices.index(None)]!r}, "
            f"and the model knows only {format_truncated_list(classes, 12)}"
        )
    return np.array(indices, np.int64)


def _to_spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()) or name


def format_label(
    target: np.ndarray, rules: LabelRules, classes: Sequence[str] | None = None
) -> str:
    """The label text of a number or a vector: the names of its classes, or its numbers."""
    if target.size == 1 or not rules.has_classes:
        return " ".join(str(int(n)) if float(n).is_integer() else str(n) for n in target.ravel())
    if np.isin(target, (0, 1)).all():
        indices = np.flatnonzero(target).tolist()
    elif target.min() >= 0 and abs(target.sum() - 1) <= 0.01:
        indices = [int(target.argmax())]
    else:
        raise ValueError("a label should be one number, or a one-hot or multi-hot row")
    return TAG_SEPARATOR.join(classes[n] if classes else str(n) for n in indices)
