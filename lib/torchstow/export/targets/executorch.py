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
from torchstow.export.checks import Rounding, Runner
from torchstow.export.lowering import TRANSPOSED_CONVOLUTIONS, Builder, Weight, restore_rows, rotate_inputs
from torchstow.export.trace import Inputs, Traced
from torchstow.quant import rounding
from torchstow.text import human, listing

SUFFIX = ".pte"
CPU_ONLY = True
ROUNDING = Rounding.TOKENS_AND_IMAGES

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
    if tensor.flattened and (config.bits != 8 or config.group_size or config.rotate):
        return "its convolutions take 8 bits per channel, without rotation"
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
    if config.bits > 4 or weight.tensor.flattened:
        arguments = "bits=8, group_size=None"
    elif config.group_size is None:
        arguments = "bits=4, group_size=None"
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
    if bias is None or _fuses(bias):
        return add.cast(add(aten.linear.default, x, matrix, bias), dtype)
    product = add(aten.linear.default, x, matrix)
    return add.cast(add(aten.add.Tensor, product, add.cast(bias, torch.float32)), dtype)


def _fuses(bias: Node) -> bool:
    """XNNPACK takes only a constant float32 bias."""
    value = bias.meta["val"]
    return bias.op == "placeholder" and isinstance(value, nn.Parameter) and value.dtype == torch.float32


def convolution(add: Builder, weight: Weight, call: Any) -> Node | None:
    """XNNPACK's integer convolution, which rounds each image to int8. It has none in 3-D, or depthwise."""
    options = dict(call.normalized_arguments(nn.Module(), normalize_to_only_use_kwargs=True).kwargs)
    x, _, bias, groups = map(options.pop, ("input", "weight", "bias", "groups"))
    transposed, dims = call.target.overloadpacket in TRANSPOSED_CONVOLUTIONS, weight.tensor.ndim - 2
    if dims > 2 or weight.tensor.shape[0 if transposed else 1] == 1 or (transposed and groups > 1):
        return None

    # It also wants a batch, and takes a signal only as an image of height 1.
    new_axes = [0] * (x.meta["val"].ndim == dims + 1) + [2] * (dims == 1)
    for axis in new_axes:
        x = add(aten.unsqueeze.default, x, axis)
    for name, sizes in options.items():
        if dims == 1 and not isinstance(sizes, str):
            options[name] = [0 if "padding" in name else 1, *sizes]
    op = aten.conv2d.padding if isinstance(options["padding"], str) else aten.conv2d.default
    op = aten.conv_transpose2d.input if transposed else op

    fused = bias if bias is not None and _fuses(bias) else None
    y = add(op, *_as_integers(add, weight, x, transposed), fused, groups=groups, **options)
    if bias is not fused:
        y = add(aten.add.Tensor, y, add(aten.reshape.default, add.cast(bias, torch.float32), [-1, 1, 1]))
    for axis in reversed(new_axes):
        y = add(aten.squeeze.dim, y, axis)
    return add.cast(y, call.meta["val"].dtype)


def _as_integers(add: Builder, weight: Weight, x: Node, transposed: bool) -> tuple[Node, Node]:
    """A 2-D convolution's input and filters, in the pattern that XNNPACK's partitioner looks for."""
    ops, int8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
    parts, shape, axis = _for_xnnpack(weight), weight.tensor.shape, int(transposed)
    codes, scales = parts["codes"][:, : weight.size[1]], parts["scales"]
    x = add.cast(x, torch.float32)
    if transposed:  # each of its rows belongs to an input, so that input takes the row's scale
        gains, scales = scales * codes.any(1), scales.new_ones(shape[1])
        x = add(aten.mul.Tensor, x, add.constant(weight, "gains", lambda: gains[:, None, None]))
    stored = (
        add.constant(weight, "filters", lambda: codes.reshape(*shape[:2], -1, shape[-1])),
        add.constant(weight, f"scales_{axis}", lambda: scales),
        add.constant(weight, f"zeros_{axis}", lambda: codes.new_zeros(shape[axis])),
    )
    grid = add.items(add(ops.choose_qparams.tensor, x, -128, 127, _TINY, torch.int8))
    x = add(
        ops.dequantize_per_tensor.tensor, add(ops.quantize_per_tensor.tensor, x, *grid, *int8), *grid, *int8
    )
    return x, add(ops.dequantize_per_channel.default, *stored, axis, *int8)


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
        partitioner=_partitioners(traced),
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
    notes = [
        f"{weight.name!r} is stored twice, packed both times ({human(weight.tensor.nbytes)} more), because "
        f"ExecuTorch cannot look up rows in XNNPACK's copy."
        for weight in traced.weights
        if "linear" in weight.uses and len(weight.uses) > 1
    ]
    if unpacked := [weight.name for weight in traced.weights if "layer" in weight.uses]:
        notes.append(
            f"XNNPACK has no integer kernel for {listing(unpacked, 2)}, so each call unpacks them and runs "
            "outside it, which is slow. For speed, leave them in float."
        )
    return notes


def _partitioners(traced: Traced) -> list[Any]:
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
    from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    configs = {config: config.target_name.partition(".")[0] for config in ALL_PARTITIONER_CONFIGS}
    if not any(str(node.target).startswith("aten.conv") for node in traced.program.graph.nodes):
        # A transformer's time is in its products. Delegating the rest too only makes many more, tiny, graphs.
        return [XnnpackPartitioner([c for c, op in configs.items() if op in _PRODUCTS], per_op_mode=True)]
    # Convolutions change layout at every border, so they want long delegated runs. Reshapes are left out:
    # XNNPACK takes them, and then fails on those with two dynamic dimensions.
    rest = {config: op for config, op in configs.items() if op not in _RESHAPES}
    if not any("convolution" in weight.uses for weight in traced.weights):
        return [XnnpackPartitioner(list(rest))]
    # But each integer layer goes alone: in a longer run, ExecuTorch changes the layout of the wrong tensor.
    # That parts a batch norm from its convolution, and ExecuTorch fails to delegate one by itself.
    layers = [config for config, op in configs.items() if op in ("convolution", "linear")]
    return [
        XnnpackPartitioner(layers, ConfigPrecisionType.DYNAMIC_QUANT, per_op_mode=True),
        XnnpackPartitioner([config for config, op in rest.items() if "batch_norm" not in op]),
    ]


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
