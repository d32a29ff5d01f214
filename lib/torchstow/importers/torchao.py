"""torchao's intx weights, read as ours. torchao is never imported, and its codes and scales are kept.

Three spellings are known: ``IntxUnpackedToInt8Tensor`` in a pickle, the same flattened into safetensors,
and the ``AffineQuantizedTensor`` with ``QDQLayout`` that the same configs made up to torchao 0.13.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchstow.errors import CheckpointError, UnsupportedError, damaged
from torchstow.index.contents import Index
from torchstow.index.live import read_tensor
from torchstow.index.nodes import Foreign, Stored
from torchstow.quant import packing, stored
from torchstow.quant.config import COMPUTE_DTYPES
from torchstow.tensors.trees import dotted, map_tree, walk
from torchstow.text import listing

_INTX = "IntxUnpackedToInt8Tensor"
_PER_TOKEN = "int8_asym_per_token"
_INTEGER_DOMAIN, _NO_DOMAIN = 1, 3  # the values of torchao's ZeroPointDomain


class _Unlike(Exception):
    """We would not compute what torchao does. The message says what the weight is."""


@dataclass(frozen=True)
class _Saved:
    """What every spelling comes down to. Nothing in it has been checked yet."""

    codes: Any
    scales: Any
    zeros: Any
    bits: Any
    block: Any
    dtype: Any
    rounds_activations: bool


def adopt(index: Index) -> None:
    """Rewrite the index so that torchao's intx weights are in our stored form, packed when they are read.

    Its other weights stay as they are for :func:`inspect`, and are refused before any tensor is used.
    """
    if "tensor_names" in index.metadata and isinstance(index.tree, dict):
        _unflatten(index)
    elif not any(name.startswith("torchao.") for name in index.foreign):
        return
    found = [(dotted(path), node) for path, node in walk(index.tree, _is_theirs) if _is_theirs(node)]
    packed: dict[Any, dict[bool, Any]] = {}  # tied weights are separate objects over the same storages
    ours: dict[int, dict[str, Any]] = {}
    refused: dict[str, list[str]] = {}
    for name, node in found:
        try:
            saved = _read(node)
            _check(saved, name)
            parts = (saved.codes, saved.scales, saved.zeros)
            key = (*(part and part.identity for part in parts), saved.bits, saved.dtype)
            if key not in packed:
                form = _stored_form(saved, name)
                packed[key] = {True: form, False: {**form, "weight_only": True}}
            ours[id(node)] = packed[key][saved.rounds_activations]
        except _Unlike as reason:
            refused.setdefault(str(reason), []).append(name)
    before = _foreign_names(index.tree)
    index.tree = map_tree(index.tree, lambda node: ours.get(id(node), node))
    index.foreign = sorted(set(index.foreign) - before | _foreign_names(index.tree))
    if ours:
        index.notes.append("It holds torchao's unpacked weights, which are packed as they load.")
    if refused:
        error = _refusal(refused)
        index.notes.append(str(error))
        index.use_checks.append(_raising(error))


def _raising(error: CheckpointError) -> Callable[[], None]:
    def guard() -> None:
        raise error

    return guard


def _refusal(refused: dict[str, list[str]]) -> UnsupportedError:
    what = "; ".join(f"{reason} ({listing(names, 3)})" for reason, names in list(refused.items())[:5])
    return UnsupportedError(
        f"It holds torchao weights that Torchstow cannot run as they are: {what}. It reads those of "
        f"Int8DynamicActivationIntxWeightConfig and IntxWeightOnlyConfig. Quantize the float "
        f"checkpoint with torchstow.quantize_ instead."
    )


def _is_theirs(node: Any) -> bool:
    """Whether it is a tensor of torchao's, and not a config or the like."""
    if type(node) is not Foreign or not node.name.startswith("torchao."):
        return False
    return any(isinstance(arg, torch.dtype | Stored) for arg in (node.args or ())[:1])


def _foreign_names(tree: Any) -> set[str]:
    names = set()

    def note(node: Any) -> Any:
        if type(node) is Foreign:
            names.add(node.name)
        return node

    map_tree(tree, note)
    return names


def _unflatten(index: Index) -> None:
    """Gather ``layer._weight_qdata`` and its fellows into what a pickle would have given."""
    wholes: dict[str, tuple[str, Foreign]] = {}
    # Not by "tensor_names": each shard may list only its own.
    for name, text in list(index.metadata.items()):
        try:
            entry = json.loads(text)
        except (ValueError, RecursionError):
            continue
        if not isinstance(entry, dict) or not isinstance(kind := entry.get("_type"), str):
            continue
        del index.metadata[name]  # it would be untrue of whatever is written from this index
        if kind == "Tensor":
            continue
        module, _, leaf = name.rpartition(".")
        fields, attributes = entry.get("_tensor_data_names"), entry.get("_data")
        if not isinstance(fields, list) or not isinstance(attributes, dict):
            raise damaged(f"torchao's description of {name!r} is malformed")
        keys = {f"{module}._{leaf}_{field}": str(field) for field in fields}
        missing = [key for key in keys if key not in index.tree]
        if len(missing) == len(keys):  # it is in another shard
            continue
        if missing:
            raise UnsupportedError(
                f"It holds only part of torchao's {name!r}, and lacks {listing(missing)}. If it is one "
                f"shard, open the folder or the index."
            )
        state = {field: _from_json(value) for field, value in attributes.items()}
        state |= {field: index.tree[key] for key, field in keys.items()}
        # Not every type states its dtype. For the one that must, uint8 is refused as malformed.
        dtype = state["dtype"] if isinstance(state.get("dtype"), torch.dtype) else torch.uint8
        whole = Foreign(f"torchao.quantization.{kind}", (dtype,), state)
        wholes |= dict.fromkeys(keys, (name, whole))
    index.tree = dict(wholes.get(key, (key, value)) for key, value in index.tree.items())
    index.metadata.pop("tensor_names", None)


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict) or not isinstance(text := value.get("_data"), str):
        return value
    if value.get("_type") != "torch.dtype":
        return text.lower()  # an enum's name
    dtype = vars(torch).get(text)
    return dtype if isinstance(dtype, torch.dtype) else None


def _class_of(node: Any) -> str:
    return node.name.rpartition(".")[2] if type(node) is Foreign else type(node).__name__


def _fields(node: Any) -> dict[str, Any]:
    return node.state if type(node) is Foreign and isinstance(node.state, dict) else {}


def _enum_value(node: Any) -> Any:
    return node.args[0] if type(node) is Foreign and node.args else node


def _read(node: Foreign) -> _Saved:
    fields, dtype = _fields(node), (node.args or (None,))[0]
    if _class_of(node) == _INTX:
        activations = _enum_value(fields.get("activation_quantization"))
        if activations not in (None, _PER_TOKEN):
            raise _Unlike(f"{_INTX}s with the activation quantization {str(activations)[:60]!r}")
        bits = {getattr(torch, f"int{n}"): n for n in range(1, 9)}
        target = fields.get("target_dtype")
        width = bits.get(target) if isinstance(target, torch.dtype) else None
        parts = fields.get("qdata"), fields.get("scale"), fields.get("zero_point")
        return _Saved(*parts, width, fields.get("block_size"), dtype, activations is not None)
    if _class_of(node) == "LinearActivationQuantizedTensor":
        function = _class_of(fields.get("input_quant_func"))
        if function != "_int8_asymm_per_token_quant" or fields.get("quant_kwargs"):
            raise _Unlike(f"{_class_of(node)!r} with the activation quantization {function!r}")
        return _read_affine(fields.get("original_weight_tensor"), dtype, rounds_activations=True)
    return _read_affine(node, dtype, rounds_activations=False)


def _read_affine(node: Any, dtype: Any, rounds_activations: bool) -> _Saved:
    if _class_of(node) != "AffineQuantizedTensor":
        raise _Unlike(f"the type {_class_of(node)!r}")
    fields = _fields(node)
    inner = _fields(fields.get("tensor_impl"))
    if (layout := _class_of(inner.get("_layout"))) != "QDQLayout":
        raise _Unlike(f"'AffineQuantizedTensor' with the layout {layout!r}")
    domain = _enum_value(fields.get("zero_point_domain"))
    bounds = fields.get("quant_min"), fields.get("quant_max")
    bits = next((n for n in range(1, 9) if bounds == (-(2 ** (n - 1)), 2 ** (n - 1) - 1)), None)
    if domain not in (_INTEGER_DOMAIN, _NO_DOMAIN) or bits is None:
        raise _Unlike("'AffineQuantizedTensor' with unsigned codes or float zero points")
    zeros = inner.get("zero_point") if domain == _INTEGER_DOMAIN else None
    parts = inner.get("int_data"), inner.get("scale"), zeros
    return _Saved(*parts, bits, fields.get("block_size"), dtype, rounds_activations)


def _check(saved: _Saved, name: str) -> None:
    codes, scales, zeros, block = saved.codes, saved.scales, saved.zeros, saved.block
    if not (
        all(type(part) is Stored for part in (codes, scales, zeros or scales))
        and codes.dtype == torch.int8
        and saved.bits is not None
        and saved.dtype in COMPUTE_DTYPES
        and scales.dtype in COMPUTE_DTYPES
        and (zeros is None or (type(zeros) is Stored and zeros.shape == scales.shape))
        and isinstance(block, tuple | list)
        and len(block) == len(codes.shape)
        and all(
            type(step) is int and step > 0 and n % step == 0
            for n, step in zip(codes.shape, block, strict=True)
        )
    ):
        raise damaged(f"torchao's description of {name!r} is malformed")
    if len(block) != 2:
        raise _Unlike(f"{_INTX}s of {len(block)} dimensions, such as a convolution's")
    if block[1] % 8 and block[1] != codes.shape[1]:
        raise _Unlike(f"{_INTX}s in blocks of {tuple(block)}, where our groups are multiples of 8 inputs")
    grid = (codes.shape[0] // block[0], codes.shape[1] // block[1])
    if [n for n in scales.shape if n != 1] != [n for n in grid if n != 1]:  # old releases squeeze them
        raise damaged(f"the scales of {name!r} do not fit its codes")


def _stored_form(saved: _Saved, name: str) -> dict[str, Any]:
    (rows, columns), (height, width), bits = saved.codes.shape, saved.block, saved.bits
    group_size = 0 if width == columns else width
    codes_shape, grid_shape = packing.packed_shapes(rows, columns, bits, group_size)
    scale_dtype = torch.bfloat16 if saved.scales.dtype == torch.bfloat16 else torch.float32

    def pack_codes() -> Tensor:
        try:
            return packing.pack(read_tensor(saved.codes), torch.zeros(rows, 1, device="cpu"), None, bits, 0)[
                0
            ]
        except ValueError:
            raise damaged(f"{name!r} has codes that do not fit in {bits} bits") from None

    def per_group(part: Stored | None, dtype: torch.dtype) -> Stored:
        def compute() -> Tensor:
            if part is None:
                return torch.zeros(grid_shape, dtype=dtype, device="cpu")
            values = read_tensor(part).to(dtype).reshape(rows // height, columns // width)
            return packing._interleave(values.repeat_interleave(height, dim=0))

        return Stored.lazy(dtype, grid_shape, compute, [] if part is None else [part.block])

    node = {
        stored.MARKER: stored.VERSION,
        "bits": bits,
        "group_size": group_size or None,
        "positive_scales": False,
        "shape": [rows, columns],
        "dtype": str(saved.dtype).removeprefix("torch."),
        "transposed": False,
        "codes": Stored.lazy(torch.uint8, codes_shape, pack_codes, [saved.codes.block]),
        "scales": per_group(saved.scales, scale_dtype),
    }
    # Without zero points our two 1-bit codes are -0.5 and 0.5, and torchao's are -1 and 0.
    if _any_zero_point(saved.zeros) or bits == 1:
        node["zeros"] = per_group(saved.zeros, torch.int8)
    return node


def _any_zero_point(zeros: Stored | None) -> bool:
    if zeros is None:
        return False
    values = read_tensor(zeros)
    if (values.to(torch.int8) != values).any():
        raise _Unlike(f"{_INTX}s whose zero points are not whole numbers from -128 to 127")
    return bool(values.any())
