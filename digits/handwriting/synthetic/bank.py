"""The glyphs and textures from which lines are composed, as device tensors."""

from itertools import chain

import cv2
import numpy as np
import torch
from torch import Tensor

from digits.decoding import GAP, UNKNOWN
from digits.handwriting import glyphs
from digits.handwriting.strokes import FORM_STYLES, STYLES
from digits.handwriting.synthetic.rng import CounterRNG
from digits.images.spec import LINE_HEIGHT

SHAPES = list(dict.fromkeys(["", *STYLES, GAP, *FORM_STYLES]))  # The first is CTC's blank.
MAX_SYMBOLS = 10  # In a line.
# The values of forms. Each `d` is a random digit.
PATTERNS = """
    .dd .dd .dd .ddd .d d.dd d.dd d.d dd.d dd.d dd.d ddd.d dd.dd d,d dd,d ddd,d - - - - -d.d d/d
    dd/dd d/dd d/dd/dd dd/d/dd dd/dd/dd d/d/dddd dd/dd/dddd ddd/dd dd.dd.dd d:dd dd:dd dd:dd:dd
    dd% d.d% ddd% +d +dd +d.d d+d (dd) (ddd) (d.dd) (d) $dd $d.dd $ddd.dd $d,ddd £dd £d.dd £ddd
    €dd dd,dd€ €d.dd ¥ddd ¥dddd ₹ddd ₹dd
""".split()  # noqa: SIM905
INVERSIONS = dict(zip("01689-/:%+() ", "01986-/:%+)( ", strict=True)) | {"": ""}
REAL, TEMPLATE, TYPESET = range(3)
SKELETON_FRACTION = 2 / 3  # Of the real digits. The rest keep their original stroke width.
LINE_WIDTH = 160  # Of a composed line.
TEXTURE_COUNT = 512


def list_symbols(is_form: bool) -> list[str]:
    """Those that can occur in a label."""
    return [each for each in ["", *(FORM_STYLES if is_form else STYLES), GAP] if each != "="]


class GlyphBank:
    """Glyphs are grouped by origin and shape: group g is `tile_indices[starts[g]:][:counts[g]]`."""

    def __init__(self, pixels: np.ndarray, digits: np.ndarray, seed: int, is_form: bool) -> None:
        styles = FORM_STYLES if is_form else STYLES
        rng, split_index = np.random.RandomState(seed), int(SKELETON_FRACTION * len(pixels))
        origins = {
            REAL: [
                glyphs.trace_glyphs(pixels[:split_index], digits[:split_index], skeletonize=True),
                glyphs.trace_glyphs(pixels[split_index:], digits[split_index:], skeletonize=False),
            ],
            TEMPLATE: [
                glyphs.generate_glyphs(*item, len(pixels) // 20, rng) for item in styles.items()
            ],
            TYPESET: [glyphs.typeset_glyphs(styles)],
        }
        groups = [
            origin * len(SHAPES) + SHAPES.index(symbol)
            for origin, glyph_sets in origins.items()
            for glyph_set in glyph_sets
            for symbol in glyph_set.symbols
        ]
        counts = np.bincount(groups, minlength=len(origins) * len(SHAPES))
        self.counts, self.starts = map(torch.from_numpy, (counts, counts.cumsum() - counts))
        self.tile_indices = torch.from_numpy(np.argsort(groups, kind="stable"))
        tiles, widths, _ = map(np.concatenate, zip(*chain(*origins.values()), strict=True))
        self.tiles, self.widths = torch.from_numpy(tiles), torch.from_numpy(widths).float()
        paper = np.stack([_generate_paper(rng) for _ in range(TEXTURE_COUNT)])
        noise = np.stack([_generate_noise(rng, 3) for _ in range(TEXTURE_COUNT)])
        self.paper_textures, self.noise_textures = map(torch.from_numpy, (paper, noise))
        patterns = (each.ljust(MAX_SYMBOLS, "d") for each in PATTERNS)
        self.patterns = torch.tensor(
            [[SHAPES.index(s.strip("d")) for s in each] for each in patterns]
        )
        self.pattern_lengths = torch.tensor(list(map(len, PATTERNS)))
        inverted = (INVERSIONS.get(shape, UNKNOWN) for shape in SHAPES)
        self.inverted_shapes = torch.tensor(list(map(SHAPES.index, inverted)))

    def draw_glyph_indices(self, origins: Tensor | int, shapes: Tensor, rng: CounterRNG) -> Tensor:
        groups = origins * len(SHAPES) + shapes
        offsets = rng.draw_index(self.counts[groups], groups.shape[1])
        return self.tile_indices[self.starts[groups] + offsets]

    def draw_paper(self, rng: CounterRNG) -> Tensor:
        return self.paper_textures.index_select(0, rng.draw_index(TEXTURE_COUNT)[:, 0])

    def draw_smooth_noise(self, rng: CounterRNG) -> Tensor:
        """Draw a smooth noise texture for each line, with a standard deviation of 1."""
        return self.noise_textures.index_select(0, rng.draw_index(TEXTURE_COUNT)[:, 0])

    def to(self, device: torch.device) -> GlyphBank:
        copy = object.__new__(GlyphBank)
        vars(copy).update({name: tensor.to(device) for name, tensor in vars(self).items()})
        return copy


def _generate_noise(rng: np.random.RandomState, sigma: float) -> np.ndarray:
    noise = cv2.GaussianBlur(rng.randn(LINE_HEIGHT, LINE_WIDTH).astype(np.float32), (0, 0), sigma)
    return (noise - noise.mean()) / noise.std()


def _generate_paper(rng: np.random.RandomState) -> np.ndarray:
    """Return noise plus up to two wavy security patterns, with a standard deviation of 1."""
    y, x = np.mgrid[:LINE_HEIGHT, :LINE_WIDTH].astype(np.float32)
    paper = _generate_noise(rng, rng.uniform(0.3, 1.2)) * rng.uniform(0.2, 1)
    paper += _generate_noise(rng, rng.uniform(2, 8)) * rng.uniform(0, 0.6)
    for _ in range(rng.randint(3)):
        angle = rng.normal(0, 0.25) if rng.rand() < 0.5 else rng.uniform(0, np.pi)
        phase = y * np.cos(angle) + x * np.sin(angle) + _generate_noise(rng, 14) * rng.uniform(0, 5)
        lines = (0.5 + 0.5 * np.sin(phase * 2 * np.pi / rng.uniform(2.5, 8))) ** 3
        paper += lines * rng.uniform(1, 4) * (1 if rng.rand() < 0.8 else -1)
    return ((paper - np.median(paper)) / paper.std()).astype(np.float32)
