"""Decoding images and converting arrays. This package does not import torch."""
