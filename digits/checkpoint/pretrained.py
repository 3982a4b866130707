"""Models that are opened by name: the built-in reader, and `timm/NAME` with its own head."""

from pathlib import Path
from typing import Any

import torch

from digits import __version__
from digits.checkpoint.metadata import CheckpointMetadata, DataRecord
from digits.config.schema import Config
from digits.data.split_rules import SplitRule
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.models import timm_models
from digits.models.inputs import get_input_requirements

BUILTIN_READER = "builtin:numbers"
BUILTIN_PATHS = {BUILTIN_READER: Path(__file__).with_name("numbers.safetensors")}
NO_SOURCE = ""  # The `data.source` of timm's models.


def is_pretrained_name(path: Path) -> bool:
    return (str(path) in BUILTIN_PATHS or path.parent == Path("timm")) and not path.exists()


def load_pretrained(name: str) -> tuple[CheckpointMetadata, dict[str, Any]]:
    """Return what a checkpoint would hold."""
    config = Config.model_validate({"model": {"name": name}, "data": {"source": NO_SOURCE}})
    pretrained = timm_models.get_pretrained_config(config.model)
    if not pretrained.num_classes or pretrained.input_size[0] != 3:
        raise UserError(
            f"{name} has no classifier of colour images: train it with model.name={name}"
        )
    requirements = get_input_requirements(config.model)
    mean, std = requirements.statistics or ((), ())
    spec = InputSpec(prepare="crop", channels=3, mean=mean, std=std, **requirements.crop)
    with torch.random.fork_rng(devices=[]):
        network = timm_models.build_network(config.model, spec, pretrained.num_classes, True)
    metadata = CheckpointMetadata(
        config=config,
        classes=_list_classes(pretrained.num_classes),
        input_spec=spec,
        data=DataRecord(fingerprint="", split=SplitRule()),
        total_steps=0,
        asked_stages=[],
        wandb_id="",
        version=__version__,
    )
    weights = network.state_dict(prefix="network.")
    return metadata, {"model": weights, "trained_on": torch.zeros(0, dtype=torch.int64)}


def _list_classes(class_count: int) -> list[str]:
    """As in `n01440764 tench, Tinca tinca` for ImageNet, and otherwise the indices."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (subset := infer_imagenet_subset({"num_classes": class_count})):
        return list(map(str, range(class_count)))
    info = ImageNetInfo(subset)
    return [f"{name} {info.label_name_to_description(name)}" for name in info.label_names()]
