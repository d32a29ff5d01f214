"""``diff``: two checkpoints side by side, one pair of tensors at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchstow.checkpoint.inspecting import short_text
from torchstow.checkpoint.loading import check_headers, decode, is_weight, open_checkpoint
from torchstow.checkpoint.subtree import Key, pick
from torchstow.formats.opening import File, naming
from torchstow.formats.writing import Meter
from torchstow.index.dtypes import SAFETENSORS, short_name
from torchstow.index.live import materialize, read_tensor
from torchstow.index.nodes import Index, Stored
from torchstow.quant import stored
from torchstow.views.trees import collect, dotted, walk

_PIECE = 1 << 20
_NUMBERS = {*SAFETENSORS.values(), torch.complex32, torch.complex128} - {torch.float4_e2m1fn_x2}


@dataclass(frozen=True)
class Difference:
    """One way in which two checkpoints differ.

    Attributes:
        name: The keys, joined by dots.
        kind: ``"removed"`` (only in the first), ``"added"``, ``"shape"``, ``"dtype"`` or ``"value"``.
        detail: The same in words.
        largest: For tensors' values, the largest absolute difference; None if it is not finite.
    """

    name: str
    kind: str
    detail: str
    largest: float | None = None


def diff(
    first: File,
    second: File,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore_dtype: bool = False,
    keys: tuple[Key | None, Key | None] = (None, None),
    progress: Meter | None = None,
) -> list[Difference]:
    """Compare two checkpoints' keys, shapes, dtypes and values, whatever their formats.

    Quantized weights are compared by the values that they stand for. NaN equals NaN.

    Args:
        first: Whatever :func:`load` takes.
        second: The same.
        rtol: Values agree if they are within ``atol + rtol * abs(first)`` of each other.
        atol: See ``rtol``.
        ignore_dtype: Compare only the values of tensors whose dtype or quantization differs.
        keys: The part of each checkpoint to compare, as for :func:`convert`.
        progress: Called once with the total number of bytes; returns a function to call with each step.

    Returns:
        A :class:`Difference` for each; an empty list if they agree.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"Tolerances must be zero or more, not rtol={rtol} and atol={atol}.")
    with open_checkpoint(first) as one, open_checkpoint(second) as two:
        old, new = _leaves(one, keys[0]), _leaves(two, keys[1])
        found = [Difference(name, "removed", "only in the first") for name in old if name not in new]
        found += [Difference(name, "added", "only in the second") for name in new if name not in old]
        sizes = {
            name: sum(part.view.span for part in collect(old[name], Stored)) for name in old if name in new
        }
        advance = progress(sum(sizes.values())) if progress else lambda count: None
        for name, size in sizes.items():
            a, b = old[name], new[name]
            if is_weight(a) and is_weight(b):
                pair = _Side(one, a), _Side(two, b)
                found += [
                    d for d in _compare(name, *pair, rtol, atol) if d.kind != "dtype" or not ignore_dtype
                ]
            elif is_weight(a) or is_weight(b) or not _same(a, b):
                texts = ["a tensor" if is_weight(value) else short_text(value) for value in (a, b)]
                found.append(Difference(name, "value", " against ".join(texts)))
            advance(size)
        return found


def _leaves(index: Index, key: Key | None) -> dict[str, Any]:
    check_headers(index)
    leaves: dict[str, Any] = {}
    with naming(index.name):
        for path, node in walk(pick(index.tree, key), is_weight):
            name = dotted(path)
            leaves[name if name not in leaves else repr(list(path))] = node
    return leaves


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray | np.generic) or isinstance(b, np.ndarray | np.generic):
        inexact = all(np.asarray(value).dtype.kind in "fc" for value in (a, b))
        return bool(np.array_equal(a, b, equal_nan=inexact))
    return bool(a == b) or (isinstance(a, float) and isinstance(b, float) and math.isnan(a) and math.isnan(b))


class _Side:
    """One tensor, read and checked, as dense values."""

    def __init__(self, index: Index, node: Any) -> None:
        with naming(index.name):
            tensor = (
                read_tensor(node) if type(node) is Stored else materialize(node, mmap=False, leave=decode)
            )
        self.sizes: Any = getattr(node, "shape", None)
        if stored.is_encoded(node):
            self.dtype, self.sizes = (
                f"{short_name(tensor.dtype)} ({stored.describe(node)})",
                tuple(tensor.shape),
            )
            tensor = tensor.dequantize()
        else:
            kind = getattr(node, "kind", None)
            self.dtype = short_name(node.dtype) + (f" ({kind})" if kind else "")
            if kind == "storage":
                tensor = read_tensor(node.parts[0])
            elif kind in ("nested", "jagged"):
                self.sizes = [list(part.shape) for part in tensor.unbind()]
                tensor = torch.cat([part.flatten() for part in tensor.unbind()] or [torch.empty(0)])
            elif kind == "quantized":
                tensor = tensor.dequantize()
        self.values: torch.Tensor = tensor.detach()


def _pieces(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if a.layout is not torch.strided and b.layout is not torch.strided:
        a, b = (t.to_sparse_coo().coalesce() for t in (a, b))
        if a.sparse_dim() == b.sparse_dim():  # their values wherever either has one, not all the zeros
            where = torch.cat([a.indices(), b.indices()], dim=1)
            spread = (
                torch.cat([a.values(), torch.zeros_like(b.values())]),
                torch.cat([torch.zeros_like(a.values()), b.values()]),
            )
            a, b = (
                torch.sparse_coo_tensor(where, v, (*a.shape,), check_invariants=False).coalesce().values()
                for v in spread
            )
    a, b = a.to_dense(), b.to_dense()
    for dim in range(a.ndim):
        if a.stride(dim) == b.stride(dim) == 0 and a.shape[dim]:
            a, b = a.narrow(dim, 0, 1), b.narrow(dim, 0, 1)
    return zip(a.reshape(-1).split(_PIECE), b.reshape(-1).split(_PIECE), strict=True)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _compare(name: str, a: _Side, b: _Side, rtol: float, atol: float) -> Iterator[Difference]:
    if a.sizes != b.sizes:
        yield Difference(name, "shape", f"{list(a.sizes)} against {list(b.sizes)}")
        return
    if a.dtype != b.dtype:
        yield Difference(name, "dtype", f"{a.dtype} against {b.dtype}")
    if a.values.is_meta or b.values.is_meta:
        if a.values.is_meta != b.values.is_meta:
            yield Difference(name, "value", "only one has values")
        return
    count, total, largest = 0, 0, 0.0
    for x, y in _pieces(a.values, b.values):
        total += len(x)
        if not len(x) or (x.dtype == y.dtype and torch.equal(_bytes(x), _bytes(y))):
            continue
        if not {x.dtype, y.dtype} <= _NUMBERS:
            yield Difference(name, "value", "the bytes differ")
            return
        wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
        p, q = x.to(wide), y.to(wide)
        apart = ~torch.isclose(q, p, rtol, atol, equal_nan=True)
        if x.dtype == y.dtype and x.dtype in (torch.int64, torch.uint64) and not (rtol or atol):
            apart = x.view(torch.int64) != y.view(torch.int64)  # float64 can't tell large ones apart
        if apart.any():
            count += int(apart.sum())
            largest = max(largest, float((p - q)[apart].abs().nan_to_num(math.inf, math.inf).max()))
    if count:
        detail = f"{count:,} of {total:,} values differ, by at most {largest:.3g}"
        yield Difference(name, "value", detail, largest if math.isfinite(largest) else None)
