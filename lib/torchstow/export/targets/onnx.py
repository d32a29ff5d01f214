"""The ``"onnx"`` target: a file for ONNX Runtime, whose ``MatMulNBits`` multiplies by packed weights.

That operator takes 4 or 8 bits, in blocks of a power of two. Other widths go into the next larger one, and a
larger group repeats its scale, so every weight keeps its exact value. Lookups read the same bytes with
standard operators, and a tied weight is stored once. Convolutions and recurrent layers look up all the rows,
which the runtime does once, as it loads the file.
"""

import functools
import logging
import math
import mmap
import re
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from torchstow._torch import export
from torchstow.errors import ExportError
from torchstow.export.checks import NoRuntime, Rounding, Runner
from torchstow.export.lowering import Builder, Weight, restore_rows, rotate_inputs
from torchstow.export.trace import Inputs, Traced, held_tensors
from torchstow.tensors.kinds import identity
from torchstow.text import listing

SUFFIX = ".onnx"
CPU_ONLY = True
ROUNDING = Rounding.TOKENS  # at worst: it rounds in the blocks of the weight

aten = torch.ops.aten
_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128

# An operator that never runs. It marks the place of a MatMulNBits until the graph is translated.
_library = torch.library.Library("torchstow_onnx", "FRAGMENT")
_library.define(
    "product(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, int rows, int columns, int bits, "
    "int block) -> Tensor"
)
torch.library.register_fake(
    "torchstow_onnx::product",
    lambda x, codes, scales, zeros, rows, *sizes: x.new_empty((*x.shape[:-1], rows)),
    lib=_library,
)


def prepare(model: nn.Module) -> None:
    if find_spec("onnxscript") is None:
        raise ExportError("target='onnx' needs onnxscript. Run pip install 'torchstow[onnx]'.")
    tensors = {identity(tensor): (name, tensor) for name, tensor in held_tensors(model)}.values()
    if narrow := [name for name, tensor in tensors if tensor.dtype is torch.bfloat16]:
        raise ExportError(
            f"{listing(narrow, 2)} are bfloat16, for which ONNX Runtime has few CPU kernels. Call "
            "torchstow.to_dtype(model, torch.float32) first. Quantized weights stay as small as they are."
        )


def _bits(weight: Weight) -> int:
    return 4 if weight.tensor.config.bits <= 4 else 8


def _block(weight: Weight) -> int:
    config = weight.tensor.config
    if weight.tensor.flattened:  # only lookups read it, and filters are too short for a large block
        return math.gcd(config.group_size or 0, 32)
    if (block := math.gcd(config.group_size or 0, _LARGEST_BLOCK)) < _SMALLEST_BLOCK:
        raise ExportError(
            f"ONNX Runtime cannot run {weight.name!r} ({config}): its groups are multiples of "
            f"{_SMALLEST_BLOCK}. Quantize the float checkpoint with IntxConfig(bits={config.bits})."
        )
    return block


def _repacked(weight: Weight) -> dict[str, Tensor]:
    """Codes as [outputs, blocks, bytes], and a scale and a zero point for each block."""
    config, bits, block = weight.tensor.config, _bits(weight), _block(weight)
    codes, scales, zeros = weight.tensor.unpack()
    if config.bits == 1 and zeros is None:  # the codes -1 and 0 stand for minus and plus half a scale
        codes, scales = codes * 2 + 1, scales / 2
    blocks = -(-weight.size[1] // block)
    group_of = torch.arange(blocks, device="cpu") * block // (config.group_size or blocks * block)

    def unsigned(values: Tensor) -> Tensor:
        values = values.view(torch.uint8) + (1 << (bits - 1))
        if bits == 8:
            return values
        values = F.pad(values, (0, values.shape[-1] % 2))
        return values[..., 0::2] | values[..., 1::2] << 4

    codes = F.pad(codes, (0, blocks * block - weight.size[1])).unflatten(1, (blocks, block))
    parts = {"codes": unsigned(codes), "scales": scales[:, group_of]}
    if zeros is not None:
        parts["zeros"] = unsigned(zeros[:, group_of])
    return parts


def _stored(add: Builder, weight: Weight) -> tuple[Node, Node, Node | None]:
    parts = functools.cache(lambda: _repacked(weight))

    def constant(name: str) -> Node:
        return add.constant(weight, name, lambda: parts()[name])

    # The file keeps the narrow scales, and the runtime widens them once, as it loads.
    scales = add.cast(constant("scales"), torch.float32)
    return constant("codes"), scales, constant("zeros") if weight.tensor.config.zero_point else None


def linear(add: Builder, weight: Weight, x: Node, bias: Node | None) -> Node:
    operands = rotate_inputs(add, weight, x), *_stored(add, weight)
    y = add(torch.ops.torchstow_onnx.product.default, *operands, *weight.size, _bits(weight), _block(weight))
    if bias is not None:
        y = add(aten.add.Tensor, y, add.cast(bias, torch.float32))
    return add.cast(y, x.meta["val"].dtype)


def embedding(add: Builder, weight: Weight, indices: Node) -> Node:
    def rows(table: Node) -> Node:
        return add(aten.index.Tensor, table, [indices])

    def unpacked(table: Node) -> Node:
        values = add.cast(rows(table), torch.float32)
        if _bits(weight) == 8:
            return values
        high = add(aten.floor.default, add(aten.mul.Tensor, values, 1 / 16))
        low = add(aten.sub.Tensor, values, add(aten.mul.Tensor, high, 16.0))
        return add(aten.flatten.using_ints, add(aten.stack.default, [low, high], -1), -2)

    codes, scales, zeros = _stored(add, weight)
    zero: Node | float = 2.0 ** (_bits(weight) - 1)
    if zeros is not None:
        each = add(aten.slice.Tensor, unpacked(zeros), -1, 0, scales.meta["val"].shape[1])
        zero = add(aten.unsqueeze.default, each, -1)
    steps = add(aten.sub.Tensor, unpacked(codes), zero)
    values = add(aten.mul.Tensor, steps, add(aten.unsqueeze.default, rows(scales), -1))
    values = add(aten.slice.Tensor, add(aten.flatten.using_ints, values, -2), -1, 0, weight.size[1])
    return restore_rows(add, weight, values)


def convolution(add: Builder, weight: Weight, call: Node) -> None:
    """ONNX's integer convolutions take no groups, and would round the inputs, which eager doesn't."""


def _output_names(traced: Traced) -> list[str] | None:
    """The keys, if the model returns a dict of tensors."""
    spec = traced.program.call_spec.out_spec
    outputs = export.unflatten(list(range(spec.num_leaves)), spec)
    named = isinstance(outputs, dict) and all(type(k) is str and type(v) is int for k, v in outputs.items())
    return list(outputs) if named and outputs.keys().isdisjoint(n.name for n in traced.inputs()) else None


@contextmanager
def _errors_only(logger: logging.Logger) -> Iterator[None]:
    """The exporter warns of each torchvision operator that it can't offer, whatever the model."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def new_weights_name(target: Path) -> str:
    """A free name for the weights of a large model. The old model needs its own until it is replaced."""
    usual = f"{target.name}.data"
    return f"{target.name}.{secrets.token_hex(4)}.data" if target.with_name(usual).exists() else usual


def weights_files(path: Path) -> list[Path]:
    """The files that we wrote beside the model at ``path``, and that it reads."""
    ours = re.compile(re.escape(path.name) + r"(\.[0-9a-f]{8})?\.data")
    if not (path.is_file() and path.stat().st_size):
        return []
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as model:
        beside = (entry for entry in path.parent.iterdir() if ours.fullmatch(entry.name))
        return [entry for entry in beside if model.find(entry.name.encode()) >= 0]


def write(traced: Traced, path: Path, weights_name: str | None = None) -> list[str]:
    """If the weights don't fit in one file with the graph, they go beside it, under ``weights_name``."""
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass

    from torchstow.export.targets import onnx_product

    table = {torch.ops.torchstow_onnx.product.default: onnx_product.product}
    options = {"custom_translation_table": table, "output_names": _output_names(traced)}
    quiet = _errors_only(logging.getLogger("torch.onnx"))
    with warnings.catch_warnings(), quiet, export.recurrent_layers_as_loops():
        warnings.simplefilter("ignore", FutureWarning)  # the exporter's own use of PyTorch
        program: Any = torch.onnx.export(traced.program, verbose=False, **options)  # type: ignore[arg-type]
    ClearMetadataAndDocStringPass()(program.model)  # they quote the model's source
    DeduplicateHashedInitializersPass()(program.model)  # each layer has got a copy of the Hadamard matrix
    nbytes = sum(value.const_value.nbytes for value in program.model.graph.initializers.values())
    beside = (weights_name or f"{path.name}.data") if nbytes > _LARGEST_FILE else None
    onnx_ir.save(program.model, path, format="protobuf", external_data=beside)
    notes = []
    if beside:
        notes.append(f"One ONNX file holds 2 GiB, so the weights are in {beside!r}. Keep the two together.")
    if unpacked := [weight.name for weight in traced.weights if "layer" in weight.uses]:
        notes.append(
            f"The file holds {listing(unpacked, 2)} as integers. ONNX Runtime computes with them in float."
        )
    if widened := [w.name for w in traced.weights if w.uses and w.tensor.config.bits != _bits(w)]:
        notes.append(
            f"ONNX Runtime multiplies by 4 or 8 bits, so {listing(widened, 2)} are stored in the next larger "
            "of those. Their values are the same."
        )
    return notes


def load(path: Path) -> Runner:
    if find_spec("onnxruntime") is None:
        raise NoRuntime("onnxruntime")
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def run(inputs: Inputs) -> list[Any]:
        values = [leaf.numpy() for leaf in inputs.leaves() if isinstance(leaf, Tensor)]
        return session.run(None, {each.name: v for each, v in zip(session.get_inputs(), values, strict=True)})

    return run
