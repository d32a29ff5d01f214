"""Noticing that a model has changed. PyTorch has no public view of its hooks, or of writes to a tensor."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from torchstow._torch.subclass import plain_calls

_GLANCE = 32  # a glance takes in one tensor of so many
_SAMPLES = 16  # values of each tensor that are compared
_version = operator.attrgetter("_version")  # which every in-place operation raises
_contents = operator.attrgetter("_cdata")  # which `torch.utils.swap_tensors` exchanges


def _hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    everywhere = torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks, *everywhere


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before and after a module's ``forward``, those for all modules included."""
    return [hook for table in _hook_tables(module) for hook in table.values()]


def _plain_parts(tensor: Tensor) -> list[Tensor]:
    """A tensor, or those that it wraps."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for each in inner if isinstance(each, Tensor) for part in _plain_parts(each)]


def _has_values(member: Any) -> bool:
    return member is not None and not (isinstance(member, Tensor) and member.is_meta)


class _Marks:
    """What can be compared without reading a value. The lists are kept ready, so that no loop is in Python.

    Writes are looked for in every tensor. Replacements and moves are looked for in every ``stride``-th.
    """

    def __init__(self, places: list[tuple[Any, str]], hooks: list[dict[int, Any]], stride: int) -> None:
        tensors = [table[name] for table, name in places if isinstance(table[name], Tensor)]
        self._hooks, self._versioned = hooks, [tensor for tensor in tensors if not tensor.is_inference()]
        places = [place for place in places if isinstance(place[0][place[1]], Tensor) or stride == 1][
            ::stride
        ]
        self._tables, self._names = [table for table, _ in places], [name for _, name in places]
        self._members, self._tensors = [table[name] for table, name in places], tensors[::stride]
        self._on_cpu = [part for tensor in self._tensors for part in _plain_parts(tensor) if part.is_cpu]
        self._hooks_ever_added, self.first = RemovableHandle.next_id, self._now()

    def _now(self) -> list[Any]:
        return [
            list(map(id, map(dict.get, self._tables, self._names))),  # `_members` keeps these ids taken
            list(map(len, self._hooks)),
            list(map(_version, self._versioned)),
            list(map(_contents, self._tensors)),
            list(map(Tensor.data_ptr, self._on_cpu)),  # which `share_memory_` moves
        ]

    def hold(self) -> bool:
        try:
            with plain_calls():
                return RemovableHandle.next_id == self._hooks_ever_added and self._now() == self.first
        except RuntimeError:  # a tensor was swapped for one that has no version
            return False


class Watcher:
    """Tells whether a model's modules, hooks, parameters and persistent buffers are as they last were."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._state: list[Any] = []

    def changed(self) -> bool:
        """Whether the model differs from what the last call saw. This is the slowest check of the three."""
        modules = list(self._model.modules())
        hooks = [table for module in modules for table in _hook_tables(module) if table]
        with plain_calls():
            places: list[tuple[Any, str]] = [
                (table, name)
                for module in modules
                for table in (module._modules, module._parameters, module._buffers)
                for name, member in table.items()
                # Rotary frequencies and offloaded weights are replaced as the model runs.
                if name not in module._non_persistent_buffers_set and _has_values(member)
            ]
            self._all, self._some = _Marks(places, hooks, 1), _Marks(places, hooks, _GLANCE)
            # A write through `.data`, or to a tensor made in inference mode, shows only in the values.
            values = [
                part.detach().reshape(-1)[:: part.numel() // _SAMPLES | 1].tolist()
                for table, name in places
                if isinstance(table[name], Tensor)
                for part in _plain_parts(table[name])
            ]
        forwards = [vars(module).get("forward") for module in modules]
        before, self._state = self._state, [self._all.first, list(map(list, hooks)), forwards, values]
        return self._state != before

    def may_have_changed(self) -> bool:
        """Whether there is a reason to call :meth:`changed`. It reads no values."""
        return not self._all.hold()

    def may_have_changed_at_a_glance(self) -> bool:
        """Quicker still. It sees new hooks, in-place writes, and what is done to the whole model."""
        return not self._some.hold()
