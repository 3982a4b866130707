"""Dotted config keys: listing them, comparing configs, and finding keys that have no effect."""

import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from digits.config.schema import Config
from digits.config.sections import Section, TaggedSection
from digits.errors import UserError


def _iter_fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every documented key, with N as the placeholder for a list index."""
    section = section.merge_variants() if issubclass(section, TaggedSection) else section
    for name, field in section.model_fields.items():
        is_list = get_origin(field.annotation) is list
        child = get_args(field.annotation)[0] if is_list else field.annotation
        if field.description:
            yield prefix + name, field
        if isinstance(child, type) and issubclass(child, Section):
            yield from _iter_fields(child, f"{prefix}{name}.N." if is_list else f"{prefix}{name}.")


KEYS = dict(_iter_fields(Config))
# Keys that may change on resume: they control only execution and monitoring.
# The data is compared by content, so its location and column names may change.
MUTABLE_ON_RESUME = {
    *("run_dir", "stop_at_step", "precision", "threads", "accumulate", "cuda_graph", "compile"),
    *("log_every", "test_every_epoch", "eval_batch_size", "checkpoints", "wandb", "epochs"),
    *("device", "sync_batch_norm", "unused_parameters", "profile", "capture", "deterministic"),
    *("data.source", "data.rehearse", "data.stream", "data.workers"),
    *("data.image_column", "data.label_column", "distill.teacher", "prune"),
}


def is_mutable_on_resume(key: str) -> bool:
    return key in MUTABLE_ON_RESUME or key.partition(".")[0] in MUTABLE_ON_RESUME


def flatten_keys(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten_keys(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def assign_key(tree: dict[str, Any], name: str, value: Any) -> None:
    node: Any = tree
    *parents, last = name.split(".")
    for part, next_part in zip(parents, [*parents[1:], last], strict=False):
        if isinstance(node, list):
            node = node[_parse_index(node, part, name)]
        elif isinstance(node, dict):
            if not isinstance(node.get(part), dict | list):
                node[part] = [] if next_part.isdecimal() and ".args." not in name else {}
            node = node[part]
    if isinstance(node, list):
        node[_parse_index(node, last, name)] = value
    elif isinstance(node, dict):
        node[last] = value
    else:
        raise UserError(f"unknown key {name}")


def _parse_index(items: list[Any], part: str, name: str) -> int:
    if not (part.isdecimal() and int(part) < len(items)):
        raise UserError(f"{name}: {part} is not a zero-based index into {len(items)} items")
    return int(part)


def _get_default(key: str) -> Any:
    field = KEYS.get(re.sub(r"^stages\.\d+\.", "", key))
    return field and field.default


def find_differences(*trees: dict[str, Any]) -> dict[str, list[Any]]:
    """Map each key that differs to its value in every tree. A missing key has its default."""
    flats = [flatten_keys(tree) for tree in trees]
    keys = dict.fromkeys(key for flat in flats for key in flat)
    rows = {key: [flat.get(key, _get_default(key)) for flat in flats] for key in keys}
    return {key: row for key, row in rows.items() if any(value != row[0] for value in row)}


def find_unused_settings(config: Config) -> Iterator[tuple[str, str, str]]:
    """Yield (key, causing key, error message) for each non-default value that has no effect."""
    sections = {f"{name}.": value for name, value in config if isinstance(value, Section)}
    stages = enumerate(config.stages)
    sections |= {f"stages.{i}.optimizer.": each.optimizer for i, each in stages if each.optimizer}
    for prefix, section in (sections | {"": config}).items():
        rules = [*section.find_unused_keys(), (section.model_extra or (), "name", "")]
        for key, cause, hint in [(key, c, h) for keys, c, h in rules for key in keys]:
            value, cause_value = attrgetter(key, cause)(section)
            if value != _get_default(prefix + key):
                message = f"{prefix}{key} does nothing with {prefix}{cause}={cause_value}"
                yield prefix + key, prefix + cause, message + hint.format(prefix=prefix)


def reset_keys(config: Config, keys: Iterable[str]) -> Config:
    """Return a copy of `config` with `keys` at their defaults."""
    tree = config.model_dump()
    for key in keys:
        assign_key(tree, key, _get_default(key))
    return Config.model_validate(tree)
