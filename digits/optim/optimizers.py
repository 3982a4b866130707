"""Building an optimizer by name or by import path."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from digits.config import schema
from digits.config.plugins import bind_arguments, get_parameters, import_object
from digits.distributed.ranks import SINGLE_PROCESS, Ranks
from digits.errors import UserError, summarize_error
from digits.optim.groups import Group, exempt_from_decay, split_by_layer
from digits.optim.muon import Muon, initialize_adam_state, initialize_muon_state


class OptimizerOptions(NamedTuple):
    muon_dtype: torch.dtype = torch.float32
    muon_ranks: Ranks = SINGLE_PROCESS  # The processes that share Muon's work.
    has_unit_row_muon: bool = False  # Muon's variant that normalizes each row, and decays biases.
    network: nn.Module | None = None  # For the groups, which may depend on its structure.
    decays_vectors: bool = False  # Whether SGD and Adam also decay biases and norms.


def build_optimizer(
    config: schema.Optimizer,
    named: Mapping[str, Tensor],
    head: Collection[str],
    matrices: Collection[str],
    options: OptimizerOptions,
) -> Optimizer:
    parameters = list(named.values())
    if not config.is_built_in:
        return _import_optimizer(config, parameters, options.network)
    optimizer: Optimizer
    lr, device = config.lr, parameters[0].device
    assert lr is not None
    shared: dict[str, Any] = {"weight_decay": config.weight_decay, "fused": True}
    groups: list[Group] = [{"params": parameters}]
    if config.name == "muon":
        groups = _create_muon_groups(config, named, head, matrices, options.has_unit_row_muon)
    elif config.weight_decay and not options.decays_vectors:
        groups = exempt_from_decay(named, options.network)
    if config.layer_decay < 1 and options.network is not None:
        groups = split_by_layer(groups, options.network, lr, config.layer_decay)
    if config.name == "sgd":
        optimizer = SGD(groups, lr, config.momentum, nesterov=config.nesterov, **shared)
        # The fused kernel would leave the state uninitialized if fp16 skipped the first step.
        initialize_state(optimizer)
    elif config.name == "muon":
        betas = config.momentum, config.beta2
        optimizer = Muon(groups, lr, betas, options.muon_dtype, options.muon_ranks)
    else:
        kind, betas = Adam if config.name == "adam" else AdamW, (config.momentum, config.beta2)
        optimizer = kind(groups, lr, betas, capturable=device.type == "cuda", **shared)
    return optimizer


def initialize_state(optimizer: Optimizer) -> None:
    """Create the state that a built-in optimizer would create in its first step."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            if group.get("muon"):
                initialize_muon_state(state, parameter, group["unit_rows"])
            elif not isinstance(optimizer, SGD):
                initialize_adam_state(state, parameter)
            elif group["momentum"] and not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)


def _create_muon_groups(
    config: schema.Optimizer,
    named: Mapping[str, Tensor],
    head: Collection[str],
    matrices: Collection[str],
    has_unit_rows: bool,
) -> list[Group]:
    hidden = [p for name, p in named.items() if name in matrices and name not in head]
    heads = [p for name, p in named.items() if p.ndim > 1 and name in head]
    decayed = {*matrices, *head}
    vectors = [p for name, p in named.items() if p.ndim < 2 or name not in decayed]
    decay, adam = {"weight_decay": config.weight_decay}, {"muon": False, "lr": config.adam_lr}
    groups: list[Group] = [
        {"params": hidden, **decay},
        {"params": heads, **adam, **decay},
        {"params": vectors, **adam},
    ]
    if has_unit_rows or not config.weight_decay:  # One group for AdamW is faster than two.
        groups = [
            {"params": hidden, "unit_rows": has_unit_rows},
            {"params": heads + vectors, **adam, **decay},
        ]
    return [group for group in groups if group["params"]]


def _import_optimizer(
    config: schema.Optimizer, parameters: list[Tensor], network: nn.Module | None
) -> Optimizer:
    if "lr" in config.args:
        raise UserError("optimizer.args.lr cannot be set: the rate is optimizer.lr")
    kind = import_object("optimizer.name", config.name)
    arguments = {name: tuple(v) if isinstance(v, list) else v for name, v in config.args.items()}
    build = bind_arguments("optimizer.name", config.name, kind, 1, {"lr": config.lr, **arguments})
    # Given only parameters, timm's factory would ignore `layer_decay` and `filter_bias_and_bn`.
    takes_network = network is not None and next(iter(get_parameters(kind)), "").startswith("model")
    try:
        optimizer = build(network if takes_network else parameters)
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer.name={config.name}: {summarize_error(error)}") from None
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optimizer.name={config.name} does not make a torch.optim.Optimizer")
    if takes_network:  # The loss may have parameters too.
        grouped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if others := [parameter for parameter in parameters if parameter not in grouped]:
            optimizer.add_param_group({"params": others})
        for group in optimizer.param_groups:  # timm leaves this factor to its own scheduler.
            group["lr"] *= group.get("lr_scale", 1)
    return optimizer


def get_default_rate(name: str) -> float:
    """The default `lr` of a user's optimizer, or of the class that it passes its arguments to."""
    kind = import_object("optimizer.name", name)
    for each in inspect.getmro(kind) if inspect.isclass(kind) else [kind]:
        lr = get_parameters(each).get("lr")
        if lr and isinstance(lr.default, int | float):
            return float(lr.default)
    return schema.DEFAULT_LEARNING_RATES["sgd"]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its step evaluates the loss again, as L-BFGS's does."""
    closure = get_parameters(optimizer.step).get("closure")
    return closure is not None and closure.default is closure.empty
