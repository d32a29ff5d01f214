"""``save``, and what a save could lose without a word."""

import io
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchstow._torch.dtensors import dtensor_class, is_dtensor, is_sharded
from torchstow.checkpoint.objects import PICKLED_AS, describe, encode, encode_tree, start_loaders
from torchstow.checkpoint.parameters import with_own_gradients
from torchstow.distributed.collectives import rank_and_count
from torchstow.distributed.flat import Own
from torchstow.errors import CheckpointError, UnsupportedError, warn
from torchstow.formats.destinations import Destination, destination
from torchstow.formats.sources import open_index
from torchstow.formats.writer import Write
from torchstow.index.nodes import Composite, is_tensor
from torchstow.progress import Meter, metering
from torchstow.quant import stored
from torchstow.storage.locations import PathLike
from torchstow.storage.signals import signals_deferred
from torchstow.tensors.trees import dotted, map_tree, walk
from torchstow.text import listing

if TYPE_CHECKING:
    from torchstow.distributed.save import JointSave


def _is_spread(node: Any) -> bool:
    if isinstance(node, Optimizer):
        return any(is_dtensor(parameter) for group in node.param_groups for parameter in group["params"])
    return is_sharded(node) if isinstance(node, nn.Module) else is_dtensor(node)


def has_dtensors(tree: Any) -> bool:
    """Told without taking a state dict, which could fail on one rank alone and leave the others waiting."""
    return dtensor_class() is not None and any(_is_spread(leaf) for _, leaf in walk(tree))


def _target_of(path: PathLike | IO[bytes], max_shard_size: int | str | None) -> Destination | IO[bytes]:
    if isinstance(path, io.TextIOBase):
        raise TypeError("A checkpoint is bytes. Open the file with 'wb'.")
    if hasattr(path, "write"):
        return path  # type: ignore[return-value]
    return destination(path, sharded=max_shard_size is not None)  # type: ignore[arg-type]


def _is_replica(node: Any, count: int) -> bool:
    """Whether DDP keeps a module equal to the first rank's, on all ``count`` ranks."""
    is_ddp = isinstance(node, DistributedDataParallel)
    return is_ddp and node.process_group.size() == count and not is_sharded(node)


def _for_ranks(tree: Any) -> Any:
    """As ``encode_tree``, with a mark around each state that may be this rank's own."""

    def visit(node: Any) -> Any:
        if rank and _is_replica(node, count):
            return {}
        if (encoded := encode(node)) is node:
            return node
        if isinstance(node, Optimizer):
            return with_own_gradients(encode_tree(encoded))
        if isinstance(node, nn.Module | Tensor):
            return encode_tree(encoded)
        if has_dtensors(encoded):
            return _for_ranks(encoded)
        return Own(encode_tree(encoded), always=isinstance(node, DataLoader))

    rank, count = rank_and_count()
    start_loaders(tree)
    return encode_tree(map_tree(tree, visit))


def joint_save(obj: Any, path: Any, max_shard_size: int | str | None, group: Any) -> "JointSave":
    """Check and plan a save that the ranks of ``group`` share."""
    from torchstow.distributed.save import JointSave

    return JointSave(lambda: _for_ranks(obj), path, max_shard_size, group)


def tree_to_save(obj: Any, replacing: Destination | IO[bytes] | None = None) -> Any:
    """Check what one process is to save, and describe it. No tensor is copied."""
    start_loaders(obj)
    refuse_missing_values(tree := describe(obj), replacing)
    return tree


def prepare(
    obj: Any,
    path: PathLike | IO[bytes],
    max_shard_size: int | str | None,
    group: Callable[[], Any] = lambda: None,
) -> "Write | JointSave":
    """Check a save and plan it. With DTensors, the ranks of ``group`` share it."""
    if isinstance(obj, str | os.PathLike) and not (
        isinstance(path, str | os.PathLike) or hasattr(path, "write")
    ):
        raise TypeError("The object comes first and the path second: save(obj, path).")
    tree, jointly = obj, has_dtensors(obj)
    if not jointly and dtensor_class() is not None:  # an object of the user's own may hold some in its state
        start_loaders(obj)
        jointly = has_dtensors(tree := encode_tree(obj))
    if jointly:
        return joint_save(obj, path, max_shard_size, group())
    target = _target_of(path, max_shard_size)
    return Write(tree_to_save(tree, target), target, max_shard_size)


def save(
    obj: Any,
    path: PathLike | IO[bytes],
    *,
    max_shard_size: int | str | None = None,
    progress: Meter | bool | None = None,
) -> None:
    """Write a checkpoint that is compact, has checksums, and replaces the old one whole or not at all.

    Only the values that the tensors show are written, and tensors that shared memory still do when
    they are loaded. The same input gives the same bytes.

    If ``obj`` has DTensors, call this on every rank. ``path`` is then a folder that all ranks can see,
    and gets a standard ``torch.distributed.checkpoint`` with ties stored once. It is replaced when every
    rank has finished, and an error on one rank is raised on all. Each rank's own random state and data loader
    are kept, for :func:`restore`.

    Args:
        obj: Any tree of tensors, generators and plain values. Whatever has ``state_dict`` and
            ``load_state_dict``, such as a module, an optimizer or a scaler, stands for its state dict.
        path: A path or a URL. A name that ends in ``.safetensors`` gets that format, and any other
            PyTorch's zip format; another format's suffix, such as ``.onnx``, is refused. A folder (one
            that exists, or a path that ends in ``/``) gets ``model.safetensors``. A file opened with
            ``"wb"`` is written from its current position.
        max_shard_size: Split the tensors over files of at most this size, such as ``"5GB"`` or
            ``"500 MiB"``, with an index beside them as on the Hugging Face Hub. A larger tensor gets a
            shard of its own. A new ``path`` without a checkpoint's suffix is then taken as a folder.
        progress: True shows a bar. Or a function that is given the total number of bytes, and returns a
            function to call with each step.

    Raises:
        UnsupportedError: The format can't hold a value. It is named, and nothing has been touched.

    Warns:
        TorchstowWarning: :func:`load` will not give back an object's class. It is named.

    >>> model = nn.Linear(2, 2)
    >>> stow.save({"model": model, "epoch": 3}, "run.safetensors")
    >>> list(stow.load("run.safetensors")["model"])
    ['weight', 'bias']
    """
    with signals_deferred(interruptible=True):  # a handler's own save is newer, so it must come after this
        job = prepare(obj, path, max_shard_size)
        if not isinstance(job, Write):
            job.run()
            job.warn()
            warn_of_classes(job.lost)
            return
        warn_of_classes(job.lost)
        with metering(progress, "saving") as meter:
            job.run(meter(job.nbytes))


_FILL_THEM = (
    "If the model is offloaded (device_map= in accelerate), save what get_state_dict_offloaded_model(model) "
    "gives, from accelerate.utils.modeling. Otherwise load or initialise them first."
)


def _is_meta(node: Any) -> bool:
    return getattr(node["codes"] if stored.is_encoded(node) else node, "kind", None) == "meta"


def _is_state_dict(node: Any) -> bool:
    return isinstance(node, dict) and hasattr(node, "_metadata")


def _weights(tree: Any) -> dict[str, bool]:
    """Whether each tensor is on the meta device."""
    return {dotted(at): _is_meta(node) for at, node in walk(tree, stored.is_weight) if stored.is_weight(node)}


def refuse_missing_values(tree: Any, target: Destination | IO[bytes] | None) -> None:
    """A tree of meta tensors can be meant. A model that is partly so, or one over a good file, is not."""
    if not any(type(node) is Composite and node.kind == "meta" for _, node in walk(tree, is_tensor)):
        return
    empty = [name for name, on_meta in _weights(tree).items() if on_meta]
    for at, node in walk(tree, _is_state_dict):
        if _is_state_dict(node) and len(set((own := _weights(node)).values())) > 1:
            names = listing(dotted((*at, name)) for name in own if own[name])
            raise UnsupportedError(
                f"{names} are on the meta device, and have no values to save. {_FILL_THEM}"
            )
    had_values: dict[str, bool] = {}
    if isinstance(target, Destination):
        with suppress(CheckpointError), open_index(target.file) as old:
            had_values = {name: not on_meta for name, on_meta in _weights(old.tree).items()}
    if lost := [name for name in empty if had_values.get(name)]:
        raise UnsupportedError(
            f"{listing(lost)} are on the meta device, and saving them would replace a file that has their "
            f"values. {_FILL_THEM} If only the shapes are meant, save under another name."
        )


def warn_of_classes(lost: Collection[str]) -> None:
    if names := sorted(set(lost).difference(PICKLED_AS)):
        warn(
            f"load will not give back {listing(names, 10)}, as it runs no code from a file. For a dataclass, "
            "an enum or a namedtuple, pass the class to load(allow=[...]). Of a subclass of dict, list or "
            "Tensor, only the contents come back. Otherwise save plain values, or give the class "
            "state_dict and load_state_dict methods."
        )
