"""``from_pretrained`` and ``save_pretrained``, with quantized weights."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
import transformers

import torchstow as stow
from exported import error
from small_models import SIZES, TOKENS, causal, tokenizer
from torchstow import IntxConfig, IntxTensor, hf

GOLDEN = Path(__file__).parents[1] / "golden"
ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
TEXT, IMAGE = {"input_ids": TOKENS}, {"pixel_values": torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)}


def built(kind, **settings):
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**settings)).eval()


# Between them they tie, transpose, rename, fuse and stack their weights.
MODELS = {
    "llama": (lambda: causal(tie_word_embeddings=True), TEXT),
    "gpt2": (lambda: built("GPT2LMHeadModel", vocab_size=320, n_embd=64, n_layer=2, n_head=4), TEXT),
    "gpt-neox": (lambda: built("GPTNeoXForCausalLM", vocab_size=320, **ENCODER), TEXT),
    "mixtral": (lambda: causal("Mixtral", num_local_experts=4, initializer_range=0.02), TEXT),
    "bert": (lambda: built("BertForMaskedLM", vocab_size=320, **ENCODER), TEXT),
    "t5": (
        lambda: built("T5ForConditionalGeneration", vocab_size=320, d_model=64, d_ff=96, num_layers=1),
        TEXT | {"decoder_input_ids": TOKENS},
    ),
    "vit": (lambda: built("ViTForImageClassification", image_size=32, **ENCODER), IMAGE),
    "dinov2": (lambda: built("Dinov2Model", image_size=32, patch_size=16, **ENCODER), IMAGE),
}


def packed_share(model):
    return sum(p.numel() for p in model.parameters() if isinstance(p, IntxTensor)) / model.num_parameters()


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("build", "inputs"), MODELS.values(), ids=MODELS)
@torch.no_grad()
def test_each_way_to_a_quantized_folder_gives_the_same_model(build, inputs, tmp_path):
    original, config = build(), IntxConfig(8)
    kind, before = type(original), original(**inputs)[0]
    original.save_pretrained(tmp_path / "float")
    model = kind.from_pretrained(tmp_path / "float", quantization_config=hf.TorchstowConfig(config))
    expected = model(**inputs)[0]
    assert packed_share(model) > 0.5
    assert 0 < error(expected, before) < 0.15
    model.save_pretrained(tmp_path / "on load")
    model.save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    stow.convert(tmp_path / "float", f"{tmp_path}/converted/", quantize=config)
    hf.quantize_(original, config)
    original.save_pretrained(tmp_path / "in memory")
    for name in ("on load", "shards", "converted", "in memory"):
        loaded, found = kind.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(found.values()), name
        assert torch.equal(loaded(**inputs)[0], expected), name
        assert loaded.num_parameters() == model.num_parameters(), name
    stow.convert(tmp_path / "converted", f"{tmp_path}/floats/", dequantize=True)
    floats = kind.from_pretrained(tmp_path / "floats")
    assert packed_share(floats) == 0
    assert error(floats(**inputs)[0], expected) < 0.15


@pytest.fixture
def folder(tmp_path):
    model = causal(tie_word_embeddings=True)
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(tmp_path / "float")
    tokenizer().save_pretrained(tmp_path / "float")
    stow.convert(tmp_path / "float", f"{tmp_path}/small/", quantize=IntxConfig())
    return tmp_path / "small"


def test_a_converted_folder_is_complete_and_runs_in_a_pipeline(folder):
    assert {file.name for file in folder.iterdir()} == {f.name for f in folder.with_name("float").iterdir()}
    generate = transformers.pipeline("text-generation", folder)
    assert isinstance(generate.model.lm_head.weight, IntxTensor)
    assert generate.model.generation_config.max_new_tokens == 5
    assert len(generate("The cat", max_new_tokens=5)[0]["generated_text"]) > len("The cat")


@pytest.mark.parametrize(
    ("change", "cause"), [({"hidden_act": "SILU"}, "SILU"), ({"vocab_size": "64"}, "vocab_size")]
)
def test_a_mistyped_config_is_named(tmp_path, change, cause):
    causal().save_pretrained(tmp_path / "float")
    file = tmp_path / "float" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(stow.UnsupportedError, match=rf"(?s)config\.json.*{cause}"):
        stow.convert(tmp_path / "float", f"{tmp_path}/small/", quantize=IntxConfig())
    assert not (tmp_path / "small").exists()


def test_a_model_can_be_saved_over_its_own_folder(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model(TOKENS).logits
    for most in ("20KB", "1GB", "30KB"):
        model.save_pretrained(folder, max_shard_size=most)
        assert stow.verify(folder)
        assert torch.equal(type(model).from_pretrained(folder)(TOKENS).logits, expected)


def test_save_pretrained_writes_the_file_that_convert_writes(folder):
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(saved := folder / "saved")
    ours, converted = (safetensors.torch.load_file(each / "model.safetensors") for each in (saved, folder))
    del ours["lm_head.weight"]  # a placeholder for the tied key, which the float folder had left out
    torch.testing.assert_close(ours, converted, rtol=0, atol=0, equal_nan=True)
    assert stow.verify(saved)


def test_saving_can_upload_too(folder, monkeypatch):
    model, pushed = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    monkeypatch.setattr(model, "push_to_hub", lambda *args, **options: pushed.append((args, options)))
    model.save_pretrained(folder, push_to_hub=True, private=True)
    assert pushed == [(("small",), {"private": True})]


def written_by(how, folder):
    target = folder.with_name("target")
    if how == "save_pretrained":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model.save_pretrained(target, max_shard_size="30KB")
    else:
        stow.convert(
            folder.with_name("float"), f"{target}/", quantize=IntxConfig() if how == "convert" else None
        )
    return target


@pytest.mark.parametrize("key", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize("how", ["convert", "save_pretrained", "convert to floats"])
def test_a_flipped_bit_is_refused(folder, how, key):
    target = written_by(how, folder)
    tensor = stow.load(target)[key]
    wanted = getattr(tensor, "codes", tensor).numpy().tobytes()
    (file,) = (file for file in target.glob("*.safetensors") if wanted in file.read_bytes())
    data = bytearray(file.read_bytes())
    data[data.index(wanted) + 5] ^= 1
    file.write_bytes(data)
    for options in ({}, {"device_map": "cpu"}):
        with pytest.raises(stow.DamagedFileError, match=key):
            transformers.AutoModelForCausalLM.from_pretrained(target, **options)


@pytest.mark.parametrize("options", [{}, {"device_map": "cpu"}], ids=str)
@pytest.mark.parametrize("how", ["convert", "convert to floats"])
def test_a_loaded_model_does_not_depend_on_its_files(folder, how, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(target := written_by(how, folder), **options)
    expected = model(TOKENS).logits
    with open(file := target / "model.safetensors", "r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(model(TOKENS).logits, expected)


@pytest.fixture(params=["quantized", "float"])
def load_quantized(request, folder):
    """From a quantized folder, or from a float one as it is read."""
    if request.param == "quantized":
        return partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
    return partial(
        transformers.AutoModelForCausalLM.from_pretrained,
        folder.with_name("float"),
        quantization_config=hf.TorchstowConfig(),
    )


def test_a_device_map_counts_packed_bytes(load_quantized):
    weights = list(load_quantized().parameters())
    room = 2 * sum(weight.nbytes for weight in weights)
    assert room < sum(4 * weight.numel() for weight in weights) / 2
    model = load_quantized(device_map="auto", max_memory={"cpu": room})
    assert not any(weight.is_meta for weight in model.parameters())


def placed(main, ends, layer):
    rest = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], main)
    return rest | {"model.embed_tokens": ends, "lm_head": ends, "model.layers.1": layer}


@pytest.mark.parametrize(
    ("main", "ends", "layer"),
    [
        ("cpu", "cpu", "disk"),
        ("cpu", "disk", "disk"),
        pytest.param(0, 0, "cpu", marks=pytest.mark.cuda),
        pytest.param(0, "cpu", "disk", marks=pytest.mark.cuda),
        pytest.param(0, "disk", 0, marks=pytest.mark.cuda),
    ],
)
@torch.no_grad()
def test_offloaded_weights_stay_packed_run_and_save(load_quantized, main, ends, layer, tmp_path):
    whole, tokens = load_quantized(device_map={"": main}), TOKENS.to(main)
    expected = whole(tokens).logits
    model = load_quantized(device_map=placed(main, ends, layer))
    for _ in range(2):
        assert torch.equal(model(tokens).logits, expected)
    assert any(weight.is_meta for weight in model.parameters())
    assert packed_share(model) == pytest.approx(packed_share(whole), abs=0.01)
    model.save_pretrained(tmp_path / "again")
    again = type(model).from_pretrained(tmp_path / "again", device_map={"": main})
    assert torch.equal(again(tokens).logits, expected)


def test_offloaded_experts_run(tmp_path):
    MODELS["mixtral"][0]().save_pretrained(tmp_path)
    load = partial(transformers.MixtralForCausalLM.from_pretrained, quantization_config=hf.TorchstowConfig())
    model = load(tmp_path, device_map=placed("cpu", "cpu", "disk"), offload_folder=tmp_path / "offload")
    assert torch.equal(model(TOKENS).logits, load(tmp_path)(TOKENS).logits)


def test_accelerate_offloads_a_tied_model_that_is_in_memory(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model(TOKENS).logits
    assert torch.equal(accelerate.cpu_offload(model, torch.device("cpu"))(TOKENS).logits, expected)


def test_offloaded_floats_are_not_quantized_in_place(folder):
    model = transformers.LlamaForCausalLM.from_pretrained(
        folder.with_name("float"), device_map=placed("cpu", "cpu", "disk")
    )
    with pytest.raises(stow.UnsupportedError, match=r"offloaded.*TorchstowConfig"):
        hf.quantize_(model, IntxConfig())


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_on_a_gpu_calibrates_itself_and_saves(dtype, tmp_path):
    model, tokens = causal(initializer_range=0.05).to("cuda", dtype), TOKENS.cuda()
    before, state = model(tokens).logits.float(), torch.cuda.get_rng_state()
    assert any(layer.calibrated for layer in hf.quantize_(model, IntxConfig(8, rotate=True)))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert 0 < error(model(tokens).logits.float(), before) < 0.05
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path, device_map="auto")
    assert again.lm_head.weight.codes.is_cuda
    assert torch.equal(again.lm_head.weight.codes, model.lm_head.weight.codes)


@pytest.mark.slow
def test_without_the_import_a_folder_fails_loudly(folder):
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder.with_name("saved"))
    code = """if True:
        import sys, transformers
        for folder in sys.argv[1:]:
            try:
                transformers.AutoModelForCausalLM.from_pretrained(folder)
            except RuntimeError:
                print("refused")
        """
    assert run_python(code, folder, folder.with_name("saved")).stdout == "refused\n" * 2


def test_a_language_model_calibrates_itself_on_load_or_in_memory(folder):
    source, config = folder.with_name("float"), IntxConfig(rotate=True)
    state = torch.get_rng_state()
    on_load = transformers.LlamaForCausalLM.from_pretrained(
        source, quantization_config=hf.TorchstowConfig(config)
    )
    in_memory = transformers.LlamaForCausalLM.from_pretrained(source)
    assert all(layer.calibrated for layer in hf.quantize_(in_memory, config))
    assert torch.equal(torch.get_rng_state(), state)
    in_memory.save_pretrained(folder)
    for model in (in_memory, transformers.LlamaForCausalLM.from_pretrained(folder)):
        assert model.lm_head.weight.config.rotate
        assert torch.equal(model(TOKENS).logits, on_load(TOKENS).logits)


def test_an_encoder_is_told_to_bring_its_own_samples():
    with pytest.raises(ValueError, match=r"can't write its own calibration text.*calibration="):
        hf.quantize_(MODELS["bert"][0](), IntxConfig(rotate=True))


def test_a_model_saves_after_the_plain_quantize(tmp_path):
    model = MODELS["gpt2"][0]()
    stow.quantize_(model, IntxConfig())
    assert model.transformer.h[0].attn.c_attn.weight.transposed
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)
    _, found = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not found["unexpected_keys"]  # the head's key is only a tie
    assert len(hf.quantize_(model).quantized) == 10
    assert model.is_quantized


def test_load_model_points_here_when_keys_are_renamed(tmp_path):
    build = MODELS["mixtral"][0]
    build().save_pretrained(tmp_path)
    with pytest.raises(stow.KeyMatchError, match=r"torchstow\.hf"):
        stow.load_model(build, tmp_path)


def test_a_dequantized_model_saves_as_an_ordinary_one(folder):
    model = stow.dequantize_(transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(folder)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert torch.equal(type(model).from_pretrained(folder)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_experts_cost_at_most_065_bits_more_than_their_codes(bits):
    model = causal("Mixtral", num_local_experts=4)
    hf.quantize_(model, IntxConfig(bits))
    experts = [weight for name, weight in model.named_parameters() if ".experts." in name]
    assert len(experts) == 2 * SIZES["num_hidden_layers"]
    assert all(weight.nbytes * 8 / weight.numel() <= bits + 0.65 for weight in experts)


@pytest.mark.parametrize("how", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("rotate", [False, True])
def test_each_way_of_running_experts_stays_packed(how, rotate, monkeypatch):
    model = MODELS["mixtral"][0]()
    model.set_experts_implementation(how)
    before = model(TOKENS).logits
    hf.quantize_(model, IntxConfig(8, rotate=rotate), calibration=[torch.randint(320, (4, 64))])
    monkeypatch.setattr(IntxTensor, "dequantize", lambda *_, **__: pytest.fail("it was unpacked"))
    with torch.no_grad():
        assert 0 < error(model(TOKENS).logits, before) < 0.03


def test_a_folder_with_a_version_1_manifest_keeps_its_meaning():
    expected = stow.load(GOLDEN / "manifest-1" / "values.pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(GOLDEN / "manifest-1")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for state in (model.state_dict(), stow.load(GOLDEN / "manifest-1" / "model.safetensors")):
        assert isinstance(state["lm_head.weight"], IntxTensor)
        assert all(torch.equal(state[key] + 0, values) for key, values in expected.items())


RELOAD = """
import sys, torch, transformers, torchstow.hf
torch.set_grad_enabled(False)
for folder in sys.argv[1:]:
    kind, inputs, expected = torch.load(f"{folder}/expected.pt")
    model = getattr(transformers, kind).from_pretrained(folder)
    assert torch.equal(model(**inputs)[0], expected), folder
"""


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_models_from_the_hub_come_back_the_same_in_a_fresh_process(tmp_path):
    cases = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", TEXT),
        "google/flan-t5-small": ("T5ForConditionalGeneration", MODELS["t5"][1]),
        "sentence-transformers/all-MiniLM-L6-v2": ("BertModel", TEXT),
        "facebook/dinov2-small": ("Dinov2Model", {"pixel_values": torch.randn(1, 3, 56, 56)}),
        str(tmp_path / "mixtral"): ("MixtralForCausalLM", TEXT),
    }
    MODELS["mixtral"][0]().save_pretrained(tmp_path / "mixtral")
    for name, (kind, inputs) in cases.items():
        model = getattr(transformers, kind).from_pretrained(name, quantization_config=hf.TorchstowConfig())
        assert packed_share(model) > 0.9, name
        model.save_pretrained(tmp_path / kind)
        torch.save((kind, inputs, model(**inputs)[0]), tmp_path / kind / "expected.pt")
    assert (tmp_path / "LlamaForCausalLM" / "model.safetensors").stat().st_size <= 92e6
    done = run_python(RELOAD, *(tmp_path / kind for kind, _ in cases.values()))
    assert done.returncode == 0, done.stderr
