"""Llama: RMS norms, rotary positions, heads that share keys, and a gated SiLU network."""

from torchstow.llm.architectures.description import PROJECTIONS, Family, GgufArchitecture

LLAMA = Family(
    name="Llama",
    model_type="llama",
    model_roles={"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    layer_roles={
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    },
    window=lambda config, index: None,
    has_rope=lambda config, index: True,
    gguf=GgufArchitecture(
        "llama",
        adjacent_pairs=True,
        biases=PROJECTIONS,
        rope_types=("default", "linear", "yarn", "llama3"),
    ),
    classes=("Embedding", "SiLU", "SiLUActivation"),
)
