"""Writing a model as a program for another runtime, and checking that program against eager."""

from torchstow.export.checks import ExportCheck, ExportReport
from torchstow.export.pipeline import export

__all__ = ["ExportCheck", "ExportReport", "export"]
