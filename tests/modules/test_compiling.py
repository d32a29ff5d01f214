"""One quantized object in eager, torch.compile and torch.export."""

import pytest
import torch

import torchstow as stow
from torchstow.lab.model import Transformer, tiny_transformer, tokens

pytestmark = pytest.mark.slow

SHAPES = [(2, 8), (3, 13), (5, 2)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiling") / "model.pt"
    stow.save(tiny_transformer(depth=1), path)
    recipe = {"*": stow.IntxConfig(), "up": stow.IntxConfig(3, None, zero_point=True)}
    stow.convert(path, path, quantize=recipe)
    return stow.load_model(lambda: Transformer(depth=1), path)


def assert_follows(run, model):
    for shape in SHAPES:
        # Another order of float operations can flip the rounding of an activation.
        torch.testing.assert_close(run(tokens(*shape)), model(tokens(*shape)), atol=0.05, rtol=0)


@pytest.mark.parametrize(("backend", "grad"), [("inductor", False), ("aot_eager", True)])
def test_one_full_graph_serves_every_shape(model, backend, grad):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch.set_grad_enabled(grad):
        compiled(tokens(4, 7))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_follows(compiled, model)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_packed_op(model, strict):
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=64)},)
    program = torch.export.export(model, (tokens(),), dynamic_shapes=shapes, strict=strict)
    assert_follows(program.module(), model)
    lowered = program.run_decompositions()
    assert [node.target for node in lowered.graph.nodes].count(torch.ops.torchstow.linear.default) == 5
    assert_follows(lowered.module(), model)
