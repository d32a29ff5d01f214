"""Rule 4: a quantized weight does what a tensor would, or raises."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import torchstow as stow
from torchstow.quant.backends import reference


def quantized(transposed=False):
    return stow.IntxTensor.from_float(torch.randn(48, 64), stow.IntxConfig(), transposed)


def layer():
    stow.quantize_(model := nn.Linear(64, 48), stow.IntxConfig())
    return model


@pytest.mark.slow
def test_every_tensor_method_agrees_with_float_or_raises():
    """In a child process, as the fault that this looks for is a crash."""
    sweep = Path(__file__).parents[1] / "method_sweep.py"
    done = subprocess.run([sys.executable, sweep], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-600:] + done.stderr[-2000:]
    assert int(done.stdout.split()[-1]) > 500  # calls that agreed


VIEWS = {
    "row": lambda w: w[3],
    "data": lambda w: w.data[3, 2:],
    "columns": lambda w: w[:, 1:9:2],
    "flat": lambda w: w.view(-1)[5:9].detach(),
    "chunk": lambda w: w.chunk(2)[1],
    "iterated": lambda w: next(iter(w)),
    "of the transpose": lambda w: w.T[-1],
}
WRITES = [
    torch.Tensor.zero_,
    lambda view: view.data.mul_(2),
    lambda view: view.__setitem__(0, 1),
    lambda view: torch.neg(view.clone(), out=view),
    nn.init.normal_,
    lambda view: view.apply_(abs),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_reads_as_float_and_refuses_writes(view, transposed, mode, tmp_path):
    with mode():
        weight = quantized(transposed)
        assert torch.equal(view(weight), view(weight.dequantize()))
        for write in WRITES:
            with pytest.raises(RuntimeError, match="read-only"):
                write(view(weight))
        assert type(view(weight).clone().zero_()) is torch.Tensor
        stow.save(view(weight), tmp_path / "x.safetensors")
        assert torch.equal(stow.load(tmp_path / "x.safetensors"), view(weight))


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_a_collective_cannot_write_into_it():
    rows = [quantized()[0]] if torch.__version__ >= "2.13" else []  # see the guide's Quantizing page
    for target in (quantized().data, *rows):
        with pytest.raises(RuntimeError, match="read-only"):
            dist.broadcast(target, 0)


@pytest.mark.usefixtures("process_group")
def test_distributed_data_parallel_leaves_its_codes_as_they_are():
    model, x = nn.Linear(64, 48), torch.randn(256, 64)
    stow.quantize_(model, stow.IntxConfig(zero_point=True), calibration=[x])
    before = model.weight.clone()
    nn.parallel.DistributedDataParallel(model)(x).sum().backward()
    assert all(map(torch.equal, model.weight.unpack(), before.unpack()))
    assert model.bias.grad.eq(256).all()


def test_nothing_gets_at_memory_that_is_not_there():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(quantized())
    with pytest.raises(RuntimeError, match="different device"):
        torch.empty(0).set_(quantized().untyped_storage())
    with pytest.raises(RuntimeError, match="different device"):
        torch.jit.save(torch.jit.script(layer()), io.BytesIO())
    with pytest.raises(RuntimeError, match=r"Use torchstow\.save"):
        safetensors.torch.save(layer().state_dict())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_cannot_become_the_data_of_a_float_parameter(mode):
    model = nn.Linear(64, 48)
    before = model.weight.clone()
    with mode(), pytest.raises(RuntimeError, match=r"nn\.Parameter\(weight\)"):
        model.weight.data = quantized()
    assert torch.equal(model.weight, before)
    model.weight = nn.Parameter(weight := quantized())
    assert torch.equal(model(x := torch.randn(64)), nn.functional.linear(x, weight, model.bias))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_a_float_layers_dtype(dtype, compiled):
    model, x = layer(), torch.randn(2, 64, requires_grad=True)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with torch.autocast("cpu", dtype):
        with torch.no_grad():
            assert run(x).dtype == dtype
        result = run(x)
    result.sum().backward()
    assert (result.dtype, x.grad.dtype, model.bias.grad.dtype) == (dtype, torch.float32, torch.float32)
    assert torch.equal(result, nn.functional.linear(x.to(dtype), model.weight, model.bias.to(dtype)))


def test_asking_to_train_it_warns_with_a_remedy_that_works():
    model = layer()
    for ask in (model.requires_grad_, lambda: setattr(model.weight, "requires_grad", True)):
        with pytest.warns(stow.TorchstowWarning, match="can't be trained"):
            ask()
        assert not model.weight.requires_grad
    model.weight = nn.Parameter(model.weight.dequantize())
    model(torch.ones(64)).sum().backward()
    assert model.weight.grad.any()


def test_only_the_rows_that_are_needed_are_unpacked(tmp_path, monkeypatch):
    weight = stow.IntxTensor.from_float(torch.randn(4096, 512), stow.IntxConfig())
    whole, sizes, unpack = weight.dequantize(), [0], reference.dequantize
    monkeypatch.setattr(reference, "dequantize", lambda *args: sizes.append(args[-2]) or unpack(*args))
    for pick in (
        lambda w: w[7],
        lambda w: w[5:9],
        lambda w: w[[3, -1]],
        lambda w: w.index_select(0, torch.tensor([2])),
    ):
        assert torch.equal(pick(weight), pick(whole))
    stow.save({"w": weight}, tmp_path / "q.pt")
    stow.save({"w": whole}, tmp_path / "f.pt")
    assert not stow.diff(tmp_path / "q.pt", tmp_path / "f.pt", ignore_dtype=True)
    assert max(sizes) == 0
    assert torch.equal(weight[:, 3], whole[:, 3])
    assert 0 < max(sizes) < 4096
