"""Save, load, shrink, quantize and export PyTorch models without losing anything."""

from torchstow.checkpoint.diff import Difference, diff
from torchstow.checkpoint.inspect import Report, TensorInfo, inspect
from torchstow.checkpoint.load import load
from torchstow.checkpoint.save import save
from torchstow.checkpoint.verify import Verification, verify
from torchstow.convert import convert
from torchstow.errors import (
    BudgetError,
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
from torchstow.index.nodes import Foreign
from torchstow.llm.decoder import Decoder
from torchstow.modules.load_model import load_model
from torchstow.modules.load_optimizer import load_optimizer
from torchstow.modules.to_dtype import checkpoint_dtype, to_dtype
from torchstow.quant.config import IntxConfig
from torchstow.quant.ops import kernel_path
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.compare import Comparison, compare
from torchstow.quantize.model import dequantize_, quantize_
from torchstow.quantize.report import LayerReport, QuantizationReport
from torchstow.shrink.report import ShrinkReport
from torchstow.shrink.search import shrink_
from torchstow.tensors.compact import compact
from torchstow.training.background import save_async
from torchstow.training.random_state import RandomState
from torchstow.training.restore import restore
from torchstow.training.run import Run

__version__ = "0.2.0"

__all__ = [
    "BudgetError",
    "CheckpointError",
    "Comparison",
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
    "ShrinkReport",
    "TensorInfo",
    "TorchstowWarning",
    "UnsupportedError",
    "Verification",
    "checkpoint_dtype",
    "compact",
    "compare",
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
    "shrink_",
    "to_dtype",
    "verify",
]
