"""Saving and resuming a training run."""

from torchstow.training.background import save_async
from torchstow.training.random_state import RandomState
from torchstow.training.restoring import restore
from torchstow.training.run import Run

__all__ = ["RandomState", "Run", "restore", "save_async"]
