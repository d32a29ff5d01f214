"""Working on modules: loading a checkpoint into one, changing its dtype, quantizing it."""

from torchstow.models.model_dequantizing import dequantize_
from torchstow.models.model_loading import load_model
from torchstow.models.model_quantizing import quantize_
from torchstow.models.optimizer_loading import load_optimizer
from torchstow.models.precision import checkpoint_dtype, to_dtype
from torchstow.models.quantization_report import LayerReport, QuantizationReport

__all__ = [
    "LayerReport",
    "QuantizationReport",
    "checkpoint_dtype",
    "dequantize_",
    "load_model",
    "load_optimizer",
    "quantize_",
    "to_dtype",
]
