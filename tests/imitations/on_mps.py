"""Whole jobs on the imitation of an Apple GPU."""

import pytest
import torch
from torch import nn

import torchstow as stow
from imitations.mps import DEVICE


def weights():
    big = torch.randn(40, 40)
    plain = {f"w{i}": torch.randn(30, 30) for i in range(4)} | {"rows": big[:3], "columns": big[:, 1:5]}
    moved = {name: tensor.to(DEVICE) for name, tensor in plain.items()}
    big = big.to(DEVICE)
    return plain, moved | {"rows": big[:3], "columns": big[:, 1:5]}


def assert_equal(tree, wanted):
    torch.testing.assert_close({name: tensor.cpu() for name, tensor in tree.items()}, wanted, rtol=0, atol=0)


def build():
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 32))


def on_cpu(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def check_the_imitation_refuses_what_metal_does():
    first, second = torch.ones(1000, device=DEVICE), torch.ones(1000, device=DEVICE)
    assert 0 < second.data_ptr() - first.data_ptr() < first.nbytes
    assert (first + second).sum().item() == 2000
    for refused in (first.double, first.numpy, lambda: first + torch.ones(1000)):
        with pytest.raises((TypeError, RuntimeError), match=r"float64|numpy|same device"):
            refused()


def check_save_keeps_values_and_only_true_sharing():
    plain, moved = weights()
    for name in ("a.pt", "a.safetensors"):
        stow.save(moved, name)
        assert_equal(stow.load(name, device="cpu"), plain)
    back = stow.load("a.pt", device=DEVICE)
    assert back["w0"].device.type == DEVICE
    back["rows"].zero_()
    assert not back["columns"][:3].any()
    assert torch.equal(back["w1"].cpu(), plain["w1"])


def check_compact():
    plain, moved = weights()
    small = stow.compact(moved)
    assert_equal(small, plain)
    assert small["w0"] is moved["w0"]
    small["rows"].zero_()
    assert not small["columns"][:3].any()
    assert stow.compact(moved["w0"][:1]).untyped_storage().nbytes() == 120


def check_save_async_writes_the_values_of_the_call():
    plain, moved = weights()
    saving = stow.save_async(moved, "a.pt")
    for tensor in moved.values():
        tensor.zero_()
    saving.result()
    assert_equal(stow.load("a.pt", device="cpu"), plain)


def check_a_restored_run_takes_the_same_next_step():
    def job():
        model = build().to(DEVICE)
        return {
            "model": model,
            "optimizer": torch.optim.Adam(model.parameters()),
            "random": stow.RandomState(),
        }

    def step(state):
        for parameter in state["model"].parameters():
            parameter.grad = torch.randn(parameter.shape).to(DEVICE)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return on_cpu(state["model"])

    step(first := job())
    with stow.Run("run") as run:
        run.save(1, first)
    wanted = step(first)
    with stow.Run("run") as run:
        run.restore(second := job())
    assert_equal(step(second), wanted)


def check_load_model_and_to_dtype():
    stow.save(model := build(), "a.safetensors")
    loaded = stow.load_model(build, "a.safetensors", device=DEVICE)
    assert {parameter.device.type for parameter in loaded.parameters()} == {DEVICE}
    assert_equal(loaded.state_dict(), on_cpu(model))
    stow.to_dtype(loaded, torch.float16)
    assert_equal(loaded[0].state_dict(), on_cpu(model[0].half()))


def check_a_model_is_quantized_run_and_saved_there():
    model, inputs = build().requires_grad_(False), torch.randn(8, 64)
    wanted = model(inputs)
    stow.quantize_(model.to(DEVICE), stow.IntxConfig(bits=8))
    assert isinstance(model[0].weight, stow.IntxTensor)
    stow.save(model, "a.pt")
    for outputs in (model(inputs.to(DEVICE)).cpu(), stow.load_model(build, "a.pt", device="cpu")(inputs)):
        assert (outputs - wanted).norm() < 0.02 * wanted.norm()
