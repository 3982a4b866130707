"""MLPs and plain convolutional networks, laid out as the tutorials' `nn.Sequential`."""

from torch import Tensor, nn

from digits.config.schema import Model
from digits.distributed.environment import get_usable_memory
from digits.errors import UserError
from digits.images.spec import InputSpec

ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "gelu": nn.GELU}
POOLS = {"max": nn.MaxPool2d, "average": nn.AvgPool2d}
BYTES_TO_TRAIN = 16  # For a weight: itself, its gradient, the optimiser's state and a checkpoint.


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def build_network(config: Model, spec: InputSpec, class_count: int) -> nn.Module:
    layers: list[nn.Module] = []
    bias, memory = not config.batch_norm, get_usable_memory()

    def append_norm_and_activation(block: list[nn.Module], norm: nn.Module) -> None:
        if config.batch_norm:
            block.append(norm)
        if config.activation != "none":
            block.append(ACTIVATIONS[config.activation]())

    def check_size(values: int, key: str) -> None:
        if values * BYTES_TO_TRAIN > memory:
            raise UserError(f"{key} makes a layer of {values:,} values, too many for this machine")

    channels, height, width = spec.shape
    for index, conv in enumerate(config.convs):
        key, before = f"model.convs.{index}", (channels, height, width)
        height, width = (
            ((side + 2 * conv.padding - conv.kernel) // conv.stride + 1) // (1 + conv.pool)
            for side in (height, width)
        )
        if min(height, width) < 1:
            raise UserError(f"{key} leaves nothing of a {spec.height}x{spec.width} image")
        check_size(conv.channels * max(channels * conv.kernel**2, height * width), key)
        layer = nn.Conv2d(
            channels, conv.channels, conv.kernel, conv.stride, conv.padding, bias=bias
        )
        if conv.init == "identity":  # Any further filters stay random.
            nn.init.dirac_(layer.weight[:channels])
        elif conv.init == "whitening":  # A new run then computes the filters from its images.
            if index:
                raise UserError(f"{key}.init=whitening applies only to the first layer")
            layer.weight.requires_grad_(False)
        block: list[nn.Module] = [layer]
        if conv.pool:  # It comes first, so that the next layers process a quarter of the values.
            block.append(nn.MaxPool2d(2))
        append_norm_and_activation(block, nn.BatchNorm2d(conv.channels))
        channels = conv.channels
        if conv.residual and (channels, height, width) != before:
            raise UserError(f"{key}.residual needs a layer that keeps its input's shape, {before}")
        layers += [Residual(*block)] if conv.residual else block

    if config.convs and config.global_pool != "none":
        layers.append(POOLS[config.global_pool]((height, width)))
        height = width = 1
    layers.append(nn.Flatten())
    features = channels * height * width
    for size in config.hidden:
        check_size(features * size, "model.hidden")
        layers.append(nn.Linear(features, size, bias=bias))
        append_norm_and_activation(layers, nn.BatchNorm1d(size))
        if config.dropout:
            layers.append(nn.Dropout(config.dropout))
        features = size
    check_size(features * class_count, "the model's head")
    return nn.Sequential(*layers, nn.Linear(features, class_count))
