"""The ``"gguf"`` target: weights, sizes and a tokenizer, in the file that llama.cpp runs.

A quantized weight is written as the smallest of llama.cpp's block types that holds its values. Nothing is
rounded again, so what calibration gained carries over.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstow.errors import ExportError
from torchstow.export.checks import NoRuntime, Runner
from torchstow.export.targets import gguf_vocabulary
from torchstow.export.trace import Inputs
from torchstow.formats.gguf import SUFFIX as SUFFIX
from torchstow.llm.architectures.description import Feature, Transformer
from torchstow.llm.architectures.registry import UnsupportedModel, describe
from torchstow.llm.architectures.settings import context_in_llama_cpp, settings_of
from torchstow.llm.sampling import Sampling
from torchstow.quant import ggml, stored
from torchstow.quant.config import IntxConfig
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.observer import in_float32
from torchstow.text import listing

#: What ``general.file_type`` calls a file that is mostly of a type, where that is not the type's name.
_FILE_TYPES = {"F32": "ALL_F32", "Q3_K": "MOSTLY_Q3_K_S"}
_FLOATS = {torch.bfloat16: "BF16", torch.float16: "F16"}


def prepare(model: Any, tokenizer: Any) -> None:
    """Refuse whatever can be told without reading a weight."""
    if find_spec("gguf") is None:
        raise ExportError("target='gguf' needs the gguf package. Run pip install 'torchstow[gguf]'.")
    try:
        found = describe(model, list(Feature))
        settings_of(found)
        placed = dict(found.family.gguf_names(len(found.layers)))
        if extra := [key for key, _ in model.named_parameters() if key not in placed]:
            raise UnsupportedModel(
                f"llama.cpp's {found.family.gguf.name} has no place for {listing(extra, 2)}"
            )
    except UnsupportedModel as reason:
        raise ExportError(
            f"The model can't be written as GGUF: {reason}. Use target='onnx' or 'aoti'."
        ) from None
    if tokenizer is None:
        raise ExportError("A GGUF file holds the tokenizer too. Pass tokenizer=, as AutoTokenizer gives it.")
    gguf_vocabulary.describe(tokenizer, model)


class _Entry(NamedTuple):
    """A tensor of the file. A stack's matrices may be cut into several, of which it is one."""

    key: str  # the model's name for it
    weight: Tensor
    part: int = 0
    parts: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.weight.shape
        return tuple(shape) if self.parts == 1 else (shape[0], shape[1] // self.parts, shape[2])


def _entries(model: Any, found: Transformer) -> Iterator[tuple[str, _Entry]]:
    weights = dict(model.named_parameters(remove_duplicate=False))
    if found.head.weight is found.embedding.weight:  # without a head, llama.cpp takes the embedding
        del weights[f"{found.family.model_roles['output']}.weight"]
    for key, names in found.family.gguf_names(len(found.layers)):
        for part, name in enumerate(names if key in weights else ()):
            yield name, _Entry(key, weights[key], part, len(names))


def _type_of(name: str, weight: Tensor) -> str:
    if not isinstance(weight, IntxTensor):
        return _FLOATS.get(weight.dtype, "F32") if weight.ndim > 1 else "F32"
    if weight.config.is_wide:
        return "F32"
    if kind := ggml.smallest_type(weight):
        return kind.name
    if weight.shape[-1] % 32:
        raise ExportError(
            f"{name!r} has {weight.shape[-1]} inputs, and llama.cpp's quantized types need a multiple of 32. "
            "Leave it in float, with None in the recipe."
        )
    raise _no_type(f"{name!r} ({weight.config})")


def check_config(config: IntxConfig) -> None:
    """Refuse, before a model is quantized, a config whose weights no type will hold."""
    lopsided = torch.linspace(-0.3, 1, 512, device="cpu").view(2, 256)
    if config.rotate or not ggml.smallest_type(IntxTensor.from_float(lopsided, config)):
        raise _no_type(f"such weights ({config})")


def _no_type(what: str) -> ExportError:
    return ExportError(
        f"llama.cpp has no type that holds {what}. It needs scales that float16 can hold, groups of a "
        "multiple of 32, no zero points at 8 bits, and no rotation. Quantize the float model to 4, 5 or 8 "
        "bits with no other option, as with IntxConfig(bits=4) or --bits 4."
    )


def _begin(model: Any, tokenizer: Any, path: Path) -> tuple[Any, dict[str, _Entry], list[str]]:
    """A writer that has been told all but the tensors, the tensors by name, and notes for the report."""
    import gguf

    found = describe(model, list(Feature))
    writer = gguf.GGUFWriter(path, architecture := found.family.gguf.name)
    settings, factors = settings_of(found)
    adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in settings.items():
        adders.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    notes = gguf_vocabulary.add(writer, tokenizer, model, found.family.name)
    _add_sampling(writer, Sampling.of(model))
    if (context := context_in_llama_cpp(found)) < found.context:
        notes.append(
            f"Its context is {context:,} tokens, the model's sliding window, which llama.cpp would not apply."
        )
    if Feature.CHANGING_ROPE in found.features:
        notes.append(
            "llama.cpp stretches positions by the context that it is run with, and not by the text's length. "
            f"For short texts, give it at most {found.rope['original_max_position_embeddings']:,} tokens."
        )
    extra = {name: _Entry(name, values) for name, values in factors.items()}
    return writer, dict(_entries(model, found)) | extra, notes


def _write_header(writer: Any, entries: dict[str, _Entry], types: dict[str, str]) -> None:
    import gguf

    counts: Counter[str] = Counter()
    for name, entry in entries.items():
        kind = gguf.GGMLQuantizationType[types[name]]
        shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        counts[kind.name] += int(np.prod(entry.shape)) * name.startswith("blk.")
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
        writer, entries, _ = _begin(model, tokenizer, path := Path(folder, "header"))
        with closing(writer):
            _write_header(writer, entries, dict.fromkeys(entries, "F32"))
        vectors = sum(4 * each.weight.numel() for each in entries.values() if each.weight.ndim == 1)
        return path.stat().st_size + vectors + writer.data_alignment * (len(entries) + 1)


def write(model: Any, tokenizer: Any, path: Path) -> list[str]:
    """Write one tensor at a time, and return notes for the report."""
    found = describe(model, list(Feature))
    writer, entries, notes = _begin(model, tokenizer, path)
    types = {name: _type_of(entry.key, entry.weight) for name, entry in entries.items()}
    with closing(writer):
        _write_header(writer, entries, types)
        for name, entry in entries.items():
            data = _as_type(entry.weight.detach().cpu(), types[name])
            if entry.parts > 1:
                data = data.chunk(entry.parts, 1)[entry.part]
            if found.family.pairs_rows(name):
                data = _pair_rows(data, found.head_size)
            if found.family.adds_one(name):
                data = data + 1
            writer.write_tensor_data(data.contiguous().view(torch.uint8).numpy())
    return notes + _widened([(entries[name].weight, kind) for name, kind in types.items()])


def _as_type(weight: Tensor, name: str) -> Tensor:
    """Floats, or for a quantized weight the bytes of each row."""
    if not isinstance(weight, IntxTensor):
        return weight.float() if name == "F32" else weight
    if name == "F32":
        return weight.to(torch.float32).dequantize()
    kind = ggml.TYPES[name]
    rows = torch.cat([kind.encode(codes, scales) for codes, scales in ggml.bands(weight, kind)])
    return rows.view(*weight.shape[:-1], -1)


def _widened(written: list[tuple[Tensor, str]]) -> list[str]:
    """Notes on the configs that llama.cpp has no type of their own for."""
    pairs = {
        (str(weight.config), name): None
        for weight, name in written
        if isinstance(weight, IntxTensor) and (name == "F32" or ggml.TYPES[name].bits > weight.config.bits)
    }
    return [
        f"llama.cpp has no type for {config}. The same values went into {name}, which takes more bytes."
        for config, name in pairs
    ]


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


class _AsLlamaCpp(TorchFunctionMode):
    """llama.cpp rounds the inputs of every quantized layer, and looks GELU up in a table of float16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.gelu:
            x, tabled = args[0], func(args[0].half().float(), **kwargs or {}).half()
            return torch.where(x.abs() < 10, tabled.to(x.dtype), x.relu())
        if func is F.linear and isinstance(weight := args[1], IntxTensor) and weight.config.weight_only:
            as_written = stored.encode(weight) | {"weight_only": weight.config.is_wide}  # those are floats
            args = (args[0], stored.decode(as_written), *args[2:])
        return func(*args, **kwargs or {})


class Logits(nn.Module):
    """A language model as llama.cpp runs it: from token ids to logits, both on the CPU."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        # Around quantized weights llama.cpp computes in float32. The model's own noise would blunt the check.
        quantized = any(isinstance(weight, IntxTensor) for weight in model.parameters())
        self.widens = quantized and model.dtype != torch.float32
        self.model, self.dtype = model, torch.float32 if quantized else model.dtype
        # Rounding seldom tips a router to another expert, and then moves a token far.
        self.samples = 16 if Feature.EXPERTS in describe(model, list(Feature)).features else 2

    def forward(self, tokens: Tensor) -> Tensor:
        with in_float32(self.model) if self.widens else nullcontext(), _AsLlamaCpp():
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
        cache["swa_full"] = False  # or it prints a notice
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
