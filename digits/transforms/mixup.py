"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from digits.config.schema import Augment
from digits.distributed.seeding import draw_uniform
from digits.transforms.base import TransformContext, TransformState
from digits.transforms.erasing import draw_boxes

QUANTILE_COUNT = 1024


class Mixer:
    """If both methods are on, each image gets either with probability 0.5."""

    def __init__(self, config: Augment, context: TransformContext) -> None:
        self.config, self.spec = config, context.spec
        self.size = torch.tensor(context.spec.size, device=context.device)
        mixup, cutmix = (
            np.random.RandomState(0).beta(alpha or 1, alpha or 1, 64 * QUANTILE_COUNT)
            for alpha in (config.mixup, config.cutmix)
        )
        # The inverse CDFs. In mixup, the larger weight goes to the image's own label.
        self.mixup_weights, self.cutmix_areas = (
            torch.tensor(np.sort(draws)[32::64], dtype=torch.float32, device=context.device)
            for draws in (np.maximum(mixup, 1 - mixup), cutmix)
        )

    def __call__(
        self, state: TransformState, split_partners: Callable[[Tensor], tuple[Tensor, ...]]
    ) -> None:
        images, partners = split_partners(state.images)
        state.labels, state.mixed_labels = split_partners(state.labels)
        indices = state.indices[: len(images)]
        quantile = (draw_uniform(state.seeds.mixup, indices, 1)[:, 0] * QUANTILE_COUNT).long()
        state.mix = self.mixup_weights[quantile]
        weights = state.mix[:, None, None, None]
        if self.config.cutmix:
            draws = draw_uniform(~state.seeds.mixup, indices, 3)
            is_cut = draws[:, 0] < (0.5 if self.config.mixup else 1)
            centers = (draws[:, 1:] * self.size).floor()
            radii = (self.cutmix_areas[quantile, None].sqrt() * self.size / 2).floor()
            radii *= is_cut[:, None]
            boxes = draw_boxes(centers - radii, centers + radii, self.spec.size).float()
            weights = weights.where(~is_cut[:, None, None, None], 1) - boxes
            state.mix = torch.where(is_cut, 1 - boxes.mean((1, 2, 3)), state.mix)
        state.images = partners.lerp_(images, weights)
