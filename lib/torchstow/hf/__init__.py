"""Quantized models in transformers. Importing this teaches ``from_pretrained`` to load and to make them."""

from torchstow.hf.in_memory import quantize_
from torchstow.hf.quantizer import TorchstowConfig
from torchstow.hf.self_sampling import sample_batches

__all__ = ["TorchstowConfig", "quantize_", "sample_batches"]
