"""Rewriting a float graph so that it computes on packed weights, in whatever form a target wants them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from torchstow._torch import export
from torchstow.quant import rotation
from torchstow.quant.config import COMPUTE_DTYPES
from torchstow.quant.tensor import IntxTensor, matrix_shape

aten = torch.ops.aten

TRANSPOSED_CONVOLUTIONS = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, *TRANSPOSED_CONVOLUTIONS)
#: In eager too, these compute with an unpacked weight.
_FLOAT_LAYERS = (*_CONVOLUTIONS, aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)


@dataclass(eq=False)
class Weight:
    """A quantized weight of the model, however many layers share it."""

    name: str
    tensor: IntxTensor
    #: How it is read. Packed, by a ``"linear"``, an ``"embedding"`` or a ``"convolution"``; or unpacked, by a
    #: convolution or a recurrent ``"layer"``, or by any other operator on a ``"float"``.
    uses: set[str] = field(default_factory=set)

    @property
    def size(self) -> tuple[int, int]:
        """Outputs and inputs."""
        rows, columns = matrix_shape(self.tensor.shape, self.tensor.transposed, self.tensor.flattened)
        return rows, columns


#: ``constant(weight, part, make)`` is the graph input for a tensor, which is made once per weight and part.
#: It has no weight if all of them share it.
Constant = Callable[[Weight | None, str, Callable[[], Tensor]], Node]


class Builder:
    """Adds operators to a graph in front of one node, and gives each its traced value."""

    def __init__(self, before: Node, like: Node, constant: Constant) -> None:
        self._before, self._fake_mode = before, like.meta["val"].fake_mode
        self.constant = constant

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        graph, meta = self._before.graph, self._before.meta
        with graph.inserting_before(self._before):
            node = graph.call_function(op, args, kwargs)
        node.meta.update({key: meta[key] for key in ("nn_module_stack", "torch_fn") if key in meta})
        with self._fake_mode, export.symbolic_sizes():
            node.meta["val"] = op(*map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if node.meta["val"].dtype == dtype else self(export.TO_COPY, node, dtype=dtype)

    def items(self, node: Node) -> list[Node]:
        return [self(operator.getitem, node, i) for i in range(len(node.meta["val"]))]


class Lowering(Protocol):
    """What a target computes from a quantized weight."""

    def linear(self, add: Builder, weight: Weight, x: Node, bias: Node | None) -> Node:
        """``x``, rounded to int8, times the weight, plus a bias per output; in ``x``'s dtype."""

    def embedding(self, add: Builder, weight: Weight, indices: Node) -> Node:
        """Rows of the weight, in float32."""

    def convolution(self, add: Builder, weight: Weight, call: Node) -> Node | None:
        """What a convolution's call gives, from integers. With None, it gets the weight's rows as floats."""


def rewrite(node: Node, weight: Weight, transposed: bool, lowering: Lowering, constant: Constant) -> None:
    """Leave ``node``, a float stand-in for ``weight``, without users. This mirrors ``IntxTensor``."""
    for user in list(node.users):
        add = Builder(user, node, constant)
        if user.target is export.ASSERT_METADATA:
            pass
        elif weight.tensor.flattened:
            convolves = _calls(user, _CONVOLUTIONS) and user.args[1] is node
            if not convolves or (result := lowering.convolution(add, weight, user)) is None:
                continue
            weight.uses.add("convolution")
            user.replace_all_uses_with(result)
        elif (flips := _view_flips(user, node)) is not None:
            rewrite(user, weight, transposed != flips, lowering, constant)
        elif user.target is aten.embedding.default and not transposed:
            weight.uses.add("embedding")
            rows = lowering.embedding(add, weight, _node(user.args[1]))
            user.replace_all_uses_with(add.cast(rows, user.meta["val"].dtype))
        elif not weight.tensor.config.weight_only and (operands := _product_operands(user, node, transposed)):
            weight.uses.add("linear")
            user.replace_all_uses_with(_linear(add, weight, *operands, lowering))
        else:
            continue
        user.graph.erase_node(user)
    if node.users:
        weight.uses.add("layer" if all(_calls(user, _FLOAT_LAYERS) for user in node.users) else "float")
        add = Builder(min(node.users), node, constant)
        node.replace_all_uses_with(_unpacked(add, weight, node, transposed, lowering))


def unpack_stack(node: Node, weight: Weight, lowering: Lowering, constant: Constant) -> None:
    """The same for a stack. Which of its matrices run depends on the data, so all of them are unpacked."""
    if node.users:
        add = Builder(min(node.users), node, constant)
        matrices = (Weight(f"{weight.name}_{i}", each) for i, each in enumerate(weight.tensor.matrices()))
        floats = [_unpacked(add, each, node, weight.tensor.transposed, lowering) for each in matrices]
        weight.uses.add("float")
        node.replace_all_uses_with(add(aten.stack.default, floats))


def _unpacked(add: Builder, weight: Weight, like: Node, transposed: bool, lowering: Lowering) -> Node:
    everything = add(aten.arange.default, weight.size[0], device=like.meta["val"].device)
    matrix = add.cast(lowering.embedding(add, weight, everything), like.meta["val"].dtype)
    if weight.tensor.flattened:
        return add(aten.reshape.default, matrix, list(weight.tensor.shape))
    return add(aten.t.default, matrix) if transposed else matrix


def rotate_inputs(add: Builder, weight: Weight, x: Node) -> Node:
    """For a target without our kernels: float32 inputs, scaled and rotated if the weight is."""
    x = add.cast(x, torch.float32)
    if (scales := weight.tensor.input_scales) is None:
        return x
    return _hadamard(
        add, weight, add(aten.mul.Tensor, x, add.constant(weight, "input_scales", scales.detach))
    )


def restore_rows(add: Builder, weight: Weight, rows: Node) -> Node:
    """For the same targets: looked-up rows, turned back if the weight is rotated."""
    if (scales := weight.tensor.input_scales) is None:
        return rows
    rows = _hadamard(add, weight, rows)
    return add(aten.mul.Tensor, rows, add.constant(weight, "input_scales", scales.detach))


def _hadamard(add: Builder, weight: Weight, x: Node) -> Node:
    """Each run of equal blocks is one product with a small symmetric matrix, which all weights share."""
    mixed, start = [], 0
    for length, size in rotation.runs(weight.size[1]):
        whole = length == weight.size[1]
        run = x if whole else add(aten.slice.Tensor, x, -1, start, start + length)
        identity = torch.eye(size, dtype=torch.float32, device="cpu")
        matrix = add.constant(None, f"hadamard_{size}", partial(rotation.hadamard, identity))
        blocks = add(aten.linear.default, add(aten.unflatten.int, run, -1, [length // size, size]), matrix)
        mixed.append(add(aten.flatten.using_ints, blocks, -2))
        start += length
    return mixed[0] if len(mixed) == 1 else add(aten.cat.default, mixed, -1)


def _calls(node: Node, operators: tuple[Any, ...]) -> bool:
    return getattr(node.target, "overloadpacket", None) in operators


def _node(argument: Any) -> Node:
    assert isinstance(argument, Node)
    return argument


def _linear(add: Builder, weight: Weight, x: Node, bias: Node | None, lowering: Lowering) -> Node:
    if bias is None or tuple(bias.meta["val"].shape) == weight.size[:1]:
        return lowering.linear(add, weight, x, bias)
    return add(aten.add.Tensor, lowering.linear(add, weight, x, None), bias)


def _view_flips(user: Node, node: Node) -> bool | None:
    """If ``user`` is still the whole weight, whether it is transposed; otherwise None."""
    op = user.target
    args: tuple[Any, ...] = user.args
    if not args or args[0] is not node:
        return None
    if op in (aten.t.default, aten.numpy_T.default, aten.mT.default):
        return True
    if op is aten.transpose.int:
        return args[1] % 2 != args[2] % 2
    if op is aten.permute.default:
        return args[1][0] % 2 == 1
    same = (aten.detach, aten.alias, aten.clone, aten.to, aten.type_as)
    if _calls(user, same) and user.meta["val"].dtype in COMPUTE_DTYPES:
        return False
    return None


def _product_operands(user: Node, node: Node, transposed: bool) -> tuple[Node, Node | None] | None:
    """If ``user`` multiplies activations by the weight, those and the bias."""
    op, args = user.target, user.args
    if op is aten.linear.default and not transposed:
        x, matrix, bias = (*args, user.kwargs.get("bias"))[:3]
    elif op in (aten.matmul.default, aten.mm.default) and transposed:
        x, matrix, bias = *args, None
    elif op is aten.addmm.default and transposed and not user.kwargs:
        bias, x, matrix = args
    else:
        return None
    if matrix is not node or node in (x, bias):
        return None
    return _node(x), None if bias is None else _node(bias)
