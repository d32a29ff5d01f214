import math

import torch
from torch.export import Dim

import torchstow as stow
from torchstow._torch import export


class Add(torch.nn.Module):
    def forward(self, x, y, flag):
        return x.to(torch.float32) + y[1:]


def traced_inputs(size):
    program = torch.export.export(
        Add(), (torch.ones(4, 3), torch.ones(5, 3), True), dynamic_shapes=({0: size}, {0: size + 1}, None)
    )
    assert program.graph.find_nodes(op="call_function", target=export.ASSERT_METADATA)
    return [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]


def test_other_shapes_keep_related_sizes_related():
    inputs = traced_inputs(Dim("n", min=2, max=9))
    assert list(export.other_shapes(inputs)) == [[(5, 3), (6, 3), None], [(3, 3), (4, 3), None]]
    assert [export.upper_bound(size) for size in inputs[1].shape] == [10, 3]


def test_a_size_can_be_unbounded():
    assert export.upper_bound(traced_inputs(Dim("n", min=2))[0].shape[0]) == math.inf


def test_operators_are_seen_below_a_subclass():
    weight, x = stow.IntxTensor.from_float(torch.ones(16, 32), stow.IntxConfig()).T, torch.ones(2, 32)
    seen = []
    with export.intercepting(lambda op, args, kwargs: seen.append(op) or op(*args, **kwargs)):
        torch.mm(x, weight).double()
    assert seen == [torch.ops.torchstow.linear.default, export.TO_COPY]


def test_leaves_come_in_the_order_of_a_programs_inputs():
    tree = ((1, [2]), {"b": 3, "a": 4})
    assert export.leaves(tree) == [1, 2, 3, 4]
    assert export.unflatten(*export.flatten(tree)) == tree


def test_every_form_of_dynamic_shapes_is_understood():
    x, y, n = torch.ones(1, 3), torch.ones(2, 3), Dim("n")
    for shapes in (({0: n, 1: 3}, None, None), {"x": [n, Dim.STATIC], "y": None, "flag": None}):
        assert export.dynamic_dims(Add(), (x, y), {"flag": True}, shapes) == {id(x): {0: n}}
