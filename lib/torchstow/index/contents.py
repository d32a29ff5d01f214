"""The index: what every format is read into. It is a checkpoint's table of contents, and its open files."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from torchstow.errors import REFETCH, DamagedFileError, UnsupportedError, about
from torchstow.index.blocks import ChecksumError, FileBlock
from torchstow.index.nodes import Composite, Stored, is_tensor
from torchstow.storage.source import Source
from torchstow.tensors.trees import collect, dotted, walk
from torchstow.text import listing


@dataclass
class Index:
    """An open checkpoint. Use it in ``with``: that closes its files, and names damaged tensors."""

    format: str
    tree: Any
    sources: list[Source]
    blocks: list[FileBlock]  # all tensor data in the files, used or not
    foreign: list[str] = field(default_factory=list)  # names that were not imported
    # The subclasses of dict, list and Tensor that were read as their base class: the class, by dotted key.
    simplified: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)  # other programs' safetensors metadata
    notes: list[str] = field(default_factory=list)  # for ``inspect``
    warnings: list[str] = field(default_factory=list)  # for ``inspect``, and for whoever uses the tensors
    # Checks of what is not tensor data, to be run by whoever reads every byte.
    full_checks: list[Callable[[], None]] = field(default_factory=list)
    # Checks to be run before any tensor is used.
    use_checks: list[Callable[[], None]] = field(default_factory=list)
    imported: str | None = None  # the library whose quantized weights were read as ours, or as floats
    # Why its quantized weights can't be read. Their bytes can still be described and verified.
    unreadable: UnsupportedError | None = None
    dtype: torch.dtype | None = None  # what a module should compute in, if the format mixes dtypes by rule
    listed: Collection[str] | None = None  # the keys that other programs see, if not the tree's own
    remedy: str = REFETCH  # for a failed checksum
    name: str = ""

    def tensors(self) -> Iterator[tuple[str, Stored | Composite]]:
        return ((dotted(path), node) for path, node in walk(self.tree, is_tensor) if is_tensor(node))

    def names_in(self, blocks: Sequence[FileBlock]) -> list[str]:
        """The tensors whose bytes are in these blocks."""
        wanted = set(blocks)
        return [
            name or "the tensor"
            for name, node in self.tensors()
            if any(wanted.intersection(part.block.stored_in()) for part in collect(node, Stored))
        ]

    def damage(self, blocks: Sequence[FileBlock]) -> DamagedFileError:
        files = ", ".join(dict.fromkeys(block.source.name for block in blocks))
        names = listing(self.names_in(blocks), most=20) or "a storage that no named tensor uses"
        return about(
            files, DamagedFileError(f"The file is damaged: the checksum fails for {names}. {self.remedy}")
        )

    def name_damage(self, error: BaseException | None) -> None:
        """If ``error`` is the failed checksum of one of our blocks, raise one that names its tensors."""
        if isinstance(error, ChecksumError) and error.block.source in self.sources:
            raise self.damage([error.block]) from None

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:  # a distributed folder may have to be read further, to name a tensor
            self.name_damage(error)
        finally:
            self.close()
