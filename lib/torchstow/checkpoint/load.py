"""``load``, and rebuilding the classes that its caller allows."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

import torch

from torchstow.checkpoint.keys import Key
from torchstow.checkpoint.reader import open_checkpoint
from torchstow.errors import UnsupportedError
from torchstow.formats.sources import File
from torchstow.index.live import settable
from torchstow.index.nodes import Foreign, class_name
from torchstow.progress import Meter, Progress, metering, silent
from torchstow.tensors.trees import map_tree
from torchstow.text import listing


def load(
    path: File,
    *,
    device: torch.device | str = "cpu",
    mmap: bool = False,
    verify: bool = True,
    key: Key | None = None,
    allow: Iterable[type] = (),
    progress: Meter | bool | None = None,
) -> Any:
    """Return the tree that a checkpoint holds. Nothing in the file is run.

    The tensors are read, and compared with their checksums on the way. They own their memory, so the file
    may change or go afterwards.

    The format is found from the content: PyTorch's zip format and the one before it, TorchScript
    archives, safetensors, sharded sets of those, and ``torch.distributed.checkpoint`` folders, whose
    tensors are put together in memory. A pickled module gives its state dict. Any other
    object of a class that Torchstow doesn't know becomes a :class:`Foreign` placeholder.

    Args:
        path: A file, a folder, a shard index, the URL of one, or a file opened with ``"rb"``.
        device: Where the tensors go, whatever device they were saved from.
        mmap: Map the file instead of reading it, so that tensors take no memory until they are used.
            Writing to them doesn't change the file. But nothing may write over the file in place, as
            ``torch.save`` and ``cp`` do, while they live. Data that is remote, compressed, misaligned or
            bound for another device is read anyway.
        verify: Compare the tensors with their checksums, if the file has any. For mapped tensors that is
            one pass over their bytes, which keeps none. With ``mmap=True, verify=False``, nothing is read
            until it is used.
        key: Return only this part: a key, a dotted path or a prefix to strip. The rest is not read.
        allow: Dataclasses, enums and namedtuples to rebuild. A file can't add to these.
        progress: True shows a bar while bytes are read. Or a function that is called once with the
            total number of bytes, and returns a function to call with each step.

    Returns:
        What was saved, which is usually a dict of tensors and plain values.

    Raises:
        CheckpointError: The file is damaged, too large for memory, or no checkpoint.
            The message says which, and what to do.

    >>> stow.save({"model": {"w": torch.ones(2)}, "epoch": 3}, "run.pt")
    >>> stow.load("run.pt", key="model")
    {'w': tensor([1., 1.])}
    """
    target, allowed = torch.device(device), Allowed(allow)
    mmap = mmap and target.type == "cpu"
    with open_checkpoint(path, mmap=mmap, verify=verify) as reader, metering(progress, "loading") as meter:
        tree = reader.subtree(key)
        advance: Progress = silent
        reader.warn_of_subclasses(key)
        if target.type != "meta":
            reader.begin(everything=verify and key is None and not reader.remote)
            if progress and not reader.mmap:
                advance = meter(sum(block.nbytes for block in reader.held(tree)))
        loaded = reader.load(tree, target, advance)
        reader.finish()
        with reader.explaining():
            return allowed.rebuild(loaded)


_SCRIPTS = ("__main__", "__mp_main__")  # what a file calls the module of a class that a script defined


def _is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


class Allowed:
    """Rebuilds the caller's own dataclasses, enums and namedtuples from their placeholders.

    Only the caller's list says which classes those are. Nothing is imported, and no constructor,
    ``__setstate__`` or other method that a file chooses is called.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        listed = [classes] if isinstance(classes, type) else list(classes)
        for cls in listed:
            if not isinstance(cls, type):
                raise TypeError(f"allow takes the classes themselves, as in allow=[Settings], not {cls!r}.")
            if not (dataclasses.is_dataclass(cls) or issubclass(cls, enum.Enum) or _is_namedtuple(cls)):
                raise TypeError(
                    f"allow takes dataclasses, enums and namedtuples, and {cls.__qualname__} is none. "
                    "Rebuild it yourself from its placeholder's args and state."
                )
        self._classes = {f"{script}.{cls.__qualname__}": cls for cls in listed for script in _SCRIPTS}
        self._classes |= {class_name(cls): cls for cls in listed}

    def rebuild(self, tree: Any) -> Any:
        """The tree, with an instance in the place of each placeholder for an allowed class."""
        if not self._classes:
            return tree
        return map_tree(tree, lambda node: node, self._instance)

    def _instance(self, node: Any) -> Any:
        if type(node) is not Foreign:
            return node
        owner, _, member = node.name.rpartition(".")
        cls: Any = self._classes.get(node.name)
        if node.args is None:  # a name alone: the class itself, or how Python 3.11 pickles an enum's member
            members = getattr(self._classes.get(owner), "__members__", {})
            return cls or members.get(member, node)
        if cls is None:
            return node
        try:
            if issubclass(cls, enum.Enum):
                return cls(*node.args[:1] or [None])
            return _namedtuple(cls, node.args) if _is_namedtuple(cls) else _dataclass(cls, node.state)
        except (TypeError, ValueError) as error:
            raise UnsupportedError(
                f"Its {node.name!r} doesn't fit the class as it is now: {str(error)[:200]}. Load it without "
                "allow=, and take the values from the placeholder's args and state."
            ) from error


def _namedtuple(cls: Any, values: tuple[Any, ...]) -> Any:
    defaults = [
        cls._field_defaults[name] for name in cls._fields[len(values) :] if name in cls._field_defaults
    ]
    return cls._make([*values, *defaults])


def _dataclass(cls: Any, state: Any) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    if type(state) is list:  # from a frozen class with slots
        state = dict(zip(fields, state, strict=True))
    elif type(state) is tuple:  # its __dict__, and its slots
        state = {name: value for part in state for name, value in dict(part or {}).items()}
    saved = dict(state or {})
    values = settable(saved, cls) | {name: saved[name] for name in fields if name in saved}
    if shadowing := saved.keys() - values.keys():
        raise ValueError(f"{listing(sorted(map(str, shadowing)))} is no field")
    for name, field in fields.items():
        if name in values:
            continue
        if field.default is not dataclasses.MISSING:
            values[name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            values[name] = field.default_factory()
        elif field.init:
            raise ValueError(f"it has no {name!r}")
    instance = object.__new__(cls)
    for name, value in values.items():
        if name not in fields and not hasattr(instance, "__dict__"):
            raise ValueError(f"{name!r} is no field")
        object.__setattr__(instance, name, value)  # also for frozen ones
    return instance
