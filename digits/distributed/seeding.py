"""Random numbers as pure functions of a seed, so that no generator's state needs saving."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def derive_seed(*parts: object) -> int:
    """Hash `parts` into a seed. With `seed + epoch`, seed 1 would repeat seed 0's epochs."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def draw_uniform(seed: Tensor | int, indices: Tensor, columns: int) -> Tensor:
    """A row of numbers in [0, 1) for each index, the same on any device and in any batch.

    This is SplitMix64 as a counter-based generator, so a rank draws for its own samples alone.
    Each 64-bit word gives two numbers.
    """
    if not columns:
        return torch.empty(len(indices), 0, device=indices.device)
    words = (columns + 1) // 2
    counters = indices[:, None] * words + torch.arange(words, device=indices.device)
    bits = counters.mul_(_to_signed(0x9E3779B97F4A7C15)).add_(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits.bitwise_xor_((bits >> shift) & ((1 << 64 - shift) - 1)).mul_(_to_signed(factor))
    return (bits.view(torch.int32)[:, :columns] & 0xFFFFFF).float().mul_(2**-24)


def _to_signed(word: int) -> int:
    return word - (word >> 63 << 64)


def seed_generators(seed: int, others: Iterable[Any] = ()) -> None:
    """Seed Python's, NumPy's and torch's CPU generators, and any `others`."""
    generators: list[Any] = [torch.default_generator, random, np.random, *others]
    for offset, generator in enumerate(generators):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed + offset)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed + offset).state
        else:
            generator.seed((seed + offset) % 2**32)


@contextmanager
def preserve_generators(*others: torch.Generator) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    states = [(each, each.get_state()) for each in (torch.default_generator, *others)]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)
