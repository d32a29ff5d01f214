"""``load_model``: from a file and a constructor to a module that is ready to run or to train."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

from torchstow._private.dtensors import is_dtensor
from torchstow.checkpoint.matching import Rename
from torchstow.checkpoint.subtree import Key
from torchstow.errors import warn
from torchstow.formats.opening import File
from torchstow.models import meta_building
from torchstow.models.filling import Filling, Request
from torchstow.models.fitting import HookError
from torchstow.models.meta_building import MetaBuild
from torchstow.quant.config import Recipe
from torchstow.storage import heap
from torchstow.transforms.casting import Cast

Model = TypeVar("Model", bound=nn.Module)


def load_model(
    build: Callable[[], Model] | Model,
    path: File | Mapping[str, Any],
    *,
    dtype: torch.dtype | None = None,
    quantize: Recipe | None = None,
    device: torch.device | str | None = None,
    key: Key | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    verify: bool = False,
    mmap: bool = True,
) -> Model:
    """Build a module without initialising its weights, and give it a checkpoint's, mapped from the file.

    Ties, non-persistent buffers, ``requires_grad`` and the training mode are as the constructor made
    them, and the module's own load hooks run. Wrapper prefixes such as ``module.`` and ``_orig_mod.``,
    one common prefix, and tied keys that the file omits are resolved when there is only one reading.
    No tensor is left on the meta device. Whatever is copied, cast or quantized is also compared with
    its checksum.

    If the module is sharded, with ``fully_shard`` or tensor parallelism, call this on every rank. Each
    reads only its own slices, and an error on one is raised on all. A checksum covers more than a slice,
    so pass ``verify=True`` to have the slices checked.

    Args:
        build: A function of no arguments that returns the module. It is called again, with real
            parameters, if the constructor needs their values or the file lacks some. Or a module to fill
            in place, which keeps its ``Parameter`` objects unless they are quantized. One that has memory
            is copied into, as by ``load_state_dict``, and doesn't depend on the file afterwards.
        path: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file. Or a state
            dict, whose values are copied.
        dtype: Override the checkpoint's dtype, as :func:`to_dtype` does. By default it is kept.
        quantize: Quantize as :func:`quantize_` does, from the file's values and before any override.
        device: Where the module goes. By default it stays where it is, or where its constructor puts it.
        key: The part of the file that holds the weights. By default, the one part that fits.
        rename: A dict or a function from a saved key to a new one, or to ``None`` to drop it.
        strict: If false, keys that are extra, missing or of another shape get one warning, and such
            parameters are as the constructor initialised them. A checkpoint of which nothing matches
            is still an error.
        verify: Check the file's checksums, also of what is only mapped.
        mmap: If false, read the weights into memory. Use it if the file may be overwritten in place, as
            ``torch.save`` and ``cp`` do, or lies on a slow network disk.

    Returns:
        The module, in the mode that it was built in. Call ``eval()`` before you use it.

    Raises:
        KeyMatchError: The checkpoint does not fit the model, or fits it in more than one way.
        CheckpointError: The file cannot be read, or its values cannot be cast or quantized.

    >>> stow.save(nn.Linear(64, 32), "model.pt")
    >>> stow.load_model(lambda: nn.Linear(64, 32), "model.pt", quantize=stow.IntxConfig(bits=4)).weight
    IntxTensor(shape=(32, 64), 4-bit, group 32, dtype=torch.float32, 1,152 bytes)
    """
    if not callable(build):
        raise TypeError(f"build must be a module, or a function that returns one, not {type(build).__name__}")
    named = None if device is None else torch.device(device)
    with ExitStack() as files, meta_building.suspended():
        request = Request(files, path, key, Cast(dtype), quantize, named, rename, strict, verify, mmap)
        filling = (
            Filling(build, request) if isinstance(build, nn.Module) else _built_and_filled(build, request)
        )
        filling.check()
        filling.commit()
    model = filling.model
    del filling, request
    heap.trim()  # of what building and matching have freed
    return model  # type: ignore[return-value]


def _built_and_filled(build: Callable[[], nn.Module], request: Request) -> Filling:
    """Build with as few real parameters as will do: none, then those found to be needed, then all."""
    real: set[int] = set()
    reason = "it computes tensors from its parameters' values"
    for _ in range(2):
        attempt = MetaBuild(real)
        try:
            model = attempt.build(build)
        except Exception as error:  # it may need a parameter's values; any other fault recurs below
            reason = f"its constructor failed without them ({type(error).__name__}: {str(error)[:100]})"
            break
        needed = attempt.escaped()
        try:
            filling = Filling(model, request, attempt)
        except HookError:
            reason = "a load hook failed without them"
            break
        fitting = filling.fitting
        left = [
            attempt.unsharded(fitting.held[id(t)].slots[0], t)
            if is_dtensor(t) and id(t) in fitting.held
            else t
            for t in fitting.left_on_meta().values()
        ]
        unfilled = attempt.numbers([*left, *(tensor for tensor in fitting.aliased() if tensor.is_meta)])
        if unfilled is None:
            break
        if not needed and not unfilled:
            return filling
        real = real | needed | unfilled
    filling = Filling(build(), request, MetaBuild(), built_in_full=True)
    warn(
        f"The model was built in full, with initial values for all its parameters, as {reason}. It is "
        "loaded correctly, but that took the time and memory of the whole model. To accept that without a "
        "warning, build it yourself and pass the module."
    )
    return filling
