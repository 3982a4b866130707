"""A first convolution that decorrelates the pixels of each patch, for faster early training."""

import torch
from torch import Tensor, nn

EPSILON = 5e-4  # Added to each eigenvalue, so that noise is not amplified without bound.


@torch.no_grad()
def initialize_whitening(conv: nn.Conv2d, images: Tensor) -> None:
    """Use the patches' principal components as filters, each with both signs for the activation."""
    patches = nn.functional.unfold(images, conv.kernel_size).transpose(0, 1).flatten(1).double()
    variances, components = torch.linalg.eigh(torch.atleast_2d(patches.cov()))
    filters = (components / (variances + EPSILON).sqrt()).T.flip(0)  # Largest variance first.
    signed = torch.stack([filters, -filters], 1).flatten(0, 1)
    conv.weight.copy_(signed[torch.arange(conv.out_channels) % len(signed)].view_as(conv.weight))
