"""What a model takes as input. It is decided once from the training source, and stored."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

MNIST_SIZE = (28, 28)
MNIST_STATISTICS = (0.1307,), (0.3081,)
LINE_HEIGHT = 32  # In pixels, for a line of writing.
LINE_STEP = 16  # A line's width is a multiple of this, so that similar lines can share a batch.
LINE_MARGIN = 3  # Empty columns after the last ink, so that it does not look truncated.


class InputSpec(BaseModel):
    """The defaults are MNIST's."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prepare: Literal["ink", "resize", "crop", "line"] = "ink"
    channels: Literal[1, 3] = 1
    height: int = 28
    width: int = 28  # line: only a typical one.
    # What the model itself subtracts from pixels in [0, 1] and divides them by, if anything.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    # The value that meant full brightness in the training arrays, such as 1, 16 or 255.
    pixel_max: float = 255
    # For data of over 8 bits that fills little of its range: the values that become 0 and 255.
    window: tuple[float, float] | None = None
    # resize: the size of a Dataset's items. Its own transforms are unknown, so no other is taken.
    source_size: tuple[int, int] | None = None
    # crop: the fraction of the resized image that is kept, and how it is resized, as in timm.
    crop_pct: float = 1
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    # ink: whether the training arrays were dark on light. Models see light on dark.
    dark_on_light: bool = False
    # ink: the size of training arrays that were not in MNIST's frame. They were not redrawn, so
    # neither is an image of that size.
    native_size: tuple[int, int] | None = None
    # The ink's centre x, centre y and size in those arrays. Other images are redrawn to match.
    native_frame: tuple[float, float, float] | None = None
    revision: Literal[1, 2, 3] = 3  # Only `migrations.get_preprocess_options` interprets it.

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def is_ink(self) -> bool:
        """Whether the model sees only ink, light on black."""
        return self.prepare in ("ink", "line")

    @property
    def is_variable_width(self) -> bool:
        return self.prepare == "line"

    @property
    def is_mnist_form(self) -> bool:
        return self.prepare == "ink" and self.size == MNIST_SIZE and not self.native_size

    def is_compatible(self, other: InputSpec) -> bool:
        """Whether an image that was preprocessed for one spec is valid input under the other."""

        def get_signature(spec: InputSpec) -> tuple[object, ...]:
            scale = None if spec.is_ink or spec.pixel_max in (1, 255) else spec.pixel_max
            framing = spec.native_size and (spec.native_size, spec.native_frame, spec.dark_on_light)
            crop = spec.crop_pct, spec.crop_mode, spec.interpolation
            return spec.shape, spec.prepare, scale, spec.window, spec.source_size, framing, crop

        return get_signature(self) == get_signature(other)

    def __str__(self) -> str:
        if self.is_variable_width:
            return f"1 x {self.height} x any width, a line of handwriting"
        parts = [" x ".join(map(str, self.shape)), "colour" if self.channels == 3 else "grey"]
        crop = f"{self.crop_mode} crop of {self.crop_pct:.1%} after a {self.interpolation} resize"
        parts.append({"ink": "handwriting (ink)", "crop": crop}.get(self.prepare, "plain resize"))
        if self.native_size:
            parts.append("framed as its training arrays were")
        if self.source_size:
            parts.append("from Dataset items of {} x {}".format(*self.source_size))
        if self.dark_on_light:
            parts.append("inverted")
        if self.window:
            parts.append("values from {:g} to {:g}".format(*self.window))
        elif self.pixel_max not in (1, 255):
            parts.append(f"values from 0 to {self.pixel_max:g}")
        for name, values in (("mean", self.mean), ("std", self.std)) if self.mean else ():
            parts.append(f"{name} {' '.join(f'{value:.4g}' for value in values)}")
        return ", ".join(parts)


LINE_SPEC = InputSpec(prepare="line", height=LINE_HEIGHT, width=5 * LINE_HEIGHT)


def measure_line_width(columns: np.ndarray) -> int:
    """The input width of a line, given the maximum pixel value of each of its `columns`."""
    last = np.flatnonzero(columns).max(initial=0)
    return LINE_STEP * (1 + (int(last) + LINE_MARGIN) // LINE_STEP)
