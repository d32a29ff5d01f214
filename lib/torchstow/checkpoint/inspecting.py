"""``inspect``."""

import math
from collections import Counter
from typing import Any

from torchstow.checkpoint.reader import open_checkpoint
from torchstow.checkpoint.report import Report, TensorInfo
from torchstow.formats.opening import File
from torchstow.formats.parsing import collector_paused, reading
from torchstow.index.blocks import Block, FileBlock
from torchstow.index.dtypes import short_name
from torchstow.index.live import materialize
from torchstow.index.nodes import Foreign, Stored
from torchstow.index.repacking import pack
from torchstow.quant import stored
from torchstow.views.trees import ATOMS, collect, dotted, walk

_MOST_VALUES = 12


def short_text(value: Any) -> str:
    """A leaf of a tree in a few characters, however large it is."""
    if type(value) is int and value.bit_length() > 128:
        return f"<an integer of {value.bit_length()} bits>"
    if type(value) in (str, bytes) and len(value) > 60:
        return f"{value[:57]!r}..."
    simple = (
        type(value) in ATOMS
        or type(value) is Foreign
        or type(value).__module__ in ("torch", "pathlib", "numpy")
    )
    text = " ".join(repr(value).split()) if simple and getattr(value, "ndim", 0) == 0 else ""
    return (
        repr(value) if type(value) is str else text if 0 < len(text) <= 120 else f"<{type(value).__name__}>"
    )


def _summary(node: Any) -> tuple[str, str, tuple[int, ...], str | None]:
    """Kind, dtype, shape and quantization."""
    if stored.is_encoded(node):
        weight = materialize(node, device="meta", leave=stored.decoded)
        return "intx", short_name(weight.dtype), tuple(weight.shape), stored.describe(node)
    return getattr(node, "kind", "dense"), short_name(node.dtype), node.shape, None


def inspect(path: File) -> Report:
    """Describe a checkpoint without reading its tensors' data or running anything in it.

    Args:
        path: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file.

    Returns:
        A :class:`Report`, which prints as a table.

    >>> stow.save({"first": torch.zeros(1000)[:10]}, "view.pt")
    >>> report = stow.inspect("view.pt")
    >>> report.elements, report.wasted_bytes
    (10, 0)
    """
    with open_checkpoint(path) as reader, reading(reader.name), collector_paused():
        index = reader.index
        tensors: list[TensorInfo] = []
        values: dict[str, str] = {}
        dtypes: Counter[str] = Counter()
        owners: dict[Block, str] = {}
        counted: dict[Any, int] = {}
        for keys, node in walk(pack(index.tree), stored.is_weight):
            if not stored.is_weight(node):
                if len(keys) <= 2 and len(values) < _MOST_VALUES and not _inside_foreign(index.tree, keys):
                    values[dotted(keys)] = short_text(node)
                continue
            name = dotted(keys)
            kind, dtype, shape, quantization = _summary(node)
            parts = [node] if type(node) is Stored else collect(node, Stored)
            blocks = list(dict.fromkeys(part.block for part in parts))
            shares = next((owners[block] for block in blocks if block in owners), None)
            for block in blocks:
                if block not in owners:
                    owners[block] = name
                    dtypes[quantization or dtype] += block.nbytes
            counted[parts[0].identity if parts and parts[0].block.nbytes else id(node)] = math.prod(shape)
            device = blocks[0].device if blocks else "meta"
            nbytes = sum(block.nbytes for block in blocks)
            tensors.append(TensorInfo(name, dtype, shape, nbytes, device, kind, quantization, shares))
        used = {node.block for node in collect(index.tree, Stored)}
        needed = {stretch for block in used for stretch in block.stored_in()}
        memory = sum(block.nbytes for block in used)
        unused = sum(block.nbytes for block in index.blocks if block not in needed)
        return Report(
            path=index.name,
            format=index.format,
            files=len(index.sources),
            file_bytes=sum(source.size for source in index.sources),
            tensors=tensors,
            elements=sum(counted.values()),
            dtypes=dict(dtypes.most_common()),
            memory_bytes=memory,
            copied_bytes=sum(b.nbytes for b in used if not (isinstance(b, FileBlock) and b.mappable)),
            wasted_bytes=max(0, memory - sum(block.nbytes for block in owners)) + unused,
            checksums=all(block.crc is not None for block in index.blocks),
            devices=sorted({info.device for info in tensors}),
            foreign=index.foreign,
            values=values,
            metadata={name: text for name, text in index.metadata.items() if name != "format"},
            notes=index.notes + index.warnings,
        )


def _inside_foreign(tree: Any, keys: tuple[Any, ...]) -> bool:
    return type(tree) is Foreign or (
        len(keys) == 2 and isinstance(tree, dict) and type(tree.get(keys[0])) is Foreign
    )
