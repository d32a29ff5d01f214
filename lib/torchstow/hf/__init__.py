"""Quantized models in transformers. Importing this teaches it, PEFT and accelerate to work with them."""

from torchstow.hf import saving  # noqa: F401  (it wraps save_pretrained)
from torchstow.hf.model import quantize_
from torchstow.hf.quantizer import TorchstowConfig
from torchstow.hf.samples import sample_batches
from torchstow.hf.shrink import shrink_

__all__ = ["TorchstowConfig", "quantize_", "sample_batches", "shrink_"]
