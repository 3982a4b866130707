"""Parsing YAML files and command lines into layers of dotted keys.

Scalars stay unparsed text until the schema converts them. YAML's implicit typing would parse
`1e-3` as a string, `010` as 8 and a directory named `no` as False.
"""

import inspect
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from digits.config.keys import KEYS, flatten_keys
from digits.config.types import RawText, infer_types
from digits.errors import UserError
from digits.files import escape_undecodable, read_text

MAX_VALUES = 200_000

Layer = dict[str, Any]


class _TextLoader(yaml.BaseLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        @cache
        def count_values(node: yaml.Node) -> int:
            """The size after aliases are expanded, which can be exponential in the file's."""
            if isinstance(node, yaml.MappingNode):
                return 1 + sum(count_values(value) for _, value in node.value)
            return 1 + sum(map(count_values, node.value)) if isinstance(node.value, list) else 1

        if count_values(node) > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"over the limit of {MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_scalar(self, node: Any) -> str:
        text = super().construct_scalar(node)
        return text if node.style else RawText(text)  # A quoted scalar is always a string.

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for name, _ in node.value:
            if str(name.value) in seen:
                problem = f"{name.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


def parse_file(path: Path) -> Layer:
    tree = parse_yaml(read_text(path), str(path))
    if not isinstance(tree, dict):
        raise UserError(f"{path} must contain a mapping of key: value")
    layer = _build_layer(list(tree.items()), f" in {path}")
    # YAML gives a section with only comments an empty value, which must not turn it off.
    sections = {name.rpartition(".")[0] for name in KEYS} - KEYS.keys()
    return {name: value for name, value in layer.items() if value != "" or name not in sections}


def format_yaml(*trees: dict[str, Any]) -> str:
    """Return documents that `parse_file` reads back with the same types."""

    class Dumper(yaml.SafeDumper):
        def represent_text(self, text: str) -> yaml.Node:
            style = None if infer_types(RawText(text)) == text else "'"
            return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    Dumper.add_representer(str, Dumper.represent_text)
    return yaml.dump_all(trees, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def parse_assignments(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Parse `key=value`, `--key=value` and `--key value`."""
    pairs, remaining = [], iter(arguments)
    for argument in remaining:
        name, equals, text = argument.partition("=")
        value = text if equals else None
        if not equals and argument.startswith("--"):
            value = next(remaining, None)
        if value is None:
            raise UserError(f"expected key=value, not {argument}")
        pairs.append((_normalize_key(name.removeprefix("--")), value))
    return pairs


def parse_arguments(arguments: Sequence[str]) -> Layer:
    pairs: list[tuple[str, Any]] = []
    for name, value in parse_assignments(arguments):
        is_text = name in KEYS and KEYS[name].annotation in (str, str | None)
        is_nested = value.startswith(("[", "{")) and not is_text
        # pydantic cannot convert a subclass of str that holds a file name's undecodable bytes.
        text = RawText(value) if escape_undecodable(value) == value else value
        pairs.append((name, parse_yaml(value, name) if is_nested else text))
    return _build_layer(pairs, "")


def parse_mapping(overrides: Mapping[str, Any]) -> Layer:
    """Parse overrides from Python, converting Paths, classes and functions to strings."""

    def serialize_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: serialize_value(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(serialize_value, value))
        if (inspect.isclass(value) or inspect.isfunction(value)) and "<" not in value.__qualname__:
            return f"{value.__module__}:{value.__qualname__}"
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):  # NumPy and torch scalars and arrays.
            return value.tolist()
        if not isinstance(value, str | int | float | None):
            raise UserError(
                f"cannot store an override of type {type(value).__name__}: pass a class or "
                "function that is defined at the top level of a file or cell, with its `args`"
            )
        return value

    return _build_layer(list(serialize_value(overrides).items()), "")


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {error.problem}") from None
    except yaml.YAMLError, RecursionError:
        raise UserError(f"{source} is not valid UTF-8 YAML") from None


def _normalize_key(name: str) -> str:
    schema_key, marker, argument_name = name.partition("args.")
    return schema_key.strip().lower().replace("-", "_") + marker + argument_name


def _build_layer(pairs: list[tuple[str, Any]], location: str) -> Layer:
    layer = {}
    # Flatten each pair separately to detect `optimizer.lr` duplicated by `optimizer: {lr}`.
    for name, value in (item for pair in pairs for item in flatten_keys(dict([pair])).items()):
        if _normalize_key(name) in layer:
            raise UserError(f"{name} is given twice{location}")
        layer[_normalize_key(name)] = value
    return layer
