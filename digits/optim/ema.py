"""An exponential moving average of a model's weights and buffers."""

import copy

import torch
from torch import Tensor, nn


class EMA[M: nn.Module]:
    def __init__(self, live: M, decay: float) -> None:
        self.model, self.decay, self._live = copy.deepcopy(live), decay, live
        tensors = _list_float_tensors(self.model)
        # A mask may hold infinities, whose average would be NaN.
        self._indices = [
            n for n, each in enumerate(tensors) if each.is_meta or each.isfinite().all()
        ]
        self.averages = [tensors[index] for index in self._indices]

    @torch.no_grad()
    def update(self, step: Tensor) -> None:
        # Warm up `decay` to reduce initialization bias.
        weight = (9 / (step + 9)).clamp_(min=1 - self.decay)
        # The live tensors are looked up again, as an optimizer or a layer may have replaced one.
        live = _list_float_tensors(self._live)
        deltas = torch._foreach_sub([live[index] for index in self._indices], self.averages)
        torch._foreach_mul_(deltas, weight)  # `_foreach_lerp_` takes no shared tensor weight.
        torch._foreach_add_(self.averages, deltas)


def _list_float_tensors(model: nn.Module) -> list[Tensor]:
    return [each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
