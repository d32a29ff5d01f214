"""Which weights are quantized, with which config and along which axis: for a module, or for a file."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn

from torchstow.errors import warn
from torchstow.quant.config import COMPUTE_DTYPES, IntxConfig, Recipe
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors import slots
from torchstow.tensors.kinds import identity
from torchstow.text import human, listing

#: Called with a layer and its name; false leaves the layer in float.
Filter = Callable[[nn.Module, str], bool]

# What GPT-2 calls its Conv1D layers. GPT-Neo and StarCoder give the same names to Linear layers.
_CONV1D_NAMES = ("c_attn", "q_attn", "c_fc", "c_proj")
_MATRIX_NAMES = ("weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_NEGLIGIBLE = 0.01  # the share of a checkpoint that may stay in float without a warning


class Choice(NamedTuple):
    """How to quantize one weight. ``transposed`` weights are stored as [inputs, outputs]."""

    config: IntxConfig
    transposed: bool


@dataclass
class Candidate:
    """One parameter, under every name it has, and what becomes of it."""

    weight: Tensor
    owners: dict[str, nn.Module] = field(default_factory=dict)
    choice: Choice | None = None
    reason: str = ""

    @property
    def name(self) -> str:
        return next(iter(self.owners))


def survey(model: nn.Module, recipe: Recipe, filter_fn: Filter | None = None) -> list[Candidate]:
    """Decide on every parameter of two or more dimensions. Tied ones are decided together."""
    candidates = {
        key: Candidate(held.tensor, {slot.name: slot.module for slot in held.slots})
        for key, held in slots.registered(model).items()
        if isinstance(held.tensor, nn.Parameter)
        and not nn.parameter.is_lazy(held.tensor)
        and held.tensor.ndim >= 2
    }
    patterns = _Patterns(recipe, (name for each in candidates.values() for name in each.owners))
    for candidate in candidates.values():
        config = patterns.config_for(candidate.owners)
        candidate.reason = _obstacle(candidate, filter_fn) or ("" if config else "no config selects it")
        if config and not candidate.reason:
            candidate.choice = Choice(config, any(map(_is_transposed, candidate.owners.values())))
    return list(candidates.values())


def plan_model(model: nn.Module, recipe: Recipe) -> dict[str, Choice]:
    """The choice for each state dict key that is to be quantized."""
    return {name: each.choice for each in survey(model, recipe) if each.choice for name in each.owners}


def plan_file(tensors: Mapping[str, Tensor], recipe: Recipe) -> dict[str, Choice]:
    """The same from names and shapes alone: every float matrix called ``weight``, and attention's."""
    ties: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        if name.rpartition(".")[2] in _MATRIX_NAMES and tensor.ndim == 2 and not _weight_obstacle(tensor):
            ties.setdefault(identity(tensor), []).append(name)
    patterns = _Patterns(recipe, (name for name, tensor in tensors.items() if tensor.ndim >= 2))
    transposed = _conv1d_weights(tensors)
    return {
        name: Choice(config, not transposed.isdisjoint(names))
        for names in ties.values()
        if (config := patterns.config_for(names))
        for name in names
    }


def warn_of_floats(tensors: Mapping[str, Tensor], quantized: Container[str], recipe: Recipe) -> None:
    """Name the matrices that stay in float though the recipe asks for them, unless they hardly count."""
    patterns = _Patterns(recipe, None)
    ties: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        ties.setdefault(identity(tensor), []).append(name)
    left, total = {}, 0
    for names in ties.values():
        tensor = tensors[names[0]]
        total += (nbytes := tensor.numel() * tensor.element_size())
        is_float_matrix = (
            tensor.ndim >= 2 and tensor.is_floating_point() and not isinstance(tensor, IntxTensor)
        )
        if is_float_matrix and not any(name in quantized for name in names) and patterns.config_for(names):
            left[names[0]] = nbytes
    if (nbytes := sum(left.values())) > total * _NEGLIGIBLE:
        warn(
            f"{listing(sorted(left, key=lambda name: -left[name]))} stayed in float: {human(nbytes)}, which "
            f"is {nbytes / total:.0%} of the checkpoint's tensors. Only the weight matrices of linear, "
            "attention and embedding layers are quantized, and only where the file's keys are the model's. "
            "To say that this is meant, give the others None in the recipe, or leave them out with key=."
        )


def _conv1d_weights(tensors: Mapping[str, Tensor]) -> set[str]:
    """A bias has one entry per output, which tells the axis; square layers follow their siblings."""
    family: dict[str, set[str]] = {}
    transposed_in = set()
    for name, weight in tensors.items():
        *parents, layer, leaf = ["", *name.split(".")]
        if leaf == "weight" and weight.ndim == 2:
            parent = ".".join(parents)
            bias = tensors.get(name.removesuffix("weight") + "bias")
            if bias is not None and bias.shape == weight.shape[1:]:
                if weight.shape[0] != weight.shape[1]:
                    transposed_in.add(parent)
                if weight.shape[0] != weight.shape[1] or layer in _CONV1D_NAMES:
                    family.setdefault(parent, set()).add(name)
    return {name for parent in transposed_in for name in family[parent]}


def _is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, ``x @ weight + bias``. Known by name, so as not to import it."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _is_experts(module: nn.Module) -> bool:
    """Whether it holds a mixture of experts as transformers does: a stack of matrices in one parameter."""
    return "Experts" in type(module).__name__ and hasattr(module, "is_transposed")


def _is_transposed(module: nn.Module) -> bool:
    return bool(module.is_transposed) if _is_experts(module) else _is_conv1d(module)


def _has_kernel(module: nn.Module, leaf: str, weight: Tensor) -> bool:
    if weight.ndim != 2:
        return weight.ndim == 3 and _is_experts(module)
    if isinstance(module, nn.MultiheadAttention):
        return leaf.endswith("_proj_weight")
    return leaf == "weight" and (isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(module))


def _weight_obstacle(weight: Tensor) -> str:
    if isinstance(weight, IntxTensor):
        return "already quantized"
    if weight.dtype not in COMPUTE_DTYPES:
        return f"{weight.dtype} is not float32, bfloat16 or float16"
    if type(weight) not in (Tensor, nn.Parameter) or str(weight.layout) != "torch.strided":
        return "not a plain dense tensor"
    return ""


def _obstacle(candidate: Candidate, filter_fn: Filter | None) -> str:
    """Why the parameter stays as it is, or nothing."""
    for name, module in candidate.owners.items():
        layer, _, leaf = name.rpartition(".")
        tie = f"tied to {name}: " if name != candidate.name else ""
        if not _has_kernel(module, leaf, candidate.weight):
            return f"{tie}no kernel for {type(module).__name__}.{leaf}"
        if getattr(module, "max_norm", None) is not None:
            return f"{tie}max_norm rewrites the weight"
        if filter_fn is not None and not filter_fn(module, layer):
            return f"{tie}excluded by filter_fn"
    return _weight_obstacle(candidate.weight)


def rotates(recipe: Recipe) -> bool:
    """Whether any of a recipe's configs needs calibration."""
    return any(config and config.rotate for config in _Patterns(recipe, None).configs.values())


class _Patterns:
    """A recipe's patterns. One that matches nothing is a typo, and is refused."""

    def __init__(self, recipe: Recipe, names: Iterable[str] | None) -> None:
        self.configs = {"*": recipe} if isinstance(recipe, IntxConfig) else recipe
        if not isinstance(self.configs, Mapping) or not all(
            isinstance(pattern, str) and isinstance(config, IntxConfig | None)
            for pattern, config in self.configs.items()
        ):
            raise TypeError(
                f"Expected an IntxConfig, or a dict from name pattern to IntxConfig or None, not {recipe!r}"
            )
        if names is None:
            return
        names = list(names)
        for pattern in self.configs:
            if pattern != "*" and not any(_matches(name, pattern) for name in names):
                raise ValueError(f"The pattern {pattern!r} matches no weight. There are {listing(names)}.")

    def config_for(self, names: Iterable[str]) -> IntxConfig | None:
        """The config of the longest pattern (wildcards not counted) that matches any of the names."""
        matching = [pattern for pattern in self.configs if any(_matches(name, pattern) for name in names)]
        if not matching:
            return None
        return self.configs[max(matching, key=lambda pattern: len(pattern.replace("*", "")))]


def _matches(name: str, pattern: str) -> bool:
    """Whether the glob matches a run of whole dotted parts: ``mlp`` and ``layers.0`` do, ``ml`` does not."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
