"""The pages of a multi-page TIFF, each of which is an image named as in `scans.tif:2`."""

import os
import re
import threading
import warnings
from contextlib import suppress
from functools import cache, lru_cache
from io import BytesIO
from pathlib import Path

from PIL import Image

from digits.errors import UserError
from digits.images.high_depth import has_16_bit_color
from digits.terminal import log_warning

DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, TypeError, KeyError),
    Image.DecompressionBombError,
)
PAGE_NAME = re.compile(r"(.*\.tiff?):([1-9]\d{0,5})", re.IGNORECASE | re.DOTALL)
MAX_PAGES = 10_000
SUBFILE_TYPE_TAG, THUMBNAIL_OR_MASK_BITS = 254, 0b101

_lock = threading.Lock()  # For the open file's position.


def find_page_frames(image: Image.Image) -> tuple[list[int], bool]:
    """The frame index of each page, without thumbnails, and whether a damaged frame follows."""
    if image.format != "TIFF":
        return [0], False
    frames, is_damaged = [0], False
    try:
        for frame in range(1, MAX_PAGES + 1):
            image.seek(frame)
            if not image.tag_v2.get(SUBFILE_TYPE_TAG, 0) & THUMBNAIL_OR_MASK_BITS:  # type: ignore[attr-defined]
                frames.append(frame)
    except DECODING_ERRORS as error:
        is_damaged = not isinstance(error, EOFError)
    else:
        raise UserError(f"over the limit of {MAX_PAGES:,} pages")
    image._seek(0)  # type: ignore[attr-defined]  # `seek` does nothing after a failed first seek.
    return frames, is_damaged


def list_pages(path: str) -> list[str]:
    """The name of each page, or `path` itself if it has only one or cannot be read."""
    if path.lower().endswith((".tif", ".tiff")):
        with suppress(*DECODING_ERRORS), _lock:
            _, frames, is_damaged = _open_tiff(path, Path(path).stat().st_ctime_ns, os.getpid())
            if is_damaged:
                _warn_about_damage(path, len(frames))
            if len(frames) > 1:
                return [f"{path}:{number}" for number in range(1, len(frames) + 1)]
    return [path]


def parse_page_name(name: str | os.PathLike[str]) -> tuple[str, int] | None:
    match = ":" in (name := os.fspath(name)) and PAGE_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match and not Path(name).exists() else None


def get_file_path(name: str) -> str:
    return page[0] if (page := parse_page_name(name)) else name


def read_page(path: str, number: int, max_pixels: int) -> bytes:
    """Return page `number`, from 1, as an uncompressed TIFF."""
    with _lock, warnings.catch_warnings(action="ignore"):
        image, frames, _ = _open_tiff(path, Path(path).stat().st_ctime_ns, os.getpid())
        if number > len(frames):
            raise UserError(f"unreadable: it has only {len(frames)} pages")
        image.seek(frame := frames[number - 1])
        if image.width * image.height > max_pixels:
            raise UserError(f"over the limit of {max_pixels // 10**6} megapixels")
        if has_16_bit_color(image):
            import cv2

            is_read, planes = cv2.imreadmulti(path, frame, 1, flags=cv2.IMREAD_UNCHANGED)
            if not is_read:
                raise UserError("unreadable: its 16-bit colour cannot be decoded")
            return cv2.imencode(".tif", planes[0])[1].tobytes()
        image.copy().save(buffer := BytesIO(), "TIFF", compression="raw")
    return buffer.getvalue()


@lru_cache(1)
def _open_tiff(path: str, _change_time: int, _pid: int) -> tuple[Image.Image, list[int], bool]:
    """The file stays open, as finding a page again would walk through all those before it."""
    with warnings.catch_warnings(action="ignore"):
        image = Image.open(path, "r", ["TIFF"])
        return image, *find_page_frames(image)


@cache
def _warn_about_damage(path: str, page_count: int) -> None:
    log_warning(f"{path} is damaged after page {page_count}, so any later pages are not read")
