"""The training loss: the task's or the user's, with label smoothing, class weights and mixup."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from digits.config.plugins import build_callable, get_parameters, import_object
from digits.config.schema import Config, Loss, is_import_path
from digits.data.batch import Batch
from digits.errors import UserError
from digits.tasks.base import Forward, Task


class Criterion(nn.Module):
    """A module, so that the parameters of a user's loss are trained and synchronized."""

    criterion: Callable[[Tensor, Tensor], Tensor]
    class_weights: Tensor | None

    def __init__(
        self,
        task: Task,
        config: Config,
        train_targets: np.ndarray | None,
        device: torch.device,
        teacher: Forward | None = None,
    ) -> None:
        super().__init__()
        self.compute_distillation_loss, self.teacher = task.compute_distillation_loss, teacher
        self.setting = f"model.task={config.model.task_name}"
        self.config = config
        if is_import_path(config.loss.name):
            self.setting = f"loss.name={config.loss.name}"
            self.criterion = _import_criterion(config.loss, device)
        elif config.label_smoothing and supports_label_smoothing(task):
            self.criterion = partial(task.compute_loss, label_smoothing=config.label_smoothing)  # type: ignore[call-arg]
        else:
            self.criterion = task.compute_loss
        weights = _compute_class_weights(config.loss, train_targets, len(task.classes))
        self.register_buffer("class_weights", weights, persistent=False)
        self.to(device)

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return each sample's loss."""
        if not len(outputs):  # A rank's part of a short batch. DDP still needs every gradient.
            return outputs.flatten(1).sum(1) + sum(0 * each.sum() for each in self.parameters())
        losses = self._compute_label_losses(outputs, batch)
        if not self.teacher:
            return losses
        weight, temperature = self.config.distill.weight, self.config.distill.temperature
        logits = outputs.float() / temperature, self.teacher(batch.images) / temperature
        # The square keeps the gradient's scale at any temperature (Hinton et al., 2015).
        return losses.lerp(self.compute_distillation_loss(*logits) * temperature**2, weight)

    def _compute_label_losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        if self.config.loss.name == "bce":
            return self._compute_binary_losses(outputs.float(), batch)
        losses = self._compute_losses(outputs, batch.labels)
        if batch.mix is not None and batch.mixed_labels is not None:
            losses = torch.lerp(
                self._compute_losses(outputs, batch.mixed_labels), losses, batch.mix
            )
        return losses

    def _compute_binary_losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Each class against the rest, averaged over the classes as in timm."""
        classes = torch.arange(outputs.shape[1], device=outputs.device)
        targets = (batch.labels[:, None] == classes).float()
        if batch.mix is not None and batch.mixed_labels is not None:
            partners = (batch.mixed_labels[:, None] == classes).float()
            targets = torch.lerp(partners, targets, batch.mix[:, None])
        weights = 1 if self.class_weights is None else (targets * self.class_weights).sum(1)
        smoothing, threshold = self.config.label_smoothing, self.config.loss.target_threshold
        targets = targets * (1 - smoothing) + smoothing / len(classes)
        targets = (targets > threshold).float() if threshold else targets
        return weights * binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(
            1
        )

    def _compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.criterion(outputs, targets)
        check_per_sample(losses, len(targets), f"{self.setting} should give a loss")
        if (weights := self.class_weights) is None:
            return losses.float()
        return losses.float() * (targets @ weights if targets.ndim > 1 else weights[targets])


def supports_label_smoothing(task: Task) -> bool:
    return "label_smoothing" in get_parameters(task.compute_loss)


def needs_calibration(task: Task, config: Config) -> bool:
    """Soft targets make a model underconfident, and BCE does not train its softmax at all."""
    is_soft = config.label_smoothing or config.augment.mixes_images or config.loss.name == "bce"
    return bool(is_soft or config.distill.teacher) and supports_label_smoothing(task)


def check_per_sample(values: object, sample_count: int, requirement: str) -> None:
    """A mean over one rank's part would weight images by how the batch was divided."""
    if not (isinstance(values, Tensor) and values.shape == (sample_count,)):
        actual = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise UserError(
            f'{requirement} for each of {sample_count} samples, as reduction="none" does, '
            f"not {actual}"
        )


def _import_criterion(config: Loss, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    factory = import_object("loss.name", config.name)
    arguments: dict[str, object] = dict(config.args)
    parameters = get_parameters(factory)
    if "reduction" in parameters:
        arguments.setdefault("reduction", "none")
    for name, value in config.args.items():
        annotation = parameters[name].annotation if name in parameters else ""
        if isinstance(value, list) and "Tensor" in str(annotation):
            arguments[name] = torch.tensor(value, dtype=torch.float32, device=device)
    return build_callable("loss.name", config.name, factory, 2, arguments)


def _compute_class_weights(
    config: Loss, targets: np.ndarray | None, class_count: int
) -> Tensor | None:
    weights = config.class_weights
    if weights == "balanced":
        if targets is None:
            raise UserError(
                "loss.class_weights=balanced cannot count a Dataset's labels: list the weights"
            )
        counts = np.bincount(targets, minlength=class_count)
        return torch.from_numpy(len(targets) / np.count_nonzero(counts) / counts.clip(1)).float()
    if weights and not any(weights):
        raise UserError("loss.class_weights are all zero")
    if weights and len(weights) != class_count:
        raise UserError(f"loss.class_weights has {len(weights)} weights for {class_count} classes")
    return torch.tensor(weights, dtype=torch.float32) if weights else None
