"""The synthetic lines as a data set. A line is a function of its index and the fetch seed."""

import zlib
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from digits.data.datasets import Shape, SourceDataset
from digits.data.fetchers import DeviceFetcher, FetchRequest, GeneratedDataset, Samples
from digits.data.labels import LabelRules, Labels, TargetEncoder
from digits.data.loading import GeneratedSource
from digits.data.sources.base import ArraySource, SourceSplits
from digits.data.sources.catalog import read_source
from digits.decoding import UNKNOWN
from digits.distributed.seeding import derive_seed
from digits.errors import UserError
from digits.handwriting.synthetic.bank import (
    LINE_WIDTH,
    MAX_SYMBOLS,
    SHAPES,
    GlyphBank,
    list_symbols,
)
from digits.handwriting.synthetic.layout import MAX_GAPS, draw_layout
from digits.handwriting.synthetic.render import render_lines
from digits.handwriting.synthetic.rng import CounterRNG
from digits.images.content import mix_bits
from digits.images.spec import LINE_HEIGHT, InputSpec

LINE_COUNTS = {"train": 50_000, "test": 2000}  # Each epoch generates new training lines.
DIGITS_PER_LINE = 20  # So that a short run does not trace all of MNIST.
DRAW_COUNTS = {"mnist-numbers": 384, "mnist-forms": 448}  # Random numbers for each line.
LABEL_LENGTH = MAX_SYMBOLS + MAX_GAPS
WRONG_MODEL_ERROR = "{} is whole numbers, which need the model of --config numbers"


def create_sources(name: str = "mnist-numbers") -> SourceSplits:
    return {split: SyntheticSource(name, split) for split in LINE_COUNTS}


def create_form_sources() -> SourceSplits:
    """The lines have more symbols, raised points, dotted rules and other marks."""
    return create_sources("mnist-forms")


class SyntheticSource(GeneratedSource):
    def __init__(self, name: str, split: str) -> None:
        self.name, self.is_form = name, name == "mnist-forms"
        self.split, self.origin = split, f"the lines composed from MNIST's {split} digits"

    def __len__(self) -> int:
        return LINE_COUNTS[self.split]

    def read_image(self, index: int) -> np.ndarray:
        raise UserError(WRONG_MODEL_ERROR.format(self.name))

    def get_labels(self, rules: LabelRules) -> Labels:
        if not rules.is_verbatim:
            raise UserError(WRONG_MODEL_ERROR.format(self.name))
        return Labels(
            ["0".join(list_symbols(self.is_form)) + "0"], None
        )  # One label that has every symbol.

    def create_dataset(self, spec: InputSpec, encoder: TargetEncoder) -> SourceDataset:
        return SyntheticLines(
            self, encoder, np.arange(len(self)), self.get_labels(encoder.label_rules)
        )


@dataclass(frozen=True, eq=False)
class SyntheticLines(SourceDataset, GeneratedDataset):
    source: SyntheticSource

    @property
    def shape(self) -> Shape:
        return 1, LINE_HEIGHT, LINE_WIDTH

    @cached_property
    def keys(self) -> np.ndarray:
        offset = np.uint64(derive_seed(self.source.name, self.source.split))
        return mix_bits(self.rows.astype(np.uint64) + offset)

    def compute_checksum(self) -> int:
        """The pixels are left out, as they round differently from one machine to another."""
        return zlib.crc32(self.keys.astype("<u8").data)

    def create_fetcher(self, device: torch.device) -> DeviceFetcher:
        return LineGenerator(self, device)

    def read(self, indices: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        fetcher = self.create_fetcher(torch.device("cpu"))
        pixels, targets = fetcher.fetch_request(FetchRequest(indices, seed))
        return pixels.numpy(), targets.numpy()


class LineGenerator(DeviceFetcher):
    """A symbol that the model's classes lack is still drawn, but is left out of the target."""

    def __init__(self, dataset: SyntheticLines, device: torch.device) -> None:
        self.split, self.device, classes = dataset.source.split, device, dataset.encoder.classes
        self.rows = torch.from_numpy(dataset.rows).to(device)
        self.is_form, self.draw_count = dataset.source.is_form, DRAW_COUNTS[dataset.source.name]
        digit_count = max(1000, DIGITS_PER_LINE * len(dataset))
        self.bank = _build_bank(self.split, digit_count, self.is_form).to(device)
        indices = [classes.index(shape) if shape in classes else 0 for shape in SHAPES]
        self.class_indices = torch.tensor(indices, device=device)
        # A user's own symbols may look like the unknown marks, so they exclude each other.
        self.draws_unknown = UNKNOWN in classes and set(classes) <= set(list_symbols(self.is_form))

    def derive_device_seed(self, request_seed: int) -> int:
        return derive_seed(request_seed, self.split)

    def fetch(self, indices: Tensor, seed: Tensor) -> Samples:
        if not len(indices):
            pixels = indices.new_empty(0, 1, LINE_HEIGHT, LINE_WIDTH, dtype=torch.uint8)
            return pixels, indices.new_empty(0, LABEL_LENGTH)
        rng = CounterRNG(seed, self.rows[indices], self.draw_count)
        layout = draw_layout(self.bank, rng, self.draws_unknown, self.is_form)
        pixels, labels = render_lines(self.bank, layout, rng, self.is_form)
        targets = self.class_indices[labels]
        blanks_last = (targets == 0).to(torch.uint8).argsort(dim=1, stable=True)
        return pixels, targets.gather(1, blanks_last[:, :LABEL_LENGTH])


@cache
def _build_bank(split: str, digit_count: int, is_form: bool) -> GlyphBank:
    mnist = read_source("mnist", [split])[split]
    assert isinstance(mnist, ArraySource)
    pixels = np.array(mnist.values[:digit_count, ..., 0])
    return GlyphBank(
        pixels, mnist.raw_labels[:digit_count].astype(str), derive_seed(split) % 2**32, is_form
    )
