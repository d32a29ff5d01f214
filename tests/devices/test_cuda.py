"""What the site says of NVIDIA GPUs, which its build can't check."""

import copy
import gc
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchstow as stow
from torchstow.quant.backends import cuda

pytestmark = pytest.mark.cuda
Q4, MIB = stow.IntxConfig(bits=4), 1 << 20


def build():
    return nn.Sequential(nn.Embedding(100, 256), nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))


def gap(got, wanted):
    return float((got.detach().cpu().float() - wanted.detach().cpu().float()).norm() / wanted.float().norm())


def gpu_memory(call):
    """What the call leaves allocated, and its peak."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kept = call()
    gc.collect()
    left, peak = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    del kept
    return left, peak


def start(device="cuda"):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device=device) for _ in range(8)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def step(state):
    state["model"](torch.ones(1024, device=state["model"][0].weight.device)).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


@pytest.fixture(params=["kernels", "reference"])
def backend(request, monkeypatch):
    monkeypatch.setattr(cuda, "_verdicts", {})
    if request.param == "reference":
        monkeypatch.setattr(cuda, "_has_triton", lambda: False)
    yield request.param
    assert set(cuda._verdicts.values()) == ({True} if request.param == "kernels" else set())


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_model_is_the_same_on_the_gpu(tmp_path, suffix):
    stow.save(original := build().cuda(), path := tmp_path / f"model{suffix}")
    assert all(tensor.is_cpu for tensor in stow.load(path).values())
    loaded = stow.load_model(build, path, device="cuda")
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_views_are_saved_small_and_still_shared(tmp_path):
    table = torch.randn(1000, 256, device="cuda")
    stow.save({"rows": table[:4], "first": table[0], "other": table[500].clone()}, path := tmp_path / "v.pt")
    loaded = stow.load(path, device="cuda")
    assert path.stat().st_size < 10_000
    assert loaded["first"].data_ptr() == loaded["rows"].data_ptr()
    assert torch.equal(loaded["rows"], table[:4])
    assert torch.equal(loaded["other"], table[500])


def test_a_mapped_tensor_is_copied_to_the_gpu(tmp_path):
    torch.save(torch.ones(MIB), tmp_path / "t.pt")
    assert gpu_memory(torch.load(tmp_path / "t.pt", mmap=True).cuda)[0] == 4 * MIB


def test_only_packed_bytes_reach_the_gpu(tmp_path):
    stow.save(nn.Linear(2048, 2048, bias=False), path := tmp_path / "model.pt")
    options = {"quantize": Q4, "device": "cuda"}
    left, peak = gpu_memory(
        lambda: stow.load_model(lambda: nn.Linear(2048, 2048, bias=False), path, **options)
    )
    assert left == peak == 2048 * 2048 * 4.5 / 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_quantized_model_computes_what_it_does_on_the_cpu(backend, dtype, tokens):
    stow.quantize_(model := nn.Sequential(*build()[:2]).to(dtype), Q4)
    ids = torch.randint(100, (tokens,))
    assert gap(copy.deepcopy(model).cuda()(ids.cuda()), model(ids)) < max(1e-5, torch.finfo(dtype).eps)


def test_gradients_pass_through_as_on_the_cpu(backend):
    stow.quantize_(layer := nn.Linear(256, 64), Q4)
    x = torch.randn(8, 256, requires_grad=True)
    (wanted,) = torch.autograd.grad(layer(x).square().sum(), x)
    (got,) = torch.autograd.grad(layer.cuda()(x.cuda()).square().sum(), x)
    assert gap(got, wanted) < 1e-5


def test_a_quantized_model_never_waits_and_fits_in_a_cuda_graph(backend):
    stow.quantize_(model := build(), Q4)
    model, ids = model.cuda().requires_grad_(False), torch.tensor([1, 2], device="cuda")
    model(ids)
    torch.cuda.set_sync_debug_mode("error")
    try:
        wanted = model(ids + 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = model(ids)
    ids += 5
    graph.replay()
    assert torch.equal(got, wanted)


def test_a_product_unpacks_only_a_few_mebibytes(backend):
    weight = stow.IntxTensor.from_float(torch.randn(8192, 8192, device="cuda"), Q4)
    x = torch.randn(1, 8192, device="cuda")
    F.linear(x, weight)
    assert gpu_memory(lambda: F.linear(x, weight))[1] < 12 * MIB


def test_a_quantized_model_compiles(backend):
    stow.quantize_(model := nn.Sequential(*build()[:2]), Q4)
    model, ids = model.cuda().requires_grad_(False), torch.tensor([1, 2], device="cuda")
    torch.compiler.reset()
    assert gap(torch.compile(model, fullgraph=True)(ids), model(ids)) < 1e-5


def test_resuming_takes_no_more_gpu_memory_than_the_run(tmp_path):
    stow.save(step(start()), path := tmp_path / "run.pt")

    def by_hand(map_location):
        state, checkpoint = start(), torch.load(path, map_location=map_location)
        for name, each in state.items():
            each.load_state_dict(checkpoint[name])
        return state, checkpoint

    def restored():
        stow.restore(state := start(), path)
        return state

    model = 32 * MIB
    assert gpu_memory(lambda: by_hand("cuda"))[0] // MIB == 4 * model // MIB
    assert gpu_memory(lambda: by_hand("cpu"))[0] == 3 * model
    left, peak = gpu_memory(restored)
    assert left == 3 * model
    assert peak <= 4 * model  # which a step needs anyway, for the gradients


def test_an_optimizer_that_is_loaded_before_the_move_fails():
    state = start("cpu")
    state["optimizer"].load_state_dict(step(start("cpu"))["optimizer"].state_dict())
    state["model"].cuda()
    with pytest.raises(RuntimeError, match="same device"):
        step(state)


def test_a_run_resumes_bit_for_bit(tmp_path):
    def fresh():
        model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 1)).cuda()
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": stow.RandomState()}

    def train(state):
        for _ in range(3):
            state["model"](torch.randn(8, 64, device="cuda")).square().mean().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()

    train(first := fresh())
    with stow.Run(tmp_path) as run:
        run.save(3, first)
        train(first)  # while the save is being written
    second = fresh()
    with stow.Run(tmp_path) as run:
        assert run.restore(second) == 3
    train(second)
    torch.testing.assert_close(second["model"].state_dict(), first["model"].state_dict(), rtol=0, atol=0)


def test_torch_save_can_copy_through_pinned_memory(tmp_path, monkeypatch):
    from torch.utils.serialization import config

    def pinned_requests():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.save(torch.ones(MIB, device="cuda"), tmp_path / "t.pt")
        return sum("Device -> Pinned" in event.name for event in profile.events())

    assert pinned_requests() == 0
    monkeypatch.setattr(config.save, "use_pinned_memory_for_d2h", True)
    assert pinned_requests() == 1


def test_the_lesson_on_devices_runs(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = runpy.run_path(str(Path(__file__).parents[2] / "tutorials" / "plot_25_devices.py"))
    assert names["gpu"].type == "cuda"
