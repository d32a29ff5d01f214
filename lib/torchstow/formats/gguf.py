"""GGUF, the format of llama.cpp: typed settings, a table of tensors, and then their bytes.

The gguf package reads only a local path, takes seconds over a vocabulary, and trusts every count. So the
header is read here, and tested against that package. A quantized tensor is left as the bytes of its rows, for
``importers/gguf.py``.
"""

import math
import re
import struct
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchstow.errors import MissingFileError, UnsupportedError, damaged, naming
from torchstow.index import limits
from torchstow.index.blocks import FileBlock
from torchstow.index.contents import Index
from torchstow.index.nodes import SAFETENSORS, Stored, geometry
from torchstow.storage.remote import open_source
from torchstow.storage.source import Source, spare_descriptors

SUFFIX = ".gguf"


class GgmlType(NamedTuple):
    name: str
    width: int  # the values in a block; 0 if we don't know the type
    nbytes: int  # of a block


#: By its number in a file.
TYPES = {
    0: GgmlType("F32", 1, 4),
    1: GgmlType("F16", 1, 2),
    2: GgmlType("Q4_0", 32, 18),
    3: GgmlType("Q4_1", 32, 20),
    6: GgmlType("Q5_0", 32, 22),
    7: GgmlType("Q5_1", 32, 24),
    8: GgmlType("Q8_0", 32, 34),
    10: GgmlType("Q2_K", 256, 84),
    11: GgmlType("Q3_K", 256, 110),
    12: GgmlType("Q4_K", 256, 144),
    13: GgmlType("Q5_K", 256, 176),
    14: GgmlType("Q6_K", 256, 210),
    15: GgmlType("Q8_K", 256, 292),
    16: GgmlType("IQ2_XXS", 256, 66),
    17: GgmlType("IQ2_XS", 256, 74),
    18: GgmlType("IQ3_XXS", 256, 98),
    19: GgmlType("IQ1_S", 256, 50),
    20: GgmlType("IQ4_NL", 32, 18),
    21: GgmlType("IQ3_S", 256, 110),
    22: GgmlType("IQ2_S", 256, 82),
    23: GgmlType("IQ4_XS", 256, 136),
    24: GgmlType("I8", 1, 1),
    25: GgmlType("I16", 1, 2),
    26: GgmlType("I32", 1, 4),
    27: GgmlType("I64", 1, 8),
    28: GgmlType("F64", 1, 8),
    29: GgmlType("IQ1_M", 256, 56),
    30: GgmlType("BF16", 1, 2),
    34: GgmlType("TQ1_0", 256, 54),
    35: GgmlType("TQ2_0", 256, 66),
    39: GgmlType("MXFP4", 32, 17),
    40: GgmlType("NVFP4", 64, 36),
    41: GgmlType("Q1_0", 128, 18),
}
# The types of a setting's value: numbers, by their code in `struct`, and then two others.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_DIMENSIONS = 4
_MOST_VALUES = 4_000_000  # a vocabulary of 262,000 tokens, with its merges, has a third as many
_MOST_ENTRIES = 100_000  # settings or tensors in one file
_READ = 256 << 10
_PART = re.compile(r"(.+)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)


class Entry(NamedTuple):
    """A tensor of a file."""

    type: GgmlType
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    stored: Stored  # its values, or if it is quantized its bytes


@dataclass
class GgufIndex(Index):
    settings: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)


class _Header:
    """Reads a header from its start. Each count is checked before anything of that size is made."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, 0
        self._data, self._start = b"", 0  # what was last read, and from where
        self._values = 0

    def _require(self, count: int) -> None:
        self.source.require(self.position, count)
        limits.check("The size of its header", self.position + count, limits.MAX_HEADER_BYTES)

    def take(self, count: int) -> bytes:
        at = self.position - self._start
        if at + count > len(self._data):
            self._require(count)
            ahead = min(max(count, _READ), self.source.size - self.position)
            self._data, self._start, at = self.source.read(self.position, ahead), self.position, 0
        self.position += count
        return self._data[at : at + count]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        if (kind := self.number("I")) != _ARRAY:
            return self._values_of(kind, 1)[0]
        return self._values_of(self.number("I"), self.number("Q"))

    def _values_of(self, kind: int, count: int) -> list[Any]:
        if kind != _STRING and kind not in _NUMBERS:
            raise damaged(f"a setting has the type {kind}, which llama.cpp doesn't take there")
        nbytes = count * (8 if kind == _STRING else struct.calcsize(f"<{_NUMBERS[kind]}"))
        self._require(nbytes)
        self._values += count
        limits.check("The number of values in its settings", self._values, _MOST_VALUES)
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        values = np.frombuffer(self.take(nbytes), f"<{_NUMBERS[kind]}")
        if kind == 6 and count == 1:  # such as 1e-5, as it was written
            return [float(str(values[0]))]
        return values.tolist()


def _read_header(source: Source) -> tuple[dict[str, Any], dict[str, Entry]]:
    header = _Header(source)
    _, version, tensor_count, setting_count = struct.unpack("<4sIQQ", header.take(24))
    if version not in (2, 3):
        which = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
        raise UnsupportedError(
            f"This GGUF file {which}, and Torchstow reads the little-endian versions 2 and 3. Look for "
            "another copy of the model."
        )
    source.require(header.position, 13 * setting_count + 24 * tensor_count)  # the least that they take
    limits.check("The number of its settings and tensors", setting_count + tensor_count, _MOST_ENTRIES)
    settings = {header.string(): header.value() for _ in range(setting_count)}
    table = {header.string(): _description(header) for _ in range(tensor_count)}
    if len(settings) != setting_count or len(table) != tensor_count:
        raise damaged("two of its settings or tensors have the same name")
    alignment = settings.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged("its alignment is no power of two")
    return settings, _entries(source, table, header.position + -header.position % alignment, alignment)


def _description(header: _Header) -> tuple[tuple[int, ...], GgmlType, int]:
    """A tensor's shape, type and offset."""
    if (dimensions := header.number("I")) > _MOST_DIMENSIONS:
        raise damaged(f"a tensor has {dimensions:,} dimensions")
    *sizes, number, offset = struct.unpack(f"<{dimensions}QIQ", header.take(8 * dimensions + 12))
    return geometry(tuple(sizes[::-1]))[0], TYPES.get(number, GgmlType(f"number {number}", 0, 0)), offset


def _entries(source: Source, table: dict[str, Any], start: int, alignment: int) -> dict[str, Entry]:
    """As in llama.cpp, each tensor must follow the one before it."""
    entries, at = {}, 0
    ends = [*(offset for _, _, offset in table.values()), source.size - start][1:]
    for (name, (shape, kind, offset)), end in zip(table.items(), ends, strict=True):
        if offset != at:
            raise damaged(f"{name!r} doesn't begin where the tensor before it ends")
        dtype, sizes = SAFETENSORS.get(kind.name, torch.uint8), shape
        if not kind.width:
            sizes = (max(end - offset, 0),)
        elif kind.width > 1:
            if not shape or shape[-1] % kind.width:
                raise damaged(f"the rows of {name!r} are not whole blocks of {kind.name}")
            sizes = (*shape[:-1], shape[-1] // kind.width * kind.nbytes)
        sizes, strides, _ = geometry(sizes)
        nbytes = math.prod(sizes) * dtype.itemsize
        source.require(start + offset, nbytes)
        block = FileBlock(source, start + offset, nbytes, None, dtype.itemsize)
        entries[name] = Entry(kind, shape, Stored(block, dtype, sizes, strides))
        at += nbytes + -nbytes % alignment
    return entries


def _open_part(given: Source, number: int, count: int) -> Source:
    """llama.cpp finds the parts of a split file by their names."""
    if given.location is None or not (name := _PART.fullmatch(given.location.name)):
        raise UnsupportedError(
            f"It is one of {count:,} parts of a GGUF model. Open it by its path, beside the others, with "
            f"names such as model-00001-of-{count:05}.gguf."
        )
    location = given.location.with_name(f"{name[1]}-{number + 1:05}-of-{count:05}{name[2]}")
    try:
        return open_source(location)
    except MissingFileError:
        raise UnsupportedError(
            f"It is split over {count:,} files, and {location.name!r} is missing. Download or copy that too."
        ) from None


def read(source: Source) -> Index:
    """Any part of a split file stands for the whole."""
    own = _read_header(source)
    count = max(own[0].get("split.count", 1), 1)
    index = GgufIndex("split gguf" if count > 1 else "gguf", {}, [], [])
    with ExitStack() as on_failure:
        for number in range(count):
            part, (settings, entries) = source, own
            if count > 1 and number != own[0]["split.no"]:
                on_failure.callback((part := _open_part(source, number, count)).close)
                with naming(part.name):
                    if part.read(0, 4) != b"GGUF":
                        raise damaged("it does not begin as a GGUF file does")
                    settings, entries = _read_header(part)
                    if (settings.get("split.no"), settings.get("split.count")) != (number, count):
                        raise damaged("its name and its header give it different places among the parts")
                spare_descriptors(part, number)
            index.settings = settings | index.settings
            index.entries |= entries
            index.sources.append(part)
        if count > 1 and (source not in index.sources or len(index.entries) != own[0]["split.tensors.count"]):
            raise damaged("its parts don't add up to the tensors that it announces")
        on_failure.pop_all()
    index.tree = {name: entry.stored for name, entry in index.entries.items()}
    index.blocks = [node.block for node in index.tree.values()]
    return index


def names_a_model(name: str) -> bool:
    """Whether a file is named as a GGUF file, or as the first part of one."""
    return name.lower().endswith(SUFFIX) and (not _PART.fullmatch(name) or "-00001-of-" in name)
