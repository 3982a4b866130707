"""The transforms that `augment` turns on, in order."""

import torch
from torch import Tensor

from digits.config.schema import Augment
from digits.registry import TRANSFORMS
from digits.transforms import color, geometric
from digits.transforms.base import BatchTransform, EpochSeeds, TransformContext, TransformState
from digits.transforms.erasing import Erase
from digits.transforms.rand_augment import RandAugment

# By key, in order of application. None stands for a registered transform.
Stage = dict[str, type[BatchTransform] | None]
AFFINE: Stage = {
    "shear": geometric.Shear,
    "rotate": geometric.Rotate,
    "scale": geometric.Scale,
    "shift": geometric.Shift,
}
BEFORE_RESAMPLING: Stage = {
    "elastic": geometric.Elastic,
    "flourish": None,
    "resized_crop": geometric.ResizedCrop,
    "crop": geometric.Crop,
    "flip": geometric.Flip,
    "flip_vertical": geometric.FlipVertical,
}
AFTER_RESAMPLING: Stage = {"thickness": None}
COLOR: Stage = {
    "hue": color.Hue,
    "saturation": color.Saturation,
    "contrast": color.Contrast,
    "brightness": color.Brightness,
}
AFTER_COLOR: Stage = {"rand_augment": RandAugment, "erase": Erase}
DRAW_GROUPS = (
    "affine",
    "elastic",
    "thickness",
    "flourish",
    "crop",
    "color",
    "rand_augment",
    "erase",
    "",
)


class TransformPipeline:
    """The loader applies mixup and CutMix after these, as it must fetch the partners."""

    def __init__(self, config: Augment, context: TransformContext) -> None:
        def build_stage(stage: Stage) -> list[BatchTransform]:
            return [
                (kind or TRANSFORMS.load(key))(strength, context)
                for key, kind in stage.items()
                if (strength := getattr(config, key))
            ]

        self.transforms, field_count = build_stage(AFFINE), 3
        if self.transforms and context.spec.is_variable_width:
            self.transforms.append(geometric.AlignLeft(0, context))
        self.transforms += build_stage(BEFORE_RESAMPLING)
        if list(map(type, self.transforms)) == [geometric.Flip]:
            self.transforms.append(geometric.Mirror(0, context))
        elif self.transforms:
            self.transforms.append(resample := geometric.Resample(bool(config.elastic), context))
            field_count = len(resample.fields)
        self.transforms += build_stage(AFTER_RESAMPLING)
        if jitters := build_stage(COLOR):
            self.transforms += [*jitters, color.Clamp(0, context)]
        self.transforms += build_stage(AFTER_COLOR)
        counts = {each.draw_group: each.draw_count for each in self.transforms}
        self._draw_counts = [counts.get(group, 0) for group in DRAW_GROUPS]
        self.draw_count = sum(self._draw_counts)
        self._identity = torch.eye(2, field_count, device=context.device)

    def __call__(
        self, images: Tensor, labels: Tensor, indices: Tensor, seeds: EpochSeeds, draws: Tensor
    ) -> TransformState:
        """`draws` is N x `draw_count` uniform numbers. `images` may be modified in place."""
        warp = self._identity.repeat(len(images), 1, 1)
        state = TransformState(images, labels, indices, seeds, warp)
        groups = dict(zip(DRAW_GROUPS, draws.split(self._draw_counts, 1), strict=True))
        for transform in self.transforms:
            transform(state, groups[transform.draw_group])
        return state
