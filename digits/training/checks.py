"""Settings that can be checked only once a new run has its data and its model."""

import numpy as np
from torch import Tensor, nn

from digits.config.schema import Config
from digits.errors import UserError
from digits.optim.plan import Plan
from digits.scores import check_monitor
from digits.tasks import Task


def check_stages(config: Config, plan: Plan, network: nn.Module) -> None:
    """A later stage must not fail after the earlier ones have trained."""
    schedule = config.schedule
    for index, (stage, optimizer) in enumerate(zip(plan.stages, config.optimizers, strict=True)):
        if (peak := (optimizer.lr or 0) * stage.lr_scale) < schedule.min_lr:
            raise UserError(f"schedule.min_lr={schedule.min_lr} is above the peak rate, {peak:g}")
        if schedule.warmup_steps > (step_count := len(plan.get_stage_steps(index))):
            raise UserError(
                f"schedule.warmup_steps={schedule.warmup_steps} is more than the {step_count} "
                "steps of a stage: lower it, or set schedule.warmup to a fraction"
            )
        if optimizer.layer_decay < 1 and not hasattr(network, "group_matcher"):
            raise UserError("optimizer.layer_decay needs a timm model, which declares its layers")


def probe_monitor(config: Config, task: Task, outputs: Tensor, targets: Tensor) -> None:
    """A user's score may be undefined on so few images. The first validation then checks it."""
    try:
        (metrics := task.create_metrics()).update(outputs, targets, np.arange(len(outputs)))
        scores = metrics.compute()
    except ArithmeticError, ValueError, LookupError:
        return
    check_monitor(str(config.monitor), config.monitor_mode, scores)
