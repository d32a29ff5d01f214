"""``inspect``, and its report as text, HTML and JSON."""

import dataclasses
import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torchstow.checkpoint.reader import open_checkpoint
from torchstow.formats.guards import collector_paused, reading
from torchstow.formats.sources import File
from torchstow.importers.weights import origin
from torchstow.index.blocks import Block, FileBlock
from torchstow.index.live import materialize
from torchstow.index.nodes import Foreign, Stored, short_name
from torchstow.index.repack import pack
from torchstow.quant import stored
from torchstow.tensors.trees import ATOMS, collect, dotted, walk
from torchstow.text import SHORT_TABLE, Table, html_row, human, inert

_HEADINGS = ("tensor", "dtype", "shape", "size", "notes")
_MOST_VALUES = 12


@dataclass(frozen=True)
class TensorInfo:
    """One tensor of a :class:`Report`.

    Attributes:
        name: Its keys, joined by dots.
        dtype: For a quantized weight, the dtype that it computes in.
        shape: Its sizes.
        nbytes: The storage that it needs, with all that overlaps it.
        device: Where it was when it was saved.
        kind: ``"dense"``, ``"intx"``, ``"sparse"``, ``"quantized"``, ``"meta"`` and so on.
        quantization: How an ``"intx"`` weight is quantized, or how the file holds one that loads as floats.
        shares: The first tensor that it shares memory with.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    device: str
    kind: str
    quantization: str | None
    shares: str | None

    def _cells(self) -> tuple[str, ...]:
        notes = [
            self.quantization or (self.kind if self.kind != "dense" else ""),
            f"shares {self.shares}" if self.shares is not None else "",
            self.device if self.device not in ("cpu", self.kind) else "",
        ]
        return (
            self.name,
            self.dtype,
            str(list(self.shape)),
            human(self.nbytes),
            "; ".join(filter(None, notes)),
        )


@dataclass(frozen=True, repr=False)
class Report:
    """What is in a checkpoint. It prints as a table, and shows as HTML in Jupyter.

    Attributes:
        path: The file, or the index of the shards.
        format: ``"zip"``, ``"legacy"``, ``"torchscript"``, ``"safetensors"``, ``"sharded zip"``...
        files: How many files it consists of.
        file_bytes: Their size.
        tensors: A :class:`TensorInfo` for each tensor, in the tree's order.
        elements: How many values the tensors have, counting tied tensors once.
        dtypes: The bytes stored of each dtype, or of each kind of quantization.
        memory_bytes: The memory that its tensors take once all are read.
        copied_bytes: The part of that which can't be mapped, and is allocated even with ``mmap=True``.
        wasted_bytes: Stored bytes that no tensor needs. :func:`convert` leaves them out.
        checksums: Whether :func:`verify` can check all tensor data.
        devices: The devices that the tensors were saved from.
        foreign: Classes and functions that the file names. None was imported or run.
        values: The first plain values near the top of the tree, as short text.
        metadata: Other programs' safetensors metadata.
        notes: Anything else worth knowing.
    """

    path: str
    format: str
    files: int
    file_bytes: int
    tensors: list[TensorInfo]
    elements: int
    dtypes: dict[str, int]
    memory_bytes: int
    copied_bytes: int
    wasted_bytes: int
    checksums: bool
    devices: list[str]
    foreign: list[str]
    values: dict[str, str]
    metadata: dict[str, str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain values."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"tensors": [vars(info) | {"shape": list(info.shape)} for info in self.tensors]}

    def to_json(self) -> str:
        """The same as ASCII JSON."""
        return json.dumps(self.to_dict(), indent=2)

    def to_text(self, rows: int | None = None) -> str:
        """A summary, and a table of at most ``rows`` tensors."""
        lines = [inert(self.path), *(f"  {label:<10} {text}" for label, text in self._summary())]
        if self.tensors:
            lines += ["", *(f"  {line}" for line in self._table().lines(rows))]
        return "\n".join(lines)

    def _table(self) -> Table:
        return Table(_HEADINGS, [info._cells() for info in self.tensors], right=("size",))

    def _summary(self) -> list[tuple[str, str]]:
        shared = sum(info.shares is not None for info in self.tensors)
        copied = (
            f"{human(self.copied_bytes)} of it can't be mapped" if self.copied_bytes else "all can be mapped"
        )
        lines = [
            (
                "format",
                f"{self.format}, {human(self.file_bytes)}" + f" in {self.files} files" * (self.files > 1),
            ),
            (
                "tensors",
                f"{len(self.tensors):,}, with {self.elements:,} values"
                + f"; {shared:,} shared" * (shared > 0),
            ),
            ("dtypes", ", ".join(f"{name} ({human(size)})" for name, size in self.dtypes.items())),
            ("memory", f"{human(self.memory_bytes)}; {copied}"),
            ("wasted", human(self.wasted_bytes)),
            ("checksums", "yes" if self.checksums else "no"),
            ("devices", ", ".join(self.devices)),
            ("not run", ", ".join(self.foreign)),
            ("values", ", ".join(f"{name}={text}" for name, text in self.values.items())),
            ("metadata", ", ".join(f"{name}={inert(text, 60)}" for name, text in self.metadata.items())),
            *(("note", note) for note in self.notes),
        ]
        return [(label, inert(text, 2000)) for label, text in lines if text]

    def __repr__(self) -> str:
        return self.to_text(SHORT_TABLE)

    def _repr_html_(self) -> str:
        summary = html_row(("file", inert(self.path)), "th") + "".join(map(html_row, self._summary()))
        return (
            f'<div class="torchstow-report" style="overflow-x:auto"><table class="table">{summary}</table>'
            f"{self._table().html('Tensors')}</div>"
        )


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
    layout = block.layout if (block := origin(node)) else None
    if stored.is_encoded(node):
        weight = materialize(node, device="meta", leave=stored.decoded)
        quantization = f"{layout}: {stored.describe(node)}" if layout else stored.describe(node)
        return "intx", short_name(weight.dtype), tuple(weight.shape), quantization
    return getattr(node, "kind", "dense"), short_name(node.dtype), node.shape, layout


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
            new = [block for block in blocks if block not in owners]
            owners |= dict.fromkeys(new, name)
            if new:
                in_file = imported.inputs if (imported := origin(node)) else new
                dtypes[quantization or dtype] += sum(block.nbytes for block in in_file)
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
            notes=[*index.notes, *index.warnings, *([str(index.unreadable)] if index.unreadable else [])],
        )


def _inside_foreign(tree: Any, keys: tuple[Any, ...]) -> bool:
    return type(tree) is Foreign or (
        len(keys) == 2 and isinstance(tree, dict) and type(tree.get(keys[0])) is Foreign
    )
