"""Rule 3: loading into a model is as safe as load_state_dict. The lazy device stands for an accelerator."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import torchstow as stow
from mappings import is_mapped
from torchstow.storage import system

Q4 = stow.IntxConfig(bits=4)


def build(width=32, classes=32):
    model = nn.Sequential(
        nn.Embedding(32, width), nn.BatchNorm1d(width), nn.Linear(width, 32), nn.Linear(32, classes)
    )
    model[2].weight = model[0].weight
    return model


def values(model):
    return {name: value.cpu().tolist() for name, value in model.state_dict().items()}


@pytest.fixture(params=["x.pt", "x.safetensors", "shards/", "a state dict"])
def checkpoint(request, tmp_path):
    model = build()
    model(torch.arange(4))
    if request.param == "a state dict":
        return model.state_dict(), values(model)
    stow.save(
        model, path := f"{tmp_path}/{request.param}", max_shard_size=3000 if "/" in request.param else None
    )
    return path, values(model)


@pytest.mark.filterwarnings("error::torchstow.TorchstowWarning")
def test_a_module_with_memory_keeps_its_device_and_its_parameters(checkpoint, device):
    path, wanted = checkpoint
    model = build().to(device)
    model[2].weight = model[0].weight
    before = list(model.parameters())
    assert values(stow.load_model(model, path)) == wanted
    assert all(a is b and a.device.type == device for a, b in zip(model.parameters(), before, strict=True))
    assert device != "cpu" or not any(map(is_mapped, model.state_dict().values()))


def test_a_new_module_goes_to_the_named_device_with_its_ties(checkpoint, device):
    path, wanted = checkpoint
    model = stow.load_model(build, path, device=device)
    assert values(model) == wanted
    assert model[2].weight is model[0].weight
    assert {value.device.type for value in model.state_dict().values()} == {device}


def test_a_cast_and_an_optimizer_on_the_device(saved, device):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    path = saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    other = stow.load_model(nn.Linear(4, 4).to(device), path, dtype=torch.float64)
    resumed = stow.load_optimizer(torch.optim.Adam(other.parameters()), path)
    moment = resumed.state[other.weight]["exp_avg"]
    assert (other.weight.dtype, other.weight.device.type, moment.device.type) == (
        torch.float64,
        device,
        device,
    )


def test_saving_from_and_loading_to_the_device(tmp_path, device):
    stow.save(model := nn.Linear(3, 2).to(device), tmp_path / "x.pt")
    weight = stow.load(tmp_path / "x.pt", device=device)["weight"]
    assert (weight.device.type, weight.cpu().tolist()) == (device, model.weight.cpu().tolist())


def test_a_failure_leaves_a_module_as_it_was(saved, device):
    source = nn.Linear(40, 40)
    path = saved(source.state_dict())
    bias = source.bias.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(bias, bias[::-1]))
    before = values(model := nn.Linear(40, 40).to(device))
    with pytest.raises(stow.DamagedFileError, match="'bias'"):
        stow.load_model(model, path)
    assert values(model) == before


@pytest.mark.parametrize("how", ["a module", "a function that returns an old one", "mapped before"])
def test_a_module_that_has_memory_is_never_mapped(saved, how):
    path = saved(build().state_dict())
    old = stow.load_model(build, path, mmap=True) if how == "mapped before" else build()
    model = stow.load_model((lambda: old) if "function" in how else old, path, mmap=True)
    assert not any(map(is_mapped, model.state_dict().values()))


def test_a_state_dict_is_copied_and_left_alone():
    state = {"weight": torch.ones(100)[:4].view(2, 2), "bias": torch.ones(2)}
    stow.load_model(lambda: nn.Linear(2, 2), state).requires_grad_(False).apply(
        lambda m: (m.weight.zero_(), m.bias.zero_())
    )
    assert state["weight"].sum() + state["bias"].sum() == 6


def test_exact_values_are_not_fetched_from_a_file_that_was_overwritten(saved):
    path = saved(nn.Linear(64, 64).state_dict())
    with pytest.warns(stow.PrecisionWarning):
        model = stow.load_model(nn.Linear(64, 64), path, dtype=torch.bfloat16)
    path.write_bytes(b"")
    with pytest.warns(stow.PrecisionWarning, match="Quantize first"):
        stow.quantize_(model, Q4)


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text(encoding="ascii"))[1])


@pytest.mark.linux
@pytest.mark.parametrize("verify", [False, True])
def test_quantizing_opens_once_and_reads_each_byte_once(tmp_path, monkeypatch, verify):
    def make():
        return nn.Sequential(nn.Linear(700, 900, bias=False), nn.Linear(900, 8, bias=False))

    path, opened, real = tmp_path / "run.pt", [], system.open_to_read
    stow.save({"model": (model := make()), "other": torch.ones(600_000)}, path)
    stow.load_model(make, path, quantize=Q4)  # imports what it needs
    monkeypatch.setattr(system, "open_to_read", lambda file: opened.append(file) or real(file))
    before = bytes_read()
    loaded = stow.load_model(make, path, key="model", quantize=Q4, verify=verify)
    needed = 4 * (700 * 900 + 900 * 8)
    assert needed < bytes_read() - before < needed + 100_000
    assert opened.count(path) == 1
    stow.quantize_(model, Q4)
    assert all(
        torch.equal(a.codes, b.codes) for a, b in zip(loaded.parameters(), model.parameters(), strict=True)
    )


@pytest.mark.parametrize("options", [{"quantize": Q4}, {"dtype": torch.float64}, {}], ids=str)
def test_only_what_is_read_is_checked(tmp_path, options):
    stow.save({name: nn.Linear(32, 32) for name in ("good", "bad")}, path := tmp_path / "run.pt")
    data = stow.load(path)["bad"]["weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(data, b"\xff" * len(data)))
    stow.load_model(lambda: nn.Linear(32, 32), path, key="good", **options)
    with pytest.raises(stow.DamagedFileError, match=r"'bad\.weight'"):
        stow.load_model(lambda: nn.Linear(32, 32), path, key="bad", **options)


def test_a_constructor_that_swallows_a_failure_on_meta(saved):
    def make():
        return nn.utils.parametrizations.orthogonal(nn.Linear(8, 4))

    path = saved((layer := make()).state_dict())
    with pytest.warns(stow.TorchstowWarning, match="built in full"):
        assert torch.allclose(stow.load_model(make, path).weight, layer.weight)


class Migrating(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, versions, *rest):
        if versions.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"] * 2
        super()._load_from_state_dict(state, prefix, versions, *rest)


def test_a_whole_pickled_module_is_not_migrated_again(saved, tmp_path):
    def make():
        return nn.Sequential(Migrating(2, 2))

    path = saved(model := make())
    for each in (path, stow.convert(path, tmp_path / "x.safetensors")):
        assert values(stow.load_model(make, each)) == values(model)
    assert torch.equal(stow.load_model(make, saved(dict(model.state_dict())))[0].weight, 2 * model[0].weight)


def named_adam(order, groups=False):
    model = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in order})
    named = list(model.named_parameters())
    each = [{"params": [pair], "lr": ord(pair[0][0])} for pair in named]
    return model, torch.optim.Adam(each if groups else named)


@pytest.mark.parametrize("groups", [False, True])
def test_an_optimizer_is_matched_by_name(saved, groups):
    model, optimizer = named_adam("ab", groups)
    for size, parameter in zip((1.0, 100.0), model.parameters(), strict=True):
        parameter.grad = torch.full_like(parameter, size)
    optimizer.step()
    path = saved(optimizer.state_dict())
    other, resumed = named_adam("ba", groups)
    stow.load_optimizer(resumed, path)
    for name in "ab":
        assert torch.equal(
            resumed.state[other[name].weight]["exp_avg"], optimizer.state[model[name].weight]["exp_avg"]
        )
    assert resumed.param_groups[0]["param_names"][0] == "b.weight"
    assert resumed.param_groups[0]["lr"] == (ord("b") if groups else 1e-3)
    with pytest.raises(stow.KeyMatchError, match=r"c\.weight"):
        stow.load_optimizer(named_adam("ca", groups)[1], path)


def test_a_head_of_another_size_stays_fresh_only_if_asked(saved):
    path = saved((old := build()).state_dict())
    with pytest.raises(stow.KeyMatchError, match="strict=False"):
        stow.load_model(lambda: build(classes=5), path)
    with pytest.warns(stow.TorchstowWarning, match=r"'3.weight' \(saved as \[32, 32\], built as \[5, 32\]\)"):
        model = stow.load_model(lambda: build(classes=5), path, strict=False)
    assert torch.equal(model[0].weight, old[0].weight)
    assert 0.05 < model[3].weight.std() < 0.2
    with pytest.raises(stow.KeyMatchError, match="No key matches"):
        stow.load_model(lambda: nn.Linear(2, 2), saved(nn.Linear(3, 3).state_dict()), strict=False)


def test_the_advice_for_a_tie_that_the_file_lacks_gives_the_saved_model(tmp_path):
    import transformers

    def make(untie=False):
        config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
        model = transformers.T5ForConditionalGeneration(config).eval()
        if untie:
            model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
        return model

    nn.init.normal_((model := make(untie=True)).lm_head.weight)
    stow.save(model, tmp_path)
    with pytest.raises(stow.KeyMatchError, match="Untie them"):
        stow.load_model(make, tmp_path)
    with warnings.catch_warnings(action="error", category=stow.TorchstowWarning):
        assert values(stow.load_model(lambda: make(untie=True), tmp_path)) == values(model)
