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

from torchstow.tensors.kinds import has_storage, is_plain
from torchstow.tensors.slots import Slot, dressed_as

_thread = threading.local()


class _SkipInitialisers(TorchFunctionMode):
    """On meta these change nothing, but the first of them would import 100 MB of PyTorch's compiler."""

    failure: Exception | None = None  # of a call on a meta tensor, even if the constructor caught it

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
        try:
            return func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if any(isinstance(each, Tensor) and each.is_meta for each in args):
                self.failure = error
            raise


@dataclass
class _Stand:
    """The meta stand-in for one real storage, and for each parameter that views it."""

    number: int
    real: weakref.ref[torch.UntypedStorage]
    base: Tensor | None  # None where this storage is to stay real
    parameters: dict[int, tuple[weakref.ref[Tensor], Tensor]] = field(default_factory=dict)


class MetaBuild:
    """One attempt at building. Storages are numbered in the order in which they are first registered, so
    a later attempt can be told to leave some of them real."""

    def __init__(self, real: Set[int] = frozenset()) -> None:
        self.real = real
        self._stands: list[_Stand] = []
        self._by_storage: dict[int, _Stand] = {}
        self._devices: dict[int, torch.device] = {}  # by the id of a stand-in's storage
        self._registrations = 0
        # What each slot was last given, before sharding put a DTensor there. A module's id is its key.
        self.given: dict[tuple[int, str], Tensor] = {}

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        with _active(self), _SkipInitialisers() as mode:
            model = build()
        if mode.failure is not None:  # the module may now differ from one that was built with values
            raise mode.failure
        return model

    @property
    def made_parameters(self) -> bool:
        """False if the function only handed over a module that existed before."""
        return self._registrations > 0

    def device_of(self, stand_in: Tensor) -> torch.device | None:
        """Where the constructor made the parameter that this stands for."""
        return self._devices.get(id(stand_in.untyped_storage())) if is_plain(stand_in) else None

    def unsharded(self, slot: Slot, sharded: Tensor) -> Tensor:
        """The stand-in that a DTensor was sharded from, so that it alone need be built again with values."""
        return self.given.get((id(slot.module), slot.leaf), sharded)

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
        keys = [id(tensor.untyped_storage()) if is_plain(tensor) else 0 for tensor in tensors]
        return {known[key] for key in keys} if all(key in known for key in keys) else None

    def stand_in(self, parameter: Tensor) -> Tensor:
        self._registrations += 1
        if not has_storage(parameter) or parameter.is_meta or not parameter.numel():
            return parameter
        storage = parameter.untyped_storage()
        stand = self._by_storage.get(id(storage))
        if stand is None or stand.real() is not storage:
            number = len(self._stands)
            base = torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta")
            stand = _Stand(number, weakref.ref(storage), None if number in self.real else base)
            self._stands.append(stand)
            if stand.base is not None:
                self._devices[id(base.untyped_storage())] = parameter.device
            self._by_storage[id(storage)] = stand
        if stand.base is None:
            return parameter
        known = stand.parameters.get(id(parameter))
        if known is None or known[0]() is not parameter:
            view = stand.base.view(parameter.dtype).as_strided(
                parameter.shape, parameter.stride(), parameter.storage_offset()
            )
            known = weakref.ref(parameter), dressed_as(parameter, view)
            stand.parameters[id(parameter)] = known
        return known[1]


@contextmanager
def _active(attempt: MetaBuild | None) -> Iterator[None]:
    outer, _thread.attempt = getattr(_thread, "attempt", None), attempt
    try:
        yield
    finally:
        _thread.attempt = outer


@contextmanager
def suspended() -> Iterator[None]:
    """Register parameters as they are, even inside a constructor that is being built on meta."""
    with _active(None):
        yield


def _on_registration(module: nn.Module, name: str, parameter: Tensor) -> Tensor | None:
    attempt = getattr(_thread, "attempt", None)
    if attempt is None:
        return None
    stand_in = attempt.stand_in(parameter)
    if stand_in is not parameter:
        attempt.given[id(module), name] = stand_in
    return stand_in


# PyTorch keeps these hooks in one process-wide dict. Adding and removing ours around each build would
# break another thread that is iterating over it, so it stays, and is inert outside `MetaBuild.build`.
nn.modules.module.register_module_parameter_registration_hook(_on_registration)  # type: ignore[arg-type]
