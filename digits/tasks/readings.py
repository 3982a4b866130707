"""The prediction for one image, as `predict` returns it."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Glyph:
    """One symbol of an image or, if it is not handwriting, the whole image."""

    digit: int | float | str  # The prediction. A class's name is an integer if it spells one.
    confidence: float | None
    box: tuple[int, int, int, int]  # Left, top, right and bottom.
    pixels: np.ndarray = field(repr=False, compare=False)  # The model's input.
    probabilities: np.ndarray | None = field(repr=False, compare=False)  # In the classes' order.


@dataclass(frozen=True)
class Reading:
    """An image's symbols from left to right, or the reason that it could not be read."""

    digits: tuple[Glyph, ...]
    reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(_format_exactly(glyph.digit) for glyph in self.digits)

    @property
    def digit(self) -> int | float | str | None:
        """For a row of digits, their text, which keeps leading zeros."""
        return self.digits[0].digit if len(self.digits) == 1 else self.text or None

    @property
    def confidence(self) -> float | None:
        """The probability that every digit is right."""
        known = [glyph.confidence for glyph in self.digits if glyph.confidence is not None]
        return float(np.prod(known)) if known else None

    @property
    def probabilities(self) -> np.ndarray | None:
        """The probability of each class, with a row for each digit if there are several."""
        rows = [glyph.probabilities for glyph in self.digits if glyph.probabilities is not None]
        return np.stack(rows) if len(rows) > 1 else next(iter(rows), None)

    def split_by_input(self) -> list[Reading]:
        """A reading for each of the model's inputs."""
        return [Reading((glyph,)) for glyph in self.digits]


@dataclass(frozen=True)
class TextReading(Reading):
    """A line that was read as one input. With no symbols it is blank, which is a valid result."""

    line_confidence: float = 0

    @property
    def confidence(self) -> float:
        return self.line_confidence

    def split_by_input(self) -> list[Reading]:
        return [self]


def _format_exactly(value: float | str) -> str:
    """A float32 gets the fewest digits that identify it."""
    is_float32 = isinstance(value, float) and float(np.float32(value)) == value
    return str(np.float32(value) if is_float32 else value)


def format_value(value: object) -> str:
    """A prediction or a target, rounded for a figure."""
    if isinstance(value, list | tuple):
        return " ".join(map(format_value, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)
