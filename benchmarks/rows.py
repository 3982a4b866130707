"""python -m benchmarks.rows DIGITS OUT: rows of real digits, composed in several layouts.

DIGITS has a directory of images for each digit, dark on light. OUT gets a manifest for each layout.
"""

import csv
import sys
from pathlib import Path

import cv2
import numpy as np

from digits.data.labels import LabelRules
from digits.data.sources.catalog import read_source

ROW_COUNT, HEIGHT, CELL_WIDTH, BASELINE = 1000, 120, 72, 90
# The minimum and maximum gap in pixels between two digits, which are about 60 pixels high.
GAP_RANGES = {
    "apart": (14, 50),
    "comb": (0, 1),
    "touching": (14, 34),
    "signed": (7, 22),
    "marks": (-2, 19),
}


def crop_digit(file: str) -> np.ndarray:
    """The digit's bounding box, as each pixel's transmittance from 0 to 1."""
    grey = cv2.imread(file).min(2)[4:-4, 4:-4]
    transmittance = (grey / np.median(grey)).clip(0, 1)
    is_margin = np.abs(np.linspace(-1, 1, transmittance.shape[1])) > 0.8
    # Erase the edge of the scanned box.
    transmittance[:, is_margin & ((transmittance < 0.72).mean(0) > 0.6)] = 1
    left, top, width, height = cv2.boundingRect((transmittance < 0.72).view(np.uint8))
    return transmittance[top : top + height, left : left + width]


def compose_row(
    layout: str, digits: list[tuple[np.ndarray, str]], rng: np.random.Generator
) -> tuple:
    count = int(rng.integers(1, 3) if layout == "marks" else rng.integers(3, 9))
    canvas, x, text = np.ones((HEIGHT, 1400), np.float32), 30, ""
    # This digit follows a decimal point or touches the previous digit.
    modified_index = rng.integers(1, max(2, count))
    has_sign = layout == "signed" and rng.random() < 0.5
    if has_sign:
        cv2.line(
            canvas, (x, int(rng.integers(58, 67))), (x + int(rng.integers(18, 34)), 60), 0.3, 2
        )
        x, text = x + 46, "-"
    for index in range(count):
        transmittance, label = digits[rng.integers(len(digits))]
        height = int(rng.integers(50, 66))
        width = max(3, transmittance.shape[1] * height // len(transmittance))
        if index == modified_index and layout == "signed" and not has_sign:
            cv2.circle(
                canvas, (x + 3, int(rng.integers(83, 90))), int(rng.integers(2, 4)), 0.25, -1
            )
            x, text = x + 16, text + "."
        cell_offset = max(0, (CELL_WIDTH - width) // 2 + int(rng.integers(-4, 5)))
        left = x + cell_offset if layout == "comb" else x
        top = BASELINE - height + int(rng.integers(-4, 5))
        resized = cv2.resize(transmittance, (width, height), interpolation=cv2.INTER_AREA)
        canvas[top : top + height, left : left + width] *= resized
        if layout == "comb":
            cv2.rectangle(canvas, (x, 10), (x + CELL_WIDTH, 108), 0.3, 2)
        touches = layout == "touching" and index + 1 == modified_index
        gap = int(rng.integers(-5, 0) if touches else rng.integers(*GAP_RANGES[layout]))
        x, text = x + (CELL_WIDTH if layout == "comb" else width + gap), text + label
    canvas = canvas[:, : x + 30]
    if layout == "marks":  # Crop to the ink's bounding box.
        left, top, width, height = cv2.boundingRect((canvas < 0.72).view(np.uint8))
        canvas = canvas[top : top + height, left : left + width]
    grey = canvas * rng.uniform(200, 255) + rng.normal(0, 2, canvas.shape)
    return grey.clip(0, 255).astype(np.uint8), text


def main(source: str, output_directory: str) -> None:
    [split] = read_source(source).values()
    paths = map(split.get_name, range(len(split)))
    pairs = zip(map(crop_digit, paths), split.get_labels(LabelRules()).to_list(), strict=True)
    digits, rng = [pair for pair in pairs if len(pair[0]) > 25], np.random.default_rng(0)
    for layout in GAP_RANGES:
        Path(output_directory, layout).mkdir(parents=True, exist_ok=True)
        with Path(output_directory, f"{layout}.csv").open("w") as file:
            write_row = csv.writer(file).writerow
            write_row(["filename", "label"])
            for index in range(ROW_COUNT):
                pixels, text = compose_row(layout, digits, rng)
                cv2.imwrite(f"{output_directory}/{layout}/{index}.png", pixels)
                write_row([f"{layout}/{index}.png", text])


if __name__ == "__main__":
    main(*sys.argv[1:])
