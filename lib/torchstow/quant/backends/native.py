"""Loads the compiled kernels, and chooses among their paths."""

import contextlib
import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from torchstow.errors import TorchstowWarning
from torchstow.text import listing

LIBRARY_NAME = "libtorchstow_kernels.so"
PATH_VARIABLE = "TORCHSTOW_KERNEL_PATH"


def library_file() -> Path:
    """Where the compiled kernels are. An editable install keeps them apart from the Python sources."""
    for folder in sys.modules["torchstow"].__path__:
        if (file := Path(folder, LIBRARY_NAME)).exists():
            return file
    with contextlib.suppress(metadata.PackageNotFoundError):
        if (
            file := Path(str(metadata.distribution("torchstow").locate_file("torchstow")), LIBRARY_NAME)
        ).exists():
            return file
    raise FileNotFoundError(f"this installation has no {LIBRARY_NAME}")


def torch_library(stem: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """One of PyTorch's own shared libraries."""
    name = stem + (".dylib" if sys.platform == "darwin" else ".so")
    beside_torch = Path(torch.__file__).parent / "lib" / name
    return ctypes.CDLL(str(beside_torch) if beside_torch.exists() else name, mode=mode)


@functools.cache
def load() -> ctypes.CDLL | OSError:
    """Load the kernels and let them define the ops. If that can't be done, return the reason."""
    try:
        file = library_file()
        # The kernels leave PyTorch's symbols undefined, and Python loaded those privately.
        torch_library("libtorch_cpu", ctypes.RTLD_GLOBAL)
        library = ctypes.CDLL(str(file), mode=ctypes.RTLD_GLOBAL)  # for compiled code that calls it directly
    except OSError as error:
        return error
    library.torchstow_register.restype = library.torchstow_use_path.restype = ctypes.c_bool
    library.torchstow_current_path.restype = library.torchstow_available_path.restype = ctypes.c_char_p
    if not library.torchstow_register():
        return OSError(f"PyTorch {torch.__version__} refused to register the ops of {file}")
    if (wanted := os.environ.get(PATH_VARIABLE)) and not library.torchstow_use_path(os.fsencode(wanted)):
        warnings.warn(
            f"{PATH_VARIABLE}={wanted!r} is ignored: this CPU's paths are {listing(_paths(library))}",
            TorchstowWarning,
            stacklevel=2,
        )
    return library


def available_paths() -> list[str]:
    """The native paths that this CPU can run, fastest first; none if the kernels did not load."""
    library = load()
    return [] if isinstance(library, OSError) else _paths(library)


def current_path() -> str:
    """The native path in use, or ``"reference"`` if the kernels did not load."""
    library = load()
    return "reference" if isinstance(library, OSError) else library.torchstow_current_path().decode()


@contextlib.contextmanager
def using_path(name: str) -> Iterator[None]:
    """Force a path, in every thread of the process, for tests and benchmarks."""
    library, before = load(), current_path()
    if isinstance(library, OSError):
        raise ValueError(f"the {name!r} path can't be used, as the native kernels did not load: {library}")
    if not library.torchstow_use_path(name.encode()):
        raise ValueError(f"this CPU has no {name!r} path; choose from {listing(available_paths())}")
    try:
        yield
    finally:
        library.torchstow_use_path(before.encode())


def _paths(library: ctypes.CDLL) -> list[str]:
    names: list[str] = []
    while name := library.torchstow_available_path(len(names)):
        names.append(name.decode())
    return names
