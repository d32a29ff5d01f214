"""The command line."""

from torchstow.cli.commands import Exit, main

__all__ = ["Exit", "main"]
