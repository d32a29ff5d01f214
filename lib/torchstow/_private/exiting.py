"""Running code as Python exits, while threads can still be given work."""

import concurrent.futures.thread  # noqa: F401  (its own handler must be registered first, to run later)
import threading
from collections.abc import Callable


def before_exit(function: Callable[[], None]) -> None:
    """By the time of ``atexit``, thread pools refuse work, and an upload needs them."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
