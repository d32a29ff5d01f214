"""How two saved tensors differ, found a piece at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchstow.checkpoint.reader import Reader
from torchstow.index.dtypes import SAFETENSORS, short_name
from torchstow.index.live import materialize, read_tensor
from torchstow.index.nodes import Stored
from torchstow.quant import stored
from torchstow.quant.packing import row_slices
from torchstow.quant.tensor import IntxTensor

_PIECE = 1 << 20
_NUMBERS = {*SAFETENSORS.values(), torch.complex32, torch.complex128} - {torch.float4_e2m1fn_x2}


@dataclass(frozen=True)
class Difference:
    """One way in which two checkpoints differ.

    Attributes:
        name: The keys, joined by dots.
        kind: ``"removed"`` (only in the first), ``"added"``, ``"shape"``, ``"dtype"``, ``"value"``,
            or ``"class"`` for a subclass of dict, list or Tensor.
        detail: The same in words.
        largest: For tensors' values, the largest absolute difference; None if it is not finite.
    """

    name: str
    kind: str
    detail: str
    largest: float | None = None


class Side:
    """One tensor, read and checked. A quantized weight of ours stays packed."""

    def __init__(self, reader: Reader, node: Any) -> None:
        with reader.explaining():
            tensor = (
                read_tensor(node)
                if type(node) is Stored
                else materialize(node, mmap=False, leave=stored.decoded)
            )
        self.sizes: Any = getattr(node, "shape", None)
        if stored.is_encoded(node):
            self.dtype, self.sizes = (
                f"{short_name(tensor.dtype)} ({stored.describe(node)})",
                tuple(tensor.shape),
            )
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
    if packed := [t for t in (a, b) if isinstance(t, IntxTensor)]:
        a, b = (t if isinstance(t, IntxTensor) else t.to_dense() for t in (a, b))
        if a.ndim > 2:
            return (pair for i in range(len(a)) for pair in _pieces(a[i], b[i]))
        a, b = (a.T, b.T) if packed[0].transposed else (a, b)
        return ((a[rows].reshape(-1), b[rows].reshape(-1)) for rows in row_slices(len(a), a.shape[1], _PIECE))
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


def compare(name: str, a: Side, b: Side, rtol: float, atol: float) -> Iterator[Difference]:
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
