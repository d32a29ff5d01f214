"""A GGUF file's tensors, as the state dict of the model that it was made from.

The block types of ``quant/ggml.py`` keep their codes, and the gguf package decodes the others to float32.
A family that we know gets transformers' names and order of rows. Any other keeps the file's.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstow.errors import UnsupportedError, damaged
from torchstow.formats.gguf import Entry, GgufIndex
from torchstow.importers import weights
from torchstow.index.contents import Index
from torchstow.index.nodes import SAFETENSORS, Stored
from torchstow.llm.architectures.description import Family
from torchstow.llm.architectures.registry import FAMILIES
from torchstow.llm.architectures.settings import FACTORS, head_size
from torchstow.quant import ggml, packing
from torchstow.text import inert, listing

ARCHITECTURE = "general.architecture"
_WITHOUT_DECODER = ("Q8_K", "Q1_0")  # in the gguf package


def adopt(index: Index) -> None:
    if not isinstance(index, GgufIndex):
        return
    if any(entry.type.width != 1 for entry in index.entries.values()):
        index.imported, index.unreadable = "GGUF", _refusal(index)
    if (found := family_in(index)) is None:
        index.tree = {name: _weight([entry]) for name, entry in index.entries.items()}
        stated = inert(repr(index.settings.get(ARCHITECTURE)), 60)
        index.notes.append(
            f"Torchstow knows no model of {stated} with these tensors, so they keep their names."
        )
        return
    family, names = found
    index.tree = {key: _in_family(index, family, parts) for key, parts in names.items()}
    index.notes.append(f"Its tensors are named and ordered as in transformers' {family.name}ForCausalLM.")
    # llama.cpp keeps vectors in float32, whatever the matrices are. A module needs one dtype.
    matrices = Counter(entry.type.name for entry in index.entries.values() if len(entry.shape) > 1)
    usual = SAFETENSORS[matrices.most_common(1)[0][0]] if matrices and not index.imported else torch.float32
    index.dtype = usual if usual in (torch.float16, torch.bfloat16) else torch.float32


def architecture_settings(index: GgufIndex) -> dict[str, Any]:
    """Those that begin with the architecture's name, without it."""
    prefix = f"{index.settings.get(ARCHITECTURE)}."
    return {
        key.removeprefix(prefix): value for key, value in index.settings.items() if key.startswith(prefix)
    }


def family_in(index: GgufIndex) -> tuple[Family, dict[str, tuple[str, ...]]] | None:
    """If a family has a place for every tensor: it, and the tensors that make each key of its state dict."""
    family = next((each for each in FAMILIES if each.gguf.name == index.settings.get(ARCHITECTURE)), None)
    settings, entries = architecture_settings(index), index.entries
    sizes = [settings.get(key) for key in ("block_count", "embedding_length", "attention.head_count")]
    if family is None or not all(type(size) is int and size > 0 for size in sizes):
        return None
    possible = family.gguf_names(min(settings["block_count"], len(entries)))
    names = {key: parts for key, parts in possible if all(name in entries for name in parts)}
    placed = {name for parts in names.values() for name in parts}
    return (family, names) if placed == entries.keys() - FACTORS else None


def _refusal(index: GgufIndex) -> UnsupportedError | None:
    users = {entry.type: name for name, entry in index.entries.items() if entry.type.width != 1}
    for kind, name in users.items():
        if not kind.width or kind.name in _WITHOUT_DECODER:
            return UnsupportedError(
                f"{name!r} has the GGML type {kind.name}, which Torchstow can't decode. Look for the model "
                "in another type, such as Q4_K_M or Q8_0."
            )
    others = sorted(kind.name for kind in users if kind.name not in ggml.TYPES)
    if others and find_spec("gguf") is None:
        return UnsupportedError(
            f"Decoding {listing(others)} needs the gguf package. Run pip install 'torchstow[gguf]'."
        )
    return None


def _in_family(index: GgufIndex, family: Family, names: Sequence[str]) -> Any:
    entries, name = [index.entries[name] for name in names], names[0]
    shape = entries[0].shape
    if len(entries) > 1 and (len(shape) != 3 or any(entry.shape != shape for entry in entries)):
        raise damaged(f"{listing(names)} are not stacks of one shape")
    if family.adds_one(name):
        return _computed(entries, shape, torch.float32, lambda: (x - 1 for x in _floats(entries, 0)))
    if not family.pairs_rows(name):
        return _weight(entries)
    size = head_size(architecture_settings(index))
    if type(size) is not int or size < 2 or size % 2 or len(shape) not in (1, 2) or shape[0] % size:
        raise damaged(f"the rows of {name!r} are not whole heads")
    if len(shape) == 1 and entries[0].type.width > 1:
        raise damaged(f"{name!r} is a quantized bias")
    return _weight(entries, size)


def _weight(entries: Sequence[Entry], paired: int = 0) -> Any:
    """A node of the index. ``paired`` is the size of a head, if llama.cpp has its rows in pairs."""
    (kind, shape, stored), inputs = entries[0], [entry.stored for entry in entries]
    if not kind.width or (kind.width == 1 and len(entries) == 1 and not paired):
        return stored
    if len(entries) > 1:
        shape = (shape[0], len(entries) * shape[1], shape[2])
    alike = all(entry.type == kind for entry in entries)
    if alike and (exact := ggml.TYPES.get(kind.name)) and len(shape) in (2, 3) and math.prod(shape):

        def codes() -> Iterator[weights.Codes]:
            return (weights.Codes(*exact.decode(torch.cat(band))) for band in _bands(entries, paired))

        return weights.packed(kind.name, exact.config, torch.float32, shape, inputs, codes)
    dtype = stored.dtype if alike and kind.width == 1 else torch.float32
    return _computed(entries, shape, dtype, partial(_floats, entries, paired))


def _computed(entries: Sequence[Entry], shape: Sequence[int], dtype: torch.dtype, bands: Any) -> Stored:
    layout = " and ".join(dict.fromkeys(entry.type.name for entry in entries if entry.type.width != 1))
    return weights.floats(layout, dtype, shape, [entry.stored for entry in entries], bands)


def _floats(entries: Sequence[Entry], paired: int) -> Iterator[Tensor]:
    for band in _bands(entries, paired):
        yield from map(_decoded, entries, band)


def _decoded(entry: Entry, rows: Tensor) -> Tensor:
    if entry.type.width == 1:
        return rows.view(entry.stored.dtype)
    if exact := ggml.TYPES.get(entry.type.name):
        codes, scales = exact.decode(rows)
        return codes * scales.repeat_interleave(exact.group_size, 1)
    import gguf

    with np.errstate(all="ignore"):  # a scale that is not finite gives values that are not
        return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[entry.type.name]))


def _bands(entries: Sequence[Entry], paired: int) -> Iterator[list[Tensor]]:
    """The bytes of a run of rows, from each entry. From several, a run is one expert's whole matrix."""
    shape = entries[0].shape
    if not math.prod(shape):
        return
    if paired and len(shape) == 1:  # a bias, whose values are ordered as its matrix's rows are
        shape = (*shape, 1)
    *stack, height, width = (1, 1, *shape)
    multiple = math.lcm(packing.BLOCK_ROWS, paired or 1)
    step = height if len(entries) > 1 else max(1, packing.SLICE // width // multiple) * multiple
    total = math.prod(stack) * height
    for first in range(0, total, height):
        for start in range(first, first + height, step):
            count = min(step, first + height - start)
            yield [_rows(entry.stored, total, start, count, paired) for entry in entries]


def _rows(stored: Stored, total: int, start: int, count: int, paired: int) -> Tensor:
    size = stored.block.nbytes // total
    rows = stored.block.read(start * size, (start + count) * size).view(count, size)
    return rows.unflatten(0, (-1, paired // 2, 2)).transpose(1, 2).flatten(0, 2) if paired else rows
