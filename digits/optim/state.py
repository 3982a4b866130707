"""Any optimizer's state, keyed by parameter name and so the same on any device."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

# These configure the optimizer in this process, and are not training state.
UNSAVED_KEYS = {"params", "param_names", "lr", "fused", "foreach", "capturable"}


def get_optimizer_state_dict(optimizer: Optimizer, named: Mapping[str, Tensor]) -> dict[str, Any]:
    saved = optimizer.state_dict()
    names = _get_parameter_names(optimizer, saved, named)
    groups = [
        {
            key: value
            for key, value in group.items()
            if key not in UNSAVED_KEYS and not callable(value)
        }
        for group in saved["param_groups"]
    ]
    state = {names.get(key, key): value for key, value in saved["state"].items()}
    return saved | {"state": state, "param_groups": groups}


def load_optimizer_state_dict(
    optimizer: Optimizer, named: Mapping[str, Tensor], saved: dict[str, Any]
) -> None:
    """It replaces the tensors of `saved` one by one, so that they are never in memory twice."""
    states = saved["state"]
    for name in states:
        copy_tensor = partial(_copy_state_tensor, parameter=named.get(name))
        states[name] = tree_map_only(Tensor, copy_tensor, states[name])
    saved = tree_map_only(Tensor, torch.clone, saved | {"state": None}) | {"state": states}
    initial = optimizer.state_dict()
    indices = {
        name: index for index, name in _get_parameter_names(optimizer, initial, named).items()
    }
    # torch's loader rebuilds any container that it is given, and fails on some.
    state = {
        indices.get(name, name): {k: v for k, v in own.items() if not _is_container(v)}
        if name in named
        else own
        for name, own in saved["state"].items()
    }
    changes = saved.get("param_groups") or [{}] * len(initial["param_groups"])
    groups = [
        group | change for group, change in zip(initial["param_groups"], changes, strict=True)
    ]
    state = initial["state"] | state
    with torch.optim.preserve_state_dtype_on_load():
        optimizer.load_state_dict(initial | saved | {"state": state, "param_groups": groups})
    for name, parameter in named.items():
        for key, value in saved["state"].get(name, {}).items():
            loaded = optimizer.state[parameter]
            if _is_container(value):
                to_device = partial(Tensor.to, device=parameter.device)
                loaded[key] = tree_map_only(Tensor, to_device, value)
            elif isinstance(value, Tensor) and key in loaded and value.shape == parameter.shape:
                loaded[key] = value


def _copy_state_tensor(value: Tensor, parameter: Tensor | None) -> Tensor:
    """A file's tensors are not aligned in memory as torch's own are, which changes the rounding."""
    if parameter is None or value.shape != parameter.shape:
        return value.clone()
    # Fused kernels need the state in its parameter's memory layout.
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _is_container(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Tensor)


def _get_parameter_names(
    optimizer: Optimizer, packed: dict[str, Any], named: Mapping[str, Tensor]
) -> dict[Any, str]:
    """The name of each parameter, by the index that it has in a packed state dict."""
    names = {id(parameter): name for name, parameter in named.items()}
    return {
        index: names[id(parameter)]
        for group, packed_group in zip(optimizer.param_groups, packed["param_groups"], strict=True)
        for parameter, index in zip(group["params"], packed_group["params"], strict=True)
        if id(parameter) in names
    }
