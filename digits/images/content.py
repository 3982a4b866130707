"""A 64-bit key for an image's content, used to assign its split and to find duplicates."""

from functools import cache

import numpy as np


def mix_bits(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, on uint64."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


def hash_images(images: np.ndarray) -> np.ndarray:
    """For uint8 N x H x W x C: a weighted sum of each image's words, mixed.

    Stored runs depend on these values, so they must never change.
    """
    flat = np.ascontiguousarray(images).reshape(len(images), -1)
    size = flat.shape[1]
    words = (np.pad(flat, ((0, 0), (0, -size % 4))) if size % 4 else flat).view("<u4")
    weights = _get_weights(words.shape[1].bit_length())[: words.shape[1]]
    return mix_bits(np.einsum("nw,w->n", words, weights, dtype=np.uint64) + np.uint64(size))


def hash_stored_values(images: np.ndarray) -> np.ndarray:
    """For any dtype. Unlike the pixels under a window, these do not depend on other images."""
    return hash_images(np.ascontiguousarray(images, "<f4").view(np.uint8))


@cache
def _get_weights(bits: int) -> np.ndarray:
    return mix_bits(np.arange(1, 2**bits + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15) | 1
