"""Saving, loading, inspecting, verifying, converting and comparing checkpoints."""

from torchstow.checkpoint.reading import Verification, load, verify
from torchstow.checkpoint.saving import save
from torchstow.formats.source import drop_pages as drop_pages
from torchstow.formats.source import is_mapped as is_mapped

__all__ = ["Verification", "load", "save", "verify"]
