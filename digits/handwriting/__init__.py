"""Handwriting's preprocessors, synthetic data and transforms. The core finds them by name."""

from digits.registry import PREPROCESSORS, SOURCES, TRANSFORMS

PREPROCESSORS.register("ink", "digits.handwriting.preprocessors:InkPreprocessor")
PREPROCESSORS.register("line", "digits.handwriting.preprocessors:LinePreprocessor")
SOURCES.register("mnist-numbers", "digits.handwriting.synthetic.dataset:create_sources")
SOURCES.register("mnist-forms", "digits.handwriting.synthetic.dataset:create_form_sources")
TRANSFORMS.register("flourish", "digits.handwriting.transforms:Flourish")
TRANSFORMS.register("thickness", "digits.handwriting.transforms:Thickness")
