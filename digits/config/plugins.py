"""Importing, binding and hashing plug-ins: user code that the config names by import path."""

import hashlib
import inspect
import pkgutil
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from digits.config.schema import Config, is_import_path
from digits.errors import UserError, summarize_error

_sources: dict[str, tuple[object, bytes]] = {}  # Module name -> (spec, file contents).


def import_object(key: str, path: str) -> Any:
    # The `digits` command, unlike `python train.py`, omits the working directory from sys.path.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        plugin = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{key}={path}: {summarize_error(error)}") from None
    if not callable(plugin):
        raise UserError(f"{key}={path} is not a class or a function")
    return plugin


def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Leave annotations unevaluated: they may use names imported under TYPE_CHECKING."""
    return inspect.signature(function, annotation_format=Format.STRING)


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with suppress(ValueError):  # Built-ins have no signature.
        return _get_signature(function).parameters
    return {}


def bind_arguments(
    key: str, path: str, function: Callable[..., Any], leading: int, arguments: Mapping[str, Any]
) -> Callable[..., Any]:
    """Bind `arguments`, checking that `function` accepts them after `leading` positional ones."""
    try:
        with suppress(ValueError):
            _get_signature(function).bind(*[None] * leading, **arguments)
    except TypeError as error:
        raise UserError(f"{key}={path}: {summarize_error(error)}") from None
    return partial(function, **arguments) if arguments else function


def build_callable(
    key: str, path: str, plugin: Any, leading: int, arguments: Mapping[str, Any]
) -> Callable[..., Any]:
    """Instantiate a class with `arguments`, or bind them to a function."""
    if inspect.isclass(plugin):
        return bind_arguments(key, path, plugin, 0, arguments)()
    return bind_arguments(key, path, plugin, leading, arguments)


def get_import_paths(config: Config) -> list[str]:
    names = [config.model.name, config.model.task, config.loss.name, config.schedule.name]
    names += [each.name for each in config.optimizers] + [each.name for each in config.callbacks]
    sources = [name for name in (config.data.source, config.data.rehearse) if name]
    return list(dict.fromkeys(filter(is_import_path, names + sources)))


def hash_plugin_sources(config: Config) -> dict[str, str]:
    """Hash each plug-in's module file or, in a notebook, its own source."""
    digests = {}
    for path in get_import_paths(config):
        plugin, source = import_object("plug-in", path), b""
        with suppress(OSError, TypeError):
            source = inspect.getsource(plugin).encode()
        with suppress(OSError, TypeError, AttributeError):
            source = _read_module_source(inspect.getmodule(plugin))
        digests[path] = hashlib.sha256(source).hexdigest()[:16]
    return digests


def _read_module_source(module: Any) -> bytes:
    """Cache the file per module spec: edits take effect only on a reload, which replaces it."""
    spec, source = _sources.get(module.__name__, (None, None))
    if source is None or spec is not module.__spec__:
        source = Path(module.__file__).read_bytes()
        _sources[module.__name__] = module.__spec__, source
    return source
