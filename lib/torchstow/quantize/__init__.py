"""Quantizing a model or a file: which weights, with what calibration, and the report."""
