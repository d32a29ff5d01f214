"""llama.cpp as a peer: the same model as GGUF, quantized by llama.cpp itself, and driven token by token."""

import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor, nn

from torchstow.llm.runner import shared_length

_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)


@torch.no_grad()
def importance(model: Any, samples: Iterable[Tensor]) -> dict[str, Tensor]:
    """An importance matrix as llama-imatrix makes it: the mean square of each input of each inner layer."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    layers = {layer: name for name, layer in model.named_modules() if name.endswith("_proj")}
    squares: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def watch(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        squares[layer].append(inputs[0].flatten(0, -2).square().mean(0))

    hooks = [layer.register_forward_pre_hook(watch) for layer in layers]
    for tokens in samples:
        model.model(tokens)
    for hook in hooks:
        hook.remove()
    return {f"{names.get_name(layers[each])}.weight": torch.stack(squares[each]).mean(0) for each in layers}


def quantize(source: Path, target: Path, kind: str, matrix: Mapping[str, Tensor] | None = None) -> Path:
    """Make a type such as ``"Q4_0"``. llama.cpp gives the head more bits, except in ``"pure Q4_0"``."""
    llama_cpp.llama_log_set(_SILENT, None)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.removeprefix('pure ')}")
    options.pure = kind.startswith("pure ")
    if matrix:
        floats, entry = ctypes.POINTER(ctypes.c_float), llama_cpp.llama_model_imatrix_data
        entries = [entry(k.encode(), ctypes.cast(v.data_ptr(), floats), len(v)) for k, v in matrix.items()]
        options.imatrix = (entry * (len(entries) + 1))(*entries)  # an empty entry ends the list
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return target


class Llama:
    """A model behind llama.cpp's C interface, with none of its Python wrapper's overhead."""

    def __init__(self, path: Path, max_length: int, *, flash_attention: bool = False) -> None:
        llama_cpp.llama_log_set(_SILENT, None)
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.n_ctx, options.flash_attn_type = max_length, int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.text: list[int] = []  # the tokens in the cache

    def _read(self, tokens: list[int], position: int, outputs: int = 1) -> np.ndarray:
        """Put tokens in the cache from ``position`` on, and return the logits after the last ``outputs``."""
        if position < len(self.text):
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, position, -1)
        self.text[position:] = tokens
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(array, len(tokens))
        if outputs > 1:
            batch.logits = (ctypes.c_int8 * outputs)(*[1] * outputs)
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (outputs, self.vocabulary))

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits at every position of one text."""
        return torch.tensor(self._read(tokens[0].tolist(), 0, tokens.shape[1]))[None]

    def stream(self, prompt: Sequence[int]) -> Iterator[int]:
        """Greedy decoding. As in ``Decoder``, the part of a prompt that is in the cache is not read again."""
        shared = shared_length(list(prompt[:-2]), self.text)
        logits = self._read(list(prompt[shared:]), shared)
        while True:
            yield (token := int(logits.argmax()))
            logits = self._read([token], len(self.text))


def features() -> str:
    """The instruction sets that llama.cpp was built for."""
    return f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}"
