"""Saving, loading, inspecting, verifying, converting and comparing checkpoints."""

from torchstow.checkpoint.comparing import diff
from torchstow.checkpoint.converting import convert
from torchstow.checkpoint.inspecting import inspect
from torchstow.checkpoint.loading import load
from torchstow.checkpoint.report import Report, TensorInfo
from torchstow.checkpoint.saving import save
from torchstow.checkpoint.tensor_pairs import Difference
from torchstow.checkpoint.verifying import Verification, verify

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
