"""The ``"gguf"`` target: weights, sizes and a tokenizer, in the file that llama.cpp runs.

A quantized weight is written as the smallest of llama.cpp's block types that holds its values. Nothing is
rounded again, so what calibration gained carries over.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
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
from torchstow.quant import ggml
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing

SUFFIX = ".gguf"

#: What ``general.file_type`` calls a file that is mostly of a type, where that is not the type's name.
_FILE_TYPES = {"F32": "ALL_F32", "Q3_K": "MOSTLY_Q3_K_S"}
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


def _type_of(name: str, weight: Tensor) -> str:
    if not isinstance(weight, IntxTensor):
        return _FLOATS.get(weight.dtype, "F32") if weight.ndim > 1 else "F32"
    if kind := ggml.smallest_type(weight):
        return kind.name
    if weight.shape[-1] % 32:
        raise ExportError(
            f"{name!r} has {weight.shape[-1]} inputs, and llama.cpp's quantized types need a multiple of 32. "
            "Leave it in float, with None in the recipe."
        )
    bits = min(bits for bits in (4, 5, 8) if bits >= weight.config.bits)
    raise ExportError(
        f"llama.cpp has no type that holds {name!r} ({weight.config}). It needs scales that float16 can "
        "hold, groups of a multiple of 32, and no rotation. Quantize the float model with "
        f"IntxConfig(bits={bits}), and with calibration=torchstow.hf.sample_batches(model) for less error."
    )


def _begin(model: Any, tokenizer: Any, path: Path) -> tuple[Any, dict[str, Tensor], list[str]]:
    """A writer that has been told all but the tensors, the tensors by name, and notes for the report."""
    import gguf

    found = describe(model)
    writer = gguf.GGUFWriter(path, found.gguf.name)
    writer.add_name(found.family.name)  # the config's name is often a local folder
    notes = _add_sizes(writer, found) + gguf_vocabulary.add(writer, tokenizer, model)
    _add_sampling(writer, Sampling.of(model))
    return writer, dict(_weights(found)) | _add_rope(writer, found), notes


def _write_header(writer: Any, weights: dict[str, Tensor], types: dict[str, str]) -> None:
    import gguf

    counts: Counter[str] = Counter()
    for name, weight in weights.items():
        kind = gguf.GGMLQuantizationType[types[name]]
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        counts[kind.name] += weight.numel() * name.startswith("blk.")
    usual = counts.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def overhead(model: Any, tokenizer: Any) -> int:
    """The most bytes that the model's file has besides its matrices: header, vectors and padding."""
    prepare(model, tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        writer, weights, _ = _begin(model, tokenizer, path := Path(folder, "header"))
        with closing(writer):
            _write_header(writer, weights, dict.fromkeys(weights, "F32"))
        vectors = sum(4 * weight.numel() for weight in weights.values() if weight.ndim == 1)
        return path.stat().st_size + vectors + writer.data_alignment * (len(weights) + 1)


def write(model: Any, tokenizer: Any, path: Path) -> list[str]:
    """Write one tensor at a time, and return notes for the report."""
    found = describe(model)
    writer, weights, notes = _begin(model, tokenizer, path)
    own_names = {id(weight): name for name, weight in model.named_parameters()}
    types = {name: _type_of(own_names.get(id(weight), name), weight) for name, weight in weights.items()}
    with closing(writer):
        _write_header(writer, weights, types)
        for name, weight in weights.items():
            data = _as_type(weight.detach().cpu(), types[name])
            if found.gguf.adjacent_pairs and name.split(".")[-2] in ("attn_q", "attn_k"):
                data = _pair_rows(data, found.head_size)
            writer.write_tensor_data(data.contiguous().view(torch.uint8).numpy())
    return notes + _widened({name: (weights[name], kind) for name, kind in types.items()})


def _as_type(weight: Tensor, name: str) -> Tensor:
    """Floats, or for a quantized weight the bytes of each row."""
    if not isinstance(weight, IntxTensor):
        return weight.float() if name == "F32" else weight
    kind = ggml.TYPES[name]
    return torch.cat([kind.encode(codes, scales) for codes, scales in ggml.bands(weight, kind)])


def _widened(written: dict[str, tuple[Tensor, str]]) -> list[str]:
    """Notes on the configs that llama.cpp has no type of their own for."""
    pairs = {
        (str(weight.config), name): None
        for weight, name in written.values()
        if isinstance(weight, IntxTensor) and ggml.TYPES[name].bits > weight.config.bits
    }
    return [
        f"llama.cpp has no type for {config}. The same values went into {name}, which takes more bytes."
        for config, name in pairs
    ]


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
