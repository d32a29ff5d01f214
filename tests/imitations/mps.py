"""An Apple GPU: a real PyTorch device, called ``DEVICE``, whose kernels are the CPU's.

As with Metal, a storage's ``data_ptr`` is the handle of a buffer. Handles lie a few bytes apart, and reading
one as an address crashes. There is no float64, no ``.numpy()``, and no mixing with tensors on the CPU.
Autograd's engine is not supported, so set gradients by hand.
"""

import functools
import itertools
from numbers import Number

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

DEVICE = "apple"

aten, Key = torch.ops.aten, torch._C.DispatchKey
_buffers = {}  # by handle; they are never freed
_handles = itertools.count(4096, 16)
_libraries = []
# These only do arithmetic on shapes and strides, so they serve any device.
_VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
_MAY_MIX = (aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_)


def _is_ours(tensor):
    return isinstance(tensor, torch.Tensor) and tensor.device.type == DEVICE


def _allocate(nbytes):
    _buffers[handle := next(_handles)] = torch.UntypedStorage(nbytes)
    return torch._C._construct_storage_from_data_pointer(handle, torch.device(DEVICE, 0), nbytes)


def _set(tensor, storage, offset=0, size=None, stride=()):
    size = [storage.nbytes() // tensor.itemsize] if size is None else size
    stride = stride or torch.empty(size, device="meta").stride()
    # The meta kernel touches no data. Given no elements, it doesn't try to resize the storage either.
    aten.set_.source_Storage_storage_offset._op_dk(Key.Meta, tensor, storage, 0, [0], [1])
    return tensor.as_strided_(size, stride, offset)


def _empty_strided(size, stride, dtype=None, **_):
    dtype = dtype or torch.get_default_dtype()
    if dtype in (torch.float64, torch.complex128):
        raise TypeError("An Apple GPU has no float64.")
    nbytes = torch.empty_strided(size, stride, dtype=dtype, device="meta").untyped_storage().nbytes()
    return _set(torch._C._acc.create_empty_tensor((0,), dtype), _allocate(nbytes), 0, size, stride)


def _empty(size, dtype=None, memory_format=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta", memory_format=memory_format).stride(), dtype)


def _behind(tensor):
    """A tensor on the CPU over the same bytes."""
    if not _is_ours(tensor):
        return torch.device("cpu") if isinstance(tensor, torch.device) else tensor
    buffer = _buffers[tensor.untyped_storage().data_ptr()]
    plain = torch.empty(0, dtype=tensor.dtype, device="cpu")
    plain.set_(buffer, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(plain, tensor.is_conj())
    torch._C._set_neg(plain, tensor.is_neg())
    return plain


def _copy(source, target, non_blocking=False):
    _behind(target).copy_(_behind(source))
    return target


def _moved(plain):
    return _copy(plain, _empty_strided(plain.shape, torch.empty_like(plain).stride(), plain.dtype))


def _resize(tensor, size, memory_format=None):
    return tensor if list(tensor.shape) == list(size) else tensor.set_(_empty(size, tensor.dtype))


def _on_the_cpu(op, *args, **kwargs):
    given, layout = pytree.tree_flatten((args, kwargs))
    if op.overloadpacket not in _MAY_MIX and any(torch.is_tensor(x) and x.is_cpu and x.ndim for x in given):
        raise RuntimeError(f"{op} expected all tensors to be on the same device, but found {DEVICE} and cpu.")
    plain = list(map(_behind, given))
    args, kwargs = pytree.tree_unflatten(plain, layout)
    args = [  # a number that PyTorch had wrapped in a tensor arrives bare
        torch.tensor(value) if formal.type == torch.TensorType.get() and isinstance(value, Number) else value
        for value, formal in zip(args, op._schema.arguments, strict=False)
    ]

    def back(result):
        for ours, theirs in zip(given, plain, strict=True):
            if theirs is result:  # it was written in place, and perhaps resized
                return ours if ours.shape == result.shape else ours.set_(_moved(result))
        return _moved(result)

    return pytree.tree_map_only(torch.Tensor, back, op(*args, **kwargs))


class _Module(backend_registration._DummyBackendModule):
    """``torch.apple``. It draws from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        pass


def start():
    backend_registration._setup_privateuseone_for_python_backend(DEVICE, _Module())
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "_copy_from": _copy,
        "resize_": _resize,
        "set_.source_Storage": _set,
        "set_.source_Storage_storage_offset": _set,
        "set_.source_Tensor": lambda x, y: _set(
            x, y.untyped_storage(), y.storage_offset(), y.shape, y.stride()
        ),
    }
    for name in _VIEWS:
        kernels[name] = functools.partial(getattr(aten, name).default._op_dk, Key.CPU)
    _libraries.extend([torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    for name, kernel in kernels.items():
        _libraries[0].impl(name, kernel, "PrivateUse1")
    _libraries[1].fallback(_on_the_cpu, "PrivateUse1")
