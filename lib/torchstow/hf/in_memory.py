"""``quantize_`` for a transformers model that is loaded already."""

from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel

from torchstow import models
from torchstow.hf.quantizer import TorchstowConfig, TorchstowQuantizer
from torchstow.hf.self_sampling import default_calibration
from torchstow.models import QuantizationReport
from torchstow.models.model_quantizing import report_on
from torchstow.quant.config import Recipe
from torchstow.quant.selection import Filter, survey


def quantize_(
    model: Any,
    recipe: Recipe | None = None,
    *,
    filter_fn: Filter | None = None,
    calibration: Iterable[Any] | None = None,
) -> QuantizationReport:
    """:func:`torchstow.quantize_`, after which ``save_pretrained`` works.

    Args:
        model: A transformers model. It is changed in place.
        recipe: An :class:`~torchstow.IntxConfig`, or a dict from name pattern to config. Leave it out for a
            model that is quantized already, which then only learns how to save itself.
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
    IntxTensor(shape=(100, 32), 4-bit, group 32, rotated, dtype=torch.float32, 2,144 bytes)
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"torchstow.hf.quantize_ takes a transformers model, not {type(model).__name__}. Merge a PEFT "
            "model's adapters first, and use torchstow.quantize_ for any other module."
        )
    if recipe is None:
        report = report_on(model)
        if not report.quantized:
            raise ValueError("The model has no quantized weight. Pass a config, such as IntxConfig(bits=4).")
        configs = {layer.name: layer.config for layer in report.quantized}
        distinct = {config for config in configs.values() if config}
        recipe = distinct.pop() if len(distinct) == 1 else configs
    else:
        chosen = [each.choice for each in survey(model, recipe, filter_fn) if each.choice]
        if calibration is None and any(choice.config.rotate for choice in chosen):
            calibration = default_calibration(model)
        report = models.quantize_(model, recipe, filter_fn=filter_fn, calibration=calibration)
    if report.quantized:
        TorchstowQuantizer(TorchstowConfig(recipe)).adopt(model)
    return report
