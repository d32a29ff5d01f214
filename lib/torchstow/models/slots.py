"""Finding the tensors that a module holds, and putting others in their place."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchstow.quant.tensor import IntxTensor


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
            seen.add(id(value))
            if isinstance(value, Tensor):
                yield name, value
            else:
                pending += [(name, item, depth + 1) for item in _contents(value)]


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


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense tensor that holds its own data."""
    return (
        not nn.parameter.is_lazy(tensor)
        and not hasattr(tensor, "__tensor_flatten__")
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def place(tensor: Tensor) -> object:
    """Equal for two tensors that show the same memory in the same way."""
    if isinstance(tensor, IntxTensor):
        return place(tensor.codes), place(tensor.scales), tensor.shape
    if not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal, counting NaN as equal to NaN."""
    if place(first) == place(second):
        return True
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def dressed_as(old: Tensor, value: Tensor) -> Tensor:
    """A new tensor object on ``value``'s memory, with the class, attributes and gradient flag of ``old``."""
    new = value.detach()
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad and not isinstance(value, IntxTensor))
        if is_plain(old) and is_plain(new):
            new.__class__ = type(old)
    if is_plain(old) and is_plain(new):
        vars(new).update(vars(old))
    return new


def overwrite(held: Held, value: Tensor) -> None:
    """Give a tensor new contents. Where PyTorch allows, it stays the same object, so that optimizers,
    closures and lists that already refer to it see them too."""
    old = held.tensor
    if isinstance(old, nn.Parameter) and is_plain(old) and is_plain(value) and old.device == value.device:
        old.grad, gradient = None, old.grad
        old.data = value.detach()
        old.grad = None if gradient is None else gradient.to(value.dtype)
        held.put(old)
        return
    new = dressed_as(old, value)
    if old.is_meta:
        try:
            torch.utils.swap_tensors(old, new)
            new = old
        except RuntimeError:  # something holds a weak reference or a view, as RNNs do
            pass
    held.put(new)
