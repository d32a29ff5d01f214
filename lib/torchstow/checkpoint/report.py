"""What ``inspect`` returns, as text, HTML and JSON."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from torchstow.text import SHORT_TABLE, Table, html_row, human, inert

_HEADINGS = ("tensor", "dtype", "shape", "size", "notes")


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
        quantization: How an ``"intx"`` weight is quantized.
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
        copied_bytes: The part of that which can't be mapped, so that even :func:`load` allocates it.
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
