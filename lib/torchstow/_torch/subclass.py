"""What a wrapper tensor subclass needs."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=torch.Tensor)

#: The operator behind ``Tensor.to``.
TO_COPY = torch.ops.aten._to_copy.default

#: The operator by which native code asks a wrapper for its layout.
LAYOUT = torch.ops.prim.layout.default

#: What ``F.grouped_mm`` calls, and the operator behind that.
GROUPED_MM_FUNCTION, GROUPED_MM = torch._grouped_mm, torch.ops.aten._grouped_mm.default

#: A context in which subclasses' ``__torch_function__`` is not called.
plain_calls = torch._C.DisableTorchFunctionSubclass


def as_class(tensor: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
    """Like ``as_subclass``, but the result is no view."""
    return torch.Tensor._make_subclass(cls, tensor)


def has_own_storage(tensor: torch.Tensor) -> bool:
    """False inside ``torch.func``'s transforms, whose tensors wrap others."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor, or a view of it, has been written to."""
    return tensor._version


def in_load_state_dict() -> bool:
    """Whether ``Module.load_state_dict`` is among this call's callers."""
    loading = torch.nn.Module._load_from_state_dict.__code__
    return any(frame.f_code is loading for frame, _ in traceback.walk_stack(None))


def called_from(package: str, word: str = "") -> bool:
    """Whether a function of ``package``, with ``word`` in its name, is among this call's callers."""
    return any(
        word in frame.f_code.co_name and f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.")
        for frame, _ in traceback.walk_stack(None)
    )


def make_wrapper(
    cls: type[T], shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> T:
    """A tensor of type ``cls`` with metadata and no data of its own.

    Its storage has a size and no address. Native code that asks for one to write to gets an error.
    TorchScript's writer asks only to read, and would crash. But first it asks for the layout, so that
    question goes to ``__torch_dispatch__``, which can refuse.
    """
    wrapper = torch.Tensor._make_wrapper_subclass(
        cls, shape, strides, dtype=dtype, device=device, dispatch_layout=True
    )
    if device.type != "meta":
        torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper  # type: ignore[return-value]


def inference_like(tensor: torch.Tensor | None) -> AbstractContextManager[Any]:
    """A context in which new tensors are inference tensors exactly if ``tensor`` is one."""
    if tensor is None or tensor.is_inference() == torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(tensor.is_inference())


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that a call of an ATen operator writes into."""
    if operator.namespace == "c10d" and operator._opname.endswith("_"):  # collectives don't declare it
        yield from args[0] if isinstance(args[0], list | tuple) else args[:1]
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [value]
