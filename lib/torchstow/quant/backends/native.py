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

LIBRARY_NAME = "libtorchstow_kernels" + (".dll" if sys.platform == "win32" else ".so")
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


def _bind(library: ctypes.CDLL) -> None:
    """Hand the kernels PyTorch's C functions, with which they register themselves. See kernels/shim.h."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    beside_torch = Path(torch.__file__).parent / "lib" / name
    libtorch = ctypes.CDLL(str(beside_torch) if beside_torch.exists() else name)
    c_runtime = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    def find(function: bytes) -> int | None:
        return ctypes.cast(getattr(libtorch, function.decode(), None), ctypes.c_void_p).value  # type: ignore[arg-type]

    library.torchstow_bind.restype = ctypes.c_char_p
    if failed := library.torchstow_bind(find, c_runtime.free):
        raise OSError(f"PyTorch {torch.__version__} has no working {failed.decode()}")


@functools.cache
def load() -> ctypes.CDLL | OSError:
    """Load the kernels, which then serve the ops on the CPU. If that can't be done, return the reason."""
    try:
        library = ctypes.CDLL(str(library_file()))
        _bind(library)
    except OSError as error:
        return error
    library.torchstow_use_path.restype = ctypes.c_bool
    library.torchstow_current_path.restype = library.torchstow_available_path.restype = ctypes.c_char_p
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
