"""A model as ONNX, as the plain state dict of its network, or as a checkpoint to share."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import interpolate

from digits.checkpoint.file import Checkpoint, write_checkpoint
from digits.checkpoint.metadata import CheckpointMetadata
from digits.config.path_redaction import redact_paths
from digits.config.schema import Config
from digits.errors import UserError, summarize_error
from digits.images.spec import LINE_STEP
from digits.models import Classifier

TOLERANCE = 1e-3  # On logits, as a fraction of the largest.


def write_model_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    config = Config.model_validate(redact_paths(checkpoint.metadata.config.model_dump()))
    metadata = checkpoint.metadata.model_copy(update={"config": config})
    state: dict[str, Any] = {
        name: checkpoint.state[name] for name in ("model", "trained_on") if name in checkpoint.state
    }
    write_checkpoint(path, *Checkpoint(metadata, state).pack(), check_lock=lambda: None)


def write_state_dict(model: Classifier, metadata: CheckpointMetadata, path: Path) -> str:
    with path.open("wb") as file:
        torch.save(dict(model.network.state_dict()), file)
    size = model.prepare.size
    resized = ", resized bilinearly to {} x {}".format(*size) if size else ""
    inputs = f"Its input, from pixels in [0, 1]: {metadata.input_spec}{resized}"
    if window := metadata.input_spec.window:
        inputs += ", where {:g} is 0 and {:g} is 1".format(*window)
    outputs = f"Its outputs, in order: {json.dumps(metadata.classes)}"
    return f"the state_dict of\n{model.network}\n{inputs}\n{outputs}"


def write_onnx(model: Classifier, metadata: CheckpointMetadata, path: Path) -> str:
    import onnx
    import onnxruntime

    spec = metadata.input_spec
    noise = torch.rand(5, spec.channels, 7, 7, generator=torch.Generator().manual_seed(0))
    images = interpolate(noise, size=spec.size, mode="bilinear")
    dynamic_axes, batches = {0: torch.export.Dim("batch")}, [images[:1], images]
    if is_line := spec.is_variable_width:
        dynamic_axes[3] = torch.export.Dim.DYNAMIC
        batches += [images[..., :LINE_STEP].contiguous(), images.repeat(1, 1, 1, 3)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (images[:2].clone(),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=(dynamic_axes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = summarize_error(error.__cause__ or error)
        raise UserError(f"torch cannot export this model: {reason}") from None
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    properties = {"classes": json.dumps(metadata.classes), "input_spec": spec.model_dump_json()}
    properties["task"] = metadata.config.model.task_name
    onnx.helper.set_model_props(proto, properties)
    path.write_bytes(proto.SerializeToString())

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    max_error = 0.0
    for batch in batches:
        expected = model.infer(batch)
        actual = torch.from_numpy(session.run(None, {"images": batch.numpy()})[0])
        max_error = max(float((actual - expected).abs().max()), max_error)
        if not max_error <= TOLERANCE * max(1, float(expected.abs().max())):
            raise UserError(
                f"onnxruntime's logits differ from PyTorch's by {max_error:.2g}; not written"
            )
    shape = " x ".join(map(str, ("N", *spec.shape[:2], "W" if is_line else spec.width)))
    return f"images ({shape} in [0, 1]) to logits, within {max_error:.1g} of PyTorch"
