"""Convolutions of a few channels, such as LeNet's 6, which leave most of a vector's lanes idle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

MAX_CHANNELS = 16
LANES = 8  # Of AVX2, in fp32.


@contextmanager
def optimize_narrow_convs(model: nn.Module) -> Iterator[None]:
    """Within the block, such a layer gains channels of zeros, which the next one ignores."""
    layers: Any = next(each for each in model.modules() if isinstance(each, nn.Sequential))
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    # A stateless layer takes any number of channels.
    for first, second in pairwise(layer for layer in layers if layer.state_dict()):
        if _is_narrow(first) and isinstance(second, nn.Conv2d):
            forwards[first] = partial(_convolve_padded, first, -first.out_channels % LANES)
            forwards[second] = partial(_convolve_padded, second, 0)
    for layer, forward in forwards.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in forwards:
            del layer.forward


def _is_narrow(layer: nn.Module) -> bool:
    channel_count = layer.out_channels if isinstance(layer, nn.Conv2d) else 0
    return channel_count <= MAX_CHANNELS and channel_count % LANES > 0


def _convolve_padded(conv: Any, extra_outputs: int, images: Tensor) -> Tensor:
    extra_inputs = images.shape[1] - conv.in_channels
    weight = pad(conv.weight, (0, 0, 0, 0, 0, extra_inputs, 0, extra_outputs))
    bias = pad(conv.bias, (0, extra_outputs)) if extra_outputs else conv.bias
    return conv._conv_forward(images, weight, bias)
