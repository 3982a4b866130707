"""The config schema, and loading it from recipes and overrides. Does not import torch."""
