"""The input size and statistics that each kind of network requires."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from digits.config.schema import Model
from digits.images.spec import InputSpec
from digits.models import resnet, timm_models

MIN_SIDE = 64  # An ImageNet network halves its input five times.


class InputRequirements(NamedTuple):
    max_side: int = 64  # Images of mixed sizes are reduced to this.
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    min_side: int = 0
    fixed_side: int | None = None
    crop: Mapping[str, Any] = {}  # The `InputSpec` fields with which it was evaluated.

    def choose_side(self, spec: InputSpec) -> int | None:
        """The side to which the model resizes these images itself, if it must."""
        return self.fixed_side or (self.min_side if max(spec.size) < self.min_side else None)


def get_input_requirements(config: Model) -> InputRequirements:
    if config.kind == "resnet":
        crop = {"height": 224, "width": 224, "crop_pct": 0.875}
        return InputRequirements(224, resnet.STATISTICS, MIN_SIDE, crop=crop)
    if config.kind != "timm":
        return InputRequirements()
    pretrained = timm_models.get_pretrained_config(config)
    side = pretrained.input_size[-1]
    min_side = max(MIN_SIDE, (pretrained.min_input_size or [0])[-1])
    statistics = tuple(pretrained.mean), tuple(pretrained.std)
    crop = {name: getattr(pretrained, name) for name in ("crop_pct", "crop_mode", "interpolation")}
    crop["height"], crop["width"] = pretrained.input_size[1:]
    return InputRequirements(
        side, statistics, min_side, side if pretrained.fixed_input_size else None, crop
    )
