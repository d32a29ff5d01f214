"""``quantize_`` and ``dequantize_``. Every new weight is made first, and only then is the model changed."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from torchstow.cast import Cast, Origin, exact_values, origin, remember
from torchstow.errors import PrecisionWarning, warn
from torchstow.quant.config import Recipe, needs_calibration
from torchstow.quant.packing import row_slices
from torchstow.quant.tensor import IntxTensor, as_matrices, finite_float32
from torchstow.quantize import gptq
from torchstow.quantize.calibration import calibrate
from torchstow.quantize.report import LayerReport, QuantizationReport
from torchstow.quantize.selection import Candidate, Filter, survey
from torchstow.tensors import slots
from torchstow.tensors import slots as replacing
from torchstow.tensors.slots import Held
from torchstow.text import listing

# `quantize_`: every new weight is made first, and only then is the model changed.


class Prepared(NamedTuple):
    """Quantized weights that are not in the model yet."""

    weights: list[tuple[Held, Tensor]]
    sources: dict[str, Tensor]  # by name, the values that each was made from
    calibrated: set[str]


def quantize_(
    model: nn.Module,
    config: Recipe,
    *,
    filter_fn: Filter | None = None,
    calibration: Iterable[Any] | None = None,
) -> QuantizationReport:
    """Replace a model's weights with packed :class:`IntxTensor` ones, in place. No module is replaced.

    It covers ``nn.Linear``, ``nn.Embedding``, ``nn.MultiheadAttention``, GPT-2's ``Conv1D``, and the experts
    of transformers' mixture-of-experts models. Tied weights stay one copy, and are quantized only if all
    their layers are selected. If the call fails, the model is as it was.

    Codes depend on the checkpoint's values alone: after a narrowing override of a model from
    :func:`load_model`, they come from the mapped file. Where the exact values are gone, it warns.

    Args:
        model: Any module, in float32, bfloat16 or float16.
        config: An :class:`IntxConfig`, or a dict from name pattern to config, or to ``None`` for float.
            A pattern is a glob for any run of a name's dotted parts, such as ``"*"``, ``"mlp"`` or
            ``"layers.0.*_proj"``. The longest one that matches wins; one that matches nothing is an error.
        filter_fn: Called with each layer and its name. False leaves the layer in float.
        calibration: Sample inputs, each a tuple of arguments, a dict of keyword arguments or one tensor.
            Rounding errors are then compensated so as to keep each layer's outputs on them. A few
            thousand tokens will do. The model is run on them a few times, in float32 and eval mode. A config
            with ``rotate`` needs them.

    Returns:
        A report of what was quantized, what was left and why, and each weight's bytes and error.

    Raises:
        PrecisionError: A weight holds NaN or infinity.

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
    prepared = prepare(model, candidates, calibration)
    made = {held.name: weight for held, weight in prepared.weights}
    report = QuantizationReport(tuple(_describe(each, made.get(each.name), prepared) for each in candidates))
    for held, weight in prepared.weights:
        dtype = origin(held).dtype
        remember(held, None if dtype == weight.dtype else Origin(dtype, (), None))
        held.put(nn.Parameter(weight, requires_grad=False))
    return report


def report_on(model: nn.Module) -> QuantizationReport:
    """The report for a model as it is. The errors of its quantized weights are no longer known."""
    layers = []
    for each in survey(model, {}):
        layer = _describe(each, None, Prepared([], {}, set()))
        if isinstance(each.weight, IntxTensor):
            layer = dataclasses.replace(layer, config=each.weight.config, reason="", error=math.nan)
        layers.append(layer)
    return QuantizationReport(tuple(layers))


def prepare(
    model: nn.Module, candidates: list[Candidate], calibration: Iterable[Any] | None = None
) -> Prepared:
    """Quantize the chosen weights without changing the model."""
    everything = slots.registered(model)
    choices = {each.name: each.choice for each in candidates if each.choice}
    chosen = [everything[id(each.weight)] for each in candidates if each.choice]
    if not chosen:
        reasons = sorted({each.reason for each in candidates}) or ["the model has no matrices"]
        warn(f"Nothing was quantized: {'; '.join(reasons[:3])}.")
    if calibration is None and any(choice.config.rotate for choice in choices.values()):
        raise needs_calibration()
    sources, rounded = {}, []
    for held in chosen:
        exact = exact_values(held)
        sources[held.name] = held.tensor.detach() if exact is None else exact
        rounded += [held.name] if exact is None else []
    if rounded:
        warn(
            f"{listing(rounded, 2)} were rounded by a dtype override, so their codes may differ from the "
            f"checkpoint's. Quantize first, then call to_dtype.",
            PrecisionWarning,
        )
    made: dict[str, IntxTensor] = {}
    if calibration is not None:
        for name, source in sources.items():  # refuse now, by name, rather than after minutes of work
            finite_float32(source, name)
        made = calibrate(model, choices, sources, calibration)
    calibrated = set(made)
    for name, (config, transposed) in choices.items():
        if name not in made and config.rotate:  # such as an embedding, which has no inputs to balance
            made[name] = gptq.quantize(sources[name], config, transposed, {})
        elif name not in made:
            made[name] = IntxTensor.from_float(sources[name], config, transposed, name=name)
    weights = [(held, Cast(held.tensor.dtype)(held.name, made[held.name])) for held in chosen]
    return Prepared(weights, sources, calibrated)


def _describe(candidate: Candidate, result: Tensor | None, prepared: Prepared) -> LayerReport:
    name, weight = candidate.name, candidate.weight
    before = weight.nbytes if isinstance(weight, IntxTensor) else weight.numel() * weight.element_size()
    names, shape = tuple(candidate.owners), tuple(weight.shape)
    if not isinstance(result, IntxTensor):
        return LayerReport(names, shape, None, candidate.reason, before, before)
    error = _relative_error(prepared.sources[name], result)
    return LayerReport(
        names, shape, result.config, "", before, result.nbytes, error, name in prepared.calibrated
    )


def _relative_error(source: Tensor, result: IntxTensor) -> float:
    if source.is_meta:
        return math.nan
    change = size = 0.0
    for packed, matrix in zip(result.matrices(), as_matrices(source, result.transposed), strict=True):
        for rows in row_slices(*matrix.shape):
            values = matrix[rows].float()
            change = math.hypot(change, float(packed.dequantize_rows(rows).sub_(values).norm()))
            size = math.hypot(size, float(values.norm()))
    return change / size if size else 0.0


# `dequantize_`.

Model = TypeVar("Model", bound=nn.Module)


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
        weight = replacing.dressed_as(held.tensor, values)
        held.put(weight.requires_grad_(isinstance(weight, nn.Parameter)))
    for module in model.modules():
        # The adapter for another library leaves this on a model that it has marked as quantized.
        getattr(getattr(module, "hf_quantizer", None), "on_dequantized", lambda _: None)(module)
    return model
