"""A line of text for each image, trained with CTC."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from digits.config.schema import Config
from digits.data.datasets import ConcatDataset, SourceDataset
from digits.data.labels import (
    LabelRules,
    get_class_indices,
    normalize_text,
    sort_labels,
)
from digits.data.loading import LineDataset
from digits.data.sources.base import SourceSplits
from digits.data.splits import Splits
from digits.decoding import DecodedText, decode
from digits.errors import UserError
from digits.formats import Format
from digits.images.spec import LINE_SPEC, LINE_STEP, measure_line_width
from digits.tasks import alphabet
from digits.tasks.base import Forward, Predictions, PretrainedModel, Task
from digits.tasks.ctc_loss import LOG_ZERO, ctc_loss
from digits.tasks.metrics import Metrics
from digits.tasks.readings import Glyph, Reading, TextReading
from digits.tasks.text_metrics import TextMetrics
from digits.terminal import log_warning
from digits.transforms.preprocessing import PreprocessedImage

MAX_ALPHABET_SIZE = 1000
MAX_SYMBOLS = 1000  # In one label.
MAX_COLUMNS = {"cpu": 4096, "cuda": 1 << 18}  # Of all the lines in one forward pass.
COLUMNS_PER_FRAME = 4
MAX_SEARCHED_CONFIDENCE = 0.99  # A valid text above this needs no search under a format.
REHEARSAL_RATIO = 1 / 3  # Earlier lines for each new one.


class TextRecognition(Task):
    """Outputs are N x T x C. Targets are N x L, padded with the blank, which is class 0."""

    label_rules = LabelRules(is_verbatim=True, allows_empty=True, has_classes=True)
    input_spec = LINE_SPEC
    accuracy_title, empty_title = "exact match", "blank"
    max_calibration_images = 2000

    def __init__(
        self, classes: list[str], ignored_symbols: str = "", value_format: Format | None = None
    ) -> None:
        super().__init__(classes)
        self.ignored_symbols, self.value_format = ignored_symbols, value_format

    @classmethod
    def find_classes(cls, labels: Sequence[str]) -> list[str]:
        texts = list(map(normalize_text, labels))
        if max(map(len, texts)) > MAX_SYMBOLS:
            raise UserError(f"the data has a label over the limit of {MAX_SYMBOLS:,} symbols")
        if len(symbols := sort_labels("".join(texts))) > MAX_ALPHABET_SIZE:
            raise UserError(
                f"the data has {len(symbols):,} symbols, over the limit of {MAX_ALPHABET_SIZE:,}"
            )
        return ["", *symbols]

    def encode_targets(self, labels: Sequence[str]) -> np.ndarray:
        texts = list(map(normalize_text, labels))
        lengths = np.array(list(map(len, texts)), int)
        targets = np.zeros((len(texts), lengths.max(initial=1)), np.int64)
        is_symbol = np.arange(targets.shape[1]) < lengths[:, None]
        targets[is_symbol] = get_class_indices("".join(texts), self.classes)
        return targets

    def decode_targets(self, targets: np.ndarray) -> list[str]:
        return ["".join(self.classes[index] for index in target) for target in targets.tolist()]

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float = 0) -> Tensor:
        return ctc_loss(outputs, targets, label_smoothing)

    def compute_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Whether the greedy path spells the target."""
        path = outputs.argmax(2)
        is_new = (path > 0) & (path != pad(path, (1, -1)))
        position = (is_new.cumsum(1) - 1).clamp(0, targets.shape[1] - 1)
        agrees = ((targets.gather(1, position) == path) | ~is_new).all(1)
        return {"accuracy": agrees & (is_new.sum(1) == (targets > 0).sum(1))}

    def create_metrics(self) -> Metrics:
        return TextMetrics(self, self.ignored_symbols)

    def decode_predictions(self, outputs: Tensor) -> Predictions:
        lines = decode(list(outputs.numpy()), self.classes)
        return Predictions([each.text for each in lines], np.array([e.confidence for e in lines]))

    def format_classes(self) -> str:
        return f"symbols {len(self.classes) - 1}: {''.join(self.classes)!r}"

    def format_scores(self, scores: Mapping[str, float]) -> str:
        text = "accuracy {accuracy:.2%} of whole lines"
        if "character_error_rate" in scores:
            text += ", character error rate {character_error_rate:.2%},"
        return text.format_map(scores)

    def infer(self, forward: Forward, images: Tensor) -> Tensor:
        """Each line runs at its own width, as in `predict`, and is then padded with blanks."""
        widths = map(measure_line_width, images.amax((1, 2)).cpu().numpy())
        lines = [image[..., :width] for image, width in zip(images, widths, strict=True)]
        groups = list(_infer_by_width(forward, lines))
        frame_count = max(logits.shape[-2] for _, logits in groups)
        shape = len(lines), *groups[0][1].shape[1:-2], frame_count, len(self.classes)
        outputs = images.new_full(shape, LOG_ZERO)  # Also for classes that the model lacks.
        outputs[..., 0] = 0
        for indices, logits in groups:
            outputs[indices, ..., : logits.shape[-2], : logits.shape[-1]] = logits
        return outputs

    def combine_outputs(self, outputs: Tensor) -> Tensor:
        """Members emit a symbol in different frames, so `decode` combines whole texts."""
        return outputs.log_softmax(-1)

    def read_images(
        self, forward: Forward, images: Sequence[Sequence[PreprocessedImage]]
    ) -> Iterator[Reading]:
        lines, logits = [line for [line] in images], dict[int, np.ndarray]()
        for indices, group in _infer_by_width(forward, [torch.from_numpy(e.input) for e in lines]):
            logits.update(zip(indices, group.numpy(), strict=True))
        texts = decode([logits[index] for index in range(len(lines))], self.classes)
        if self.value_format:
            texts = [
                self._apply_format(self.value_format, text, logits[n])
                for n, text in enumerate(texts)
            ]
        return map(self._create_reading, texts, lines, strict=True)

    def with_format(self, pattern: str) -> Task:
        return TextRecognition(self.classes, self.ignored_symbols, Format(pattern))

    def _apply_format(
        self, value_format: Format, decoded: DecodedText, logits: np.ndarray
    ) -> DecodedText:
        if decoded.confidence > MAX_SEARCHED_CONFIDENCE and value_format.is_valid(decoded.text):
            return decoded
        text, confidence = value_format.decode(logits, self.classes)
        # If the text has changed, its symbols are taken to be evenly spaced.
        return DecodedText(text, confidence, decoded.symbols if text == decoded.text else [])

    def _create_reading(self, decoded: DecodedText, line: PreprocessedImage) -> Reading:
        """A symbol's box is approximate: it extends halfway to its neighbours."""
        (left, top, right, bottom), (start, column_width) = line.box, line.columns
        width = column_width * line.pixels.shape[1]
        positions = [each.position for each in decoded.symbols] or [
            (n + 0.5) / len(decoded.text) for n in range(len(decoded.text))
        ]
        centers = [start + width * position for position in positions]
        scores: list[tuple[float, np.ndarray | None]] = [
            (float(p[index]), p) for index, _, p in decoded.symbols
        ] or [(decoded.confidence, None)] * len(positions)
        midpoints = (round((a + b) / 2) for a, b in pairwise(centers))
        edges = [left, *(min(max(x, left), right) for x in midpoints), right]
        glyphs = (
            Glyph(symbol, confidence, (x, top, end, bottom), line.pixels, p)
            for symbol, (confidence, p), (x, end) in zip(
                decoded.text, scores, pairwise(edges), strict=False
            )
        )
        return TextReading(tuple(glyphs), line_confidence=decoded.confidence)

    def adapt_to_evaluation(self, labels: Sequence[str], ignored_symbols: str) -> Task:
        if unknown := [s for s in self.find_classes(labels or [""]) if s not in self.classes]:
            log_warning(f"the labels have {''.join(unknown)!r}, which this model cannot read")
        return TextRecognition(self.classes + unknown, ignored_symbols)

    def check_splits(self, splits: Splits) -> None:
        if len(self.classes) < 2:
            raise UserError(f"{splits.train.origin} is too small: every label is empty")
        train = splits.train.dataset
        for lines in train.parts if isinstance(train, ConcatDataset) else [train]:
            if isinstance(lines, LineDataset):
                _check_frame_counts(lines)

    @classmethod
    def plan_finetuning(
        cls, pretrained: PretrainedModel, sources: SourceSplits, config: Config
    ) -> tuple[list[str], str | None]:
        return alphabet.plan_finetuning(cls, pretrained, sources, config.data)

    def select_rehearsal(
        self, earlier: SourceDataset, order: np.ndarray, train_count: int
    ) -> np.ndarray:
        return order[: math.ceil(REHEARSAL_RATIO * train_count)]


def _infer_by_width(
    forward: Forward, lines: Sequence[Tensor]
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield indices and their logits. Only lines of one width share a pass, so none is padded."""
    groups: dict[int, list[int]] = defaultdict(list)
    for index, line in enumerate(lines):
        groups[line.shape[2]].append(index)
    for width, indices in groups.items():
        size = max(1, MAX_COLUMNS.get(lines[0].device.type, MAX_COLUMNS["cpu"]) // width)
        for start in range(0, len(indices), size):
            chunk = indices[start : start + size]
            yield chunk, forward(torch.stack([lines[index] for index in chunk]))


def _check_frame_counts(lines: LineDataset) -> None:
    for row, label, width in zip(
        lines.rows, lines.labels.to_list(), lines.get_training_widths(), strict=True
    ):
        text = normalize_text(label)
        frame_count = len(text) + sum(a == b for a, b in pairwise(text))  # A blank splits repeats.
        if frame_count * COLUMNS_PER_FRAME > width + LINE_STEP:
            raise UserError(f"{lines.source.get_name(row)} is too narrow to show its label, {text}")
