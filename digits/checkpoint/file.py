"""The checkpoint file: safetensors, with JSON metadata that is enough to rebuild the model.

docs/checkpoints.md gives the format. A change to it needs a new FORMAT and a migration.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from digits.checkpoint.checksum import compute_checksum
from digits.checkpoint.metadata import CheckpointMetadata
from digits.checkpoint.migrations import FORMAT, matches_declared_format, migrate_checkpoint
from digits.checkpoint.pretrained import BUILTIN_PATHS, is_pretrained_name, load_pretrained
from digits.checkpoint.run_directory import RunDirectory
from digits.checkpoint.serialization import Tensors, pack_state
from digits.errors import UserError, summarize_error
from digits.files import path_exists, replace_atomically
from digits.models import Classifier, build_model
from digits.terminal import log_info, log_warning


class DamagedError(UserError):
    """The file is cut short or corrupt, so an older one may be used."""


@dataclass
class Checkpoint:
    metadata: CheckpointMetadata
    state: dict[str, Any]  # `model`, and the state dict of everything else that has one.

    def pack(self) -> tuple[dict[str, str], Tensors]:
        """Return the file's header and tensors, which later training does not change."""
        skeleton, tensors = pack_state(self.state)
        about, state = json.dumps(self.metadata.model_dump(mode="json")), json.dumps(skeleton)
        return {"digits_format": str(FORMAT), "about": about, "state": state}, tensors

    def load_model(self, trust_code: bool = False, network: nn.Module | None = None) -> Classifier:
        """In evaluation mode. A `network` is loaded in place of one that the config describes."""
        config = self.metadata.config.model
        if config.kind == "custom" and network is None and not trust_code:
            raise UserError(
                f"this model is {config.name}: to import and run that code, pass --trust-code "
                "or, in Python, trust_code=True"
            )
        spec, classes = self.metadata.input_spec, self.metadata.classes
        with torch.random.fork_rng(devices=[]):  # Building a model draws from the generator.
            model = build_model(config, spec, len(classes), network=network)
        model.load_weights(self.state["model"], "the checkpoint")
        model.temperature = self.metadata.temperature
        return model.eval()


def write_checkpoint(
    path: Path, header: dict[str, str], tensors: Tensors, check_lock: Callable[[], None]
) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        try:
            save_file(tensors, temporary_path, header | {"crc32": _compute_crc(header, tensors)})
        except SafetensorError as error:
            raise OSError(summarize_error(error)) from None
        temporary_path.chmod(mode)  # safetensors ignores the umask.
        check_lock()


def _compute_crc(header: dict[str, str], tensors: Tensors) -> str:
    nonempty = {name: tensor.reshape(-1) for name, tensor in tensors.items() if tensor.numel()}
    buffers = {name: flat.view(torch.uint8).numpy().data for name, flat in nonempty.items()}
    return compute_checksum(header, buffers)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            version = header.get("digits_format", "")
            if not version.isdecimal():
                raise DamagedError(f"{path} is not a digits checkpoint")
            if int(version) > FORMAT:
                raise UserError(f"{path} has format {version}, newer than {FORMAT}: upgrade digits")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, FileNotFoundError) as error:
        reason = summarize_error(error)
        raise DamagedError(f"{path} is damaged or not a digits checkpoint ({reason})") from None
    if header.get("crc32") != _compute_crc(header, tensors):
        raise DamagedError(f"{path} is damaged (its checksum does not match)")
    if not matches_declared_format(header):
        raise DamagedError(f"{path} is damaged (it is not of the format that it names)")
    try:
        return Checkpoint(*migrate_checkpoint(header, tensors))
    except KeyError as error:  # The checksum does not cover the tensors' names.
        raise DamagedError(f"{path} is damaged (it lacks {error})") from None
    except ValidationError as error:
        raise UserError(f"{path} needs a newer digits: {summarize_error(error)}") from None


def read_newest_checkpoint(directory: RunDirectory) -> Checkpoint | None:
    """The newest undamaged checkpoint, or None if the run has saved nothing yet."""
    paths = directory.list_checkpoints()
    for path in paths:
        try:
            return read_checkpoint(path)
        except DamagedError as error:
            if path == paths[-1]:
                raise UserError(f"{error}, and there is no older one") from None
            log_info(f"{error}; falling back to the one before")
    return None


def open_model(path: Path) -> Checkpoint:
    """Open what the commands call MODEL: a run directory, a checkpoint file or a name."""
    if not path_exists(path):
        if str(path) in BUILTIN_PATHS:
            return read_checkpoint(BUILTIN_PATHS[str(path)])
        if is_pretrained_name(path):
            return Checkpoint(*load_pretrained(str(path)))
        raise UserError(f"no run directory or checkpoint called {path}")
    checkpoint = (
        read_newest_checkpoint(RunDirectory(path)) if path.is_dir() else read_checkpoint(path)
    )
    if checkpoint is None:
        raise UserError(f"{path} holds no checkpoints")
    step, total = checkpoint.metadata.state.step, checkpoint.metadata.total_steps
    if not checkpoint.metadata.is_finished:
        status = "unfinished" if step else "untrained"
        log_warning(f"{path} is {status}: it is at step {step:,} of {total:,}")
    return checkpoint
