"""What Torchstow raises and warns. Every message names the cause and the remedy."""

from torchstow.text import listing as listing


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
