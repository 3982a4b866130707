"""The style of all figures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from digits.report.plotting import Figure, style
from digits.terminal import escape_control_characters

# Okabe and Ito's colours, which stay distinct with colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
COLOURS = [BLUE, ORANGE, GREEN, RED, "#cc79a7", "#56b4e9", "#000000"]
GREY = "#666666"
FIGURE_WIDTH = 9  # In inches.
STYLE = {
    "font.size": 10,
    "text.parse_math": False,  # A $ in a class name or run name is literal.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "figure.dpi": 150,
}


@contextmanager
def apply_style() -> Iterator[None]:
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render_png(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 2})
    return buffer.getvalue()


def truncate_text(value: object, max_length: int) -> str:
    text = escape_control_characters(value)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
