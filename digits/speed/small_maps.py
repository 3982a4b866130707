"""Convolution of tiny feature maps as one matrix product."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

MAX_PIXELS, MIN_CHANNELS = 16, 512


class SmallMapConv2d(nn.Conv2d):
    """On a 2x2 map, oneDNN spends longer rearranging a wide kernel than using it.

    A channels-last kernel already is the matrix that multiplies each pixel's neighbourhood. The
    product wins in bf16 on a CPU; anywhere else this is a plain convolution.
    """

    @staticmethod
    def can_replace(layer: nn.Conv2d) -> bool:
        is_plain = type(layer) is nn.Conv2d and layer.groups == 1 and layer.dilation == (1, 1)
        is_evenly_padded = layer.padding_mode == "zeros" and len(set(layer.padding)) == 1
        return is_plain and is_evenly_padded and layer.out_channels >= MIN_CHANNELS

    def forward(self, input: Tensor) -> Tensor:
        count, channels, height, width = input.shape
        if not (input.is_cpu and torch.is_autocast_enabled("cpu") and height * width <= MAX_PIXELS):
            return super().forward(input)
        # Number the pixels from 1, so that the padding's 0 picks a row of zeros.
        indices = pad(
            torch.arange(1, height * width + 1).view(height, width), [int(self.padding[0])] * 4
        )
        windows = indices.unfold(0, self.kernel_size[0], self.stride[0]).unfold(
            1, self.kernel_size[1], self.stride[1]
        )
        pixels = pad(input.permute(0, 2, 3, 1).reshape(count, -1, channels), (0, 0, 1, 0))
        rows = pixels.index_select(1, windows.flatten()).view(count, *windows.shape[:2], -1)
        kernel = self.weight.permute(0, 2, 3, 1).flatten(1)
        return linear(rows, kernel, self.bias).permute(0, 3, 1, 2)
