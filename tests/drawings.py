"""Test images of polyline digits, with varied ink, paper and illumination."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

# Pen strokes in a 100 x 100 square.
STROKES = {
    0: [[(50, 0), (25, 12), (15, 50), (25, 88), (50, 100), (72, 88), (82, 50), (72, 12), (50, 0)]],
    1: [[(55, 0), (45, 100)]],
    2: [[(20, 22), (35, 3), (60, 0), (75, 18), (68, 45), (18, 98), (85, 96)]],
    3: [[(20, 8), (55, 0), (72, 18), (42, 46), (76, 62), (70, 90), (42, 100), (18, 90)]],
    4: [[(30, 0), (15, 58), (88, 56)], [(68, 10), (64, 100)]],
    5: [[(28, 4), (24, 45), (58, 42), (76, 65), (62, 95), (18, 94)], [(38, 2), (85, 0)]],
    7: [[(15, 3), (82, 0), (42, 100)]],
    ".": [[(46, 94), (52, 94), (52, 99), (46, 99), (46, 94)]],
    "-": [[(25, 52), (75, 50)]],
    "+": [[(20, 50), (80, 50)], [(50, 20), (50, 80)]],
    " ": [],
}


def draw_mask(text, size=(200, 240), origin=(50, 60), scale=1.2, stroke_width=5):
    """Return a mask of the ink. `stroke_width` is in pixels."""
    mask = Image.new("L", size)
    for index, digit in enumerate(text):
        for stroke in STROKES[int(digit) if digit.isdecimal() else digit]:
            points = [
                (origin[0] + (x + 95 * index) * scale, origin[1] + y * scale) for x, y in stroke
            ]
            ImageDraw.Draw(mask).line(points, 255, stroke_width, "curve")
    return mask


def colorize_mask(mask, ink="black", paper="white"):
    return ImageOps.colorize(mask, paper, ink)


def apply_illumination(image, illumination, noise_std=3):
    noise = np.random.RandomState(0).normal(0, noise_std, (*image.size[::-1], 1))
    return Image.fromarray(
        (np.asarray(image) * illumination[..., None] + noise).clip(0, 255).astype(np.uint8)
    )


def draw_lines(image, lines, fill="black", width=2):
    for line in lines:
        ImageDraw.Draw(image).line(line, fill, width)
    return image


def make_transparent(mask, color):
    image = Image.new("RGBA", mask.size, color)
    image.putalpha(mask)
    return image


IMAGE_STYLES = {
    "plain": lambda text: colorize_mask(draw_mask(text)),
    "chalk": lambda text: colorize_mask(draw_mask(text), "white", "#203828"),
    "red on grey": lambda text: colorize_mask(draw_mask(text), "red", "grey"),
    "red on green": lambda text: colorize_mask(draw_mask(text), "#dc1e1e", "#1e821e"),
    "blue on brown": lambda text: colorize_mask(draw_mask(text), "#3c5ac8", "#966e46"),
    "yellow": lambda text: colorize_mask(draw_mask(text), "#e0d000"),
    "pencil": lambda text: apply_illumination(
        colorize_mask(draw_mask(text, stroke_width=3), "#999", "#ddd"), np.ones((240, 200))
    ),
    "light on grey": lambda text: colorize_mask(draw_mask(text), "white", "#999"),
    "dim": lambda text: apply_illumination(
        colorize_mask(draw_mask(text), "navy"), np.full((240, 200), 0.35)
    ),
    "illumination gradient": lambda text: apply_illumination(
        colorize_mask(draw_mask(text), "navy"), np.linspace(0.3, 1, 200)[None]
    ),
    "hard shadow": lambda text: apply_illumination(
        colorize_mask(draw_mask(text)), np.where(np.arange(200) < 100, 0.5, 0.95)[None]
    ),
    "1-pixel stroke": lambda text: colorize_mask(
        draw_mask(text, (700, 700), scale=5, stroke_width=1)
    ),
    "marker": lambda text: colorize_mask(draw_mask(text, stroke_width=20)),
    "corner": lambda text: colorize_mask(draw_mask(text, (900, 700), (8, 8), 0.45, 3)),
    "cropped": lambda text: colorize_mask(
        (mask := draw_mask(text)).crop(ImageOps.expand(mask, 0).getbbox())
    ),
    "boxed": lambda text: draw_lines(
        colorize_mask(draw_mask(text)), [[(4, 4), (195, 6), (194, 235), (5, 234), (4, 4)]]
    ),
    "box with wide margins": lambda text: draw_lines(
        colorize_mask(draw_mask(text, (400, 400), (140, 140))),
        [[(110, 110), (290, 110), (290, 290), (110, 290), (110, 110)]],
    ),
    "ruled": lambda text: draw_lines(
        colorize_mask(draw_mask(text)), [[(0, y), (200, y)] for y in (30, 100, 170)], "#88a"
    ),
    "noise dots": lambda text: draw_lines(
        colorize_mask(draw_mask(text)),
        [[(x, y), (x + 3, y)] for x, y in ((25, 30), (170, 210))],
        width=4,
    ),
    "black on transparent": lambda text: make_transparent(draw_mask(text), "black"),
    "white on transparent": lambda text: make_transparent(draw_mask(text), "white"),
    "28 pixels": lambda text: colorize_mask(
        draw_mask(text, (280, 280), (10, 10), 2.6, 24).reduce(10)
    ),
}


def draw_text(text, scale=0.6, stroke_width=4):
    """Return an image of a row of symbols with a small margin."""
    size = round(scale * (95 * len(text) + 45)), round(150 * scale)
    return colorize_mask(draw_mask(text, size, (20 * scale, 25 * scale), scale, stroke_width))
