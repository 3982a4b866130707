"""Finding the image files in a directory."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from digits.images.pages import PAGE_NAME, list_pages
from digits.terminal import format_truncated_list, log_warning

SUPPORTED_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".gif", ".webp"}
SUPPORTED_SUFFIXES |= {".pgm", ".ppm", ".jpe", ".pbm", ".pnm", ".avif"}
# These are listed too, so that each is reported as unreadable and not skipped in silence.
UNSUPPORTED_SUFFIXES = {
    ".heic",
    ".heif",
    ".pdf",
    ".svg",
    ".eps",
    ".psd",
    ".jp2",
    ".jxl",
    ".tga",
    ".dcm",
}
UNSUPPORTED_SUFFIXES |= {".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr", ".ico"}
SUFFIXES = tuple(SUPPORTED_SUFFIXES | UNSUPPORTED_SUFFIXES)
SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__")
# Hidden entries that tools create. Any other hidden entry with images may be the user's data.
TOOL_PREFIXES = ("._", ".git", ".hg", ".svn", ".dvc", ".ipynb", ".trash", ".thumb", ".cache")
TOOL_PREFIXES += (".appledouble", ".@", ".snapshot", ".zfs", ".picasa", ".comments")  # type: ignore[assignment]
SPECIAL_INITIALS = {".", *(case(n[0]) for n in SYSTEM_FILES for case in (str.lower, str.upper))}
COMMON_SUFFIXES = (".jpg", ".JPEG", ".png", ".jpeg", ".JPG")  # These have one page.
# Files that mark a run directory or a virtual environment, whose images are not data.
IGNORE_MARKERS = (".digits-lock", "pyvenv.cfg")
REPORT_FIGURES = {
    "comparison.html": ["comparison"],
    "report.html": [
        "curves",
        "confusion",
        "per-class",
        "coverage",
        "mistakes",
        "predictions",
        "samples",
        "learning",
    ],
}
FIGURE_NAMES = {name for names in REPORT_FIGURES.values() for name in names}


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or (":" in name and bool(PAGE_NAME.fullmatch(name)))


def list_visible_entries(
    directory: str | Path, hidden: list[str] | None = None, only_directories: bool = False
) -> list[os.DirEntry[str]]:
    """The entries sorted by name. Hidden ones that may hold images are appended to `hidden`."""
    with os.scandir(directory) as scan:
        selected = filter(os.DirEntry.is_dir, scan) if only_directories else scan
        entries = {entry.name: entry for entry in selected}
    for page, figures in REPORT_FIGURES.items():
        for name in [page, *(f"{figure}.png" for figure in figures)] if page in entries else []:
            entries.pop(name, None)
    return [
        entry
        for entry in map(entries.__getitem__, sorted(entries))
        if (entry.name[0] not in SPECIAL_INITIALS and not entry.is_dir())
        or _is_visible(entry, hidden)
    ]


def _is_visible(entry: os.DirEntry[str], hidden: list[str] | None) -> bool:
    name = entry.name
    if name.lower() in SYSTEM_FILES or name.lower().startswith(TOOL_PREFIXES):
        return False
    if entry.is_dir() and any(Path(entry, mark).exists() for mark in IGNORE_MARKERS):
        return False
    if not name.startswith("."):
        return True
    if hidden is not None and (has_images(entry) if entry.is_dir() else is_image_name(name)):
        hidden.append(entry.path)
    return False


def has_images(directory: str | os.PathLike[str]) -> bool:
    with os.scandir(directory) as scan:  # An image among the first entries saves listing all.
        for entry in islice(scan, 4):
            is_image = entry.name.endswith(COMMON_SUFFIXES) and entry.name[:-4] not in FIGURE_NAMES
            if is_image and entry.is_file() and _is_visible(entry, None):
                return True
    return next(find_image_files(Path(directory)), None) is not None


def find_image_files(
    directory: str | Path, others: list[str] | None = None, ancestors: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Yield image paths recursively, sorted by name. What is left out is appended to `others`."""
    real = Path(directory).resolve()
    if real in ancestors:  # Symlinks can form a cycle.
        return
    for entry in list_visible_entries(directory, others):
        if entry.is_dir():
            if not real.is_relative_to(Path(entry).resolve()):
                yield from find_image_files(entry.path, others, (*ancestors, real))
        elif entry.name.endswith(COMMON_SUFFIXES):
            yield entry.path
        elif is_image_name(entry.name):
            yield from list_pages(entry.path)
        elif others is not None:
            others.append(entry.path)


def warn_about_other_files(others: list[str]) -> None:
    if others:
        log_warning(
            f"not used, as they are hidden or have no image suffix: {format_truncated_list(others)}"
        )
