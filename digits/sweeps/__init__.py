"""Sweeps: many trials from one command, run in parallel on CPU cores or GPUs."""
