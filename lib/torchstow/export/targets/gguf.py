"""The ``"gguf"`` target: weights, sizes and a tokenizer, in the file that llama.cpp runs.

Our 4-, 5- and 8-bit weights in groups of 32 are llama.cpp's Q4_0, Q5_0 and Q8_0 with their bits in another
order. Nothing is rounded again, so what calibration gained carries over.
"""

from collections.abc import Iterator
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
from torchstow.llm.architectures.description import Transformer
from torchstow.llm.architectures.registry import FAMILIES, UnsupportedModel, describe
from torchstow.llm.sampling import Sampling
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing

SUFFIX = ".gguf"

_BLOCK = 32
_QUANTIZED = {4: "Q4_0", 5: "Q5_0", 8: "Q8_0"}
_FLOATS = {torch.bfloat16: "BF16", torch.float16: "F16"}
#: Settings of YaRN that llama.cpp does not read from a file, with the value that it assumes.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def prepare(model: Any, tokenizer: Any) -> None:
    """Refuse whatever can be told without reading a weight."""
    if find_spec("gguf") is None:
        raise ExportError("target='gguf' needs the gguf package. Run pip install 'torchstow[gguf]'.")
    try:
        _check_architecture(model, describe(model, [family for family in FAMILIES if family.gguf]))
    except UnsupportedModel as reason:
        raise ExportError(
            f"The model can't be written as GGUF: {reason}. Use target='onnx' or 'aoti'."
        ) from None
    for name, weight in model.named_parameters():
        if isinstance(weight, IntxTensor):
            _check_config(name, weight)
    if tokenizer is None:
        raise ExportError("A GGUF file holds the tokenizer too. Pass tokenizer=, as AutoTokenizer gives it.")
    gguf_vocabulary.describe(tokenizer, model)


def _check_architecture(model: Any, found: Transformer) -> None:
    architecture, kind = found.gguf, found.rope["rope_type"]
    theirs = f"llama.cpp's {architecture.name}"
    if kind not in architecture.rope_types:
        raise UnsupportedModel(f"{theirs} can't scale positions by {kind!r}")
    for name, assumed in _YARN.items():
        if kind == "yarn" and found.rope.get(name) not in (None, assumed):
            raise UnsupportedModel(f"{theirs} can't take YaRN's {name}={found.rope[name]}")
    if not architecture.any_head_size and found.heads * found.head_size != found.embedding.weight.shape[1]:
        raise UnsupportedModel(f"{theirs} needs a head_dim of hidden_size / num_attention_heads")
    placed = {id(weight) for _, weight in _weights(found)}
    if extra := [name for name, weight in model.named_parameters() if id(weight) not in placed]:
        raise UnsupportedModel(f"{theirs} has no place for {listing(extra, 2)}")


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


def write(model: Any, tokenizer: Any, path: Path) -> list[str]:
    """Write one tensor at a time, and return notes for the report."""
    import gguf

    found = describe(model)
    writer = gguf.GGUFWriter(path, found.gguf.name)
    writer.add_name(found.family.name)  # the config's name is often a local folder
    notes = _add_sizes(writer, found) + gguf_vocabulary.add(writer, tokenizer, model)
    _add_sampling(writer, Sampling.of(model))
    weights = dict(_weights(found)) | _add_rope(writer, found)
    usual = _type_of(weights["blk.0.ffn_up.weight"])
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, weight in weights.items():
        kind = gguf.GGMLQuantizationType[_type_of(weight)]
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    own_names = {id(weight): name for name, weight in model.named_parameters()}
    rounded: list[str] = []
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight in weights.items():
            data = weight.detach().cpu()
            if isinstance(data, IntxTensor):
                data = _blocks(own_names[id(weight)], data, rounded)
            elif _type_of(data) == "F32":
                data = data.float()
            if found.gguf.adjacent_pairs and name.split(".")[-2] in ("attn_q", "attn_k"):
                data = _pair_rows(data, found.head_size)
            writer.write_tensor_data(data.contiguous().view(torch.uint8).numpy())
    finally:
        writer.close()
    if rounded:
        notes.append(
            f"{listing(rounded, 2)} have a few scales below float16's precision. Each moved by at most 3e-8."
        )
    return notes


def _weights(found: Transformer) -> Iterator[tuple[str, Tensor]]:
    """Each weight that llama.cpp has a place for, with its name there."""
    for role, module in found.modules.items():
        if role != "output" or module.weight is not found.embedding.weight:  # else it takes the embedding
            yield f"{role}.weight", module.weight
    for index, layer in enumerate(found.layers):
        for role, module in layer.modules.items():
            yield f"blk.{index}.{role}.weight", module.weight
            if role in found.gguf.biases and module.bias is not None:
                yield f"blk.{index}.{role}.bias", module.bias


def _add_sizes(writer: Any, found: Transformer) -> list[str]:
    context = min(filter(None, [found.context, *(layer.window for layer in found.layers)]))
    vocabulary, width = found.embedding.weight.shape
    writer.add_context_length(context)
    writer.add_vocab_size(vocabulary)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(len(found.layers[0].modules["ffn_up"].weight))
    writer.add_block_count(len(found.layers))
    writer.add_head_count(found.heads)
    writer.add_head_count_kv(found.key_heads)
    for add_head_size in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add_head_size(found.head_size)
    writer.add_layer_norm_rms_eps(found.epsilon)
    note = f"Its context is {context:,} tokens, the model's sliding window, which llama.cpp would not apply."
    return [note] if context < found.context else []


def _add_rope(writer: Any, found: Transformer) -> dict[str, Tensor]:
    """Say how positions are turned, and return the tensor that this needs, if any."""
    import gguf

    rope, kind = found.rope, found.rope["rope_type"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(
            rope["factor"] or found.context / rope["original_max_position_embeddings"]
        )
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind != "llama3":
        return {}
    with torch.device("cpu"):  # llama.cpp divides each plain frequency by a factor
        exponents = torch.arange(0, found.head_size, 2, dtype=torch.float32) / found.head_size
        return {"rope_freqs.weight": rope["rope_theta"] ** -exponents / found.exact_frequencies()}


def _add_sampling(writer: Any, sampling: Sampling) -> None:
    """What the model asks for becomes the default of llama.cpp's programs."""
    if sampling.temperature:
        writer.add_sampling_temp(sampling.temperature)
        writer.add_sampling_top_k(sampling.top_k)
        writer.add_sampling_top_p(sampling.top_p)
        writer.add_sampling_min_p(sampling.min_p)
    if sampling.repetition_penalty != 1:
        writer.add_sampling_penalty_repeat(sampling.repetition_penalty)


def _pair_rows(rows: Tensor, head_size: int) -> Tensor:
    """In each head, put row i + half after row i."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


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


class Logits(nn.Module):
    """A language model as llama.cpp runs it: from token ids to logits, both on the CPU."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.dtype = model, model.dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens.to(self.model.device), use_cache=False, return_dict=True).logits.cpu()


def example(inputs: Inputs) -> Inputs:
    """The token ids among the example's arguments."""
    tokens = inputs.args[0] if inputs.args else inputs.kwargs.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point() or not tokens.numel():
        raise ExportError(
            "For target='gguf' the example is token ids, as in "
            "tokenizer('Some text', return_tensors='pt')['input_ids']."
        )
    return Inputs((tokens.cpu(),), {})


def load(path: Path, tokenizer: Any, dtype: torch.dtype) -> Runner:
    """Open the file in llama.cpp. A run compares its tokens with the tokenizer's, and gives its logits."""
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
            gguf_vocabulary.check(model, tokenizer)
            logits = []
            for text in texts.tolist():
                model.reset()
                model.eval(text)
                logits.append(torch.tensor(model.scores[: len(text)], device="cpu"))
            return [torch.stack(logits).to(dtype)]
        finally:
            model.close()

    return run
