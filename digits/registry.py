"""Components that a package outside the core provides, such as `digits.handwriting`."""

import pkgutil
from typing import Any


class Registry:
    """Import paths by name. An entry is imported on first use, so registering costs no time."""

    def __init__(self) -> None:
        self.import_paths: dict[str, str] = {}

    def register(self, name: str, import_path: str) -> None:
        self.import_paths[name] = import_path

    def load(self, name: str) -> Any:
        return pkgutil.resolve_name(self.import_paths[name])


PREPROCESSORS = Registry()  # `Preprocessor` classes, by `InputSpec.prepare`.
SOURCES = Registry()  # Functions that return `SourceSplits`, by `data.source`.
DIRECTORY_READERS = Registry()  # Of the layouts that need a model to be read.
TRANSFORMS = Registry()  # `BatchTransform` classes, by their key in `augment`.

PREPROCESSORS.register("resize", "digits.transforms.preprocessing:Preprocessor")
PREPROCESSORS.register("crop", "digits.transforms.preprocessing:CropPreprocessor")
DIRECTORY_READERS.register("pages", "digits.documents.labelled_pages:read_labelled_pages")
