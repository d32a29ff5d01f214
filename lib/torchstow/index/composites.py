"""Tensors that are not just strides over a storage: taken apart, checked, and put together.

=========  =====================================================================================
kind       parts
=========  =====================================================================================
meta       strides
sparse     layout, then indices, values, is_coalesced; or compressed indices, indices, values
quantized  the integers, (scale, zero point) or (scales, zero points, axis)
nested     buffer, sizes, strides, offsets
jagged     values, offsets, lengths, the ragged dimension
storage    its elements, and whether it is typed
=========  =====================================================================================
"""

import math
import warnings
from functools import partial
from typing import Any

import torch

from torchstow._private import serialization as private
from torchstow.errors import damaged
from torchstow.index.dtypes import QUANTIZED
from torchstow.index.nodes import Composite, geometry
from torchstow.views.tensors import storage_bytes

# PyTorch means to remove TypedStorage.
STORAGES = (torch.UntypedStorage, getattr(torch.storage, "TypedStorage", torch.UntypedStorage))


def take_apart(tensor: Any) -> Composite | None:
    """A live tensor or storage as a composite of live tensors; None if it is of no kind above."""
    if isinstance(tensor, STORAGES):
        typed, dtype = not isinstance(tensor, torch.UntypedStorage), getattr(tensor, "dtype", torch.uint8)
        data = storage_bytes(private.untyped_storage(tensor)).view(QUANTIZED.get(dtype, (dtype,))[0])
        return Composite("storage", dtype, tuple(data.shape), (data, typed))
    if tensor.layout is torch.jagged:
        parts = (tensor.values().detach(), tensor.offsets(), tensor.lengths(), private.ragged_dim(tensor))
        return Composite("jagged", tensor.dtype, tuple(parts[0].shape), parts)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    tensor = tensor.detach()
    if tensor.is_nested:
        return Composite("nested", tensor.dtype, (tensor.numel(),), private.nested_parts(tensor))
    dtype, shape, layout = tensor.dtype, tuple(tensor.shape), tensor.layout
    if layout is torch.sparse_coo:
        return Composite("sparse", dtype, shape, (layout, *private.coo_parts(tensor), tensor.is_coalesced()))
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
        return Composite("sparse", dtype, shape, (layout, *indices, tensor.values()))
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
        return Composite("sparse", dtype, shape, (layout, *indices, tensor.values()))
    if tensor.is_meta:
        return Composite("meta", dtype, shape, (tensor.stride(),))
    if tensor.is_quantized:
        integer, per_byte = QUANTIZED[dtype]
        data = storage_bytes(tensor.untyped_storage()).view(integer)
        if per_byte == 1:
            data = data.as_strided(shape, tensor.stride(), tensor.storage_offset())
        elif tensor.storage_offset() or not tensor.is_contiguous():
            return None
        if tensor.qscheme() == torch.per_tensor_affine:
            scaling: tuple[Any, ...] = (tensor.q_scale(), tensor.q_zero_point())
        else:
            scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
            scaling = (scales, zeros, tensor.q_per_channel_axis())
        return Composite("quantized", dtype, shape, (data, scaling))
    return None


def put_together(node: Composite, parts: tuple[Any, ...]) -> Any:
    """Build from loaded parts. Indices are checked: torch's kernels trust them."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # "in beta": said when the tensor was first made
            return _BUILDERS[node.kind](node, *parts)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        raise damaged(f"a {node.kind} tensor is inconsistent ({str(error)[:200]!r})") from error


def _meta(node: Composite, stride: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_strided(node.shape, stride, dtype=node.dtype, device="meta")


def _sparse(node: Composite, layout: torch.layout, *parts: Any) -> torch.Tensor:
    parts = tuple(part.detach() if isinstance(part, torch.Tensor) else part for part in parts)
    options = {"check_invariants": not parts[0].is_meta, "device": parts[0].device}
    indices = parts[: 1 if layout is torch.sparse_coo else 2]
    if any(part.nbytes > part.untyped_storage().nbytes() + (1 << 24) for part in indices):
        raise ValueError("its indices are far more than the file holds")
    if layout is torch.sparse_coo:
        where, values, coalesced = parts
        return torch.sparse_coo_tensor(where, values, node.shape, is_coalesced=coalesced, **options)
    compressed, plain, values = parts
    build: Any = partial(torch.sparse_compressed_tensor, size=node.shape, layout=layout, **options)
    try:
        return build(compressed, plain, values)
    except RuntimeError:
        # torch's check wants each row's indices in order, which its own matrix product doesn't give.
        build(compressed, _sorted_in_rows(compressed, plain), values)
        return build(compressed, plain, values, check_invariants=False)


def _sorted_in_rows(compressed: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(plain.shape[-1], dtype=compressed.dtype, device=plain.device)
    rows = torch.searchsorted(compressed.contiguous(), positions.expand_as(plain).contiguous(), right=True)
    plain, order = plain.sort(stable=True)
    return plain.gather(-1, rows.gather(-1, order).argsort(stable=True))


def _quantized(node: Composite, data: torch.Tensor, scaling: tuple[Any, ...]) -> torch.Tensor:
    if data.is_meta:  # torch has no quantized meta tensors
        return torch.empty(node.shape, dtype=data.dtype, device="meta")
    if len(scaling) == 3:
        scales, zeros, axis = scaling
        if not 0 <= axis < len(node.shape) or not scales.shape == zeros.shape == (node.shape[axis],):
            raise ValueError("its scales don't match its channels")
        if node.shape[axis] > scales.untyped_storage().nbytes():
            raise ValueError("its scales are more than the file holds")
        scaling = (scales.cpu(), zeros.cpu(), axis)
    tensor = private.empty_quantized(node.dtype, (0,), scaling).to(data.device)
    per_byte = QUANTIZED[node.dtype][1]
    if per_byte == 1:
        return tensor.set_(data.untyped_storage(), data.storage_offset(), data.shape, data.stride())
    if data.numel() * per_byte < math.prod(node.shape):
        raise ValueError("it is larger than its storage")
    # set_ doesn't know that these values are smaller than a byte, so fill a storage of torch's own.
    tensor = private.empty_quantized(node.dtype, node.shape, scaling)
    target = storage_bytes(tensor.untyped_storage())
    count = min(len(target), len(data))
    target.zero_()[:count] = data[:count]
    return tensor


def _nested(node: Composite, buffer: torch.Tensor, *layout: torch.Tensor) -> torch.Tensor:
    if buffer.is_meta:
        return buffer
    if any(part.dtype != torch.int64 or part.nbytes > part.untyped_storage().nbytes() for part in layout):
        raise ValueError("its layout is not a table of integers")
    for shape, stride, offset in zip(*(part.tolist() for part in layout), strict=True):
        if offset < 0 or offset + geometry(tuple(shape), tuple(stride))[2] > buffer.numel():
            raise ValueError("a component lies outside its buffer")
    if not buffer.is_contiguous():
        raise ValueError("its buffer has gaps")
    return private.nested_from_parts(buffer, *(part.cpu().contiguous() for part in layout)).detach()


def _jagged(node: Composite, values: torch.Tensor, offsets: torch.Tensor, lengths: Any, dim: int) -> Any:
    if not values.is_meta:
        if offsets.nbytes > offsets.untyped_storage().nbytes():
            raise ValueError("its offsets are more than the file holds")
        sizes = offsets.diff() if lengths is None else lengths
        if (offsets < 0).any() or (sizes < 0).any() or (sizes > values.shape[dim - 1] - offsets[:-1]).any():
            raise ValueError("a component lies outside its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=dim).detach()


def _storage(node: Composite, data: torch.Tensor, typed: bool) -> Any:
    storage = data.untyped_storage()
    if storage.nbytes() != data.nbytes:
        start = data.storage_offset() * data.element_size()
        storage = storage[start : start + data.nbytes]
    return private.typed_storage(storage, node.dtype) if typed else storage


_BUILDERS: dict[str, Any] = {
    "meta": _meta,
    "sparse": _sparse,
    "quantized": _quantized,
    "nested": _nested,
    "jagged": _jagged,
    "storage": _storage,
}
