"""Figures and pages drawn from run directories. This package does not import torch."""
