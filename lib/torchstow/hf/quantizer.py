"""The quantizer that ``from_pretrained`` calls, and its config.

transformers does all the loading, so it also renames, fuses and ties as it always does. It shows the
quantizer each weight that is asked for, and takes back a quantized one. For a float checkpoint that is the
weight, rounded. For a quantized one it is only a placeholder, and the answer comes from our own reader.
"""

import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchstow.cast import Cast
from torchstow.checkpoint.load import load
from torchstow.checkpoint.save import save
from torchstow.checkpoint.verify import verify
from torchstow.formats.model_folder import METHOD
from torchstow.hf import peft
from torchstow.hf.samples import default_calibration
from torchstow.hf.wrapping import by_name, wrap
from torchstow.index import limits
from torchstow.quant.config import IntxConfig, Recipe, recipe_as_json, recipe_from_json
from torchstow.quant.tensor import PARTS, IntxTensor, is_packable
from torchstow.quantize.driver import quantize_weight
from torchstow.quantize.model import dequantize_, quantize_
from torchstow.quantize.selection import (
    Choice,
    check_recipe,
    plan_model,
    plan_of,
    rotates,
    survey,
    warn_of_floats,
)
from torchstow.tensors import slots
from torchstow.tensors.kinds import identity, is_plain


@register_quantization_config(METHOD)
class TorchstowConfig(QuantizationConfigMixin):
    """Pass it as ``from_pretrained(..., quantization_config=...)`` to quantize a model as it is loaded.

    Only one weight at a time is in float. ``save_pretrained`` then writes a folder that ``from_pretrained``
    checks and loads, wherever ``torchstow.hf`` has been imported. A weight that the checkpoint lacks, such
    as a new head, stays in float, so that it can be trained.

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
        check_recipe(self.recipe)
        self.spill_to: Path | None = None  # a folder in which every weight waits, mapped, once it is made

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "recipe": recipe_as_json(self.recipe)}


def quantized_weights(model: nn.Module) -> dict[str, IntxTensor]:
    weights = model.named_parameters(remove_duplicate=False)
    return {key: weight for key, weight in weights if isinstance(weight, IntxTensor)}


def recipe_of(model: nn.Module) -> Recipe:
    """The recipe that describes a quantized model as it is: its commonest config, and the exceptions."""
    configs: dict[str, IntxConfig | None] = {key: w.config for key, w in quantized_weights(model).items()}
    usual = Counter(configs.values()).most_common(1)[0][0]
    configs |= {each.held.name: None for each in survey(model, {"**": usual}) if each.choice}
    return {"*": usual} | {key: config for key, config in configs.items() if config != usual}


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
        self.is_float_source = False
        self._has_own_keys = False
        self._pending: dict[str, Tensor | Choice] = {}  # by the model's key: its weight, or how to make it
        self._on_disk: dict[str, Tensor] = {}  # the weights that the device map puts there, mapped
        self._device_map: dict[str, Any] | None = None
        self._spill_to = quantization_config.spill_to

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        """It is called again when "auto" has become a map."""
        self._device_map = device_map if isinstance(device_map, dict) else None

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, device_map: Any = None, **options: Any
    ) -> None:
        recipe = self.quantization_config.recipe
        saved = _read_quantized(checkpoint_files, mmap=device_map is not None)  # they may not fit in memory
        own = dict(model.named_parameters(remove_duplicate=False))
        keys = {key: _own_key(model, key, own) for key in saved}
        self.is_float_source, self._has_own_keys = not saved, bool(saved) and all(keys.values())
        self._pending = {name: saved[key] for key, name in keys.items() if name}
        if self.is_float_source and not rotates(recipe):
            with _tied(model):
                self._pending |= plan_model(model, recipe)
        # transformers would report the parts as keys that the model lacks, and also a tied head's second key.
        used = {identity(saved[key]) for key in saved if keys[key]}
        ours = [rf"\.({'|'.join(PARTS)})$"] if saved else []
        ours += [f"^{re.escape(key)}$" for key in saved if not keys[key] and identity(saved[key]) in used]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def update_weight_conversions(self, weight_conversions: list[Any], *context: Any) -> list[Any]:
        return [] if self._has_own_keys else weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """What ``device_map`` counts."""
        weight = self._pending.get(param_name)
        if isinstance(weight, Choice):
            weight = IntxTensor.blank(torch.empty_like(param, device="meta"), *weight)
        return param.element_size() if weight is None else weight.nbytes / max(param.numel(), 1)

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        # Once a weight has been made this is false, so transformers checks its shape as it does any other's.
        return param_name in self._pending

    def get_quantize_ops(self) -> ConversionOps:
        return _Replace(self._weight)

    def _weight(self, name: str, value: Tensor) -> Tensor:
        """The weight for a key, given what transformers has read for it, in its dtype and on its device."""
        source, on_disk = self._pending.pop(name, None), get_device(self._device_map, name) == "disk"
        if isinstance(source, Choice) and is_packable(value.ndim, source.transposed, source.flattened):
            weight: Tensor = quantize_weight(name, value, source)
            if on_disk or self.quantization_config.spill_to:
                weight = self._spilled(weight)
        elif isinstance(source, Tensor):
            weight = Cast(value.dtype)(name, source)
            if self._device_map is not None and not on_disk:
                weight = weight.to(value.device, copy=True)
        else:
            return value
        if on_disk:
            self._on_disk[name] = weight
            return value.new_empty(0)  # transformers may write this to its offload folder
        return nn.Parameter(weight, requires_grad=False)

    def _spilled(self, weight: Tensor) -> Tensor:
        """The weight, mapped from a temporary file."""
        if self._spill_to is None:
            self._spill_to = Path(tempfile.mkdtemp(prefix="torchstow-"))
            weakref.finalize(self, shutil.rmtree, self._spill_to, ignore_errors=True)
        save(weight, path := self._spill_to / f"weight-{len(self._pending)}.pt")
        return load(path, mmap=True, verify=False)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        recipe, absent, on_disk = self.quantization_config.recipe, self._pending, self._on_disk
        self._pending, self._on_disk = {}, {}
        _offload(model, on_disk)
        if self.is_float_source and rotates(recipe):
            plan_of(model, survey(model, recipe))  # a refusal comes before the minutes of sampling
            quantize_(model, recipe, calibration=default_calibration(model))
        if self.is_float_source:
            warn_of_floats(dict(model.named_parameters(remove_duplicate=False)), absent, recipe)
        if self.is_float_source and not self.quantization_config.spill_to:
            _copy_floats(model)
        return model

    def adopt(self, model: Any) -> None:
        """Leave a model as ``from_pretrained`` would have left it, had it quantized the model itself."""
        model.is_quantized, model.quantization_method = True, METHOD
        model.hf_quantizer, model.config.quantization_config = self, self.quantization_config

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        """Only a model that saves just its adapter gets this far. See ``saving.py``."""
        return peft.adapter_state(model, None), {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_(model)
        return model if dtype in (None, model.dtype) else model.to(dtype)


def _read_quantized(files: Sequence[str] | None, mmap: bool) -> dict[str, Tensor]:
    """The quantized weights in the files that transformers has found. Every tensor in those is checked."""
    if not files or not any(_header_has(file, b'.codes"') for file in files):
        return {}
    first = Path(files[0])
    indexes = (index for index in sorted(first.parent.glob("*.index*.json")) if len(files) > 1)
    path = next((index for index in indexes if f'"{first.name}"'.encode() in index.read_bytes()), first)
    return {key: value for key, value in load(path, mmap=mmap).items() if isinstance(value, IntxTensor)}


def _header_has(file: str, text: bytes) -> bool:
    """Whether it is a safetensors file with this in its header. transformers refuses a malformed one."""
    if not str(file).endswith(".safetensors"):
        return False
    with open(file, "rb") as opened:
        return text in opened.read(min(int.from_bytes(opened.read(8), "little"), limits.MAX_HEADER_BYTES))


def _own_key(model: Any, saved_key: str, own: Collection[str]) -> str | None:
    """The model's name for a key that a model with another head, or with none, has saved."""
    prefix = f"{model.base_model_prefix}."
    spellings = (saved_key.removeprefix(prefix), prefix + saved_key, saved_key)
    return next((key for key in spellings if key in own), None)


@contextmanager
def _tied(model: Any) -> Iterator[None]:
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


def _offload(model: Any, on_disk: dict[str, Tensor]) -> None:
    """Show accelerate the mapped weights, where it would read placeholders or floats from the checkpoint."""
    ties = model.all_tied_weights_keys.items()
    on_disk = on_disk | {target: on_disk[source] for target, source in ties if source in on_disk}
    for module in model.modules() if on_disk else ():
        hook = getattr(module, "_hf_hook", None)
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False):
                each.weights_map.dataset.state_dict.update(on_disk)
    for held in slots.registered(model).values():
        if held.name in on_disk:
            held.put(nn.Parameter(on_disk[held.name].to("meta"), requires_grad=False))


def _load_checked(load_weights: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers knows no checksums, and leaves float tensors mapped from their files.

    It tells only a quantizer which files it reads, and a float model has none. Hence this wrapper.
    """
    arguments = by_name(load_weights, *args, **kwargs)
    quantizer = getattr(arguments.get("load_config"), "hf_quantizer", None)
    files = [file for file in arguments.get("checkpoint_files") or () if _header_has(file, b'"torchstow')]
    is_checked = isinstance(quantizer, TorchstowQuantizer) and not quantizer.is_float_source
    for file in () if is_checked else files:
        verify(file)
    result = load_weights(*args, **kwargs)
    if files and (is_checked or quantizer is None):
        _copy_floats(arguments["model"])
    return result


wrap(PreTrainedModel, "_load_pretrained_model", _load_checked)


def _copy_floats(model: nn.Module) -> None:
    """After this, the files that the model was loaded from may change."""
    for held in slots.registered(model).values():
        if is_plain(held.tensor) and held.tensor.is_cpu:
            held.tensor.data = held.tensor.data.clone()
