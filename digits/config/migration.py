"""Loading the configs that runs and checkpoints store, in any format."""

from typing import Any

from digits.config.keys import find_unused_settings, reset_keys
from digits.config.schema import RESNETS, Config


def load_stored_config(tree: dict[str, Any]) -> Config:
    """Validate a stored config of any format. Only format 1 has no `loss` section."""
    return Config.model_validate(tree) if "loss" in tree else migrate_format_1_config(tree)


def migrate_format_1_config(tree: dict[str, Any]) -> Config:
    """Reset unused keys to their defaults, and convert `module.Class` to `module:Class`."""
    name = tree["model"]["name"]
    if name not in ("sequential", *RESNETS) and ":" not in name:
        name = ":".join(name.rsplit(".", 1))
    model, data = tree["model"] | {"name": name}, tree["data"]
    if tree["init_from"]:
        data = data | {"rehearse": None}
    config = Config.model_validate(tree | {"model": model, "data": data})
    return reset_keys(config, [key for key, _, _ in find_unused_settings(config)])
