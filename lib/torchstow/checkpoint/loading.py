"""``load``."""

from collections.abc import Iterable
from typing import Any

import torch

from torchstow.checkpoint.allowing import Allowed
from torchstow.checkpoint.reader import blocks_of, open_checkpoint
from torchstow.checkpoint.subtree import Key
from torchstow.checkpoint.verifying import insist
from torchstow.formats.opening import File
from torchstow.progress import Meter, metering, silent


def load(
    path: File,
    *,
    device: torch.device | str = "cpu",
    mmap: bool = True,
    verify: bool = False,
    key: Key | None = None,
    allow: Iterable[type] = (),
    progress: Meter | bool | None = None,
) -> Any:
    """Return the tree that a checkpoint holds. Nothing in the file is run.

    The format is found from the content: PyTorch's zip format and the one before it, TorchScript
    archives, safetensors, sharded sets of those, and ``torch.distributed.checkpoint`` folders, whose
    tensors are put together in memory. A pickled module gives its state dict. Any other
    object of a class that Torchstow doesn't know becomes a :class:`Foreign` placeholder.

    Args:
        path: A file, a folder, a shard index, the URL of one, or a file opened with ``"rb"``.
        device: Where the tensors go, whatever device they were saved from.
        mmap: Map the file instead of reading it. Mapped tensors can be written to; the file doesn't
            change. Data that is remote, compressed, misaligned or bound for another device is read
            anyway. Whatever is read is also compared with its checksum.
        verify: Check all bytes first, and warn if the file has no checksums.
        key: Return only this part: a key, a dotted path or a prefix to strip. The rest is not read.
        allow: Dataclasses, enums and namedtuples to rebuild. A file can't add to these.
        progress: True shows a bar while bytes are read. Or a function that is called once with the
            total number of bytes, and returns a function to call with each step.

    Returns:
        What was saved, which is usually a dict of tensors and plain values.

    Raises:
        CheckpointError: The file is damaged, or no checkpoint. The message says which, and what to do.

    >>> stow.save({"model": {"w": torch.ones(2)}, "epoch": 3}, "run.pt")
    >>> stow.load("run.pt", key="model")
    {'w': tensor([1., 1.])}
    """
    target, allowed = torch.device(device), Allowed(allow)
    with open_checkpoint(path) as reader, metering(progress, "loading") as meter:
        reader.mmap = mmap and target.type == "cpu" and not reader.remote
        reads_all = target.type != "meta" and not reader.mmap
        if verify and not reader.remote:
            insist(reader)
        if target.type != "meta":
            reader.begin(everything=reads_all and not reader.remote)
        tree = reader.subtree(key)
        reader.warn_of_subclasses(key)
        if reads_all:
            reader.expect(tree)
        advance = meter(sum(block.nbytes for block in blocks_of(tree))) if reads_all and progress else silent
        loaded = reader.load(tree, target, advance)
        if verify and reader.remote:  # afterwards, so that nothing is fetched twice
            insist(reader)
        reader.finish()
        with reader.explaining():
            return allowed.rebuild(loaded)
