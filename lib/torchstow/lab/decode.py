"""Another name for :class:`torchstow.Decoder`."""

from torchstow.generate import Decoder

__all__ = ["Decoder"]
