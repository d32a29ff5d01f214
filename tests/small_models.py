"""Tiny random models of transformers, and a tokenizer for them."""

import copy

import torch
import transformers

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
TOKENS = torch.tensor([[5, 17, 3, 90, 41, 7, 66, 12]])


def causal(family="Llama", **settings):
    """Its norms and biases are random too, so that a mistake in using them shows."""
    torch.manual_seed(0)
    kind = getattr(transformers, "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config")
    config = kind(**SIZES | copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.3 * torch.randn_like(vector)
    return model


def tokenizer():
    """Byte-pair encoding of GPT-2's kind, with a chat template."""
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer()
    text = "It is the tokens, and they will cost so much. The cat sat on the mat in the café."
    trained.train_from_iterator([text] * 2, vocab_size=300, special_tokens=["<end>"], show_progress=False)
    template = "{% for turn in messages %}{{ turn['content'] }}<end>{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<end>", chat_template=template
    )
