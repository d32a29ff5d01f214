"""Generating text from a language model."""
