"""``save``."""

import io
import os
from typing import IO, Any

from torch import nn
from torch.optim import Optimizer

from torchstow._private.dtensors import dtensor_class, is_dtensor, is_sharded
from torchstow.checkpoint.encoding import describe, encode_tree
from torchstow.checkpoint.losses import refuse_missing_values, warn_of_classes
from torchstow.formats.destinations import Destination, destination
from torchstow.formats.writing import Write
from torchstow.progress import Meter, metering
from torchstow.storage.locations import PathLike
from torchstow.views.trees import walk


def _is_spread(node: Any) -> bool:
    if isinstance(node, Optimizer):
        return any(is_dtensor(parameter) for group in node.param_groups for parameter in group["params"])
    return is_sharded(node) if isinstance(node, nn.Module) else is_dtensor(node)


def has_dtensors(tree: Any) -> bool:
    """Told without taking a state dict, which could fail on one rank alone and leave the others waiting."""
    return dtensor_class() is not None and any(_is_spread(leaf) for _, leaf in walk(tree))


def target_of(path: PathLike | IO[bytes], max_shard_size: int | str | None) -> Destination | IO[bytes]:
    if isinstance(path, io.TextIOBase):
        raise TypeError("A checkpoint is bytes. Open the file with 'wb'.")
    if hasattr(path, "write"):
        return path  # type: ignore[return-value]
    return destination(path, sharded=max_shard_size is not None)  # type: ignore[arg-type]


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
    rank has finished, and an error on one rank is raised on all.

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

    >>> model = torch.nn.Linear(2, 2)
    >>> stow.save({"model": model, "epoch": 3}, "run.safetensors")
    >>> list(stow.load("run.safetensors")["model"])
    ['weight', 'bias']
    """
    if isinstance(obj, str | os.PathLike) and not (
        isinstance(path, str | os.PathLike) or hasattr(path, "write")
    ):
        raise TypeError("The object comes first and the path second: save(obj, path).")
    spread = has_dtensors(obj)
    if not spread and dtensor_class() is not None:  # an object of the user's own may hold some in its state
        spread = has_dtensors(obj := encode_tree(obj))
    if spread:
        from torchstow.distributed import joint_save

        warn_of_classes(joint_save.save(lambda: encode_tree(obj), path, max_shard_size))
        return
    tree, target = describe(obj), target_of(path, max_shard_size)
    write = Write(tree, target, max_shard_size)
    refuse_missing_values(tree, target)
    warn_of_classes(write.lost)
    with metering(progress, "saving") as meter:
        write.run(meter(write.nbytes))
