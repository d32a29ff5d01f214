"""Building a module whose parameters are on meta while all else is real.

``with torch.device("meta")`` would also empty non-persistent buffers and plain tensor attributes, which
no checkpoint can refill, and break ``.item()``. So each parameter is moved to meta as it is registered,
before its initialiser has touched a page of it.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstow._torch.dtensors import is_dtensor
from torchstow.tensors import slots
from torchstow.tensors.kinds import has_storage, identity, is_plain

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
class _Twin:
    """The meta twin of one real storage, and of each parameter that views it."""

    number: int
    real: weakref.ref[torch.UntypedStorage]
    base: Tensor | None  # None where this storage is to stay real
    parameters: dict[int, tuple[weakref.ref[Tensor], Tensor]] = field(default_factory=dict)


class MetaBuild:
    """One attempt at building. Storages are numbered in the order in which they are first registered, so
    a later attempt can be told to leave some of them real."""

    def __init__(self, real: Set[int] = frozenset()) -> None:
        self.real = real
        self._twins: list[_Twin] = []
        self._by_storage: dict[int, _Twin] = {}
        self._devices: dict[int, torch.device] = {}  # by the id of a meta storage
        # What each slot was last given, before sharding put a DTensor there. A module's id is its key.
        self._given: dict[tuple[int, str], Tensor] = {}

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        with _interception, _active(self), _SkipInitialisers() as mode:
            model = build()
        if mode.failure is not None:  # the module may now differ from one that was built with values
            raise mode.failure
        return model

    def device_of(self, tensor: Tensor) -> torch.device | None:
        """Where the constructor made the parameter that this stands for."""
        return self._devices.get(id(tensor.untyped_storage())) if is_plain(tensor) else None

    def needs_values(self, model: nn.Module, filled: Set[int]) -> set[int] | None:
        """The storages to leave real next time, given the ids of the tensors that the checkpoint fills.

        None if some meta tensor was computed rather than registered, so that all must be real.
        """
        held = slots.registered(model)
        tensors = [*left_on_meta(model, filled).values(), *_aliased(model, filled)]
        for i, tensor in enumerate(tensors):
            if is_dtensor(tensor) and id(tensor) in held:  # only what it was sharded from need be real
                slot = held[id(tensor)].slots[0]
                tensors[i] = self._given.get((id(slot.module), slot.leaf), tensor)
        known = {id(s.base.untyped_storage()): s.number for s in self._twins if s.base is not None}
        keys = [id(tensor.untyped_storage()) if is_plain(tensor) else 0 for tensor in tensors]
        return {known[key] for key in keys} | self._escaped() if all(key in known for key in keys) else None

    def _escaped(self) -> set[int]:
        """The storages that something still refers to, unaware that the module now has a meta tensor."""
        if any(s.base is not None and s.real() is not None for s in self._twins):
            gc.collect()
        return {s.number for s in self._twins if s.base is not None and s.real() is not None}

    def on_meta(self, module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        """What to register in place of a parameter. Those that share a storage share one on meta."""
        if not has_storage(parameter) or parameter.is_meta or not parameter.numel():
            return parameter
        storage = parameter.untyped_storage()
        twin = self._by_storage.get(id(storage))
        if twin is None or twin.real() is not storage:
            number = len(self._twins)
            base = torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta")
            twin = _Twin(number, weakref.ref(storage), None if number in self.real else base)
            self._twins.append(twin)
            if twin.base is not None:
                self._devices[id(base.untyped_storage())] = parameter.device
            self._by_storage[id(storage)] = twin
        if twin.base is None:
            return parameter
        known = twin.parameters.get(id(parameter))
        if known is None or known[0]() is not parameter:
            view = twin.base.view(parameter.dtype).as_strided(
                parameter.shape, parameter.stride(), parameter.storage_offset()
            )
            known = weakref.ref(parameter), slots.dressed_as(parameter, view)
            twin.parameters[id(parameter)] = known
        self._given[id(module), name] = known[1]
        return known[1]


def left_on_meta(model: nn.Module, filled: Set[int]) -> dict[str, Tensor]:
    """By name, the module's meta tensors whose ids are not among ``filled``."""
    registered = [(held.name, held.tensor) for held in slots.registered(model).values()]
    return {
        name: t for name, t in (*registered, *slots.unregistered(model)) if t.is_meta and id(t) not in filled
    }


def _aliased(model: nn.Module, filled: Set[int]) -> list[Tensor]:
    """Meta tensors that are filled, but are different views of one storage, as only real memory can stay."""
    tensors = [held.tensor for held in slots.registered(model).values()]
    tensors = [t for t in tensors if t.is_meta and has_storage(t) and t.numel() and id(t) in filled]
    views: dict[int, set[object]] = {}
    for tensor in tensors:
        views.setdefault(id(tensor.untyped_storage()), set()).add(identity(tensor))
    return [tensor for tensor in tensors if len(views[id(tensor.untyped_storage())]) > 1]


@contextmanager
def _active(attempt: MetaBuild | None) -> Iterator[None]:
    outer, _thread.attempt = getattr(_thread, "attempt", None), attempt
    try:
        yield
    finally:
        _thread.attempt = outer


def suspended() -> AbstractContextManager[None]:
    """Register parameters as they are, even inside a constructor that is being built on meta."""
    return _active(None)


class _Interception:
    """Wraps ``Module.register_parameter`` while any thread is building, and changes it only for that thread.

    PyTorch has a hook for this, but adding or removing one breaks a thread that is running the others.
    """

    def __init__(self) -> None:
        self._lock, self._builds = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._builds:
                self._original = nn.Module.register_parameter
                nn.Module.register_parameter = _intercepting(self._original)  # type: ignore[method-assign]
            self._builds += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._builds -= 1
            if not self._builds:
                nn.Module.register_parameter = self._original  # type: ignore[method-assign]


def _intercepting(register: Callable[..., None]) -> Any:
    def register_parameter(module: nn.Module, name: str, param: Any) -> None:
        attempt = getattr(_thread, "attempt", None)
        if attempt is not None and isinstance(param, nn.Parameter):
            param = attempt.on_meta(module, name, param)
        register(module, name, param)

    return register_parameter


_interception = _Interception()
