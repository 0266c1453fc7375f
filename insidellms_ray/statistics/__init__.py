"""Confidence intervals and hypothesis tests on NumPy arrays."""
