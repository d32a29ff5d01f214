"""What a family of language models is, and what one of its models is made of.

The decoder's kernels and the GGUF writer read a :class:`Transformer`, and never the model that it describes.
The GGUF reader has only the :class:`Family`. A module is known by its role, and the roles have GGUF's names,
such as ``attn_q``.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import Tensor, nn

#: The roles of Llama's linear layers, in the order in which they run.
PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


class UnsupportedModel(Exception):
    """A model needs its own ``forward``. The message is a clause that says why."""


class Feature(Enum):
    """What a model may do that Llama does not. Whoever runs a model says which of these it can do too."""

    FUSED = "one layer makes its queries, keys and values, and one its gates and their inputs"
    PARTIAL_ROPE = "positions turn only a part of each head"
    CHANGING_ROPE = "its rotations change with the text's length"
    LOCAL_ROPE = "its layers with a window have rotations of their own"
    GELU = "its gates are GELU"
    POST_NORMS = "it has a norm after each attention and each network"
    OFFSET_NORMS = "its norms multiply by one plus their weights"
    SCALED_EMBEDDING = "it multiplies its embedding by the root of its width"
    CAPPED_LOGITS = "it caps its logits"
    EXPERTS = "it is a mixture of experts"


def _nothing(*_: Any) -> dict[str, Any]:
    return {}


@dataclass(frozen=True)
class GgufArchitecture:
    """What llama.cpp's code for a family expects, and what it can't do."""

    name: str
    #: transformers turns feature i of a head together with i + half. This says that llama.cpp takes i + 1.
    adjacent_pairs: bool = False
    biases: tuple[str, ...] = ()  #: the roles that may have a bias
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    any_head_size: bool = True  #: whether the heads together may be wider or narrower than the model
    windows: bool = False  #: whether it applies a sliding window
    #: The settings that only this family has, by their key in a file. Raises :class:`UnsupportedModel`.
    settings: Callable[["Transformer"], dict[str, Any]] = _nothing
    #: The reverse. It takes those settings out of its first argument, and is given the config so far.
    config: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]] = _nothing


@dataclass(frozen=True)
class Family:
    """All that sets one family apart. ``window`` and ``has_rope`` take a config and a layer's index."""

    name: str  #: as in the name of transformers' class, before ``ForCausalLM``
    model_type: str  #: as in ``config.json``
    model_roles: Mapping[str, str]  #: the path of each module outside the layers
    layer_roles: Mapping[str, str]  #: the path of each module within a layer
    window: Callable[[Any, int], int | None]  #: how many positions a token sees, if that is limited
    has_rope: Callable[[Any, int], bool]  #: whether queries and keys are turned by their position
    gguf: GgufArchitecture
    classes: tuple[str, ...]  #: those of a stock model's modules that aren't linear or named for the family
    features: tuple[Feature, ...] = ()  #: those that each of its models has
    #: A layer's stacks of experts, by path. GGUF cuts each expert's rows into a tensor for each role.
    stacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def gguf_names(self, depth: int) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each key that a state dict may have, and the names of the tensors that hold it in a GGUF file."""
        for role, path in self.model_roles.items():
            yield f"{path}.weight", (f"{role}.weight",)
        for index in range(depth):
            layer, block = f"model.layers.{index}", f"blk.{index}"
            for role, path in self.layer_roles.items():
                for leaf in ("weight", "bias") if role in self.gguf.biases else ("weight",):
                    yield f"{layer}.{path}.{leaf}", (f"{block}.{role}.{leaf}",)
            for path, roles in self.stacks.items():
                yield f"{layer}.{path}", tuple(f"{block}.{role}.weight" for role in roles)

    def pairs_rows(self, gguf_name: str) -> bool:
        """Whether llama.cpp has each head's rows of this tensor in another order."""
        return self.gguf.adjacent_pairs and gguf_name.split(".")[-2] in ("attn_q", "attn_k")

    def adds_one(self, gguf_name: str) -> bool:
        """Whether llama.cpp has one more than each of this tensor's values."""
        return Feature.OFFSET_NORMS in self.features and gguf_name.endswith("norm.weight")


@dataclass(frozen=True)
class Layer:
    modules: Mapping[str, Any]  #: by role
    window: int | None
    has_rope: bool


@dataclass(frozen=True)
class Transformer:
    """One model. The modules are its own, so nothing is copied."""

    family: Family
    features: tuple[Feature, ...]
    config: Any
    modules: Mapping[str, Any]  #: those outside the layers, by role
    layers: list[Layer]
    heads: int
    key_heads: int
    head_size: int
    rotary_size: int  #: how many of a head's first features are turned
    epsilon: float  #: of the norms
    scaling: float  #: of attention's scores
    context: int  #: the longest text that it was made for
    rope: Mapping[str, Any]  #: the config's ``rope_parameters``; with ``LOCAL_ROPE``, of the other layers
    #: The module that gives each position's cosines and sines. With ``LOCAL_ROPE`` it also takes a layer's
    #: entry in ``config.layer_types``.
    rotary: Any

    @property
    def embedding(self) -> nn.Embedding:
        return self.modules["token_embd"]

    @property
    def head(self) -> nn.Linear:
        return self.modules["output"]

    def exact_frequencies(self) -> Tensor:
        """The rotary frequencies in float32. The model's own are rounded if it was cast."""
        return type(self.rotary)(self.rotary.config).inv_freq
