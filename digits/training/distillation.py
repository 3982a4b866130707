"""The model of `distill.teacher`, whose outputs for each augmented batch are also learnt."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from digits.checkpoint.file import Checkpoint, open_model
from digits.checkpoint.run_data import get_trained_keys
from digits.config.schema import Config
from digits.data.labels import match_labels
from digits.distributed.context import DistributedContext
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.speed.layers import optimize_layers


class Teacher:
    def __init__(
        self, checkpoint: Checkpoint, config: Config, spec: InputSpec, classes: list[str]
    ) -> None:
        own, setting = checkpoint.metadata, f"distill.teacher={config.distill.teacher}"
        if own.config.model.kind in ("custom", "object"):
            raise UserError(f"{setting} is a model class of your own, which is not imported")
        if own.config.model.task_name != config.model.task_name:
            raise UserError(f"{setting} has model.task={own.config.model.task_name}")
        if _describe_pixels(own.input_spec) != _describe_pixels(spec):
            raise UserError(f"{setting} takes {own.input_spec}, and this model takes {spec}")
        columns = match_labels(classes, own.classes)
        if None in columns:
            raise UserError(f"{setting} does not know the class {classes[columns.index(None)]!r}")
        self.columns, self.size = torch.tensor(columns), own.input_spec.size
        self.trained_keys = get_trained_keys(checkpoint)
        self.model = checkpoint.load_model().requires_grad_(False)
        self.model.views = self.model.mirror = False
        self.checksum = zlib.crc32(repr(own.temperature).encode())
        for tensor in self.model.state_dict().values():
            self.checksum = zlib.crc32(tensor.float().contiguous().numpy().data, self.checksum)
        optimize_layers(self.model.network, own.config)

    def create_forward(
        self, device: torch.device, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> Callable[[Tensor], Tensor]:
        """Return the function from the student's images to logits for the student's classes."""
        model, columns = self.model.to(device), self.columns.to(device)

        @torch.no_grad()
        def forward(images: Tensor) -> Tensor:
            if images.shape[2:] != self.size:
                images = interpolate(images, self.size, mode="bilinear", antialias=True)
            with autocast():
                return model(images).float().index_select(1, columns)

        return forward


def load_teacher(
    config: Config, spec: InputSpec, classes: list[str], context: DistributedContext
) -> Teacher | None:
    if not (name := config.distill.teacher):
        return None
    checkpoint = context.run_on_main(lambda: open_model(Path(name).expanduser()))
    return context.run_on_all(lambda: Teacher(checkpoint, config, spec, classes))


def _describe_pixels(spec: InputSpec) -> tuple[object, ...]:
    """The teacher sees the student's pixels, so they must mean the same to both."""
    return spec.channels, spec.is_ink, spec.window, spec.native_size
