"""`digits.train`: the training job as a call."""

import gc
import os
import signal
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from torch import nn

from digits.checkpoint.run_directory import RunResult
from digits.config.loading import Settings
from digits.config.schema import OBJECT_PREFIX
from digits.distributed import signals
from digits.distributed.environment import read_launch
from digits.errors import UserError
from digits.tracking.tracker import Tracker
from digits.training.job import run_job
from digits.training.request import Request


def train(
    recipe: str | os.PathLike[str], overrides: Mapping[str, Any], model: nn.Module | None, data: Any
) -> RunResult:
    gc.collect()  # A run cannot free older garbage, such as a failed run or a dropped model.
    settings = Settings.read(os.fspath(recipe), overrides)
    request = Request(_add_object_names(settings, model, data), model, data)
    config, launch = request.build_config(), read_launch()
    parameters = model.parameters() if model else []
    trainable = {parameter: parameter.requires_grad for parameter in parameters}
    try:
        with (
            signals.catch_signals(*signals.EXTERNAL_SIGNALS),
            closing(Tracker(config.wandb, launch.rank == 0)) as tracker,
        ):
            directory, stopped_by = run_job(request, launch, tracker)
        stopped_by = stopped_by or signals.received_signal
    finally:
        signals.clear_stop_request()
        for parameter, requires_grad in trainable.items():  # A stage may have frozen it.
            parameter.requires_grad_(requires_grad).grad = None
    if stopped_by:  # The run is saved. Now the signal does what it would have done to the caller.
        signal.raise_signal(stopped_by)
    if model is not None:
        model.eval()
    return directory.read_result()


def _add_object_names(settings: Settings, model: nn.Module | None, data: Any) -> Settings:
    """Record in the config that the model or the data is an object, which only Python can pass."""
    names: dict[str, Any] = {}
    if model is not None:
        if not isinstance(model, nn.Module):
            raise UserError(f"model should be an nn.Module, not {type(model).__name__}")
        names["model.name"] = f"{OBJECT_PREFIX}{type(model).__name__}"
    if data is not None:
        names["data.source"] = f"{OBJECT_PREFIX}data"
    if duplicates := [key for key in names if key in settings.layers[-1]]:
        raise UserError(
            f"{duplicates[0]} does nothing when the {duplicates[0].partition('.')[0]} is passed "
            "as an object"
        )
    if model is not None:  # So that the module itself takes pixels in [0, 1] afterwards.
        names["model.normalize"] = False
    return Settings(settings.recipe, [*settings.layers[:-1], names | settings.layers[-1]])
