"""Layout detection: classifies the entries of a directory as splits, classes or unused."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from digits.data.labels import get_label_key, normalize_label
from digits.data.sources import arrays, manifests, tables
from digits.data.sources.base import SampleSource, SourceSplits
from digits.data.sources.csv_rows import (
    UNDECLARED_COLUMNS,
    ColumnNames,
    MissingColumnError,
    is_csv,
    is_table,
)
from digits.data.sources.files import (
    FileSource,
    find_broken_links,
    find_omitted_directories,
    read_class_directories,
)
from digits.data.sources.label_files import (
    LabelledFiles,
    deduplicate_files,
    find_labelled_files,
    is_data_file,
    is_label_file,
)
from digits.data.sources.manifest_columns import (
    detect_manifest,
)
from digits.data.sources.split_names import (
    SPLIT_PATTERNS,
    is_only_split_name,
    parse_split_name,
)
from digits.errors import UserError
from digits.images.files import find_image_files, has_images, is_image_name, list_visible_entries
from digits.terminal import format_truncated_list, log_warning

Layout = dict[str, Path | list[Path]]  # For each split, its file or its class directories.


def read_file(path: Path, columns: ColumnNames = UNDECLARED_COLUMNS) -> SourceSplits:
    if is_table(path.name):
        if manifest := detect_manifest(path, columns):
            return manifests.read_manifest(manifest)
        if not is_csv(path.name):
            raise UserError(f"{path} lists no image files that exist")
        return tables.read_table_splits(path, columns)
    reject_column_names(path, columns)
    if path.suffix.lower() == ".npz":
        return arrays.read_npz(path)
    if path.suffix.lower() == ".npy":
        return {"train": arrays.read_npy_pair(path)}
    if arrays.IDX_IMAGES.search(path.name):
        return {"train": arrays.read_idx_pair(path)}
    raise UserError(
        f"{path} is not a directory, or a .csv, .txt, .xlsx, .jsonl, .parquet, .tar, "
        ".npz, .npy or images-idx3-ubyte file"
    )


def read_directory(
    directory: Path,
    preferred_splits: Sequence[str] = (),
    columns: ColumnNames = UNDECLARED_COLUMNS,
    finds_label_files: bool = True,
) -> SourceSplits:
    """Read only the first of `preferred_splits` that `directory` has, or else all its splits."""
    layout, has_manifest, errors = _find_layout(directory, columns, finds_label_files)
    selected = [split for split in preferred_splits if split in layout][:1] or list(layout)
    splits = SourceSplits()
    for split in selected:
        entry = layout[split]
        if isinstance(entry, list):
            splits[split] = read_class_directories(entry, entry[0].parent if entry else directory)
            continue
        file_splits = read_file(entry, columns if is_table(entry.name) else UNDECLARED_COLUMNS)
        if len(layout) == 1 and not parse_split_name(entry.name):
            splits = file_splits
        elif len(file_splits) > 1:
            raise UserError(f"{entry} has splits of its own: name that file as the source")
        else:
            [splits[split]] = file_splits.values()
            if isinstance(classes := layout.get("train"), list):
                _name_class_indices(splits[split], list(filter(has_images, classes)))
    for source in splits.values():
        source.layout_errors = [*errors, *source.layout_errors]
    if has_manifest and len(selected) == len(layout):
        sources = [source for source in splits.values() if isinstance(source, FileSource)]
        listed = {file for source in sources for file in source.paths}
        if unlisted := [file for file in find_image_files(directory) if file not in listed]:
            log_warning(f"not used, as no manifest lists them: {format_truncated_list(unlisted)}")
    return splits


def reject_column_names(source: object, columns: ColumnNames) -> None:
    """Raise if a column is declared for `source`, which is not read from a CSV file."""
    for role, name in columns._asdict().items():
        if name:
            raise MissingColumnError(
                f"data.{role}_column={name} is set, but {source} has no labelled CSV"
            )


def _find_layout(
    directory: Path, columns: ColumnNames, finds_label_files: bool
) -> tuple[Layout, bool, list[str]]:
    """Return the layout, whether it has a manifest, and its errors. Warn about any other data."""
    entries, errors = _list_entries(directory), find_omitted_directories(directory)
    directories = [path for path in entries if path.is_dir() and has_images(path)]
    files = deduplicate_files(
        [
            p
            for p in entries
            if (is_data_file(p) or (finds_label_files and is_label_file(p))) and not p.is_dir()
        ]
    )
    class_splits = {
        parse_split_name(p.name)
        for p in directories
        if files and parse_split_name(p.name) and _has_class_directories(p)
    }
    class_count = sum(not parse_split_name(path.name) for path in directories)
    labelled, csv_errors = find_labelled_files(
        files, columns, class_splits if finds_label_files else set(SPLIT_PATTERNS)
    )
    for path, manifest in list(labelled.items()) if class_count > 1 else ():
        # Beside class directories, a table of ids without a `label` only describes the images.
        if (
            manifest
            and manifest.locator
            and not (manifest.named_label_columns or parse_split_name(path.name))
        ):
            del labelled[path]
    splits = {path: parse_split_name(path.name) for path in labelled}
    if finds_label_files:
        inner = _find_inner_manifests(
            [p for p in directories if parse_split_name(p.name) not in splits.values()], columns
        )
        splits |= {path: parse_split_name(path.parent.name) for path in inner}
        labelled, files = labelled | inner, [*files, *inner]
    layout = Layout()
    for path, split in splits.items():
        if split:
            _add_split(layout, split, path)
    manifest_splits = {splits[path] for path in labelled if labelled[path]}
    split_directories = _find_split_directories(directories, bool(layout))
    others = [path for path in directories if path not in split_directories]
    if not (labelled or split_directories):
        if wrapper := _find_wrapper_directory(entries, others):
            layout, has_manifest, inner_errors = _find_layout(wrapper, columns, finds_label_files)
            _warn_about_unused([*files, *_list_images(directory)])
            return layout, has_manifest, errors + inner_errors
        if csv_errors and len(others) < 2:  # There are no class directories to read instead.
            raise csv_errors[0]
    are_wrapped = all(_find_lone_wrapper(path) for path in split_directories)
    for path in split_directories:
        split = parse_split_name(path.name) or ""
        if split not in manifest_splits:  # Otherwise a manifest lists this directory's images.
            if are_wrapped:  # As in seg_train/seg_train/CLASS.
                path = _find_lone_wrapper(path) or path
            errors += find_omitted_directories(path)
            _add_split(layout, split, _list_class_directories(path))
            _warn_about_unused(_list_images(path))

    if "train" not in layout:
        unnamed = {path: labelled[path] for path in labelled if not splits[path]}
        # A single directory beside a manifest holds the manifest's images, and is not a class.
        class_like = [p for p in others if not (manifest_splits and parse_split_name(p.name))]
        if len(class_like) > bool(manifest_splits) or not (layout or unnamed):
            _check_class_directories(others, layout, unnamed)
            errors += _find_nested_classes(others)
            layout["train"], others = _list_class_directories(directory, split_directories), []
        else:
            for path in unnamed:
                _add_split(layout, "train", path)
    used_files = [path for path in files if path in layout.values()]
    if any(columns) and not any(is_table(path.name) for path in used_files):
        if csv_errors:
            raise csv_errors[0]
        reject_column_names(directory, columns)
    has_manifest = any(labelled[path] for path in used_files)
    unused = [path for path in files if path not in used_files]
    _warn_about_unused(unused if has_manifest else unused + others + _list_images(directory))
    if not (split_directories or any(isinstance(entry, list) for entry in layout.values())):
        errors = find_broken_links(directory)  # A hidden directory is no class beside these files.
    return layout, has_manifest, errors


def _find_inner_manifests(directories: list[Path], columns: ColumnNames) -> LabelledFiles:
    """The label files within split directories, such as `train/metadata.csv`."""
    found = LabelledFiles()
    for directory in directories:
        if parse_split_name(directory.name):
            entries = list_visible_entries(directory)
            files = [p for e in entries if is_table(e.name) and is_label_file(p := Path(e))]
            labelled, errors = find_labelled_files(files, columns, set())
            if errors and not _has_class_directories(directory):
                raise errors[0]
            found |= {
                path: manifest
                for path, manifest in labelled.items()
                if manifest and not manifests.has_directory_labels(manifest)
            }
    return found


def _has_class_directories(directory: Path) -> bool:
    return len(list(islice(filter(None, map(has_images, _list_subdirectories(directory))), 2))) > 1


def _name_class_indices(source: SampleSource, directories: list[Path]) -> None:
    """ImageNet's val.txt gives each class as its index among the sorted class directories."""
    if not isinstance(source, manifests.ManifestSource) or len(directories) < 2:
        return
    classes = {str(n): path.name for n, path in enumerate(directories)}
    labels = set(source.names)
    if "0" in labels and labels <= classes.keys() and not any(map(str.isdecimal, classes.values())):
        source.names, source.binary_column = [classes[name] for name in source.names], None
        log_warning(
            f"the labels of {source.origin} are taken as indices of the sorted directories in "
            f"{directories[0].parent}, from 0 for {classes['0']}"
        )


def _find_split_directories(directories: list[Path], has_split_files: bool) -> list[Path]:
    """`train` and `freight_train` may also be classes, so one such name alone is not sufficient."""
    named = [path for path in directories if parse_split_name(path.name)]
    nested = list(filter(_is_nested, named))
    other_names = [path.name for path in directories if path not in named]
    if len(named) > 1 or has_split_files or not (nested and other_names):
        return nested
    [candidate] = nested
    if not is_only_split_name(candidate.name):
        return []
    if parse_split_name(candidate.name) == "train":
        raise UserError(
            f"{candidate} may be a split, or a class like {format_truncated_list(other_names)}: "
            "name it as the source, or put all class directories in a `train` directory"
        )
    return nested


def _find_wrapper_directory(entries: list[Path], image_directories: list[Path]) -> Path | None:
    """Return the subdirectory with all the data: torchvision's `raw`, or an extracted archive."""
    for path in filter(Path.is_dir, entries):
        if image_directories in ([], [path]):
            has_splits = any(
                parse_split_name(entry.name) and (_is_nested(entry) or is_data_file(entry))
                for entry in _list_entries(path)
            )
            is_raw = path.name.lower() == "raw" and _is_nested(path)
            if has_splits or is_raw or _has_classes(path):
                return path
    return None


def _find_lone_wrapper(directory: Path) -> Path | None:
    children = list(filter(has_images, _list_subdirectories(directory)))
    return children[0] if len(children) == 1 and _has_classes(children[0]) else None


def _has_classes(path: Path) -> bool:
    """Whether a lone directory holds classes, at any depth. A character is itself a class."""
    if len(normalize_label(path.name)) == 1 or not _is_nested(path):
        return False
    children = list(filter(has_images, _list_subdirectories(path)))
    return len(children) > 1 or _has_classes(children[0])


def _find_nested_classes(directories: list[Path]) -> list[str]:
    """Beside directories of images, one that holds directories may be the actual data set."""
    nested = list(filter(_has_classes, directories))
    if not nested:
        return []
    common = set.intersection(*(_get_class_names(_list_subdirectories(p)) for p in directories))
    is_repeated = len(nested) == len(directories) > 1 and len(common) > 1  # As 2023 and 2024 are.
    if not is_repeated and any(map(_is_nested, set(directories) - {nested[0]})):
        return []
    children = [child.name for child in _list_subdirectories(nested[0])]
    return [
        f"{nested[0]} may be one class, or hold the classes {format_truncated_list(children, 3)}: "
        "name it as the source or, if it is a class, put all classes in a `train` directory"
    ]


def _list_class_directories(directory: Path, excluded: Sequence[Path] = ()) -> list[Path]:
    directories = [path for path in _list_subdirectories(directory) if path not in excluded]
    classes = _get_class_names([path for path in directories if has_images(path)])
    for path in directories:
        children = _list_subdirectories(path)
        repeats_classes = len(_get_class_names(children) & classes) > 1
        is_copy = repeats_classes and not path.name.isdecimal() and _is_nested(path)
        if is_copy or {"train", "test"} <= {parse_split_name(child.name) for child in children}:
            raise UserError(
                f"{path} seems to be a data set of its own, not a class directory: "
                "name it as the source, or move it out"
            )
    return directories


def _check_class_directories(directories: list[Path], layout: Layout, files: LabelledFiles) -> None:
    """Raise if the top-level `directories` of a source may be something other than classes."""
    names = [path.name for path in directories]
    for path in directories:
        if path.name.lower() in ("test", "testing", "val", "validation"):
            raise UserError(
                f"{path} has images but no class directories: move it out if they are unlabelled "
                "or, if it is a class, put all class directories in a `train` directory"
            )
    child_names = [
        _get_class_names(_list_subdirectories(path)) if _is_nested(path) else set()
        for path in directories
    ]
    have_common_children = len(child_names) > 1 and len(set.intersection(*child_names)) > 1
    if have_common_children and not layout and not names[0].isdecimal():
        raise UserError(
            f"the classes in {directories[0].parent} may be {format_truncated_list(names, 3)}, or "
            f"the {format_truncated_list(sorted(child_names[0]), 3)} below them: "
            "put the class directories in a `train` directory"
        )
    for path, manifest in files.items():
        if not (manifest and manifests.has_directory_labels(manifest)):
            raise UserError(
                f"{path.parent} holds both {path.name} and image directories: name the one to use"
            )
    for entry in layout.values():
        if isinstance(entry, list) and not _get_class_names(directories) & _get_class_names(entry):
            raise UserError(
                f"cannot tell what {format_truncated_list(names)} is beside {entry[0].parent}: "
                "name the training set's directory `train`"
            )


def _add_split(layout: Layout, split: str, entry: Path | list[Path]) -> None:
    if split in layout:
        old, new = (p[0].parent if isinstance(p, list) else p for p in (layout[split], entry))
        raise UserError(f"{old.parent} holds {old.name} and {new.name}: keep one of them there")
    layout[split] = entry


def _warn_about_unused(paths: list[Path]) -> None:
    if paths:
        log_warning(f"not used, as they have no labels or no split: {format_truncated_list(paths)}")


def _get_class_names(directories: list[Path]) -> set[str]:
    return {get_label_key(path.name) for path in directories}


def _list_entries(directory: Path) -> list[Path]:
    return list(map(Path, list_visible_entries(directory)))


def _list_subdirectories(directory: Path) -> list[Path]:
    return list(map(Path, list_visible_entries(directory, only_directories=True)))


def _list_images(directory: Path) -> list[Path]:
    return [p for p in _list_entries(directory) if is_image_name(p.name) and not p.is_dir()]


def _is_nested(path: Path) -> bool:
    """Whether most images in `path` are in subdirectories, as in a split and unlike a class."""
    if not path.is_dir():
        return False
    entries = list_visible_entries(path)
    top_level_count = sum(is_image_name(entry.name) for entry in entries)
    nested = (file for entry in entries if entry.is_dir() for file in find_image_files(entry.path))
    return any(index >= top_level_count for index, _ in enumerate(nested))
