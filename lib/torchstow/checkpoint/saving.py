"""``save``."""

import os
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchstow._private.dtensors import dtensor_class, is_dtensor, is_sharded
from torchstow.formats.opening import collector_paused
from torchstow.formats.writing import write
from torchstow.index.live import Describer
from torchstow.quant import stored
from torchstow.quant.tensor import IntxTensor
from torchstow.storage.source import PathLike
from torchstow.views.trees import map_tree, walk


def _expand(node: Any) -> Any:
    if isinstance(node, nn.Module | Optimizer | LRScheduler):
        return node.state_dict()
    if isinstance(node, IntxTensor):
        return stored.encode(node) | ({"parameter": True} if isinstance(node, nn.Parameter) else {})
    return node


def describe(obj: Any) -> Any:
    """Live objects as an index's tree. No tensor is copied."""
    with collector_paused():
        return Describer(_expand).once(obj)


def _is_spread(node: Any) -> bool:
    """Whether a leaf has DTensors. It can't fail on one rank alone, as taking a state dict can."""
    if isinstance(node, Optimizer):
        return any(is_dtensor(parameter) for group in node.param_groups for parameter in group["params"])
    return is_sharded(node) if isinstance(node, nn.Module) else is_dtensor(node)


def save(obj: Any, path: PathLike, *, max_shard_size: int | str | None = None) -> None:
    """Write a checkpoint that is compact, has checksums, and replaces the old one whole or not at all.

    Only the values that the tensors show are written, and tensors that shared memory still do when
    they are loaded. The same input gives the same bytes.

    If ``obj`` has DTensors, call this on every rank. ``path`` is then a folder that all ranks can see,
    and gets a standard ``torch.distributed.checkpoint`` with ties stored once. It is replaced when every
    rank has finished, and an error on one rank is raised on all.

    Args:
        obj: Any tree of tensors and plain values. A module, optimizer or scheduler in it, or in its
            place, stands for its state dict.
        path: A name that ends in ``.safetensors`` gets that format, any other PyTorch's zip format.
            A folder (one that exists, or a path that ends in ``/``) gets ``model.safetensors``.
        max_shard_size: Split the tensors over files of at most this size, such as ``"5GB"`` or
            ``"500 MiB"``, with an index beside them as on the Hugging Face Hub. A larger tensor gets a
            shard of its own. A new ``path`` without a checkpoint's suffix is then taken as a folder.

    Raises:
        UnsupportedError: The format can't hold a value. It is named, and nothing has been touched.
    """
    if isinstance(obj, str | os.PathLike) and not isinstance(path, str | os.PathLike):
        raise TypeError("The object comes first and the path second: save(obj, path).")
    if dtensor_class() is not None and any(_is_spread(leaf) for _, leaf in walk(obj)):
        from torchstow.distributed import joint_save

        # Twice, for the quantized weights in a state dict.
        joint_save.save(lambda: map_tree(map_tree(obj, _expand), _expand), path, max_shard_size)
        return
    write(describe(obj), path, max_shard_size=max_shard_size)
