"""How a new run's source is divided. The rule is stored, so that a resume repeats it."""

import re
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from digits.config.schema import Data
from digits.data.labels import LabelRules
from digits.data.sources.base import SampleSource, SourceSplits, get_training_source
from digits.data.sources.csv_rows import ColumnNames, resolve_column
from digits.data.sources.files import FileSource
from digits.data.sources.split_names import (
    FLAG_NAME,
    GROUP_NAME,
    parse_split_name,
    to_snake_case,
)
from digits.errors import UserError
from digits.images.pages import parse_page_name
from digits.terminal import format_truncated_list, log_warning

TEST_FRACTION = CALIBRATION_FRACTION = 0.1
MAX_LAZY_TEST_IMAGES = 20_000  # A Dataset can be of any length.
MAX_CALIBRATION_IMAGES = 2000
# A small source holds out up to this fraction to reach this count, as fewer say little of errors.
MAX_CALIBRATION_FRACTION, MIN_CALIBRATION_IMAGES = 0.2, 30
ID_NAME = re.compile(r"(.*[^a-z])?(id|uid|uuid)")
MIN_ID_COUNT = 10  # With fewer values, a column such as `sex_id` is an attribute.
PAGE_GROUP = "multi-page file"  # In place of a column's name.
FLAG_VALUES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class SplitRule(BaseModel):
    """The defaults are those of a stored rule that predates a field."""

    seed: int = 0
    test: float | None = None  # None is TEST_FRACTION if the source has no test split.
    validation: float = 0
    fold_count: int | None = None  # If set, the validation split is the fold `fold`.
    fold: int = 0
    fold_names: list[str] = []  # The values of `group_column`, if it gives the folds itself.
    calibration: float = 0
    calibrates_on_training: bool = True  # With fresh augmentation, if nothing is held out for it.
    by_content: bool = True  # Whether an image stays in its split when others are added or renamed.
    covers_classes: bool = False  # Whether samples are moved to give each split every class.
    is_stratified: bool = False
    split_column: str | None = None
    group_column: str | None = None
    columns: ColumnNames = ColumnNames()  # With which a rehearsed source is read.


def plan_split(
    sources: SourceSplits, config: Data, rules: LabelRules, by_content: bool, calibrates: bool
) -> SplitRule:
    source = get_training_source(sources)
    split_column = find_split_column(source)
    given = {name for name, each in sources.items() if each is not source}
    given |= set(read_split_column(source, split_column)) - {"train"} if split_column else set()
    if config.test and "test" in given:
        raise UserError(f"data.test does nothing with {config.source}, which has a test split")
    if config.folds and "validation" in given:
        raise UserError(f"data.folds cannot divide {config.source}, which has a validation split")
    has_validation = "validation" in given or bool(config.validation or config.folds)
    test = 0 if config.test is None and given else config.test
    if test == 0 and not (given or has_validation):
        raise UserError("data.test=0 leaves no images to score: add data.validation=0.1")
    size = np.clip(
        CALIBRATION_FRACTION * len(source), MIN_CALIBRATION_IMAGES, MAX_CALIBRATION_IMAGES
    )
    calibration = min(float(size) / len(source), MAX_CALIBRATION_FRACTION)
    needs_images = calibrates and not has_validation
    rule = SplitRule(
        seed=config.seed,
        test=test,
        validation=0 if "validation" in given else config.validation,
        fold_count=config.folds,
        fold=config.fold,
        calibration=calibration if needs_images else 0,
        calibrates_on_training=not calibrates,
        by_content=by_content,
        covers_classes=rules.has_classes and not rules.is_verbatim,
        split_column=split_column,
    )
    holds_out = bool(rule.test != 0 or rule.validation or rule.fold_count)
    rule.is_stratified = config.stratify and rule.covers_classes and (holds_out or needs_images)
    rule.group_column = _choose_group_column(source, config, rules, split_column, holds_out)
    if config.folds and rule.group_column and not config.test:
        groups = np.array(read_groups(source, rule.group_column) or [""])
        if split_column:
            groups = groups[read_split_column(source, split_column) == "train"]
        if "" not in (values := set(groups.tolist())) and len(values) == config.folds:
            rule.fold_names, rule.test = sorted(values, key=lambda name: (len(name), name)), 0
    _check_given_groups(sources, rule, is_declared=config.group_column != "auto")
    columns = dict.fromkeys(name for each in sources.values() for name in each.extra_columns)
    if unused := [name for name in columns if name not in (split_column, rule.group_column)]:
        names = format_truncated_list(unused, 50)
        log_warning(f"these columns of {config.source} are not used: {names}")
    return rule


def find_split_column(source: SampleSource) -> str | None:
    names = source.find_split_columns()
    if len(names) > 1:
        raise UserError(
            f"{source.origin} assigns splits in both {names[0]} and {names[1]}: "
            "use one `split` column of train, val or test"
        )
    return next(iter(names), None)


def read_split_column(source: SampleSource, name: str) -> np.ndarray:
    """The split of each sample."""
    values = source.extra_columns.get(name, [""])
    splits = {value: parse_split_name(value) for value in set(values)}
    if flag := FLAG_NAME.fullmatch(to_snake_case(name)):
        flagged = parse_split_name(flag[1])
        choices = {True: flagged, False: "validation" if flagged == "train" else "train"}
        flags = {value: FLAG_VALUES.get(value.lower().removesuffix(".0")) for value in splits}
        splits = {
            value: None if is_set is None else choices[is_set] for value, is_set in flags.items()
        }
    if invalid := [index for index, value in enumerate(values) if not splits[value]]:
        location, value = source.get_label_location(invalid[0]), values[invalid[0]]
        raise UserError(f"{location}: {name} is {value!r}, which names no split")
    return np.array([splits[value] for value in values])


def read_groups(source: SampleSource, name: str) -> list[str]:
    """The group of each sample, or "" if it has none."""
    if name == PAGE_GROUP:
        paths = source.paths if isinstance(source, FileSource) else []
        return [page[0] if ":" in p and (page := parse_page_name(p)) else "" for p in paths]
    values = source.extra_columns.get(name, [""] * len(source))
    return [value.casefold().removesuffix(".0") for value in values]


def _choose_group_column(
    source: SampleSource, config: Data, rules: LabelRules, split_column: str | None, holds_out: bool
) -> str | None:
    names = list(source.extra_columns)
    if config.group_column != "auto":
        if not (name := config.group_column):
            return None
        return names[resolve_column(source.origin, "data.group_column", name, names)]

    def find_candidates(pattern: re.Pattern[str], min_count: int) -> dict[str, list[str]]:
        columns = {
            name: groups
            for name in names
            if name != split_column and pattern.fullmatch(to_snake_case(name))
            if min_count
            <= len({*(groups := read_groups(source, name))} - {""})
            < sum(map(bool, groups))
        }
        if not (columns and rules.has_classes) or rules.is_verbatim:
            return columns
        labels = source.get_labels(
            rules
        ).to_list()  # A column such as `class_id` only repeats them.
        return {name: groups for name, groups in columns.items() if not _is_nested(labels, groups)}

    columns = find_candidates(GROUP_NAME, 2) or find_candidates(ID_NAME, MIN_ID_COUNT)
    if not columns and any(files := read_groups(source, PAGE_GROUP)):
        # With about one file for each label, a file is a collection of samples.
        file_count = len(set(files) - {""}) + files.count("")
        return PAGE_GROUP if file_count >= 2 * len(source.get_labels(rules).names) else None
    outermost = [n for n in columns if all(_is_nested(g, columns[n]) for g in columns.values())]
    if columns and not outermost and holds_out:
        raise UserError(
            f"{source.origin} may be grouped by {' or '.join(columns)}: set data.group_column to "
            "the one whose images must stay in one split, or to none"
        )
    return next(iter(outermost), None)


def _is_nested(inner: Sequence[str], outer: Sequence[str]) -> bool:
    """Whether each group of `inner` lies within one group of `outer`."""
    return len(set(zip(inner, outer, strict=True))) == len(set(inner))


def _check_given_groups(sources: SourceSplits, rule: SplitRule, is_declared: bool) -> None:
    if (column := rule.group_column) in (None, PAGE_GROUP):
        return
    pairs = set()
    for name, source in sources.items():
        splits: Sequence[str] = [name] * len(source)
        if rule.split_column and source is get_training_source(sources):
            splits = read_split_column(source, rule.split_column).tolist()
        pairs |= set(zip(read_groups(source, str(column)), splits, strict=True))
    groups, counts = np.unique([group for group, _ in pairs if group], return_counts=True)
    if shared := groups[counts > 1].tolist():
        message = f"{column} {format_truncated_list(shared, 3)} is in several of the given splits"
        if is_declared:
            raise UserError(f"{message}: move it to one, or set data.group_column=none")
        log_warning(f"{message}, which inflates the score")
