"""``load`` and ``verify``."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchstow.checkpoint.subtree import Key, pick
from torchstow.errors import TorchstowWarning
from torchstow.formats.opening import File, collector_paused, naming, open_index, reading
from torchstow.formats.writing import Meter
from torchstow.index.blocks import ChecksumError, FileBlock
from torchstow.index.live import materialize
from torchstow.index.nodes import Composite, Foreign, Index, is_tensor
from torchstow.quant import stored
from torchstow.text import human
from torchstow.transforms import torchao
from torchstow.views.trees import map_tree, select

_DECODE = "torchstow.quant.stored.decode"


def _unwrap(node: Any) -> Any:
    if type(node) is Foreign and node.name == _DECODE and node.args and stored.is_encoded(node.args[0]):
        return node.args[0]
    return node


@contextmanager
def open_checkpoint(file: File) -> Iterator[Index]:
    """The index, with every quantized weight in the stored form, however it was saved."""
    with open_index(file) as index:
        if _DECODE in index.foreign:  # written by torch.save
            index.tree = map_tree(index.tree, lambda node: node, _unwrap)
            index.foreign.remove(_DECODE)
        with reading(index.name):
            torchao.adopt(index)
        yield index


def is_weight(node: Any) -> bool:
    """Whether a node of an index's tree loads as one tensor."""
    return is_tensor(node) or stored.is_encoded(node)


def decode(node: Any) -> Any:
    return stored.decode(node) if stored.is_encoded(node) else node


def check_headers(index: Index) -> None:
    """What must hold, besides the tensors' own checksums, for whoever reads every byte."""
    with reading(index.name):
        for check in (*index.audits, *index.guards):
            check()


@dataclass(frozen=True)
class Verification:
    """What :func:`verify` found in a checkpoint that shows no damage. True only if all was checked.

    Attributes:
        path: The file.
        checked_bytes: Tensor data that matches its checksums.
        unchecked_bytes: Tensor data for which the file has no checksum.
    """

    path: str
    checked_bytes: int
    unchecked_bytes: int

    @property
    def status(self) -> str:
        """``"good"``, or ``"unverifiable"`` if the file has no checksum for some tensor."""
        return "unverifiable" if self.unchecked_bytes else "good"

    def __bool__(self) -> bool:
        return not self.unchecked_bytes

    def __repr__(self) -> str:
        if self:
            return f"{self.path}: good; {human(self.checked_bytes)} of tensors match their checksums"
        return (
            f"{self.path}: unverifiable; its structure is sound, but {human(self.unchecked_bytes)} of "
            "tensors have no checksum"
        )


def _check_all(index: Index, meter: Meter | None = None) -> Verification:
    check_headers(index)
    unchecked = sum(block.nbytes for block in index.blocks if block.crc is None)
    checked = sum(block.nbytes for block in index.blocks) - unchecked
    progress = meter(checked) if meter else lambda count: None
    bad: list[FileBlock] = []
    for block in index.blocks:
        try:
            block.check(progress)
        except ChecksumError:
            bad.append(block)
    if bad:
        raise index.damage(bad)
    return Verification(index.name, checked, unchecked)


def verify(path: File, *, progress: Meter | None = None) -> Verification:
    """Check a checkpoint's structure, and every byte of its tensors against their checksums.

    Args:
        path: Whatever :func:`load` takes.
        progress: Called once with the total number of bytes; returns a function to call with each step.

    Raises:
        DamagedFileError: It names the damaged tensors.

    Returns:
        A :class:`Verification`. A file that has no checksums is ``"unverifiable"``, not ``"good"``.
    """
    with open_checkpoint(path) as index:
        result = _check_all(index, progress)
        with reading(index.name):  # sparse indices and quantized weights have rules of their own
            for node in select(index.tree, lambda node: type(node) is Composite or stored.is_encoded(node)):
                materialize(node, device="meta" if stored.is_encoded(node) else "cpu", leave=decode)
        return result


def load(
    path: File,
    *,
    device: torch.device | str = "cpu",
    mmap: bool = True,
    verify: bool = False,
    key: Key | None = None,
) -> Any:
    """Return the tree that a checkpoint holds. Nothing in the file is run.

    The format is found from the content: PyTorch's zip format and the one before it, TorchScript
    archives, safetensors, sharded sets of those, and ``torch.distributed.checkpoint`` folders, whose
    tensors are put together in memory. A pickled module gives its state dict. Any other
    object of a class that Torchstow doesn't know becomes a :class:`Foreign` placeholder.

    Args:
        path: A file, a folder, a shard index, or a file opened with ``"rb"``.
        device: Where the tensors go, whatever device they were saved from.
        mmap: Map the file instead of reading it. Mapped tensors can be written to; the file doesn't
            change. Data that is compressed, misaligned or bound for another device is read anyway.
            Whatever is read is also compared with its checksum.
        verify: Check all bytes first, and warn if the file has no checksums.
        key: Return only this part: a key, a dotted path or a prefix to strip. The rest is not read.

    Raises:
        CheckpointError: The file is damaged, or no checkpoint. The message says which, and what to do.
    """
    target = torch.device(device)
    with open_checkpoint(path) as index:
        if verify and not (result := _check_all(index)):
            advice = "Convert it once to add checksums."
            warnings.warn(f"{result}. {advice}", TorchstowWarning, stacklevel=2)
        if target.type != "meta" and not (mmap and target.type == "cpu"):
            check_headers(index)
        with naming(index.name), collector_paused():
            for guard in index.guards if target.type != "meta" else ():
                guard()
            return materialize(pick(index.tree, key), device=target, mmap=mmap, leave=decode)
