"""A 4-bit model in the shape of Llama-3.2-1B. Its weights are random, which changes no speed."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import torchstow as stow
from benchmarks import smollm
from torchstow.export.targets import gguf

SIZES = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def build() -> Any:
    """Every matrix has 4 bits in groups of 32, the head too. No float weight is ever made."""
    config = transformers.LlamaConfig(**SIZES)  # type: ignore[arg-type]
    with torch.device("meta"):
        model: Any = transformers.LlamaForCausalLM(config)
    torch.manual_seed(0)
    for module in model.model.modules():
        if not hasattr(module, "weight"):
            continue
        weight = torch.ones((), device="cpu").expand(module.weight.shape)
        if weight.ndim == 2:
            weight = stow.IntxTensor.blank(weight, stow.IntxConfig(bits=4))
            weight.codes.view(torch.int64).random_(-(2**63), None)
            weight.scales.random_(2).sub_(0.5).div_(128)
        module.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def as_gguf(model: Any) -> Path:
    """The same codes and scales as ``Q4_0``, with SmolLM2's tokenizer, which no benchmark uses."""
    if not (path := smollm.kept("random-1B.gguf")).exists():
        gguf.write(model, smollm.tokenizer("135M"), unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path
