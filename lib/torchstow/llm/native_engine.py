"""Running a quantized model in kernels/decoder.cpp, which reads its weights where they are."""

import ctypes
import sys
from ctypes import POINTER, c_float, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchstow.llm.architectures.description import Feature, Layer
from torchstow.llm.architectures.registry import UnsupportedModel, describe
from torchstow.quant import packing, stored
from torchstow.quant.backends import native
from torchstow.quant.tensor import PARTS, IntxTensor

# These three are in kernels/attention.h.
_LANES, _PAGE, _LARGEST_HEAD = 16, 128, 256
#: A prompt is read in pieces of this many tokens, whose activations stay in the CPU's cache.
_PIECE = 144
_FEATURES = (
    *(Feature.FUSED, Feature.PARTIAL_ROPE, Feature.LOCAL_ROPE, Feature.GELU),
    *(Feature.POST_NORMS, Feature.OFFSET_NORMS, Feature.SCALED_EMBEDDING),
)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Matrix(ctypes.Structure):
    """This and the next three are declared in kernels/decoder.h."""

    _fields_ = (
        *_fields(c_void_p, "codes scales zeros input_scales bias"),
        *_fields(c_int64, "bits group_size rows columns wide_scales weight_only"),
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        *_fields(_Matrix, "query key value output gate up down"),
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm after_attention_norm after_mlp_norm"),
        *_fields(c_int64, "window rotation"),
    )


class _Transformer(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(_Layer)),
        *_fields(_Matrix, "embedding head"),
        ("norm", c_void_p),
        *_fields(c_int64, "depth width heads key_heads head_size rotary_size gelu"),
        *_fields(c_float, "epsilon scaling"),
    )


class _Text(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "keys values angles"),
        *_fields(c_int64, "capacity position count outputs"),
    )


class Reading(NamedTuple):
    """Tokens to add to an engine's cache from ``position`` on. The last ``outputs`` need their logits."""

    engine: "NativeEngine"
    tokens: list[int]
    position: int
    outputs: int


def _is_packed(module: Any) -> bool:
    return isinstance(module.weight, IntxTensor) and not module.weight.transposed


class NativeModel:
    """A model's weights as the kernels see them, with every size checked. All its texts share it.

    Raises :class:`UnsupportedModel` if the kernels can't run the model.
    """

    def __init__(self, model: Any) -> None:
        if isinstance(library := native.load(), OSError):
            raise UnsupportedModel(f"the native kernels did not load ({library})")
        if not all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers())):
            raise UnsupportedModel("it is not on the CPU")
        self.description = found = describe(model, _FEATURES)
        if found.head_size > _LARGEST_HEAD or found.rotary_size % 2 or found.heads % found.key_heads:
            raise UnsupportedModel(f"its heads' size is odd or above {_LARGEST_HEAD}, or they share unevenly")

        self._decode = library.torchstow_decode
        self._decode.restype = ctypes.c_bool
        self._decode.argtypes = (POINTER(_Transformer), POINTER(_Text), c_int64, c_void_p, c_void_p, c_void_p)
        self._kept_alive: list[Tensor] = []
        # For each layer, what else the rotary module is told. Each different answer gets a table of angles.
        kinds = [
            (found.config.layer_types[index],) if Feature.LOCAL_ROPE in found.features else ()
            for index in range(len(found.layers))
        ]
        self._rotations = sorted(set(kinds))
        vocabulary, self._width = found.embedding.weight.shape
        layers = map(self._layer, found.layers, map(self._rotations.index, kinds))
        self._struct = _Transformer(
            layers=(_Layer * len(found.layers))(*layers),
            norm=self._norm(found.modules["output_norm"], self._width),
            depth=len(found.layers),
            width=self._width,
            heads=found.heads,
            key_heads=found.key_heads,
            head_size=found.head_size,
            rotary_size=found.rotary_size,
            gelu=Feature.GELU in found.features,
            epsilon=found.epsilon,
            scaling=found.scaling,
        )
        # An embedding or a head that the kernels are not given is run by PyTorch.
        self._embedding: Any = found.embedding
        self._head: Any = found.head
        if _is_packed(found.embedding) and Feature.SCALED_EMBEDDING not in found.features:
            (self._struct.embedding,) = self._matrices(found.embedding, [vocabulary], self._width)
            self._embedding = None
        if _is_packed(found.head):
            (self._struct.head,) = self._matrices(found.head, [len(found.head.weight)], self._width)
            self._head = None

    def _layer(self, layer: Layer, rotation: int) -> _Layer:
        found, modules, width = self.description, layer.modules, self._width
        size, inner = found.head_size, modules["ffn_down"].weight.shape[-1]
        queries, keys = found.heads * size, found.key_heads * size
        # The rows of the matrices that each role holds. A fused one holds several.
        if Feature.FUSED in found.features:
            attention, mlp = {"attn_qkv": [queries, keys, keys]}, {"ffn_up": [inner, inner]}
        else:
            attention = {"attn_q": [queries], "attn_k": [keys], "attn_v": [keys]}
            mlp = {"ffn_gate": [inner], "ffn_up": [inner]}
        parts = [(width, attention), (queries, {"attn_output": [width]})]
        parts += [(width, mlp), (inner, {"ffn_down": [width]})]
        matrices = []
        for columns, roles in parts:
            for role, heights in roles.items():
                if not _is_packed(modules[role]):
                    path = found.family.layer_roles[role]
                    raise UnsupportedModel(f"some of its {path} layers are not quantized")
                matrices += self._matrices(modules[role], heights, columns)
        norms = {"attn_norm": width, "ffn_norm": width, "attn_q_norm": size, "attn_k_norm": size}
        norms |= {"post_attention_norm": width, "post_ffw_norm": width}
        return _Layer(
            *matrices,
            *(self._norm(modules[role], n) if role in modules else None for role, n in norms.items()),
            layer.window or sys.maxsize,
            rotation if layer.has_rope else -1,
        )

    def _matrices(self, module: Any, heights: list[int], columns: int) -> list[_Matrix]:
        """A module's weight, cut into runs of rows."""
        if module.weight.shape != (shape := (sum(heights), columns)):
            raise UnsupportedModel(f"a weight's shape is {tuple(module.weight.shape)}, not {shape}")
        if any(height % packing.BLOCK_ROWS for height in heights[:-1]):
            raise UnsupportedModel(
                f"the parts of a fused layer are not multiples of {packing.BLOCK_ROWS} rows"
            )
        whole = stored.decode(stored.encode(module.weight))  # which checks its parts
        bias = self._vector(getattr(module, "bias", None), sum(heights))
        matrices, first = [], 0
        for height in heights:
            weight = whole.outputs(slice(first, first + height))
            parts = (self._address(getattr(weight, name)) for name in PARTS)
            own_bias = bias and bias + first * ctypes.sizeof(c_float)
            flags = weight.scales.dtype == torch.float32, weight.config.weight_only
            matrices.append(_Matrix(*parts, own_bias, *weight._geometry, *flags))
            first += height
        return matrices

    def _norm(self, module: Any, size: int) -> int | None:
        is_offset = Feature.OFFSET_NORMS in self.description.features
        return self._vector(1 + module.weight.float() if is_offset else module.weight, size)

    def _vector(self, tensor: Tensor | None, size: int) -> int | None:
        if tensor is not None and tensor.shape != (size,):
            raise UnsupportedModel(f"a norm's or a bias's shape is {tuple(tensor.shape)}, not ({size},)")
        return self._address(None if tensor is None else tensor.detach().float())

    def _address(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._kept_alive.append(tensor.detach().contiguous())
        return self._kept_alive[-1].data_ptr()

    def angles(self, count: int) -> Tensor:
        """[rotations, positions, cosines and then sines]"""
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        positions, half = torch.arange(count, device="cpu")[None], self.description.rotary_size // 2
        # The module gives cosines and sines as [1, positions, features], each in two equal halves.
        pairs = (self.description.rotary(like, positions, *kind) for kind in self._rotations)
        return torch.cat([torch.cat([cos[..., :half], sin[..., :half]], -1) for cos, sin in pairs])

    def run(self, readings: list[Reading]) -> np.ndarray:
        """One pass over the weights. It returns a row for each output, which :meth:`logits` takes."""
        texts = (_Text * len(readings))(*(reading.engine.prepare(reading) for reading in readings))
        ids = np.array([token for reading in readings for token in reading.tokens], np.int64)
        if self._embedding is None:
            hidden = np.empty((len(ids), self._width), np.float32)
        else:
            hidden = self._embedding(torch.from_numpy(ids)).detach().float().contiguous().numpy()
        outputs = sum(reading.outputs for reading in readings)
        out = np.empty((outputs, self._struct.head.rows or self._width), np.float32)
        arrays = ids.ctypes.data, hidden.ctypes.data, out.ctypes.data
        if not self._decode(self._struct, texts, len(texts), *arrays):
            raise MemoryError("The decoder could not allocate its activations.")
        return out

    def logits(self, rows: np.ndarray) -> Tensor:
        if self._head is None:
            return torch.from_numpy(rows)
        return self._head(torch.from_numpy(rows).to(self._head.weight.dtype)).detach().float()


class NativeEngine:
    """One text's cache, which grows as it fills."""

    def __init__(self, model: NativeModel) -> None:
        self.model, self.tokens = model, list[int]()
        self._struct = _Text()
        self._cache: np.ndarray | None = None

    def can_resume(self, position: int, length: int) -> bool:
        return True

    def read(self, text: list[int], position: int) -> Tensor:
        """Add the text from ``position`` on to the cache, and return the next logits."""
        self._reserve(len(text))
        for start in range(position, len(text), _PIECE):
            is_last = start + _PIECE >= len(text)
            rows = self.model.run([Reading(self, text[start : start + _PIECE], start, outputs=is_last)])
        return self.model.logits(rows[0])

    def prepare(self, reading: Reading) -> _Text:
        """Make room for a reading, and describe it to the kernels."""
        self._reserve(reading.position + len(reading.tokens))
        struct = self._struct
        struct.position, struct.count, struct.outputs = reading.position, len(reading.tokens), reading.outputs
        return struct

    def _reserve(self, length: int) -> None:
        if length <= self._struct.capacity:
            return
        found, length = self.model.description, max(length, 2 * self._struct.capacity)
        capacity, padded = -(-length // _PAGE) * _PAGE, -(-found.head_size // _LANES) * _LANES
        # [keys and values, layers, key heads, positions, features]. The kernels shuffle only within a page.
        cache = np.zeros((2, len(found.layers), found.key_heads, capacity, padded), np.float16)
        if self._cache is not None:
            cache[..., : self._cache.shape[-2], :] = self._cache
        angles = self.model.angles(capacity)
        struct = _Text(*(half.ctypes.data for half in cache), angles.data_ptr(), capacity)
        # All are replaced in one step, so that an interrupt can't leave the struct pointing at freed memory.
        self._struct, self._cache, self._angles = struct, cache, angles
