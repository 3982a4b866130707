"""Optimizations that are applied to models and steps from outside, exact up to rounding."""
