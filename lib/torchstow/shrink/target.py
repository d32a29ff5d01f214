"""What the search may make of a weight, and what that costs in the file."""

import io
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchstow.checkpoint.save import tree_to_save
from torchstow.formats import registry
from torchstow.formats.sink import Sink
from torchstow.index.blocks import Block
from torchstow.quant import rotation, rounding, stored
from torchstow.quant.config import IntxConfig
from torchstow.quant.tensor import IntxTensor, describe_parts
from torchstow.quantize import gptq
from torchstow.quantize.driver import Quantized, quantize_weights
from torchstow.quantize.examples import Batch
from torchstow.quantize.selection import Candidate, Plan
from torchstow.shrink.sensitivity import unpacks

_ENTRY = 128  # about the bytes that a file spends on naming a tensor
# torch.save repeats the file's name, twice, for each tensor and for a few other records.
_LONGER_NAME, _OTHER_RECORDS = 40, 6

_CONFIGS = [
    IntxConfig(bits, group_size, zero_point, rotate=rotate)
    for bits in range(2, 9)
    for group_size in (32, 64, 128)
    for zero_point, rotate in ((False, False), (True, False), (False, True))
]
# Between 8 bits and float. The inputs stay in float, or their rounding would be most of the error.
_CONFIGS += [IntxConfig(8, 32, True, weight_only=True)]
_CONFIGS += [IntxConfig(bits, size, weight_only=True) for bits in range(9, 17) for size in (32, 128)]


class Target:
    """A checkpoint of our own. A subclass stands for another kind of file, or rounds in another way."""

    #: What counts as damage. With None, it is KL for a size if the outputs are named logits.
    loss: Literal["error", "kl"] | None = None

    def options(self, candidate: Candidate) -> dict[Any, int]:
        """Each config that a weight may get, with its bytes. None leaves the weight alone."""
        assert candidate.choice is not None
        weight, layout = candidate.held.tensor, candidate.choice[1:]

        def nbytes(config: IntxConfig) -> int:
            parts = describe_parts(config, tuple(weight.shape), *layout).values()
            return sum(torch.Size(shape).numel() * dtype.itemsize + _ENTRY for shape, dtype in parts)

        # Where the weight is unpacked for each call, turning it back too would slow the layer down.
        configs = [config for config in _CONFIGS if not (config.rotate and unpacks(candidate))]
        return {None: weight.nbytes} | {config: nbytes(config) for config in configs}

    def rounded(self, rows: Tensor, config: Any, energy: Tensor | None) -> Tensor:
        """Float32 rows, as plain rounding to ``config`` leaves them. ``energy`` is each input's size."""
        scales = gptq.input_scales(rows, energy) if config.rotate else None
        groups = rounding.grouped(rows if scales is None else rotation.rotate_weight(rows, scales), config)
        grid = rounding.choose_grid(groups, config)
        values = rounding.nearest_codes(groups, grid, config.bits).sub_(grid.zeros).mul_(grid.scales)
        values = values.flatten(1)[:, : rows.shape[1]]
        return values if scales is None else rotation.restore_weight(values, scales)

    def round(self, model: nn.Module, plan: Plan, batches: list[Batch]) -> dict[str, Quantized]:
        """The planned weights, fitted to the batches. The model stays as it is."""
        return quantize_weights(model, plan, batches)

    def file_size(self, model: nn.Module) -> int:
        """The bytes that ``save`` would write, in whichever format takes more. No weight is read."""
        tree, sizes = tree_to_save(model), []
        quantized = [key for key, node in tree.items() if stored.is_encoded(node)]
        for each in (registry.ZIP, registry.SAFETENSORS):
            assert each.prepare is not None
            prepared, headers = each.prepare(tree, None, quantized), _Headers()
            prepared.write(_WithoutData(headers))  # type: ignore[arg-type]
            sizes.append(headers.size)
        return max(sizes)

    def margin(self, model: nn.Module) -> int:
        """The bytes to leave unspent, so that the file of ``torch.save`` fits too."""
        with torch.serialization.skip_data():
            torch.save(state := model.state_dict(), headers := _Headers())  # type: ignore[arg-type]
        tensors = sum(len(each.parts()) if isinstance(each, IntxTensor) else 1 for each in state.values())
        return max(0, headers.size + _LONGER_NAME * (tensors + _OTHER_RECORDS) - self.file_size(model))


class _Headers(io.RawIOBase):
    """A file that keeps only its size."""

    size = _at = 0

    def write(self, data: Any) -> int:
        self.seek(len(data), io.SEEK_CUR)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self.size}[whence]
        self.size = max(self.size, self._at)
        return self._at


class _WithoutData(Sink):
    def write_block(self, block: Block) -> int:
        self.file.seek(block.nbytes, io.SEEK_CUR)
        self.checksums.append(0)
        return 0
