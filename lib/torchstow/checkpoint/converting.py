"""``convert``: each step only rewrites the index, and tensors are read as the writer asks for them."""

import dataclasses
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchstow.checkpoint.reading import check_headers, decode, is_weight, open_checkpoint
from torchstow.checkpoint.subtree import Key, pick
from torchstow.errors import KeyMatchError, PrecisionError, PrecisionWarning, TorchstowWarning, listing
from torchstow.formats.blocks import CHUNK, Block, ComputedBlock, as_buffer
from torchstow.formats.index import Composite, Stored
from torchstow.formats.opening import File, naming
from torchstow.formats.packing import pack
from torchstow.formats.source import PathLike
from torchstow.formats.tensors import materialize, read_tensor
from torchstow.formats.writing import Meter, write
from torchstow.quant import stored
from torchstow.quant.casting import cast, check_target, is_castable, loses_precision
from torchstow.quant.config import Recipe
from torchstow.quant.selection import Choice, plan_file, plan_model
from torchstow.quant.tensor import IntxTensor
from torchstow.views.trees import dotted, map_tree, walk


def convert(
    source: File,
    target: PathLike,
    *,
    dtype: torch.dtype | None = None,
    quantize: Recipe | None = None,
    key: Key | None = None,
    max_shard_size: int | str | None = None,
    model: nn.Module | None = None,
    progress: Meter | None = None,
) -> Path:
    """Rewrite a checkpoint one tensor at a time, in memory that depends only on its largest tensor.

    Every byte that is read is compared with its checksum. ``target`` is replaced only when all is
    written, and may be ``source`` itself.

    Args:
        source: Whatever :func:`load` takes. Shards are merged unless ``max_shard_size`` is given.
        target: As for :func:`save`.
        dtype: Cast floating-point tensors; overflow is an error. An optimizer's step counts are kept.
        quantize: An :class:`IntxConfig`, or a dict from name pattern to config or None. Codes come from
            the file's own values, before any cast.
        key: Keep only this part: a key, a dotted path such as ``"ema.model"``, or a prefix to strip.
        max_shard_size: As for :func:`save`.
        model: The module that the file is for, which may be on the meta device. It decides which weights
            are quantized, and along which axis. Without it, that is told from names and shapes.
        progress: Called once with the total number of bytes; returns a function to call with each step.

    Returns:
        The file that was written, or the index of the shards.
    """
    if dtype is not None:
        check_target(dtype)
    if model is not None and quantize is None:
        raise ValueError("model= only guides quantization. Pass quantize= too, or leave it out.")
    with open_checkpoint(source) as index:
        check_headers(index)
        with naming(index.name):
            tree = pick(index.tree, key)
            if quantize is not None:
                tree = _quantized(tree, quantize, model, dtype)
            if dtype is not None:
                tree = _cast(tree, dtype)
        return write(tree, target, max_shard_size=max_shard_size, metadata=index.metadata, meter=progress)


def _plan(weights: dict[str, Stored], recipe: Recipe, model: nn.Module | None) -> dict[str, Choice]:
    if model is None:
        outlines: dict[Any, torch.Tensor] = {}  # tied weights get one object, which is how ties are told
        for node in weights.values():
            outlines[node.identity] = torch.empty(node.shape, dtype=node.dtype, device="meta")
        return plan_file({name: outlines[node.identity] for name, node in weights.items()}, recipe)
    wanted = plan_model(model, recipe)
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
    keys = _model_keys(weights, shapes)
    plan = {name: wanted[keys[name]] for name in keys if keys[name] in wanted}
    if wrong := [name for name in plan if weights[name].shape != shapes[keys[name]]]:
        raise KeyMatchError(
            f"The shapes of {listing(wrong)} are not the model's. Pass the model that was saved."
        )
    return plan


def _model_keys(weights: dict[str, Stored], shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """The model's key for each of the file's, allowing for wrappers and one prefix on either side."""

    def bare(name: str) -> str:
        return f".{name}".replace("._orig_mod.", ".")[1:]

    def prefixes(names: Any) -> list[str]:
        found = {""}
        for name in names:
            parts = name.split(".")[:-1][:3]
            found.update(".".join(parts[: i + 1]) + "." for i in range(len(parts)))
        return sorted(found, key=lambda prefix: (len(prefix), prefix))[:64]

    saved, own = {bare(name): name for name in weights}, {bare(name): name for name in shapes}
    readings = [{saved[p + k]: own[k] for k in own if p + k in saved} for p in prefixes(saved)]
    readings += [{saved[k]: own[p + k] for k in saved if p + k in own} for p in prefixes(own)[1:]]
    best = max(readings, key=len)
    if not best or sum(len(reading) == len(best) for reading in readings) > 1:
        raise KeyMatchError(
            f"Its keys ({listing(weights, 3)}) fit the model's ({listing(shapes, 3)}) in "
            f"{'more than one way' if best else 'no way'}. Pick the weights with key=, or leave model= out."
        )
    return best


class _Quantizer:
    """Quantizes one weight when its first part is asked for, and keeps each part only until it is."""

    def __init__(self, name: str, weight: Stored, choice: Choice, dtype: torch.dtype | None) -> None:
        self._name, self._weight, self._choice, self._dtype = name, weight, choice, dtype
        self._waiting: dict[str, torch.Tensor] = {}

    def _encode(self, weight: torch.Tensor) -> dict[str, Any]:
        config, transposed = self._choice
        quantized: Any = IntxTensor.from_float(weight, config, transposed=transposed, name=self._name)
        if self._dtype is not None:
            quantized = cast(self._name, quantized, self._dtype)
        return stored.encode(quantized)

    def _part(self, field: str) -> torch.Tensor:
        if field not in self._waiting:
            encoded = self._encode(read_tensor(self._weight))
            self._waiting = {name: part for name, part in encoded.items() if isinstance(part, torch.Tensor)}
        return self._waiting.pop(field)

    def node(self) -> dict[str, Any]:
        node = self._encode(torch.empty(self._weight.shape, dtype=self._weight.dtype, device="meta"))
        for field, part in node.items():
            if isinstance(part, torch.Tensor):
                node[field] = Stored.lazy(
                    part.dtype, part.shape, partial(self._part, field), [self._weight.block]
                )
        return node


def _quantized(tree: Any, recipe: Recipe, model: nn.Module | None, dtype: torch.dtype | None) -> Any:
    weights = {dotted(path): node for path, node in walk(tree, is_weight) if type(node) is Stored}
    made: dict[Any, dict[str, Any]] = {}
    replaced: dict[int, dict[str, Any]] = {}
    for name, choice in _plan(weights, recipe, model).items():
        weight = weights[name]
        if (tie := (weight.identity, choice)) not in made:
            made[tie] = _Quantizer(name, weight, choice, dtype).node()
        replaced[id(weight)] = made[tie]
    if not replaced:
        message = "Nothing was quantized: the config selects no float matrix named 'weight'."
        warnings.warn(message, TorchstowWarning, stacklevel=3)
    return map_tree(tree, lambda node: replaced.get(id(node), node))


def _relabelled(name: str, node: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """A quantized weight only changes the dtype that it reports. Only float16 can overflow."""
    weight = materialize(node, device="meta", leave=decode)
    if weight.dtype != dtype and dtype is torch.float16:
        weight = materialize(node, mmap=False, leave=decode)
    relabelled: Any = cast(name, weight, dtype)
    return node | {
        field: v for field, v in stored.encode(relabelled).items() if not isinstance(v, torch.Tensor)
    }


class _CastBlock(ComputedBlock):
    """Another block's elements in a new dtype. It is written a piece at a time, however large it is."""

    def __init__(self, name: str, block: Block, old: torch.dtype, new: torch.dtype) -> None:
        flat = Stored(block, old, (block.nbytes // old.itemsize,), (1,))
        super().__init__(flat.shape[0] * new.itemsize, lambda: cast(name, read_tensor(flat), new), [block])
        self._name, self._old, self._new = name, old, new

    def pieces(self) -> Iterator[memoryview]:
        pending = bytearray()
        for data in self.inputs[0].pieces():
            for at in range(0, len(data), CHUNK):
                pending += data[at : at + CHUNK]
                if count := len(pending) // self._old.itemsize:
                    yield self._cast(torch.frombuffer(pending, dtype=self._old, count=count))
                    pending = pending[count * self._old.itemsize :]

    def _cast(self, values: torch.Tensor) -> memoryview:
        try:
            return as_buffer(cast(self._name, values, self._new).view(torch.uint8))
        except PrecisionError:
            for stretch in self.stored_in():  # a flipped exponent overflows too; then say that instead
                stretch.check()
            raise


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    """Cast whole blocks, once they hold nothing but what the tensors show. That keeps the sharing."""
    tree = pack(tree)
    blocks: dict[tuple[Block, torch.dtype], Block] = {}
    replaced: dict[int, Any] = {}
    rounded: set[torch.dtype] = set()

    def dense(name: str, node: Any) -> Any:
        if type(node) is not Stored or not is_castable(node.dtype) or node.dtype == dtype:
            return node
        if (node.block, node.dtype) not in blocks:
            blocks[node.block, node.dtype] = _CastBlock(name, node.block, node.dtype, dtype)
        if loses_precision(node.dtype, dtype):
            rounded.add(node.dtype)
        return Stored(
            blocks[node.block, node.dtype], dtype, node.shape, node.stride, node.offset, node.traits
        )

    for path, node in walk(tree, is_weight):
        name = dotted(path)
        if id(node) in replaced:
            continue
        if stored.is_encoded(node):
            replaced[id(node)] = _relabelled(name, node, dtype)
        elif type(node) is Composite and node.kind != "storage" and is_castable(node.dtype):
            parts = tuple(dense(name, part) for part in node.parts)
            replaced[id(node)] = dataclasses.replace(node, dtype=dtype, parts=parts)
        elif type(node) is Stored and (node.shape or path[-1:] != ("step",)):  # bfloat16 can't count past 256
            replaced[id(node)] = dense(name, node)
    if rounded:
        names = " and ".join(sorted(map(str, rounded)))
        message = f"Casting {names} to {dtype} rounds the values. Keep the source if you need them exactly."
        warnings.warn(message, PrecisionWarning, stacklevel=3)
    return map_tree(tree, lambda node: replaced.get(id(node), node))
