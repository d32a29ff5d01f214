"""Running a quantized Llama-style model in kernels/decoder.cpp, which reads its weights where they are."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_float, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstow.llm.architectures import llama
from torchstow.quant import stored
from torchstow.quant.backends import native
from torchstow.quant.tensor import PARTS, IntxTensor
from torchstow.text import listing

# These three are in kernels/attention.h.
_LANES, _PAGE, _LARGEST_HEAD = 16, 128, 256
#: A prompt is read in pieces of about this many tokens, whose activations stay in the CPU's cache.
_PIECE = 128


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Matrix(ctypes.Structure):
    """This and the next two are declared in kernels/decoder.h."""

    _fields_ = (
        *_fields(c_void_p, "codes scales zeros input_scales bias"),
        *_fields(c_int64, "bits group_size rows columns wide_scales"),
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        *_fields(_Matrix, "query key value output gate up down"),
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm"),
        *_fields(c_int64, "window rotary"),
    )


class _Transformer(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(_Layer)),
        *_fields(_Matrix, "embedding head"),
        *_fields(c_void_p, "norm cos sin keys values"),
        *_fields(c_int64, "depth width heads key_heads head_size capacity"),
        *_fields(c_float, "epsilon scaling"),
    )


def _is_packed(module: Any) -> bool:
    weight = module.weight
    return isinstance(weight, IntxTensor) and not (weight.config.weight_only or weight.transposed)


def obstacle(model: Any) -> str:
    """Why the kernels can't run this model, or nothing."""
    if not native.available_paths():
        return f"the native kernels did not load ({native.load()})"
    if reason := llama.obstacle(model):
        return reason
    if not all(parameter.is_cpu for parameter in model.parameters()):
        return "it is not on the CPU"
    layers = {
        f"{i}.{name}": layer.get_submodule(name)
        for i, layer in enumerate(model.model.layers)
        for name in llama.PROJECTIONS
    }
    if floats := [name for name, module in layers.items() if not _is_packed(module)]:
        return f"the layers {listing(floats, 2)} are not quantized, or are weight_only"
    if not layers or (size := model.model.layers[0].self_attn.head_dim) > _LARGEST_HEAD or size % 2:
        return f"it has no layers, or its heads' size is odd or above {_LARGEST_HEAD}"
    return ""


class NativeEngine:
    """For a model without an :func:`obstacle`. An embedding or a head in float is run by PyTorch."""

    def __init__(self, model: Any, max_length: int) -> None:
        self._model, self._decode = model, native.load().torchstow_decode  # type: ignore[union-attr]
        self._decode.restype = ctypes.c_bool
        self._decode.argtypes = (POINTER(_Transformer), c_void_p, c_void_p, c_int64, c_int64, c_void_p)
        body, config = model.model, model.config
        self._capacity, size = -(-max_length // _PAGE) * _PAGE, body.layers[0].self_attn.head_dim
        angles = body.rotary_emb(torch.empty(0, dtype=torch.float32), torch.arange(self._capacity)[None])
        self._angles = [each[0, :, : size // 2].contiguous() for each in angles]
        # NumPy's zeros take memory only as they are written.
        shape = (len(body.layers), config.num_key_value_heads, self._capacity, -(-size // _LANES) * _LANES)
        self._cache = [torch.from_numpy(np.zeros(shape, np.float16)) for _ in ("keys", "values")]
        self._describe()

    def _address(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        tensor = tensor.detach().contiguous()
        self._addresses.append((tensor, tensor.data_ptr()))
        return tensor.data_ptr()

    def _vector(self, tensor: Tensor | None, size: int) -> int | None:
        if tensor is not None and tensor.shape != (size,):
            raise ValueError(f"A norm or a bias has the shape {tuple(tensor.shape)}, and not ({size},).")
        return self._address(None if tensor is None else tensor.detach().to(torch.float32, copy=True))

    def _matrix(self, module: Any, rows: int, columns: int) -> _Matrix:
        if not _is_packed(module):
            return _Matrix()
        weight = stored.decode(stored.encode(module.weight))  # which checks its parts
        if weight.shape != (rows, columns):
            raise ValueError(f"A weight has the shape {tuple(weight.shape)}, and not {(rows, columns)}.")
        parts = (self._address(getattr(weight, name)) for name in PARTS)
        bias = self._vector(getattr(module, "bias", None), rows)
        return _Matrix(*parts, bias, *weight._geometry, weight.scales.dtype == torch.float32)

    def _layer(self, layer: Any, width: int, size: int, heads: int, key_heads: int) -> _Layer:
        attention, inner = layer.self_attn, len(layer.mlp.gate_proj.weight)
        shapes = [(heads * size, width), *[(key_heads * size, width)] * 2, (width, heads * size)]
        shapes += [(inner, width), (inner, width), (width, inner)]
        modules = map(layer.get_submodule, llama.PROJECTIONS)
        head_norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        return _Layer(
            *(self._matrix(module, *shape) for module, shape in zip(modules, shapes, strict=True)),
            *(self._vector(n.weight, width) for n in (layer.input_layernorm, layer.post_attention_layernorm)),
            *(norm and self._vector(norm.weight, size) for norm in head_norms),
            llama.window(self._model, layer) or self._capacity,
            bool(getattr(attention, "use_rope", True)),
        )

    def _describe(self) -> None:
        """Point the kernels at every tensor, and keep each alive."""
        self._addresses: list[tuple[Tensor, int]] = []
        model, body = self._model, self._model.model
        self._embed, self._head = body.embed_tokens, model.lm_head
        vocabulary, width = self._embed.weight.shape
        attention = body.layers[0].self_attn
        heads, key_heads = model.config.num_attention_heads, self._cache[0].shape[1]
        if heads % key_heads:
            raise ValueError(f"{heads} heads can't share {key_heads} key heads evenly.")
        layers = [self._layer(layer, width, attention.head_dim, heads, key_heads) for layer in body.layers]
        self._transformer = _Transformer(
            (_Layer * len(layers))(*layers),
            self._matrix(self._embed, vocabulary, width),
            self._matrix(self._head, len(self._head.weight), width),
            self._vector(body.norm.weight, width),
            *map(self._address, (*self._angles, *self._cache)),
            *(len(layers), width, heads, key_heads, attention.head_dim, self._capacity),
            *(body.norm.variance_epsilon, attention.scaling),
        )
        self._looks_up, self._width = _is_packed(self._embed), width
        self._logit_count = self._transformer.head.rows

    def resume_at(self, shared: int) -> int:
        if any(tensor.data_ptr() != address for tensor, address in self._addresses):
            self._describe()  # share_memory() has moved them
        return shared

    def read(self, tokens: Sequence[int], position: int) -> Tensor:
        ids, out = np.array(tokens, np.int64), np.empty(self._logit_count or self._width, np.float32)
        # Even pieces: one token alone takes another kernel, whose sums differ in their last bits.
        pieces = [ids] if len(ids) <= _PIECE else np.array_split(ids, -(-len(ids) // _PIECE))
        for piece in pieces:
            if self._looks_up:
                hidden = np.empty((len(piece), self._width), np.float32)
            else:
                hidden = self._embed(torch.from_numpy(piece)).detach().float().contiguous().numpy()
            result = out.ctypes.data if piece is pieces[-1] else None
            if not self._decode(
                self._transformer, piece.ctypes.data, hidden.ctypes.data, len(piece), position, result
            ):
                raise MemoryError("The decoder could not allocate its activations.")
            position += len(piece)
        if self._logit_count:
            return torch.from_numpy(out)
        return self._head(torch.from_numpy(out).to(self._head.weight.dtype)).detach().float()
