"""The ``"gguf"`` target: weights, sizes and a tokenizer, in the file that llama.cpp runs.

Our 4-, 5- and 8-bit weights in groups of 32 are llama.cpp's Q4_0, Q5_0 and Q8_0 with their bits in another
order. Nothing is rounded again, so what calibration gained carries over.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchstow.errors import ExportError
from torchstow.export.checks import NoRuntime, Runner
from torchstow.export.targets import gguf_vocabulary
from torchstow.export.trace import Inputs
from torchstow.llm.architectures import llama
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing

SUFFIX = ".gguf"

_ARCHITECTURES = {"Llama": "llama", "Mistral": "llama", "Qwen2": "qwen2", "Qwen3": "qwen3"}
_BLOCK = 32
_QUANTIZED = {4: "Q4_0", 5: "Q5_0", 8: "Q8_0"}
_FLOATS = {torch.bfloat16: "BF16", torch.float16: "F16"}


def _architecture(model: Any) -> str:
    return _ARCHITECTURES[type(model).__name__.removesuffix("ForCausalLM")]


def prepare(model: Any, tokenizer: Any) -> None:
    """Refuse whatever can be told without reading a weight."""
    if find_spec("gguf") is None:
        raise ExportError("target='gguf' needs the gguf package. Run pip install 'torchstow[gguf]'.")
    if not (reason := llama.obstacle(model, tuple(_ARCHITECTURES))):
        kind = model.model.rotary_emb.rope_type
        if kind != "default" and (kind not in ("linear", "llama3") or _architecture(model) != "llama"):
            reason = f"its positions are scaled by {kind!r}"
    if reason:
        raise ExportError(f"The model can't be written as GGUF: {reason}. Use target='onnx' or 'aoti'.")
    for name, weight in model.named_parameters():
        if isinstance(weight, IntxTensor):
            _check_config(name, weight)
    if tokenizer is None:
        raise ExportError("A GGUF file holds the tokenizer too. Pass tokenizer=, as AutoTokenizer gives it.")
    gguf_vocabulary.describe(tokenizer, len(model.get_input_embeddings().weight))


def _check_config(name: str, weight: IntxTensor) -> None:
    config = weight.config
    plain = not (config.zero_point or config.rotate or config.weight_only)
    if not (plain and config.bits in _QUANTIZED and config.group_size == _BLOCK):
        bits = min(bits for bits in _QUANTIZED if bits >= config.bits)
        raise ExportError(
            f"llama.cpp has no type for {name!r} ({config}). It takes 4, 5 or 8 bits in groups of {_BLOCK}, "
            f"with no other option. Quantize the float model with IntxConfig(bits={bits}), and with "
            "calibration=torchstow.hf.sample_batches(model) for less error."
        )
    if weight.shape[1] % _BLOCK:
        raise ExportError(
            f"{name!r} has {weight.shape[1]} inputs, and llama.cpp's quantized types need a multiple of "
            f"{_BLOCK}. Leave it in float, with None in the recipe."
        )


def _type_of(weight: Tensor) -> str:
    if isinstance(weight, IntxTensor):
        return _QUANTIZED[weight.config.bits]
    return _FLOATS.get(weight.dtype, "F32") if weight.ndim > 1 else "F32"


def _row_order(model: Any, name: str, rows: int) -> Tensor | slice:
    """transformers turns feature i of a head together with i + half, and llama.cpp's Llama with i + 1."""
    if _architecture(model) != "llama" or not (".q_proj." in name or ".k_proj." in name):
        return slice(None)
    return torch.arange(rows).view(-1, 2, model.model.layers[0].self_attn.head_dim // 2).mT.flatten()


def _blocks(name: str, weight: IntxTensor, rounded: list[str]) -> Tensor:
    """The bytes of each row. A block is a float16 scale, any fifth bits, and then the codes."""
    codes, scales, _ = weight.unpack()
    narrow, bits = scales.half(), weight.config.bits
    if not torch.equal(narrow.float(), scales.float()):
        changed = scales[narrow.float() != scales.float()].abs()
        if changed.max() >= torch.finfo(torch.float16).smallest_normal:
            raise ExportError(
                f"{name!r} has scales that llama.cpp's float16 can't hold, such as {changed.max():.6g}. "
                "Quantize with the default scale_dtype. If its values are that large, leave it in float."
            )
        rounded.append(name)
    codes = codes.view(torch.uint8).unflatten(1, (-1, _BLOCK))
    fields = [narrow[..., None].view(torch.uint8)]
    if bits < 8:
        codes = codes + (1 << (bits - 1))
        if bits == 5:
            fields.append(torch.from_numpy(np.packbits((codes >> 4).numpy(), -1, bitorder="little")))
        codes = codes[..., : _BLOCK // 2] & 15 | codes[..., _BLOCK // 2 :] << 4
    return torch.cat([*fields, codes], -1).flatten(1)


def _frequency_factors(model: Any) -> Tensor:
    """What each frequency of the rotations is divided by, in a model that was stretched to longer texts."""
    found = model.model.rotary_emb.inv_freq.float()
    return model.config.rope_parameters["rope_theta"] ** -(torch.arange(len(found)) / len(found)) / found


def _add_sizes(writer: Any, model: Any) -> list[str]:
    config, layers = model.config, model.model.layers
    windows = [llama.window(model, layer) for layer in layers]
    context = min(filter(None, [config.max_position_embeddings, *windows]))
    writer.add_name(Path(config.name_or_path).name or type(model).__name__)
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(len(layers))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add_head_size in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add_head_size(layers[0].self_attn.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(len(model.get_input_embeddings().weight))
    note = f"Its context is {context:,} tokens, the model's sliding window, which llama.cpp would not apply."
    return [note] * (context < config.max_position_embeddings)


def write(model: Any, tokenizer: Any, path: Path) -> list[str]:
    """Write one tensor at a time, and return notes for the report."""
    import gguf

    writer = gguf.GGUFWriter(path, _architecture(model))
    notes = _add_sizes(writer, model)
    notes += gguf_vocabulary.add(writer, tokenizer, len(model.get_input_embeddings().weight))
    architecture = gguf.MODEL_ARCH[_architecture(model).upper()]
    names = gguf.get_tensor_name_map(architecture, len(model.model.layers))
    # A tied head is listed once, and llama.cpp then uses the embedding.
    weights = {names.get_name(n, [".weight", ".bias"]): (n, w.detach()) for n, w in model.named_parameters()}
    if None in weights:
        raise ExportError(f"llama.cpp has no place for {weights[None][0]!r}. Use target='onnx' or 'aoti'.")
    if model.model.rotary_emb.rope_type != "default":
        weights["rope_freqs.weight"] = "rope_freqs", _frequency_factors(model)
    usual = _type_of(model.model.layers[0].mlp.up_proj.weight)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for known, (_, weight) in weights.items():
        kind = gguf.GGMLQuantizationType[_type_of(weight)]
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        writer.add_tensor_info(str(known), shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    rounded: list[str] = []
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight in weights.values():
            if isinstance(weight, IntxTensor):
                data = _blocks(name, weight, rounded)
            else:
                data = weight.float() if _type_of(weight) == "F32" else weight
            data = data[_row_order(model, name, len(data))].contiguous()
            writer.write_tensor_data(data.view(torch.uint8).numpy())
    finally:
        writer.close()
    if rounded:
        notes.append(
            f"{listing(rounded, 2)} have a few scales below float16's precision. Each moved by at most 3e-8."
        )
    return notes


# Checking a GGUF file in llama.cpp: its tokens beside the tokenizer's, and its logits beside the model's.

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
