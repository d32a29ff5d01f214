"""Quantized layouts that are not our stored form, each read into it."""
