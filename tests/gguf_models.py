"""A tiny model of each family and variant that GGUF holds, for the tests of both directions."""

import torchstow as stow
from small_models import TOKENS, tokenizer

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 3}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
LONG_PHI = {
    "max_position_embeddings": 2048,
    "original_max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.5,
        "short_factor": [1.0, 1.5, 2.0, 3.0],
        "long_factor": [2.0, 4.0, 8.0, 9.0],
    },
}
SCALED_GEMMA = {
    "layer_types": ["full_attention", "sliding_attention"],
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": LINEAR | {"rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    },
}
VARIANTS = {
    "tied Llama": ("Llama", {"tie_word_embeddings": True}),
    "Llama 3": ("Llama", {"rope_parameters": LLAMA_3}),
    "linear Llama": ("Llama", {"rope_parameters": LINEAR}),
    "Llama with biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "YaRN Llama": ("Llama", {"rope_parameters": YARN}),
    "Mistral": ("Mistral", {}),
    "Qwen2": ("Qwen2", {}),
    "YaRN Qwen2": ("Qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "linear Qwen2": ("Qwen2", {"rope_parameters": LINEAR}),
    "Qwen3": ("Qwen3", {"head_dim": 32}),
    "YaRN Qwen3": ("Qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "Qwen3Moe": ("Qwen3Moe", EXPERTS | {"head_dim": 32}),
    "SmolLM3": ("SmolLM3", {"num_hidden_layers": 4}),
    "Gemma3": ("Gemma3", GEMMA | {"num_hidden_layers": 6}),
    "scaled Gemma3": ("Gemma3", GEMMA | SCALED_GEMMA),
    "Phi3": ("Phi3", {"sliding_window": 100}),
    "long Phi3": ("Phi3", LONG_PHI),
}


def export(model, folder, **options):
    options = {"tokenizer": tokenizer()} | options
    return stow.export(model, TOKENS, folder / "m.gguf", target="gguf", **options)
