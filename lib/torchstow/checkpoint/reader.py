"""The one reader. Every verb opens its checkpoint here, once, and reads through it only what it needs."""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchstow.checkpoint import objects
from torchstow.errors import KeyMatchError, naming, warn
from torchstow.formats.guards import collector_paused, reading
from torchstow.formats.sources import File, open_index
from torchstow.importers import manifest, torchao
from torchstow.index.blocks import ChecksumError, FileBlock, blocks_by_source
from torchstow.index.contents import Index
from torchstow.index.live import materialize
from torchstow.index.nodes import Stored
from torchstow.index.regions import Box, blocks_under, read_box
from torchstow.index.repack import pack
from torchstow.progress import Progress, silent
from torchstow.quant import stored
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.saved import quantize_stored
from torchstow.quantize.selection import Choice
from torchstow.storage import system
from torchstow.storage.locations import written_over
from torchstow.storage.read_ahead import read_ahead
from torchstow.tensors.kinds import mark_mapped
from torchstow.tensors.trees import children, collect, dotted, map_tree
from torchstow.text import listing

# Picking a part of a tree by its key.

Key = str | int | Sequence[str | int]

_MISSING = object()


def pick(tree: Any, key: Key | None) -> Any:
    """The subtree at a key, a dotted path or a sequence of keys; or a flat dict's entries under a prefix.

    >>> pick({"ema": {"model": {"encoder.weight": 1, "head.weight": 2}}}, "ema.model.encoder")
    {'weight': 1}
    """
    if key is None:
        return tree
    path = [key] if isinstance(key, str | int) else list(key)
    for step in path:
        found = _descend(tree, str(step))
        if found is _MISSING:
            names = dict.fromkeys(str(name).partition(".")[0] for name, _ in children(tree) or ())
            raise KeyMatchError(
                f"The checkpoint has nothing under the key {dotted(tuple(path))!r}. "
                f"Pick from {listing(names, most=12) or 'nothing: leave the key out'}."
            )
        tree = found
    return tree


def _descend(node: Any, rest: str) -> Any:
    below = {str(name): child for name, child in children(node) or ()}
    if rest in below:
        return below[rest]
    for name, child in below.items():
        if rest.startswith(name + ".") and (found := _descend(child, rest[len(name) + 1 :])) is not _MISSING:
            return found
    prefix = rest.removesuffix(".") + "."
    entries = {name.removeprefix(prefix): child for name, child in below.items() if name.startswith(prefix)}
    if not entries:
        return _MISSING
    if not isinstance(versions := getattr(node, "_metadata", None), dict):
        return entries
    state = OrderedDict(entries)
    vars(state)["_metadata"] = OrderedDict(
        (name[len(prefix) :], value) for name, value in versions.items() if f"{name}.".startswith(prefix)
    )
    return state


# The one reader. Every verb opens its checkpoint here, once, and reads through it only what it needs.

# A model keeps its packed weights, and the temporary tensors of larger bands leave larger gaps between them.
_BAND = 1 << 16


def blocks_of(tree: Any) -> list[FileBlock]:
    """The stretches of files that a tree's tensors draw on, in the tree's order."""
    nodes = [tree] if type(tree) is Stored else collect(tree, Stored)
    return list(dict.fromkeys(stretch for node in nodes for stretch in node.block.stored_in()))


class Reader:
    """An open checkpoint.

    Attributes:
        mmap: Whether tensors may be views of the mapped file. Otherwise they own their memory.
        verify: Whether to compare what is read or mapped with its checksum, where the file has one.
    """

    def __init__(self, index: Index, *, mmap: bool = False, verify: bool = True) -> None:
        self.index, self.name, self.mmap, self.verify = index, index.name, mmap, verify
        files = [
            (each.location.absolute(), each.version)
            for each in index.sources
            if isinstance(each.location, Path)
        ]
        self._mark_mapped = partial(
            mark_mapped, intact=lambda: not any(written_over(*file) for file in files)
        )

    def begin(self, *, everything: bool = False) -> None:
        """Refuse or warn before tensors are used. With ``everything``, also check what is not tensor data."""
        with reading(self.name):
            for check in (*(self.index.full_checks if everything else ()), *self.index.use_checks):
                check()
        while self.index.warnings:
            warn(f"{self.name}: {self.index.warnings.pop(0)}")

    def subtree(self, key: Key | None) -> Any:
        with naming(self.name):
            return pick(self.index.tree, key)

    def simplified(self, key: Key | None) -> dict[str, str]:
        """The subclasses under ``key`` that were read as their base class, by their key below it."""
        prefix = (
            ""
            if key is None
            else dotted((key,) if isinstance(key, str | int) else tuple(key)).rstrip(".") + "."
        )
        found = self.index.simplified.items()
        return {
            f"{at}.".removeprefix(prefix).rstrip("."): cls for at, cls in found if f"{at}.".startswith(prefix)
        }

    def warn_of_subclasses(self, key: Key | None) -> None:
        if found := self.simplified(key):
            warn(
                f"{self.name}: {listing(at or 'the top level' for at in found)} had the class "
                f"{listing(dict.fromkeys(found.values()))}, which was not run. The items and values are "
                "kept, in a plain dict, list or tensor. Wrap them in the class again if you need it."
            )

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """A refusal in the block names the file, and a failed checksum the tensors."""
        with naming(self.name):
            try:
                yield
            except ChecksumError as error:
                self.index.name_damage(error)
                raise

    def expect(self, tree: Any) -> None:
        """Say that all of a tree is about to be read, in order, so that it can be fetched ahead."""
        on_disk = {}
        for source, blocks in blocks_by_source(blocks_of(tree)).items():
            source.expect(ranges := [block.extent() for block in blocks])
            if isinstance(source.location, Path) and source.location.is_file():  # and not a pipe
                on_disk[source.location] = ranges
        read_ahead(on_disk)

    @property
    def remote(self) -> bool:
        return any(source.remote for source in self.index.sources)

    def check(self, blocks: Iterable[FileBlock]) -> None:
        """Compare those of the blocks with their checksums that reading has not, in constant memory."""
        if self.verify:
            with self.explaining():
                for block in blocks:
                    block.check()

    @contextmanager
    def _using(self, tree: Any) -> Iterator[None]:
        """Reading a block checks it on the way. What was only mapped is checked afterwards."""
        with self.explaining():
            blocks = blocks_of(tree)
            for block in () if self.verify else blocks:
                block.checked = True
            yield
            self.check(blocks)

    def load(self, tree: Any, device: torch.device | str = "cpu", progress: Progress = silent) -> Any:
        """A part of the index's tree with real tensors, which share storage as they did when saved."""
        on_meta = torch.device(device).type == "meta"
        with self._using(None if on_meta else tree), collector_paused():
            return materialize(tree, device=device, mmap=self.mmap, leave=objects.decode, progress=progress)

    def weight(self, node: Any) -> Tensor:
        """One tensor. Unless it is mapped, it takes only its own share of a storage that holds others too."""
        with self._using(node):
            blocks = blocks_of(node)
            mmap = self.mmap and all(block.mappable for block in blocks)
            own = node if mmap and blocks else pack(node)
            return materialize(own, mmap=mmap, leave=objects.decode, on_map=self._mark_mapped)

    def quantized(self, name: str, node: Stored, choice: Choice) -> IntxTensor:
        with self._using(node):
            result = quantize_stored(name, node, choice, _BAND)
        if node.block.nbytes > 8 * _BAND:
            system.trim()
        return result

    def part(self, node: Any, box: Box, dtype: torch.dtype) -> Tensor:
        """A box of a tensor, dense and in memory of its own. Verifying reads each block that it touches."""
        out = torch.empty(box.sizes, dtype=dtype, device="cpu")
        if type(node) is Stored:
            with self.explaining():
                blocks = list(blocks_under(node, box))
                for block in () if self.verify else blocks:
                    block.checked = True
                read_box(node, box, out)
            self.check(blocks)
        elif out.numel():
            value = self.weight(node).detach()
            out.copy_(_dequantized(value, box) if isinstance(value, IntxTensor) else box.of(value.to_dense()))
        return out

    def finish(self) -> None:
        """After the last read: refuse if a save has replaced a remote file meanwhile."""
        for source in self.index.sources:
            source.confirm_unchanged()


def _dequantized(weight: IntxTensor, box: Box) -> Tensor:
    if weight.ndim > 2:
        return box.of(weight.dequantize())
    (first, left), (count, width) = (part[::-1] if weight.transposed else part for part in box)
    rows = weight.dequantize_rows(slice(first, first + count))[:, left : left + width]
    return rows.T if weight.transposed else rows


def _note_zero3(index: Index) -> None:
    """Under DeepSpeed's ZeRO stage 3 a model's parameters are empty, and so is its state dict."""
    if not isinstance(index.blocks, list) or all(block.nbytes for block in index.blocks):
        return
    weights = [(name, node.shape) for name, node in index.tensors() if name.endswith("weight")]
    empty = [name for name, shape in weights if shape == (0,)]
    if 2 * len(empty) > len(weights):
        index.warnings.append(
            f"Its weights ({listing(empty, 2)}) are empty, as DeepSpeed's ZeRO-3 leaves them: the values are "
            "in the ranks' *_optim_states.pt files. Run the zero_to_fp32.py that lies beside them, and use "
            "what that writes."
        )


@contextmanager
def open_checkpoint(
    file: File | Mapping[str, Any], *, state_dicts: bool = False, mmap: bool = False, verify: bool = True
) -> Iterator[Reader]:
    """Quantized weights and generators are in our plain form, however they were saved."""
    if state_dicts and isinstance(file, Mapping):
        yield Reader(Index("state dict", objects.describe(_as_dict(file)), [], [], name="The state dict"))
        return
    with open_index(file) as index:  # type: ignore[arg-type]
        if any(name in index.foreign for name in objects.PICKLED_AS):
            index.tree = map_tree(index.tree, lambda node: node, objects.adopt)
            index.foreign = [name for name in index.foreign if name not in objects.PICKLED_AS]
        with reading(index.name):
            manifest.adopt(index)
            torchao.adopt(index)
            _note_zero3(index)
        yield Reader(index, mmap=mmap, verify=verify)


def _as_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    return state if isinstance(state, dict) else dict(state)


# A checkpoint's tree with a meta tensor for each tensor, so that it can be matched before it is read.


class StandIns:
    """``tree`` is a part of a reader's tree, with stand-ins. Tied tensors have the same one."""

    def __init__(self, reader: Reader, tree: Any) -> None:
        self.reader = reader
        self._by_identity: dict[Any, Tensor] = {}
        self._nodes: dict[int, Any] = {}  # by the id of the stand-in
        self._quantized: dict[tuple[int, Choice], IntxTensor] = {}
        with reader.explaining(), collector_paused():
            self.tree = map_tree(tree, self._stand_in)

    def _stand_in(self, node: Any) -> Any:
        if not stored.is_weight(node):
            return node
        identity = stored.identity(node)
        if identity not in self._by_identity:
            if isinstance(node, dict):
                stand_in = materialize(node, device="meta", leave=stored.decoded)
            else:
                stand_in = torch.empty(node.shape, dtype=node.dtype, device="meta")
            self._by_identity[identity], self._nodes[id(stand_in)] = stand_in, node
        return self._by_identity[identity]

    def narrowed(self, subtree: Any) -> "StandIns":
        """The same, with a part of ``tree`` for its tree."""
        part = copy.copy(self)
        part.tree = subtree
        return part

    def node(self, stand_in: Any) -> Any:
        """What a stand-in stands for; None for anything else."""
        return self._nodes.get(id(stand_in))

    def expect(self, subtree: Any) -> None:
        """Say that all of a part of ``tree`` is about to be read."""
        self.reader.expect(map_tree(subtree, lambda each: self._nodes.get(id(each), each)))

    def read(self, subtree: Any) -> Any:
        """A part of ``tree`` with real tensors."""
        if id(subtree) in self._nodes:
            return self.reader.weight(self._nodes[id(subtree)])
        return map_tree(
            subtree, lambda each: self.read(each) if id(each) in self._nodes else each, objects.decode
        )

    def part(self, stand_in: Tensor, box: Box) -> Tensor:
        if id(stand_in) not in self._nodes:
            return box.of(stand_in).clone()
        return self.reader.part(self._nodes[id(stand_in)], box, stand_in.dtype)

    def quantized(self, name: str, stand_in: Tensor, choice: Choice) -> IntxTensor:
        """Kept, so that a model which has to be built twice is quantized once."""
        key = id(stand_in), choice
        if key not in self._quantized:
            self._quantized[key] = self.reader.quantized(name, self._nodes[id(stand_in)], choice)
        return self._quantized[key]
