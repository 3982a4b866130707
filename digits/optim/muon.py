"""Muon (Jordan et al., 2024): momentum, then an update whose singular values are all near 1."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from digits.distributed.ranks import SINGLE_PROCESS, Ranks

MAX_FP32_ROWS = 64  # Up to here, starting a bf16 product takes longer than doing it in fp32.
MIN_SHARED_COST = 10**8  # For less work than this, the all-reduce costs more than it saves.


class Muon(torch.optim.Optimizer):
    """Muon for the groups marked `muon`, and AdamW for the others, such as heads and biases.

    Unlike torch's, it takes convolutions, and its updates are in proportion to a weight's initial
    norm. Under batch norm a weight's scale only sets its effective learning rate, so without
    weight decay that norm is held, which leaves the rate to the schedule.
    """

    # A GradScaler then sets `grad_scale` and `found_inf` for `step`, with no host synchronization.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        groups: Iterable[Any],
        lr: float,
        betas: tuple[float, float],
        dtype: torch.dtype = torch.float32,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": 0, "muon": True, "unit_rows": False}
        # `fused` tells torch to restore AdamW's step counts to the parameters' device.
        super().__init__(groups, defaults | {"fused": True})
        self.dtype, self.ranks, self.orthogonalize = dtype, ranks, _orthogonalize

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["muon"]:
                self._step_muon(parameters, group)
            elif parameters:
                self._step_adamw(parameters, group)

    def _step_muon(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        momentum, rate = group["betas"][0], group["lr"]
        grad_scale, found_inf = self._get_scaler_state().values()
        if found_inf is not None:  # After an overflow, the step must change nothing.
            is_skipped = found_inf.view(()) > 0
            rate = rate * ~is_skipped
        for parameter in parameters:
            assert parameter.grad is not None
            initialize_muon_state(self.state[parameter], parameter, group["unit_rows"])
            velocity = _view_as_matrix(self.state[parameter]["momentum_buffer"])
            if found_inf is None:
                torch.add(_view_as_matrix(parameter.grad), velocity, alpha=momentum, out=velocity)
                continue
            parameter.grad.div_(1 if grad_scale is None else grad_scale).masked_fill_(is_skipped, 0)
            updated = _view_as_matrix(parameter.grad).add(velocity, alpha=momentum)
            torch.where(is_skipped, velocity, updated, out=velocity)
        for parameter, update in zip(
            parameters, self._compute_updates(parameters, momentum), strict=True
        ):
            state, weight = self.state[parameter], _view_as_matrix(parameter)
            if group["weight_decay"]:
                weight.mul_(1 - rate * group["weight_decay"])
            else:
                is_held = (
                    state["norm"] > 0 if found_inf is None else (state["norm"] > 0) & ~is_skipped
                )
                weight.mul_(torch.where(is_held, state["norm"] / weight.norm(), 1))
            weight.sub_(update.mul_(state["scale"] * rate))

    def _compute_update(self, parameter: Tensor, momentum: float) -> Tensor:
        assert parameter.grad is not None
        velocity = _view_as_matrix(self.state[parameter]["momentum_buffer"])
        lookahead = _view_as_matrix(parameter.grad).add(velocity, alpha=momentum)  # Nesterov.
        return self.orthogonalize(
            lookahead.to(self.dtype) if len(lookahead) > MAX_FP32_ROWS else lookahead
        )

    def _compute_updates(self, parameters: list[Tensor], momentum: float) -> Iterable[Tensor]:
        """Each matrix is orthogonalised by one rank, and one all-reduce distributes the results.

        Every rank keeps the whole momentum, so a checkpoint is the same on any world size.
        """
        shapes = tuple((len(p), p.numel() // len(p)) for p in parameters)
        if self.ranks.world_size == 1 or sum(map(_estimate_cost, shapes)) < MIN_SHARED_COST:
            return (self._compute_update(parameter, momentum) for parameter in parameters)
        sizes = [parameter.numel() for parameter in parameters]
        flat = parameters[0].new_zeros(sum(sizes), dtype=self.dtype)
        owners = _assign_ranks(shapes, self.ranks.world_size)
        for parameter, part, owner in zip(parameters, flat.split(sizes), owners, strict=True):
            if owner == self.ranks.rank:
                part.view(len(parameter), -1).copy_(self._compute_update(parameter, momentum))
        return map(Tensor.view, self.ranks.reduce(flat).split(sizes), shapes, strict=True)

    def _step_adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            initialize_adam_state(state, parameter)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],  # type: ignore[misc]
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
            **self._get_scaler_state(),
        )

    def _get_scaler_state(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}


@torch.no_grad()
def initialize_muon_state(state: dict[str, Tensor], parameter: Tensor, unit_rows: bool) -> None:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(parameter)
    if "norm" not in state:
        unit_norm = len(parameter) ** 0.5
        norm = parameter.new_full((), unit_norm) if unit_rows else _view_as_matrix(parameter).norm()
        state["norm"] = norm
        state["scale"] = torch.where(norm > 0, norm / unit_norm, 1)  # A zero weight may grow.


def initialize_adam_state(state: dict[str, Tensor], parameter: Tensor) -> None:
    if not state:
        state["step"] = torch.zeros((), device=parameter.device)
        state["exp_avg"] = torch.zeros_like(parameter)
        state["exp_avg_sq"] = torch.zeros_like(parameter)


def _estimate_cost(shape: tuple[int, int]) -> int:
    """The multiplications in one Newton-Schulz iteration."""
    return min(shape) ** 2 * (2 * max(shape) + min(shape))


@cache
def _assign_ranks(shapes: tuple[tuple[int, int], ...], world_size: int) -> list[int]:
    """Assign the matrices to ranks greedily: the most expensive first, to the least loaded rank."""
    costs = list(map(_estimate_cost, shapes))
    loads, owners = [0] * world_size, [0] * len(shapes)
    for index in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def _view_as_matrix(tensor: Tensor) -> Tensor:
    """A row for each output, in memory order: the order of columns does not matter to Muon."""
    columns = tensor.numel() // len(tensor)
    return tensor.as_strided((len(tensor), columns), (columns, 1))


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Three steps of the quintic Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = matrix.div_(matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        gram = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, gram, matrix, beta=3.4445)
    return matrix
