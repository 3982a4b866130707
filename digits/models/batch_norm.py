"""Batch norm across ranks."""

from torch import nn

from digits.config.schema import Config
from digits.errors import UserError

# With this many images a rank's own statistics suffice, and synchronising costs each layer two
# collectives and three host synchronizations in every step.
MIN_UNSYNCED_IMAGES = 32


def convert_batch_norm(
    network: nn.Module, config: Config, world_size: int, on_gpu: bool
) -> nn.Module:
    """The network, with `SyncBatchNorm` if the config or a small batch calls for it."""
    if world_size == 1 or config.sync_batch_norm is False:
        return network
    if config.sync_batch_norm is True and not on_gpu:
        raise UserError("sync_batch_norm needs GPUs: torch cannot do it on CPUs")
    is_small = int(config.batch_size) / world_size / config.accumulate < MIN_UNSYNCED_IMAGES
    if not (on_gpu and (is_small or config.sync_batch_norm is True)):
        return network
    if any(type(layer).__module__.startswith("timm.") for layer in network.modules()):
        # timm's norm layers include their activations, which torch's converter would drop.
        from timm.layers import convert_sync_batchnorm

        return convert_sync_batchnorm(network)
    return nn.SyncBatchNorm.convert_sync_batchnorm(network)
