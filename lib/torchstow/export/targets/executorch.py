"""The ``"executorch"`` target: a ``.pte`` whose quantized layers run in XNNPACK.

It needs the XNNPACK backend and the portable kernels, and no code of ours or of any other library.
"""

import functools
import importlib
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from torchstow._torch import export
from torchstow.errors import ExportError
from torchstow.export.checks import Runner
from torchstow.export.lowering import Builder, Weight, restore_rows, rotate_inputs
from torchstow.export.trace import Inputs, Traced
from torchstow.quant import rounding
from torchstow.text import human, listing

SUFFIX = ".pte"
CPU_ONLY = True

aten = torch.ops.aten
_RESHAPES = {"view_copy", "unsqueeze_copy"}
_PRODUCTS = {"linear", "addmm", "mm", "bmm", "_softmax"}
_TINY = torch.finfo(torch.float32).smallest_normal


def prepare(model: nn.Module) -> None:
    try:
        for module in ("exir", "backends.xnnpack.partition.xnnpack_partitioner", "runtime"):
            importlib.import_module(f"executorch.{module}")
    except (ImportError, OSError) as error:
        raise ExportError(
            f"target='executorch' needs ExecuTorch, which could not be imported ({error}). Run "
            f"pip install 'torchstow[executorch]'. Each of its releases works with one release of torch; "
            f"this is {torch.__version__}."
        ) from error


def _objection(weight: Weight) -> str | None:
    """Why XNNPACK would refuse this weight or compute it wrongly."""
    tensor, config = weight.tensor, weight.tensor.config
    if config.bits not in (4, 8):
        return "it has kernels for 4 and 8 bits only"
    if config.group_size and config.bits == 8:
        return "it takes 8 bits only per channel"
    if config.group_size and config.group_size % 32:
        return "its group sizes are multiples of 32"
    if tensor.zeros is not None and tensor.zeros.any():
        return "it would drop the zero points without a word"
    if (tensor.scales < 0).any():
        return "it would compute wrongly with negative scales"
    if config.group_size and (tensor.scales.bfloat16() != tensor.scales).any():
        return "it would round the float32 scales of groups to bfloat16"
    return None


def _refusal(weight: Weight, reason: str) -> ExportError:
    config = weight.tensor.config
    if config.bits > 4 or config.group_size is None:
        arguments = f"bits={8 if config.bits > 4 else 4}, group_size=None"
    else:
        arguments = (
            "" if config.group_size % 32 or config.group_size == 32 else f"group_size={config.group_size}"
        )
    return ExportError(
        f"XNNPACK cannot run {weight.name!r} ({config}): {reason}. Quantize the float checkpoint with "
        f"IntxConfig.for_executorch({arguments})."
    )


def _width(weight: Weight) -> int:
    """The inputs, filled up to whole groups and whole bytes."""
    step = weight.tensor.config.group_size or 2
    return -(-weight.size[1] // step) * step


def _for_xnnpack(weight: Weight) -> dict[str, Tensor]:
    if reason := _objection(weight):
        raise _refusal(weight, reason)
    codes, scales, _ = weight.tensor.unpack()
    codes = F.pad(codes, (0, _width(weight) - codes.shape[1]))
    # A group of zeros has a scale of zero, which ExecuTorch refuses. Zero codes say the same.
    vanishing = scales < _TINY
    codes = codes.unflatten(1, (scales.shape[1], -1)).masked_fill(vanishing[..., None], 0).flatten(1)
    scales = scales.float().masked_fill(vanishing, 1.0)
    scales = scales if weight.tensor.config.group_size else scales[:, 0]
    return {"codes": codes, "scales": scales, "zeros": torch.zeros_like(scales, dtype=torch.int8)}


def linear(add: Builder, weight: Weight, x: Node, bias: Node | None) -> Node:
    """The quantize and dequantize pattern that XNNPACK's partitioner turns into one integer product."""
    ops, config, dtype = torch.ops.quantized_decomposed, weight.tensor.config, x.meta["val"].dtype
    parts = functools.cache(lambda: _for_xnnpack(weight))
    stored = [
        add.constant(weight, name, lambda name=name: parts()[name])  # type: ignore[misc]
        for name in ("codes", "scales", "zeros")
    ]
    x = rotate_inputs(add, weight, x)
    if extra := _width(weight) - weight.size[1]:  # a token's range always includes 0, so this is exact
        x = add(aten.constant_pad_nd.default, x, [0, extra], 0.0)
    grid = (*add.items(add(ops.choose_qparams_per_token_asymmetric.default, x, torch.int8)), -128, 127)
    x = add(ops.quantize_per_token.default, x, *grid, torch.int8)
    x = add(ops.dequantize_per_token.default, x, *grid, torch.int8, torch.float32)
    codes = (*rounding.code_range(config.bits), torch.int8)
    if config.group_size:
        matrix = add(
            ops.dequantize_per_channel_group.default, *stored, *codes, config.group_size, torch.float32
        )
    else:
        matrix = add(ops.dequantize_per_channel.default, *stored, 0, *codes)
    if bias is None:
        return add.cast(add(aten.linear.default, x, matrix), dtype)
    if (
        bias.op == "placeholder"
        and isinstance(bias.meta["val"], torch.nn.Parameter)
        and bias.meta["val"].dtype == torch.float32
    ):
        return add.cast(add(aten.linear.default, x, matrix, bias), dtype)
    product = add(aten.linear.default, x, matrix)  # XNNPACK fuses only a constant float32 bias
    return add.cast(add(aten.add.Tensor, product, add.cast(bias, torch.float32)), dtype)


def embedding(add: Builder, weight: Weight, indices: Node) -> Node:
    """Look up packed rows, then unpack only those. Any config works, as XNNPACK's rules don't apply."""
    config, width = weight.tensor.config, _width(weight)
    unpacked = functools.cache(weight.tensor.unpack)
    offset = 1 << (config.bits - 1)

    def table() -> Tensor:
        codes = F.pad(unpacked()[0].view(torch.uint8) + offset, (0, width - weight.size[1]))
        # The first half of a row goes in the low four bits of its bytes, and the second in the high.
        return codes if config.bits > 4 else codes[:, : width // 2] | codes[:, width // 2 :] << 4

    def rows(name: str, make: Any) -> Node:
        found = add(aten.embedding.default, add.constant(weight, f"row_{name}", make), indices)
        return add.cast(found, torch.float32)

    codes = rows("codes", table)
    if config.bits <= 4:
        high = add(aten.floor.default, add(aten.mul.Scalar, codes, 1 / 16))
        codes = add(
            aten.cat.default, [add(aten.sub.Tensor, codes, add(aten.mul.Scalar, high, 16.0)), high], -1
        )
    codes = add(aten.unflatten.int, codes, -1, [-1, config.group_size or width])
    if config.zero_point:
        codes = add(
            aten.sub.Tensor, codes, add(aten.unsqueeze.default, rows("zeros", lambda: unpacked()[2]), -1)
        )
    codes = add(
        aten.sub.Scalar, codes, offset + (0.0 if config.zero_point else rounding.implied_zero(config.bits))
    )
    scales = add(aten.unsqueeze.default, rows("scales", lambda: unpacked()[1]), -1)
    values = add(aten.flatten.using_ints, add(aten.mul.Tensor, codes, scales), -2)
    values = values if width == weight.size[1] else add(aten.slice.Tensor, values, -1, 0, weight.size[1])
    return restore_rows(add, weight, values)


def write(traced: Traced, path: Path) -> list[str]:
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    _check_bounds(traced)
    lowered = to_edge_transform_and_lower(
        traced.program,
        partitioner=[_partitioner(traced)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    nodes = lowered.exported_program().graph.nodes
    if stranded := {str(node.target) for node in nodes if "quantized_decomposed" in str(node.target)}:
        raise ExportError(
            f"XNNPACK did not take every quantized layer, and left {listing(sorted(stranded), 1)}. "
            f"Leave unusual layers in float, or use target='aoti'."
        )
    # Otherwise a buffer that the model writes into starts out as whatever was in memory.
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
    with open(path, "wb") as file:
        lowered.to_executorch(config).write_to_file(file)
    return [
        f"{weight.name!r} is stored twice, packed both times ({human(weight.tensor.nbytes)} more), because "
        f"ExecuTorch cannot look up rows in XNNPACK's copy."
        for weight in traced.weights
        if "linear" in weight.uses and len(weight.uses) > 1
    ]


def _partitioner(traced: Traced) -> Any:
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    configs = {config: config.target_name.partition(".")[0] for config in ALL_PARTITIONER_CONFIGS}
    if any(str(node.target).startswith("aten.conv") for node in traced.program.graph.nodes):
        # Convolutions change layout at every border, so they want long delegated runs. Reshapes are left
        # out: XNNPACK takes them, and then fails on those with two dynamic dimensions.
        return XnnpackPartitioner([config for config, op in configs.items() if op not in _RESHAPES])
    # A transformer's time is in its products. Delegating the rest too only makes many more, tiny, graphs.
    return XnnpackPartitioner([config for config, op in configs.items() if op in _PRODUCTS], per_op_mode=True)


def _check_bounds(traced: Traced) -> None:
    for node in traced.inputs():
        for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if export.upper_bound(size) == math.inf:
                raise ExportError(
                    f"ExecuTorch plans its memory ahead, and dimension {dim} of {node.name!r} has no upper "
                    f"bound. Give it one, as in torch.export.Dim('length', max=512)."
                )


def load(path: Path) -> Runner:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)

    def run(inputs: Inputs) -> list[Any]:
        return list(program.load_method("forward").execute(inputs.leaves()))

    return run
