"""digits export"""

from importlib.util import find_spec
from pathlib import Path

from digits.checkpoint.file import open_model
from digits.errors import UserError
from digits.files import replace_atomically
from digits.inference.export import write_model_checkpoint, write_onnx, write_state_dict
from digits.outputs import check_output


def run_command(model: Path, out: Path, trust_code: bool) -> None:
    is_onnx = out.suffix.lower() == ".onnx"
    if is_onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError(
            "ONNX export needs more packages: pip install onnx onnxscript onnxruntime "
            "(on Python 3.14, if pip finds no onnxruntime for yours)"
        )
    checkpoint = open_model(model)
    inputs = [model, Path(checkpoint.metadata.config.model.weights or model).expanduser()]
    if out.suffix.lower() == ".safetensors":  # It never replaces a file, which may be a run's own.
        if out.exists():
            raise UserError(f"{out} exists: choose another name")
        check_output(out, "a model", (".safetensors",), lambda _: False, inputs)
        write_model_checkpoint(checkpoint, out)
        print(f"wrote {out}: a checkpoint without its optimizer or local paths")
        return
    is_earlier_export = _is_onnx if is_onnx else _is_state_dict
    check_output(
        out, "a model", (".onnx", ".pt", ".pth", ".safetensors"), is_earlier_export, inputs
    )
    classifier = checkpoint.load_model(trust_code)
    write = write_onnx if is_onnx else write_state_dict
    with replace_atomically(out) as partial:
        partial.touch()
        description = write(classifier, checkpoint.metadata, partial)
    print(f"wrote {out}: {description}")


def _is_onnx(head: bytes) -> bool:
    return head.startswith(b"\x08") and b"pytorch" in head[:32]


def _is_state_dict(head: bytes) -> bool:
    """We save to an open file, so torch names the zip's directory `archive`, not after the file."""
    return head.startswith(b"PK") and b"archive/data.pkl" in head[:64]
