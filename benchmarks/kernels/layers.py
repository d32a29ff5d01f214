"""One linear layer, as each contender runs it.

A contender takes a weight and a number of copies. It returns a function that prepares an input and in
turn returns the pass to be timed: that input through every copy, each in memory of its own.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import torchstow as stow

GROUP = 32
Pass = Callable[[], Any]
Runner = Callable[[Tensor], Pass]


def _each(layers: list[Any], dtype: torch.dtype) -> Runner:
    def prepare(x: Tensor) -> Pass:
        x = x.to(dtype)

        def run() -> Tensor:
            for layer in layers:
                y = layer(x)
            return y

        return run

    return prepare


def _module(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def ours(weight: Tensor, copies: int, bits: int = 4, weight_only: bool = False) -> Runner:
    packed = stow.IntxTensor.from_float(weight, stow.IntxConfig(bits, GROUP, weight_only=weight_only))
    return _each([_module(packed.clone()) for _ in range(copies)], torch.float32)


def floats(weight: Tensor, copies: int, dtype: torch.dtype) -> Runner:
    return _each([_module(weight.to(dtype, copy=True)) for _ in range(copies)], dtype)


class _Packed(nn.Module):
    """ATen's ops are called through a module too, as a model would call them."""

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.codes, self.scales = nn.Buffer(codes.clone()), nn.Buffer(scales.clone())


class _Int4(_Packed):
    def forward(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(x, self.codes, GROUP, self.scales)


class _Int8(_Packed):
    def forward(self, x: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(x, self.codes, self.scales)


def _round(weight: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor]:
    """Plain symmetric codes (rows, groups, group) and scales (rows, groups), for the peers' formats."""
    grouped = nn.functional.pad(weight, (0, -weight.shape[1] % group)).unflatten(1, (-1, group))
    scales = grouped.abs().amax(-1) / (2 ** (bits - 1) - 1)
    return (grouped / scales[..., None]).round(), scales


def aten_int4(weight: Tensor, copies: int) -> Runner | None:
    if weight.shape[0] % 16 or weight.shape[1] % GROUP:
        return None
    codes, scales = _round(weight, 4, GROUP)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.flatten(1).int() + 8, 1)
    grid = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).bfloat16()
    return _each([_Int4(packed, grid) for _ in range(copies)], torch.bfloat16)


def aten_int8(weight: Tensor, copies: int) -> Runner | None:
    if weight.shape[1] % 16:  # its vector loop has no tail
        return None
    codes, scales = _round(weight, 8, weight.shape[1])
    arguments = (codes.flatten(1).to(torch.int8), scales.flatten().bfloat16())
    return _each([_Int8(*arguments) for _ in range(copies)], torch.bfloat16)


def torchao(weight: Tensor, copies: int) -> Runner | None:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    if weight.shape[1] % GROUP:
        return None
    layer = _module(weight.clone())
    quantize_(layer, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(GROUP)))  # type: ignore[attr-defined]
    return _each([copy.deepcopy(layer) for _ in range(copies)], torch.float32)


def onnx_runtime(weight: Tensor, copies: int) -> Runner:
    """All copies are nodes of one graph, so ONNX Runtime pays for Python once a pass, not once a layer."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rows, columns = weight.shape
    codes, scales = _round(weight, 4, GROUP)
    unsigned = (codes + 8).to(torch.uint8).numpy()
    packed = unsigned[..., ::2] | unsigned[..., 1::2] << 4
    sizes: dict[str, Any] = {"K": columns, "N": rows, "bits": 4, "block_size": GROUP, "accuracy_level": 4}
    nodes, constants = [], []
    for i in range(copies):
        inputs = ["x", f"codes{i}", f"scales{i}"]
        nodes.append(helper.make_node("MatMulNBits", inputs, [f"y{i}"], domain="com.microsoft", **sizes))
        # Each copy differs, or the runtime could keep one for all. The last is the weight itself.
        shift = copies - 1 - i
        constants.append(numpy_helper.from_array(np.roll(packed, shift), inputs[1]))
        constants.append(numpy_helper.from_array(np.roll(scales.numpy(), shift), inputs[2]))
    value = functools.partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT, shape=None)
    graph = helper.make_graph(
        nodes, "layers", [value("x")], [value(f"y{i}") for i in range(copies)], constants
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # free the cores for the next contender
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda x: lambda: session.run(None, {"x": x.numpy()})[-1]


# Each contender, and the bytes that it keeps per weight.
PEERS: dict[str, tuple[Callable[[Tensor, int], Runner | None], float]] = {
    "fp32": (functools.partial(floats, dtype=torch.float32), 4),
    "bf16": (functools.partial(floats, dtype=torch.bfloat16), 2),
    "ATen int4": (aten_int4, 0.625),
    "ATen int8": (aten_int8, 1),
    "torchao": (torchao, 1),
    "ONNX Runtime": (onnx_runtime, 0.625),
}
PYTORCH = ("fp32", "bf16", "ATen int4", "ATen int8")  # those that are PyTorch's own ops


def width(bits: int, weight_only: bool = False) -> tuple[Callable[[Tensor, int], Runner | None], float]:
    """Our layer at this width, in the form of ``PEERS``."""
    return functools.partial(ours, bits=bits, weight_only=weight_only), (bits + 0.5) / 8
