"""What a family of language models is, and what one of its models is made of.

The decoder's kernels and the GGUF writer read a :class:`Transformer`, and never the model that it describes.
A module is known by its role, and the roles have GGUF's names, such as ``attn_q``.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

#: The roles of a layer's linear layers, in the order in which they run.
PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@dataclass(frozen=True)
class Family:
    """All that sets one family apart. The two functions take a model's config and a layer's index."""

    name: str  #: as in the name of transformers' class, before ``ForCausalLM``
    model_roles: Mapping[str, str]  #: the path of each module outside the layers
    layer_roles: Mapping[str, str]  #: the path of each module within a layer
    window: Callable[[Any, int], int | None]  #: how many positions a token sees, if that is limited
    has_rope: Callable[[Any, int], bool]  #: whether queries and keys are turned by their position
    gguf: "GgufArchitecture | None"


@dataclass(frozen=True)
class GgufArchitecture:
    """What llama.cpp's code for a family expects, and what it can't do."""

    name: str
    #: transformers turns feature i of a head together with i + half. This says that llama.cpp takes i + 1.
    adjacent_pairs: bool
    biases: tuple[str, ...]  #: the roles that may have a bias
    rope_types: tuple[str, ...]
    any_head_size: bool  #: whether the heads together may be wider or narrower than the model


@dataclass(frozen=True)
class Layer:
    modules: Mapping[str, Any]  #: by role
    window: int | None
    has_rope: bool


@dataclass(frozen=True)
class Transformer:
    """One model. The modules are its own, so nothing is copied."""

    family: Family
    modules: Mapping[str, Any]  #: those outside the layers, by role
    layers: list[Layer]
    heads: int
    key_heads: int
    head_size: int
    epsilon: float  #: of the norms
    scaling: float  #: of attention's scores
    context: int  #: the longest text that it was made for
    rope: Mapping[str, Any]  #: the config's ``rope_parameters``
    rotary: Any  #: the module that gives each position's cosines and sines

    @property
    def embedding(self) -> nn.Embedding:
        return self.modules["token_embd"]

    @property
    def head(self) -> nn.Linear:
        return self.modules["output"]

    @property
    def gguf(self) -> GgufArchitecture:
        assert self.family.gguf is not None
        return self.family.gguf

    def exact_frequencies(self) -> Tensor:
        """The rotary frequencies in float32. The model's own are rounded if it was cast."""
        return type(self.rotary)(self.rotary.config).inv_freq
