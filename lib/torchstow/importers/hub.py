"""Checkpoints that another library quantized, as the Hugging Face Hub has them.

Each is a flat dict, in which a layer's codes and scales lie where its weight did. The config beside the file
says what they mean. A checkpoint is imported whole or not at all.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from torchstow.errors import CheckpointError, DamagedFileError, UnsupportedError
from torchstow.formats import model_folder, names
from torchstow.importers import awq, bitsandbytes, compressed_tensors, fp8, gptq, mlx, unreadable
from torchstow.importers.codes import FLOAT8
from torchstow.importers.layer import Layer, UnknownVariant
from torchstow.index.blocks import blocks_by_source
from torchstow.index.contents import Index
from torchstow.index.live import read_tensor
from torchstow.index.nodes import Stored
from torchstow.quant.config import COMPUTE_DTYPES
from torchstow.text import inert, listing

#: By a config's ``quant_method``: the format's name, and what reads one of its layers.
IMPORTERS: dict[str, tuple[str, Callable[[Layer], Any]]] = {
    "gptq": (gptq.NAME, gptq.read),
    "awq": (awq.NAME, awq.read),
    "compressed-tensors": (compressed_tensors.NAME, compressed_tensors.read),
    "bitsandbytes": (bitsandbytes.NAME, bitsandbytes.read),
    "fp8": (fp8.NAME, fp8.read),
    "fbgemm_fp8": (fp8.NAME, fp8.read),
    "mlx": (mlx.NAME, mlx.read),
}

_CODE_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, *FLOAT8)
_CODE_LEAVES = ("weight", "qweight", "weight_packed")
_SCALE_LEAVES = ("weight_scale", "weight_scale_inv")
# How to round activations and the key-value cache. We leave those in float.
_FOR_ACTIVATIONS = re.compile(
    r"(input|output|activation|q|k|v|kv|prob)_(global_scale|scale|scale_ub|zero_point)|.*_activation_scale"
)
# Tensors of a few bytes that say what shape or layout a weight has.
_DESCRIPTIONS = ("weight_shape", "weight_format", f"{bitsandbytes.STATE}nf4", f"{bitsandbytes.STATE}fp4")
# GPT-2 keeps these layers' weights as [inputs, outputs]. Every quantizer turns them round.
_TRANSPOSED = {"gpt2": ("c_attn.", "q_attn.", "c_proj.", "c_fc.")}


def adopt(index: Index) -> None:
    """Put each quantized layer's weight in the place of its codes and scales."""
    tree = index.tree
    if index.imported or not isinstance(tree, dict) or not any(_is_codes(tree, key) for key in tree):
        return
    file = index.sources[0].location
    is_part = file is not None and names.is_shard(file.name)
    try:
        folder = None if file is None or is_part else model_folder.beside(file)
        scheme = folder and folder.scheme()
    except (CheckpointError, OSError):
        if unreadable.parts_in(tree):
            raise
        return  # a mask or a table of integers, beside some other program's config.json
    if folder and scheme:
        if scheme["quant_method"] == "torchao":  # which has an importer of its own
            return
        try:
            _import(index, scheme, _TRANSPOSED.get(str(folder.config.get("model_type")), ()))
        except UnknownVariant as variant:
            index.unreadable = _refusal(str(scheme["quant_method"]), str(variant))
    elif index.format.endswith("safetensors") and all(block.crc is None for block in index.blocks):
        # What we or torch.save wrote is somebody's own state, and comes back as it was.
        _adopt_without_config(index, is_part)


def has_quantized_layers(model: nn.Module) -> bool:
    """Whether it was built to hold such codes and scales as they are."""
    keys = (key for key, _ in chain(model.named_parameters(), model.named_buffers()))
    return any(_split(key)[1] in ("qweight", "weight_packed", *_SCALE_LEAVES) for key in keys)


def _adopt_without_config(index: Index, is_part: bool) -> None:
    """bitsandbytes and FP8 describe themselves. The others leave too much to their config."""
    if not (parts := unreadable.parts_in(index.tree)):
        return
    method = {bitsandbytes.NAME: "bitsandbytes", fp8.NAME: "fp8"}.get(layout := unreadable.layout_of(parts))
    if method and not is_part:
        try:
            return _import(index, {"quant_method": method}, ())
        except (UnknownVariant, DamagedFileError):
            pass  # so the names misled us
    remedy = "It is one shard: open its folder" if is_part else "Put its config.json beside it"
    index.warnings.append(
        f"It holds codes and scales of {layout} ({listing(parts, 2)}), which are given as they are. "
        f"{remedy}, to get the weights that they stand for."
    )


def _is_codes(tree: dict[Any, Any], key: Any) -> bool:
    node = tree[key]
    if type(node) is not Stored or len(node.shape) < 2 or type(key) is not str:
        return False
    return node.dtype in _CODE_DTYPES or f"{key}.absmax" in tree


def _import(index: Index, scheme: dict[str, Any], transposed: tuple[str, ...]) -> None:
    if scheme["quant_method"] not in IMPORTERS:
        raise UnknownVariant
    name, read = IMPORTERS[scheme["quant_method"]]
    tree, dtype = index.tree, _model_dtype(index.tree)
    _fetch_descriptions(tree)
    made: dict[str, tuple[str, Any]] = {}  # by the key of its codes, each weight's key and node
    taken: set[str] = set()
    for key, node in tree.items():
        prefix, leaf = _split(key)
        is_experts = _is_codes(tree, key) and node.dtype in FLOAT8 and "scale" not in leaf
        if is_experts or (leaf in _CODE_LEAVES and _is_codes(tree, key)):
            layer = Layer(tree, prefix, leaf, scheme, dtype)
            weight = _transpose(read(layer)) if prefix.endswith(transposed) else read(layer)
            made[key] = (key if is_experts else f"{prefix}weight"), weight
            taken |= layer.taken.keys()
    dropped = [key for key in tree if _FOR_ACTIVATIONS.fullmatch(_split(key)[1])]
    gone = taken.union(dropped)
    rest = {key: node for key, node in tree.items() if key not in gone}
    layers = {_split(key)[0] for key in made}
    _refuse_strays(rest, layers, has_weights=bool(made))
    for key in (f"{prefix}bias" for prefix in layers):  # GPTQ's are float16 in any model
        if dtype and type(bias := rest.get(key)) is Stored and bias.dtype != dtype:
            rest[key] = Stored.lazy(dtype, bias.shape, partial(_cast, bias, dtype), [bias.block])
    index.tree = dict(made.get(key) or (key, rest[key]) for key in tree if key in made or key in rest)
    index.imported = name
    if dropped:
        index.notes.append(
            f"Activations stay in float, so their scales ({listing(dropped, 2)}) are left out."
        )


def _cast(node: Stored, dtype: torch.dtype) -> torch.Tensor:
    return read_tensor(node).to(dtype)


def _split(key: Any) -> tuple[str, str]:
    module, dot, leaf = str(key).rpartition(".")
    return module + dot, leaf


def _model_dtype(tree: dict[Any, Any]) -> torch.dtype | None:
    """The dtype that most of the weights which were left in float have, by size."""
    sizes: Counter[torch.dtype] = Counter()
    for key, node in tree.items():
        is_weight = type(node) is Stored and _split(key)[1] == "weight" and not _is_codes(tree, key)
        if is_weight and node.dtype in COMPUTE_DTYPES:
            sizes[node.dtype] += node.block.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def _fetch_descriptions(tree: dict[Any, Any]) -> None:
    """From a remote file they come together, and not with a request each."""
    nodes = [node for key, node in tree.items() if type(node) is Stored and str(key).endswith(_DESCRIPTIONS)]
    for source, blocks in blocks_by_source(b for node in nodes for b in node.block.stored_in()).items():
        source.expect(block.extent() for block in blocks)


def _transpose(weight: Any) -> Any:
    if type(weight) is Stored:
        return Stored(weight.block, weight.dtype, weight.shape[::-1], weight.stride[::-1])
    return weight | {"shape": weight["shape"][::-1], "transposed": True}


def _refuse_strays(rest: dict[Any, Any], layers: set[str], *, has_weights: bool) -> None:
    """A tensor that was not decoded with the weights may change what they mean."""
    strays = dict.fromkeys(unreadable.parts_in(rest))
    for key in rest:
        prefix, leaf = _split(key)
        in_a_layer = prefix in layers or prefix.removesuffix("weight.") in layers
        is_scale = leaf in ("scales", "absmax", "SCB", *_SCALE_LEAVES)
        if (
            is_scale
            or (in_a_layer and not leaf.endswith("bias"))
            or (not has_weights and _is_codes(rest, key))
        ):
            strays[key] = None
    if strays:
        raise UnknownVariant(f"the tensors {listing(map(str, strays), 2)}")


def _refusal(method: str, variant: str) -> UnsupportedError:
    known = ", ".join(dict.fromkeys(name for name, _ in IMPORTERS.values()))
    what = f"{IMPORTERS[method][0]} with {inert(variant, 300)}" if variant else repr(method[:60])
    return UnsupportedError(
        f"Its weights are quantized as {what}, which Torchstow can't decode. It reads the usual kinds of "
        f"{known} and GGUF. Start from the float model, or load this one with the library that wrote it."
    )
