"""Copies of a model and of its inputs, so that tracing and checking leave the user's own alone."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstow._private import exporting
from torchstow.errors import ExportError
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing
from torchstow.views.compacting import compact


class Inputs(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[Any]:
        return exporting.leaves(tuple(self))

    def with_leaves(self, leaves: list[Any]) -> "Inputs":
        return Inputs(*exporting.unflatten(leaves, exporting.flatten(tuple(self))[1]))

    def fresh(self) -> "Inputs":
        """A copy that a model may write into. No tensor in it is a view, or another argument too."""
        return self.with_leaves(
            [
                leaf.detach().clone(memory_format=torch.contiguous_format)
                if isinstance(leaf, Tensor)
                else leaf
                for leaf in self.leaves()
            ]
        )

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(leaf.shape) for leaf in self.leaves() if isinstance(leaf, Tensor))


def held_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, under each of their names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}".lstrip("."), value


def check_tensors(model: nn.Module) -> None:
    """Refuse tensors that no artifact can hold as plain data."""
    tensors = dict(held_tensors(model))
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ExportError(f"{listing(empty)} are on the meta device, and have no values. Load the weights.")
    known = (Tensor, nn.Parameter, IntxTensor)
    if odd := {name: type(tensor) for name, tensor in tensors.items() if type(tensor) not in known}:
        kinds = listing(sorted({kind.__name__ for kind in odd.values()}))
        raise ExportError(
            f"{listing(odd)} are of the tensor subclass {kinds}, which an artifact could hold only as a "
            f"pickled class. Export a model of float or IntxTensor weights: load_model reads torchao's."
        )


def twin(model: nn.Module, stand_ins: Mapping[int, Tensor] | None = None) -> nn.Module:
    """A frozen copy in eval mode. It shares the parameters' memory, and has buffers of its own.

    With ``stand_ins`` (by the id of the tensor that each replaces) it is to be saved, and is compact too.
    """
    memo: dict[int, Any] = {}
    for _, tensor in held_tensors(model):
        if isinstance(tensor, IntxTensor):
            memo[id(tensor)] = tensor if stand_ins is None else stand_ins[id(tensor)]
    plain = {id(tensor): tensor for _, tensor in held_tensors(model) if id(tensor) not in memo}
    data = {key: tensor.detach() for key, tensor in plain.items()}
    for key, values in (data if stand_ins is None else compact(data)).items():
        is_parameter = isinstance(plain[key], nn.Parameter)
        memo[key] = nn.Parameter(values, requires_grad=False) if is_parameter else values.clone()
    try:
        return copy.deepcopy(model, memo).eval()
    except Exception as error:
        raise ExportError(
            f"Export works on a copy of the model, and copy.deepcopy failed: {error}. "
            f"Remove the attribute that cannot be copied, or give its class a __deepcopy__."
        ) from error


def plain_outputs(output: Any, left_out: list[str], name: str = "output") -> Any:
    """``output`` in dicts, tuples and lists alone, so that loading an artifact needs no class of the model's.

    Objects that are no container, such as a key-value cache, are named in ``left_out``.
    """

    def keeps(value: Any) -> bool:
        plain = Tensor | Mapping | tuple | list | int | float | torch.SymInt | torch.SymFloat | torch.SymBool
        return value is None or isinstance(value, plain) or dataclasses.is_dataclass(value)

    if not keeps(output):
        left_out.append(f"{name} ({type(output).__name__})")
        return None
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, Mapping):
        items = {key: plain_outputs(value, left_out, f"{name}[{key!r}]") for key, value in output.items()}
        return {key: value for key, value in items.items() if keeps(output[key])}
    if isinstance(output, tuple | list):
        values = [plain_outputs(value, left_out, f"{name}[{i}]") for i, value in enumerate(output)]
        return tuple(values) if isinstance(output, tuple) else values
    return output
