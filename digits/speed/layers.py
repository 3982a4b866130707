"""Swapping faster layers and layouts into a plain network."""

import torch
from torch import nn

from digits.config.schema import Config
from digits.speed.flatten import Flatten
from digits.speed.pooling import MaxPool2x2
from digits.speed.small_maps import SmallMapConv2d

ONEDNN_BLOCK_CHANNELS = 16


def optimize_layers(network: nn.Module, config: Config) -> None:
    """In place. A user's network is left unchanged, as it may `view` its feature maps."""
    if config.model.kind in ("custom", "object") or any(
        map(_needs_plain_layout, network.modules())
    ):
        return
    # Channels-last is the fastest layout on CPUs and GPUs alike, and feature maps follow their
    # weights' layout. A user's optimizer may `view` the weights, so then only the images get it.
    may_reorder = all(optimizer.is_built_in for optimizer in config.optimizers)
    if not may_reorder:
        network.register_forward_pre_hook(_convert_input_layout)
    for layer in network.modules():
        if MaxPool2x2.can_replace(layer):
            layer.__class__ = MaxPool2x2
        if type(layer) is nn.Flatten:
            layer.__class__ = Flatten
        if isinstance(layer, nn.Conv2d) and may_reorder:
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
            if SmallMapConv2d.can_replace(layer):
                layer.__class__ = SmallMapConv2d


def _needs_plain_layout(layer: nn.Module) -> bool:
    """In channels-last, oneDNN's weight gradient of such a layer overruns a buffer (its #6035)."""
    if not (isinstance(layer, nn.Conv2d) and layer.weight.is_cpu):
        return False
    is_narrow = layer.in_channels // layer.groups < ONEDNN_BLOCK_CHANNELS
    return is_narrow and layer.kernel_size == (1, 1) and layer.stride != (1, 1)


def _convert_input_layout(_network: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].to(memory_format=torch.channels_last)
