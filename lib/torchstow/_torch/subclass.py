"""What a wrapper tensor subclass needs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=torch.Tensor)

#: The operator behind ``Tensor.to``.
TO_COPY = torch.ops.aten._to_copy.default

#: What ``F.grouped_mm`` calls, and the operator behind that.
GROUPED_MM_FUNCTION, GROUPED_MM = torch._grouped_mm, torch.ops.aten._grouped_mm.default

#: What a recurrent layer's ``flatten_parameters`` calls on CUDA.
FLATTEN_RNN_WEIGHTS = torch._cudnn_rnn_flatten_weight

#: A context in which subclasses' ``__torch_function__`` is not called.
plain_calls = torch._C.DisableTorchFunctionSubclass

_ATEN = torch.library.Library("aten", "IMPL")


def as_class(tensor: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
    """Like ``as_subclass``, but the result is no view."""
    return torch.Tensor._make_subclass(cls, tensor)


def has_own_storage(tensor: torch.Tensor) -> bool:
    """False inside ``torch.func``'s transforms, whose tensors wrap others."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor, or a view of it, has been written to."""
    return tensor._version


def make_wrapper(
    cls: type[T], shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> T:
    """A tensor of type ``cls`` with metadata and no data of its own.

    Its storage has a size and no address. Native code that asks for one to write to gets an error. Code that
    only reads, such as TorchScript's writer, would crash on the CPU. So there the storage is a meta one,
    which such code refuses: a wrapper's storage becomes that when it is resized.
    """
    on_cpu = device.type == "cpu"
    wrapper = torch.Tensor._make_wrapper_subclass(  # type: ignore[call-arg]
        cls, shape, strides, dtype=dtype, device=device, storage_size=0 if on_cpu else None
    )
    if on_cpu:
        with plain_calls():
            wrapper.untyped_storage().resize_(wrapper.numel() * dtype.itemsize)
    if device.type != "meta":
        torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper  # type: ignore[return-value]


def refuse_as_data(cls: type[torch.Tensor], message: str) -> None:
    """Make ``plain_tensor.data = wrapper`` an error, for wrappers of type ``cls``.

    PyTorch would give the plain tensor the wrapper's empty storage, and crash on its next use. It tells a
    subclass nothing of the assignment. But first it asks an operator whether the two types go together, and
    this kernel for that operator is reached only when a subclass or a mode is involved.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def compatible(target: torch.Tensor, source: torch.Tensor) -> bool:
        if isinstance(source, cls) and not isinstance(target, cls):
            raise RuntimeError(message)
        return operator.decompose(target, source)

    _ATEN.impl(operator, compatible, "PythonTLSSnapshot")


def trace_only_inline(function: Callable[..., Any]) -> None:
    """Have ``torch.compile`` trace a function as a part of its caller's graph, and never by itself.

    Between two graphs, as in an LSTM, it would compile ``__torch_function__`` by itself. Its guards can't
    tell one attribute's getter from another's, so ``weight.device`` would then give the dtype.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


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
