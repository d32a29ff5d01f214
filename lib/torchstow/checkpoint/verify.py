"""``verify``."""

from dataclasses import dataclass

from torchstow.checkpoint.reader import Reader, open_checkpoint
from torchstow.formats.guards import reading
from torchstow.formats.sources import File
from torchstow.index.blocks import ChecksumError, FileBlock, blocks_by_source
from torchstow.index.nodes import Composite
from torchstow.progress import Meter, metering, silent
from torchstow.quant import stored
from torchstow.tensors.trees import select
from torchstow.text import human


@dataclass(frozen=True)
class Verification:
    """What :func:`verify` found in a checkpoint that shows no damage. True only if all was checked.

    Attributes:
        path: The file.
        checked_bytes: Tensor data that matches its checksums.
        unchecked_bytes: Tensor data for which the file has no checksum.
    """

    path: str
    checked_bytes: int
    unchecked_bytes: int

    @property
    def status(self) -> str:
        """``"good"``, or ``"unverifiable"`` if the file has no checksum for some tensor."""
        return "unverifiable" if self.unchecked_bytes else "good"

    def __bool__(self) -> bool:
        return not self.unchecked_bytes

    def __repr__(self) -> str:
        if self:
            return f"{self.path}: good; {human(self.checked_bytes)} of tensors match their checksums"
        return (
            f"{self.path}: unverifiable; its structure is sound, but {human(self.unchecked_bytes)} of "
            "tensors have no checksum"
        )


def check_all(reader: Reader, meter: Meter = lambda total: silent) -> Verification:
    """Compare every block that the reader has not compared yet."""
    index = reader.index
    reader.begin(everything=True, values=False)
    unchecked = sum(block.nbytes for block in index.blocks if block.crc is None)
    checked = sum(block.nbytes for block in index.blocks) - unchecked
    progress = meter(checked)
    bad: list[FileBlock] = []
    for source, blocks in blocks_by_source(index.blocks).items():
        source.expect(block.extent() for block in blocks if block.crc is not None and not block.checked)
        for block in blocks:
            try:
                block.check(progress)
            except ChecksumError:
                bad.append(block)
    reader.finish()
    if bad:
        raise index.damage(bad)
    return Verification(index.name, checked, unchecked)


def verify(path: File, *, progress: Meter | bool | None = None) -> Verification:
    """Check a checkpoint's structure, and every byte of its tensors against their checksums.

    Args:
        path: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file.
        progress: True shows a bar. Or a function that is given the total number of bytes, and returns a
            function to call with each step.

    Raises:
        DamagedFileError: It names the damaged tensors.

    Returns:
        A :class:`Verification`. A file that has no checksums is ``"unverifiable"``, not ``"good"``.

    >>> stow.save({"w": torch.ones(256)}, "model.pt")
    >>> stow.verify("model.pt")
    model.pt: good; 1.0 KiB of tensors match their checksums
    """
    with open_checkpoint(path) as reader, metering(progress, "verifying") as meter:
        result = check_all(reader, meter)
        with reading(reader.name):  # sparse indices and quantized weights have rules of their own
            for node in select(
                reader.index.tree, lambda node: type(node) is Composite or stored.is_encoded(node)
            ):
                reader.load(node, "meta" if stored.is_encoded(node) else "cpu")
        return result
