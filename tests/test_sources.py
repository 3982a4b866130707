import gzip
import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import encode_idx, list_labels, make_color_images, make_idx_files, read_splits
from hypothesis import given
from hypothesis import strategies as st

from digits.data.sources.arrays import read_idx
from digits.data.sources.catalog import MNIST_DIRECTORY, read_image_array, read_source
from digits.data.sources.csv_rows import AmbiguousColumnError, ColumnNames
from digits.data.sources.layout import read_directory, read_file
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.transforms.preprocessing import create_preprocessor

PIXEL_NAMES = [f"pixel{n}" for n in range(784)]


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual.pixels, expected.pixels)
    assert actual.label_names == expected.label_names


def get_rows(data):
    return [
        [label, *pixels.ravel()] for label, pixels in zip(data.labels, data.pixels, strict=True)
    ]


def format_rows(rows, separator=",", newline="\n"):
    return "".join(separator.join(map(str, row)) + newline for row in rows)


def test_bundled_mnist_checksums():
    checksums = [
        hashlib.md5(gzip.decompress(path.read_bytes())).hexdigest()
        for path in sorted(MNIST_DIRECTORY.glob("*.gz"))
    ]
    assert checksums == [
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
    ]


@given(
    start=st.integers(0, 9000),
    count=st.integers(1, 6),
    separator=st.sampled_from([",", ";", "\t", ", "]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n,,,\n"]),
    header=st.sampled_from([None, "first", "last", "indexed", "numbered", "reordered"]),
    title=st.sampled_from(["", "My digits, 2027", "Scans" + "," * 784]),
    style=st.sampled_from(["{}", '"{}"', "{}.0", "{:.3e}"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_table_format_variants(
    mnist, start, count, separator, newline, header, title, style, encoding
):
    data = mnist[1][start : start + count]
    rows = [[style.format(cell) for cell in row] for row in get_rows(data)]
    rows = {
        None: rows,
        "first": [["Label", *PIXEL_NAMES], *rows],
        "last": [[*PIXEL_NAMES, "CLASS"], *([*row[1:], row[0]] for row in rows)],
        "indexed": [["", "label", *PIXEL_NAMES], *([n, *row] for n, row in enumerate(rows))],
        "numbered": [range(785), *rows],
        "reordered": [[*PIXEL_NAMES[::-1], "label", "note"], *([*row[::-1], "ok"] for row in rows)],
    }[header]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "é a.CSV")
        path.write_bytes(format_rows([[title], *rows], separator, newline).encode(encoding))
        assert_same(read_splits(str(path))["train"], data)


def test_scaled_inverted_and_unlabelled_tables(mnist):
    data = mnist[1][:5]
    flat = data.pixels.reshape(5, -1)
    for text in (
        format_rows(flat / 255),
        format_rows(flat / 255, ";").replace(".", ","),
        format_rows([PIXEL_NAMES, *(255 - flat)]),
    ):
        Path("t.csv").write_text(text)
        actual = create_preprocessor(InputSpec()).preprocess_array(
            read_image_array(Path("t.csv")).images, "t.csv"
        )
        np.testing.assert_array_equal([image.pixels for [image] in actual], data.pixels)
    with pytest.raises(UserError, match="no label column"):
        read_source("t.csv")


@pytest.mark.parametrize(
    ("row_index", "transform", "message"),
    [
        (2, lambda row: row[:400], "line 3: 400 columns"),
        (0, lambda row: row[:400], "line 1: 400 columns"),
        (2, lambda row: [*row, 1], "line 3: 786 columns"),
        (2, lambda row: [*row[:9], "x", *row[10:]], "line 3, column 10: 'x'"),
        (0, lambda row: [*row[:9], "x", *row[10:]], "line 1, column 10: 'x'"),
        (2, lambda row: [*row[:9], 256, *row[10:]], "line 3, column 10: '256'"),
        (2, lambda row: [*row[:9], -1, *row[10:]], "line 3, column 10: '-1'"),
        (2, lambda row: [*row[:9], "nan", *row[10:]], "line 3, column 10: 'nan'"),
        (2, lambda row: [*row[:-1], "x"], "line 3, column 785: 'x'"),
        (2, lambda row: ['"7', *row[1:]], "line 3: a quote is not closed"),
        (2, lambda row: ["", *row[1:]], "line 3: the label is missing"),
        (2, lambda row: ["N/A", *row[1:]], "image 3 has no label"),
    ],
)
def test_bad_row_error_has_line_number(mnist, row_index, transform, message):
    rows = get_rows(mnist[1][:4])
    rows[row_index] = transform(rows[row_index])
    Path("t.csv").write_text(format_rows(rows))
    with pytest.raises(UserError, match=message):
        read_splits("t.csv")


@pytest.mark.parametrize("header", [[], [range(785)], [[f"c{n}" for n in range(785)]]])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("is_light", [False, True])
def test_unnamed_label_column_is_opposite_background(mnist, header, is_last, is_light):
    data = mnist[1][np.argsort(mnist[1].labels[:100])]
    rows = [[label, *(255 - p if is_light else p for p in row)] for label, *row in get_rows(data)]
    rows = [[*row[1:], row[0]] if is_last else row for row in rows]
    Path("t.csv").write_text(format_rows([*header, *rows]))
    assert_same(read_splits("t.csv")["train"], data)


@pytest.mark.parametrize("header", [[], [range(785)], [[f"c{n}" for n in range(785)]]])
@pytest.mark.parametrize("position", ["first", "last"])
def test_noisy_table_needs_declared_or_text_labels(header, position):
    pixels = np.random.RandomState(0).randint(40, size=(30, 784))
    for labels in (list("012" * 10), list("abc" * 10)):
        parts = [labels, pixels] if position == "first" else [pixels, labels]
        Path("t.csv").write_text(format_rows([*header, *np.column_stack(parts)]))
        columns = ColumnNames()
        if labels[0].isdecimal():
            for read_path, path in ((read_file, "t.csv"), (read_directory, ".")):
                with pytest.raises(AmbiguousColumnError, match=r"data.label_column=first.*header"):
                    read_path(Path(path))
            columns = ColumnNames(label=position)
        source = read_file(Path("t.csv"), columns)["train"]
        assert list_labels(source) == labels
        np.testing.assert_array_equal(source.values.reshape(30, -1), pixels)


def test_ambiguous_label_column_is_refused():
    Path("t.csv").write_text(format_rows(np.random.RandomState(0).randint(10, size=(300, 785))))
    with pytest.raises(UserError, match="first or last"):
        read_source("t.csv")


@pytest.mark.parametrize("name", ["first", "Species ID"])
def test_declared_table_label_skips_unlabelled_test_table(mnist, name):
    rows = get_rows(data := mnist[1][:12])
    label_name = "kind" if name == "first" else "species_id"
    Path("train.csv").write_text(format_rows([[label_name, *PIXEL_NAMES], *rows]))
    Path("test.csv").write_text(format_rows([PIXEL_NAMES, *(row[1:] for row in rows)]))
    splits = read_directory(Path(), (), ColumnNames(label=name))
    assert {split: list_labels(source) for split, source in splits.items()} == {
        "train": data.label_names
    }


@pytest.mark.parametrize("role", ColumnNames._fields)
@pytest.mark.parametrize("name", ["t.csv", "a.npz"])
def test_unmatched_column_key_is_refused(mnist, role, name):
    data, columns = mnist[1][:3], ColumnNames(**{role: "typo"})
    if name == "t.csv":
        Path(name).write_text(format_rows([["label", *PIXEL_NAMES], *get_rows(data)]))
    else:
        np.savez(name, x=data.pixels, y=data.labels)
    with pytest.raises(UserError, match=f"data.{role}_column.*typo"):
        read_file(Path(name), columns)
    with pytest.raises(UserError, match=f"data.{role}_column.*typo"):
        read_directory(Path(), (), columns)


def test_table_with_multiline_cells(mnist):
    data = mnist[1][:3]
    rows = [["note", "label", *PIXEL_NAMES], *(['"a,\n\nb"', *row] for row in get_rows(data))]
    Path("t.csv").write_text(format_rows(rows))
    assert_same(read_splits("t.csv")["train"], data)
    rows[3][9] = "x"
    Path("t.csv").write_text(format_rows(rows))
    with pytest.raises(UserError, match="line 8, column 10: 'x'"):
        read_splits("t.csv")


def test_kaggle_directory_skips_unlabelled_test_table(mnist):
    Path("train.csv").write_text(format_rows(get_rows(mnist[0][:9])))
    Path("test.csv").write_text(format_rows(mnist[1].pixels[:3].reshape(3, -1)))
    assert list(read_splits(".")) == ["train"]
    Path("test.csv").write_text(format_rows(get_rows(mnist[1][:3])))
    assert_same(read_splits(".")["test"], mnist[1][:3])


@given(st.integers(1, 5), st.booleans(), st.integers(1, 10**6))
def test_truncated_idx_is_refused(count, is_gzipped, length):
    array = np.random.RandomState(length).randint(256, size=(count, 28, 28))
    content = gzip.compress(encode_idx(array)) if is_gzipped else encode_idx(array)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "images.gz" if is_gzipped else "images")
        path.write_bytes(content)
        np.testing.assert_array_equal(read_idx(path), array)
        path.write_bytes(content[: length % len(content)])
        with pytest.raises(UserError, match="truncated"):
            read_idx(path)


def test_oversized_idx_is_refused():
    Path("huge").write_bytes(b"\0\0\x08\x03" + b"\x7f\0\0\0" + b"\0\0\0\x1c" * 2)
    with pytest.raises(UserError, match="over the limit"):
        read_idx(Path("huge"))


def test_idx_directories_and_files(mnist):
    for name, content in make_idx_files(mnist[0][:30], mnist[1][:20]).items():
        Path(name).write_bytes(content)
        Path(name.removesuffix(".gz")).write_bytes(gzip.decompress(content))
    assert_same(read_splits(".")["train"], mnist[0][:30])
    assert_same(read_splits(".")["test"], mnist[1][:20])
    assert_same(read_splits("t10k-images-idx3-ubyte")["train"], mnist[1][:20])


def test_keras_style_npz(mnist):
    data = mnist[0][:40]
    np.savez("a.npz", X_train=data.pixels[..., None] / 255, Y_train=np.eye(10)[data.labels])
    assert_same(read_splits("a.npz")["train"], data)
    np.savez("b.npz", x=np.array([print], object), y=[1])
    with pytest.raises(UserError, match="plain arrays"):
        read_source("b.npz")


@pytest.mark.parametrize(
    ("transform", "levels"),
    [
        (lambda x: np.where(x == 255, 1.0001, x / 255), 255),
        (lambda x: np.rint(x / 255 * 16), 16),
        (lambda x: np.rint(x / 255 * 16).astype(np.uint8), 16),
        (lambda x: x.astype(np.uint16) * 257, 255),
        (lambda x: np.rint(x / 2.55).astype(int), 100),
        (lambda x: x > 127, 1),
        (lambda x: x.reshape(-1, 1, 784).astype(float), 255),
    ],
)
def test_pixel_range_is_rescaled_to_255(mnist, transform, levels):
    data = mnist[0][:40]
    np.savez("a.npz", x=transform(data.pixels), y=data.labels)
    np.testing.assert_allclose(read_splits("a.npz")["train"].pixels, data.pixels, atol=128 / levels)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: (x / 255 - 0.13) / 0.31, "from 0 to 1 or 255, not -0.4"),
        (lambda x: x / 255 * 2.5, "up to 2.5"),
        (
            lambda x: np.where(np.arange(x.size).reshape(x.shape) == 9, 200, x / 255),
            "also one of 200",
        ),
        (
            lambda x: np.where(np.arange(x.size).reshape(x.shape) == 9, 999, x.astype(int)),
            "also one of 999",
        ),
        (lambda x: np.where(x == 7, np.nan, x), "nan"),
        (lambda x: x.reshape(40, -1)[:, :700], "shape"),
    ],
)
def test_ambiguous_arrays_are_refused(mnist, transform, message):
    np.savez("a.npz", x=transform(mnist[0].pixels[:40]), y=mnist[0].labels[:40])
    with pytest.raises(UserError, match=message):
        read_splits("a.npz")


@pytest.mark.parametrize(
    "names", [("x_{}", "y_{}"), ("X_{}", "Y_{}"), ("{}_images", "{}_labels"), ("x{}", "y{}")]
)
def test_npy_and_npz_names_and_axis_orders(names):
    data, spec = make_color_images(9), InputSpec(prepare="resize", channels=3, height=20, width=36)
    arrays = {}
    for split, images in {
        "train": data.pixels,
        "val": data.pixels.transpose(0, 3, 1, 2) / 255,
    }.items():
        arrays |= {
            names[0].format(split): images,
            names[1].format(split): np.array(data.label_names),
        }
    Path("pairs").mkdir()
    for name, array in arrays.items():
        np.save(f"pairs/{name}.npy", array)
    np.savez("all.npz", **arrays)
    for source in ("pairs", "all.npz"):
        for split in ("train", "validation"):
            assert_same(read_splits(source, spec)[split], data)
    assert_same(read_splits(f"pairs/{names[0].format('val')}.npy", spec)["train"], data)


def test_table_split_and_unnamed_id_columns(mnist):
    rows = get_rows(data := mnist[1][:12])
    Path("t.csv").write_text(
        format_rows(
            [
                ["Split", "label", *PIXEL_NAMES],
                *(["test" if n > 8 else "train", *row] for n, row in enumerate(rows)),
            ]
        )
    )
    assert_same(read_splits("t.csv")["test"], data[9:])
    Path("t.csv").write_text(format_rows([50 + n, *row[1:]] for n, row in enumerate(rows)))
    assert read_image_array(Path("t.csv")).ids == list(map(str, range(50, 62)))


def test_dark_arrays_use_training_pixel_max():
    np.savez("dark.npz", x=np.full((2, 4, 4), 4000, np.uint16), y=[0, 1])
    spec = InputSpec(prepare="resize", height=4, width=4, pixel_max=65535)
    assert (read_splits("dark.npz", spec)["train"].pixels == 16).all()
    with pytest.raises(UserError, match="went up to 255"):
        read_splits("dark.npz", spec.model_copy(update={"pixel_max": 255}))
