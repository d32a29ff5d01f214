"""Folders for the files that a tutorial writes."""

import tempfile
from pathlib import Path

# Holding the objects keeps the folders; each removes itself when the process ends.
_folders: list[tempfile.TemporaryDirectory[str]] = []


def scratch() -> Path:
    """Return a new, empty folder that is removed when Python exits."""
    _folders.append(tempfile.TemporaryDirectory(prefix="torchstow-", ignore_cleanup_errors=True))
    return Path(_folders[-1].name)


def clear() -> None:
    """Remove every scratch folder now. The site does so between tutorials."""
    while _folders:
        _folders.pop().cleanup()
