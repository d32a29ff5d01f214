"""Running a quantized model in kernels/decoder.cpp, which reads its weights where they are."""

import ctypes
import sys
from ctypes import POINTER, c_float, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstow.llm.architectures.description import PROJECTIONS, Layer
from torchstow.llm.architectures.registry import UnsupportedModel, describe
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


class NativeModel:
    """A model's weights as the kernels see them, with every size checked. All its texts share it.

    Raises :class:`UnsupportedModel` if the kernels can't run the model.
    """

    def __init__(self, model: Any) -> None:
        if isinstance(library := native.load(), OSError):
            raise UnsupportedModel(f"the native kernels did not load ({library})")
        if not all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers())):
            raise UnsupportedModel("it is not on the CPU")
        self.description = found = describe(model)
        if floats := [
            f"{index}.{found.family.layer_roles[role]}"
            for index, layer in enumerate(found.layers)
            for role in PROJECTIONS
            if not _is_packed(layer.modules[role])
        ]:
            raise UnsupportedModel(f"the layers {listing(floats, 2)} are not quantized, or are weight_only")
        if found.head_size > _LARGEST_HEAD or found.head_size % 2 or found.heads % found.key_heads:
            raise UnsupportedModel(f"its heads' size is odd or above {_LARGEST_HEAD}, or they share unevenly")

        self.decode = library.torchstow_decode
        self.decode.restype = ctypes.c_bool
        self.decode.argtypes = (POINTER(_Transformer), c_void_p, c_void_p, c_int64, c_int64, c_void_p)
        self._kept_alive: list[Tensor] = []
        vocabulary, self.width = found.embedding.weight.shape
        self.struct = _Transformer(
            layers=(_Layer * len(found.layers))(*map(self._layer, found.layers)),
            embedding=self._matrix(found.embedding, vocabulary, self.width),
            head=self._matrix(found.head, len(found.head.weight), self.width),
            norm=self._vector(found.modules["output_norm"].weight, self.width),
            depth=len(found.layers),
            width=self.width,
            heads=found.heads,
            key_heads=found.key_heads,
            head_size=found.head_size,
            epsilon=found.epsilon,
            scaling=found.scaling,
        )

    def _layer(self, layer: Layer) -> _Layer:
        found, modules, width = self.description, layer.modules, self.width
        size, inner = found.head_size, len(modules["ffn_gate"].weight)
        queries, keys = found.heads * size, found.key_heads * size
        shapes = [(queries, width), (keys, width), (keys, width), (width, queries)]
        shapes += [(inner, width), (inner, width), (width, inner)]
        norms = {"attn_norm": width, "ffn_norm": width, "attn_q_norm": size, "attn_k_norm": size}
        return _Layer(
            *(self._matrix(modules[role], *shape) for role, shape in zip(PROJECTIONS, shapes, strict=True)),
            *(
                self._vector(modules[role].weight, n) if role in modules else None
                for role, n in norms.items()
            ),
            layer.window or sys.maxsize,
            layer.has_rope,
        )

    def _matrix(self, module: Any, rows: int, columns: int) -> _Matrix:
        if module.weight.shape != (rows, columns):
            raise UnsupportedModel(f"a weight's shape is {tuple(module.weight.shape)}, not {(rows, columns)}")
        if not _is_packed(module):
            return _Matrix()
        weight = stored.decode(stored.encode(module.weight))  # which checks its parts
        parts = (self._address(getattr(weight, name)) for name in PARTS)
        bias = self._vector(getattr(module, "bias", None), rows)
        return _Matrix(*parts, bias, *weight._geometry, weight.scales.dtype == torch.float32)

    def _vector(self, tensor: Tensor | None, size: int) -> int | None:
        if tensor is not None and tensor.shape != (size,):
            raise UnsupportedModel(f"a norm's or a bias's shape is {tuple(tensor.shape)}, not ({size},)")
        return self._address(None if tensor is None else tensor.detach().float())

    def _address(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._kept_alive.append(tensor.detach().contiguous())
        return self._kept_alive[-1].data_ptr()


class NativeEngine:
    """One text's cache, which grows as it fills. An embedding or a head in float is run by PyTorch."""

    def __init__(self, model: NativeModel) -> None:
        self.tokens: list[int] = []
        self._model, self._struct = model, _Transformer.from_buffer_copy(model.struct)
        self._embedding = None if model.struct.embedding.codes else model.description.embedding
        self._head = None if model.struct.head.codes else model.description.head
        self._outputs = model.struct.head.rows or model.width
        self._cache: np.ndarray | None = None

    def can_resume(self, position: int, length: int) -> bool:
        return True

    def read(self, text: list[int], position: int) -> Tensor:
        if len(text) > self._struct.capacity:
            self._grow(max(len(text), 2 * self._struct.capacity))
        ids, out = np.array(text[position:], np.int64), np.empty(self._outputs, np.float32)
        # Even pieces: one token alone takes another kernel, whose sums differ in their last bits.
        pieces = [ids] if len(ids) <= _PIECE else np.array_split(ids, -(-len(ids) // _PIECE))
        for piece in pieces:
            if self._embedding is None:
                hidden = np.empty((len(piece), self._model.width), np.float32)
            else:
                hidden = self._embedding(torch.from_numpy(piece)).detach().float().contiguous().numpy()
            result = out.ctypes.data if piece is pieces[-1] else None
            if not self._model.decode(
                self._struct, piece.ctypes.data, hidden.ctypes.data, len(piece), position, result
            ):
                raise MemoryError("The decoder could not allocate its activations.")
            position += len(piece)
        if self._head is None:
            return torch.from_numpy(out)
        return self._head(torch.from_numpy(out).to(self._head.weight.dtype)).detach().float()

    def _grow(self, length: int) -> None:
        found, struct = self._model.description, self._struct
        capacity, padded = -(-length // _PAGE) * _PAGE, -(-found.head_size // _LANES) * _LANES
        # [keys and values, layers, key heads, positions, features]. The kernels shuffle only within a page.
        cache = np.zeros((2, len(found.layers), found.key_heads, capacity, padded), np.float16)
        if self._cache is not None:
            cache[..., : self._cache.shape[-2], :] = self._cache
        like, positions = (
            torch.empty(0, dtype=torch.float32, device="cpu"),
            torch.arange(capacity, device="cpu"),
        )
        cos_and_sin = found.rotary(
            like, positions[None]
        )  # each [1, positions, head size], in two equal halves
        angles = torch.cat(cos_and_sin)[..., : found.head_size // 2].contiguous()
        # The struct is replaced in one step, so that an interrupt can't leave it pointing at freed memory.
        struct = _Transformer.from_buffer_copy(struct)
        struct.keys, struct.values = (half.ctypes.data for half in cache)
        struct.cos, struct.sin = (half.data_ptr() for half in angles)
        struct.capacity = capacity
        self._struct, self._cache, self._angles = struct, cache, angles
