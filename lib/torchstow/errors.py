"""What Torchstow raises and warns. Every message names the cause and the remedy."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import currentframe
from typing import TypeVar

from torchstow.text import listing as listing
from torchstow.text import masked

REFETCH = "Download or copy it again, or go back to an earlier checkpoint."


class CheckpointError(Exception):
    """Base of every refusal of a file, a key match or an export."""

    def __str__(self) -> str:
        return masked(super().__str__())


class DamagedFileError(CheckpointError):
    """The file is of a kind that we read, but is cut short, inconsistent or fails its checksum."""


class UnsupportedError(CheckpointError):
    """The file is not a checkpoint that we read, or the target format cannot hold a value."""


class KeyMatchError(CheckpointError):
    """The checkpoint does not fit the model."""


class PrecisionError(CheckpointError, ValueError):
    """Values cannot be cast or quantized: they overflow, or are not finite."""


class BudgetError(CheckpointError, ValueError):
    """``shrink_`` cannot meet a budget. ``nearest`` is the least size in bytes, or error, that it can."""

    def __init__(self, message: str, nearest: float = 0) -> None:
        super().__init__(message)
        self.nearest = nearest


class ExportError(CheckpointError):
    """The target cannot take the model, or the artifact does not compute what eager does."""


class TorchstowWarning(UserWarning):
    """Base of every warning of ours."""


class PrecisionWarning(TorchstowWarning):
    """A cast rounded values, or turned small ones into zero."""


class MissingFileError(CheckpointError, FileNotFoundError):
    """There is nothing at the path."""


Refusal = TypeVar("Refusal", bound=CheckpointError)


def truncated(detail: str) -> DamagedFileError:
    return DamagedFileError(f"The file is truncated: {detail}. {REFETCH}")


def damaged(detail: str) -> DamagedFileError:
    return DamagedFileError(f"The file is damaged: {detail}. {REFETCH}")


def about(name: str, error: Refusal) -> Refusal:
    """Begin a refusal with the name of its file, unless it has one already."""
    if not isinstance(error, MissingFileError) and not hasattr(error, "checkpoint"):
        error.args = (f"{masked(name)}: {error}",)
        vars(error)["checkpoint"] = name
    return error


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Every refusal in the block is :func:`about` this file. Of nested blocks, the innermost counts."""
    try:
        yield
    except CheckpointError as error:
        about(name, error)
        raise


def warn(message: str, category: type[TorchstowWarning] = TorchstowWarning) -> None:
    """Warn at the user's own line, however deep in the library the cause was found."""
    library, frame, level = os.path.dirname(__file__) + os.sep, currentframe(), 1
    while frame and (
        frame.f_code.co_filename.startswith(library) or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(masked(message), category, stacklevel=level)
