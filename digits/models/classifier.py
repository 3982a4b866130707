"""The wrapper around every network, so that training, predict and export agree."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from digits.errors import UserError, summarize_error
from digits.images.spec import InputSpec
from digits.models.parameters import HeadTracer

VIEWS = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]  # Shifts in pixels.
# Scoring takes this many images at once, or as many as keep one activation within these bytes.
EVAL_BATCH = {"cpu": (250, 32 << 20), "cuda": (2500, 512 << 20)}


class Preprocess(nn.Module):
    """Resize and standardise. Three statistics make three channels of a grey image."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: InputSpec, size: int | None) -> None:
        super().__init__()
        self.size = None if size is None or spec.size == (size, size) else (size, size)
        self.register_buffer("mean", torch.tensor(spec.mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(spec.std)[:, None, None], persistent=False)
        self.standardizes = bool(spec.mean)

    def forward(self, images: Tensor) -> Tensor:
        if self.size:
            images = interpolate(images, size=self.size, mode="bilinear")
        return (images - self.mean).div_(self.std) if self.standardizes else images


class Classifier(nn.Module):
    """N x C x H x W in [0, 1], to logits that are calibrated outside training."""

    def __init__(self, prepare: Preprocess, network: nn.Module, views: bool, mirror: bool) -> None:
        super().__init__()
        self.prepare, self.network, self.views, self.mirror = prepare, network, views, mirror
        self.temperature = 1.0
        self.activation_bytes = [1]  # Of each layer's output, for one image.
        self.head_names: set[str] = set()  # Of the last layer's parameters in the network.

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return self.network(self.prepare(images))
        views = [pad(images, (x, -x, y, -y)) for x, y in VIEWS] if self.views else [images]
        views += [view.flip(3) for view in views] if self.mirror else []
        logits = torch.stack([self.network(self.prepare(view)) for view in views])
        return logits.mean(0) / self.temperature

    @torch.no_grad()
    def infer(self, images: Tensor) -> Tensor:
        """The logits in evaluation mode, leaving the mode unchanged."""
        was_training = self.training
        logits = self.eval()(images)
        self.train(was_training)
        return logits

    @torch.no_grad()
    def probe(self, spec: InputSpec, classes: int, name: str) -> None:
        """Check the network on two images, and measure it. Lazy layers get their shapes too."""

        def record_size(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                self.activation_bytes.append(output.numel() * output.element_size() // 2)

        layers = [m for m in self.modules() if not isinstance(m, torch.jit.ScriptModule)]
        hooks = [m.register_forward_hook(record_size) for m in layers if not any(m.children())]
        shape = " x ".join(map(str, (2, *spec.shape)))
        try:
            with HeadTracer() as tracer:
                logits = self.network.eval()(self.prepare(torch.zeros(2, *spec.shape)))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise UserError(
                f"{name} fails on images of {shape}: {summarize_error(error)}"
            ) from None
        finally:
            for hook in hooks:
                hook.remove()
        actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        if spec.is_variable_width:  # N x frames x classes.
            if len(actual) != 3 or actual[::2] != (2, classes):
                raise UserError(
                    f"{name} gives {actual} for 2 lines, and not 2 x frames x {classes}"
                )
        elif actual != (2, classes):
            raise UserError(f"{name} gives {actual} for 2 images of {classes} classes")
        self.head_names = tracer.find_head_names(self.network)
        self.train()

    def choose_eval_batch_size(self, device: torch.device) -> int:
        """All callers use this size, so that their floating-point results are identical."""
        max_size, budget = EVAL_BATCH.get(device.type, EVAL_BATCH["cpu"])
        return max(1, min(max_size, budget // max(self.activation_bytes)))

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def load_weights(self, weights: Mapping[str, Any], origin: str) -> None:
        own = self.state_dict()
        for name in sorted(own.keys() | weights.keys()):
            shapes = [getattr(each.get(name), "shape", None) for each in (own, weights)]
            if name not in own or name not in weights or shapes[0] != shapes[1]:
                raise UserError(f"the weights in {origin} do not fit this model, at {name}")
        self.load_state_dict(weights)

    def inherit_weights(
        self, trained: Mapping[str, Any], classes: list[int | None], origin: str
    ) -> None:
        """Load a trained model's weights. `classes[n]` is class n's index there, or None if new."""
        own, weights = self.state_dict(), dict(trained)
        for name in weights.keys() & {f"network.{name}" for name in self.head_names}:
            initial, old = own[name], weights[name]
            if initial.shape[:1] == (len(classes),) and initial.shape[1:] == old.shape[1:]:
                rows = [
                    initial[n] if old_index is None else old[old_index]
                    for n, old_index in enumerate(classes)
                ]
                weights[name] = torch.stack(rows)
        self.load_weights(weights, origin)
