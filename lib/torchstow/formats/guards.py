"""What every parser runs inside."""

import gc
import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from torchstow.errors import CheckpointError, damaged, naming, truncated
from torchstow.formats.pickle.unpickler import IncompleteError
from torchstow.tensors.trees import too_deep

# How a parser fails on a header that is not shaped as it should be.
_MALFORMED = (
    *(pickle.UnpicklingError, struct.error, EOFError, ArithmeticError, AttributeError, LookupError),
    *(TypeError, ValueError, RuntimeError, BufferError),
)


@contextmanager
def parsing() -> Iterator[None]:
    """Make every failure to parse a :class:`CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except IncompleteError:
        raise truncated("it ends in the middle of a pickle") from None
    except RecursionError:
        raise too_deep() from None
    except _MALFORMED as error:
        raise damaged(f"its header is malformed ({type(error).__name__}: {str(error)[:200]!r})") from error


@contextmanager
def reading(name: str) -> Iterator[None]:
    """The same, and each refusal begins with the file's name."""
    with naming(name), parsing():
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """A header makes many objects and no garbage. Scanning them again and again can double the time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
