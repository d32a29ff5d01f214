"""Saving, loading, inspecting, verifying, converting and comparing checkpoints."""

from torchstow.checkpoint.comparing import Difference, diff
from torchstow.checkpoint.converting import convert
from torchstow.checkpoint.inspecting import inspect
from torchstow.checkpoint.loading import Verification, load, verify
from torchstow.checkpoint.report import Report, TensorInfo
from torchstow.checkpoint.saving import save
from torchstow.storage.mapping import is_mapped as is_mapped

__all__ = [
    "Difference",
    "Report",
    "TensorInfo",
    "Verification",
    "convert",
    "diff",
    "inspect",
    "load",
    "save",
    "verify",
]
