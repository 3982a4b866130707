"""Temperature scaling (Guo et al., 2017), for any task whose loss is a log-likelihood."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from digits.distributed.ranks import Ranks
from digits.tasks.base import Task

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.02, 20
TOLERANCE = 1e-3  # Of the temperature's logarithm.
MAX_LOSS = 700  # A target that no alignment can produce has an infinite loss.


def fit_temperature(
    task: Task, batches: Sequence[tuple[Tensor, Tensor]], ranks: Ranks, device: torch.device
) -> float:
    """Return the divisor of the logits with the lowest loss over every rank's `batches`.

    As in Platt scaling, the targets allow for one unseen error, so that a sample without errors
    does not drive the confidence to 1.
    """
    count = sum(ranks.gather(sum(len(targets) for _, targets in batches)))

    def compute_total_loss(log_temperature: float) -> float:
        total = torch.zeros((), dtype=torch.float64)
        for outputs, targets in batches:
            scaled = outputs.double() / math.exp(log_temperature)
            losses = task.compute_loss(scaled, targets, label_smoothing=1 / (count + 2))  # type: ignore[call-arg]
            total += losses.clamp(max=MAX_LOSS).sum()
        return float(ranks.reduce(total.to(device)))

    bounds = math.log(MIN_TEMPERATURE), math.log(MAX_TEMPERATURE)
    return math.exp(_minimize_unimodal(compute_total_loss, *bounds))


def _minimize_unimodal(function: Callable[[float], float], low: float, high: float) -> float:
    """Golden-section search. Importing SciPy's would take longer than a short run's evaluation."""
    ratio = (math.sqrt(5) - 1) / 2
    best = low + ratio * (high - low)
    best_value = function(best)
    while high - low > TOLERANCE:
        candidate = low + high - best
        if (value := function(candidate)) < best_value:
            best, best_value, candidate = candidate, value, best
        low, high = (candidate, high) if candidate < best else (low, candidate)
    return best
