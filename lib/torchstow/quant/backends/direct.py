"""Connects kernels/direct.cpp, which runs plain linear layers with no Python and no dispatcher."""

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_ssize_t, c_uint64, c_void_p, py_object
from typing import TypeVar

import torch

from torchstow._torch import dispatch
from torchstow.quant.backends import native

Function = TypeVar("Function", bound=Callable[..., object])
#: The releases on which this shortcut has been tested. It relies on symbols that any release may change.
TESTED_RELEASES = ("2.13", "2.16")
#: Set this environment variable to 0 to do without it.
SWITCH = "TORCHSTOW_DIRECT_CALLS"

_ATTRIBUTES = ("requires_grad", "codes", "scales", "zeros", "input_scales", "_geometry", "_direct_call")
_FindKeys = PYFUNCTYPE(c_void_p)


class _Host(ctypes.Structure):
    """``Host`` in kernels/direct.cpp."""

    _fields_ = (
        ("objects", py_object * 6),
        ("names", py_object * 7),
        ("quiet", py_object * 3 * 2),
        ("thread_keys", _FindKeys),
        ("harmless_keys", c_uint64),
        ("autocast_key", c_uint64),
        ("is_neg", c_void_p),
        ("from_python", c_void_p),
        ("to_python", c_void_p),
        ("offset", c_ssize_t),
        ("wrap", c_void_p),
    )


def _describe(library: ctypes.CDLL) -> _Host:
    dispatch.thread_keys(library)  # if that fails, it should be now
    host = _Host(
        (None, False, torch.Tensor, torch.nn.Parameter, torch.nn.functional.linear, torch.addmm),
        tuple(map(sys.intern, _ATTRIBUTES)),
        dispatch.QUIET_FLAGS,
        _FindKeys(lambda: ctypes.addressof(dispatch.thread_keys(library))),
        dispatch.HARMLESS_KEYS,
        dispatch.AUTOCAST_KEY,
        ctypes.cast(dispatch.is_neg_function(library), c_void_p),
    )
    if hasattr(library, "torch_tensor_from_pyobject"):
        host.from_python = ctypes.cast(library.torch_tensor_from_pyobject, c_void_p)
        host.to_python = ctypes.cast(library.torch_tensor_to_pyobject, c_void_p)
    else:
        host.offset, wrap = dispatch.object_layout(library)
        host.wrap = ctypes.cast(wrap, c_void_p)
    return host


def in_front_of(general: Function) -> Function:
    """Speed up ``IntxTensor.__torch_function__``, without changing any of its results.

    Native code then answers ``linear`` and ``addmm`` for plain CPU tensors that need no gradient, while
    nothing intercepts or profiles operators. ``general`` gets every other call; and all of them, if the
    kernels did not load, the switch is off, or this PyTorch is not one of those tested.
    """
    kernels, release = native.load(), ".".join(torch.__version__.split(".")[:2])
    if isinstance(kernels, OSError) or release not in TESTED_RELEASES or os.environ.get(SWITCH) == "0":
        return general
    try:
        host = _describe(native.torch_library("libtorch_python"))  # which also finds what it links to
    except (OSError, AttributeError, ValueError):  # ctypes raises the last two for missing symbols
        return general
    make = PYFUNCTYPE(py_object, py_object, c_void_p, py_object)(("torchstow_in_front_of", kernels))
    return make(general, ctypes.byref(host), host)
