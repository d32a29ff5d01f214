"""The files that tutorials read, and folders for those that they write."""

import tempfile
from pathlib import Path

# Holding the objects keeps the folders; each removes itself when the process ends.
_folders: dict[object, tempfile.TemporaryDirectory[str]] = {}


def scratch(name: str | None = None) -> Path:
    """Return a folder that is removed when Python exits.

    Without a name it is new and empty. With one it is the same folder each time, so that running a cell
    again loses no file.

    >>> lab.scratch("mine") == lab.scratch("mine") != lab.scratch() != lab.scratch()
    True
    """
    key = name or object()
    if key not in _folders:
        _folders[key] = tempfile.TemporaryDirectory(prefix="torchstow-", ignore_cleanup_errors=True)
    return Path(_folders[key].name)


def clear() -> None:
    """Remove every scratch folder now. The site does so between tutorials."""
    while _folders:
        _folders.popitem()[1].cleanup()


def old_file(name: str) -> Path:
    """Return the path of a small file that torch 1.4.0 wrote.

    The names are ``state_dict.pt``, and ``affine``, ``div``, ``full`` and ``linspace`` followed by
    ``.torchscript.pt``.
    """
    files = {path.name: path for path in Path(__file__).with_name("torch-1.4").iterdir()}
    if name not in files:
        raise ValueError(f"There is no old file called {name!r}. Choose from {sorted(files)}.")
    return files[name]
