"""A model keeps the preprocessing that it was trained with, as named options."""

from collections.abc import Iterable
from typing import NamedTuple

from digits.images.spec import InputSpec


class PreprocessOptions(NamedTuple):
    infers_pixel_range: bool = True  # Otherwise an array's maximum is 1 or 255.
    has_polarity_per_image: bool = True  # Otherwise one polarity applies to a whole array.
    detects_crops: bool = True  # Tight crops, and ink that differs from its paper only in hue.
    # Whether dark 16-bit colour keeps its low byte, and an image beyond `pixel_max` is refused.
    preserves_high_depth: bool = True


def get_preprocess_options(spec: InputSpec) -> PreprocessOptions:
    if spec.revision == 1:
        return PreprocessOptions(False, False, False, False)
    return PreprocessOptions(preserves_high_depth=spec.revision > 2)


def have_same_framing_rules(first: InputSpec, second: InputSpec) -> bool:
    return (first.revision == 1) == (second.revision == 1)


def choose_newest_spec(specs: Iterable[InputSpec]) -> InputSpec:
    """One of some compatible specs, whatever their order."""
    return max(specs, key=lambda spec: (spec.revision, spec.model_dump_json()))


def upgrade_spec(spec: InputSpec) -> InputSpec:
    """Switch to the current preprocessing, for a model that will be trained further."""
    return spec.model_copy(update={"revision": InputSpec().revision})
