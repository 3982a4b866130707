"""A fully convolutional reader for CTC: a line of any width, to logits for every fourth column."""

from torch import Tensor, nn

from digits.config.schema import Model
from digits.images.spec import InputSpec
from digits.models.sequential import Residual

DILATIONS = (3, 9)  # So that a frame sees a few symbols each way, as a gap needs.
Pair = int | tuple[int, int]


class Frames(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        """N x C x 1 x T, to N x T x C. Written so, its gradient is channels-last."""
        return features.permute(0, 2, 3, 1).flatten(1, 2)


def build_network(config: Model, spec: InputSpec, class_count: int) -> nn.Module:
    stem, first, second, wide = config.channels
    return nn.Sequential(
        *_create_block(1, stem, 6, stride=2, padding=2),  # 16 rows.
        *_create_block(stem, first, 4, stride=2),  # 8.
        *(Residual(*_create_block(first, first, 3)) for _ in range(config.depth)),
        *_create_block(first, second, 3, stride=(2, 1)),  # 4.
        *(Residual(*_create_block(second, second, 3)) for _ in range(config.depth)),
        *_create_block(second, wide, (spec.height // 8, 3), padding=(0, 1)),  # 1.
        *(
            Residual(*_create_block(wide, wide, (1, 3), padding=(0, n), dilation=(1, n)))
            for n in DILATIONS
        ),
        Frames(),
        nn.Linear(wide, class_count),
    )


def _create_block(
    inputs: int, outputs: int, kernel: Pair, stride: Pair = 1, padding: Pair = 1, dilation: Pair = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
