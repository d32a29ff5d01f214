"""The plan: which weights are quantized, with which config and along which axis. It reads no values."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchstow.errors import KeyMatchError, warn
from torchstow.quant.config import COMPUTE_DTYPES, IntxConfig, Recipe, needs_calibration, recipe_from_json
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize import fragile, updates
from torchstow.quantize.adapters import Adapter, adapters_for
from torchstow.tensors import slots
from torchstow.tensors.kinds import identity
from torchstow.tensors.slots import Held, Slot
from torchstow.text import human, listing

#: Called with a layer and its name; false leaves the layer in float.
Filter = Callable[[nn.Module, str], bool]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_ATTENTION_WEIGHT = re.compile(r"(in|q|k|v)_proj_weight")
_RECURRENT_WEIGHT = re.compile(r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?")
_NEGLIGIBLE = 0.01  # the share of a checkpoint that may stay in float without a warning


class Choice(NamedTuple):
    """How to quantize one weight. The fields are those of an ``IntxTensor``."""

    config: IntxConfig
    transposed: bool
    flattened: bool = False


#: The choice for each key that is to be quantized. Every key of a tie is in it.
Plan = dict[str, Choice]


class Candidate(NamedTuple):
    """A parameter of two or more dimensions, with how it is to be quantized.

    ``reason`` says why it is not, or why it gets more bits than the recipe's default.
    """

    held: Held
    choice: Choice | None
    reason: str

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.held.slots)


# For a module.


def plan_model(model: nn.Module, recipe: Recipe) -> Plan:
    """The plan for a model that is quantized as it is read, and so without calibration."""
    if rotates(recipe):
        raise needs_calibration()
    return plan_of(model, survey(model, recipe))


def plan_of(model: nn.Module, candidates: Iterable[Candidate]) -> Plan:
    """The plan that quantizes the chosen candidates, unless that would spoil the model."""
    plan = {name: each.choice for each in candidates if each.choice for name in each.names}
    lossy = updates.lossy_bits(model)
    for adapter in adapters_for(model):
        adapter.check_plan(model, plan)
        lossy = adapter.saved_lossy_bits(model) | lossy
    updates.check_updates_survive(lossy, {name: choice.config.bits for name, choice in plan.items()})
    return plan


def survey(model: nn.Module, recipe: Recipe, filter_fn: Filter | None = None) -> list[Candidate]:
    """Decide on every parameter of two or more dimensions. Tied ones are decided together."""
    adapters = adapters_for(model)
    trained = {layer for adapter in adapters for layer in adapter.trained_layers(model)}
    matrices = [
        held
        for held in slots.registered(model).values()
        if isinstance(held.tensor, nn.Parameter)
        and not nn.parameter.is_lazy(held.tensor)
        and held.tensor.ndim >= 2
    ]
    check_recipe(recipe, [slot.name for held in matrices for slot in held.slots])
    all_axes = [[_is_transposed(slot, held.tensor, adapters) for slot in held.slots] for held in matrices]
    patterns = _patterns(recipe, weights=sum(None not in axes for axes in all_axes))

    def obstacle(slot: Slot, transposed: bool | None) -> str:
        if transposed is None:
            return f"no kernel for {type(slot.module).__name__}.{slot.leaf}"
        if getattr(slot.module, "max_norm", None) is not None:
            return "max_norm rewrites the weight"
        if slot.module in trained:
            return "an adapter trains it"
        if filter_fn is not None and not filter_fn(slot.module, slot.name.rpartition(".")[0]):
            return "excluded by filter_fn"
        return ""

    def decide(held: Held, axes: list[bool | None]) -> Candidate:
        for slot, transposed in zip(held.slots, axes, strict=True):
            if reason := obstacle(slot, transposed):
                return Candidate(
                    held, None, reason if slot.name == held.name else f"tied to {slot.name}: {reason}"
                )
        if reason := _weight_obstacle(held.tensor):
            return Candidate(held, None, reason)
        flattened = any(isinstance(slot.module, _CONVOLUTIONS) for slot in held.slots)
        config, reason = _config_for(patterns, [s.name for s in held.slots], held.tensor.shape, flattened)
        return Candidate(held, Choice(config, any(axes), flattened) if config else None, reason)

    return [decide(held, axes) for held, axes in zip(matrices, all_axes, strict=True)]


def _is_transposed(slot: Slot, weight: Tensor, adapters: list[Adapter]) -> bool | None:
    """Whether a layer's weight is [inputs, outputs]. None if no kernel runs that layer."""
    if isinstance(slot.module, nn.MultiheadAttention):
        return False if _ATTENTION_WEIGHT.fullmatch(slot.leaf) else None
    if isinstance(slot.module, nn.RNNBase | nn.RNNCellBase):
        return False if _RECURRENT_WEIGHT.fullmatch(slot.leaf) else None
    if isinstance(slot.module, _CONVOLUTIONS):
        return False if slot.leaf == "weight" and weight.ndim in (3, 4, 5) else None
    if isinstance(slot.module, nn.Linear | nn.Embedding):
        return False if slot.leaf == "weight" and weight.ndim == 2 else None
    answers = (adapter.is_transposed(slot.module, weight) for adapter in adapters)
    return next((answer for answer in answers if answer is not None), None)


def _weight_obstacle(weight: Tensor) -> str:
    if isinstance(weight, IntxTensor):
        return "already quantized"
    if weight.dtype not in COMPUTE_DTYPES:
        return f"{weight.dtype} is not float32, bfloat16 or float16"
    if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided:
        return "not a plain dense tensor"
    return ""


# For a file.


def plan_file(
    saved: Mapping[str, Tensor],
    recipe: Recipe,
    model: nn.Module | None = None,
    saved_names: Mapping[str, str] | None = None,
) -> Plan:
    """The plan for a checkpoint, by the file's keys. It warns of the matrices that stay in float.

    Args:
        saved: A meta tensor for each of the file's tensors. Tied keys have the same one.
        model: The module that decides. Without it, names and shapes do.
        saved_names: The file's key for each of the model's.
    """
    floats = {name: tensor for name, tensor in saved.items() if not _weight_obstacle(tensor)}
    if model is None:
        plan = _plan_by_names(floats, recipe)
    else:
        wanted = plan_model(model, recipe)
        keys = {name: key for key, name in (saved_names or {}).items() if key in wanted and name in floats}
        if wrong := [
            name for name, key in keys.items() if saved[name].shape != model.get_parameter(key).shape
        ]:
            raise KeyMatchError(
                f"The shapes of {listing(wrong)} are not the model's. Pass the model that was saved."
            )
        plan = {name: wanted[key] for name, key in keys.items()}
    if plan:
        warn_of_floats(saved, plan, recipe)
    else:
        matrices = [name for name, tensor in saved.items() if _is_float_matrix(tensor)]
        left = f" All of the checkpoint stays as it is: {listing(matrices)}." if matrices else ""
        warn(f"Nothing was quantized: the config selects no layer's float weight.{left}")
    return plan


def _plan_by_names(floats: Mapping[str, Tensor], recipe: Recipe) -> Plan:
    """What ``survey`` would choose, as far as names and shapes tell."""
    if rotates(recipe):
        raise needs_calibration()
    check_recipe(recipe, [name for name, tensor in floats.items() if tensor.ndim >= 2])
    matrices = {name: tensor for name, tensor in floats.items() if _is_layers_weight(name, floats)}
    transposed, ties = _transposed_weights(floats), _ties(matrices)
    patterns = _patterns(recipe, weights=len(ties))
    plan: Plan = {}
    for names in ties:
        flattened = len(shape := floats[names[0]].shape) > 2
        if config := _config_for(patterns, names, shape, flattened)[0]:
            plan |= dict.fromkeys(names, Choice(config, not transposed.isdisjoint(names), flattened))
    return plan


def _is_layers_weight(name: str, tensors: Mapping[str, Tensor]) -> bool:
    weight, leaf = tensors[name], name.rpartition(".")[2]
    if leaf != "weight":
        return weight.ndim == 2 and bool(
            _ATTENTION_WEIGHT.fullmatch(leaf) or _RECURRENT_WEIGHT.fullmatch(leaf)
        )
    bias = tensors.get(name.removesuffix("weight") + "bias")
    is_norm = bias is not None and bias.shape == weight.shape  # a LayerNorm over several dimensions
    return 2 <= weight.ndim <= 5 and not is_norm


def _transposed_weights(tensors: Mapping[str, Tensor]) -> set[str]:
    """A bias has one entry per output, which tells the axis. A square layer follows siblings that agree."""
    axes: dict[str, dict[str, bool | None]] = {}  # by parent module, whether each weight is transposed
    for name, weight in tensors.items():
        *parents, _, leaf = ["", *name.split(".")]
        bias = tensors.get(name.removesuffix("weight") + "bias")
        if leaf == "weight" and weight.ndim == 2 and bias is not None:
            square = weight.shape[0] == weight.shape[1]
            axes.setdefault(".".join(parents), {})[name] = None if square else bias.shape == weight.shape[1:]
    return {
        name
        for siblings in axes.values()
        if (known := set(siblings.values()) - {None})
        for name, transposed in siblings.items()
        if transposed or known == {True}
    }


def warn_of_floats(tensors: Mapping[str, Tensor], quantized: Container[str], recipe: Recipe) -> None:
    """Name the matrices that stay in float though the recipe asks for them, unless they hardly count."""
    left, total, patterns = {}, 0, _patterns(recipe)
    for names in _ties(tensors):
        tensor = tensors[names[0]]
        total += (nbytes := tensor.numel() * tensor.element_size())
        if not _is_float_matrix(tensor) or any(name in quantized for name in names):
            continue
        is_convolution = tensor.ndim > 2 and _is_layers_weight(names[0], tensors)
        if _config_for(patterns, names, tensor.shape, is_convolution)[0]:
            left[names[0]] = nbytes
    if (nbytes := sum(left.values())) > total * _NEGLIGIBLE:
        warn(
            f"{listing(sorted(left, key=lambda name: -left[name]))} stayed in float: {human(nbytes)}, which "
            f"is {nbytes / total:.0%} of the checkpoint's tensors. Only the weights of linear, attention, "
            "embedding, convolution and recurrent layers are quantized, and only where the file's keys are "
            "the model's. To say that this is meant, give the others None in the recipe, or leave them out "
            "with key=."
        )


def _is_float_matrix(tensor: Tensor) -> bool:
    return tensor.ndim >= 2 and tensor.is_floating_point() and not isinstance(tensor, IntxTensor)


def _ties(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of each distinct tensor."""
    names: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(identity(tensor), []).append(name)
    return list(names.values())


# A recipe's patterns.


def check_recipe(recipe: Recipe, names: Sequence[str] | None = None) -> None:
    """Refuse anything but a recipe. With ``names``, a pattern that matches none of them is a typo."""
    for pattern in _patterns(recipe):
        if names is not None and pattern != "*" and not any(_matches(name, pattern) for name in names):
            raise ValueError(f"The pattern {pattern!r} matches no weight. There are {listing(names)}.")


def rotates(recipe: Recipe) -> bool:
    """Whether any of a recipe's configs needs calibration."""
    return any(config and config.rotate for config in _patterns(recipe).values())


def _patterns(recipe: Recipe, weights: int | None = None) -> Mapping[str, IntxConfig | None]:
    """A recipe as a dict. If the model has only one of ``weights``, the default can only mean that one."""
    configs = {"*": recipe} if isinstance(recipe, IntxConfig) else recipe
    configs = recipe_from_json(configs) if isinstance(configs, Mapping) else configs
    if not isinstance(configs, Mapping) or not all(
        isinstance(pattern, str) and isinstance(config, IntxConfig | None)
        for pattern, config in configs.items()
    ):
        raise TypeError(
            f"Expected an IntxConfig, or a dict from name pattern to IntxConfig or None, not {recipe!r}"
        )
    return {"**": configs["*"], **configs} if weights == 1 and "*" in configs else configs


def _config_for(
    patterns: Mapping[str, IntxConfig | None],
    names: Sequence[str],
    shape: Sequence[int],
    is_convolution: bool,
) -> tuple[IntxConfig | None, str]:
    """A weight's config, and a reason for the report.

    The longest pattern (wildcards not counted) that matches any of its names decides. ``"*"`` is only the
    default: it comes last, and spares fragile weights.
    """
    matching = [each for each in patterns if each != "*" and any(_matches(name, each) for name in names)]
    pattern = max(matching, key=lambda each: len(each.replace("*", "")), default="*")
    if (config := patterns.get(pattern)) is None:
        return None, "no config selects it"
    return fragile.protect(config, names, shape, is_convolution) if pattern == "*" else (config, "")


def _matches(name: str, pattern: str) -> bool:
    """Whether the glob matches a run of whole dotted parts: ``mlp`` and ``layers.0`` do, ``ml`` does not."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
