"""Flagging the predictions that a person should check, and a page on which to correct them."""

import heapq
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from digits.data.sources.manifest_columns import PREDICTIONS_HEADER
from digits.errors import UserError
from digits.files import escape_undecodable
from digits.inference.inputs import InputItem
from digits.inference.review_page import MAX_SHOWN, ReviewItem, ReviewPage, encode_image
from digits.tasks.readings import Reading
from digits.terminal import escape_control_characters, escape_csv_formula
from digits.transforms.preprocessing import Preprocessor

DEFAULT_CONFIDENCE = 0.9  # Where neither a confidence nor a pattern is given.
MAX_THUMBNAIL_SIZE = (16_000, 240)


class Review:
    def __init__(
        self,
        min_confidence: float | None,
        pattern: re.Pattern[str] | None,
        value_format: str | None,
        preprocessor: Preprocessor,
    ) -> None:
        self.value_format = value_format
        default = 0 if pattern else DEFAULT_CONFIDENCE
        self.min_confidence = default if min_confidence is None else min_confidence
        self.pattern, self.preprocessor, self.count = pattern, preprocessor, 0
        self._flagged: list[tuple[float, int, InputItem, Reading, str]] = []  # A max-heap.

    def check_reading(self, item: InputItem, reading: Reading) -> str | None:
        """Keep a flagged reading for the page, and return the reasons for the flag."""
        reasons = [reading.reason] if reading.reason else []
        if not reasons and self.pattern and not self.pattern.fullmatch(reading.text):
            reasons.append("does not match the pattern")
        if reading.confidence is not None and not reading.confidence >= self.min_confidence:
            reasons.append(f"confidence under {100 * self.min_confidence:g}%")
        if not reasons:
            return None
        self.count += 1
        reason = "; ".join(reasons)
        confidence = reading.confidence or 0
        heapq.heappush(self._flagged, (-confidence, -self.count, item, reading, reason))
        if len(self._flagged) > MAX_SHOWN:
            heapq.heappop(self._flagged)
        return reason

    def write_page(self, path: Path, total: int) -> None:
        page = ReviewPage(PREDICTIONS_HEADER.split(","), 1, "corrected.csv")
        for *_, item, reading, reason in sorted(self._flagged, reverse=True):
            if image := self._load_image(item, reading):
                image.thumbnail(MAX_THUMBNAIL_SIZE)
                page.images.append(encode_image(image))
            review_item = ReviewItem(
                cells=[escape_undecodable(escape_csv_formula(item.name)), "", "", ""],
                title=escape_control_characters(item.name),
                text=reading.text,
                confidence=reading.confidence,
                reason=reason,
                pattern=self.pattern.pattern if self.pattern else self.value_format,
                image=len(page.images) - 1 if image else None,
            )
            page.items.append(review_item)
        page.write(path, self.count, total)

    def _load_image(self, item: InputItem, reading: Reading) -> Image.Image | None:
        """The user's own file or, for a row of an array, the model's input."""
        image = None
        if not item.id:
            with suppress(UserError):
                image = _crop_to_writing(*self.preprocessor.decode(item.name), reading)
        elif not isinstance(item.preprocessed, str):
            image = Image.fromarray(
                np.hstack([image_input.pixels for image_input in item.preprocessed])
            )
        return image


def _crop_to_writing(rgb: np.ndarray, scale: float, reading: Reading) -> Image.Image:
    """Crop a photo in which the writing would be too small to check."""
    if reading.digits:
        boxes = np.array([glyph.box for glyph in reading.digits]) / scale
        (left, top), (right, bottom) = boxes[:, :2].min(0), boxes[:, 2:].max(0)
        if (height := bottom - top) < len(rgb) / 4:
            rows = slice(int(max(0, top - height / 2)), int(bottom + height / 2) + 1)
            rgb = rgb[rows, int(max(0, left - 5 * height)) : int(right + 5 * height) + 1]
    return Image.fromarray(rgb)
