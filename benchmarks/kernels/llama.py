"""llama.cpp as a peer: the same model as GGUF, quantized by llama.cpp itself, and driven token by token."""

import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from torch import Tensor

_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)


def write_gguf(model: Any, path: Path) -> None:
    """Write a transformers Llama as float32 GGUF, without a tokenizer."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            weight = _pair_rotary_halves(weight, config.head_dim)
        if (known := names.get_name(name, try_suffixes=[".weight"])) is None:
            raise ValueError(f"llama.cpp has no name for {name!r}")
        writer.add_tensor(known, weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_rotary_halves(weight: Tensor, head_size: int) -> Tensor:
    """transformers rotates feature i of a head with i + half; llama.cpp rotates neighbours."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def quantize(source: Path, target: Path, *, pure: bool) -> None:
    """Make Q4_0. By default llama.cpp keeps the output layer at more bits; ``pure`` makes that 4 too."""
    llama_cpp.llama_log_set(_SILENT, None)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, pure
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")


class Llama:
    """Greedy decoding through llama.cpp's C interface, with none of its Python wrapper's overhead."""

    def __init__(self, path: Path, threads: int, max_length: int, *, flash_attention: bool) -> None:
        llama_cpp.llama_log_set(_SILENT, None)
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = max_length, threads, threads
        options.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))

    def stream(self, prompt: Sequence[int]) -> Iterator[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        tokens = list(prompt)
        while True:
            array = (llama_cpp.llama_token * len(tokens))(*tokens)
            if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens))):
                raise RuntimeError("llama.cpp could not decode")
            logits = llama_cpp.llama_get_logits_ith(self.context, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())]
            yield tokens[0]


def features() -> str:
    """The instruction sets that llama.cpp was built for."""
    return f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}"
