"""The files that tutorials read, and folders for those that they write."""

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


def old_file(name: str) -> Path:
    """Return the path of a small file that torch 1.4.0 wrote.

    The names are ``state_dict.pt``, and ``affine``, ``div``, ``full`` and ``linspace`` followed by
    ``.torchscript.pt``.
    """
    files = {path.name: path for path in Path(__file__).with_name("torch-1.4").iterdir()}
    if name not in files:
        raise ValueError(f"There is no old file called {name!r}. Choose from {sorted(files)}.")
    return files[name]
