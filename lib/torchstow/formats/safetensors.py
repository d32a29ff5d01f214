"""The safetensors format: a length, a JSON header, then each tensor's bytes.

The safetensors library tells no offsets, writes only from memory, and orders metadata by chance, so the
format is read and written here, and tested against the library. What the format lacks goes in two
metadata strings, which other readers ignore:

``torchstow``
    JSON. ``version``; ``tree`` (see ``outline``), unless it is a flat dict; ``views``, for each tensor
    that lies inside another entry; ``buffers``, the entries that are no tensor of the tree; ``traits``.
``torchstow.crc32``
    Eight hex digits for the header's meaning, then eight for each entry, in order of name.
"""

import dataclasses
import json
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from torchstow.errors import REFETCH, DamagedFileError, UnsupportedError, damaged
from torchstow.formats import outline
from torchstow.formats.pickle.pickler import cannot_hold
from torchstow.formats.sink import Prepared, Sink
from torchstow.index import limits
from torchstow.index.blocks import Block, FileBlock
from torchstow.index.contents import Index
from torchstow.index.live import read_tensor
from torchstow.index.nodes import PLAIN, SAFETENSORS, Stored, Traits, geometry, is_count, with_traits
from torchstow.index.repack import pack
from torchstow.storage.source import Source
from torchstow.tensors.trees import map_tree

_LAYOUT, _CHECKSUMS = "torchstow", "torchstow.crc32"
_CODES = {dtype: code for code, dtype in SAFETENSORS.items()}
_FLAGS = ("requires_grad", "parameter", "conj", "neg")
_ALIGNMENT = 64
_IF_EDITED = (
    "If another program edited it on purpose and kept Torchstow's metadata, read it with "
    "safetensors.torch.load_file, and save that again."
)

to_json = partial(json.dumps, separators=(",", ":"))


def _meaning(entries: dict[str, Any], layout: str) -> int:
    """A checksum of what the header says, which survives another program's reordering of it."""
    described = [[name, entries[name]["dtype"], entries[name]["shape"]] for name in sorted(entries)]
    return zlib.crc32(to_json([layout, described]).encode())


def _dtype(name: str, code: Any) -> torch.dtype:
    if code not in SAFETENSORS:
        raise UnsupportedError(f"{name!r} has the dtype {code!r}, which torch lacks. Ask for another dtype.")
    return SAFETENSORS[code]


def _entries(source: Source, header: dict[str, Any], start: int) -> dict[str, Stored]:
    tensors, extents = {}, []
    for name, entry in header.items():
        code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        dtype = SAFETENSORS.get(code) or _dtype(name, code)
        if code == "F4":
            if shape[-1] % 2:
                raise UnsupportedError(
                    f"{name!r} has an odd number of 4-bit columns, which torch can't hold."
                )
            shape = [*shape[:-1], shape[-1] // 2]
        shape, stride, count = geometry(tuple(shape))
        width = dtype.itemsize
        if type(begin) is not int or type(end) is not int or end - begin != count * width:
            raise damaged(f"the size of {name!r} doesn't match its shape")
        tensors[name] = Stored(
            FileBlock(source, start + begin, end - begin, None, width), dtype, shape, stride
        )
        extents.append((begin, end, name))
    at = 0
    for begin, end, name in sorted(extents):
        if begin != at:
            raise damaged(f"{name!r} doesn't begin where the tensor before it ends")
        at = end
    source.require(start, at)
    if start + at < source.size:
        raise damaged(f"{source.size - start - at:,} bytes follow its last tensor")
    return tensors


def _view(name: str, base: Stored, place: dict[str, Any]) -> Stored:
    dtype, offset = _dtype(name, place["dtype"]), place["offset"]
    shape, stride, reach = geometry(tuple(place["shape"]), tuple(place["stride"]))
    if not is_count(offset) or (offset + reach) * dtype.itemsize > base.block.nbytes:
        raise damaged(f"{name!r} lies outside its storage")
    if isinstance(base.block, FileBlock):
        base.block.width = max(base.block.width, dtype.itemsize)
    return Stored(base.block, dtype, shape, stride, offset)


def _restore(entries: dict[str, Stored], layout: dict[str, Any]) -> Any:
    views, buffers = layout.get("views", {}), set(layout.get("buffers", ()))
    tensors = {name: entry for name, entry in entries.items() if name not in buffers}
    for name, place in views.items():
        if type(place) is dict:
            tensors[name] = _view(name, entries[place["of"]], place)
    for name, traits in layout.get("traits", {}).items():
        attributes = outline.join(traits.get("attributes"), {})
        flags = {flag: bool(traits.get(flag)) for flag in _FLAGS}
        tensors[name] = with_traits(tensors[name], Traits(**flags, attributes=attributes, subclass=None))
    for name, place in views.items():
        if type(place) is str:  # the very same tensor object
            tensors[name] = tensors[place]
    return outline.join(layout["tree"], tensors) if "tree" in layout else tensors


def read(source: Source) -> Index:
    (size,) = struct.unpack("<Q", source.read(0, 8))
    source.require(8, size)
    limits.check("The size of its header", size, limits.MAX_HEADER_BYTES)
    header = json.loads(source.read(8, size).decode())
    metadata = dict(header.pop("__metadata__", None) or {})
    if not all(type(value) is str for value in metadata.values()):
        raise damaged("its metadata is not all strings")
    limits.check("The number of tensors", len(header), limits.MAX_TENSORS)
    entries = _entries(source, header, 8 + size)
    blocks: dict[str, Any] = {name: entry.block for name, entry in entries.items()}
    index = Index("safetensors", entries, [source], list(blocks.values()), metadata=metadata)
    index.listed = blocks.keys()
    # Another program orders the metadata by chance, and aligns the data less.
    rewritten = list(metadata)[:2] != [_CHECKSUMS, _LAYOUT] or (8 + size) % _ALIGNMENT != 0
    layout, checksums = metadata.pop(_LAYOUT, None), metadata.pop(_CHECKSUMS, None)
    if layout is None and checksums is None:
        return index
    if layout is None or checksums is None:
        raise damaged("half of its Torchstow metadata is missing")
    parsed = json.loads(layout)
    outline.check_version(parsed.get("version"))
    index.listed, index.remedy = blocks.keys() - set(parsed.get("buffers", ())), f"{REFETCH} {_IF_EDITED}"
    crcs = struct.unpack(f">{len(checksums) // 8}I", bytes.fromhex(checksums))
    if len(crcs) == len(blocks) + 1 and crcs[0] == _meaning(header, layout):
        index.tree = _restore(entries, parsed)
        for name, crc in zip(sorted(blocks), crcs[1:], strict=True):
            blocks[name].crc = crc
    elif rewritten:
        index.tree = _restore_edited(entries, parsed)
        index.warnings.append(
            "Another program edited it and kept Torchstow's checksums, which no longer apply. It was read "
            "without them. Convert it once to renew them."
        )
    else:
        raise DamagedFileError(f"The file is damaged: its header fails its checksum. {index.remedy}")
    return index


def _restore_edited(entries: dict[str, Stored], layout: dict[str, Any]) -> Any:
    """The tree, if our metadata still describes the entries that another program has left."""
    with suppress(DamagedFileError, KeyError):
        views = [place for place in layout.get("views", {}).values() if type(place) is dict]
        if all(entries[place["of"]].dtype == SAFETENSORS[place["dtype"]] for place in views):
            return _restore(entries, layout)
    raise UnsupportedError(
        "Another program edited it and kept Torchstow's metadata, which no longer describes its tensors. "
        "Read them with safetensors.torch.load_file, and save that again."
    )


def _resolved(node: Any) -> Any:
    """Other readers know nothing of lazy conjugation and negation, so write the values themselves."""
    if type(node) is not Stored or not (node.traits.conj or node.traits.neg):
        return node
    values = Stored.lazy(
        node.dtype, node.shape, lambda: read_tensor(node).resolve_conj().resolve_neg(), [node.block]
    )
    return with_traits(values, dataclasses.replace(node.traits, conj=False, neg=False))


def _check(name: str, node: Any) -> None:
    if type(node) is not Stored:
        what = f"a {node.kind} tensor" if node.kind != "storage" else "a bare storage"
    elif node.dtype not in _CODES or (node.dtype is torch.float4_e2m1fn_x2 and not node.shape):
        what = f"of dtype {node.dtype}"
    elif node.traits.subclass and not node.traits.parameter:
        what = f"a {node.traits.subclass.__name__}"
    elif not name.isascii() and name != name.encode(errors="replace").decode():
        what = "named in invalid Unicode"
    else:
        return
    raise cannot_hold((name,), f"{what}, which safetensors can't hold", outline.USE_ZIP)


def _traits(name: str, traits: Traits) -> dict[str, Any]:
    encoded: dict[str, Any] = {flag: True for flag in _FLAGS if getattr(traits, flag)}
    if traits.attributes:
        encoded["attributes"], inner, _ = outline.split(traits.attributes, (name,))
        if inner:
            raise cannot_hold((name,), "a tensor with tensors as attributes", outline.USE_ZIP)
    return encoded


def _arrange(tensors: dict[str, Stored]) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Choose one entry for each block. Return the entries, and the layout of everything else."""
    owners: dict[Block, str] = {}
    for name, node in tensors.items():
        view = node.view
        signed = node.traits.conj or node.traits.neg
        if view.span == node.block.nbytes and view.contiguous and not signed:
            owners.setdefault(node.block, name)
    entries: dict[str, Stored] = {}
    layout: dict[str, Any] = {"views": {}, "buffers": [], "traits": {}}
    first: dict[int, str] = {}
    for name, node in tensors.items():
        if first.setdefault(id(node), name) != name:
            layout["views"][name] = first[id(node)]
            continue
        if node.traits is not PLAIN and (traits := _traits(name, node.traits)):
            layout["traits"][name] = traits
        if node.block not in owners:
            buffer = f"{name}.storage"
            while buffer in tensors or buffer in entries:
                buffer += "~"
            owners[node.block] = buffer
            entries[buffer] = Stored(
                node.block, node.dtype, (node.block.nbytes // node.dtype.itemsize,), (1,)
            )
            layout["buffers"].append(buffer)
        if owners[node.block] == name:
            entries[name] = node
        else:
            place = {"offset": node.offset, "shape": node.shape, "stride": node.stride}
            layout["views"][name] = {"of": owners[node.block], "dtype": _CODES[node.dtype], **place}
    return entries, {key: value for key, value in layout.items() if value}


def _placeholder() -> torch.Tensor:
    """What stands under a quantized weight's own key, beside its parts.

    transformers fills a missing weight with random values, but refuses one of the wrong shape.
    """
    return torch.full((1,), torch.nan, dtype=torch.float32, device="cpu")


def prepare(tree: Any, metadata: dict[str, str] | None = None, quantized: Sequence[str] = ()) -> Prepared:
    description, tensors, lost = outline.split(tree)
    limits.check("The number of tensors", len(tensors), limits.MAX_TENSORS)
    for name, node in tensors.items():
        _check(name, node)
    entries, layout = _arrange(_unshared_signs(pack(tensors, contiguous=True)))
    for key in quantized:
        if f"{key}.codes" in tensors and key not in tensors and key not in entries:
            entries[key] = Stored.lazy(torch.float32, (1,), _placeholder)
            layout.setdefault("buffers", []).append(key)
    if "views" in layout or not outline.is_flat(tree):
        layout["tree"] = description
    layout_text = to_json({"version": outline.VERSION, **layout})

    # The format allows no padding. Sizes with the most factors of two go first, which aligns every entry.
    offsets, total = {}, 0
    for name in sorted(entries, key=lambda name: -min(_ALIGNMENT, (n := entries[name].block.nbytes) & -n)):
        offsets[name] = total
        total += entries[name].block.nbytes
    described = {}
    for name, node in entries.items():
        shape = list(node.shape)
        if node.dtype is torch.float4_e2m1fn_x2:
            shape[-1] *= 2
        extent = [offsets[name], offsets[name] + node.block.nbytes]
        described[name] = {"dtype": _CODES[node.dtype], "shape": shape, "data_offsets": extent}
    # The checksums come first, so that their place is known when they are filled in.
    ours = {_CHECKSUMS: "0" * 8 * (len(entries) + 1), _LAYOUT: layout_text, "format": "pt"}
    header = to_json({"__metadata__": ours | dict(sorted((metadata or {}).items())), **described}).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    limits.check("The size of the header", len(header), limits.MAX_HEADER_BYTES)

    def write(sink: Sink) -> None:
        sink.file.write(struct.pack("<Q", len(header)) + header)
        crcs, at = {}, 0
        for name, node in entries.items():  # in the tree's order, which is how a conversion makes them
            if at != offsets[name]:
                sink.file.seek(8 + len(header) + offsets[name])
            crcs[name] = sink.write_block(node.block)
            at = offsets[name] + node.block.nbytes
        sums = [_meaning(described, layout_text), *(crcs[name] for name in sorted(crcs))]
        sink.file.seek(8 + header.index(b'":"') + 3)
        sink.file.write(struct.pack(f">{len(sums)}I", *sums).hex().encode())

    blocks = [node.block for node in entries.values()]
    return Prepared(blocks, write, [name for name in tensors if name in entries], lost)


def _unshared_signs(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Resolve signs where that breaks no sharing; a shared block keeps its bytes, and the flag is stored."""
    if all(node.traits is PLAIN for node in tensors.values()):
        return tensors
    users: dict[Block, set[int]] = {}
    for node in tensors.values():
        users.setdefault(node.block, set()).add(id(node))
    return map_tree(tensors, lambda n: _resolved(n) if type(n) is Stored and len(users[n.block]) == 1 else n)
