"""digits predict"""

import csv
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from json import dumps
from pathlib import Path

import numpy as np

from digits.checkpoint.pretrained import is_pretrained_name
from digits.checkpoint.run_directory import RunDirectory
from digits.data.sources.csv_rows import normalize_header
from digits.data.sources.manifest_columns import PREDICTIONS_HEADER
from digits.errors import UserError
from digits.files import escape_undecodable, write_atomically
from digits.inference.embeddings import EmbeddingRecorder, check_embeddings_path, write_embeddings
from digits.inference.inputs import InputItem, is_pixel_file, preprocess_inputs
from digits.inference.predictor import Predictor
from digits.inference.review import Review
from digits.inference.review_page import check_review_path
from digits.outputs import check_output, write_output
from digits.tasks.readings import Glyph, Reading
from digits.terminal import escape_control_characters, escape_csv_formula, log_info

MAX_PREVIEWED, PREVIEW_TITLE = 200, "What the model saw"
KAGGLE_HEADER = "ImageId,Label"


def run_command(
    model: Path,
    inputs: list[Path],
    json: bool,
    probabilities: bool,
    table: Path | None,
    embeddings: Path | None,
    preview: Path | None,
    min_confidence: float | None,
    value_format: str | None,
    pattern: re.Pattern[str] | None,
    review: Path | None,
    batch_size: int | None,
    device: str,
    trust_code: bool,
) -> int:
    models = [model, *itertools.takewhile(_is_model, inputs[:-1])]
    inputs = inputs[len(models) - 1 :]
    _check_outputs(table, preview, review, models + inputs)
    if embeddings:
        check_embeddings_path(embeddings, models + inputs)
    predictor = Predictor(models, trust_code, None, batch_size, device)
    if value_format is not None:
        predictor.task = predictor.task.with_format(value_format)
    needs_confidence = min_confidence is not None or (review and not pattern)
    is_checked = bool(min_confidence is not None or pattern or review)
    checks = Review(min_confidence, pattern, value_format, predictor.preprocessor)
    as_kaggle = len(inputs) == 1 and is_pixel_file(inputs[0]) and not is_checked
    header = KAGGLE_HEADER if as_kaggle else PREDICTIONS_HEADER
    if is_checked:
        header += ",check"

    preprocessed = preprocess_inputs(inputs, predictor.preprocessor, predictor.is_single, preview)
    items, ahead = itertools.tee(preprocessed)
    readings = predictor.read_preprocessed(item.preprocessed for item in ahead)
    failure_count = count = 0
    previewed: list[tuple[InputItem, Reading]] = []
    with ExitStack() as stack:
        write_row = stack.enter_context(_open_csv_writer(table, header)) if table else None
        if embeddings:
            recorder = EmbeddingRecorder(predictor.members, predictor.spec, stack)
            writer = stack.enter_context(write_embeddings(embeddings))
        for item, reading in zip(items, readings, strict=True):
            if needs_confidence and reading.confidence is None and not reading.reason:
                raise UserError("this model's task has no confidence to check: use --pattern")
            if embeddings:
                writer.append(item.name, recorder.take_next(item.preprocessed))
            count += 1
            failure_count += bool(reading.reason)
            check = {"check": checks.check_reading(item, reading)} if is_checked else {}
            if write_row and as_kaggle:
                write_row([escape_csv_formula(item.id), escape_csv_formula(reading.text)])
            elif write_row:
                write_row([*_format_row(item.name, reading), *check.values()])
            if json or probabilities:
                print(
                    dumps(
                        _format_record(
                            item.name, reading, predictor.classes if probabilities else []
                        )
                        | check
                    )
                )
            elif reading.reason or not table:
                print(
                    escape_control_characters(
                        _format_line(item.name, reading, predictor, check.get("check"))
                    )
                )
            if preview and len(previewed) < MAX_PREVIEWED:
                previewed.append((item, reading))
    if preview:
        _draw_preview(preview, previewed, predictor)
    if review:
        checks.write_page(review, count)
    if is_checked:
        log_info(f"{checks.count:,} of {count:,} to check" + (f": open {review}" if review else ""))
    if failure_count:
        print(f"error: {failure_count:,} of {count:,} inputs could not be read", file=sys.stderr)
    return int(failure_count > 0)


def _is_model(path: Path) -> bool:
    return path.suffix == ".safetensors" or RunDirectory(path).is_run() or is_pretrained_name(path)


def _check_outputs(
    table: Path | None, preview: Path | None, review: Path | None, inputs: list[Path]
) -> None:
    if table:
        check_output(
            table, "a table of predictions", (".csv", ".txt", ""), _is_predictions_table, inputs
        )
    if preview:
        if any(preview.resolve().parent.parent.is_relative_to(each.resolve()) for each in inputs):
            raise UserError(f"{preview} is among the inputs, where it would be taken for an image")
        check_output(
            preview, "a preview", (".png",), lambda head: PREVIEW_TITLE.encode() in head, inputs
        )
    if review:
        check_review_path(review, inputs)


def _is_predictions_table(head: bytes) -> bool:
    header = normalize_header(head.splitlines()[0].decode(errors="replace"))
    return header in (PREDICTIONS_HEADER, f"{PREDICTIONS_HEADER},check", KAGGLE_HEADER)


def _format_record(name: str, reading: Reading, classes: list[str]) -> dict[str, object]:
    """With `classes`, each digit also has the probability of every one of them."""
    record = {"input": name, "digit": reading.digit, "confidence": reading.confidence}
    if reading.reason:
        return record | {"reason": reading.reason}
    digits = [_format_glyph(glyph, classes) for glyph in reading.digits]
    return record | {"text": reading.text, "digits": digits}


def _format_glyph(glyph: Glyph, classes: list[str]) -> dict[str, object]:
    record: dict[str, object]
    record = {"digit": glyph.digit, "confidence": glyph.confidence, "box": glyph.box}
    if classes and glyph.probabilities is not None:
        record["probabilities"] = dict(zip(classes, glyph.probabilities.tolist(), strict=True))
    return record


def _format_line(name: str, reading: Reading, predictor: Predictor, check: str | None) -> str:
    if reading.reason:
        return f"{name}: {reading.reason}"
    line = f"{name}: {reading.text or predictor.task.empty_title}"
    if reading.confidence is not None:
        line += f" ({', '.join(f'{part.confidence:.1%}' for part in reading.split_by_input())})"
    return f"{line}  check: {check}" if check else line


@contextmanager
def _open_csv_writer(path: Path, header: str) -> Iterator[Callable[[Sequence[object]], object]]:
    with (
        write_output(path) as partial,
        partial.open("w", encoding="utf-8") as file,
    ):
        file.write(f"{header}\n")
        yield csv.writer(file, lineterminator="\n").writerow


def _format_row(name: str, reading: Reading) -> list[str]:
    confidence = "" if reading.confidence is None else f"{reading.confidence:.4f}"
    return [
        escape_csv_formula(escape_undecodable(name)),
        escape_csv_formula(reading.text),
        confidence,
        reading.reason or "",
    ]


def _draw_preview(
    path: Path, readings: list[tuple[InputItem, Reading]], predictor: Predictor
) -> None:
    from digits.report.grids import Tile, draw_grid, encode_png

    tiles, spec = [], predictor.spec
    for item, reading in readings:
        subtitle = escape_undecodable(Path(item.name).name)
        if isinstance(item.preprocessed, str):
            tiles.append(Tile(np.zeros(spec.size, np.uint8), "none", subtitle, True))
            continue
        for image_input, part in zip(item.preprocessed, reading.split_by_input(), strict=True):
            caption = part.text or predictor.task.empty_title
            if part.confidence is not None:
                caption += f" ({part.confidence:.0%})"
            tiles.append(Tile(image_input.pixels, caption, subtitle))
    grid = draw_grid((PREVIEW_TITLE, tiles[:MAX_PREVIEWED]), is_ink=spec.is_ink)
    write_atomically(path, encode_png(grid, title=PREVIEW_TITLE))
