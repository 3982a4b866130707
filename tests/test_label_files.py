"""Labels in the files that public data sets and spreadsheets come with."""

import json
from pathlib import Path

import openpyxl
import pytest
from helpers import list_labels, make_color_images
from PIL import Image

from digits.data.sources.catalog import read_source
from digits.data.split_rules import find_split_column, read_split_column
from digits.errors import UserError

COLORS = make_color_images(6)
LABELS = COLORS.label_names


def save_images(pattern):
    paths = [Path(pattern.format(index)) for index in range(len(COLORS))]
    for path, pixels in zip(paths, COLORS.pixels, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return [str(path.absolute()) for path in paths]


def write_rows(path, header, row_format, labels=LABELS):
    rows = [row_format.format(index, label) for index, label in enumerate(labels)]
    Path(path).write_text("\n".join(filter(None, [header, *rows])) + "\n")


def read_samples(source, *arguments):
    sources = read_source(source, *arguments)
    assert not any(each.layout_errors for each in sources.values())
    return {name: (list(each.paths), list_labels(each)) for name, each in sources.items()}


@pytest.mark.parametrize("source", ["data", "data/{}"])
@pytest.mark.parametrize(
    ("name", "header", "row_format"),
    [
        ("metadata.csv", "file_name,label", "images/{}.png,{}"),
        ("metadata.jsonl", "", '{{"file_name": "images/{}.png", "label": "{}"}}'),
        ("labels.txt", "", "images/{}.png\t{}"),
        ("labels.TXT", "", "{}.png {}"),
        ("labels.csv", "id,breed", "{},{}"),
        ("train.csv", "id_code;diagnosis", "{};{}"),
        ("train.csv", "image_id,label", "{}.png,{}"),
    ],
)
def test_label_file_beside_images(source, name, header, row_format):
    paths = save_images("data/images/{}.png")
    write_rows(f"data/{name}", header, row_format)
    assert read_samples(source.format(name)) == {"train": (paths, LABELS)}


@pytest.mark.parametrize("name", ["train.csv", "trainLabels.csv", "labels.csv"])
def test_kaggle_ids_that_restart_in_the_test_directory(name):
    paths = save_images("data/train/{}.jpg")
    save_images("data/test/{}.jpg")
    write_rows(f"data/{name}", "id,label", "{},{}")
    write_rows("data/test.csv", "id", "{}")
    write_rows("data/sample_submission.csv", "id,label", "{},red")
    assert read_samples("data") == {"train": (paths, LABELS)}


def test_id_of_two_files_is_refused():
    save_images("data/images/{}.jpg"), save_images("data/masks/{}.png")
    write_rows("data/train.csv", "id,label", "{},{}")
    with pytest.raises(UserError, match=r"0 may be .*images/0.jpg or .*masks/0.png"):
        read_source("data/train.csv")


def test_metadata_in_each_split_directory():
    expected = {}
    for split in ("train", "test"):
        expected[split] = save_images(f"data/{split}/{{}}.png"), LABELS
        write_rows(f"data/{split}/metadata.csv", "file_name,label", "{}.png,{}")
    assert read_samples("data") == expected


def test_paths_in_split_directories_assign_splits():
    save_images("data/train/{}.png"), save_images("data/test/{}.png")
    rows = [f"{s}/{n}.png,{label}" for s in ("train", "test") for n, label in enumerate(LABELS)]
    Path("data/metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    [source] = read_source("data").values()
    splits = read_split_column(source, find_split_column(source))
    assert splits.tolist() == 6 * ["train"] + 6 * ["test"]


@pytest.mark.parametrize(
    ("images", "name", "header", "row_format"),
    [
        ("val", "val.txt", "", "v{}.JPEG {}"),
        ("val", "LOC_val_solution.csv", "ImageId,PredictionString", "v{0},{1} 1 2 3 4 {1} 5 6 7 8"),
        ("val/images", "val/val_annotations.txt", "", "v{}.JPEG\t{}\t0\t32\t44\t62"),
    ],
)
def test_imagenet_flat_validation_directory(images, name, header, row_format):
    synsets = ["n01440764", "n01443537", "n01484850"]
    labels = [synsets[label] for label in COLORS.labels]
    COLORS.save("data/train", synsets)
    paths = save_images(f"data/{images}/v{{}}.JPEG")
    write_rows(f"data/{name}", header, row_format, COLORS.labels if name == "val.txt" else labels)
    assert read_samples("data")["validation"] == (paths, labels)
    assert read_samples("data", ["test", "validation"]) == {"validation": (paths, labels)}
    # A run of an earlier release did not read the file, and must resume on the same data.
    released = read_source("data", (), finds_label_files=False).get("validation")
    assert released is None or released.names == 6 * ["images"]


def test_workbook_keeps_leading_zeros_and_names_other_sheets(capsys):
    paths, workbook = save_images("data/{}.png"), openpyxl.Workbook()
    for row in [["Batch 4"], [], ["Filename", "Label"], *([f"{n}.png", n] for n in range(6))]:
        workbook.active.append(row)
    workbook.active["B5"].number_format = "000"
    workbook.create_sheet("Notes").append(["checked"])
    workbook.save("data/labels.xlsx")
    assert read_samples("data") == {"train": (paths, ["0", "001", "2", "3", "4", "5"])}
    assert "sheets of" in capsys.readouterr().err


def test_json_lists_are_tags():
    save_images("data/{}.png")
    tags = [["red", "blue"], ["hard hat"], []]
    lines = [json.dumps({"file_name": f"{n}.png", "labels": each}) for n, each in enumerate(tags)]
    Path("data/metadata.jsonl").write_text("\n".join(lines))
    assert list_labels(read_source("data")["train"]) == ["red|blue", "hard hat|", ""]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"file_name": "0.png", "label": 1}\n[', "line 2: not a JSON object"),
        ("a.xlsx", "filename,label", "not an Excel workbook"),
        ("a.txt", "some notes", "lists no image files"),
        ("a.csv", "filename,patient_id\n0.png,4\n1.png,5", "set data.label_column=patient_id"),
    ],
)
def test_invalid_label_file(name, content, message):
    save_images("{}.png")
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_source(name)


def test_text_files_do_not_displace_class_directories():
    paths = COLORS.save("data")
    names = [path.relative_to("data") for path in paths]
    Path("data/LICENSE.txt").write_text("".join(f"{name} CC-BY\n" for name in names))
    Path("data/labels.txt").write_text("red\ngreen\nblue\n")
    assert sorted(read_samples("data")["train"][1]) == sorted(LABELS)


def test_directories_that_are_written_alike_are_refused():
    COLORS.save("data", ["caf\udce9", "caf\\xe9", "tea"])
    with pytest.raises(UserError, match="two directories that are written"):
        read_source("data")


def test_table_of_ids_does_not_displace_class_directories():
    COLORS.save("data")
    write_rows("data/metadata.csv", "id,photographer", "{0:04},p{0}")
    assert sorted(read_samples("data")["train"][1]) == sorted(LABELS)


def test_other_files_of_ids_do_not_default_to_the_training_images():
    save_images("data/train/{}.jpg")
    paths = save_images("data/test/{}.jpg")
    for name in ("solution", "extra"):
        write_rows(f"data/{name}.csv", "id,label", "{},{}")
    assert read_samples("data/solution.csv") == {"train": (paths, LABELS)}
    with pytest.raises(UserError, match="0 may be"):
        read_source("data/extra.csv")
