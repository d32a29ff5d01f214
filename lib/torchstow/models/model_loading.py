"""``load_model``: from a file and a constructor to a module that is ready to run or to train."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchstow import checkpoint
from torchstow.checkpoint.matching import Matcher, Rename, mismatch
from torchstow.checkpoint.subtree import Key, pick
from torchstow.errors import KeyMatchError, TorchstowWarning
from torchstow.formats.opening import File
from torchstow.models import meta_building, precision, sharded, slots
from torchstow.models.fitting import Fitting
from torchstow.models.model_quantizing import prepare
from torchstow.models.precision import Override
from torchstow.quant.config import Recipe
from torchstow.quant.selection import survey
from torchstow.text import listing
from torchstow.transforms.casting import is_castable
from torchstow.views.trees import collect

M = TypeVar("M", bound=nn.Module)


def load_model(
    build: Callable[[], M] | M,
    path: File,
    *,
    dtype: torch.dtype | None = None,
    quantize: Recipe | None = None,
    device: torch.device | str = "cpu",
    key: Key | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    verify: bool = False,
) -> M:
    """Build a module without initialising its weights, and give it a checkpoint's, mapped from the file.

    Ties, non-persistent buffers, ``requires_grad`` and the training mode are as the constructor made
    them, and the module's own load hooks run. Wrapper prefixes such as ``module.`` and ``_orig_mod.``,
    one common prefix, and tied keys that the file omits are resolved when there is only one reading.
    No tensor is left on the meta device.

    If the module is sharded, with ``fully_shard`` or tensor parallelism, call this on every rank. Each
    reads only its own slices, onto its mesh's device, and an error on one is raised on all. A checksum
    covers more than a slice, so pass ``verify=True`` to have the slices checked.

    Args:
        build: A function of no arguments that returns the module. It is called again, with real
            parameters, if the constructor needs their values or the file lacks some. Or a module, real
            or on meta, to fill in place; it keeps its ``Parameter`` objects, unless they are quantized.
        path: Whatever :func:`load` takes.
        dtype: Override the checkpoint's dtype, as :func:`to_dtype` does. By default it is kept.
        quantize: Quantize as :func:`quantize_` does, from the file's values and before any override.
        device: Where the module goes.
        key: The part of the file that holds the weights. By default, the one part that fits.
        rename: A dict or a function from a saved key to a new one, or to ``None`` to drop it.
        strict: If false, extra and missing keys get one warning, and missing parameters are initialised
            by the constructor. A checkpoint of which nothing matches is still an error.
        verify: Check the file's checksums first. Casting and quantizing always do.

    Raises:
        KeyMatchError: The checkpoint does not fit the model, or fits it in more than one way.
        CheckpointError: The file cannot be read, or its values cannot be cast or quantized.
    """
    if not callable(build):
        raise TypeError(f"build must be a module, or a function that returns one, not {type(build).__name__}")
    target, override = torch.device(device), Override(dtype)
    reads_all = quantize is not None or target.type != "cpu"
    mapped = functools.cache(lambda: pick(_load(path, verify, dtype, reads_all), key))

    def fit(model: Any) -> Fitting:
        if not isinstance(model, nn.Module):
            raise TypeError(f"build must return a module, but returned {type(model).__name__}")
        if quantize is not None:
            sharded.refuse_quantizing(model)
        chosen = () if quantize is None else survey(model, quantize)
        exempt = {id(each.weight) for each in chosen if each.choice}
        fitting: Fitting
        reading: AbstractContextManager[Any]
        if sharded.needs_slices(model, path):
            fitting = sharded.SlicedFitting(model, override, exempt)
            reading = fitting.reading(path, key, verify)
        else:
            fitting, reading = Fitting(model, override, exempt), nullcontext(mapped())
        with _undone_on_error(fitting), reading as tree:
            matched = Matcher(model, fitting.expected).match(tree, None if key is None else str(key), rename)
            saved_keys = [*matched.saved_names.values(), *matched.outside]
            fitting.load(matched)
            _check_keys(fitting, saved_keys, strict)
        return fitting

    with meta_building.suspended():
        fitting = fit(build) if isinstance(build, nn.Module) else _built_and_fitted(build, fit)
        target = fitting.device or target
        with _undone_on_error(fitting), fitting.together():
            _check_nothing_on_meta(fitting)
            quantized = [] if quantize is None else _quantized(fitting, quantize, override)
            if fitting.missing or fitting.extra:
                kept = " The missing ones are as the model initialised them." if fitting.missing else ""
                message = f"Loaded in part: {mismatch(fitting.missing, fitting.extra)}.{kept}"
                warnings.warn(message, TorchstowWarning, stacklevel=2)
            override.warn()
        fitting.commit()
        for held, weight, source in quantized:
            precision.remember(held, source)
            held.put(nn.Parameter(weight, requires_grad=False))
        if any(held.tensor.device != target for held in slots.registered(fitting.model).values()):
            fitting.model.to(target)
    return fitting.model  # type: ignore[return-value]


def _load(path: Any, verify: bool, dtype: torch.dtype | None, reads_all: bool) -> Any:
    """The mapped tree. If every byte is about to be read anyway, they are checked too."""
    start = path.tell() if hasattr(path, "seekable") and path.seekable() else None
    tree = checkpoint.load(path, verify=verify)
    if not verify and (reads_all or dtype is not None):
        mapped = [t for t in collect(tree, Tensor) if slots.is_plain(t) and checkpoint.is_mapped(t)]
        if any(reads_all or (is_castable(t.dtype) and t.dtype != dtype) for t in mapped):
            if start is not None:
                path.seek(start)
            checkpoint.verify(path)
    return tree


def _built_and_fitted(build: Callable[[], nn.Module], fit: Callable[[Any], Fitting]) -> Fitting:
    """Build with as few real parameters as will do: none, then those found to be needed, then all."""
    real: set[int] = set()
    for _ in range(2):
        attempt = meta_building.Skeleton(real)
        try:
            model = attempt.build(build)
        except Exception:  # it may need a parameter's values; any other fault recurs below
            break
        needed = attempt.escaped()
        try:
            fitting = fit(model)
        except KeyMatchError as error:
            if "meta" not in str(error.__cause__):
                raise
            break  # a load hook needs a parameter's values
        aliased = [tensor for tensor in fitting.aliased() if tensor.is_meta]
        left = [sharded.as_built(tensor, fitting, attempt) for tensor in fitting.left_on_meta().values()]
        unfilled = attempt.numbers([*left, *aliased])
        if unfilled is None:
            break
        if not needed and not unfilled:
            return fitting
        real = real | needed | unfilled
    return fit(build())


def _quantized(
    fitting: Fitting, recipe: Recipe, override: Override
) -> list[tuple[slots.Held, Tensor, precision.Origin | None]]:
    for key, value in fitting.loaded.items():  # so that ties which hooks undid are seen as ties
        fitting.held[key].put(slots.dressed_as(fitting.held[key].tensor, value))
        precision.remember(fitting.held[key], None)
    prepared = prepare(fitting.model, survey(fitting.model, recipe))
    return [(held, *override(held.name, weight)) for held, weight in prepared.weights]


@contextmanager
def _undone_on_error(fitting: Fitting) -> Iterator[None]:
    try:
        yield
    except BaseException:
        fitting.undo()
        raise


def _check_keys(fitting: Fitting, saved_keys: list[str], strict: bool) -> None:
    if fitting.missing and (not fitting.loaded or len(fitting.extra) == len(saved_keys)):
        raise KeyMatchError(
            f"No key matches. The checkpoint has {listing(saved_keys, 3) or 'none'}, and the model has "
            f"{listing(fitting.expected, 3)}. Check that they belong together, or map the keys with rename=."
        )
    if strict and (fitting.missing or fitting.extra):
        raise KeyMatchError(
            f"The keys differ: {mismatch(fitting.missing, fitting.extra)}. Map or drop keys with rename=, "
            f"or pass strict=False to load the rest."
        )


def _check_nothing_on_meta(fitting: Fitting) -> None:
    if left := fitting.left_on_meta():
        raise KeyMatchError(
            f"{listing(left)} would stay on the meta device: the checkpoint has no value for them. Pass a "
            f"function that builds the model, outside `torch.device('meta')`, or create these tensors "
            f"with an explicit device='cpu'."
        )
