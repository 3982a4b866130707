"""Refusing data that would train or score wrongly. A stored run's data is not checked again."""

import re
from collections.abc import Sequence

import numpy as np

from digits.data.labels import TAG_SEPARATOR, LabelRules, find_similar_labels, normalize_label
from digits.data.sources.base import SampleSource
from digits.errors import UserError

# A failed formula in any locale, such as #VALUE!, #¿NOMBRE? or #NV, and R's and pandas' no value.
ERROR_VALUE = re.compile(r"#[^\s#]+[!?]|#N/?[ABDV]|#{3,}|Err:\d{3}|NA|<NA>|NaT")
DECIMAL_NUMBER = re.compile(r"[-+]?(\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?|\d+e-\d+|inf)", re.IGNORECASE)
OVERRIDE_HINT = "set data.check_labels=no"


def check_source(source: SampleSource, rules: LabelRules, checks_labels: bool) -> None:
    if source.layout_errors:
        raise UserError(source.layout_errors[0])
    if not (checks_labels and (source.has_typed_labels or rules.has_tags)):
        return
    names, codes = source.get_labels(rules)
    parts = [name.split(TAG_SEPARATOR) if rules.has_tags else [name] for name in names]
    for code, labels in enumerate(parts):
        if label := next(filter(ERROR_VALUE.fullmatch, map(str.strip, labels)), None):
            raise UserError(
                f"{source.get_label_location(int(np.argmax(codes == code)))}: the label {label} "
                f"is an error or a missing value: correct it or, to keep it, {OVERRIDE_HINT}"
            )
    is_categorical = rules.has_classes and not rules.is_verbatim
    similar = find_similar_labels(label for labels in parts for label in labels)
    if is_categorical and similar:
        hint = "" if rules.has_tags else f" or, if they are two classes, {OVERRIDE_HINT}"
        raise UserError(
            f"{source.origin} has the labels {similar[0][0]!r} and {similar[0][1]!r}: "
            f"spell them alike{hint}"
        )


def refuse_quantities(source: SampleSource, labels: Sequence[str]) -> None:
    """Each distinct value of a measurement would become a class."""
    decimals = [label for label in labels if DECIMAL_NUMBER.fullmatch(normalize_label(label))]
    numbers = [label for label in labels if normalize_label(label).lstrip("-").isdecimal()]
    if source.has_typed_labels and decimals and len(decimals) + len(numbers) == len(labels):
        raise UserError(
            f"{source.origin} has quantities such as {decimals[0]} for labels: use a regression "
            f"task (model.task=module:Class) or, to make each a class, {OVERRIDE_HINT}"
        )
