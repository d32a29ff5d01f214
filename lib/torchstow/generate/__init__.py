"""Generating text from a language model."""

from torchstow.generate.decoder import Decoder

__all__ = ["Decoder"]
