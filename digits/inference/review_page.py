"""A page on which a person checks one reading after another, by keyboard."""

import base64
import hashlib
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image

from digits.files import write_atomically
from digits.outputs import check_output

SIGNATURE = b'<meta name="generator" content="digits predict --review">'  # In review.html.
MAX_SHOWN = 2000


class ReviewItem(NamedTuple):
    cells: list[str]  # Its row in the saved CSV, in which the page fills in the text.
    title: str
    text: str
    confidence: float | None
    reason: str
    pattern: str | None
    image: int | None  # An index into the page's images.
    box: list[float] | None = None  # Of the item within that image.


class ReviewPage:
    def __init__(
        self,
        header: Sequence[str],
        text_column: int,
        file_name: str,
        saved_rows: Sequence[list[str]] = (),
    ) -> None:
        self._csv = {
            "header": header,
            "textColumn": text_column,
            "fileName": file_name,
            "savedRows": saved_rows,
        }
        self.items, self.images = list[ReviewItem](), list[str]()

    def write(self, path: Path, count: int, total: int) -> None:
        """`count` of `total` readings need a check, of which `items` are shown."""
        # The browser keeps the work under this key, so other images must give another.
        identity = repr(([item.cells for item in self.items], self.images))
        key = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
        items = [item._asdict() for item in self.items]
        data = {"items": items, "images": self.images, "storageKey": key, **self._csv}
        text = Path(__file__).with_name("review.html").read_text(encoding="utf-8")
        page = jinja2.Template(text, autoescape=True).render(data=data, count=count, total=total)
        write_atomically(path, page)


def check_review_path(path: Path, inputs: list[Path]) -> None:
    check_output(path, "a review", (".html", ".htm"), lambda head: SIGNATURE in head, inputs)


def encode_image(image: Image.Image) -> str:
    image.save(buffer := BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
