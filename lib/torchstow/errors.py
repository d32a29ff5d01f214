"""What Torchstow raises and warns. Every message names the cause and the remedy."""

from collections.abc import Iterable


class CheckpointError(Exception):
    """Base of every refusal of a file, a key match or an export."""


class DamagedFileError(CheckpointError):
    """The file is of a kind that we read, but is cut short, inconsistent or fails its checksum."""


class UnsupportedError(CheckpointError):
    """The file is not a checkpoint that we read, or the target format cannot hold a value."""


class KeyMatchError(CheckpointError):
    """The checkpoint does not fit the model."""


class PrecisionError(CheckpointError, ValueError):
    """Values cannot be cast or quantized: they overflow, or are not finite."""


class ExportError(CheckpointError):
    """The target cannot take the model, or the artifact does not compute what eager does."""


class TorchstowWarning(UserWarning):
    """Base of every warning of ours."""


class PrecisionWarning(TorchstowWarning):
    """A dtype override rounded the checkpoint's values."""


def listing(names: Iterable[object], most: int = 5) -> str:
    """Quote the first few names for a message. ``repr`` keeps a file's control characters inert.

    >>> listing("abcd", most=2)
    "'a', 'b' and 2 more"
    """
    names = list(names)
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
