import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from drawings import (
    IMAGE_STYLES,
    apply_illumination,
    colorize_mask,
    draw_lines,
    draw_mask,
    draw_text,
)
from PIL import ExifTags, Image, ImageOps

import digits
from digits.errors import UserError
from digits.images.prepare import prepare


@pytest.fixture(scope="module")
def predictor(trained_run):
    return digits.load(trained_run)


@pytest.mark.slow_except("plain", "chalk", "ruled")
@pytest.mark.parametrize("style", IMAGE_STYLES)
def test_prediction_is_invariant_to_image_style(predictor, style):
    expected_digits = [0, 2, 3, 4, 5, 7]
    if style != "cropped":
        expected_digits.append(1)
    images = [IMAGE_STYLES[style](str(digit)) for digit in expected_digits]
    assert [prediction.digit for prediction in predictor.predict(images)] == expected_digits


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("1", "png"),
        ("P", "gif"),
        ("P", "png"),
        ("LA", "png"),
        ("I;16", "png"),
        ("I;16", "tif"),
        ("F", "tiff"),
        ("CMYK", "jpg"),
        ("CMYK", "tif"),
        ("RGB", "bmp"),
        ("RGBA", "webp"),
        ("L", "JPEG"),
    ],
)
def test_image_modes_and_formats(predictor, mode, suffix):
    image = colorize_mask(draw_mask("3"), "#222")
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    image.convert(mode).save(f"é 3.{suffix}")
    assert predictor.predict(f"é 3.{suffix}").digit == 3


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png"])
def test_exif_orientations(suffix):
    upright, transposes = colorize_mask(draw_mask("2")), Image.Transpose
    inverse_transposes = [
        transposes.FLIP_LEFT_RIGHT,
        transposes.ROTATE_180,
        transposes.FLIP_TOP_BOTTOM,
        transposes.TRANSPOSE,
        transposes.ROTATE_90,
        transposes.TRANSVERSE,
        transposes.ROTATE_270,
    ]
    for orientation, transpose in enumerate(inverse_transposes, 2):
        exif = Image.Exif()
        exif[0x0112] = orientation
        upright.transpose(transpose).save(f"photo.{suffix}", exif=exif)
        [preprocessed], [expected] = prepare(f"photo.{suffix}"), prepare(upright)
        assert np.abs(preprocessed.pixels.astype(int) - expected.pixels).mean() < 8


def test_malformed_exif_tag_is_ignored():
    upright, exif = colorize_mask(draw_mask("2")), Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 3, "text"
    # Renumber the Make tag, so that XResolution has a string in place of a rational.
    content = exif.tobytes().replace(b"\x01\x0f", b"\x01\x1a", 1)
    upright.rotate(180).save("photo.png", exif=content)
    with Image.open("photo.png") as image, pytest.raises(TypeError):
        ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(prepare("photo.png")[0].pixels, prepare(upright)[0].pixels)


@pytest.mark.slow
def test_high_resolution_photo(predictor):
    mask = draw_mask("7", (4000, 3000), (2600, 400), 6, 14)
    apply_illumination(
        colorize_mask(mask, "navy", "#e8e0d0"), np.linspace(0.5, 1, 4000, dtype=np.float32)[None], 6
    ).save("photo.jpg")
    [glyph] = predictor.predict(Path("photo.jpg")).digits
    assert glyph.digit == 7 and glyph.box == pytest.approx(mask.getbbox(), abs=12)


def test_digit_row_is_read_left_to_right(trained_run, run_command):
    colorize_mask(draw_mask("0517324", (900, 200), (30, 40))).save("postcode.png")
    record = json.loads(run_command("predict", trained_run, "postcode.png", "--json")[1])
    assert record["digit"] == "0517324"
    assert [symbol["box"][0] // 114 for symbol in record["digits"]] == list(range(7))
    assert record["confidence"] == pytest.approx(
        np.prod([symbol["confidence"] for symbol in record["digits"]])
    )


@pytest.mark.slow
def test_mnist_images_bypass_preprocessing(predictor, mnist):
    for pixels in mnist[1].pixels:
        [preprocessed] = prepare(pixels)
        assert np.array_equal(preprocessed.pixels, pixels)
    pixels = mnist[1].pixels[:300]
    expected = predictor.compute_logits(pixels).argmax(1).tolist()
    for batch in (
        pixels,
        255 - pixels,
        pixels.reshape(-1, 784),
        torch.from_numpy(pixels)[:, None] / 255,
    ):
        assert [prediction.digit for prediction in predictor.predict(batch)] == expected


def test_invalid_files_are_reported_and_others_are_predicted(trained_run, run_command):
    Path("in").mkdir()
    colorize_mask(draw_mask("2")).save("in/a.png")
    Image.new("L", (99, 99), 200).save("in/blank.png")
    apply_illumination(
        Image.new("RGB", (300, 300), "white"), np.linspace(0.4, 0.9, 300)[None], 6
    ).save("in/blank2.jpg")
    Path("in/cut.png").write_bytes(Path("in/a.png").read_bytes()[:200])
    Path("in/fake.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    Image.new("1", (13000, 13000)).save("in/huge.png")
    colorize_mask(draw_mask("4")).save("=z.png")
    status, output = run_command(
        "predict",
        trained_run,
        "in",
        "missing.png",
        "=z.png",
        "--json",
        "--csv",
        "out.csv",
        "--preview",
        "preview.png",
    )
    records = list(map(json.loads, output.splitlines()))
    assert status == 1 and [record["digit"] for record in records] == [2, *[None] * 6, 4]
    reasons = [record["reason"][:5] for record in records[1:-1]]
    assert reasons == ["blank", "blank", "unrea", "unrea", "over ", "unrea"]
    assert list(csv.reader(Path("out.csv").read_text().splitlines()))[-1][:2] == ["'=z.png", "4"]
    assert Image.open("preview.png").width > 1000


@pytest.mark.slow
def test_many_files_preserve_order(trained_run, run_command):
    Path("many").mkdir()
    for index in range(950):
        if index < 3:
            colorize_mask(draw_mask("027"[index])).reduce(3).save(f"many/{index:03}.png")
        else:
            Path(f"many/{index:03}.png").symlink_to(f"{index % 3:03}.png")
    records = map(json.loads, run_command("predict", trained_run, "many", "--json")[1].splitlines())
    expected = [(f"many/{index:03}.png", [0, 2, 7][index % 3]) for index in range(950)]
    assert [(record["input"], record["digit"]) for record in records] == expected


def test_joined_digits_and_multiple_rows_are_rejected(predictor):
    joined = draw_lines(
        colorize_mask(draw_mask("7777", (600, 200))), [[(70, 63), (480, 63)]], width=5
    )
    assert "too wide" in predictor.predict(joined).reason
    two_rows = Image.new("RGB", (200, 480))
    for top in (0, 240):
        two_rows.paste(colorize_mask(draw_mask("2")), (0, top))
    assert "one row" in predictor.predict(two_rows).reason


@pytest.mark.parametrize("text", ["32.47", "-3247", "32-47", "7" * 400])
def test_non_digit_symbols_and_overlong_rows_are_rejected(predictor, text):
    assert "--config numbers" in predictor.predict(draw_text(text)).reason


def test_thin_comma_is_rejected(predictor):
    comma = draw_lines(draw_text("3 2"), [[(88, 64), (85, 84)]], width=3)
    assert "comma" in predictor.predict(comma).reason


@pytest.mark.parametrize("text", ["7.", "-7", ".4"])
def test_tight_crop_with_point_or_sign_has_low_confidence(predictor, text):
    image = draw_text(text)
    cropped = image.crop(image.convert("L").point(lambda grey: 255 if grey < 128 else 0).getbbox())
    assert (predictor.predict(cropped.resize((55, 50))).confidence or 0) < 0.6


def test_ambiguous_ink_has_low_confidence(predictor):
    touching = draw_mask("3", (400, 200), (20, 40))
    touching.paste(255, mask=draw_mask("2", (400, 200), (85, 40)))
    slashed = draw_lines(draw_text("27 34"), [[(170, 2), (135, 88)]], width=4)
    at_edge = draw_lines(
        colorize_mask(draw_mask("5", (150, 130), (30, 5))), [[(4, 2), (5, 128)]], width=5
    )
    pencil = draw_lines(draw_text("27 "), [[(150, 15), (185, 15), (160, 75)]], "#ccc", 4)
    box = draw_lines(draw_text(" "), [[(20, 20), (65, 20), (65, 70), (20, 70), (20, 20)]], width=3)
    rotated = draw_text("27345").rotate(90, expand=True)
    strokes = [[(10, 25), (22, 30), (10, 70), (45, 60), (50, 15)], [(45, 60), (70, 55)]]
    narrow_24 = draw_lines(Image.new("L", (110, 110), 255), [*strokes, [(62, 12), (55, 98)]], 0, 4)
    pairs = [colorize_mask(touching), narrow_24, draw_text("27  34")]
    sign_on_box = draw_lines(
        draw_text(" 273"), [[(12, 45), (12, 8), (245, 8), (245, 82), (12, 82), (12, 45), (45, 45)]]
    )
    for image in (*pairs, slashed, at_edge, draw_text("4."), pencil, box, sign_on_box, rotated):
        assert (predictor.predict(image).confidence or 0) < 0.6
    assert all(prepare(image)[0].is_ambiguous for image in (narrow_24, sign_on_box))
    assert predictor.predict(draw_text("2734")).confidence > 0.7


@pytest.mark.parametrize("digit", "135")
def test_bold_digit_is_not_detected_as_box(digit):
    [preprocessed] = prepare(colorize_mask(draw_mask(digit, stroke_width=30)))
    assert not preprocessed.is_ambiguous


def test_classifier_evaluates_rows_and_blanks(trained_run, run_evaluate):
    rows = [("2734", "2734"), (" ", ""), ("32.47", "32.47"), ("70", "72")]
    for index, (text, _) in enumerate(rows):
        draw_text(text).save(f"{index}.png")
    labels = "".join(f"{index}.png,{label}\n" for index, (_, label) in enumerate(rows))
    Path("rows.csv").write_text(f"filename,label\n{labels}")
    score = run_evaluate(trained_run, "--data", "rows.csv")
    assert (score["accuracy"], score["unreadable"]) == (0.5, 1)
    assert score["character_error_rate"] == (5 + 1) / 11
    assert score["thresholds"][0] == {"confidence": 0, "accepted": 0.75, "error": 1 / 3}


@pytest.mark.parametrize("labels", [["27", "34"] * 20, [str(n) for n in (2734, 340, 57, 7002, 57)]])
def test_classifier_rejects_multi_digit_training_data(run_train, labels):
    for index, label in enumerate(labels):
        Path(f"amounts/{label}").mkdir(parents=True, exist_ok=True)
        draw_text(label, 0.5 + index / 100).save(f"amounts/{label}/{index}.png")
    with pytest.raises(UserError, match=r"whole numbers.*--config numbers"):
        run_train("data.source=amounts")
    assert run_train("data.source=amounts", "data.prepare=resize").read_summary()["finished"]


def test_kaggle_table_produces_submission(trained_run, mnist, run_command):
    np.savetxt("test.csv", mnist[1].pixels[:3].reshape(3, -1), "%d", ",")
    assert run_command("predict", trained_run, "test.csv", "--csv", "out.csv") == (0, "")
    assert Path("out.csv").read_text() == "ImageId,Label\n1,7\n2,2\n3,1\n"
    with pytest.raises(UserError, match="is an input"):
        run_command("predict", trained_run, "test.csv", "--csv", "test.csv")


def test_ensemble_averages_probabilities(trained_run, run_train, mnist, run_command):
    other_run, pixels = run_train().path, mnist[1].pixels[:50]
    probabilities = [
        digits.load(path).compute_logits(pixels).softmax(1) for path in (trained_run, other_run)
    ]
    torch.testing.assert_close(
        digits.load(trained_run, other_run).compute_logits(pixels).exp(), sum(probabilities) / 2
    )
    Image.fromarray(pixels[0]).save("7.png")
    record = json.loads(run_command("predict", trained_run, other_run, "7.png", "--json")[1])
    assert record["confidence"] == pytest.approx(float(sum(probabilities)[0, 7] / 2), abs=1e-5)


def test_ensemble_rejects_different_input_specs(trained_run, run_train):
    with pytest.raises(UserError, match="ensemble members need identical inputs"):
        digits.load(trained_run, run_train("data.size=20").path)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_channels_first_image_is_not_treated_as_batch(predictor, mode):
    image = np.asarray(colorize_mask(draw_mask("7"), "navy").convert(mode))
    assert predictor.predict(image).digit == 7
    with pytest.raises(UserError, match="may be one colour image"):
        predictor.predict(image.transpose(2, 0, 1))
    text = "2734"[: len(mode)]
    batch = np.stack([colorize_mask(draw_mask(digit)).convert("L") for digit in text])
    assert [prediction.text for prediction in predictor.predict(batch)] == list(text)
