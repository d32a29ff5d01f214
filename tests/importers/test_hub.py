"""What all the importers share: when they apply, what they refuse, and how much memory they take."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import torchstow as stow
from small_models import causal
from torchstow import lab

pytestmark = pytest.mark.filterwarnings("error::torchstow.errors.TorchstowWarning")
SAMPLES = Path(__file__).parent / "samples"
LAYER = "model.layers.0.mlp.up_proj."
OLD = "compressed-tensors-act-order"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edited(sample, settings=None, **changes):
    """A copy, with other settings, and with functions applied to the layer's tensors. None removes one."""
    shutil.rmtree("m", ignore_errors=True)
    Path("m").mkdir()
    config = json.loads((SAMPLES / sample / "config.json").read_text())
    for key in {"quantization", "quantization_config"} & config.keys():
        config[key] |= settings or {}
    Path("m/config.json").write_text(json.dumps(config))
    state = load_file(SAMPLES / sample / "model.safetensors")
    for leaf, change in changes.items():
        old = state.pop(LAYER + leaf, None)
        if change:
            state[LAYER + leaf] = change(old).contiguous()
    save_file(state, "m/model.safetensors")
    return "m"


ROTATION = {"config_groups": {"v": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("sample", "settings", "changes", "named"),
    [
        ("gptq", {"quant_method": "hqq"}, {}, "'hqq'"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "GPTQ with the format 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, {}, "rotated activations"),
        ("gptq", {"bits": 5}, {}, "codes of 5 bits"),
        ("gptq", {}, {"qweight": lambda t: t.view(torch.int16)}, "qweight' in int16"),
        ("gptq", {}, {"pre_quant_scale": lambda _: torch.ones(32)}, "pre_quant_scale"),
        ("awq", {"version": "GEMV"}, {}, "AWQ with the version 'gemv'"),
        ("awq", {}, {"act.scales": lambda _: torch.ones(64)}, "act.scales"),
        (OLD, {"format": "marlin-24"}, {}, "the format 'marlin-24'"),
        (OLD, {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        (OLD, {"transform_config": ROTATION}, {}, "a 'hadamard' transform of the activations"),
        ("bitsandbytes-int8", {}, {"weight_format": lambda _: torch.tensor(2).byte()}, "tiled"),
        ("mlx", {"mode": "ternary"}, {}, "MLX with the mode 'ternary'"),
        ("mlx-nvfp4", {}, {"global_scale": lambda _: torch.ones(1)}, "global_scale"),
    ],
)
def test_an_unknown_variant_is_described_and_refused_by_name(sample, settings, changes, named):
    folder = edited(sample, settings, **changes)
    assert named in stow.inspect(folder).notes[-1]
    assert stow.verify(folder).status == "unverifiable"
    for use in (
        lambda: stow.load(folder),
        lambda: stow.load_model(nn.Linear(2, 2), folder),
        lambda: stow.convert(folder, "copy"),
        lambda: stow.convert(folder, "copy", dtype=torch.bfloat16),
    ):
        with pytest.raises(stow.UnsupportedError, match=named):
            use()
    assert not Path("copy").exists()


STATE = "weight.quant_state.bitsandbytes__nf4"


def described(**changes):
    def change(text):
        state = json.loads(bytes(text.tolist())) | changes
        return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)

    return {STATE: change}


@pytest.mark.parametrize(
    "sample", ["gptq", "awq", "bitsandbytes-nf4-nested", "bitsandbytes-int8", "mlx", OLD]
)
def test_a_part_that_is_missing_or_cut_short_is_refused_on_opening(sample):
    keys = [key for key in load_file(SAMPLES / sample / "model.safetensors") if key.startswith(LAYER)]
    for leaf in {key.removeprefix(LAYER) for key in keys} - {"weight_format"}:
        with pytest.raises(stow.DamagedFileError):
            stow.load(edited(sample, **{leaf: lambda t: t[: len(t) // 2]}), device="meta")
        if "g_idx" not in leaf:  # without it, inputs are grouped in order
            with pytest.raises(stow.CheckpointError, match="up_proj"):
                stow.load(edited(sample, **{leaf: None}))


@pytest.mark.parametrize(
    ("sample", "settings", "changes"),
    [
        ("gptq", {"group_size": 32}, {}),
        ("gptq", {"bits": 8}, {}),
        ("gptq", {"group_size": "16"}, {}),
        ("awq", {"group_size": 32}, {}),
        ("mlx", {"bits": 8}, {}),
        ("mlx", {"group_size": 0}, {}),
        (OLD, {"config_groups": {}}, {}),
        (OLD, {}, {"weight_shape": lambda _: torch.tensor([64, 1 << 50])}),
        (OLD, {}, {"weight_shape": lambda _: torch.tensor([64, -32])}),
        ("bitsandbytes-nf4", {}, described(shape=[1 << 25, 1 << 25])),
        ("bitsandbytes-nf4", {}, described(shape=[-64, -32])),
        ("bitsandbytes-nf4", {}, described(blocksize=0)),
        ("bitsandbytes-nf4", {}, described(dtype="load")),
        ("bitsandbytes-nf4", {}, described(padding=" " * 5000)),
    ],
)
def test_a_description_that_does_not_fit_is_refused_on_opening(sample, settings, changes):
    with pytest.raises(stow.DamagedFileError, match=r"model\.safetensors"):
        stow.inspect(edited(sample, settings, **changes))


@pytest.mark.parametrize(
    ("sample", "settings", "changes", "remedy"),
    [
        ("gptq-act-order", {"desc_act": False}, {}, 'Set "desc_act" to true'),
        ("gptq-zeros", {"sym": True}, {}, 'Correct "sym"'),
        ("gptq", {"checkpoint_format": "gptq_v2"}, {}, "checkpoint_format"),
        ("gptq-act-order", {}, {"g_idx": lambda t: t - 1}, "groups that don't exist"),
        (OLD, {}, {"weight_g_idx": lambda t: t + 1}, "groups that don't exist"),
    ],
)
def test_values_that_contradict_the_config_are_refused(sample, settings, changes, remedy):
    folder = edited(sample, settings, **changes)
    for use in (lambda: stow.load(folder), lambda: stow.convert(folder, "copy")):
        with pytest.raises(stow.DamagedFileError, match=remedy):
            use()
    assert not Path("copy/model.safetensors").exists()


def test_the_file_its_shards_a_url_and_autogptqs_own_config_all_give_the_same():
    sample = SAMPLES / "gptq-v2"
    shutil.copytree(sample, "shards", ignore=shutil.ignore_patterns("*.safetensors", "*.pt"))
    stow.save(load_file(sample / "model.safetensors"), "shards/", max_shard_size=600)
    fsspec.filesystem("memory").put(str(sample), "imported", recursive=True)
    shutil.copytree(sample, "old")
    Path("old/config.json").write_text("{}")
    for other in (sample / "model.safetensors", "shards", "memory://imported", "old"):
        assert stow.diff(sample, other) == []
    assert {each.kind for each in stow.diff(sample, SAMPLES / "gptq")} == {"dtype", "value"}
    state = stow.load(sample, mmap=True, key="model.layers.0")
    assert torch.equal(state["mlp.up_proj.weight"].codes, stow.load("shards")[f"{LAYER}weight"].codes)


def test_a_checksum_under_an_imported_weight_names_it():
    shutil.copytree(SAMPLES / "mlx", "m")
    state = load_file("m/model.safetensors")
    stow.save(state, "m/model.safetensors")
    data = Path("m/model.safetensors").read_bytes()
    at = data.index(state[f"{LAYER}biases"].numpy().tobytes())
    Path("m/model.safetensors").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    for use in (stow.load, stow.verify, lambda folder: stow.convert(folder, "copy")):
        with pytest.raises(stow.DamagedFileError, match=f"checksum fails for '{LAYER}weight'"):
            use("m")


def test_without_a_config_only_a_format_that_describes_itself_is_decoded():
    shutil.copy(SAMPLES / "bitsandbytes-nf4-nested/model.safetensors", "nf4.safetensors")
    assert stow.diff("nf4.safetensors", SAMPLES / "bitsandbytes-nf4-nested") == []
    codes, scales = torch.randn(192, 130).to(torch.float8_e4m3fn), torch.rand(2, 2)
    save_file({"weight": codes, "weight_scale_inv": scales, "input_scale": torch.ones(1)}, "fp8.safetensors")
    expected = codes.float() * torch.kron(scales, torch.ones(128, 128))[:192, :130]
    torch.testing.assert_close(stow.load("fp8.safetensors"), {"weight": expected}, rtol=0, atol=0)
    assert "Activations stay in float" in stow.inspect("fp8.safetensors").notes[0]
    shutil.copy(SAMPLES / "gptq/model.safetensors", "gptq.safetensors")
    with pytest.warns(stow.TorchstowWarning, match=r"GPTQ or AWQ.*Put its config\.json beside it"):
        assert stow.load("gptq.safetensors").keys() == load_file("gptq.safetensors").keys()


@pytest.mark.parametrize(
    ("save", "name"), [(stow.save, "s.safetensors"), (stow.save, "s.pt"), (torch.save, "s.pt")]
)
def test_somebodys_own_state_comes_back_as_it_was(save, name):
    state = load_file(SAMPLES / "bitsandbytes-nf4/model.safetensors")
    save(state, name)
    torch.testing.assert_close(stow.load(name), state, rtol=0, atol=0)


def test_a_mask_beside_another_programs_config_is_left_alone():
    Path("config.json").write_text("[]")
    save_file({"mask": torch.ones(4, 4, dtype=torch.uint8)}, "model.safetensors")
    assert stow.load("model.safetensors")["mask"].dtype == torch.uint8


def test_a_model_that_was_built_for_the_codes_gets_them_as_they_are():
    state = load_file(SAMPLES / "gptq/model.safetensors")
    layer = nn.Module()
    for leaf in ("qweight", "qzeros", "scales", "g_idx"):
        layer.register_buffer(leaf, torch.zeros_like(state[LAYER + leaf]))
    stow.load_model(layer, SAMPLES / "gptq", key=LAYER)
    assert torch.equal(layer.qweight, state[f"{LAYER}qweight"])


def test_weights_and_biases_take_the_dtype_of_the_rest_of_the_model():
    folder = edited("gptq", bias=lambda _: torch.ones(64).half())
    state = load_file("m/model.safetensors")
    save_file(
        {k: v.bfloat16() if k.endswith(".weight") else v for k, v in state.items()}, "m/model.safetensors"
    )
    assert {tensor.dtype for tensor in stow.load(folder).values()} == {torch.bfloat16}


@pytest.mark.parametrize("method", ["bitsandbytes", "fp8"])
def test_gpt2s_weights_are_turned_back(method):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=16, n_positions=8)
    config.quantization_config = {"quant_method": method}
    model, state = transformers.GPT2Model(config).eval(), {}
    for name, weight in model.state_dict().items():
        if ".c_" in name and weight.ndim == 2:
            codes = torch.randint(-8, 8, weight.T.shape)
            weight.copy_(codes.T / 64)
            if method == "fp8":
                state |= {name: codes.to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
            else:
                state |= {
                    name: codes.char(),
                    name.replace("weight", "SCB"): torch.full((len(codes),), 127 / 64),
                }
        else:
            state[name] = weight
    config.save_pretrained("m")
    save_file(state, "m/model.safetensors")
    tokens = torch.arange(8)[None]
    for folder in ("m", stow.convert("m", "copy")):
        loaded = stow.load_model(lambda: transformers.GPT2Model(config), folder).eval()
        torch.testing.assert_close(loaded(tokens)[0], model(tokens)[0])


def test_experts_that_transformers_fuses_convert_only_to_floats():
    model = causal("Mixtral", num_hidden_layers=1, num_local_experts=2)
    model.config.quantization_config = {"quant_method": "bitsandbytes"}
    model.save_pretrained("m")
    state = load_file("m/model.safetensors")
    for key in [key for key in state if "experts" in key]:
        largest = state[key.replace("weight", "SCB")] = state[key].abs().amax(1)
        state[key] = (state[key] / largest[:, None] * 127).round().char()
    save_file(state, "m/model.safetensors")
    with pytest.raises(stow.UnsupportedError, match="fuses the weights of a MixtralForCausalLM"):
        stow.convert("m", "copy")
    stow.convert("m", "copy", dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained("copy")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=1 / 254)


@pytest.mark.slow
def test_converting_holds_one_weights_codes_and_never_its_floats():
    codes = torch.randint(0, 1 << 31, (4096, 512), dtype=torch.int32).view(torch.uint32)  # 64 MiB as floats
    grid = torch.rand(4096, 64)
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps({"quantization": {"bits": 4, "group_size": 64}}))
    save_file({"weight": codes, "scales": grid, "biases": -grid}, "m/model.safetensors")
    small = str(SAMPLES / "mlx")
    usage = lab.probe(stow.convert, "m", "floats", setup=lambda: stow.convert(small, "warm"))
    assert Path("floats/model.safetensors").stat().st_size > 64 << 20
    assert usage.peak < 32 << 20
