"""The parameter groups of a built-in optimizer: their weight decay, and each layer's rate."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from typing import Any

from torch import Tensor, nn

Group = dict[str, Any]


def exempt_from_decay(named: Mapping[str, Tensor], network: nn.Module | None) -> list[Group]:
    """Biases, norms and what the network's `no_weight_decay()` names get none, as in timm."""
    patterns: Collection[str] = getattr(network, "no_weight_decay", tuple)()
    decayed, exempt = list[Tensor](), list[Tensor]()
    for name, parameter in named.items():
        is_named = name.endswith(".bias") or any(fnmatch(name, each) for each in patterns)
        (exempt if parameter.ndim <= 1 or is_named else decayed).append(parameter)
    groups: list[Group] = [{"params": decayed}, {"params": exempt, "weight_decay": 0}]
    return [group for group in groups if group["params"]]


def split_by_layer(
    groups: list[Group], network: nn.Module, lr: float, layer_decay: float
) -> list[Group]:
    """The head keeps its rate, and each layer before it has `layer_decay` times the next one's."""
    from timm.optim import param_groups_layer_decay  # A slow import.

    layers = param_groups_layer_decay(network, layer_decay=layer_decay)
    scales = {parameter: each["lr_scale"] for each in layers for parameter in each["params"]}
    split = []
    for group in groups:
        by_scale = defaultdict[float, list[Tensor]](list)
        for parameter in group["params"]:
            by_scale[scales.get(parameter, 1)].append(parameter)
        rate = group.get("lr", lr)
        split += [group | {"params": own, "lr": rate * scale} for scale, own in by_scale.items()]
    return split
