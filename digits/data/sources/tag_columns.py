"""Tags that a table gives as one column of 0/1 values for each."""

import re
from collections.abc import Mapping, Sequence

from digits.data.labels import TAG_SEPARATOR, casefold_label
from digits.data.sources.csv_rows import AmbiguousColumnError
from digits.errors import UserError

BINARY_VALUE = re.compile(r"[01]([.,]0+)?(e\+0+)?|true|false", re.IGNORECASE)


def is_binary(values: Sequence[str]) -> bool:
    return all(map(BINARY_VALUE.fullmatch, set(values)))


def check_tag_names(origin: object, tags: Sequence[str]) -> None:
    if len(set(map(casefold_label, tags))) < len(tags) or any(TAG_SEPARATOR in t for t in tags):
        raise UserError(f"{origin}: the names of tag columns must be distinct and not contain |")


def join_tags(location: str, tags: Sequence[str], values: Sequence[str]) -> str:
    """The label of one row, as in `cat|dog`."""
    set_tags = []
    for tag, value in zip(tags, values, strict=True):
        if not BINARY_VALUE.fullmatch(value):
            raise UserError(
                f"{location}, column {tag}: {value!r} is not 0 or 1; correct it, or select the "
                "label columns with data.label_column"
            )
        if value[0] in "1tT":
            set_tags.append(tag)
    return TAG_SEPARATOR.join(set_tags)


def refuse_other_tags(origin: str, tag: str, other_columns: Mapping[str, Sequence[str]]) -> None:
    """A label column of 0/1 values is the only tag only if no other column could be one."""
    if others := [name for name, values in other_columns.items() if is_binary(values)]:
        raise AmbiguousColumnError(
            f"{origin} has several columns that could be tags: list them, as in "
            f"data.label_column={','.join([*others, tag])}"
        )
