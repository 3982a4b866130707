"""Log a finished run's scores, tables and checkpoint to W&B."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import wandb
from PIL import Image

from digits.checkpoint.checksum import compute_checksum
from digits.checkpoint.run_directory import ReportData, RunDirectory
from digits.config.path_redaction import redact_paths
from digits.scores import SPLIT_PREFIXES, get_final_scores, get_final_split

TEST_PREFIX = "test_"
STAGED_CHECKPOINTS = "wandb/artifacts"
MAX_DENSE_CLASSES = 100  # With more classes, the confusion matrix omits its zero cells.


class FileTable(wandb.Table):
    """A table that is logged only as a run file. An offline artifact would record local paths."""

    _log_type = "file-table"


def log_results(run: Any, directory: RunDirectory, is_public_data: bool) -> None:
    summary, options = directory.read_summary(), directory.read_config()["wandb"]
    report_data = directory.read_report_data()
    if report_data is None:
        raise ValueError(f"{directory.report_data_file.name} is damaged")
    step = {"step": summary["steps"]}
    prefix = SPLIT_PREFIXES[get_final_split(summary)]
    scores = {prefix + name: value for name, value in get_final_scores(summary).items()}
    run.log(step | scores)
    table_class = FileTable if run.offline else wandb.Table
    tables = _create_mistakes(report_data, table_class, is_public_data or options["images"])
    if report_data.confusion.size:
        tables["confusion_matrix"] = _create_confusion_chart(report_data, table_class)
    if len(classes := report_data.class_names) > MAX_DENSE_CLASSES and len(
        report_data.confused_pairs
    ):
        rows = [[classes[a], classes[b], n] for a, b, n in report_data.confused_pairs.tolist()]
        tables["confused_pairs"] = table_class(["true", "predicted", "count"], rows)
    run.log(step | tables)
    if options["artifact"]:
        _log_checkpoint(run, directory, directory.path / summary["checkpoint"])


def _create_confusion_chart(report_data: ReportData, table_class: type[wandb.Table]) -> Any:
    classes, columns = report_data.class_names, ["Actual", "Predicted", "nPredictions"]
    rows = [
        [classes[actual], classes[predicted], int(count)]
        for (actual, predicted), count in np.ndenumerate(report_data.confusion)
        if count or len(classes) <= MAX_DENSE_CLASSES
    ]
    return wandb.plot_table(
        "wandb/confusion_matrix/v1",
        table_class(list(columns), rows),
        {name: name for name in columns},
        {"title": "Confusion matrix"},
    )


def _create_mistakes(
    report_data: ReportData, table_class: type[wandb.Table], include_images: bool
) -> dict[str, Any]:
    start = int(report_data.first)
    rows = [
        # A task with no confidence reports NaN, which is not valid JSON.
        [
            report_data.format_label(label),
            report_data.format_label(predicted),
            None if np.isnan(confidence) else float(confidence),
        ]
        for label, predicted, confidence in zip(
            report_data.labels[start:],
            report_data.predicted[start:],
            report_data.confidence[start:],
            strict=True,
        )
    ]
    table = table_class(["true", "predicted", "confidence"], rows)
    if not (include_images and rows):
        return {"mistakes": table}
    images = [
        wandb.Image(Image.fromarray(pixels), caption=f"{predicted}, true {label}")
        for pixels, (label, predicted, _) in zip(report_data.images[start:], rows, strict=True)
    ]
    if table_class is FileTable:  # Only an artifact's table can hold images.
        return {"mistakes": table, "mistake_images": images}
    table.add_column("image", images)
    return {"mistakes": table}


def _log_checkpoint(run: Any, directory: RunDirectory, checkpoint: Path) -> None:
    artifact = wandb.Artifact(f"model-{run.id}", "model")
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy = Path(temporary_directory, checkpoint.name)
        copy.write_bytes(redact_checkpoint(checkpoint.read_bytes()))
        entry = artifact.add_file(str(copy), skip_cache=True)  # `add_file` stages its own copy.
    if run.offline:  # The manifest is uploaded with this path, so `wandb sync` runs from the run.
        staged = directory.path / STAGED_CHECKPOINTS / checkpoint.name
        staged.parent.mkdir(exist_ok=True)
        shutil.move(str(entry.local_path), staged)
        entry.local_path = f"{STAGED_CHECKPOINTS}/{checkpoint.name}"
    run.log_artifact(artifact)


def redact_checkpoint(content: bytes) -> bytes:
    """Return the checkpoint `content` with the local paths in its metadata redacted.

    Only the header is rewritten, as safetensors needs torch to load tensors of every type.
    """
    header_end = 8 + int.from_bytes(content[:8], "little")
    header, tensors = json.loads(content[8:header_end]), memoryview(content)[header_end:]
    metadata = header.pop("__metadata__")
    buffers = {name: tensors[slice(*entry["data_offsets"])] for name, entry in header.items()}
    # Verify first, because the new checksum would hide any corruption.
    if compute_checksum(metadata, buffers) != metadata["crc32"]:
        raise ValueError("the checkpoint is damaged")
    about = json.loads(metadata["about"])
    metadata["about"] = json.dumps(about | {"config": redact_paths(about["config"])})
    metadata["crc32"] = compute_checksum(metadata, buffers)
    new_header = json.dumps({"__metadata__": metadata} | header).encode()
    new_header += b" " * (-len(new_header) % 8)  # Keeps the tensors aligned.
    return len(new_header).to_bytes(8, "little") + new_header + tensors
