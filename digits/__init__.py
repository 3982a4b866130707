"""Train image classifiers, and read your own handwritten digits with them.

These calls import torch only when they are made, so `import digits` is instant.
"""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

import digits.handwriting  # noqa: F401 (registers its components)

if TYPE_CHECKING:
    from torch import nn

    from digits.checkpoint.run_directory import RunResult
    from digits.documents.reading import Cell
    from digits.inference.predictor import Predictor
    from digits.sweeps.api import SweepResult

__version__ = "0.2.0"


def train(
    config: str | PathLike[str] = "default",
    overrides: Mapping[str, Any] | None = None,
    *,
    model: "nn.Module | None" = None,
    data: Any = None,
) -> "RunResult":
    """Train a recipe or a YAML file with overrides such as `{"optimizer.lr": 0.1}`, or resume it.

    `model` is an `nn.Module` to train in place. `data` is a `Dataset`, a pair of images and
    labels, or a dict of those under `train`, `validation` and `test`.
    """
    from digits.training import api

    return api.train(config, overrides or {}, model, data)


def sweep(
    config: str | PathLike[str],
    grid: Mapping[str, Iterable[Any]],
    overrides: Mapping[str, Any] | None = None,
    *,
    per_gpu: int | None = None,
    trials: int | None = None,
) -> "SweepResult":
    """Train every combination in a grid such as `{"optimizer.lr": [0.01, 0.1], "seed": range(3)}`.

    Trials run side by side, one for each core or `per_gpu` for each GPU. With the same `run_dir`
    among the overrides, it resumes. `trials` samples that many, also from ranges such as
    `"loguniform(0.001,0.1)"`.
    """
    from digits.sweeps import api

    return api.sweep(config, grid, overrides or {}, per_gpu, trials)


def load(
    *models: str | PathLike[str],
    trust_code: bool = False,
    model: "nn.Module | None" = None,
    device: Any = "auto",
) -> "Predictor":
    """Open a run directory, a checkpoint file or a model's name, or several as an ensemble.

    A model class of your own is imported only with `trust_code=True`. Or give an instance of it
    as `model`, and the weights are loaded into that. `device` is auto, cpu, cuda or cuda:N.
    """
    from digits.inference.predictor import Predictor

    return Predictor(models, trust_code, model, device=device)


def read(
    pages: str | PathLike[str] | Iterable[str | PathLike[str]],
    model: "str | PathLike[str] | Predictor" = "builtin:numbers",
    *,
    format: str | Mapping[int | None, str] | None = None,
    template: str | PathLike[str] | None = None,
) -> "list[Cell]":
    """Read every cell of the tables on some pages, or the fields that `template` names.

    `format` is a regular expression, or a dict of them by column number, with None for the rest.
    """
    from digits.documents import api

    return api.read(pages, model, format, template)
