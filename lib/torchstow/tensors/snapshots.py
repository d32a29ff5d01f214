"""A view of a quantized weight is a float copy. It refuses writes, which could not reach the weight."""

from typing import Any

import torch
from torch import Tensor

from torchstow._torch import subclass

_COPY = "_torchstow_snapshot"
# These write into their first argument without counting it as a write.
_UNCOUNTED = frozenset(
    {"broadcast", "all_reduce", "reduce", "recv", "irecv", "scatter", "apply_", "map_", "map2_"}
)


def read_only(operation: str) -> RuntimeError:
    """The error for an operation that would change a quantized weight."""
    return RuntimeError(
        f"{operation} would write into a quantized weight, which is read-only. Change the float weight "
        f"(or .dequantize()), then quantize again. For a view that you can change, use .clone(). With PEFT, "
        f"import torchstow.hf first."
    )


def mark_copy(values: Tensor) -> Tensor:
    """Note on a float copy's storage that it stands for a weight, so that all views of it are known."""
    if type(values) is Tensor:  # and not a tracer's stand-in
        setattr(values.untyped_storage(), _COPY, True)
    return values


def guarded(result: Any) -> Any:
    """A call's result, with a :class:`Snapshot` for each view of a marked copy."""
    if type(result) in (tuple, list) and result and type(result[0]) is Tensor:
        return type(result)(map(guarded, result))
    if (
        type(result) is not Tensor
        or result.layout is not torch.strided
        or not subclass.has_own_storage(result)
    ):
        return result
    if not hasattr(storage := result.untyped_storage(), _COPY):
        return result
    with torch.inference_mode(False):  # an inference tensor doesn't count its writes
        alias = torch.empty(0, dtype=result.dtype, device=result.device)
        alias.set_(storage, result.storage_offset(), result.shape, result.stride())
        return subclass.as_class(alias, Snapshot)


class Snapshot(Tensor):
    """It is read like any tensor, and what is computed from it is an ordinary one."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given = [*args, *kwargs.values()]
        given += [item for each in given if type(each) in (list, tuple) for item in each]
        collective = name.endswith("_") or str(getattr(func, "__module__", "")).startswith(
            "torch.distributed"
        )
        if name in _UNCOUNTED and collective and isinstance(given[0], cls):
            raise read_only(name)
        with subclass.plain_calls():
            counts = [(each, subclass.write_count(each)) for each in given if isinstance(each, cls)]
            result = func(*args, **kwargs)
            if any(subclass.write_count(each) != count for each, count in counts):
                raise read_only(name)
            if func in (Tensor.numpy, Tensor.__array__):
                result.flags.writeable = False
            return guarded(result)

    def plain(self) -> Tensor:
        with subclass.plain_calls():
            return self.detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain()
