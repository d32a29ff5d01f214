"""The linear kernel without PyTorch's dispatcher, which takes longer than a small layer does.

``linear(x, codes, scales, zeros, bias, (bits, group_size, rows, columns))`` returns what the op would, or
None to leave the call to the op. It answers only for plain CPU tensors that fit together and need no
gradient, while nothing intercepts or profiles operators; and never with a PyTorch that lacks what it needs.
"""

import ctypes
import sys
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_ssize_t, c_uint64, c_void_p, py_object

import torch

from torchstow._private import dispatch
from torchstow.quant import native

_FindKeys = PYFUNCTYPE(c_void_p)


class _Host(ctypes.Structure):
    """``Host`` in kernels/direct.cpp."""

    _fields_ = (
        ("objects", py_object * 5),
        ("quiet", py_object * 3 * 2),
        ("thread_keys", _FindKeys),
        ("harmless_keys", c_uint64),
        ("is_neg", c_void_p),
        ("from_python", c_void_p),
        ("to_python", c_void_p),
        ("offset", c_ssize_t),
        ("wrap", c_void_p),
    )


def _describe(library: ctypes.CDLL) -> _Host:
    dispatch.thread_keys(library)  # if that fails, it should be now
    host = _Host(
        (None, False, torch.Tensor, torch.nn.Parameter, sys.intern("requires_grad")),
        dispatch.QUIET_FLAGS,
        _FindKeys(lambda: ctypes.addressof(dispatch.thread_keys(library))),
        dispatch.HARMLESS_KEYS,
        ctypes.cast(dispatch.is_neg_function(library), c_void_p),
    )
    if hasattr(library, "torch_tensor_from_pyobject"):
        host.from_python = ctypes.cast(library.torch_tensor_from_pyobject, c_void_p)
        host.to_python = ctypes.cast(library.torch_tensor_to_pyobject, c_void_p)
    else:
        host.offset, wrap = dispatch.object_layout(library)
        host.wrap = ctypes.cast(wrap, c_void_p)
    return host


def _bind() -> Callable[..., torch.Tensor | None]:
    kernels = native.load()
    if isinstance(kernels, OSError):
        return _decline
    try:
        host = _describe(native.torch_library("libtorch_python"))  # which also finds what it links to
    except (OSError, AttributeError, ValueError):  # ctypes raises the last two for missing symbols
        return _decline
    make = PYFUNCTYPE(py_object, c_void_p, py_object)(("torchstow_direct_linear", kernels))
    return make(ctypes.byref(host), host)


def _decline(*arguments: object) -> None:
    return None


linear = _bind()
