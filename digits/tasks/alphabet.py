"""Choosing a fine-tuned reader's alphabet, from the new labels and its predictions for them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from digits.config.schema import Data
from digits.data.decoding import SAMPLE_SIZE
from digits.data.labels import normalize_text
from digits.data.sources.base import SampleSource, SourceSplits, get_training_source
from digits.data.sources.catalog import read_source
from digits.errors import UserError
from digits.tasks.base import Forward, PretrainedModel, Task
from digits.tasks.text_metrics import MIN_OMITTED_FRACTION, find_omitted_punctuation
from digits.terminal import log_warning
from digits.transforms.preprocessing import create_preprocessor

SYNTHETIC_SOURCES = ("mnist-numbers", "mnist-forms")
FORM_SYMBOLS = {*"/:%+()$"}  # A model that has these was trained on the second.
LIKELY_CONFIDENCE, HIGH_CONFIDENCE = 0.5, 0.7
MIN_COMMON_FRACTION = 0.2


class LabelledPrediction(NamedTuple):
    name: str
    label: str
    text: str
    confidence: float


def plan_finetuning(
    task: type[Task], pretrained: PretrainedModel, sources: SourceSplits, config: Data
) -> tuple[list[str], str | None]:
    """Keep the model's symbols and add new ones, less any punctuation that the labels omit.

    Otherwise the rehearsed lines would teach the model to read marks that the user's labels skip.
    """
    known, own = pretrained.classes, task.collect_classes(sources)
    is_default_source, train = config.source in SYNTHETIC_SOURCES, get_training_source(sources)
    sample: list[LabelledPrediction] = []
    if pretrained.load_forward and not is_default_source:
        labels = train.get_labels(task.label_rules).to_list()
        sample = _predict_sample(task(known), pretrained.load_forward(), pretrained, train, labels)
        if config.check_labels and not train.has_located_labels:
            _refuse_damaged_labels(sample, known, labels)
    # A point in an uncertain prediction may be a speck, so many more of those are required.
    omitted = []
    for confidence, fraction in (LIKELY_CONFIDENCE, MIN_OMITTED_FRACTION), (0, MIN_COMMON_FRACTION):
        counts = Counter(s for p in sample if p.confidence >= confidence for s in set(p.text))
        omitted += find_omitted_punctuation(counts, len(sample), own, fraction)
    if omitted:
        marks = " and ".join(map(repr, dict.fromkeys(omitted)))
        log_warning(f"the images show {marks} and the labels never do, so the model will skip them")
    rehearse, default_source = config.rehearse, SYNTHETIC_SOURCES[{*known} >= FORM_SYMBOLS]
    if rehearse in ("auto", default_source):
        rehearsed = task.collect_classes(read_source(default_source))
        if unseen := "".join(sorted({*known} - {*own, *rehearsed})):
            log_warning(f"no label has {unseen!r}, which the model may forget: see data.rehearse")
    if rehearse == "auto":
        rehearse = None if is_default_source else default_source
    return [s for s in known if s not in omitted] + [s for s in own if s not in known], rehearse


def _predict_sample(
    task: Task,
    forward: Forward,
    pretrained: PretrainedModel,
    train: SampleSource,
    labels: Sequence[str],
) -> list[LabelledPrediction]:
    preprocessor, lines = create_preprocessor(pretrained.spec), {}
    for index in range(0, len(train), 1 + len(train) // (SAMPLE_SIZE + 1)):
        try:
            lines[index] = preprocessor.preprocess(
                *preprocessor.decode(train.read_image(index)), False
            )
        except UserError:
            continue  # Loading the data reports it.
    return [
        LabelledPrediction(train.get_name(n), normalize_text(labels[n]), r.text, r.confidence or 0)
        for n, r in zip(lines, task.read_images(forward, list(lines.values())), strict=True)
    ]


def _refuse_damaged_labels(
    sample: list[LabelledPrediction], known: list[str], labels: Sequence[str]
) -> None:
    """A spreadsheet drops outer zeros, pandas appends `.0`, and rows get skipped or sorted."""
    confident = [each for each in sample if each.confidence >= HIGH_CONFIDENCE]
    longer = [each for each in confident if len(each.text) > len(each.label)]
    examples_by_error = {
        "are empty where there is writing": [p for p in longer if not p.label],
        "have lost their zeros": [
            p
            for p in longer
            if _strip_zeros(p.text) == p.label and p.text.count("0") > p.label.count("0")
        ],
        "have gained a .0": [
            p for p in confident if re.fullmatch(rf"{re.escape(p.text)}[.,]0+", p.label)
        ],
    }
    # A symbol that is new to the model, such as a slash, may well be read as a digit.
    mismatches = [
        p
        for p in confident
        if set(p.label) <= set(known) and _extract_digits(p.label) != _extract_digits(p.text)
    ]
    # A few confident predictions are enough, if they match the labels of other rows.
    all_labels = set(map(_extract_digits, labels))
    moved_count = sum(_extract_digits(p.text) in all_labels for p in mismatches)
    if len(mismatches) > len(sample) / 2 or moved_count > len(confident) / 2:
        examples_by_error["do not belong to their images"] = mismatches
    for error, examples in examples_by_error.items():
        if len(examples) >= max(3, MIN_OMITTED_FRACTION * len(sample)):
            name, label, text, _ = examples[0]
            raise UserError(
                f"some labels {error}, as {name} reads {text!r} and is labelled {label!r}: "
                "correct them, or set data.check_labels=no"
            )


def _extract_digits(text: str) -> str:
    return "".join(filter(str.isdecimal, text))


def _strip_zeros(number: str) -> str:
    """A number as a spreadsheet would save it, without leading or trailing zeros."""
    whole, _, fraction = number.replace(",", ".").partition(".")
    fraction = fraction.rstrip("0")
    sign = "-" if whole.startswith("-") else ""
    separator = number[len(whole)] if fraction else ""
    return f"{sign}{whole.lstrip('-0') or 0}{separator}{fraction}"
