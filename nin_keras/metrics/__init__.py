"""Metrics and confidence intervals, in NumPy."""
