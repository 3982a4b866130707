"""Labels, files, pages and pixel values reach the model, or are named in an error."""

import csv
import os
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from drawings import draw_text
from helpers import make_color_images, wait_for_exit
from PIL import Image

import digits
from digits.checkpoint.file import open_model
from digits.checkpoint.metadata import DataRecord
from digits.checkpoint.migrations import get_run_options
from digits.checkpoint.run_data import reload_splits
from digits.data.sources.catalog import read_source
from digits.data.split_rules import SplitRule
from digits.errors import UserError
from digits.files import TEMPORARY_PREFIX, create_temporary_directory
from digits.images import decoding
from digits.images.high_depth import measure_extrema
from digits.images.pages import list_pages
from digits.images.spec import InputSpec
from digits.tasks import Classification
from digits.transforms.preprocessing import create_preprocessor


def write_manifest(labels):
    paths = make_color_images(30).save("images")
    rows = [f"{path},{labels[index % len(labels)]}" for index, path in enumerate(paths)]
    Path("labels.csv").write_text("\n".join(["filename,label", *rows]))
    return "data.source=labels.csv"


def read_spec(run):
    return open_model(run.path).metadata.input_spec


@pytest.mark.slow
@pytest.mark.parametrize("classes", [["007", "7", "08"], ["Cardigan", "cardigan", "pug"]])
def test_two_spellings_are_two_classes(run_train, run_evaluate, classes):
    paths = make_color_images(90).save("data", classes)
    run = run_train("data.source=data", "batch_size=16")
    assert [r.text for r in digits.load(run.path).predict(paths[:3])] == classes
    assert run_evaluate(run.path, "--data", "data")["per_class"] == dict.fromkeys(classes, 1)
    tuned = run_train(f"init_from={run.path}", "data.source=data", "stop_at_step=0", name="tuned")
    assert [r.text for r in digits.load(tuned.path).predict(paths[:3])] == classes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Cat", "cat", "dog"], "labels 'Cat' and 'cat'"),
        (["007", "7", "8"], "labels '007' and '7'"),
        (["cat", "dog", "#VALUE!"], "line 4: the label #VALUE!"),
        (["cat", "#BEZUG!", "dog"], "line 3: the label #BEZUG!"),
        (["cat", "dog", "NA"], "the label NA"),
        (["0.25", "1", "-3.5"], "quantities"),
    ],
)
def test_suspect_labels_need_a_key(run_train, run_evaluate, labels, message):
    source = write_manifest(labels)
    with pytest.raises(UserError, match=f"{message}.*check_labels=no"):
        run_train(source)
    run = run_train(source, "data.check_labels=no", "epochs=1")
    assert set(run_evaluate(run.path)["classes"]) == set(labels)


@pytest.mark.parametrize(
    ("config", "overrides"), [("numbers", []), ("mlp", ["model.task=multilabel"])]
)
def test_error_value_is_not_a_symbol_or_tag(run_train, config, overrides):
    with pytest.raises(UserError, match="#REF!"):
        run_train(write_manifest(["12", "#REF!"]), *overrides, config=config)


@pytest.mark.parametrize("link", ["test", "train/yellow", "train/red/more"])
def test_broken_link_is_refused(run_train, link):
    make_color_images(30).save("data/train")
    Path("data", link).symlink_to("/unmounted/volume")
    with pytest.raises(UserError, match=f"{link} links to /unmounted/volume"):
        run_train("data.source=data")


def test_hidden_class_is_refused_and_tool_directories_are_ignored(run_train, capsys):
    make_color_images(30).save("data", ["java", ".net", "rust"])
    with pytest.raises(UserError, match=r"\.net is hidden but holds images"):
        run_train("data.source=data")
    Path("data/.net").rename("data/.ipynb_checkpoints")
    shutil.copy("data/java/0000.png", "data/java/.1.png")
    run_train("data.source=data", "epochs=1")
    output, errors = capsys.readouterr()
    assert "classes 2" in output and "java/.1.png" in errors


@pytest.mark.parametrize(
    "roots",
    [["data/photos"], ["data/2024"], ["data/a1/b1"], ["data/train/train", "data/test/test"]],
)
def test_wrapper_directories_are_entered(roots):
    for root in roots:
        make_color_images(30).save(root)
    for source in read_source("data").values():
        assert set(source.names) == {"red", "green", "blue"}


@pytest.mark.parametrize("other", [["plots"] * 3, ["2024/red", "2024/green", "2024/blue"]])
def test_wrapper_beside_other_images_is_refused(run_train, other):
    make_color_images(30).save("data/2023")
    make_color_images(3).save("data", other)
    with pytest.raises(UserError, match="data/2023 may be one class, or hold the classes"):
        run_train("data.source=data")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MNIST", "cifar10"])
def test_local_directory_with_a_public_name_is_used(run_train, run_evaluate, name):
    make_color_images(30).save(name)
    run = run_train(f"data.source={name}", "epochs=1")
    assert run_evaluate(run.path, "--data", name)["classes"] == ["blue", "green", "red"]
    assert run_train(f"data.source={name}", "epochs=2").read_summary()["finished"]


@pytest.mark.slow
def test_every_tiff_page_is_an_image(run_train, run_command, run_predict, run_evaluate):
    colors = make_color_images(90)
    for label, name in enumerate(colors.classes):
        Path("data", name).mkdir(parents=True)
        first, *others = map(Image.fromarray, colors.pixels[colors.labels == label])
        first.save(f"data/{name}/all.tif", save_all=True, append_images=others)
    run = run_train("data.source=data", "batch_size=16")
    first, *others = map(Image.fromarray, colors.pixels[:3])
    first.save("pages.TIF", save_all=True, append_images=others)
    records = [(r["input"], r["text"]) for r in run_predict(run.path, "pages.TIF")]
    assert records == [(f"pages.TIF:{n}", name) for n, name in enumerate(colors.classes, 1)]
    assert "has 3 pages" in digits.load(run.path).predict("pages.TIF").reason
    run_command("predict", run.path, "data", "--csv", "read.csv")
    assert run_evaluate(run.path, "--data", "read.csv")["count"] == 90
    options = get_run_options(DataRecord(fingerprint="", revision=2, split=SplitRule()))
    assert len(options.filter_sources(read_source("data"))["train"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("form", ["grey png", "colour png", "colour tif", "float tif", "array"])
def test_narrow_range_of_high_depth_images_is_kept(run_train, form):
    colors = make_color_images(120)
    values = colors.pixels if "colour" in form else colors.pixels[..., 0]
    labels = colors.labels if "colour" in form else (colors.labels == 0).astype(int)
    values = 30_000 + values.astype(np.uint16) // 4
    values = (36 + (values - 30_000) / 100).astype(np.float32) if "float" in form else values
    inputs = [f"data/{label}/{index}.{form[-3:]}" for index, label in enumerate(labels)]
    if form == "array":
        np.savez("data.npz", x=(inputs := values), y=labels)
    for path, image in [] if form == "array" else zip(inputs, values, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(path, image)
    source = "data.npz" if form == "array" else "data"
    run = run_train(
        f"data.source={source}", "model.normalize=yes", "optimizer.name=adam", "epochs=9"
    )
    model = digits.load(run.path)
    assert np.mean([reading.digit for reading in model.predict(inputs)] == labels) > 0.95
    assert 5 < run.read_summary()["test_count"] < 25
    assert "8-bit" in model.predict(Image.fromarray(colors.pixels[0])).reason


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_12_bit_colour_keeps_its_low_byte(suffix):
    rgb = np.asarray(draw_text("7").convert("RGB")) * np.array([1, 0.9, 0.8])
    cv2.imwrite(f"a.{suffix}", (rgb[..., ::-1] * 16).astype(np.uint16))
    for spec in InputSpec(), InputSpec(prepare="resize", pixel_max=4095):
        decoded, _ = create_preprocessor(spec).decode(f"a.{suffix}")
        assert np.abs(decoded - rgb * decoded.max() / rgb.max()).max() < 2 < 200 < decoded.max()


@pytest.mark.slow
def test_names_that_are_not_utf_8(run_train, run_command, run_evaluate):
    root, classes = (
        os.fsdecode(b"donn\xe9es"),
        [os.fsdecode(b"caf" + c) for c in (b"\xe9", b"\xe8")],
    )
    make_color_images(60).save(root, [*classes, "tea"])
    with pytest.raises(UserError, match="is not UTF-8"):
        run_train(name=f"{root}-run")
    run = run_train(f"data.source={root}", "batch_size=16", report=True)
    assert run_evaluate(run.path)["classes"] == ["caf\\xe8", "caf\\xe9", "tea"]
    run_command("predict", run.path, root, "--csv", "read.csv", "--preview", "a.png")
    with Path("read.csv").open() as file:
        assert len({Path(row["input"]).parent for row in csv.DictReader(file)}) == 3
    results = run_evaluate(run.path, "--data", "read.csv")
    assert (results["accuracy"], results["unreadable"]) == (1, 0)
    assert "already finished" in run_command("train", "--config", run.config_file)[1]


def draw_hand(finger_count, rng):
    image = np.full((100, 100, 3), rng.randint(200, 250), np.uint8)
    skin, radius = (np.array([200, 150, 120]) * rng.uniform(0.6, 1)).tolist(), rng.randint(7, 13)
    cv2.circle(image, (50, 60), radius, skin, -1)
    cv2.line(image, (50, 60), (50 + rng.randint(-15, 15), 100), skin, int(1.3 * radius))
    for angle in np.linspace(-1, 0.8, 5)[:finger_count]:
        tip = np.array([50, 60]) + 2.9 * radius * np.array([np.sin(angle), -np.cos(angle)])
        cv2.line(image, (50, 60), tip.astype(int).tolist(), skin, radius // 2)
    return image


def test_hands_are_not_ink_and_get_no_thickness(run_train):
    rng = np.random.RandomState(0)
    for index in range(60):
        Path(f"hands/{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_hand(3 + index % 3, rng)).save(f"hands/{index % 3}/{index}.png")
    overrides = ["data.source=hands", "data.size=28", "stop_at_step=1"]
    run = run_train(*overrides, config="default")
    plain = run_train(*overrides, "augment.thickness=0", config="default", name="plain")
    assert read_spec(run).prepare == "resize"
    with pytest.raises(UserError, match=r"augment\.thickness does nothing"):
        run_train(*overrides, "augment.thickness=0.3", name="explicit")
    assert run.read_rows()[0]["loss"] == pytest.approx(plain.read_rows()[0]["loss"])


def test_ensemble_members_need_the_same_framing(run_train, mnist):
    runs = []
    for shift in (0, 6):
        pixels = np.roll(np.pad(mnist[0].pixels[:200], ((0, 0), (6, 6), (6, 6))), shift, 2)
        np.savez("data.npz", x=pixels, y=mnist[0].labels[:200])
        runs.append(run_train("data.source=data.npz", "epochs=1", name=str(shift)).path)
    with pytest.raises(UserError, match=r"identical inputs.*native_frame"):
        digits.load(*runs)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "I;16"])
def test_conversion_in_strips_equals_whole_conversion(monkeypatch, mode):
    values = np.random.RandomState(0).randint(0, 256, (203, 301, 4), np.uint8)
    image = Image.fromarray(values).convert("L" if mode == "I;16" else mode).convert(mode)
    preprocessor = create_preprocessor(InputSpec(prepare="resize"))
    monkeypatch.setattr(decoding, "WORKING_PIXELS", 2000)
    whole = preprocessor.decode(image)
    monkeypatch.setattr(decoding, "MAX_UNDIVIDED_PIXELS", 0)
    np.testing.assert_equal(preprocessor.decode(image), whole)


@pytest.mark.slow
def test_huge_image_takes_little_more_than_its_own_memory(spawn_process):
    Image.new("RGBA", (8000, 8000), (200, 200, 200, 200)).save("huge.png", compress_level=1)
    script = (
        "from digits.images.prepare import *; import psutil, re;"
        "prepare('huge.png', spec=InputSpec(prepare='resize'));"
        "print(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1])"
    )
    kilobytes = int(wait_for_exit(spawn_process(sys.executable, "-c", script)))
    assert 1024 * kilobytes < 1.6 * 4 * 8000**2


@pytest.mark.slow
@pytest.mark.parametrize("offset", [100, -20, -6], ids=["payload", "record", "count"])
def test_damaged_cache_is_decoded_again(run_train, monkeypatch, tmp_path, offset):
    monkeypatch.setenv("DIGITS_DATA", str(tmp_path / "cache"))
    make_color_images(60).save("data")
    expected = run_train("data.source=data", "epochs=1", name="before").read_summary()
    chunk = max(Path("cache").glob("*/*/*.chunk"), key=lambda path: path.stat().st_size)
    content = bytearray(chunk.read_bytes())
    content[offset] ^= 64
    chunk.write_bytes(content)
    actual = run_train("data.source=data", "epochs=1").read_summary()
    assert actual["test_loss"] == expected["test_loss"]


def test_abandoned_temporary_directory_is_removed(spawn_process, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    script = "import os, digits.files as f\nwith f.create_temporary_directory(): os._exit(0)"
    with create_temporary_directory() as in_use:
        wait_for_exit(spawn_process(sys.executable, "-c", script, env={"TMPDIR": tmp_path}))
        assert len(list(tmp_path.glob(f"{TEMPORARY_PREFIX}*"))) == 2
        with create_temporary_directory() as new:
            assert set(tmp_path.glob(f"{TEMPORARY_PREFIX}*")) == {in_use, new}


def test_window_keeps_small_features_and_ignores_hot_pixels(run_train):
    rng, labels = np.random.RandomState(0), np.arange(100) % 2
    images = rng.randint(20_000, 20_010, (100, 64, 64)).astype(np.uint16)
    images[:, 5:7, 5:7], images[:, 30, 30] = 21_000 + 1000 * labels[:, None, None], 65_535
    test_rows = []
    for name, brightest in (("first", 22_000), ("second", 23_000)):
        images[-4:, 5:7, 5:7] = brightest
        np.savez("data.npz", x=images, y=labels)
        run = run_train("data.source=data.npz", "epochs=0.1", name=name)
        low, high = read_spec(run).window
        assert 18_000 < low < 20_000 and brightest < high < 25_000
        metadata = open_model(run.path).metadata
        rows = reload_splits(metadata, Classification(metadata.classes)).test.dataset.rows
        test_rows.append(rows[rows < 96].tolist())
    assert test_rows[0] == test_rows[1]  # The window does not change the split.
    np.savez("brighter.npz", x=images + 2500 * (images < 30_000).astype(np.uint16), y=labels)
    overrides = "data.source=brighter.npz", f"init_from={run.path}", "stop_at_step=0"
    assert read_spec(run_train(*overrides, name="tuned")).window[1] > 25_000


def test_stuck_pixel_and_values_beyond_the_range():
    values = np.full((24, 32), 30_000, np.uint16)
    values[0, :3] = 0, 65_535, 30_050
    assert measure_extrema(values) == (30_000, 30_050)
    preprocessor = create_preprocessor(InputSpec(prepare="resize", pixel_max=4095))
    assert "takes them from 0 to 4095" in preprocessor.try_preprocess(Image.fromarray(values))


@pytest.mark.slow
def test_pages_of_one_stack_stay_in_one_split(run_train, capsys):
    for index, pixels in enumerate(make_color_images(20).pixels):
        Path(f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        first, *others = (Image.fromarray(pixels + page) for page in range(7))
        first.save(f"data/{index % 2}/{index}.tif", save_all=True, append_images=others)
    assert run_train("data.source=data", "epochs=1").read_summary()["test_count"] % 7 == 0
    assert "by multi-page file" in capsys.readouterr().out


def test_tiff_with_damaged_link_or_16_bit_pages(capsys):
    Image.new("L", (9, 9), 77).save("a.tif")
    content = bytearray(Path("a.tif").read_bytes())
    link = 10 + 12 * int.from_bytes(content[8:10], "little")
    content[link : link + 4] = (len(content) - 1).to_bytes(4, "little")
    Path("a.tif").write_bytes(content)
    assert list_pages("a.tif") == ["a.tif"] and "damaged after page 1" in capsys.readouterr().err
    preprocessor = create_preprocessor(InputSpec(prepare="resize", pixel_max=4095))
    assert (preprocessor.decode("a.tif")[0] == 77).all()
    cv2.imwritemulti("b.tif", [np.full((9, 9, 3), value, np.uint16) for value in (1000, 1200)])
    assert [preprocessor.decode(name)[0].max() for name in list_pages("b.tif")] == [62, 75]
