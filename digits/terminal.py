"""Messages and progress. Users' file and class names are escaped, so that they stay text."""

import os
import re
import sys
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import TextIO

BAR_INTERVAL_SECONDS, LINE_INTERVAL_SECONDS = 0.1, 10


def escape_control_characters(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def log_info(line: str) -> None:
    """Print to stderr on rank 0 only, as every rank reaches the same messages."""
    if os.environ.get("RANK", "0") == "0":
        print(escape_control_characters(line), file=sys.stderr, flush=True)


def log_warning(text: str) -> None:
    log_info(f"note: {text}")


def discard_output(*descriptors: int) -> None:
    """Redirect the file descriptors to the null device, for Python and C libraries alike."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    for descriptor in descriptors:
        os.dup2(null_descriptor, descriptor)


def format_truncated_list(items: Sequence[object], max_items: int = 5) -> str:
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + suffix


def escape_csv_formula(cell: str) -> str:
    """Escape a cell that a spreadsheet would run as a formula. Negative numbers are unchanged."""
    is_formula = cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"-\d+([.,]\d+)?", cell) else cell


class ProgressDisplay:
    """A transient bar on a terminal, and periodic lines elsewhere."""

    def __init__(self, total: int, file: TextIO) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        console, self._file = Console(file=file, force_jupyter=False), file
        columns = BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._has_bar = file.isatty()
        self._bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=total)
        self._last_update = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether `update` would print. Callers can skip computing its arguments otherwise."""
        interval = BAR_INTERVAL_SECONDS if self._has_bar else LINE_INTERVAL_SECONDS
        return time.monotonic() - self._last_update > interval

    def update(self, completed: float, description: str) -> None:
        if not self.is_due:
            return
        self._last_update = time.monotonic()
        if self._has_bar:
            self._bar.start()
            self._bar.update(self._task, completed=completed, description=description, refresh=True)
        else:
            print(description, file=self._file, flush=True)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def track_progress[T](items: Iterable[T], total: int, title: str) -> Generator[T]:
    print(escape_control_characters(title), file=sys.stderr, flush=True)
    with closing(ProgressDisplay(total, sys.stderr)) as progress:
        for completed, item in enumerate(items, 1):
            progress.update(completed, f"{completed:,}/{total:,}")
            yield item
