"""Grids of captioned images, drawn with Pillow, which is many times faster than matplotlib here."""

import math
from collections.abc import Sequence
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from PIL.Image import Resampling

from digits.checkpoint.report_data import ReportData
from digits.checkpoint.run_directory import Row
from digits.report.plotting import matplotlib
from digits.report.style import BLUE, GREY, RED, truncate_text

GRID_WIDTH, GAP, LINE_HEIGHT = 1320, 20, 25  # In pixels.
SQUARE_TILE, WIDE_TILE, STRIP_TILE = (112, 112), (200, 112), (310, 62)  # Width and height.
MAX_SQUARE_LABEL_LENGTH, MAX_WIDE_LABEL_LENGTH = 9, 20
MAX_SAMPLES = 20
MAX_FRAMES = 20
MARKERS = {None: ("", "black"), False: ("✓ ", BLUE), True: ("✗ ", RED)}  # By `Tile.is_wrong`.


class Tile(NamedTuple):
    pixels: np.ndarray
    caption: str
    subtitle: str = ""
    is_wrong: bool | None = None


Section = tuple[str, Sequence[Tile]]  # A title and its tiles.


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def _draw_centred_text(
    canvas: ImageDraw.ImageDraw, x: int, y: int, text: str, tile_width: int, colour: str
) -> None:
    """Reduce the font size, and then truncate `text`, until it fits `tile_width`."""
    size = 18
    while (width := canvas.textlength(text, _load_font(size))) > tile_width + GAP - 4:
        if size > 13:
            size -= 1
        else:
            text = truncate_text(text, len(text) - 1)
    canvas.text((x - width / 2, y), text, colour, _load_font(size))


def _is_strip(pixels: np.ndarray) -> bool:
    return pixels.shape[1] > 3 * pixels.shape[0]


def draw_grid(*sections: Section, is_ink: bool, wide: bool = False) -> Image.Image:
    """A wrong tile gets a frame and a cross. `wide` makes tiles wide enough for long captions."""
    all_tiles = [tile for _, tiles in sections for tile in tiles]
    line_count = 2 if any(tile.subtitle for tile in all_tiles) else 1
    width, height = WIDE_TILE if wide else SQUARE_TILE
    if any(_is_strip(tile.pixels) for tile in all_tiles):
        width, height = STRIP_TILE
    column_count, row_height = GRID_WIDTH // (width + GAP), height + line_count * LINE_HEIGHT + GAP
    section_heights = [
        2 * LINE_HEIGHT + row_height * math.ceil(len(tiles) / column_count) for _, tiles in sections
    ]
    grid = Image.new("RGB", (GRID_WIDTH + GAP, sum(section_heights) + GAP // 2), "white")
    canvas, top = ImageDraw.Draw(grid), GAP // 2
    for (title, tiles), section_height in zip(sections, section_heights, strict=True):
        canvas.text((GAP, top + 4), title, "black", _load_font(23))
        for index, tile in enumerate(tiles):
            row, column = divmod(index, column_count)
            x, y = GAP + column * (width + GAP), top + 2 * LINE_HEIGHT + row * row_height
            # Invert ink to dark on white, as in the original image.
            image = Image.fromarray(255 - tile.pixels if is_ink else tile.pixels).convert("RGB")
            scale = min(width / image.width, height / image.height)
            size = [max(1, round(side * scale)) for side in image.size]
            image = image.resize(size, Resampling.NEAREST if scale >= 2 else Resampling.BILINEAR)
            grid.paste(image, (x + (width - size[0]) // 2, y + (height - size[1]) // 2))
            outline = (RED, 5) if tile.is_wrong else ("#cccccc", 1)
            canvas.rectangle((x, y, x + width - 1, y + height - 1), None, *outline)
            marker, colour = MARKERS[tile.is_wrong]
            caption, subtitle = (
                marker + truncate_text(tile.caption, 40),
                truncate_text(tile.subtitle, 40),
            )
            text_x, text_y = x + width // 2, y + height + 4
            _draw_centred_text(canvas, text_x, text_y, caption, width, colour)
            _draw_centred_text(canvas, text_x, text_y + LINE_HEIGHT, subtitle, width, GREY)
        top += section_height
    return grid


def encode_png(*frames: Image.Image, title: str = "") -> bytes:
    """One frame as a PNG, or several as an animated PNG that pauses on the last."""
    buffer = BytesIO()
    durations = [500] * (len(frames) - 1) + [3000]
    animation = {"save_all": True, "append_images": frames[1:], "duration": durations}
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Title", title)
    options = animation if len(frames) > 1 else {}
    frames[0].save(buffer, "PNG", compress_level=2, pnginfo=metadata, **options)
    return buffer.getvalue()


def _has_long_labels(data: ReportData) -> bool:
    return any(len(label) > MAX_SQUARE_LABEL_LENGTH for label in [*data.labels, *data.predicted])


def _draw_sections(data: ReportData, *sections: Section) -> Image.Image:
    return draw_grid(*sections, is_ink=bool(data.is_ink), wide=_has_long_labels(data))


def _create_prediction_tile(
    data: ReportData,
    pixels: np.ndarray,
    label: str,
    prediction: int | str,
    confidence: float | None,
) -> Tile:
    expected, predicted = data.format_label(label), data.format_label(prediction)
    caption = predicted
    if confidence is not None and not math.isnan(confidence):
        # Truncate the prediction here, so that the confidence stays visible.
        is_wide = _is_strip(pixels) or _has_long_labels(data)
        max_length = MAX_WIDE_LABEL_LENGTH if is_wide else MAX_SQUARE_LABEL_LENGTH
        caption = f"{truncate_text(predicted, max_length)} ({confidence:.0%})"
    is_wrong = predicted != expected if data.has_accuracy else None
    return Tile(pixels, caption, f"true {expected}", is_wrong)


def _create_test_tiles(data: ReportData) -> list[Tile]:
    records = zip(data.images, data.labels, data.predicted, data.confidence, strict=True)
    return [_create_prediction_tile(data, *record) for record in records]


def draw_samples(data: ReportData) -> bytes | None:
    if not (labels := list(map(data.format_label, data.sample_labels[:MAX_SAMPLES]))):
        return None
    original = list(map(Tile, data.samples[:MAX_SAMPLES], labels, strict=True))
    augmented = list(map(Tile, data.augmented[:MAX_SAMPLES], labels, strict=True))
    if np.array_equal(data.samples, data.augmented):
        sections = [("Training images (this run does not augment them)", original)]
    else:
        sections = [("Training images", original), ("The same images, augmented", augmented)]
    return encode_png(_draw_sections(data, *sections))


def draw_predictions(data: ReportData) -> bytes | None:
    if not (tiles := _create_test_tiles(data)[: data.first]):
        return None
    content = "prediction" if np.isnan(data.confidence).all() else "prediction (confidence)"
    title = f"{str(data.split_name).capitalize()} images: {content} and true label"
    return encode_png(_draw_sections(data, (title, tiles)))


def draw_mistakes(data: ReportData) -> bytes | None:
    if not (tiles := _create_test_tiles(data)[data.first :]):
        return None
    if data.has_accuracy:
        order = "worst" if np.isnan(data.confidence).all() else "most confident"
        title = f"The {len(tiles)} {order} of {data.counts[1]:,} mistakes"
    else:
        title = (
            f"The {len(tiles)} of {data.counts[1]:,} {data.split_name} images with the highest loss"
        )
    return encode_png(_draw_sections(data, (title, tiles)))


def draw_learning_animation(data: ReportData, rows: list[Row]) -> bytes | None:
    if not (rows := [row for row in rows if row.get("watched")]):
        return None
    frames = []
    for row_number in np.unique(np.geomspace(1, len(rows), MAX_FRAMES).round()):
        row = rows[int(row_number) - 1]
        records = zip(data.watched, data.watched_labels, row["watched"], strict=True)
        tiles = [
            _create_prediction_tile(data, pixels, label, prediction, confidence)
            for pixels, label, (prediction, confidence) in records
        ]
        title = f"After step {row['step']:,} (epoch {row['epoch']:.2f})"
        frames.append(_draw_sections(data, (title, tiles)))
    return encode_png(*frames)
