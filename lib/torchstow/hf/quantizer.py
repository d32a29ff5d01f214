"""The quantizer that ``from_pretrained`` and ``save_pretrained`` call, and its config.

transformers does all the loading, so it also renames, fuses and ties as it always does. It shows the
quantizer each weight that is asked for, and takes back a quantized one. For a float checkpoint that is the
weight, rounded. For a quantized one it is only a placeholder, and the answer comes from the mapped file.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchstow.cast import Cast
from torchstow.checkpoint.reader import StandIns, open_checkpoint
from torchstow.formats.model_folder import METHOD
from torchstow.hf.samples import default_calibration
from torchstow.importers import manifest
from torchstow.quant import stored
from torchstow.quant.config import IntxConfig, Recipe, recipe_as_json, recipe_from_json
from torchstow.quant.tensor import PARTS, IntxTensor
from torchstow.quantize import model as core
from torchstow.quantize.model import report_on
from torchstow.quantize.report import QuantizationReport
from torchstow.quantize.selection import Choice, Filter, plan_model, rotates, survey, warn_of_floats
from torchstow.tensors import slots

# Finding a folder's quantized weights, and the parameters of a transformers model that they belong to.


def read_quantized(files: Sequence[str] | None) -> dict[str, Tensor]:
    """The quantized weights in the files that transformers has found, mapped. Tied ones are one object."""
    if not files or not str(files[0]).endswith(".safetensors"):
        return {}
    first = Path(files[0])
    indexes = (index for index in sorted(first.parent.glob("*.index*.json")) if len(files) > 1)
    path = next((index for index in indexes if f'"{first.name}"'.encode() in index.read_bytes()), first)
    with open_checkpoint(path) as reader:
        tree = reader.index.tree if isinstance(reader.index.tree, dict) else {}
        saved = StandIns(reader, {key: node for key, node in tree.items() if stored.is_encoded(node)})
        if saved.tree:
            reader.begin()
        return saved.read(saved.tree)


def own_key(model: Any, saved_key: str, own: Collection[str]) -> str | None:
    """The model's name for a key that a model with another head, or with none, has saved."""
    prefix = f"{model.base_model_prefix}."
    spellings = (saved_key.removeprefix(prefix), prefix + saved_key, saved_key)
    return next((key for key in spellings if key in own), None)


@contextmanager
def tied(model: Any) -> Iterator[None]:
    """transformers ties weights only after it has loaded them. Tied ones must get the same config before."""
    before = slots.registered(model).values()
    try:
        for target, source in model.all_tied_weights_keys.items():
            layer, _, leaf = target.rpartition(".")
            setattr(model.get_submodule(layer), leaf, model.get_parameter_or_buffer(source))
        yield
    finally:
        for held in before:
            held.put(held.tensor)


# The quantizer that `from_pretrained` and `save_pretrained` call, and its config.

#: Is given each weight as it is made, and returns what the model keeps. A conversion moves it to disk.
keep: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("keep", default=lambda weight: weight)


@register_quantization_config(METHOD)
class TorchstowConfig(QuantizationConfigMixin):
    """Pass it as ``from_pretrained(..., quantization_config=...)`` to quantize a model as it is loaded.

    Only one weight at a time is in float. ``save_pretrained`` then writes a folder that ``from_pretrained``
    maps, wherever ``torchstow.hf`` has been imported. A weight that the checkpoint lacks, such as a new
    head, stays in float, so that it can be trained.

    Args:
        recipe: An :class:`~torchstow.IntxConfig`, or a dict from name pattern to config or to ``None``.
            By default, 4 bits in groups of 32. With ``rotate``, a language model is loaded in float, and
            calibrated on text that it writes itself.

    >>> import torchstow.hf, transformers
    >>> config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2)
    >>> transformers.GPT2LMHeadModel(config).save_pretrained("float")
    >>> eight_bits = torchstow.hf.TorchstowConfig(stow.IntxConfig(bits=8))
    >>> transformers.AutoModel.from_pretrained("float", quantization_config=eight_bits).wte.weight
    IntxTensor(shape=(100, 32), 8-bit, group 32, dtype=torch.float32, 3,808 bytes)
    """

    def __init__(self, recipe: Recipe | None = None, *, quant_method: str = METHOD) -> None:
        recipe = IntxConfig() if recipe is None else recipe
        self.quant_method = quant_method
        self.recipe = recipe_from_json(recipe) if isinstance(recipe, dict) else recipe
        rotates(self.recipe)  # which refuses anything but a recipe

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "recipe": recipe_as_json(self.recipe)}


class _Replace(ConversionOps):
    def __init__(self, replace: Callable[[str, Tensor], Tensor]) -> None:
        self._replace = replace

    def convert(self, input_dict: dict[str, Any], **context: Any) -> dict[str, Tensor]:
        values = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        return {key: self._replace(key, value) for key, value in values.items()}


@register_quantizer(METHOD)
class TorchstowQuantizer(HfQuantizer):
    """One for each model. It lives on in the model, as ``hf_quantizer``."""

    is_trainable = True  # with adapters
    is_compileable = True

    def __init__(self, quantization_config: TorchstowConfig, **options: Any) -> None:
        # transformers shows a quantizer the weights only if it is told that they are not quantized yet.
        super().__init__(quantization_config, pre_quantized=False)
        self._pending: dict[str, Tensor | Choice] = {}  # by the model's key: its weight, or how to make it
        self._rounds = self._has_own_keys = False

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **options: Any
    ) -> None:
        recipe, saved = self.quantization_config.recipe, read_quantized(checkpoint_files)
        own = dict(model.named_parameters(remove_duplicate=False))
        keys = {key: own_key(model, key, own) for key in saved}
        self._rounds, self._has_own_keys = not saved, bool(saved) and all(keys.values())
        self._pending = {name: saved[key] for key, name in keys.items() if name}
        if self._rounds and not rotates(recipe):
            with tied(model):
                self._pending |= plan_model(model, recipe)
        # transformers would report the parts as keys that the model lacks, and also a tied head's second key.
        used = set(map(id, self._pending.values()))
        ours = [rf"\.({'|'.join(PARTS)})$"] * bool(saved)
        ours += [f"^{re.escape(key)}$" for key in saved if not keys[key] and id(saved[key]) in used]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def update_weight_conversions(self, weight_conversions: list[Any], *context: Any) -> list[Any]:
        return [] if self._has_own_keys else weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        # Once a weight has been made this is false, so transformers checks its shape as it does any other's.
        return param_name in self._pending

    def get_quantize_ops(self) -> ConversionOps:
        return _Replace(self._weight)

    def _weight(self, name: str, value: Tensor) -> Tensor:
        source = self._pending.pop(name, None)
        if isinstance(source, Choice) and value.ndim in (2, 3):
            weight = keep.get()(IntxTensor.from_float(value, *source, name=name))
        elif isinstance(source, Tensor):
            weight = Cast(value.dtype)(name, source)
            weight = weight if weight.device == value.device else weight.to(value.device)
        else:
            return value
        return nn.Parameter(weight, requires_grad=False)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        recipe, absent, self._pending = self.quantization_config.recipe, self._pending, {}
        if self._rounds and rotates(recipe):
            core.quantize_(model, recipe, calibration=default_calibration(model))
        if self._rounds:
            warn_of_floats(dict(model.named_parameters(remove_duplicate=False)), absent, recipe)
        return model

    def adopt(self, model: Any) -> None:
        """Leave a model as ``from_pretrained`` would have left it, had it quantized the model itself."""
        model.is_quantized, model.quantization_method = True, METHOD
        model.hf_quantizer, model.config.quantization_config = self, self.quantization_config

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        # Packed weights can't be split or renamed back to an older layout, so they keep the model's keys.
        model._weight_conversions = []
        state, metadata = manifest.flatten(model.state_dict())
        if not metadata:
            self.on_dequantized(model)
        return state, metadata

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        core.dequantize_(model)
        return model if dtype in (None, model.dtype) else model.to(dtype)

    def on_dequantized(self, model: Any) -> None:
        """:func:`torchstow.dequantize_` calls this. The model is an ordinary one again."""
        self.remove_quantization_config(model)


# `quantize_` for a transformers model that is loaded already.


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
        report = core.quantize_(model, recipe, filter_fn=filter_fn, calibration=calibration)
    if report.quantized:
        TorchstowQuantizer(TorchstowConfig(recipe)).adopt(model)
    return report
