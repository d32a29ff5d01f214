"""Checking a GGUF file in llama.cpp: its tokens beside the tokenizer's, and its logits beside the model's."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.errors import ExportError
from torchstow.export.checking import NoRuntime, Runner
from torchstow.export.twins import Inputs

# Contractions, numbers, code, accents and symbols are where the rules for splitting words differ.
_PROBE = "It's 2048 tokens, and they'LL cost $13.50 (x_1 += f(y));\n\nSo: caf\u00e9, \u4f60\u597d \U0001f600!"


class Logits(nn.Module):
    """A language model as llama.cpp runs it: from token ids to logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.dtype = model, model.dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def example(inputs: Inputs) -> Inputs:
    """The token ids among the example's arguments."""
    tokens = inputs.args[0] if inputs.args else inputs.kwargs.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point() or not tokens.numel():
        raise ExportError(
            "For target='gguf' the example is token ids, as in "
            "tokenizer('Some text', return_tensors='pt')['input_ids']."
        )
    return Inputs((tokens,), {})


def load(path: Path, tokenizer: Any, dtype: torch.dtype) -> Runner:
    if find_spec("llama_cpp") is None:
        raise NoRuntime("llama-cpp-python")
    import llama_cpp

    def run(inputs: Inputs) -> list[Any]:
        (texts,) = inputs.args
        # A float32 cache, so that rounding which the model doesn't do is not taken for a fault of the file.
        cache = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32, "flash_attn": False}
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        options: dict[str, Any] = {"n_ctx": texts.shape[1], "logits_all": True, **cache, **threads}
        model = llama_cpp.Llama(str(path), verbose=False, **options)
        try:
            _check_tokens(model, tokenizer)
            logits = []
            for text in texts.tolist():
                model.reset()
                model.eval(text)
                logits.append(torch.tensor(model.scores[: len(text)]))
            return [torch.stack(logits).to(dtype)]
        finally:
            model.close()

    return run


def _check_tokens(model: Any, tokenizer: Any) -> None:
    theirs, ours = model.tokenize(_PROBE.encode(), special=True), tokenizer(_PROBE)["input_ids"]
    if theirs != ours:
        raise ExportError(
            f"llama.cpp splits a sample text into other tokens than the tokenizer does: {theirs}, not "
            f"{ours}. Use target='onnx', and ship the tokenizer's files with it."
        )
