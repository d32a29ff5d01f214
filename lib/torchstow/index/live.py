"""Between an index's tree and a tree of live tensors, in both directions."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from torchstow._torch import serialization as private
from torchstow._torch.serialization import set_lazy_signs
from torchstow.errors import DamagedFileError, UnsupportedError, damaged
from torchstow.index import limits
from torchstow.index.blocks import Block, MemoryBlock
from torchstow.index.nodes import PLAIN, QUANTIZED, Composite, Stored, Traits, geometry, with_traits
from torchstow.progress import Progress, silent
from torchstow.tensors.kinds import NO_STORAGE, has_storage, is_dense, storage_bytes
from torchstow.tensors.overlap import measure
from torchstow.tensors.snapshots import Snapshot
from torchstow.tensors.trees import Mapper

# Tensors that are not just strides over a storage: taken apart, checked, and put together.
#
# =========  =====================================================================================
# kind       parts
# =========  =====================================================================================
# meta       strides
# sparse     layout, then indices, values, is_coalesced; or compressed indices, indices, values
# quantized  the integers, (scale, zero point) or (scales, zero points, axis)
# nested     buffer, sizes, strides, offsets
# jagged     values, offsets, lengths, the ragged dimension
# storage    its elements, and whether it is typed
# =========  =====================================================================================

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


def settable(attributes: Any, cls: type) -> dict[str, Any]:
    """The attributes from a file that would shadow nothing on an instance of ``cls``."""
    if not isinstance(attributes, dict):
        return {}
    return {
        name: value
        for name, value in dict.items(attributes)
        if type(name) is str and not name.startswith("__") and not hasattr(cls, name)
    }


def materialize(
    tree: Any,
    *,
    device: torch.device | str = "cpu",
    mmap: bool = False,
    leave: Callable[[Any], Any] | None = None,
    on_map: Callable[[torch.Tensor], None] | None = None,
    progress: Progress = silent,
    ready: dict[Block, torch.Tensor] | None = None,
) -> Any:
    """Turn an index's tree into tensors that share storage as they did. What is copied is checked.

    ``ready`` has the bytes of blocks that were read already.
    """
    target = torch.device(device)
    mmap = mmap and target.type == "cpu"
    home = torch.device("cpu") if target.type in NO_STORAGE else target  # where storages are made
    first = ready or {}  # a tensor on each block's storage

    def dense(node: Stored) -> torch.Tensor:
        block = node.block
        if block not in first:
            mapped = block.map(node.dtype) if mmap else None
            if mapped is not None:
                first[block] = mapped
                if on_map:
                    on_map(mapped)
                return mapped.as_strided_(node.shape, node.stride, node.offset)
            if target.type == "meta":
                first[block] = torch.empty(block.nbytes, dtype=torch.uint8, device=target)
            else:
                data = block.read(0, block.nbytes)
                borrowed = type(block) is MemoryBlock or data.untyped_storage().nbytes() != data.nbytes
                first[block] = data.to(home, copy=borrowed)
                progress(block.nbytes)
        tensor = torch.empty(0, dtype=node.dtype, device=home)
        return tensor.set_(first[block].untyped_storage(), node.offset, node.shape, node.stride).to(target)

    def visit(node: Any) -> Any:
        if type(node) is Stored:
            tensor = dense(node)
        elif type(node) is Composite:
            tensor = put_together(node, mapper.map(node.parts))
        else:
            return node
        return tensor if node.traits is PLAIN else _dress(tensor, node.traits, mapper)

    mapper = Mapper(visit, leave)
    try:
        return mapper.map(tree)
    finally:
        # ``visit`` and the mapper refer to each other; don't leave the tensors to the cycle collector.
        first.clear()
        vars(mapper).clear()


def _dress(tensor: torch.Tensor, traits: Traits, mapper: Mapper) -> torch.Tensor:
    set_lazy_signs(tensor, conj=traits.conj and tensor.is_complex(), neg=traits.neg)
    trainable = traits.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
    tensor = nn.Parameter(tensor, trainable) if traits.parameter else tensor.requires_grad_(trainable)
    if traits.attributes:
        vars(tensor).update(mapper.map(settable(traits.attributes, nn.Parameter)))
    return tensor


def read_tensor(node: Stored) -> torch.Tensor:
    """One tensor's values, checked, reading only its own stretch of its block."""
    view = node.view
    data = node.block.read(view.start, view.start + view.span) if view.span else None
    if data is None:
        return torch.empty(node.shape, dtype=node.dtype, device="cpu")
    tensor = data.view(node.dtype).as_strided(node.shape, node.stride)
    set_lazy_signs(tensor, conj=node.traits.conj and tensor.is_complex(), neg=node.traits.neg)
    return tensor


class Describer(Mapper):
    """Turns live tensors into an index's nodes, without copying. Unknown subclasses stay as they are.

    ``expand`` may give a tree to describe in place of any other object.
    """

    def __init__(
        self, expand: Callable[[Any], Any] = lambda node: node, leave: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(self._describe, leave)
        self._expand = expand

    def once(self, tree: Any) -> Any:
        try:
            return self.map(tree)
        finally:
            vars(self).clear()  # it refers to itself; don't leave the tensors to the cycle collector

    def _describe(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor) and is_dense(node):
            if node.ndim > limits.MAX_DIMENSIONS:
                limits.check("A tensor's number of dimensions", node.ndim, limits.MAX_DIMENSIONS)
            if not (node.is_cpu or has_storage(node)):
                return with_traits(self.map(node.detach().cpu()), _traits(node))
            block = MemoryBlock(node.untyped_storage())
            stored = Stored(block, node.dtype, tuple(node.shape), node.stride(), int(node.storage_offset()))
            reach = measure(stored.shape, stored.stride)[0]
            if reach and (stored.offset + reach) * stored.dtype.itemsize > block.nbytes:
                return node  # its storage was freed, as FSDP does; the writer refuses it by name
            stored.traits = _traits(node)
            return stored
        if (expanded := self._expand(node)) is not node:
            return self.map(expanded)
        composite = take_apart(node) if isinstance(node, (torch.Tensor, *STORAGES)) else None
        if composite is None:
            return node
        if composite.kind == "sparse":
            _check_readable(composite)
        composite.parts = self.map(composite.parts)
        if composite.kind == "jagged":
            composite.traits = Traits(node.requires_grad, isinstance(node, nn.Parameter))
        elif composite.kind != "storage":
            composite.traits = _traits(node)
        return composite


def _check_readable(composite: Composite) -> None:
    try:
        put_together(composite, composite.parts)
    except DamagedFileError as error:
        raise UnsupportedError(
            f"A sparse tensor of shape {composite.shape} breaks torch's rules for its indices "
            f"({error.__cause__}), so it would not load. Build it with check_invariants=True."
        ) from None


def _traits(tensor: torch.Tensor) -> Traits:
    cls, conj, neg = type(tensor), tensor.is_conj(), tensor.is_neg()
    if cls is torch.Tensor and not (tensor.requires_grad or conj or neg or vars(tensor)):
        return PLAIN
    parameter = issubclass(cls, nn.Parameter)
    subclass = None if cls in (torch.Tensor, nn.Parameter, Snapshot) else cls
    return Traits(tensor.requires_grad, parameter, conj, neg, dict(vars(tensor)) or None, subclass)
