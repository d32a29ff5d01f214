"""Wrapping a method of another library, where that library has no extension point for the job."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


@functools.cache  # so that each is wrapped once
def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Make the method call ``wrapper(original, *args, **kwargs)``.

    Every wrapper passes the call straight on, unless it concerns a weight or a file of ours.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(method) if is_static else method)


def by_name(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """A call's arguments as keywords."""
    return dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs
