"""Whether PyTorch's dispatcher has work to do, and what calling a kernel without it takes."""

import ctypes
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad, profiler

#: (module, attribute, value) while nothing profiles operators or differentiates them forwards.
QUIET_FLAGS = ((profiler, "_is_profiler_enabled", False), (forward_ad, "_current_level", -1))

#: The one dispatch key that may differ from the default and intercept nothing. Inference mode removes it.
HARMLESS_KEYS: int = torch.DispatchKeySet(torch.DispatchKey.ADInplaceOrView).raw_repr()
#: The key whose exclusion autocast lifts. Excluded keys are in the word after :func:`thread_keys`.
AUTOCAST_KEY: int = torch.DispatchKeySet(torch.DispatchKey.AutocastCPU).raw_repr()


def thread_keys(libc10: ctypes.CDLL) -> ctypes.c_uint64:
    """A live view of how the calling thread's dispatch keys differ from the default.

    Whatever intercepts operators (a mode, a tracer, vmap) does so by adding a key.
    """
    return ctypes.c_uint64.in_dll(libc10, "_ZN3c104impl26raw_local_dispatch_key_setE")


def is_transformed() -> bool:
    """Whether this call is differentiated forwards, or is inside ``torch.func``'s ``grad`` or ``vmap``."""
    transforms = () if torch.compiler.is_dynamo_compiling() else _functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(
        transform.key() != _functorch.TransformType.Functionalize for transform in transforms
    )


def is_neg_function(libtorch_cpu: ctypes.CDLL) -> Any:
    """The C++ function behind ``Tensor.is_neg``. It takes a tensor handle."""
    return libtorch_cpu._ZN2at6native6is_negERKNS_6TensorE


def object_layout(libtorch_python: ctypes.CDLL) -> tuple[int, Any]:
    """Where a C++ tensor lies in its Python object, and the function that moves one into a new object.

    This is for torch 2.13 alone. Later releases have stable C functions for both.
    """
    if not torch.__version__.startswith("2.13."):
        raise OSError(f"the layout of a tensor in torch {torch.__version__} is not known")
    return object.__basicsize__, libtorch_python._Z16THPVariable_WrapON2at10TensorBaseE
