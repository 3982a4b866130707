"""The types of config values, and their conversion from command-line or YAML text."""

import json
import os
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeFloat, PositiveInt

NULL_VALUES = ("none", "null", "~", "")
OFF_VALUES = (*NULL_VALUES, "no", "off", "false")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SYNONYMS = {"gray": "grey", "color": "colour", "rgb": "colour", "gpu": "cuda"}
OBJECT_PREFIX = "object:"  # Starts the name of a model or data object passed to `digits.train`.
IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")


class RawText(str):
    """An unparsed scalar from a file or the command line."""


def map_off_to(replacement: Any) -> BeforeValidator:
    """Convert `no`, `off`, `None` and the other OFF_VALUES values to `replacement`."""
    return BeforeValidator(lambda value: replacement if str(value).lower() in OFF_VALUES else value)


def require_name(*built_in: str) -> BeforeValidator:
    """Accept a case-insensitive `built_in` name or an import path."""

    def validate_name(value: Any) -> Any:
        if (name := str(value).lower()) in built_in:
            return name
        if not IMPORT_PATH.fullmatch(str(value)) or str(value).startswith(OBJECT_PREFIX):
            raise ValueError(f"should be {' or '.join([*built_in, 'module:name'])}")
        return value

    return BeforeValidator(validate_name)


def _normalize_choice(value: Any) -> Any:
    return SYNONYMS.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _parse_list(value: Any) -> Any:
    """Parse `128` or `128,64` as a list."""
    if str(value).lower() in OFF_VALUES:
        return []
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float | dict) else value


def _join_columns(value: Any) -> Any:
    """Write a list, or `[a,b]`, as `a,b`."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return re.sub(r"^\[(.*,.*)]$", r"\1", value) if isinstance(value, str) else value


def _parse_integer(value: Any) -> Any:
    """Accept `1e4`. Refuse `10.000`, whose point may be a thousands separator."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d{3})+", value.strip()):
        raise ValueError("should be an integer with no separator")
    is_scientific = isinstance(value, str) and value.lower().strip("+-0123456789.") == "e"
    return float(value) if is_scientific else value


def normalize_model_name(value: Any) -> Any:
    """Prefix `timm/` to a name that is neither built in nor an import path."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("sequential", "reader", "resnet18", "resnet50"):
        return value.lower()
    name = re.sub(r"^(hf[-_]hub:)?timm[/:]", "", value, flags=re.IGNORECASE)
    if ":" not in name and (name.count(".") > 1 or name.partition(".")[2][:1].isupper()):
        return ":".join(name.rsplit(".", 1))  # As in package.module.Class.
    return name if ":" in name else f"timm/{name}"


def _parse_image_size(value: Any) -> Any:
    """Parse `32`, `32,48` or `32x48` as height and width."""
    if str(value).lower() in (*OFF_VALUES, "auto"):
        return None
    sides = _parse_list(value.lower().replace("x", ",") if isinstance(value, str) else value)
    return list(sides) * 2 if isinstance(sides, list | tuple) and len(sides) == 1 else sides


def infer_types(value: Any) -> Any:
    """Infer the types of a plug-in's arguments, which have no schema."""
    if isinstance(value, dict):
        return {str(name): infer_types(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [infer_types(item) for item in value]
    if not isinstance(value, RawText):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    with suppress(ValueError):
        return json.loads(re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", value))
    return (BOOLEANS | {"none": None, "~": None}).get(value.lower(), str(value))


def _parse_weights(value: Any) -> Any:
    return "balanced" if _normalize_choice(value) == "balanced" else _parse_list(value)


T = TypeVar("T")
Choice = Annotated[T, BeforeValidator(_normalize_choice)]
Nullable = Annotated[T | None, map_off_to(None)]
# A name of the user's own, which may well be `no` or `off`.
OptionalName = Annotated[
    str | None, BeforeValidator(lambda v: None if str(v).lower() in NULL_VALUES else v)
]
ColumnList = Annotated[OptionalName, BeforeValidator(_join_columns)]
ListOf = Annotated[list[T], BeforeValidator(_parse_list)]
Count = Annotated[PositiveInt, Field(lt=2**31), BeforeValidator(_parse_integer)]
NonNegative = Annotated[NonNegativeFloat, map_off_to(0)]
Pixels = Annotated[NonNegative, Field(le=512)]
Fraction = Annotated[float, Field(ge=0, lt=1), map_off_to(0)]
AutoFraction = Annotated[
    Fraction | None,
    BeforeValidator(lambda v: None if str(v).lower() in (*NULL_VALUES, "auto") else v),
]
Flag = Annotated[bool, map_off_to(False)]
AutoFlag = Choice[Literal["auto"] | Flag]
Width = Annotated[PositiveInt, Field(le=65536)]
Side = Annotated[PositiveInt, Field(le=1024)]
SidePair = Annotated[list[Side], Field(min_length=2, max_length=2)]
ImageSize = Annotated[SidePair | None, BeforeValidator(_parse_image_size)]
ClassWeights = Annotated[list[NonNegative] | Literal["balanced"], BeforeValidator(_parse_weights)]
Arguments = Annotated[dict[str, JsonValue], BeforeValidator(infer_types)]
