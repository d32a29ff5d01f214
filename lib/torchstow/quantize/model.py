"""``quantize_`` and ``dequantize_``. Every new weight is made first, and only then is the model changed."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from torchstow.cast import Origin, origin, remember
from torchstow.quant.config import Recipe
from torchstow.quant.packing import row_slices
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize import updates
from torchstow.quantize.adapters import adapters_for
from torchstow.quantize.driver import Quantized, quantize_weights, warn_of_nothing
from torchstow.quantize.report import LayerReport, QuantizationReport
from torchstow.quantize.selection import Candidate, Filter, plan_of, survey
from torchstow.storage.signals import signals_deferred
from torchstow.tensors import slots

Model = TypeVar("Model", bound=nn.Module)


def quantize_(
    model: nn.Module,
    config: Recipe,
    *,
    filter_fn: Filter | None = None,
    calibration: Any = None,
) -> QuantizationReport:
    """Replace a model's weights with packed :class:`IntxTensor` ones, in place. No module is replaced.

    It covers ``nn.Linear``, ``nn.Embedding``, ``nn.MultiheadAttention``, convolutions, recurrent layers,
    GPT-2's ``Conv1D``, and the experts of transformers' mixture-of-experts models. Tied weights stay one
    copy, and are quantized only if all their layers are selected. If the call fails, the model is as it was.

    To have the widths chosen for a size, and the damage measured, use :func:`shrink_`.

    Quantize before you cast to a narrower dtype, so that codes come from the checkpoint's own values.
    Otherwise it warns, unless those values are still at hand in a mapped file.

    Args:
        model: Any module, in float32, bfloat16 or float16.
        config: An :class:`IntxConfig`, or a dict from name pattern to config, or to ``None`` for float.
            A pattern is a glob for any run of a name's dotted parts, such as ``"*"``, ``"mlp"`` or
            ``"layers.0.*_proj"``. The longest one that matches wins; one that matches nothing is an error.
            A bare config, or ``"*"``, keeps fragile weights such as the output head at 8 bits, and ``"**"``
            means every weight. A :class:`ShrinkReport`'s recipe is such a dict.
        filter_fn: Called with each layer and its name. False leaves the layer in float.
        calibration: Sample inputs, in any form that :func:`compare` takes. Codes are then chosen to keep the
            model's outputs on such inputs, and a layer that this would make worse is just rounded. A few
            thousand tokens will do. The model runs on them in float32 and eval mode, once with a backward
            pass. A config with ``rotate`` needs them.

    Returns:
        A report of what was quantized, what was left and why, and each weight's bytes and error.

    Raises:
        PrecisionError: A weight holds NaN or infinity. Or it was quantized before, and rounding it again
            would undo what it has learnt since.

    >>> _ = torch.manual_seed(0)
    >>> model = nn.Sequential(nn.Linear(256, 64), nn.Linear(64, 16))
    >>> stow.quantize_(model, {"*": stow.IntxConfig(bits=4), "1": None})
    weight    shape     bytes  error  result
    0.weight  64 x 256  9,216   6.1%  4-bit, group 32
    1.weight  16 x 64   4,096         left: no config selects it
    1 of 2 weights quantized: 68.0 KiB -> 13.0 KiB
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"quantize_ takes a module, not {type(model).__name__}. For one matrix use "
            f"IntxTensor.from_float, and for a file use convert."
        )
    candidates = survey(model, config, filter_fn)
    if not (plan := plan_of(model, candidates)):
        warn_of_nothing(candidates)
    made = quantize_weights(model, plan, calibration)
    report = QuantizationReport(tuple(describe(each, made.get(each.held.name)) for each in candidates))
    install(model, made.values())
    return report


def install(model: nn.Module, made: Iterable[Quantized]) -> None:
    """Give a model its quantized weights. Ctrl-C waits until it has them all."""
    adapters = adapters_for(model)
    with signals_deferred():
        for held, weight, *_ in made:
            dtype = origin(held).dtype
            remember(held, None if dtype == weight.dtype else Origin(dtype, (), None))
            updates.note_quantized(held)
            held.put(nn.Parameter(weight, requires_grad=False))
        for adapter in adapters:
            adapter.weights_changed(model)


def describe(candidate: Candidate, made: Quantized | None = None) -> LayerReport:
    """A weight's line in the report."""
    old = candidate.held.tensor
    before = old.nbytes if isinstance(old, IntxTensor) else old.numel() * old.element_size()
    names, shape = candidate.names, tuple(old.shape)
    if made is None or not isinstance(new := made.weight, IntxTensor):
        return LayerReport(names, shape, None, candidate.reason, before, before)
    error = _relative_error(made.source, new)
    return LayerReport(names, shape, new.config, candidate.reason, before, new.nbytes, error, made.calibrated)


def _relative_error(source: Tensor, result: IntxTensor) -> float:
    if source.is_meta:
        return math.nan
    change = size = 0.0
    for packed, matrix in result.beside(source):
        for rows in row_slices(*matrix.shape):
            values = matrix[rows].float()
            change = math.hypot(change, float(packed.dequantize_rows(rows).sub_(values).norm()))
            size = math.hypot(size, float(values.norm()))
    return change / size if size else 0.0


def dequantize_(model: Model) -> Model:
    """Give every quantized weight of a module its values as floats again, in place, ready to train.

    The values are the rounded ones: what quantizing lost stays lost. Outputs change a little, as the layers
    no longer round their inputs. Tied weights stay tied, and a transformers model saves as a float one again.

    Args:
        model: A whole model, or one of its layers.

    Returns:
        The same module.

    >>> layer = nn.Linear(64, 16)
    >>> report = stow.quantize_(layer, stow.IntxConfig(bits=4))
    >>> type(stow.dequantize_(layer).weight).__name__, layer.weight.requires_grad
    ('Parameter', True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"dequantize_ takes a module, not {type(model).__name__}. A weight has .dequantize()."
        )
    everything = slots.registered(model).values()
    floats = [(held, held.tensor.dequantize()) for held in everything if isinstance(held.tensor, IntxTensor)]
    for held, values in floats:
        updates.note_dequantized(held, held.tensor.config.bits, values)  # type: ignore[attr-defined]
        weight = slots.dressed_as(held.tensor, values)
        held.put(weight.requires_grad_(isinstance(weight, nn.Parameter)))
    for adapter in adapters_for(model):
        adapter.weights_changed(model)
    return model
