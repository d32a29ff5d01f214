"""``quantize_`` for a transformers model that is loaded already."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel

from torchstow.hf.quantizer import TorchstowConfig, TorchstowQuantizer, quantized_weights, recipe_of
from torchstow.hf.samples import default_calibration
from torchstow.quant.config import Recipe
from torchstow.quantize import model as core
from torchstow.quantize.report import QuantizationReport
from torchstow.quantize.selection import Filter, plan_of, survey


def quantize_(
    model: Any,
    recipe: Recipe | None = None,
    *,
    filter_fn: Filter | None = None,
    calibration: Iterable[Any] | None = None,
) -> QuantizationReport:
    """:func:`torchstow.quantize_` for a transformers model, which can then calibrate itself.

    The model is marked as quantized, as ``from_pretrained`` would mark it.

    Args:
        model: A transformers model. It is changed in place.
        recipe: An :class:`~torchstow.IntxConfig`, or a dict from name pattern to config. Leave it out for a
            model that is quantized already, which is then only marked.
        filter_fn: Called with each layer and its name. False leaves the layer in float.
        calibration: Sample inputs. If a config has ``rotate`` and there are none, a language model writes
            its own, with :func:`sample_batches`.

    Returns:
        A report of what was quantized, and what was left and why.

    >>> import torchstow.hf, transformers
    >>> config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2)
    >>> model = transformers.GPT2LMHeadModel(config)
    >>> report = torchstow.hf.quantize_(model, stow.IntxConfig(bits=4, rotate=True))
    >>> model.save_pretrained("small")
    >>> transformers.GPT2LMHeadModel.from_pretrained("small").lm_head.weight
    IntxTensor(shape=(100, 32), 8-bit, group 32, rotated, dtype=torch.float32, 3,936 bytes)
    """
    model = unwrapped(model, "quantize_")
    if recipe is None:
        report = _report_on(model)
    else:
        plan = plan_of(model, survey(model, recipe, filter_fn))
        if calibration is None and any(choice.config.rotate for choice in plan.values()):
            calibration = default_calibration(model)
        report = core.quantize_(model, recipe, filter_fn=filter_fn, calibration=calibration)
    if report.quantized:
        mark_quantized(model)
    return report


def unwrapped(model: Any, function: str) -> Any:
    """The transformers model inside any wrapper of ``torch.compile``'s. Other modules are refused."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"torchstow.hf.{function} takes a transformers model, not {type(model).__name__}. Use "
            f"torchstow.{function} for a PEFT model, or any other module."
        )
    return model


def mark_quantized(model: PreTrainedModel) -> None:
    """As ``from_pretrained`` would, so that ``save_pretrained`` keeps the codes."""
    TorchstowQuantizer(TorchstowConfig(recipe_of(model))).adopt(model)


def _report_on(model: PreTrainedModel) -> QuantizationReport:
    """The report for a model as it is. The errors of its quantized weights are not known."""
    if not (weights := quantized_weights(model)):
        raise ValueError("The model has no quantized weight. Pass a config, such as IntxConfig(bits=4).")
    layers = [core.describe(each) for each in survey(model, {})]
    for i, layer in enumerate(layers):
        if layer.name in weights:
            layers[i] = dataclasses.replace(
                layer, config=weights[layer.name].config, reason="", error=math.nan
            )
    return QuantizationReport(tuple(layers))
