"""The one reader. Every verb opens its checkpoint here, once, and reads through it only what it needs."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.checkpoint import objects
from torchstow.checkpoint.keys import Key, pick
from torchstow.errors import CheckpointError, UnsupportedError, naming, warn
from torchstow.formats.guards import collector_paused, reading
from torchstow.formats.sources import File, open_index
from torchstow.importers.adopt import adopt
from torchstow.index.blocks import (
    Block,
    ChecksumError,
    FileBlock,
    blocks_by_source,
    is_medium,
    read_together,
)
from torchstow.index.contents import Index
from torchstow.index.live import materialize, read_tensor
from torchstow.index.nodes import Stored
from torchstow.index.regions import Box, blocks_under, read_box
from torchstow.index.repack import pack
from torchstow.progress import Progress, silent
from torchstow.quant import stored
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.driver import quantize_weight
from torchstow.quantize.selection import Choice
from torchstow.storage import system
from torchstow.storage.locations import written_over
from torchstow.storage.read_ahead import read_ahead
from torchstow.storage.source import Source
from torchstow.tensors.kinds import mark_mapped
from torchstow.tensors.trees import collect, dotted, map_tree
from torchstow.text import human, listing

_SURELY_FITS = 64 << 20  # bytes that are read without asking how much memory is left


class TooLargeError(UnsupportedError, MemoryError):
    """Reading the tensors would take more memory than this process can get."""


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
        self.index, self.name, self.verify = index, index.name, verify
        self.remote = any(source.remote for source in index.sources)
        self.mmap = mmap and not self.remote
        files = [(s.location.absolute(), s.version) for s in index.sources if isinstance(s.location, Path)]
        self._on_disk = len(files) == len(index.sources) and all(each.concurrent for each in index.sources)
        self._intact = lambda: not any(written_over(*file) for file in files)

    def begin(self, *, everything: bool = False, values: bool = True) -> None:
        """Refuse or warn before tensors are used.

        Args:
            everything: Also check what is not tensor data.
            values: False if only their bytes will be looked at.
        """
        with reading(self.name):
            if values and self.index.unreadable:
                raise self.index.unreadable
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

    def blocks(self, tree: Any) -> list[FileBlock]:
        """The stretches of files that a part of the tree draws on: for the whole tree, all of them."""
        known = self.index.blocks
        return known if tree is self.index.tree and isinstance(known, list) else blocks_of(tree)

    def held(self, tree: Any) -> Sequence[Block]:
        """The blocks that loading a part of the tree makes tensors of."""
        if not self.index.imported:
            return self.blocks(tree)
        return list(dict.fromkeys(node.block for node in collect([tree], Stored)))

    def _is_mapped(self, block: Block) -> bool:
        return self.mmap and isinstance(block, FileBlock) and block.mappable

    def expect(self, tree: Any) -> None:
        """Say that all of a tree is about to be read, in order, so that it can be fetched ahead."""
        if self.mmap and not self.verify:
            return
        on_disk = {}
        for source, blocks in blocks_by_source(self.blocks(tree)).items():
            source.expect(ranges := [block.extent() for block in blocks])
            if isinstance(source.location, Path) and source.location.is_file():  # and not a pipe
                on_disk[source.location] = ranges
        read_ahead(on_disk)

    def maps(self, tree: Any) -> bool:
        """Whether the tensors would be left in the mapped file."""
        return self.mmap and bool(blocks := self.held(tree)) and all(map(self._is_mapped, blocks))

    def require_memory(self, nbytes: int) -> None:
        """Refuse now what would end with the system killing the process, after a long wait."""
        if nbytes <= _SURELY_FITS or nbytes <= (available := system.available_memory()):
            return
        if self.remote:
            remedy = "Download it, and pass mmap=True"
        elif self.mmap or self.index.imported:
            remedy = (
                "They can't be mapped as they are. Make a copy with torchstow.convert, and pass mmap=True"
            )
        else:
            remedy = "Pass mmap=True, and no dtype"
        raise TooLargeError(
            f"{self.name}: Its tensors need {human(nbytes)} of memory, and {human(available)} is left. "
            f"{remedy}, so that they stay in the file. Or take only a part, with key=."
        )

    @contextmanager
    def _using(self, blocks: list[FileBlock]) -> Iterator[None]:
        """Reading a whole block checks it on the way. What was mapped, or read in part, is checked last."""
        with self.explaining():
            for block in () if self.verify else blocks:
                block.checked = True
            yield
            for block in blocks:
                block.check()

    def check(self, tree: Any) -> None:
        """Compare the tensors with their checksums, and keep none of their bytes."""
        with self._using(blocks_of(tree)):
            pass

    def load(self, tree: Any, device: torch.device | str = "cpu", progress: Progress = silent) -> Any:
        """A part of the index's tree with real tensors, which share storage as they did when saved."""
        target = torch.device(device)
        blocks, ready = [] if target.type == "meta" else self.blocks(tree), None
        if target.type == "cpu":
            self.require_memory(sum(b.nbytes for b in self.held(tree) if not self._is_mapped(b)))
        if blocks:
            self.expect(tree)
        with self._using(blocks), collector_paused():
            if target.type == "cpu" and not self.mmap and any(map(is_medium, blocks)):
                ready = read_together({node.block: None for node in collect(tree, Stored)}, progress)
            return materialize(
                tree, device=target, mmap=self.mmap, leave=objects.decode, progress=progress, ready=ready
            )

    def weight(self, node: Any) -> Tensor:
        """One tensor. Unless it is mapped, it takes only its own share of a storage that holds others too."""
        with self._using(blocks_of(node)):
            if not self.maps(node):
                return materialize(pack(node), mmap=False, leave=objects.decode)
            mark = partial(mark_mapped, intact=self._intact)
            return materialize(node, mmap=True, leave=objects.decode, on_map=mark)

    def quantized(self, name: str, node: Any, choice: Choice) -> IntxTensor:
        with self._using(blocks_of(node)):
            weight = quantize_weight(
                name, node if isinstance(node, Stored | Tensor) else self.weight(node), choice
            )
        if weight.numel() > 1 << 17:
            system.trim()  # the temporary floats have left gaps between the packed weights
        return weight

    def part(self, node: Any, box: Box, dtype: torch.dtype) -> Tensor:
        """A box of a tensor, dense and in memory of its own. Verifying reads each block that it touches."""
        out = torch.empty(box.sizes, dtype=dtype, device="cpu")
        if type(node) is Stored:
            with self._using(list(blocks_under(node, box))):
                read_box(node, box, out)
        elif out.numel():
            value = self.weight(node).detach()
            out.copy_(_dequantized(value, box) if isinstance(value, IntxTensor) else box.of(value.to_dense()))
        return out

    def can_read_again(self, node: Any) -> bool:
        """Whether it is a dense tensor in a local file, so that a second read is cheap and gives the same."""
        return self._on_disk and type(node) is Stored and bool(node.block.stored_in())

    def after_closing(self, node: Stored) -> Callable[[], Tensor | None]:
        """A function that reads such a tensor later, and holds no file open. None if that changed or went."""
        return partial(_read_again, node, self.index.sources)

    def finish(self) -> None:
        """After the last read: refuse if the reads may have come from two versions of a file."""
        for source in self.index.sources:
            source.confirm_unchanged()
        if self._on_disk and not self._intact():
            raise CheckpointError(
                f"{self.name} was written over while it was being read. Load it again when its writer has "
                "finished. torchstow.save replaces a file without disturbing its readers."
            )


def _read_again(node: Stored, sources: list[Source]) -> Tensor | None:
    for source in sources:
        source.spare_descriptor()  # so that each read opens the file, and refuses another version of it
    for block in blocks_of(node):
        block.checked = False
    try:
        return read_tensor(node)
    except (CheckpointError, OSError):
        return None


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
    file: File | Mapping[str, Any],
    *,
    state_dicts: bool = False,
    mmap: bool = False,
    verify: bool = True,
    model: nn.Module | None = None,
) -> Iterator[Reader]:
    """Quantized weights and generators are in our plain form, however they were saved.

    ``model`` is the module that the checkpoint is for, if that is known.
    """
    if state_dicts and isinstance(file, Mapping):
        yield Reader(Index("state dict", objects.describe(_as_dict(file)), [], [], name="The state dict"))
        return
    with open_index(file) as index:  # type: ignore[arg-type]
        if any(name in index.foreign for name in objects.PICKLED_AS):
            index.tree = map_tree(index.tree, lambda node: node, objects.adopt)
            index.foreign = [name for name in index.foreign if name not in objects.PICKLED_AS]
        with reading(index.name):
            adopt(index, model)
            _note_zero3(index)
        yield Reader(index, mmap=mmap, verify=verify)


def _as_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    return state if isinstance(state, dict) else dict(state)


class StandIns:
    """A part of a reader's tree, to be matched with a model before it is read.

    In ``tree``, a meta tensor stands in for each saved tensor. Tied tensors have the same one.
    """

    def __init__(self, reader: Reader, tree: Any) -> None:
        self.reader = reader
        self._by_identity: dict[Any, Tensor] = {}
        self._nodes: dict[int, Any] = {}  # by the id of the stand-in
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
