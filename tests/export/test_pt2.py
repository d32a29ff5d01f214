"""The "torch" target, and through it the tracing that every target shares."""

import copy
import dataclasses
import errno
import zipfile
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torchstow as stow
from exported import LENGTH, Calls, error, in_fresh_process, mlp, quantized
from torchstow.lab.model import tiny_transformer, tokens


def operators(path):
    return [str(node.target) for node in torch.export.load(path).graph.nodes if node.op == "call_function"]


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    model = quantized(config={"*.up": stow.IntxConfig(3, 16, zero_point=True), "*": stow.IntxConfig()})
    path = tmp_path_factory.mktemp("pt2") / "model.pt2"
    return model, stow.export(model, (tokens(),), path, dynamic_shapes=LENGTH)


@pytest.mark.slow
def test_it_runs_in_a_fresh_process(transformer):
    model, report = transformer
    x = tokens(2, 40, seed=1)
    y = in_fresh_process("import torchstow; y = torch.export.load(path).module()(x)", report.path, x)
    assert torch.equal(y, model(x))


def test_weights_are_plain_packed_and_stored_once(transformer):
    model, report = transformer
    with zipfile.ZipFile(report.path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    assert not any(b'"use_pickle": true' in data or b"IntxTensor" in data for data in records.values())
    held = sum(len(data) for name, data in records.items() if "/weights/weight_" in name)
    assert held == sum(parameter.nbytes for parameter in model.parameters())
    assert operators(report.path).count("torchstow.linear.default") == 5


def test_the_program_can_be_lowered_further(transformer):
    model, report = transformer
    program = torch.export.load(report.path).run_decompositions({})
    assert torch.equal(program.module()(tokens()), model(tokens()))


def test_the_report(transformer):
    _, report = transformer
    assert (report.nbytes, report.error) == (report.path.stat().st_size, 0)
    assert [check.shapes for check in report.checks] == [((2, 16),), ((2, 17),)]
    first, *_, last = str(report).splitlines()
    assert first.startswith("model.pt2: ")
    assert "import torchstow" in last


def test_no_value_outside_a_view_is_saved(tmp_path):
    table = torch.randn(2000, 64)
    row = table[3]
    model = Calls(lambda self, x: x * self.weight + self.buffer + self.plain + row, plain=table[2])
    model.weight = nn.Parameter(table[0])
    model.register_buffer("buffer", table[1])
    report = stow.export(model, table[4], tmp_path / "views.pt2")
    assert report.nbytes < 20_000
    assert table[5].numpy().tobytes() not in report.path.read_bytes()


def test_float_ties_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False))
    model[1].weight = model[0].weight
    assert stow.export(model, tokens(), tmp_path / "tied.pt2").nbytes < 1.2 * model[0].weight.nbytes


def test_the_model_the_inputs_and_the_random_state_are_left_alone(tmp_path):
    def count(self, x):
        self.calls += 1
        return self.layers(x.mul_(2)) * self.calls

    layers = nn.Sequential(*mlp(), nn.BatchNorm1d(32), nn.Dropout())
    model, x = Calls(count, layers=layers).train(), torch.randn(4, 64)
    model.register_buffer("calls", torch.zeros(()))
    held, values = model.state_dict(keep_vars=True), copy.deepcopy(model.state_dict())
    example, random = x.clone(), torch.get_rng_state()
    report = stow.export(model, x, tmp_path / "model.pt2", dynamic_shapes=({0: torch.export.Dim("n")},))
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(held)
    assert all(after[key] is held[key] and torch.equal(after[key], values[key]) for key in held)
    assert layers[-1].training
    assert layers[0].bias.requires_grad
    assert torch.equal(x, example)
    assert torch.equal(torch.get_rng_state(), random)
    assert "eval mode" in report.notes[0]
    assert torch.export.load(report.path).state_dict["calls"] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_dtype_carries_through(tmp_path, dtype):
    model = quantized(nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 32, bias=False)))
    stow.to_dtype(model, dtype)
    with torch.inference_mode():
        report = stow.export(model, tokens(), tmp_path / "model.pt2")
    y = torch.export.load(report.path).module()(tokens())
    assert y.dtype == dtype
    assert torch.equal(y, model(tokens()))


@pytest.mark.parametrize(
    ("use", "packed"),
    [
        (lambda w, x: x @ w.T, True),
        (lambda w, x: torch.addmm(x[:, :32], x, w.t()), True),
        (lambda w, x: F.linear(x, w.to(x.dtype).detach(), bias=x[0, :32]), True),
        (lambda w, x: torch.mm(x, w.permute(1, 0)), True),
        (lambda w, x: x + w[:4] + w.T.sum(1), False),
    ],
)
def test_every_way_to_use_a_weight(tmp_path, use, packed):
    model = Calls(lambda self, x: use(self.layer.weight, x), layer=mlp()[2])
    report = stow.export(model, torch.randn(4, 64), tmp_path / "model.pt2")
    assert report.error == 0
    assert ("torchstow.linear.default" in operators(report.path)) == packed
    assert ("unpacks 'layer.weight'" in report.notes[0]) != packed


def test_weight_only_layers_keep_float_activations(tmp_path):
    report = stow.export(mlp(stow.IntxConfig(weight_only=True)), torch.randn(4, 64), tmp_path / "model.pt2")
    assert report.error < 1e-6


def test_quantized_buffers_and_attributes(tmp_path):
    first, second = (stow.IntxTensor.from_float(torch.randn(64, 64), stow.IntxConfig()) for _ in range(2))
    model = Calls(lambda self, x: F.linear(F.linear(x, self.first), self.second), second=second)
    model.register_buffer("first", first, persistent=False)
    report = stow.export(model, torch.randn(4, 64), tmp_path / "model.pt2")
    assert operators(report.path).count("torchstow.linear.default") == 2


def test_outputs_need_none_of_the_models_classes(tmp_path):
    @dataclasses.dataclass
    class Result:
        pair: tuple
        nothing: None = None

    pair = namedtuple("Pair", "values best")
    model = Calls(lambda self, x: Result(pair(x + 1, x.argmax())))
    report = stow.export(model, torch.arange(3.0), tmp_path / "model.pt2")
    result = torch.export.load(report.path).module()(torch.arange(3.0))
    assert (type(result), type(result["pair"]), result["pair"][1], result["nothing"]) == (
        dict,
        tuple,
        2,
        None,
    )


@pytest.mark.slow
def test_a_transformers_model_with_keywords_a_cache_and_transposed_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = quantized(GPT2LMHeadModel(GPT2Config(vocab_size=512, n_embd=32, n_layer=1, n_head=2)))
    keywords = {"attention_mask": torch.ones_like(tokens()), "input_ids": tokens()}
    shapes = dict.fromkeys(keywords, LENGTH[0])
    report = stow.export(model, (), tmp_path / "gpt2.pt2", kwargs=keywords, dynamic_shapes=shapes)
    assert "(DynamicCache) is left out" in report.notes[0]
    assert report.checks[1].shapes == ((2, 17), (2, 17))
    assert operators(report.path).count("torchstow.linear.default") == 5
    keywords["attention_mask"][0, :3] = 0
    result = torch.export.load(report.path).module()(**keywords)
    assert (type(result), list(result)) == (dict, ["logits"])
    assert error(result["logits"], model(**keywords).logits) < 1e-3


def test_a_model_loaded_from_a_mapped_file(tmp_path):
    stow.save(mlp(), tmp_path / "weights.pt")
    model = stow.load_model(
        lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)), tmp_path, mmap=True
    )
    assert stow.export(model, torch.randn(4, 64), tmp_path / "model.pt2").error == 0


def test_the_example_is_not_in_the_archive_which_still_checks_its_inputs(tmp_path):
    model, record = mlp(), torch.randn(4, 64)
    report = stow.export(model, (), tmp_path / "model.pt2", kwargs={"input": record})
    assert record[0].numpy().tobytes() not in report.path.read_bytes()
    with pytest.raises((AssertionError, RuntimeError), match="4"):
        torch.export.load(report.path).module()(input=torch.ones(5, 64))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "last.PT", "weights", "model.ONNX", "m.bin.index.json"]
)
def test_a_name_that_is_not_for_this_program_is_refused(tmp_path, name):
    stow.save(model := mlp(), tmp_path / "weights")
    before = (tmp_path / "weights").read_bytes()
    with pytest.raises(ValueError, match=r"[Ee]nd the name in \.pt2"):
        stow.export(model, torch.ones(2, 64), tmp_path / name)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


@pytest.mark.posix
def test_a_full_disk_is_an_error_and_leaves_the_old_program(tmp_path):
    import resource

    path, x = tmp_path / "artifact", torch.ones(2, 256)
    for _ in range(2):  # one program may replace another
        stow.export(nn.Linear(256, 1).eval(), x, path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            stow.export(nn.Linear(256, 10_000).eval(), x, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("part", ["model", "layer", "forward", "in place"])
def test_a_compiled_model(tmp_path, part):
    def never(graph, inputs):
        raise AssertionError("export compiled the model")

    model, x = mlp(), torch.randn(3, 64)
    expected = model(x)
    if part == "model":
        model = torch.compile(model, backend=never)
    elif part == "layer":
        model[0] = torch.compile(model[0], backend=never)
    elif part == "forward":
        model.forward = torch.compile(model.forward, backend=never)
    else:
        model.compile(backend=never)
    report = stow.export(model, x[:2], tmp_path / "model.pt2", dynamic_shapes={"input": {0: Dim("batch")}})
    program = torch.export.load(report.path)
    assert torch.equal(program.module()(x), expected)
    assert "0.weight_codes" in program.state_dict


def test_a_bare_dict_of_sizes_is_for_every_input(tmp_path):
    model, path, example = nn.Bilinear(4, 3, 2).eval(), tmp_path / "model.pt2", torch.randn(1, 4)
    options = {"kwargs": {"input2": torch.randn(1, 3)}}
    report = stow.export(model, example, path, dynamic_shapes={0: Dim("batch")}, **options)
    assert [check.shapes for check in report.checks] == [((1, 4), (1, 3)), ((3, 4), (3, 3))]
    with pytest.raises(ValueError, match="axis 2, which no input has"):
        stow.export(model, example, path, dynamic_shapes={2: Dim("batch")}, **options)


@pytest.mark.parametrize("dim", [Dim("batch"), Dim.AUTO], ids=["named", "auto"])
def test_an_example_of_one_gives_a_dynamic_batch(tmp_path, dim):
    model, example, shapes = mlp(), torch.randn(1, 1, 64), torch.export.ShapesCollection()
    shapes[example] = {0: dim}
    report = stow.export(model, example, tmp_path / "model.pt2", dynamic_shapes=shapes)
    assert [check.shapes for check in report.checks] == [((1, 1, 64),), ((3, 1, 64),)]
    x = torch.randn(7, 1, 64)
    assert torch.equal(torch.export.load(report.path).module()(x), model(x))


@pytest.mark.cuda
@pytest.mark.parametrize("config", [None, stow.IntxConfig()], ids=str)
def test_a_model_on_a_gpu_is_exported_there(tmp_path, config):
    model = (quantized(config=config) if config else tiny_transformer(depth=1).eval()).cuda()
    random = torch.cuda.get_rng_state()
    with torch.autocast("cuda"):
        report = stow.export(model, tokens().cuda(), tmp_path / "model.pt2", dynamic_shapes=LENGTH)
    assert torch.equal(torch.cuda.get_rng_state(), random)
    x = tokens(2, 40, seed=1).cuda()
    y = torch.export.load(report.path).module()(x)
    assert (y.device, y.dtype) == (x.device, torch.float32)
    assert error(y, model(x)) < 5e-3
