"""Tight crop detection: digits that fill their images, and similar images that must not match."""

import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

import digits
from digits.handwriting.tight_crops import detect_tight_crop
from digits.images.prepare import prepare
from digits.images.spec import InputSpec
from digits.transforms.preprocessing import create_preprocessor


def crop_digit(pixels, dilation=1):
    """Return an MNIST digit, light on black and about 100 pixels tall, with no margin."""
    image = Image.fromarray(pixels).resize((140, 140), Image.Resampling.BICUBIC)
    image = image.filter(ImageFilter.MaxFilter(dilation)) if dilation > 1 else image
    return image.crop(binarize_image(image).getbbox())


def binarize_image(image):
    return image.point(lambda value: 255 * (value > 110))


def pad_to_square(image, side):
    return ImageOps.pad(image, (side, side), Image.Resampling.BOX)


def simulate_photo(image):
    """Add a grey background, Gaussian noise and JPEG artefacts."""
    noise = np.random.RandomState(0).normal(0, 4, image.size[::-1])
    file = io.BytesIO()
    grey = (180 - 0.45 * np.asarray(image) + noise).astype(np.uint8)
    Image.fromarray(grey).save(file, "JPEG", quality=60)
    return Image.open(file)


CROPS = {
    "16 pixels, padded": lambda p: pad_to_square(crop_digit(p), 16),
    "10 pixels, padded": lambda p: pad_to_square(crop_digit(p), 10),
    "stretched and binary": lambda p: binarize_image(
        crop_digit(p).resize((16, 16), Image.Resampling.BOX)
    ),
    "bold and small": lambda p: ImageOps.contain(crop_digit(p, 7), (24, 24)),
    "bold and large": lambda p: binarize_image(crop_digit(p, 7)),
    "bold with a margin": lambda p: ImageOps.expand(crop_digit(p, 7), 3),
    "photographed": lambda p: simulate_photo(ImageOps.contain(crop_digit(p), (24, 24))),
}


@pytest.fixture(scope="module")
def reader(trained_run):
    return digits.load(trained_run)


@pytest.mark.slow_except("stretched and binary")
@pytest.mark.parametrize("crop", CROPS)
def test_tight_crop_accuracy_in_both_polarities(reader, mnist, crop):
    test = mnist[1][:100]
    images = [CROPS[crop](pixels) for pixels in test.pixels]
    for batch in (images, [ImageOps.invert(image) for image in images]):
        predictions = [reading.digit for reading in reader.predict(batch)]
        assert (
            sum(
                prediction == label
                for prediction, label in zip(predictions, test.labels, strict=True)
            )
            >= 92
        )


@pytest.mark.parametrize("size", [(4, 20), (12, 60), (50, 400), (16, 16)])
@pytest.mark.parametrize("is_dark", [False, True])
def test_digit_one_filling_image_is_classified(reader, size, is_dark):
    bar = Image.new("L", (40, 200))
    ImageDraw.Draw(bar).polygon([(12, 0), (39, 0), (27, 199), (0, 199)], 255)
    bar = bar.resize(size, Image.Resampling.BOX)
    [glyph] = reader.predict(ImageOps.invert(bar) if is_dark else bar).digits
    assert (glyph.digit, glyph.box) == (1, (0, 0, *size))


def test_box_uses_original_image_coordinates(mnist):
    image = ImageOps.expand(binarize_image(crop_digit(mnist[1].pixels[0]).resize((1500, 2000))), 60)
    assert detect_tight_crop(create_preprocessor(InputSpec()).decode(image)[0]) is not None
    [preprocessed] = prepare(image)
    assert preprocessed.box == pytest.approx(image.getbbox(), abs=3)


def test_tightly_cropped_row_is_segmented(reader, mnist):
    seven, one = (crop_digit(mnist[1].pixels[n]) for n in (0, 2))
    row = Image.new("L", (125, 100))
    row.paste(seven.resize((75, 100)), (0, 0))
    row.paste(one.resize((35, 100)), (90, 0))
    assert reader.predict(row).text == "71"


def draw_box(side, side_count=4):
    image, end = Image.new("L", (side, side), 220), side - 1
    corners = [(0, 0), (end, 0), (end, end), (0, end), (0, 0)]
    ImageDraw.Draw(image).line(corners[: side_count + 1], 30, max(1, side // 12))
    return image


@pytest.mark.parametrize("side", [28, 64, 200])
def test_blanks_and_boxes_are_not_tight_crops(mnist, side):
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    backgrounds = {
        "noise": np.random.RandomState(0).normal(200, 10, (side, side)),
        "gradient": 170 + 50 * x,
        "shadow": np.where(x + y > 0.2, 100, 220),
        "vignette": 230 - 45 * (x**2 + y**2),
        "ruling": np.where((abs(y) < 0.05) | (abs(x) < 0.05), 60, 220),
    }
    images = {
        name: background.clip(0, 255).astype(np.uint8) for name, background in backgrounds.items()
    }
    for side_count in (1, 2, 3, 4):
        cell = draw_box(side, side_count)
        images[f"{side_count} sides"] = np.array(cell)
        digit = pad_to_square(crop_digit(mnist[1].pixels[1]), side * 2 // 3)
        cell.paste(30, (side // 6, side // 6), digit)
        images[f"a digit in {side_count} sides"] = np.array(cell)
    assert [
        name
        for name, image in images.items()
        if detect_tight_crop(create_preprocessor(InputSpec()).decode(image)[0])
    ] == []


@pytest.mark.slow
def test_small_noise_images_give_valid_frames_or_reasons():
    rng, outcomes = np.random.RandomState(0), Counter()
    for _ in range(500):
        noise = rng.rand(*rng.randint(2, 40, 2))
        result = create_preprocessor(InputSpec()).try_preprocess(
            noise > rng.rand() if rng.rand() < 0.5 else noise
        )
        if isinstance(result, str):
            outcomes[result.partition(":")[0]] += 1
            continue
        outcomes["accepted"] += 1
        assert result
        for digit in result:
            left, top, right, bottom = digit.box
            assert 0 <= left < right <= noise.shape[1] and 0 <= top < bottom <= noise.shape[0]
            assert digit.pixels.shape == (28, 28) and digit.pixels.any()
    # Stored models depend on the preprocessing, so these counts must not drift.
    assert outcomes == pytest.approx({"accepted": 224, "blank": 255, "unreadable": 21}, abs=5)
