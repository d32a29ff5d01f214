"""Building a module whose parameters are on meta while all else is real.

``with torch.device("meta")`` would also empty non-persistent buffers and plain tensor attributes, which
no checkpoint can refill, and break ``.item()``. So each parameter is moved to meta as it is registered,
before its initialiser has touched a page of it.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstow.models import slots

_thread = threading.local()


class _SkipInitialisers(TorchFunctionMode):
    """On meta these change nothing, but the first of them would import 100 MB of PyTorch's compiler."""

    _NAMES = frozenset(
        [
            "normal_",
            "uniform_",
            "kaiming_uniform_",
            "constant_",
            "fill_",
            "zero_",
            "erfinv_",
            "clamp_",
            "mul_",
            "div_",
            "add_",
            "sub_",
        ]
    )

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if getattr(func, "__name__", "") in self._NAMES and isinstance(target, Tensor):
            if target.is_meta:
                return target
            if any(isinstance(other, Tensor) and other.is_meta for other in args):
                raise RuntimeError("a real tensor needs a meta tensor's values")  # PyTorch would skip it
        return func(*args, **kwargs)


@dataclass
class _Stand:
    """The meta stand-in for one real storage, and for each parameter that views it."""

    number: int
    real: weakref.ref[torch.UntypedStorage]
    base: Tensor | None  # None where this storage is to stay real
    parameters: dict[int, tuple[weakref.ref[Tensor], Tensor]] = field(default_factory=dict)


class Skeleton:
    """One attempt at building. Storages are numbered in the order in which they are first registered, so
    a later attempt can be told to leave some of them real."""

    def __init__(self, real: Set[int] = frozenset()) -> None:
        self.real = real
        self._stands: list[_Stand] = []
        self._by_storage: dict[int, _Stand] = {}
        # What each slot was last given, before sharding put a DTensor there. A module's id is its key.
        self.unsharded: dict[tuple[int, str], Tensor] = {}

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        with _active(self), _SkipInitialisers():
            return build()

    def escaped(self) -> set[int]:
        """The storages that something still refers to, unaware that the module now has a stand-in."""
        for collect in (lambda: None, gc.collect):
            collect()
            alive = {s.number for s in self._stands if s.base is not None and s.real() is not None}
            if not alive:
                break
        return alive

    def numbers(self, tensors: list[Tensor]) -> set[int] | None:
        """The storages behind these meta tensors, or ``None`` if one was computed rather than registered."""
        known = {id(s.base.untyped_storage()): s.number for s in self._stands if s.base is not None}
        keys = [id(tensor.untyped_storage()) if slots.is_plain(tensor) else 0 for tensor in tensors]
        return {known[key] for key in keys} if all(key in known for key in keys) else None

    def stand_in(self, parameter: Tensor) -> Tensor:
        if not slots.is_plain(parameter) or parameter.is_meta or not parameter.numel():
            return parameter
        storage = parameter.untyped_storage()
        stand = self._by_storage.get(id(storage))
        if stand is None or stand.real() is not storage:
            number = len(self._stands)
            base = torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta")
            stand = _Stand(number, weakref.ref(storage), None if number in self.real else base)
            self._stands.append(stand)
            self._by_storage[id(storage)] = stand
        if stand.base is None:
            return parameter
        known = stand.parameters.get(id(parameter))
        if known is None or known[0]() is not parameter:
            view = stand.base.view(parameter.dtype).as_strided(
                parameter.shape, parameter.stride(), parameter.storage_offset()
            )
            known = weakref.ref(parameter), slots.dressed_as(parameter, view)
            stand.parameters[id(parameter)] = known
        return known[1]


@contextmanager
def _active(skeleton: Skeleton | None) -> Iterator[None]:
    outer, _thread.skeleton = getattr(_thread, "skeleton", None), skeleton
    try:
        yield
    finally:
        _thread.skeleton = outer


@contextmanager
def suspended() -> Iterator[None]:
    """Register parameters as they are, even inside a constructor that is being built on meta."""
    with _active(None):
        yield


def _on_registration(module: nn.Module, name: str, parameter: Tensor) -> Tensor | None:
    skeleton = getattr(_thread, "skeleton", None)
    if skeleton is None:
        return None
    stand_in = skeleton.stand_in(parameter)
    if stand_in is not parameter:
        skeleton.unsharded[id(module), name] = stand_in
    return stand_in


# PyTorch keeps these hooks in one process-wide dict. Adding and removing ours around each build would
# break another thread that is iterating over it, so it stays, and is inert outside `Skeleton.build`.
nn.modules.module.register_module_parameter_registration_hook(_on_registration)  # type: ignore[arg-type]
