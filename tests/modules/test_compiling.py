"""One quantized object in eager, torch.compile and torch.export."""

import pytest
import torch
from torch import nn

import torchstow as stow
from torchstow.lab.model import tiny_transformer, tokens

pytestmark = pytest.mark.slow

VOCABULARY = 512
SHAPES = [(2, 8), (3, 13), (5, 2)]


def build():
    """No compiler can round a ReLU differently, so every result must be the same to the last bit."""
    layers = [nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.Linear(64, 64)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, 64), *layers, nn.Linear(64, VOCABULARY, bias=False))
    model[-1].weight = model[0].weight
    return model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("compiling") / "model.pt", build()
    recipe = {
        "*": stow.IntxConfig(),
        "1": stow.IntxConfig(3, None, zero_point=True),
        "3": stow.IntxConfig(rotate=True),
        "4": stow.IntxConfig(weight_only=True),
    }
    stow.quantize_(model, recipe, calibration=[tokens(8, 64)])
    stow.save(model, path)
    return stow.load_model(build, path)


def assert_follows(run, model):
    for shape in SHAPES:
        assert torch.equal(run(tokens(*shape)), model(tokens(*shape)))


def test_a_transformer_is_one_graph():
    stow.quantize_(model := tiny_transformer(depth=1), stow.IntxConfig())
    with torch.no_grad():
        assert_follows(torch.compile(model, fullgraph=True, dynamic=True, backend="eager"), model)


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
    assert [node.target for node in lowered.graph.nodes].count(torch.ops.torchstow.linear.default) == 3
    assert_follows(lowered.module(), model)
