"""Which files of a directory hold its images or list them with their labels."""

import re
from pathlib import Path

from digits.data.sources import arrays, tables
from digits.data.sources.csv_rows import (
    AmbiguousColumnError,
    ColumnNames,
    MissingColumnError,
    is_csv,
    is_table,
)
from digits.data.sources.manifest_columns import (
    Manifest,
    detect_manifest,
    find_label_columns,
    is_predict_output,
)
from digits.data.sources.split_names import parse_split_name, to_snake_case
from digits.errors import UserError
from digits.images.files import is_image_name, list_visible_entries
from digits.terminal import format_truncated_list, log_warning

# A text file or workbook is considered only under such a name, or that of a split.
LABEL_FILE_NAME = re.compile(r"label|metadata|annotation|manifest|ground_?truth", re.IGNORECASE)

LabelledFiles = dict[Path, Manifest | None]  # None for a file that is not a manifest.


def is_data_file(path: Path) -> bool:
    if path.suffix.lower() == ".npy":
        return bool(arrays.IMAGES_WORD.search(to_snake_case(path.name)))
    return is_csv(path.name) or bool(arrays.IDX_IMAGES.search(path.name)) or path.suffix == ".npz"


def is_label_file(path: Path) -> bool:
    is_named = LABEL_FILE_NAME.search(path.name) or parse_split_name(path.name)
    return bool(is_named) and is_table(path.name) and not path.name.startswith("~$")


def find_labelled_pages(directory: Path) -> dict[Path, Path]:
    """Each page's CSV file, if most images in `directory` have one of the same stem."""
    names = [entry.name for entry in list_visible_entries(directory)]
    by_stem = {Path(name).stem: directory / name for name in names if is_csv(name)}
    pages = [directory / name for name in names if is_image_name(name)] if by_stem else []
    unlabelled = [page for page in pages if page.stem not in by_stem]
    if 2 * len(unlabelled) >= len(pages):
        return {}
    stems = {page.stem for page in pages}
    if unused := unlabelled + [path for stem, path in by_stem.items() if stem not in stems]:
        log_warning(f"not used, as they have no page or no CSV: {format_truncated_list(unused)}")
    return {page: by_stem[page.stem] for page in pages if page.stem in by_stem}


def deduplicate_files(files: list[Path]) -> list[Path]:
    """Keep one copy of each file that is present both uncompressed and gzipped."""
    first_paths: dict[str, Path] = {}
    for path in files:
        first_paths.setdefault(re.sub(r"\.gz$|[-._]", "", path.name.lower()), path)
    return list(first_paths.values())


def find_labelled_files(
    files: list[Path], columns: ColumnNames, class_splits: set[str | None]
) -> tuple[LabelledFiles, list[UserError]]:
    """Return the files that have labels, and the errors of any skipped file that may be a source.

    `class_splits` have class directories. Only a CSV file of whole paths replaces those.
    """
    labelled, errors = LabelledFiles(), list[UserError]()
    for path in files:
        split, manifest, may_be_manifest = parse_split_name(path.name), None, True
        is_replacing = (split or "train") in class_splits
        try:
            if not is_table(path.name):
                has_labels = path.suffix.lower() != ".npy" or bool(arrays.find_npy_labels(path))
            elif is_replacing and not is_csv(path.name):
                continue
            elif manifest := detect_manifest(path, columns, locates_images=not is_replacing):
                # The output of `predict` is a manifest only if it is named for a split.
                is_eligible = bool(split) or not is_predict_output(manifest)
                is_eligible &= "submission" not in path.name.lower() or not manifest.locator
                has_labels = is_eligible and bool(find_label_columns(manifest))
            elif not is_csv(path.name) or (is_replacing and detect_manifest(path, columns)):
                continue
            else:
                may_be_manifest = False
                has_labels = tables.find_layout(path, columns).label_column is not None
        except UserError as error:
            # A file that is not named for a split may be unrelated, and a test set unlabelled.
            if split and not (split == "test" and isinstance(error, MissingColumnError)):
                raise
            if may_be_manifest or isinstance(error, AmbiguousColumnError | MissingColumnError):
                errors.append(error)
            continue
        if has_labels:
            labelled[path] = manifest
    return labelled, errors
