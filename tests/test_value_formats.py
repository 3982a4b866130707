"""Decoding under a regular expression."""

import itertools
from collections import Counter

import numpy as np
import pytest

from digits.errors import UserError
from digits.formats import Format

CLASSES = ["", *"0123456789.,-?"]


def make_logits(*frames):
    """Each frame is a symbol, or the probabilities of several. Blank frames separate them."""
    probabilities = np.full((2 * len(frames) + 1, len(CLASSES)), 1e-9)
    probabilities[::2, 0] = 1
    for row, frame in zip(probabilities[1::2], frames, strict=True):
        for symbol, probability in (frame if isinstance(frame, dict) else {frame: 1}).items():
            row[CLASSES.index(symbol)] = probability
    return np.log(probabilities)


@pytest.mark.parametrize(
    ("pattern", "frames", "value", "confidence"),
    [
        (r"\d\.\d\d", "337", "3.37", 1),
        (r"\d\.\d\d", "3,37", "3.37", 1),
        (r"\d\.\d\d", ["3", {".": 0.4, "": 0.6}, "3", "7"], "3.37", 1),
        (r"\d\d/\d\d", "0512", "05/12", 1),
        (r"\d+(\.\d+)?", "337", "337", 1),
        (r"\d+\.\d+", "337", "33.7", 0.5),
        (r"\d\.\d\d", "12.5", "1.25", 0),
        (r"\d+", "-5", "5", 0),
        (r"-\d+", "5", "-5", 0),
        (r"[0-5]\d", [{"7": 0.8, "1": 0.2}, "4"], "14", 0.2),
        (r"\d\d", "", "", 1),
        (r".+", "1?", "1?", 0),
    ],
)
def test_value_and_confidence(pattern, frames, value, confidence):
    actual = Format(pattern).decode(make_logits(*frames), CLASSES)
    assert actual == (value, pytest.approx(confidence, abs=1e-4))


@pytest.mark.parametrize("frames", ["1234", "1", "?"])
def test_ink_that_does_not_fit_has_no_confidence(frames):
    assert Format(r"\d\d").decode(make_logits(*frames), CLASSES)[1] < 1e-4


@pytest.mark.parametrize("seed", range(10))
def test_search_matches_enumeration(seed):
    classes, value_format = ["", "1", "2"], Format("1[12]?2")
    probabilities, totals = np.random.RandomState(seed).dirichlet([1, 1, 1], 5), Counter()
    for path in itertools.product(range(3), repeat=5):
        text = "".join(classes[index] for index, _ in itertools.groupby(path))
        totals[text] += probabilities[range(5), path].prod() * value_format.is_valid(text)
    [(value, total)] = totals.most_common(1)
    assert value_format.decode(np.log(probabilities), classes) == (
        value,
        pytest.approx(total, rel=0.02),
    )


def test_invalid_pattern():
    with pytest.raises(UserError, match="not a regular expression"):
        Format("(")
