"""Redacting paths in shared output, where they would reveal user and directory names."""

import os
import re
from pathlib import Path
from typing import Any


def redact_paths(value: Any) -> Any:
    """Return a copy with each path outside the working directory shortened to `.../name`.

    Paths are detected by value, because a plug-in can take one under any key. The `.../` prefix
    distinguishes a directory named mnist from the public data set.
    """
    if isinstance(value, dict):
        return {key: redact_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_paths(item) for item in value]
    if not (isinstance(value, str) and value.startswith(("/", "~", "../", "file://"))):
        return value
    path = Path(os.path.normpath(value.removeprefix("file://")))
    if path == Path.home():  # `path.name` is the user name.
        return "~"
    return f".../{path.name}" if path.name and value != "~" else value


def redact_message_paths(message: str) -> str:
    return re.sub(r"(?<![\w.])[/~][^:,]*/", ".../", message)
