"""Names of splits and of groups, in file names, directory names and tables."""

import re
from pathlib import Path

SPLIT_PATTERNS = {
    "train": "train(ing)?|trn",
    "validation": "val(id(ation)?)?|dev",
    "test": "test(ing)?|tst|t10k",
}
FLAG_NAME = re.compile(r"is[^a-z]?(val(id(ation)?)?|test|train(ing)?)")
GROUP_NAME = re.compile(
    r"((.*[^a-z])?(k?fold|patient|subject|participant|person|writer|author|user|donor|case|study"
    r"|lesion|slide|video|session|pid|mrn)|group)([^a-z]?(id|uid|no|nr|num|number|name|code))?"
)


def is_group_name(name: str) -> bool:
    """Whether it is plainly an identifier, as `patient_id` is. `person` may be a class."""
    match = GROUP_NAME.fullmatch(to_snake_case(name))
    return bool(match and (match[5] in ("id", "uid") or match[3] in ("fold", "kfold", "mrn")))


def get_file_split(path: Path) -> str | None:
    """The split of `val.txt`, of `val/metadata.csv`, or of Kaggle's other files."""
    if split := parse_split_name(path.name) or parse_split_name(path.parent.name):
        return split
    if re.search("submission|solution", path.name, re.IGNORECASE):
        return "test"
    return "train" if path.stem.lower() == "labels" else None


def to_snake_case(name: str) -> str:
    """Convert `TestImages` to `test_images`, and `Xtrain` to `x_train`."""
    return re.sub("(?<=[a-z])(?=[A-Z])|(?<=^[xXyY])(?=[tTvV])", "_", name).lower()


def is_only_split_name(name: str) -> bool:
    pattern = "|".join(SPLIT_PATTERNS.values())
    return bool(re.fullmatch(rf"({pattern})[-_ ]?(set|data|images)?", name.lower()))


def parse_split_name(name: str) -> str | None:
    """Return the split in a `name` such as `training_set` or `x_val.npy`, if it has exactly one."""
    name = to_snake_case(name)
    matches = [
        split
        for split, pattern in SPLIT_PATTERNS.items()
        if re.search(rf"(?<![a-z])({pattern})(set|data|images)?(?![a-z])", name)
    ]
    return matches[0] if len(matches) == 1 else None
