"""Quantized models in transformers. Importing this teaches ``from_pretrained`` to load and to make them."""

from torchstow.hf.quantizer import TorchstowConfig, quantize_
from torchstow.hf.samples import sample_batches

__all__ = ["TorchstowConfig", "quantize_", "sample_batches"]
