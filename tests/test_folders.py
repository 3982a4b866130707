"""Directories and manifests: every image is used or reported."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    list_classes,
    list_labels,
    load_classification_dataset,
    make_color_images,
    read_splits,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from digits.data.sources.catalog import read_source
from digits.data.sources.csv_rows import MAX_ROW_LENGTH, AmbiguousColumnError, ColumnNames
from digits.data.sources.layout import read_directory, read_file
from digits.errors import UserError
from digits.images.spec import InputSpec

PHOTO_SPEC = InputSpec(prepare="resize", channels=3, height=20, width=36)


def create_directories(**counts):
    for seed, (name, count) in enumerate(counts.items()):
        make_color_images(count, seed=seed).save(Path("data", name))


def get_split_sizes(source="data"):
    return {split: len(part) for split, part in read_source(source).items()}


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ({".": 9, "test": 6}, {"train": 9, "test": 6}),
        ({"trainset": 9, "test": 6}, {"train": 9, "test": 6}),
        ({"training_set": 9, "test_set": 6}, {"train": 9, "test": 6}),
        ({"Train": 9, "val": 3, "TestImages": 6}, {"train": 9, "validation": 3, "test": 6}),
        ({"seg_train": 9, "valid": 3}, {"train": 9, "validation": 3}),
        ({"archive/train": 9, "archive/test": 6}, {"train": 9, "test": 6}),
        ({"raw": 9}, {"train": 9}),
    ],
)
def test_split_directory_names(directories, expected):
    create_directories(**directories)
    assert get_split_sizes() == expected
    assert all(
        list_classes(part) == ["blue", "green", "red"] for part in read_source("data").values()
    )


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ({".": 9, "raw": 6}, "raw seems to be a data set of its own"),
        ({"first": 9, "test": 6}, "cannot tell what first is"),
        ({"train": 9, "car": 9}, "may be a split, or a class like car"),
        ({"first": 9, "second": 6}, "may be first, second, or the blue, green, red below"),
        ({"train": 9, "training": 6}, "keep one of them"),
    ],
)
def test_ambiguous_layout_is_refused(directories, message):
    create_directories(**directories)
    with pytest.raises(UserError, match=message):
        read_source("data")


def test_train_and_raw_as_class_names():
    make_color_images(9).save("data", ["train", "raw", "test tube"])
    assert list_classes(read_source("data")["train"]) == ["raw", "test tube", "train"]


def test_class_names_containing_split_names():
    create_directories(freight_train=3)
    make_color_images(2).save("data", ["car", "bus"])
    assert list_classes(read_source("data")["train"]) == ["bus", "car", "freight_train"]
    for split in ("train", "test"):
        make_color_images(9).save(f"forms/{split}", ["valid", "invalid", "test"])
    assert get_split_sizes("forms") == {"train": 9, "test": 9}


@pytest.mark.parametrize("train", ["data.npz", "x.npy", "class directories", "labels.csv"])
@pytest.mark.parametrize("test", ["test", "x_test.npy", "test.csv"])
def test_unnamed_training_data_beside_test_split(train, test):
    for kind, data in ((train, make_color_images(9)), (test, make_color_images(6, seed=1))):
        Path("data").mkdir(exist_ok=True)
        if kind.endswith(".npz"):
            np.savez(f"data/{kind}", x=data.pixels, y=data.label_names)
        elif kind.endswith(".npy"):
            np.save(f"data/{kind}", data.pixels)
            np.save(f"data/y{kind[1:]}", data.label_names)
        elif kind.endswith(".csv"):
            files = data.save(f"images of {kind}")
            Path("data", kind).write_text(
                "".join(f"../{file},{file.parent.name}\n" for file in files)
            )
        else:
            data.save("data/test" if kind == "test" else "data")
    assert get_split_sizes() == {"train": 9, "test": 6}


def test_manifest_must_match_class_directories():
    files = make_color_images(9).save("data")
    for label, is_same in ((lambda file: file.parent.name, True), (lambda file: "cat", False)):
        Path("data/list.csv").write_text(
            "".join(f"{f.relative_to('data')},{label(f)}\n" for f in files)
        )
        with nullcontext() if is_same else pytest.raises(UserError, match="name the one to use"):
            assert get_split_sizes() == {"train": 9}


def test_unused_entries_are_reported(capsys):
    create_directories(train=9, raw=3)
    Path("data/test").mkdir()
    shutil.copy("data/train/red/0000.png", "data/test/unlabelled.png")
    Path("data/train/red/scan.xyz").write_text("?")
    Path("data/train/red/Thumbs.db").write_text("?")
    np.savez("data/extra.npz", x=np.ones((2, 4, 4)), y=[0, 1])
    assert get_split_sizes() == {"train": 9}
    stderr = capsys.readouterr().err
    assert all(name in stderr for name in ("data/raw", "data/test", "scan.xyz", "extra.npz"))
    assert "Thumbs" not in stderr


@pytest.mark.slow
def test_working_directory_source_skips_runs(run_train, run_command):
    make_color_images(30).save(".")
    for name in ("runs/a", "runs/b"):
        run_train("data.source=.", "epochs=1", name=name, report=name == "runs/a")
    run_command("report", "runs")
    run_command("report", "runs/a", "--out", "pages")
    run_command("predict", "runs/a", "red", "--csv", "answers.csv")
    assert get_split_sizes(".") == {"train": 30}


def test_class_names_are_casefolded_except_single_letters(run_train, run_evaluate):
    make_color_images(9).save("data/train", ["Zero", "A", "a"])
    make_color_images(9, seed=1).save("data/test", ["zero", "A", "a"])
    assert run_evaluate(run_train("data.source=data").path)["classes"] == ["A", "Zero", "a"]


def test_labels_are_matched_by_name(trained_run, mnist, run_evaluate):
    data = mnist[1][:200]
    data[data.labels > 2].save("scans/Test", suffix="PNG")
    score = run_evaluate(trained_run, "--data", "scans")
    assert score["count"] == (data.labels > 2).sum() and not any(score["confusion"][0])
    assert score["accuracy"] > 0.97


@pytest.mark.slow
def test_unreadable_images_are_reported_and_scored_as_errors(
    run_train, mnist, run_evaluate, capsys
):
    for split, data in (("train", mnist[0][:100]), ("test", mnist[1][:50])):
        data.save(f"scans/{split}")
        Image.new("L", (50, 50), 255).save(f"scans/{split}/7/blank.png")
        Path(f"scans/{split}/3/form.pdf").write_bytes(b"%PDF-1.4")
    run = run_train("data.source=scans", report=True)
    output, stderr = capsys.readouterr()
    assert "100 train" in output and "52 test" in output and "2 unreadable" in output
    assert stderr.count("blank.png: blank") == stderr.count("form.pdf: unreadable") == 2
    score = run_evaluate(run.path, "--data", "scans")
    assert (
        score["accuracy"]
        == run.read_summary()["test_accuracy"]
        == np.trace(score["confusion"]) / 52
    )
    assert f"{score['accuracy']:.2%}" in run.report_file.read_text()
    for index in range(4):
        Path(f"scans/test/3/{index}.jpg").write_bytes(b"")
    with pytest.raises(UserError, match="6 of the 56 images"):
        run_evaluate(run.path, "--data", "scans")


@given(
    separator=st.sampled_from([",", ";", "\t", ", "]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n", "\n,\n"]),
    header=st.sampled_from([None, "filename,label", "Label,File Name", ",image,size,class"]),
    title=st.sampled_from(["", "My photos, 2027", "Labels for batch1.pdf"]),
    quote=st.sampled_from(["{}", '"{}"']),
    slash=st.sampled_from(["/", "\\"]),
)
def test_manifest_format_variants(
    tmp_path_factory, separator, newline, header, title, quote, slash
):
    directory, data = tmp_path_factory.mktemp("é list"), make_color_images(4)
    files = [
        str(file.relative_to(directory)).replace("/", slash) for file in data.save(directory, "abc")
    ]
    rows = {
        "Label,File Name": zip(data.label_names, files, strict=True),
        ",image,size,class": zip(range(4), files, [9] * 4, data.label_names, strict=True),
    }.get(header, zip(files, data.label_names, strict=True))
    lines = [
        separator.join(map(quote.format, row))
        for row in [*([header.split(",")] if header else []), *rows]
    ]
    (directory / "list.csv").write_bytes(newline.join([title, *lines]).encode("utf-8-sig"))
    actual = read_splits(directory / "list.csv", PHOTO_SPEC)["train"]
    assert actual.label_names == data.label_names and np.array_equal(actual.pixels, data.pixels)


def test_manifest_directory_and_split_column(trained_run, run_predict, capsys):
    files = make_color_images(9).save("data/images")
    rows = [f"{file.relative_to('data')},{file.parent.name}" for file in files]
    Path("data/train.csv").write_text("\n".join(["filename,label", *rows[:6]]))
    Path("data/test.csv").write_text("\n".join(["filename,label", *rows[6:]]))
    shutil.copy(files[0], "data/images/forgotten.png")
    assert get_split_sizes() == {"train": 6, "test": 3}
    assert "forgotten.png" in capsys.readouterr().err
    Path("data/all.csv").write_text(
        "\n".join(["path,label,split", f"{rows[0]},train", f"{rows[1]},val"])
    )
    assert get_split_sizes("data/all.csv") == {"train": 1, "validation": 1}
    assert [record["input"] for record in run_predict(trained_run, "data/test.csv")] == list(
        map(str, files[6:])
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename,label\na.png,1\nb.png,", "line 3: the label is missing"),
        ("filename,label\na.png,1\na.png,2", "line 3: a.png was labelled 1 above"),
        ("filename,label\na.png,1\nb.png,1,2", "line 3: 3 columns"),
        ("filename,kind,colour\na.png,1,2", "name one `label`"),
        ("filename\na.png", "no label column"),
        ("image,mask\na.png,b.png", "no label column"),
        ("photo,label\na.png,12,50", "line 2: 3 columns"),
        ('filename,label,note\na.png,1,"x\n\ny"\nb.png,', "line 5: the label is missing"),
        ('filename,label\na.png,1\nb.png,"2\nc.png,3', "line 3: a quote is not closed"),
        ('a.png,"1\nb.png,"2"\nc.png,3', "line 1: a quote is not closed"),
        ("filename,cat,dog\na.png,1,0\nb.png,0,2", "line 3, column dog: '2' is not 0 or 1"),
        ("filename,cat,dog\na.png,1,0\nb.png,0,", "line 3, column dog: '' is not 0 or 1"),
        ("filename,cat,dog\n,kg,cm\na.png,1,0", "line 2: the file name is missing"),
        ("filename,cat,cat\na.png,1,0", "must be distinct"),
        ("filename,label\na.png,1", "a.png: unreadable: No such file"),
    ],
)
def test_bad_manifest_is_refused(text, message):
    Path("list.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_splits("list.csv")


def read_manifest_text(text, **columns):
    Path("list.csv").write_text(text)
    return read_file(Path("list.csv"), ColumnNames(**columns))["train"]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ('filename,label\na.png,"x\ny"\nb.png,z', {}, ["x\ny", "z"]),
        ("a.png,cat|dog\nb.png,cat|dog|bird", {}, ["cat|dog", "cat|dog|bird"]),
        ("cat|dog,a.png\ncat|bird,b.png", {}, ["cat|dog", "cat|bird"]),
        ("tags,photo\ncat|dog,a.png\n,b.png", {}, ["cat|dog", ""]),
        ("a.png,\nb.png,7", {}, ["", "7"]),
        ("id,photo,age\n1,a.png,31.5\n2,b.png,4", {}, ["31.5", "4"]),
        ("photo,cat\na.png,1\nb.png,0", {}, ["1", "0"]),
        ("Labels for batch1.pdf\nFrom x.pdf\nphoto,kind\na.png,x\nb.png,y", {}, ["x", "y"]),
        ("Labels for batch1.pdf,2027\nlabel,filename\nx,a.png\ny,b.png", {}, ["x", "y"]),
        ("mask,image,kind\nm.png,a.png,x\nn.png,b.png,y", {}, ["x", "y"]),
        ("mask,photo,label\nm.png,a.png,x\nn.png,b.png,y", {"image": "photo"}, ["x", "y"]),
        ("m.png,x,a.png\nn.png,y,b.png", {"image": "last"}, ["x", "y"]),
        ("a.png,1,x\nb.png,2,y", {"label": "last"}, ["x", "y"]),
        ("filename,label,Fur Type\na.png,1,x\nb.png,2,y", {"label": "fur_type"}, ["x", "y"]),
        ("photo,a,b,age\na.png,1,1,30\nb.png,0,1,40", {"label": "b, a"}, ["b|a", "b"]),
    ],
)
def test_manifest_column_selection(text, columns, expected, separator):
    source = read_manifest_text(text.replace(",", separator), **columns)
    assert (list(source.paths), list_labels(source)) == (["./a.png", "./b.png"], expected)


def test_binary_columns_become_tags():
    source = read_manifest_text(
        ",patient_id,filename,Sea Lion,dog,split\n"
        "0,1,a.png,1.0,TRUE,train\n1,0,b.png,0.0,false,train\n2,1,c.png,0,1.00e+00,train"
    )
    assert list_labels(source) == ["Sea Lion|dog", "", "dog"]
    assert source.declared_classes == ["Sea Lion", "dog"]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("mask,photo,label\nm.png,a.png,x", "data.image_column"),
        ("filename,cat,dog,age\na.png,1,0,30", "data.label_column"),
        ("filename,species_id,note\na.png,1,x", "data.label_column"),
        ("filename,cat,dog,bird\na.png,1,0,", "data.label_column"),
        ("a.png,1,0", "data.label_column"),
    ],
)
def test_ambiguous_manifest_error_names_key(text, key):
    with pytest.raises(AmbiguousColumnError, match=key):
        read_manifest_text(text)
    make_color_images(1).save("images")
    with pytest.raises(AmbiguousColumnError, match=key):
        read_directory(Path())


@pytest.mark.parametrize("columns", [{"image": "typo"}, {"label": "typo"}, {"label": "cat,typo"}])
def test_unmatched_manifest_key_is_refused(columns):
    with pytest.raises(UserError, match=r"data.\w+_column: list.csv has no column 'typo'"):
        read_manifest_text("filename,cat,dog\na.png,1,0", **columns)


def test_class_directories_ignore_unrelated_csv_and_refuse_column_keys():
    make_color_images(9).save("data")
    with pytest.raises(UserError, match=r"data.label_column=kind is set"):
        read_directory(Path("data"), (), ColumnNames(label="kind"))
    Path("data/sizes.csv").write_text("filename,width,height\nred/0000.png,36,20")
    assert get_split_sizes() == {"train": 9}


def test_csv_limits():
    row = "a.png,".ljust(MAX_ROW_LENGTH, "x")
    assert len(read_manifest_text("title\n" * 100 + f"filename,label\n{row}\n")) == 1
    with pytest.raises(UserError, match="line 2: the row is over the limit of 100,000"):
        read_manifest_text(f"filename,label\n{row}x\n")
    with pytest.raises(UserError, match="line 2: a quote is not closed"):
        read_manifest_text('filename,label\na.png,"1\n' + "b.png,2\n" * 20_000)


def test_cache_decodes_only_changed_files(capsys):
    files = (data := make_color_images(700)).save("data", "aaa")
    np.testing.assert_array_equal(read_splits("data", PHOTO_SPEC)["train"].pixels, data.pixels)
    read_splits("data", PHOTO_SPEC)
    assert capsys.readouterr().err.splitlines() == [
        f"decoding 700 images of {Path('data').absolute()}"
    ]
    original_stat = files[5].stat()
    data.pixels[5, 0, 0] += 1
    Image.fromarray(data.pixels[5]).save(files[5])
    os.utime(files[5], ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    files[0].unlink()
    np.testing.assert_array_equal(read_splits("data", PHOTO_SPEC)["train"].pixels, data.pixels[1:])
    assert "decoding 1 images" in capsys.readouterr().err


@pytest.mark.slow
def test_cache_is_shared_private_and_repaired(monkeypatch, capfd):
    monkeypatch.setenv("DIGITS_DATA", "home")
    (data := make_color_images(300)).save("data", "aaa")
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(read_splits, ["data"] * 3, [PHOTO_SPEC] * 3))
    assert capfd.readouterr().err.count("decoding") == 1
    entry = max(Path("home").glob("*/*/*.chunk"), key=lambda path: path.stat().st_size)
    assert entry.parents[1].stat().st_mode & 0o077 == 0
    entry.write_bytes(entry.read_bytes()[:-1000])
    for actual in [*results, read_splits("data", PHOTO_SPEC)]:
        np.testing.assert_array_equal(actual["train"].pixels, data.pixels)
    os.utime(entry.parent, (0, 0))
    read_splits("data", PHOTO_SPEC.model_copy(update={"width": 9}))
    assert not entry.exists()


def test_transient_io_error_is_not_cached(monkeypatch):
    files, read_bytes = (data := make_color_images(30)).save("data", "aaa"), Path.read_bytes

    def read_with_fault(path):
        if Path(path).name == files[3].name:
            raise OSError(5, "Input/output error")
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", read_with_fault)
        assert (
            load_classification_dataset(read_source("data")["train"], PHOTO_SPEC).is_readable.sum()
            == 29
        )
    np.testing.assert_array_equal(read_splits("data", PHOTO_SPEC)["train"].pixels, data.pixels)


@pytest.mark.parametrize("separator", ",;\t")
def test_predict_output_is_not_used_as_labels(mnist, separator):
    data = mnist[1][:12]
    rows = [["input", "digit", "confidence", "reason"]]
    rows += [[str(file.relative_to("data")), "0", "0.5", ""] for file in data.save("data")]
    Path("data/out.csv").write_text("\n".join(map(separator.join, rows)))
    assert sorted(read_splits("data")["train"].label_names) == sorted(data.label_names)
