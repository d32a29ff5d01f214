import weakref
import zipfile

import pytest
import safetensors
import safetensors.torch
import torch
import transformers

import torchstow as stow
from sample_trees import SUFFIXES, assert_same, portable, rezip, sharing, tied_model, training_state
from torchstow.errors import (
    DamagedFileError,
    KeyMatchError,
    PrecisionError,
    PrecisionWarning,
    TorchstowWarning,
)
from torchstow.index import blocks
from torchstow.index.blocks import FileBlock
from torchstow.lab.model import tiny_transformer
from torchstow.quantize import driver

pytestmark = pytest.mark.filterwarnings("ignore::torchstow.errors.PrecisionWarning")


@pytest.fixture
def saved(tmp_path):
    def save(tree):
        torch.save(tree, tmp_path / "source.pt")
        return tmp_path / "source.pt"

    return save


def test_through_every_format_and_back(saved, tmp_path):
    path = saved(tree := portable())
    for name, size in [("a.safetensors", None), ("b.bin", 300), ("c", 500), ("d.pt", None), ("d.pt", None)]:
        path = stow.convert(path, tmp_path / name, max_shard_size=size)
    back = torch.load(path)
    assert_same(back, tree)
    assert sharing(back["views"].values()) == sharing(tree["views"].values())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cast_keeps_sharing_integers_and_steps(saved, tmp_path, suffix):
    base = torch.randn(50)
    base[40] = 1e9  # would overflow, but no tensor shows it
    tree = training_state() | {"views": [base[:5], base[3:8], base[4].expand(3)]}
    with pytest.warns(PrecisionWarning, match="float32 to torch.float16"):
        back = stow.load(stow.convert(saved(tree), tmp_path / f"x{suffix}", dtype=torch.float16))
    norm = {key.removesuffix("running_var") for key in tree["model"] if key.endswith("running_var")}
    half = {
        k: v.half()
        for k, v in tree["model"].items()
        if v.is_floating_point() and not k.startswith(tuple(norm))
    }
    assert_same(dict(back["model"]), dict(tree["model"]) | half)
    assert back["model"]._metadata == tree["model"]._metadata
    assert back["optimizer"]["state"][0]["step"].dtype == torch.float32
    half = base.half()
    assert sharing(back["views"]) == sharing([half[:5], half[3:8], half[4].expand(3)])


@pytest.mark.parametrize("key", [None, "optimizer", "optimizer.state"])
def test_an_optimizers_second_moments_survive_float16(saved, tmp_path, key):
    layer = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(layer.parameters())
    (layer(torch.ones(8)).sum() * 1e-4).backward()
    optimizer.step()
    source = saved({"model": layer.state_dict(), "optimizer": optimizer.state_dict()})
    back = stow.load(stow.convert(source, tmp_path / "x.pt", dtype=torch.float16, key=key))
    if key is None:
        assert back["model"]["weight"].dtype == torch.float16
        assert_same(back["optimizer"], optimizer.state_dict())
    state = back.get("optimizer", back).get("state", back)
    assert_same(state[0]["exp_avg_sq"], optimizer.state[layer.weight]["exp_avg_sq"])


def test_overflow_is_named_and_leaves_the_target(saved, tmp_path):
    stow.save(1, tmp_path / "x.pt")
    with pytest.raises(PrecisionError, match=r"'a\.big'"):
        stow.convert(saved({"a": {"big": torch.tensor([1e5])}}), tmp_path / "x.pt", dtype=torch.float16)
    assert stow.load(tmp_path / "x.pt") == 1


def test_a_sparse_tensor_is_cast(saved, tmp_path):
    path = stow.convert(saved(torch.eye(3).to_sparse()), tmp_path / "x.pt", dtype=torch.bfloat16)
    assert_same(stow.load(path), torch.eye(3).bfloat16().to_sparse())


def test_keys(saved, tmp_path):
    state = tied_model().state_dict()
    source = saved({"ema": {"net.v2": state}, "runs": [{"w": 1}], "hook": print})
    picks = {
        "ema.net.v2": state,
        ("ema", "net.v2"): state,
        "ema.net.v2.1": tied_model()[1].state_dict(),
        "runs.0": {"w": 1},
    }
    for key, want in picks.items():
        assert_same(stow.load(stow.convert(source, tmp_path / "x.safetensors", key=key)), want)
    with pytest.raises(KeyMatchError, match=r"'EMA'.*'ema', 'runs'"):
        stow.convert(source, tmp_path / "x.pt", key="EMA")
    with pytest.raises(stow.CheckpointError, match=r"'hook' is a placeholder.*key="):
        stow.convert(source, tmp_path / "x.pt")


def test_other_programs_metadata_is_carried(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "a", {"licence": "MIT"})
    with safetensors.safe_open(stow.convert(tmp_path / "a", tmp_path / "b.safetensors"), "pt") as file:
        assert file.metadata()["licence"] == "MIT"


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=70, n_embd=48, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("build", [tiny_transformer, gpt2])
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_quantizing_a_file_equals_quantizing_in_memory(saved, tmp_path, build, guided, dtype):
    model, config = build(), stow.IntxConfig(3, 32, zero_point=True)
    options = {"quantize": config, "dtype": dtype, "model": model if guided else None}
    path = stow.convert(saved(model.state_dict()), tmp_path / "out", max_shard_size="20kB", **options)
    stow.quantize_(model, config)
    stow.save(model.to(dtype), tmp_path / "memory.pt")
    assert stow.diff(path, tmp_path / "memory.pt") == []
    ours, theirs = stow.inspect(path), stow.inspect(tmp_path / "memory.pt")
    assert ours.tensors == theirs.tensors
    assert any(info.quantization and info.shares for info in ours.tensors)


def test_a_model_guides_a_file_with_another_prefix(saved, tmp_path):
    model, config = gpt2(), stow.IntxConfig()
    for state in (model.transformer.state_dict(), {f"module.{k}": v for k, v in model.state_dict().items()}):
        back = stow.load(stow.convert(saved(state), tmp_path / "x.pt", quantize=config, model=model))
        assert sum(getattr(tensor, "transposed", False) for tensor in back.values()) == 4
    with pytest.raises(KeyMatchError, match="no way"):
        stow.convert(saved({"other": torch.ones(2, 2)}), tmp_path / "x.pt", quantize=config, model=model)
    with pytest.warns(TorchstowWarning, match="Nothing was quantized"):
        stow.convert(saved({"other": torch.ones(2, 2)}), tmp_path / "x.pt", quantize=config)


@pytest.mark.parametrize("wrapper", ["module", "_orig_mod", "_checkpoint_wrapped_module"])
def test_a_model_guides_a_file_of_wrapped_blocks_as_load_model_reads_it(saved, tmp_path, wrapper):
    model, config = gpt2(), stow.IntxConfig()
    source = saved({k.replace(".h.0.", f".h.0.{wrapper}."): v for k, v in model.state_dict().items()})
    converted = stow.load_model(gpt2, stow.convert(source, tmp_path / "x.pt", quantize=config, model=model))
    stow.quantize_(model, config)
    stow.save(converted, tmp_path / "converted.pt")
    stow.save(model, tmp_path / "memory.pt")
    assert stow.diff(tmp_path / "converted.pt", tmp_path / "memory.pt") == []


def test_a_model_that_fits_two_parts_of_a_file_is_refused(saved, tmp_path):
    model = gpt2()
    source = saved({"model": model.state_dict(), "ema": model.state_dict()})
    with pytest.raises(KeyMatchError, match=r"more than one way. Pick the weights with key="):
        stow.convert(source, tmp_path / "x.pt", quantize=stow.IntxConfig(), model=model)


def test_quantized_weights_go_only_to_fewer_bits(saved, tmp_path):
    eight, four = stow.IntxConfig(8), stow.IntxConfig(4)
    path = stow.convert(
        saved({f"{n}.weight": torch.randn(8, 32) for n in "ab"}), tmp_path / "x.pt", quantize=eight
    )
    before = stow.load(path)
    for _ in range(2):  # the second changes nothing
        after = stow.load(stow.convert(path, path, quantize={"a": four}))
        assert_same(
            after["a.weight"].codes, stow.IntxTensor.from_float(before["a.weight"].dequantize(), four).codes
        )
        assert_same(after["b.weight"].codes, before["b.weight"].codes)
    with pytest.raises(stow.UnsupportedError, match=r"'a.weight' is quantized already \(4-bit"):
        stow.convert(path, path, quantize=eight)


def test_casting_a_quantized_file_keeps_its_codes(saved, tmp_path):
    weight = stow.IntxTensor.from_float(torch.randn(8, 32), stow.IntxConfig())
    back = stow.load(stow.convert(saved(weight), tmp_path / "x.pt", dtype=torch.float16))
    assert back.dtype == torch.float16
    assert_same([back.codes, back.scales], [weight.codes, weight.scales])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_cast_never_holds_a_whole_tensor(saved, tmp_path, monkeypatch, compression):
    tree = {"w": torch.randn(1000)}
    source = rezip(saved(tree), tmp_path / "again.pt", compression=compression)
    monkeypatch.setattr(blocks, "CHUNK", 101)  # pieces that end in the middle of a number
    with monkeypatch.context() as patch:
        patch.setattr(FileBlock, "read", None)
        stow.convert(source, tmp_path / "x.pt", dtype=torch.float16)
    assert_same(stow.load(tmp_path / "x.pt"), {"w": tree["w"].half()})


def test_damage_that_overflows_is_called_damage(saved, tmp_path):
    source, one = saved({"w": torch.ones(1)}), torch.ones(1).numpy().tobytes()
    source.write_bytes(source.read_bytes().replace(one, torch.full((1,), 1e30).numpy().tobytes()))
    with pytest.raises(DamagedFileError, match="'w'"):
        stow.convert(source, tmp_path / "x.pt", dtype=torch.float16)


@pytest.mark.parametrize("shard", [None, 2000])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_tensor_is_read_once_and_let_go(saved, tmp_path, monkeypatch, suffix, shard):
    options = {"quantize": stow.IntxConfig(), "max_shard_size": shard}
    source, reads, pieces = (
        saved({f"{i}.weight": torch.randn(16, 64) for i in range(8)}),
        [],
        FileBlock.pieces,
    )
    made, quantize = [], driver.quantize_weight

    def watched(*args):
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref((weight := quantize(*args)).codes.untyped_storage()))
        return weight

    monkeypatch.setattr(driver, "quantize_weight", watched)
    monkeypatch.setattr(FileBlock, "read", None)  # which would hold a whole float tensor
    monkeypatch.setattr(FileBlock, "pieces", lambda block: reads.append(block) or pieces(block))
    steps = []
    stow.convert(
        source,
        tmp_path / f"x{suffix}",
        progress=lambda total: steps.append(-total) or steps.append,
        **options,
    )
    assert len(reads) == 8
    assert (steps[0] < 0, sum(steps)) == (True, 0)


@pytest.mark.parametrize("shard", [None, "20kB"])
def test_transformers_loads_what_we_write(tmp_path, shard):
    model = gpt2()
    model.config.save_pretrained(tmp_path)
    stow.save(model, tmp_path, max_shard_size=shard)
    loaded, tokens = transformers.GPT2LMHeadModel.from_pretrained(tmp_path), torch.arange(5)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
