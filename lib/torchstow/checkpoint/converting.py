"""``convert``: each step only rewrites the index, and tensors are read as the writer asks for them."""

import dataclasses
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchstow.checkpoint.loading import check_headers, decode, is_weight, open_checkpoint
from torchstow.checkpoint.matching import Matcher
from torchstow.checkpoint.subtree import Key, pick
from torchstow.errors import KeyMatchError, PrecisionError, PrecisionWarning, TorchstowWarning
from torchstow.formats.opening import File, naming
from torchstow.formats.writing import Meter, write
from torchstow.index.blocks import CHUNK, Block, ComputedBlock, as_buffer
from torchstow.index.live import materialize, read_tensor
from torchstow.index.nodes import Composite, Stored
from torchstow.index.repacking import pack
from torchstow.quant import stored
from torchstow.quant.config import Recipe
from torchstow.quant.selection import Choice, plan_file, plan_model
from torchstow.quant.tensor import IntxTensor
from torchstow.storage.source import PathLike
from torchstow.text import listing
from torchstow.transforms.casting import cast, check_target, is_castable, loses_precision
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
    # Tied weights get one object, which is how ties are told.
    shared = {w.identity: torch.empty(w.shape, dtype=w.dtype, device="meta") for w in weights.values()}
    outlines = {name: shared[weight.identity] for name, weight in weights.items()}
    if model is None:
        return plan_file(outlines, recipe)
    own = dict(model.named_parameters(remove_duplicate=False))
    saved_names, wanted = _saved_names(outlines, model, own), plan_model(model, recipe)
    chosen = {key: name for key, name in saved_names.items() if key in wanted}
    if wrong := [name for key, name in chosen.items() if outlines[name].shape != own[key].shape]:
        raise KeyMatchError(
            f"The shapes of {listing(wrong)} are not the model's. Pass the model that was saved."
        )
    return {name: wanted[key] for key, name in chosen.items()}


def _saved_names(saved: dict[str, torch.Tensor], model: nn.Module, own: dict[str, Any]) -> dict[str, str]:
    """The file's key for each of the model's, as ``load_model`` would read them."""
    try:
        names = Matcher(model, own).match(saved, "", None).saved_names
        if names.keys() & own.keys():
            return names
        ways = "no way"
    except KeyMatchError:  # its remedy is rename=, which only load_model has
        ways = "more than one way"
    raise KeyMatchError(
        f"Its keys ({listing(saved, 3)}) fit the model's ({listing(own, 3)}) in {ways}. "
        f"Pick the weights with key=, or leave model= out."
    )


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
