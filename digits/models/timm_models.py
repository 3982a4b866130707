"""Any of timm's models, as `timm/NAME`. timm is imported only for these, as it takes seconds."""

import difflib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from digits.config.schema import Model
from digits.errors import UserError, summarize_error
from digits.images.spec import InputSpec
from digits.models.weights import WEIGHTS_ERRORS, find_weights_file, read_weights
from digits.terminal import format_truncated_list

# A checkpoint's arguments must not make timm read a file or the network.
RESERVED_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "num_classes")


def get_pretrained_config(config: Model) -> Any:
    """timm's record of the pretrained weights: their statistics, input size and location."""
    import timm

    name = config.name.removeprefix("timm/")
    try:
        if timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:  # An unknown tag.
        pass
    known = ["sequential", *timm.list_models(), *timm.list_models(pretrained=True)]
    close = difflib.get_close_matches(name, known, 1)
    hint = f"; did you mean {close[0]}?" if close else ""
    raise UserError(f"model.name={name} is not one of ours, one of timm's, or module:Class{hint}")


def build_network(
    config: Model, spec: InputSpec, class_count: int, reads_weights: bool
) -> nn.Module:
    from unittest.mock import patch

    import timm

    pretrained = get_pretrained_config(config)
    arguments: dict[str, Any] = dict(config.args)
    if reserved := [name for name in arguments if name.startswith(RESERVED_ARGUMENTS)]:
        raise UserError(f"model.args.{reserved[0]} cannot be set: see model.weights")
    if pretrained.fixed_input_size:
        size = (config.size,) * 2 if isinstance(config.size, int) else spec.size
        if size != tuple(pretrained.input_size[1:]):
            arguments["img_size"] = size
    path = _find_weights(config, pretrained) if config.weights and reads_weights else None
    # `pretrained` can change the architecture, as it does fbnetc_100's batch-norm epsilon, so it
    # is set even if a checkpoint will supply the weights.
    load = partial(_load_weights, path, config) if path else lambda *_, **__: None
    name = config.name.removeprefix("timm/")
    try:
        with patch("timm.models._builder.load_pretrained", load):
            return timm.create_model(
                name, pretrained=bool(config.weights), num_classes=class_count, **arguments
            )
    except UserError:
        raise
    except (*WEIGHTS_ERRORS, ValueError, AssertionError) as error:
        raise UserError(f"timm cannot build {config.name}: {summarize_error(error)}") from None


def _load_weights(
    path: Path, config: Model, network: Any, pretrained_cfg: dict[str, Any], **options: Any
) -> None:
    """timm ignores missing and unexpected keys whenever it replaces the head."""
    import timm

    state, results = read_weights(path, network.state_dict()), []
    options["strict"] = False
    overlay: dict[str, Any] = {"state_dict": state or {"": None}, "source": ""}
    if config.weights != config.name:
        overlay["num_classes"] = -1  # Drop the file's head, whatever its size.
    with network.register_load_state_dict_post_hook(lambda _, keys: results.append(keys)):
        try:
            timm.models.load_pretrained(network, pretrained_cfg | overlay, **options)
        except RuntimeError as error:
            cause = " ".join(str(error).splitlines()[:2][-1].split())
            raise UserError(
                f"model.weights={config.weights} does not fit {config.name}: {cause}"
            ) from None
    heads = pretrained_cfg.get("classifier") or ()
    head_prefixes = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))
    missing, unexpected = (
        [key for key in keys if not key.startswith(head_prefixes)] for keys in results[0]
    )
    if config.args and (missing or unexpected):  # An argument may add or remove layers.
        with torch.random.fork_rng(devices=[]):
            usual = timm.create_model(config.name.removeprefix("timm/")).state_dict()
        missing = [key for key in missing if key in usual]
        unexpected = [key for key in unexpected if key not in usual]
    # timm's own files may have extra keys.
    if keys := missing + ([] if config.weights == config.name else unexpected):
        raise UserError(
            f"model.weights={config.weights} and {config.name} do not share "
            f"{format_truncated_list(keys, 3)}: use the weights of this architecture"
        )


def _find_weights(config: Model, pretrained: Any) -> Path:
    if config.weights != config.name:
        return find_weights_file(str(config.weights))
    if not pretrained.hf_hub_id:
        raise UserError(
            f"{config.name} has no weights on Hugging Face: set model.weights to a file or none"
        )
    return find_weights_file(
        pretrained.hf_hub_id, pretrained.hf_hub_filename or "model.safetensors"
    )
