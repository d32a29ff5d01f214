"""From a model to an exported program that holds plain tensors only.

The model is traced with a float stand-in for each quantized weight. Then whatever reads a stand-in is
rewritten to read the packed tensors, and the stand-in is removed. No tensor subclass ever meets the tracer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from torchstow.export.lowering import Constant, Lowering, Weight, rewrite, unpack_stack
from torchstow.export.twins import Inputs, held_tensors, plain_outputs, twin
from torchstow.quant.tensor import IntxTensor


@dataclass
class Traced:
    """A program, and the quantized weights that went into it."""

    program: ExportedProgram
    weights: list[Weight]

    def inputs(self) -> list[Node]:
        """The graph's nodes for what the caller passes."""
        return [node for node, spec in _placeholders(self.program) if spec.kind is InputKind.USER_INPUT]


def trace(model: nn.Module, inputs: Inputs, dynamic_shapes: Any, lowering: Lowering) -> Traced:
    """Export ``model`` with its quantized weights in the form that ``lowering`` gives them."""
    weights: dict[int, Weight] = {}
    stand_ins: dict[int, Tensor] = {}
    for name, tensor in held_tensors(model):
        if isinstance(tensor, IntxTensor) and id(tensor) not in weights:
            weights[id(tensor)] = Weight(name, tensor)
            # Never written or read, so it takes address space and no memory.
            empty = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
            stand_ins[id(tensor)] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
    copy = twin(model, stand_ins)
    copy.register_forward_hook(lambda module, args, output: plain_outputs(output, []))
    program = torch.export.export(copy, *inputs.fresh(), dynamic_shapes=dynamic_shapes, strict=False)

    by_storage = {stand_ins[key].untyped_storage(): weight for key, weight in weights.items()}
    constant = _constants(program)
    for node, spec in _placeholders(program):
        table = program.state_dict if spec.target in program.state_dict else program.constants
        value = table.get(spec.target or "")
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            continue
        if weight := by_storage.get(value.untyped_storage()):
            if weight.tensor.ndim > 2:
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
    return Traced(program, list(weights.values()))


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
