"""An index's tree as the pickle that stock ``torch.load`` expects."""

import codecs
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchstow._torch.dtensors import is_rank_local
from torchstow._torch.serialization import rebuild_function, reduce_jagged
from torchstow.errors import REFETCH, CheckpointError, UnsupportedError
from torchstow.formats.guards import parsing
from torchstow.formats.pickle.records import unpickle
from torchstow.index.blocks import Block, FileBlock
from torchstow.index.live import STORAGES, Describer
from torchstow.index.nodes import (
    PLAIN,
    STORAGE_CLASSES,
    Composite,
    Foreign,
    Stored,
    Traits,
    class_name,
    is_tensor,
    with_traits,
)
from torchstow.index.repack import pack
from torchstow.storage.source import Source
from torchstow.tensors.kinds import is_dense
from torchstow.tensors.overlap import row_major
from torchstow.tensors.trees import ATOMS, collect, dotted, map_tree, walk

_PROTOCOL = 2  # the only one that torch.load(weights_only=True) reads without complaint
_USE_DTENSORS = (
    "Keep DTensors in dicts, lists and tuples. With FSDP1, take the state from get_state_dict in "
    "torch.distributed.checkpoint.state_dict, with full_state_dict=True or a device mesh."
)

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]


class _Storage(NamedTuple):
    block: Block
    dtype: torch.dtype | None  # None: untyped


class _Reduced:
    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.reduction = function, args

    def __reduce__(self) -> Reduction:
        return self.reduction


def cannot_hold(path: tuple[Any, ...], what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"{repr(dotted(path)) if path else 'The object'} is {what}. {remedy}")


def refuse_foreign(path: tuple[Any, ...], node: Foreign) -> UnsupportedError:
    return cannot_hold(
        path,
        f"a placeholder for {node.name!r}, which was never run and so can't be written",
        "Remove it, or pick a subtree without it (key=).",
    )


class _RankLocalError(Exception):
    """Pickling this tensor would keep one rank's shard, and lose the others."""


class _Finder(pickle.Pickler):
    """Pickles an object for nothing, to learn whether that works and which tensors it hides."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), _PROTOCOL)
        self.found: dict[int, Any] = {}

    def persistent_id(self, node: Any) -> Any:
        if is_rank_local(node):
            raise _RankLocalError(type(node).__name__)
        if isinstance(node, STORAGES) or (isinstance(node, torch.Tensor) and is_dense(node)):
            self.found[id(node)] = node
            return 0
        return 0 if is_tensor(node) else None


def _hidden(tree: Any) -> dict[int, Any]:
    finder = _Finder()
    for path, node in walk(tree, lambda node: is_tensor(node) or type(node) is Foreign):
        if type(node) is Stored:
            continue
        if type(node) is Foreign:
            raise refuse_foreign(path, node)
        if isinstance(node, torch.Tensor) and (is_dense(node) or torch.nn.parameter.is_lazy(node)):
            raise cannot_hold(
                path, "a tensor with no values yet, or whose storage was freed", "Fill it first."
            )
        if type(node) not in ATOMS and not is_tensor(node):
            try:
                finder.dump(node)
            except _RankLocalError as error:
                what = f"or holds a {error}, of which each rank has only a part"
                raise cannot_hold(path, what, _USE_DTENSORS) from None
            except Exception as error:
                what = f"a {type(node).__name__} that can't be pickled ({error})"
                raise cannot_hold(path, what, "Remove it, or save plain values in its place.") from error
    return finder.found


class _Canonical:
    """Makes the bytes independent of hash seeds, and of which equal strings happen to be one object."""

    def __init__(self) -> None:
        self._strings: dict[str, str] = {}

    def text(self, node: Any) -> Any:
        if type(node) is str:
            return self._strings.setdefault(node, node)
        if type(node) is bytes and not node:  # pickle would call bytes(), which torch's safe mode lacks
            return _Reduced(codecs.encode, "", "latin1")
        return node

    def visit(self, node: Any) -> Any:
        if type(node) in (set, frozenset):
            return _Reduced(type(node), sorted(map(self.text, node), key=repr))
        if type(node) is tuple and all(type(item) in ATOMS for item in node):
            return tuple(map(self.text, node))
        return node

    def leave(self, node: Any) -> Any:
        if type(node) in (dict, OrderedDict):
            items = [(self.text(key), self.text(value)) for key, value in node.items()]
            node.clear()
            node.update(items)
        elif type(node) is list:
            node[:] = map(self.text, node)
        return node


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, hidden: dict[int, Any], mixed: set[Block]) -> None:
        super().__init__(file, _PROTOCOL)
        self.keys: dict[Block, str] = {}
        self.lost: set[str] = set()  # subclasses of Parameter, for which torch's format has no place
        self._hidden, self._mixed = hidden, mixed

    def _late(self, node: Any) -> Any:
        """A tensor inside another object, or among a tensor's attributes."""
        return self._hidden.get(id(node)) or pack(Describer().once(node))

    def persistent_id(self, node: Any) -> Any:
        kind = type(node)
        if kind in ATOMS or kind is tuple:
            return None
        if kind is not _Storage:
            if kind is not Composite and not isinstance(node, STORAGES):
                return None
            node = node if kind is Composite else self._late(node)
            if node.kind != "storage":
                return None
            data, typed = node.parts
            if data.view.span != data.block.nbytes:
                data = pack(data)
            node = _Storage(data.block, node.dtype if typed and node.dtype in STORAGE_CLASSES else None)
        block, dtype = node
        key = self.keys.setdefault(block, str(len(self.keys)))
        # Always "cpu": the file then opens on any machine.
        if dtype is None:
            return "storage", torch.UntypedStorage, key, "cpu", block.nbytes
        return "storage", getattr(torch, STORAGE_CLASSES[dtype]), key, "cpu", block.nbytes // dtype.itemsize

    def reducer_override(self, node: Any) -> Any:
        if type(node) is not Stored:
            if type(node) is Foreign:
                raise refuse_foreign((), node)
            if isinstance(node, torch.Tensor):
                node = self._late(node)
            if not is_tensor(node):
                return NotImplemented
        traits = node.traits
        if traits is PLAIN:
            return self._tensor(node, False)
        if traits.parameter:
            self.lost.update(map(class_name, filter(None, [traits.subclass])))
            function, plain = self._tensor(node, False)
            args: tuple[Any, ...] = (_Reduced(function, *plain), traits.requires_grad, OrderedDict())
            if traits.attributes:
                return rebuild_function("parameter_with_state"), (*args, traits.attributes)
            return rebuild_function("parameter"), args
        function, plain = self._tensor(node, traits.requires_grad)
        if traits.attributes or traits.subclass:
            cls = traits.subclass or torch.Tensor
            return rebuild_function("from_type_v2"), (function, cls, plain, traits.attributes or {})
        return function, plain

    def _tensor(self, node: Any, grad: bool) -> Reduction:
        if type(node) is Composite:
            return self._composite(node, grad)
        # One storage can have only one class, so views of several dtypes share an untyped one.
        typed = node.dtype in STORAGE_CLASSES and node.block not in self._mixed
        storage = _Storage(node.block, node.dtype if typed else None)
        shape, stride = (*node.shape,), (*node.stride,)  # fresh, so that the memo can't make bytes vary
        args: tuple[Any, ...] = (storage, node.offset, shape, stride, grad, OrderedDict())
        if not typed:
            args += (node.dtype,)
        if node.traits.conj or node.traits.neg:
            args += ({name: True for name in ("conj", "neg") if getattr(node.traits, name)},)
        return rebuild_function("tensor_v2" if typed else "tensor_v3"), args

    def _composite(self, node: Composite, grad: bool) -> Reduction:
        if node.kind == "meta":
            return rebuild_function("meta_tensor_no_storage"), (node.dtype, node.shape, *node.parts, grad)
        if grad and node.kind in ("nested", "sparse"):  # their values carry the flag
            values = next(part for part in node.parts if type(part) is Stored and part.dtype == node.dtype)
            parts = [with_traits(part, Traits(True)) if part is values else part for part in node.parts]
            node = Composite(node.kind, node.dtype, node.shape, tuple(parts))
        if node.kind == "nested":
            return rebuild_function("nested_tensor"), node.parts
        if node.kind == "sparse":
            layout, *parts = node.parts
            at = 2 if layout is torch.sparse_coo else 3
            return rebuild_function("sparse_tensor"), (
                layout,
                (*parts[:at], torch.Size(node.shape), *parts[at:]),
            )
        if node.kind == "quantized":
            data, scaling = node.parts
            scheme = torch.per_tensor_affine if len(scaling) == 2 else torch.per_channel_affine
            stride = data.stride if data.shape == node.shape else row_major(node.shape)
            place = (_Storage(data.block, node.dtype), data.offset, node.shape, stride)
            return rebuild_function("qtensor"), (*place, (scheme, *scaling), False, OrderedDict())
        values, offsets, lengths, dim = node.parts
        return reduce_jagged(values, offsets, lengths, dim, grad)


class Pickled(NamedTuple):
    data: bytes
    blocks: list[Block]  # compacted; the pickle calls them "0", "1" and so on
    lost: set[str]  # the classes and functions in it that a load will not give back


def _read_back(data: bytes) -> list[str]:
    """Read a pickle as a load will. Return the names that it leaves foreign."""
    nowhere = Source()
    try:
        with parsing():
            return unpickle(data, 0, lambda key, nbytes: FileBlock(nowhere, 0, nbytes)).foreign
    except CheckpointError as error:
        reason = str(error).removeprefix("The file is damaged: ").removesuffix(f". {REFETCH}")
        raise UnsupportedError(
            f"It could be written, but not read back ({reason}), so nothing was. Save plainer values."
        ) from error


def _is_flat_state(tree: Any) -> bool:
    plain = type(tree) in (dict, OrderedDict) and getattr(tree, "__dict__", {}).keys() <= {"_metadata"}
    return plain and all(
        type(key) is str and type(node) is Stored and not (node.traits.attributes or node.traits.subclass)
        for key, node in tree.items()
    )


def dump(tree: Any) -> Pickled:
    hidden = _hidden(tree)
    tree, described = pack((tree, Describer().once(list(hidden.values()))))
    dtypes: dict[Block, torch.dtype] = {}
    nodes = collect((tree, described), Stored)
    mixed = {node.block for node in nodes if dtypes.setdefault(node.block, node.dtype) != node.dtype}
    canonical, file = _Canonical(), io.BytesIO()
    pickler = _Pickler(file, dict(zip(hidden, described, strict=True)), mixed)
    try:
        pickler.dump(map_tree(tree, canonical.visit, canonical.leave))
    except CheckpointError:
        raise
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise UnsupportedError(
            f"A container, key or attribute can't be pickled ({error}). Use plain ones."
        ) from error
    data = file.getvalue()
    return Pickled(
        data, list(pickler.keys), pickler.lost.union(() if _is_flat_state(tree) else _read_back(data))
    )
