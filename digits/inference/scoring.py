"""Scoring a loaded model on labelled data: what `digits evaluate` and `model.evaluate` give."""

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from digits.checkpoint.run_data import get_trained_keys, load_evaluation_splits
from digits.config.schema import Data
from digits.data.checks import check_source
from digits.data.fetchers import create_fetcher
from digits.data.labels import normalize_label, normalize_text
from digits.data.loading import load_dataset
from digits.data.sources.base import EncodedSource, SampleSource, SourceSplits
from digits.data.sources.catalog import inherit_columns, read_with_columns, resolve_typed_source
from digits.data.sources.csv_rows import AmbiguousColumnError
from digits.data.sources.files import FileSource
from digits.data.sources.python import convert_to_sources
from digits.data.split_rules import find_split_column, read_split_column
from digits.data.splits import Split, count_overlap
from digits.errors import UserError
from digits.inference.error_table import ErrorTable
from digits.inference.evaluation import evaluate_model
from digits.tasks import Metrics, Task
from digits.tasks.ctc import TextRecognition
from digits.tasks.metrics import CONFIDENCE_THRESHOLDS, MAX_MATRIX_CLASSES
from digits.tasks.text_metrics import PUNCTUATION, TextMetrics
from digits.terminal import log_warning
from digits.transforms.preprocessing import BLANK_IMAGE_ERROR

if TYPE_CHECKING:
    from digits.inference.predictor import Predictor

PREFERRED_SPLITS = ("test", "validation", "train")


class Evaluation(NamedTuple):
    results: dict[str, Any]  # As JSON.
    metrics: Metrics
    origin: str


def score_predictor(
    predictor: Predictor, data: Any, ignored_symbols: str, errors: ErrorTable | None = None
) -> Evaluation:
    """Without `data`, the model is scored on its own run's test split."""
    if errors and ignored_symbols:
        raise UserError("--errors compares whole labels, so it cannot be combined with --ignore")
    task = predictor.task.adapt_to_evaluation([], ignored_symbols)
    if data is None:
        splits = load_evaluation_splits(predictor.metadata, task, predictor.trust_code)
        split = splits.final
        if splits.final_name != "test":
            split = replace(split, origin=f"{split.origin}, the run's {splits.final_name} split")
    else:
        if isinstance(data, str | os.PathLike):
            sources = _read_evaluation_source(
                resolve_typed_source(os.fspath(data)), predictor.metadata.config.data
            )
        else:
            sources = convert_to_sources(data, "data")
        source = next(sources[name] for name in PREFERRED_SPLITS if name in sources)
        has_rows = isinstance(source, EncodedSource) and _has_row_labels(predictor, source)
        rules = TextRecognition.label_rules if has_rows else task.label_rules
        check_source(source, rules, predictor.metadata.config.data.check_labels)
        if has_rows and isinstance(source, EncodedSource):
            if errors:
                raise UserError("--errors needs one class for each image: use `predict --csv`")
            metrics = _score_rows(predictor, source)
            return Evaluation(_format_results(metrics), metrics, source.origin)
        task = task.adapt_to_evaluation(source.get_labels(task.label_rules).names, ignored_symbols)
        dataset, origin = load_dataset(source, predictor.spec, task), source.origin
        if len(sources) == 1 and (column := find_split_column(source)):
            names = read_split_column(source, column)
            name = next(name for name in PREFERRED_SPLITS if name in names)
            dataset, origin = dataset.select(np.flatnonzero(names == name)), f"{origin} ({name})"
        split = Split.from_dataset(dataset, origin)
    keys = np.sort(np.concatenate(list(map(get_trained_keys, predictor.checkpoints))))
    if overlap := count_overlap(split.dataset, keys):
        log_warning(
            f"the model trained on {overlap:,} of these {len(split):,} images, "
            "which inflates its score"
        )
    metrics = evaluate_split(predictor, task, split, errors)
    for warning in metrics.list_warnings():
        log_warning(warning)
    return Evaluation(_format_results(metrics, seen_in_training=overlap), metrics, split.origin)


def evaluate_split(
    predictor: Predictor, task: Task, split: Split, errors: ErrorTable | None = None
) -> Metrics:
    streaming = Data(stream=True, workers=None if split.dataset.is_lazy else 0)
    fetcher = create_fetcher(split.dataset, streaming, predictor.device)
    model = predictor.create_batched_model(task)
    if not errors:
        return evaluate_model(model, split, fetcher)
    metrics = evaluate_model(model, split, fetcher, on_batch=partial(errors.add_batch, task))
    errors.write(split)
    return metrics


def _read_evaluation_source(source: str, training: Data) -> SourceSplits:
    try:
        return read_with_columns(source, inherit_columns(source, training), PREFERRED_SPLITS)
    except AmbiguousColumnError as error:
        raise UserError(f"{error} (evaluate takes no keys, so use the header)") from None


def _has_row_labels(predictor: Predictor, source: SampleSource) -> bool:
    """Whether a classifier of single digits is to be scored on rows of them, or on blanks."""
    if not (predictor.task.reads_rows and predictor.spec.is_ink):
        return False
    labels, classes = source.get_labels(TextRecognition.label_rules).names, set(predictor.classes)
    has_others = any(normalize_label(label) not in classes for label in labels)
    return has_others and set("".join(labels)) <= {*classes, *PUNCTUATION}


def _score_rows(predictor: Predictor, source: EncodedSource) -> Metrics:
    """An image in which no digit is found is read as blank. Any other refusal is an error."""
    log_warning("some labels are blank or are rows of digits, so all are scored as text")
    labels = source.get_labels(TextRecognition.label_rules)
    are_digits = all(normalize_label(name) in ("", *predictor.classes) for name in labels.names)
    texts = np.array(list(map(normalize_label if are_digits else normalize_text, labels.to_list())))
    other_symbols = sorted({*"".join(texts)} - {*predictor.classes})
    metrics = TextMetrics(TextRecognition(["", *predictor.classes, *other_symbols]))
    readings = list(
        predictor.read(
            source.paths
            if isinstance(source, FileSource)
            else map(source.read_image, range(len(source)))
        )
    )
    is_read = np.array([reading.reason in (None, BLANK_IMAGE_ERROR) for reading in readings])
    predicted = np.array([reading.text for reading in readings])[is_read].tolist()
    confidence = np.array([reading.confidence or 0 for reading in readings])[is_read]
    metrics.add_texts(texts[is_read].tolist(), predicted, confidence, np.flatnonzero(is_read))
    metrics.add_unreadable(metrics.task.encode_targets(texts[~is_read].tolist()))
    return metrics


def _format_results(metrics: Metrics, **extra: int | None) -> dict[str, Any]:
    classes, counts = metrics.task.classes, metrics.compute_class_counts().tolist()
    results: dict[str, Any] = metrics.compute()
    results |= {"count": metrics.count, "unreadable": metrics.counts["unreadable"], **extra}
    if rows := metrics.compute_coverage(CONFIDENCE_THRESHOLDS).tolist():
        columns = ("confidence", "accepted", "error")
        results["thresholds"] = [dict(zip(columns, row, strict=True)) for row in rows]
    results["classes"] = classes
    if counts:
        by_name = zip(classes, counts, strict=True)
        results["per_class"] = {name: right / total for name, (right, total) in by_name if total}
    if len(classes) > MAX_MATRIX_CLASSES:
        pairs = metrics.list_confused_pairs().tolist()
        results["confused_pairs"] = [[classes[a], classes[b], count] for a, b, count in pairs]
    if confusion := metrics.compute_confusion_matrix().tolist():
        results["confusion"] = confusion
    return results
