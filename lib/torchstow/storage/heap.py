"""Giving freed memory back to the system."""

import ctypes
import sys


def trim() -> None:
    """glibc keeps freed pages that lie between live ones, which can double a packed model's memory."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
