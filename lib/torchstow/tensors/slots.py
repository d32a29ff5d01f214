"""The one inventory of the tensors that a module holds, and how to give them new contents."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchstow._torch.dtensors import is_dtensor, local
from torchstow.tensors.kinds import is_mapped, is_plain


class Slot(NamedTuple):
    """One place where a module registers a parameter or a buffer."""

    name: str
    module: nn.Module
    leaf: str

    def get(self) -> Tensor:
        return getattr(self.module, self.leaf)

    def put(self, tensor: Tensor) -> None:
        setattr(self.module, self.leaf, tensor)


class Held(NamedTuple):
    """A parameter or buffer and all its slots. A tied one has several."""

    tensor: Tensor
    slots: list[Slot]

    @property
    def name(self) -> str:
        return self.slots[0].name

    def put(self, tensor: Tensor) -> None:
        for slot in self.slots:
            slot.put(tensor)


def registered(model: nn.Module) -> dict[int, Held]:
    """Every parameter and buffer, by ``id``."""
    found: dict[int, Held] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for members in (module.named_parameters, module.named_buffers):
            for name, tensor in members(prefix, recurse=False, remove_duplicate=False):
                slot = Slot(name, module, name.rpartition(".")[2])
                found.setdefault(id(tensor), Held(tensor, [])).slots.append(slot)
    return found


@contextmanager
def replaced(tensors: Sequence[tuple[Held, Tensor]]) -> Iterator[None]:
    """For the block, each slot holds another tensor."""
    try:
        for held, tensor in tensors:
            held.put(tensor)
        yield
    finally:
        for held, _ in tensors:
            held.put(held.tensor)


def saved(model: nn.Module) -> list[Held]:
    """Every parameter and persistent buffer."""
    persistent = {id(value) for value in model.state_dict(keep_vars=True).values()}
    everything = registered(model).values()
    return [
        held for held in everything if isinstance(held.tensor, nn.Parameter) or id(held.tensor) in persistent
    ]


def unregistered(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Tensors in plain attributes, also inside containers and the model's own helper objects."""
    seen = set(registered(model)) | {id(module) for module in model.modules()}
    for prefix, module in model.named_modules():
        pending = [(f"{prefix}.{name}".lstrip("."), value, 0) for name, value in vars(module).items()]
        while pending:
            name, value, depth = pending.pop()
            if id(value) in seen or depth > 4:
                continue
            if isinstance(value, Tensor):
                seen.add(id(value))
                yield name, value
            elif contents := _contents(value):
                seen.add(id(value))
                pending += [(name, item, depth + 1) for item in contents]


def _contents(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, nn.Module | SimpleNamespace) or _is_users_object(value):
        return list(vars(value).values())
    return []


def _is_users_object(value: object) -> bool:
    # PyTorch's own helpers, such as FSDP's state, keep meta tensors on purpose.
    package = type(value).__module__.partition(".")[0]
    return package not in ("builtins", "torch", "torchstow") and isinstance(
        getattr(value, "__dict__", 0), dict
    )


def dressed_as(old: Tensor, value: Tensor) -> Tensor:
    """A new tensor object on ``value``'s memory, with the class, attributes and gradient flag of ``old``."""
    new = value.detach()
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad and getattr(value, "trainable", True))
        if is_plain(old) and is_plain(new):
            new.__class__ = type(old)
    if (is_plain(old) and is_plain(new)) or (is_dtensor(old) and is_dtensor(new)):
        vars(new).update(vars(old))
    return new


def has_room(old: Tensor, value: Tensor) -> bool:
    """Whether ``value`` can be copied into the memory that ``old`` has, without a change of dtype."""
    old, value = local(old), local(value)
    if not (is_plain(old) and is_plain(value)) or old.is_meta or old.is_quantized or is_mapped(old):
        return False
    repeats = any(step == 0 and size > 1 for size, step in zip(old.shape, old.stride(), strict=True))
    return (old.shape, old.dtype) == (value.shape, value.dtype) and not repeats


def copy_into(held: Held, value: Tensor) -> None:
    """Keep the tensor and its memory, as ``load_state_dict`` does. See :func:`has_room`."""
    with torch.inference_mode() if held.tensor.is_inference() else torch.no_grad():
        local(held.tensor).copy_(local(value))
    held.put(held.tensor)


def overwrite(held: Held, value: Tensor) -> None:
    """Put a tensor on ``value``'s memory. Where PyTorch allows, it stays the same object, so that
    optimizers, closures and lists that already refer to it see the new values too."""
    old = held.tensor
    if isinstance(old, nn.Parameter) and is_plain(old) and is_plain(value) and old.device == value.device:
        old.grad, gradient = None, old.grad
        old.data = value.detach()
        old.grad = None if gradient is None else gradient.to(value.dtype)
        held.put(old)
        return
    new = dressed_as(old, value)
    if old.is_meta or is_dtensor(old):
        with suppress(RuntimeError):  # something holds a weak reference or a view, as RNNs do
            torch.utils.swap_tensors(old, new)
            new = old
    held.put(new)
