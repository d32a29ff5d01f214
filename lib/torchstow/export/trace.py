"""From a model to an exported program that holds plain tensors only.

The model is traced with a float stand-in for each quantized weight. Then whatever reads a stand-in is
rewritten to read the packed tensors, and the stand-in is removed. No tensor subclass ever meets the tracer.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from torchstow._torch import export
from torchstow.errors import ExportError
from torchstow.export.lowering import Constant, Lowering, Weight, rewrite, unpack_stack
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors.compact import compact
from torchstow.text import listing


class Inputs(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[Any]:
        return export.leaves(tuple(self))

    def with_leaves(self, leaves: list[Any]) -> "Inputs":
        return Inputs(*export.unflatten(leaves, export.flatten(tuple(self))[1]))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return self.with_leaves([function(x) if isinstance(x, Tensor) else x for x in self.leaves()])

    def fresh(self) -> "Inputs":
        """A copy that a model may write into. No tensor in it is a view, or another argument too."""
        return self.map(lambda x: x.detach().clone(memory_format=torch.contiguous_format))

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(leaf.shape) for leaf in self.leaves() if isinstance(leaf, Tensor))


def resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The tensor cut or repeated to a shape. Repeating its own values keeps tokens inside the vocabulary."""
    for dim, size in enumerate(shape):
        if size != tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return tensor


def shapes_by_argument(model: nn.Module, inputs: Inputs, dynamic_shapes: Any) -> Any:
    """``dynamic_shapes`` as the tracer takes them. A bare dict from axis to ``Dim`` is for every tensor."""
    if (
        isinstance(dynamic_shapes, dict)
        and dynamic_shapes
        and all(type(key) is int for key in dynamic_shapes)
    ):
        dims, dynamic_shapes = dynamic_shapes, torch.export.ShapesCollection()
        tensors = [leaf for leaf in inputs.leaves() if isinstance(leaf, Tensor)]
        if absent := [axis for axis in dims if not any(0 <= axis < x.ndim for x in tensors)]:
            raise ValueError(f"dynamic_shapes names axis {absent[0]}, which no input has. Count from 0.")
        for x in tensors:
            dynamic_shapes[x] = {axis: dim for axis, dim in dims.items() if axis < x.ndim}
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows these tensors, and not copies
        return dynamic_shapes.dynamic_shapes(export.uncompiled(model), *inputs)
    return dynamic_shapes


def without_sizes_of_one(model: nn.Module, inputs: Inputs, dynamic_shapes: Any) -> Inputs:
    """The example with each dynamic size of 1 doubled. The tracer takes a size of 1 to be fixed."""
    if not isinstance(dynamic_shapes, dict | tuple | list):
        return inputs
    dims = export.dynamic_dims(model, *inputs, dynamic_shapes)

    def widened(tensor: Tensor) -> Tensor:
        shape = list(tensor.shape)
        for axis, dim in dims.get(id(tensor), {}).items():
            size_at = getattr(dim, "fn", lambda n: n)  # a Dim such as ``n + 1`` follows its root
            if 0 <= axis < len(shape) and shape[axis] == size_at(1):
                shape[axis] = size_at(2)
        return resized(tensor, shape)

    return inputs.map(widened)


def held_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, under each of their names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}".lstrip("."), value


def check_tensors(model: nn.Module) -> None:
    """Refuse tensors that no artifact can hold as plain data."""
    tensors = dict(held_tensors(model))
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ExportError(f"{listing(empty)} are on the meta device, and have no values. Load the weights.")
    known = (Tensor, nn.Parameter, IntxTensor)
    if odd := {name: type(tensor) for name, tensor in tensors.items() if type(tensor) not in known}:
        kinds = listing(sorted({kind.__name__ for kind in odd.values()}))
        raise ExportError(
            f"{listing(odd)} are of the tensor subclass {kinds}, which an artifact could hold only as a "
            f"pickled class. Export a model of float or IntxTensor weights: load_model reads torchao's."
        )


def twin(model: nn.Module, stand_ins: Mapping[int, Tensor] | None = None) -> nn.Module:
    """A frozen copy in eval mode. It shares the parameters' memory, and has buffers of its own.

    With ``stand_ins`` (by the id of the tensor that each replaces) it is to be saved, and is compact too.
    """
    memo: dict[int, Any] = {}
    for _, tensor in held_tensors(model):
        if isinstance(tensor, IntxTensor):
            memo[id(tensor)] = tensor if stand_ins is None else stand_ins[id(tensor)]
    plain = {id(tensor): tensor for _, tensor in held_tensors(model) if id(tensor) not in memo}
    data = {key: tensor.detach() for key, tensor in plain.items()}
    for key, values in (data if stand_ins is None else compact(data)).items():
        is_parameter = isinstance(plain[key], nn.Parameter)
        memo[key] = nn.Parameter(values, requires_grad=False) if is_parameter else values.clone()
    return _copy(model, memo).eval()


def plain_copy(model: nn.Module, *, on_cpu: bool) -> nn.Module:
    """The model without ``torch.compile`` anywhere in it. It shares the tensors that needn't move."""
    memo: dict[int, Any] = {}
    for _, tensor in held_tensors(model):
        if id(tensor) not in memo:
            moved = tensor.detach().cpu() if on_cpu and tensor.device.type != "cpu" else tensor
            is_new_parameter = moved is not tensor and isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(moved, requires_grad=False) if is_new_parameter else moved
    result = export.uncompiled(_copy(model, memo))
    for module in list(result.modules()):
        if export.uncompiled(module) is not module:
            continue
        for name, child in module.named_children():
            setattr(module, name, export.uncompiled(child))
        # After ``model.forward = torch.compile(model.forward)``, a copy would still call the original.
        for name, value in list(vars(module).items()):
            if not isinstance(value, nn.Module) and (inner := export.uncompiled(value)) is not value:
                vars(module)[name] = copy.deepcopy(inner, memo)
    return result


def _copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise ExportError(
            f"Export works on a copy of the model, and copy.deepcopy failed: {error}. "
            f"Remove the attribute that cannot be copied, or give its class a __deepcopy__."
        ) from error


def plain_outputs(output: Any, left_out: list[str], name: str = "output") -> Any:
    """``output`` in dicts, tuples and lists alone, so that loading an artifact needs no class of the model's.

    Objects that are no container, such as a key-value cache, are named in ``left_out``.
    """

    def keeps(value: Any) -> bool:
        plain = Tensor | Mapping | tuple | list | int | float | torch.SymInt | torch.SymFloat | torch.SymBool
        return value is None or isinstance(value, plain) or dataclasses.is_dataclass(value)

    if not keeps(output):
        left_out.append(f"{name} ({type(output).__name__})")
        return None
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, Mapping):
        items = {key: plain_outputs(value, left_out, f"{name}[{key!r}]") for key, value in output.items()}
        return {key: value for key, value in items.items() if keeps(output[key])}
    if isinstance(output, tuple | list):
        values = [plain_outputs(value, left_out, f"{name}[{i}]") for i, value in enumerate(output)]
        return tuple(values) if isinstance(output, tuple) else values
    return output


@dataclass
class Traced:
    """A program, and the quantized weights that went into it."""

    program: ExportedProgram
    weights: list[Weight]
    as_floats: list[str]  # the names of weights whose codes are too wide for any runtime

    def inputs(self) -> list[Node]:
        """The graph's nodes for what the caller passes."""
        return [node for node, spec in _placeholders(self.program) if spec.kind is InputKind.USER_INPUT]


def trace(model: nn.Module, inputs: Inputs, dynamic_shapes: Any, lowering: Lowering) -> Traced:
    """Export ``model`` with its quantized weights in the form that ``lowering`` gives them."""
    weights: dict[int, Weight] = {}
    stand_ins: dict[int, Tensor] = {}
    as_floats = []
    for name, tensor in held_tensors(model):
        if not isinstance(tensor, IntxTensor) or id(tensor) in stand_ins:
            continue
        if tensor.config.is_wide:
            as_floats.append(name)
            plain = tensor.dequantize()
        else:
            weights[id(tensor)] = Weight(name, tensor)
            plain = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
            plain.untyped_storage().resize_(0)  # it is never read
        stand_ins[id(tensor)] = nn.Parameter(plain, False) if isinstance(tensor, nn.Parameter) else plain
    copy = twin(model, stand_ins)
    copy.register_forward_hook(lambda module, args, output: plain_outputs(output, []))
    with nullcontext() if dynamic_shapes is None else export.recurrent_layers_as_loops():
        program = torch.export.export(copy, *inputs.fresh(), dynamic_shapes=dynamic_shapes, strict=False)

    by_storage = {stand_ins[key].untyped_storage(): weight for key, weight in weights.items()}
    constant = _constants(program)
    for node, spec in _placeholders(program):
        table = program.state_dict if spec.target in program.state_dict else program.constants
        value = table.get(spec.target or "")
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            continue
        if weight := by_storage.get(value.untyped_storage()):
            if weight.tensor.ndim > 2 and not weight.tensor.flattened:
                unpack_stack(node, weight, lowering, constant)
            else:
                rewrite(node, weight, weight.tensor.transposed, lowering, constant)
            program.graph.erase_node(node)
            program.graph_signature.input_specs.remove(spec)
            del table[spec.target or ""]
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            table[spec.target or ""] = _own_storage(value)
    _rename_outputs(program)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:  # these quote the model's source and name its files
                node.meta.pop("stack_trace", None)
            module.recompile()
    program.validate()
    return Traced(program, list(weights.values()), as_floats)


def _placeholders(program: ExportedProgram) -> list[tuple[Node, InputSpec]]:
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    return list(zip(nodes, program.graph_signature.input_specs, strict=True))


def _own_storage(tensor: Tensor) -> Tensor:
    """Every writer saves a tensor's whole storage."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def _constants(program: ExportedProgram) -> Constant:
    made: dict[str, Node] = {}

    def constant(weight: Weight | None, part: str, make: Callable[[], Tensor]) -> Node:
        target = f"{weight.name}_{part}" if weight else f"torchstow_{part}"
        if target in made:
            return made[target]
        tensor = make()
        # Through one dimension: contiguous() leaves odd strides on sizes of 1, which ExecuTorch misreads.
        tensor = _own_storage(tensor.contiguous().flatten().view(tensor.shape))
        # Parameters come first among a program's inputs. The stand-in being replaced is still there.
        nodes = [node for node, _ in _placeholders(program)]
        fake_mode = next(n.meta["val"].fake_mode for n in nodes if isinstance(n.meta.get("val"), Tensor))
        position = sum(spec.kind is InputKind.TOKEN for spec in program.graph_signature.input_specs)
        with program.graph.inserting_before(nodes[position]):
            node = made[target] = program.graph.placeholder("p_" + target.replace(".", "_"))
        node.target = node.name
        program.state_dict[target] = parameter = nn.Parameter(tensor, requires_grad=False)
        node.meta["val"] = fake_mode.from_tensor(parameter, static_shapes=True)
        spec = InputSpec(InputKind.PARAMETER, TensorArgument(node.name), target)
        program.graph_signature.input_specs.insert(position, spec)
        return node

    return constant


def _rename_outputs(program: ExportedProgram) -> None:
    """The signature names the nodes that are returned, and some of those have been replaced."""
    returned: Any = program.graph.output_node().args[0]
    for node, spec in zip(returned, program.graph_signature.output_specs, strict=True):
        if isinstance(node, Node):
            spec.arg.name = node.name
