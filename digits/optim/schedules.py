"""The learning rate, as a function of the step."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from digits.config import schema
from digits.config.plugins import build_callable, import_object
from digits.errors import UserError

# Each maps the fraction of the decay that remains, from 1 down to 0, to a factor on the rate.
DECAYS: dict[str, Callable[[Tensor], Tensor]] = {
    "constant": torch.ones_like,
    "linear": lambda remaining: remaining,
    "cosine": lambda remaining: (1 - torch.cos(math.pi * remaining)) / 2,
}
SchedulePlugin = Callable[[float], float]


def build_schedule_plugin(config: schema.Schedule) -> SchedulePlugin | None:
    if config.name in DECAYS:
        return None
    factory = import_object("schedule.name", config.name)
    return build_callable("schedule.name", config.name, factory, 1, config.args)


class Schedule:
    """Scales each parameter group's initial rate over one stage.

    If the rates are tensors, a built-in schedule is computed from the step counter on the device.
    Otherwise, or for a plug-in, the host sets them before the step.
    """

    def __init__(
        self,
        config: schema.Schedule,
        plugin: SchedulePlugin | None,
        optimizer: Optimizer,
        steps: range,
        scale: float,
        peak_rate: float,
        has_tensor_rates: bool,
    ) -> None:
        self.config, self.plugin, self.steps, self.scale = config, plugin, steps, scale
        self._optimizer = optimizer
        self._peak_rates = [float(group["lr"]) for group in optimizer.param_groups]
        for group in optimizer.param_groups if has_tensor_rates else []:
            # A captured step reads the current rate from a tensor, of the fused kernels' dtype.
            device = group["params"][0].device
            dtype = torch.float64 if device.type == "cpu" else torch.float32
            group["lr"] = torch.zeros((), dtype=dtype, device=device)
        self._warmup_steps = config.warmup_steps or config.warmup * len(steps)
        self._min_factor = config.min_lr and config.min_lr / (peak_rate * scale)
        is_constant = config.name == "constant" and not self._warmup_steps
        self.runs_on_host = bool(plugin) or not has_tensor_rates
        self._runs_on_device = not (self.runs_on_host or is_constant)
        self._set_rates(scale)

    def update_on_host(self, step: int) -> float:
        self._set_rates(factor := self.compute_factor(step))
        return factor

    def update_on_device(self, step: Tensor) -> None:
        if self._runs_on_device:
            self._set_rates(self._compute_built_in_factor(step.double()))

    def compute_factor(self, step: int) -> float:
        if not self.plugin:
            return float(self._compute_built_in_factor(torch.tensor(step, dtype=torch.float64)))
        done, length = step - self.steps.start, len(self.steps)
        factor = float(self.plugin(done / length))
        if not 0 <= factor < math.inf:
            raise UserError(f"schedule.name={self.config.name} gives {factor} at {done / length:g}")
        return min((done + 1) / max(self._warmup_steps, 1), 1) * factor * self.scale

    def _compute_built_in_factor(self, step: Tensor) -> Tensor:
        warmup = (step + (1 - self.steps.start)) / max(self._warmup_steps, 1)
        if (decay_steps := len(self.steps) - self._warmup_steps) <= 0:
            return warmup * self.scale
        decay = DECAYS[self.config.name](((self.steps.stop - step) / decay_steps).clamp_(max=1))
        if self._min_factor:
            decay = self._min_factor + (1 - self._min_factor) * decay
        return torch.minimum(warmup, decay) * self.scale

    def _set_rates(self, factor: Tensor | float) -> None:
        for group, peak_rate in zip(self._optimizer.param_groups, self._peak_rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(peak_rate * factor)
            else:
                group["lr"] = peak_rate * factor
