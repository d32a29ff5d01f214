"""How a pickle describes each kind of tensor that is not simply dense, read into an index's nodes."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchstow.errors import damaged
from torchstow.formats.pickle.unpickler import Call, StorageRef, Unpickler
from torchstow.index.nodes import (
    PLAIN,
    QUANTIZED,
    Composite,
    Stored,
    Traits,
    geometry,
    is_tensor,
    with_traits,
)

Revive = Callable[[Any], Any]

_OLD_TENSOR = re.compile(
    r"torch\.(cuda\.)?(Double|Float|Half|Long|Int|Short|Char|Byte)Tensor"
    r"|torch\.nn\.parameter\.Parameter|torch\.autograd\.variable\.Variable"
)


def _expect(kind: Any, *values: Any) -> None:
    if not all(isinstance(value, kind) for value in values):
        raise damaged("a tensor's description is malformed")


def attributes_in(state: Any) -> Any:
    """A tensor's own attributes, or None. One whose class has slots is pickled with ``(dict, slots)``."""
    return (state[0] if type(state) is tuple else state) or None


def _flagged(tensor: Any, **changes: Any) -> Any:
    return with_traits(tensor, dataclasses.replace(tensor.traits, **changes))


def constant(tensor: torch.Tensor) -> Stored:
    return Stored.lazy(tensor.dtype, tensor.shape, lambda: tensor)


def bare_storage(storage: StorageRef) -> Composite:
    dtype = QUANTIZED.get(storage.dtype, (storage.dtype,))[0]
    data = Stored(storage.block, dtype, (storage.count,), (1,), storage.offset)
    return Composite("storage", storage.dtype, data.shape, (data, storage.typed))


def _parameter(_: Unpickler, revive: Revive, data: Any, grad: Any, hooks: Any, state: Any = None) -> Any:
    tensor = revive(data)
    if not is_tensor(tensor):
        return tensor  # a placeholder for a subclass
    return _flagged(tensor, parameter=True, requires_grad=bool(grad), attributes=attributes_in(revive(state)))


def _meta(_: Unpickler, revive: Revive, *args: Any) -> Composite:
    dtype, shape, stride, grad = map(revive, args)
    _expect(torch.dtype, dtype)
    shape, stride, _reach = geometry(tuple(shape), tuple(stride))
    dtype = QUANTIZED.get(dtype, (dtype,))[0]
    return Composite("meta", dtype, shape, (stride,), Traits(True) if grad else PLAIN)


def _sparse(_: Unpickler, revive: Revive, layout: Any, data: Any) -> Composite:
    layout, data = revive(layout), revive(data)
    values: Any
    shape: Any
    _expect(torch.layout, layout)
    if layout is torch.sparse_coo:
        indices, values, shape, coalesced = data if len(data) == 4 else (*data, None)
        _expect(Stored, indices, values)
        parts = (layout, indices, values, None if coalesced is None else bool(coalesced))
    else:
        compressed, plain, values, shape = data
        _expect(Stored, compressed, plain, values)
        parts = (layout, compressed, plain, values)
    shape = tuple(shape)
    _expect(int, *shape)  # and no more: a sparse tensor's sizes may multiply to anything
    return Composite(
        "sparse", values.dtype, shape, parts, Traits(True) if values.traits.requires_grad else PLAIN
    )


def _quantized(reader: Unpickler, revive: Revive, storage: Any, *args: Any) -> Composite:
    offset, shape, stride, (_scheme, *scaling), _grad, _hooks = map(revive, args)
    _expect(StorageRef, storage)
    shape, stride, reach = geometry(tuple(shape), tuple(stride))
    per_byte = QUANTIZED[storage.dtype][1]
    if per_byte == 1:
        data = reader.tensor(storage, offset, shape, stride)
    elif offset or reach != math.prod(shape) or reach > storage.count * per_byte:
        raise damaged("a quantized tensor lies outside its storage")
    else:
        data = reader.tensor(storage, 0, (storage.count,), (1,))
    if len(scaling) == 2:
        _expect(int | float, *scaling)
    else:
        scales, zeros, axis = scaling
        if type(scales) is list:  # torch 1.3 and 1.4
            _expect(int | float, *scales, *zeros)
            scales = constant(torch.tensor(scales, dtype=torch.float64, device="cpu"))
            zeros = constant(torch.tensor(zeros, device="cpu"))
        _expect(Stored, scales, zeros)
        _expect(int, axis)
        scaling = [scales, zeros, axis]
    return Composite("quantized", storage.dtype, shape, (data, tuple(scaling)))


def _nested(_: Unpickler, revive: Revive, *args: Any) -> Composite:
    buffer, sizes, strides, offsets = parts = tuple(map(revive, args))
    _expect(Stored, buffer, sizes, strides, offsets)
    return Composite(
        "nested", buffer.dtype, buffer.shape, parts, Traits(True) if buffer.traits.requires_grad else PLAIN
    )


def _jagged(_: Unpickler, revive: Revive, fields: Any) -> Composite:
    values, offsets, lengths = (revive(fields.get(name)) for name in ("values", "offsets", "lengths"))
    dim = fields.get("_ragged_idx", 1)
    _expect(Stored, values, offsets, lengths or offsets)
    _expect(int, dim)
    traits = Traits(True) if fields.get("requires_grad") else PLAIN
    return Composite("jagged", values.dtype, values.shape, (values, offsets, lengths, dim), traits)


def _from_device(_: Unpickler, revive: Revive, data: Any, dtype: Any, device: Any, grad: Any) -> Stored:
    """XLA and the like have no storages: they save a CPU copy."""
    tensor, dtype = revive(data), revive(dtype)
    if isinstance(tensor, np.ndarray):
        tensor = constant(torch.from_numpy(tensor).to(dtype))
    _expect(Stored, tensor)
    if type(device) is str:
        tensor.block.device = device
    return _flagged(tensor, requires_grad=bool(grad))


def is_old_tensor(node: Call) -> bool:
    """Before 0.4 a tensor or Variable was pickled as its class and a tuple of state."""
    return type(node.state) is tuple and _OLD_TENSOR.fullmatch(node.name) is not None


def old_tensor(reader: Unpickler, revive: Revive, node: Call) -> Any:
    if node.name.endswith("Tensor"):
        return reader.tensor(*node.state)
    tensor = revive(node.args[0] if node.args else node.state[0])
    _expect(Stored | Composite, tensor)
    return _flagged(tensor, parameter=node.name.endswith("Parameter"), requires_grad=bool(node.state[-2]))


REBUILDS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_xla_tensor": _from_device,
}
