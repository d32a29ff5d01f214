"""What a wrapper tensor subclass needs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=torch.Tensor)

#: The operator behind ``Tensor.to``.
TO_COPY = torch.ops.aten._to_copy.default

#: A context in which subclasses' ``__torch_function__`` is not called.
plain_calls = torch._C.DisableTorchFunctionSubclass


def make_wrapper(
    cls: type[T], shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> T:
    """A tensor of type ``cls`` with metadata and no data of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)  # type: ignore[return-value]


def inference_like(tensor: torch.Tensor | None) -> AbstractContextManager[Any]:
    """A context in which new tensors are inference tensors exactly if ``tensor`` is one."""
    if tensor is None or tensor.is_inference() == torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(tensor.is_inference())


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that a call of an ATen operator writes into."""
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [value]
