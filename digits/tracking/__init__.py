"""Weights & Biases logging: a separate process mirrors the run directory."""
