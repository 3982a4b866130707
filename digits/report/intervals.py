"""Confidence intervals of an accuracy.

Every `train` and `evaluate` command computes one, so this module avoids the slow import of SciPy.
"""

import math

Z_SCORE = 1.96


def compute_wilson_interval(accuracy: float, count: int) -> tuple[float, float]:
    """The 95% score interval, which remains valid for an `accuracy` near 1."""
    centre = accuracy + Z_SCORE**2 / (2 * count)
    margin = Z_SCORE * math.sqrt(accuracy * (1 - accuracy) / count + (Z_SCORE / (2 * count)) ** 2)
    denominator = 1 + Z_SCORE**2 / count
    return (centre - margin) / denominator, (centre + margin) / denominator


def format_with_interval(accuracy: float, count: int) -> str:
    low, high = compute_wilson_interval(accuracy, count)
    return f"{accuracy:.2%} ({low * 100:.2f} to {high * 100:.2f})"
