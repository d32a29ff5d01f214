"""Models in the shapes of Llama-3.2-1B and Llama-3.1-8B. Their weights are random, which changes no speed."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import torchstow as stow
from benchmarks import smollm
from torchstow.export.targets import gguf

_BOTH = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
_SHAPES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}


def _config(size: str) -> Any:
    sizes: dict[str, Any] = _BOTH | _SHAPES[size]
    return transformers.LlamaConfig(**sizes, max_position_embeddings=4096, tie_word_embeddings=size == "1B")


def build(size: str) -> Any:
    """Every matrix has 4 bits in groups of 32, the head too. No float weight is ever made."""
    with torch.device("meta"):
        model: Any = transformers.LlamaForCausalLM(config := _config(size))
    torch.manual_seed(0)
    for module in model.modules():
        if not hasattr(module, "weight"):
            continue
        weight = torch.ones((), device="cpu").expand(module.weight.shape)
        if weight.ndim == 2:
            weight = stow.IntxTensor.blank(weight, stow.IntxConfig(bits=4))
            weight.codes.view(torch.int64).random_(-(2**63), None)
            weight.scales.random_(2).sub_(0.5).div_(128)
        module.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


# Both kinds of file have SmolLM2's tokenizer, which no benchmark uses.


def as_gguf(model: Any, size: str) -> Path:
    """The same codes and scales, as ``Q4_0``."""

    def write(path: Path) -> None:
        gguf.write(model, smollm.tokenizer("135M"), path)

    return smollm.kept(f"random-{size}.gguf", write)


def in_float(size: str) -> Path:
    """A folder with a model of that shape in bfloat16, for other runtimes to quantize in their own ways."""

    def write(folder: Path) -> None:
        model = transformers.AutoModelForCausalLM.from_config(_config(size), dtype=torch.bfloat16)
        model.save_pretrained(folder)
        smollm.tokenizer("135M").save_pretrained(folder)

    return smollm.kept(f"random-{size}", write)
