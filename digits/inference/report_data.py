"""Choosing what the report and W&B show of a model and its data."""

import numpy as np
import torch

from digits.checkpoint.report_data import ReportData
from digits.data.datasets import ImageDataset
from digits.data.fetchers import BatchFetcher, ResidentFetcher
from digits.data.loader import StepLoader
from digits.data.splits import Splits
from digits.images.arrays import resize
from digits.images.spec import InputSpec, measure_line_width
from digits.inference.evaluation import BatchedModel
from digits.tasks import Metrics
from digits.tasks.readings import format_value

EXAMPLE_COUNT, WATCHED_COUNT = 30, 10
MAX_SEARCHED_ITEMS = 100  # Of a Dataset, whose targets are not known without reading.
MAX_THUMBNAIL_SIDE = 112


def choose_watched_indices(test: ImageDataset) -> np.ndarray:
    """The first image of each of the first scalar targets, or else the first images."""
    indices, targets = np.arange(len(test)), test.targets
    if test.read(indices[:0])[1].ndim > 1:
        return indices[:WATCHED_COUNT]
    if targets is None:
        indices = np.unique(np.linspace(0, len(test) - 1, MAX_SEARCHED_ITEMS).astype(np.int64))
        targets = test.read(indices)[1]
    return indices[np.unique(targets, return_index=True)[1][:WATCHED_COUNT]]


def predict_samples(
    model: BatchedModel, fetcher: BatchFetcher, indices: np.ndarray
) -> tuple[list[str], list[float | None]]:
    """Return each prediction as text, and its confidence."""
    texts, confidences = list[str](), list[float | None]()
    for batch in model.infer(fetcher, indices):
        values, confidence, _ = model.task.decode_predictions(batch.outputs)
        texts += map(format_value, values)
        confidences += [None] * len(values) if confidence is None else confidence.tolist()
    return texts, confidences


def collect_report_data(
    model: BatchedModel, spec: InputSpec, loader: StepLoader, splits: Splits, metrics: Metrics
) -> ReportData:
    task, scores, test = model.task, metrics.compute(), splits.final.dataset
    samples, augmented, sample_targets = (
        t.cpu().numpy() for t in loader.sample_images(EXAMPLE_COUNT)
    )
    watched, watched_targets = test.read(choose_watched_indices(test))
    # Evenly spaced, as the split may be sorted by class.
    examples = np.linspace(0, len(test) - 1, min(EXAMPLE_COUNT, len(test))).astype(int).tolist()
    pixels, targets = test.read(np.array([*examples, *(-n for _, n in metrics.worst_samples)]))
    fetcher = ResidentFetcher(*(torch.from_numpy(a).to(loader.device) for a in (pixels, targets)))
    predicted, confidence = predict_samples(model, fetcher, np.arange(len(pixels)))
    correct = round(metrics.totals["accuracy"])
    return ReportData(
        classes=np.array(task.classes),
        samples=_create_thumbnails(samples, spec),
        augmented=_create_thumbnails(augmented, spec),
        sample_labels=np.array(task.decode_targets(sample_targets)),
        watched=_create_thumbnails(watched, spec),
        watched_labels=np.array(task.decode_targets(watched_targets)),
        images=_create_thumbnails(pixels, spec),
        first=np.array(len(examples)),
        labels=np.array(task.decode_targets(targets)),
        predicted=np.array(predicted),
        confidence=np.array(confidence, float),
        is_ink=np.array(spec.is_ink),
        coverage=metrics.compute_coverage(),
        confusion=metrics.compute_confusion_matrix(),
        confused_pairs=metrics.list_confused_pairs(),
        class_counts=metrics.compute_class_counts(),
        counts=np.array([correct, len(test) - correct, metrics.count - len(test)]),
        score_names=np.array(list(scores)),
        score_values=np.array(list(scores.values())),
        accuracy_title=np.array(task.accuracy_title),
        split_name=np.array(splits.final_name),
    )


def _create_thumbnails(pixels: np.ndarray, spec: InputSpec) -> np.ndarray:
    images = list(pixels.transpose(0, 2, 3, 1))
    if spec.is_variable_width:  # Only a line that is wider than usual is squeezed.
        widths = [max(spec.width, measure_line_width(image.max(0))) for image in images]
        padded = (np.pad(image, ((0, 0), (0, spec.width), (0, 0))) for image in images)
        images = [image[:, :width] for image, width in zip(padded, widths, strict=True)]
    else:
        scale = min(1, MAX_THUMBNAIL_SIDE / max(spec.size))
        height, width = (max(1, round(side * scale)) for side in spec.size)
        spec = spec.model_copy(update={"height": height, "width": width})
    thumbnails = np.stack([resize(image, spec) for image in images])
    return thumbnails[..., 0] if spec.channels == 1 else thumbnails
