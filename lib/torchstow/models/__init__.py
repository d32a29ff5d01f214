"""Working on modules: loading a checkpoint into one, changing its dtype, quantizing it."""

from torchstow.models.dtypes import checkpoint_dtype, to_dtype
from torchstow.models.loading import load_model
from torchstow.models.optimizers import load_optimizer
from torchstow.models.quantizing import quantize_
from torchstow.models.report import LayerReport, QuantizationReport

__all__ = [
    "LayerReport",
    "QuantizationReport",
    "checkpoint_dtype",
    "load_model",
    "load_optimizer",
    "quantize_",
    "to_dtype",
]
