"""Nested state as named tensors and a JSON skeleton, which safetensors can hold with no pickle."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from digits.errors import UserError

Tensors = dict[str, Tensor]
CONTAINERS: dict[str, type] = {"tuple": tuple, "set": set}


def pack_state(state: Any) -> tuple[Any, Tensors]:
    """Tensors are copied to the CPU, and named by their path, as in `model.network.1.weight`."""
    tensors = Tensors()

    def store_tensor(tensor: Tensor, path: str) -> str:
        while path in tensors:
            path += "'"
        tensors[path] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return path

    def pack_value(value: Any, path: str) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return {"tensor": store_tensor(value, path)}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: store_tensor(torch.from_numpy(np.array(value)), path)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, Mapping):
            prefix = f"{path}." if path else ""
            return {
                "dict": [
                    [pack_value(k, path), pack_value(v, f"{prefix}{k}")] for k, v in value.items()
                ]
            }
        if not isinstance(value, list | tuple | set | deque):
            raise UserError(
                f"cannot save {path}, a {type(value).__name__}: state may hold tensors, arrays, "
                "numbers, text, and lists, tuples, sets and dicts of those"
            )
        items = [pack_value(item, f"{path}.{n}") for n, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        for name, container in CONTAINERS.items():
            if isinstance(value, container):
                return {name: items}
        return items

    return pack_value(state, ""), tensors


def unpack_state(skeleton: Any, tensors: Tensors) -> Any:
    if isinstance(skeleton, list):
        return [unpack_state(item, tensors) for item in skeleton]
    if not isinstance(skeleton, dict):
        return skeleton
    [(kind, content)] = skeleton.items()
    match kind:
        case "tensor":
            return tensors[content]
        case "array":
            return tensors[content].numpy()
        case "scalar":
            return tensors[content].numpy()[()]
        case "float":
            return float(content)
        case "dtype":
            dtypes = {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}
            return dtypes[f"torch.{content}"]
        case "dict":
            return dict(unpack_state(content, tensors))
        case "deque":
            return deque(*unpack_state(content, tensors))
    return CONTAINERS[kind](unpack_state(content, tensors))
