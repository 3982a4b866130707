"""The misclassified images of a split as a CSV, for finding wrong labels."""

import csv
import math
from pathlib import Path

import torch

from digits.data.datasets import ConcatDataset, ImageDataset, SourceDataset
from digits.data.sources.base import EncodedSource
from digits.data.splits import Split
from digits.files import escape_undecodable
from digits.inference.evaluation import OutputBatch
from digits.outputs import check_output, write_output
from digits.tasks import Task
from digits.terminal import escape_csv_formula

HEADER = "file,label,prediction,loss"


class ErrorTable:
    """If the task has no accuracy, every image is listed."""

    def __init__(self, path: Path, input_paths: list[Path]) -> None:
        signature = HEADER.encode()
        check_output(
            path, "a table of errors", [".csv"], lambda head: signature in head, input_paths
        )
        self.path = path
        self._rows: list[tuple[int, str, str, float]] = []

    def add_batch(self, task: Task, batch: OutputBatch) -> None:
        scores = task.compute_scores(batch.outputs, batch.targets)
        is_wrong = scores.get("accuracy", torch.zeros(len(batch.indices))) < 1
        if is_wrong.any():
            outputs, targets = batch.outputs[is_wrong], batch.targets[is_wrong]
            self._rows += zip(
                batch.indices[is_wrong.numpy()].tolist(),
                task.decode_targets(targets.numpy()),
                map(str, task.decode_predictions(outputs).values),
                task.compute_loss(outputs, targets).tolist(),
                strict=True,
            )

    def write(self, split: Split) -> None:
        """Unreadable images come first, with no prediction and an infinite loss."""
        names = _list_names(split.dataset)
        rows = [(names[index], label, text, loss) for index, label, text, loss in self._rows]
        for dataset in split.unreadable:
            labels = zip(_list_names(dataset), dataset.labels.to_list(), strict=True)
            rows += [(name, label, "", math.inf) for name, label in labels]
        with write_output(self.path) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.write(f"{HEADER}\n")
            csv.writer(file, lineterminator="\n").writerows(
                [*(escape_csv_formula(escape_undecodable(text)) for text in texts), f"{loss:.6g}"]
                for *texts, loss in sorted(rows, key=lambda row: -row[3])
            )


def _list_names(dataset: ImageDataset) -> list[str]:
    """An image without a file is named by its source and its index there."""
    if isinstance(dataset, ConcatDataset):
        return [name for part in dataset.parts for name in _list_names(part)]
    assert isinstance(dataset, SourceDataset)
    if isinstance(source := dataset.source, EncodedSource):
        return list(map(source.get_name, dataset.rows))
    return [f"{source.origin}[{row}]" for row in dataset.rows]
