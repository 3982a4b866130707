"""Benchmarks of digits against baseline scripts: python -m benchmarks --help."""
