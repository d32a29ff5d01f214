"""Save, load, shrink, quantize and export PyTorch models without losing anything."""

from torchstow.checkpoint import (
    Difference,
    Report,
    TensorInfo,
    Verification,
    convert,
    diff,
    inspect,
    load,
    save,
    verify,
)
from torchstow.errors import (
    CheckpointError,
    DamagedFileError,
    ExportError,
    KeyMatchError,
    PrecisionError,
    PrecisionWarning,
    TorchstowWarning,
    UnsupportedError,
)
from torchstow.export import ExportCheck, ExportReport, export
from torchstow.generate import Decoder
from torchstow.index.nodes import Foreign
from torchstow.models import (
    LayerReport,
    QuantizationReport,
    checkpoint_dtype,
    dequantize_,
    load_model,
    load_optimizer,
    quantize_,
    to_dtype,
)
from torchstow.quant.config import IntxConfig
from torchstow.quant.ops import kernel_path
from torchstow.quant.tensor import IntxTensor
from torchstow.training import RandomState, Run, restore, save_async
from torchstow.views.compacting import compact

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DamagedFileError",
    "Decoder",
    "Difference",
    "ExportCheck",
    "ExportError",
    "ExportReport",
    "Foreign",
    "IntxConfig",
    "IntxTensor",
    "KeyMatchError",
    "LayerReport",
    "PrecisionError",
    "PrecisionWarning",
    "QuantizationReport",
    "RandomState",
    "Report",
    "Run",
    "TensorInfo",
    "TorchstowWarning",
    "UnsupportedError",
    "Verification",
    "checkpoint_dtype",
    "compact",
    "convert",
    "dequantize_",
    "diff",
    "export",
    "inspect",
    "kernel_path",
    "load",
    "load_model",
    "load_optimizer",
    "quantize_",
    "restore",
    "save",
    "save_async",
    "to_dtype",
    "verify",
]
