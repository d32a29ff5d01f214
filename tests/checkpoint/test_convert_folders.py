"""Converting a model's folder: what goes along, what stays behind, and what may be at the target."""

import json
import os
import stat
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import torchstow as stow
import torchstow.hf  # so that transformers reads quantized folders
from torchstow import cli

pytestmark = pytest.mark.filterwarnings("ignore::torchstow.errors.PrecisionWarning")
Q4, Q8 = stow.IntxConfig(4), stow.IntxConfig(8)
IDS = torch.arange(8)[None]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def llama(width=32):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(hidden_size=width, **sizes)).eval()


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def contents():
    return {str(file): file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def assert_refused(says, *args, **options):
    before = contents()
    with pytest.raises(stow.UnsupportedError, match=says):
        stow.convert(*args, **options)
    assert contents() == before


@pytest.mark.parametrize("name", ["small", "Qwen2.5-0.5B-4bit", "out/v1.0"])
def test_a_new_name_becomes_a_folder(name):
    llama().save_pretrained("model")
    assert stow.convert("model", Path(name), quantize=Q4) == Path(name, "model.safetensors")
    assert cli.main(["convert", "model", f"{name}-cli", "--bits", "4"]) == 0
    assert torch.equal(loaded(name)(IDS).logits, loaded(f"{name}-cli")(IDS).logits)


def test_a_checkpoints_name_stays_a_file():
    llama().save_pretrained("model")
    assert all(stow.convert("model", name).is_file() for name in ("m.safetensors", "m.pt", "m.pth.tar"))
    write({"taken": "notes"})
    assert_refused("is a file", "model", "taken")


def test_an_adapter_keeps_its_names():
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(llama(), lora)).save_pretrained("adapter")
    torch.save({}, "adapter/training_args.bin")
    stow.convert("adapter", "half", dtype=torch.float16)
    back = peft.PeftModel.from_pretrained(llama(), "half")
    torch.testing.assert_close(back(IDS).logits, tuned(IDS).logits, atol=1e-3, rtol=0)
    assert not Path("half/config.json").exists()
    assert_refused("is an adapter", "adapter", "small", quantize=Q4)


def test_a_diffusion_model_keeps_its_name():
    write({"unet/config.json": "{}"})
    torch.save({"w": torch.ones(1)}, "unet/diffusion_pytorch_model.bin")
    assert stow.convert("unet", "new").name == "diffusion_pytorch_model.safetensors"


def test_only_the_models_own_files_go():
    stow.save({"w": torch.ones(1)}, "model/")
    own = {
        "config.json": json.dumps({"auto_map": {"AutoModel": "modeling_x.X"}}),
        "modeling_x.py": "from .layers import Y",
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}]),
        "1_Pooling/config.json": "{}",
    } | dict.fromkeys(["layers.py", "tokenizer.model", "chat_template.jinja", "LICENSE"], "")
    private = ["credentials.json", "aws_config.json", "train.py", ".env", "1_Pooling/key.pem", "logs/a.txt"]
    write({f"model/{name}": text for name, text in (own | dict.fromkeys(private, "secret")).items()})
    with pytest.warns(stow.TorchstowWarning, match=r"'credentials\.json'.* stayed behind"):
        stow.convert("model", "public")
    copied = {file.relative_to("public").as_posix() for file in Path("public").rglob("*") if file.is_file()}
    assert copied == {*own, "model.safetensors"}


@pytest.mark.posix
@pytest.mark.parametrize("shard", [None, "20kB"])
def test_private_files_stay_private(shard):
    llama().save_pretrained("model")
    for file in Path("model").iterdir():
        file.chmod(0o640 if file.name == "config.json" else 0o600)
    stow.convert("model", "copy", dtype=torch.bfloat16, max_shard_size=shard)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in Path("copy").iterdir()}
    assert (modes.pop("config.json"), set(modes.values())) == (0o640, {0o600})


@pytest.mark.parametrize("target", ["m", "m/model.safetensors", "m/model-00001-of-00003.safetensors"])
@pytest.mark.parametrize("shard", [None, "1kB"])
def test_one_shard_never_replaces_or_breaks_the_whole(target, shard):
    stow.save({key: torch.ones(1000) for key in "abc"}, "m/", max_shard_size="5kB")
    first = "m/model-00001-of-00003.safetensors"
    assert_refused("would break the sharded", first, target, dtype=torch.float16, max_shard_size=shard)
    assert list(stow.load(stow.convert(first, "m/first.safetensors"))) == ["a"]


@pytest.mark.parametrize(
    ("entry", "method"),
    [
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"load_in_8bit": True}, "bitsandbytes"),
    ],
)
def test_another_librarys_folder_is_not_quantized_but_can_be_copied(entry, method):
    write({"m/config.json": json.dumps({"quantization_config": entry})})
    safetensors.torch.save_file({"embed.weight": torch.ones(4, 32)}, "m/model.safetensors")
    assert_refused(f"quantized already, with {method}", "m", "m", quantize=Q4)
    stow.convert("m", "copy", dtype=torch.bfloat16)
    assert config("copy")["quantization_config"] == entry


def test_the_config_names_the_bits_that_the_weights_have():
    llama().save_pretrained("m")
    for options, bits in [({"quantize": Q8}, 8), ({"quantize": Q4}, 4), ({"dtype": torch.bfloat16}, 4)]:
        stow.convert("m", "m", **options)
        assert loaded("m").model.layers[0].mlp.up_proj.weight.config.bits == bits
        assert config("m")["quantization_config"]["recipe"]["*"]["bits"] == bits
    stow.convert("m", "m", dequantize=True)
    assert "quantization_config" not in config("m")


def test_a_folders_config_follows_weights_that_are_converted_into_it():
    (model := llama()).save_pretrained("m")
    stow.convert("m/model.safetensors", "m/model.safetensors", quantize=Q4)
    assert isinstance(loaded("m").lm_head.weight, stow.IntxTensor)
    stow.save({"model": model, "step": 1}, "run.pt")
    stow.convert("run.pt", "m", key="model")
    assert torch.equal(loaded("m")(IDS).logits, model(IDS).logits)
    stow.save(llama(64), "wide.pt")
    assert_refused("holds another model", "wide.pt", "m")
    assert_refused("holds another model", "run.pt", "m/model.safetensors")


@pytest.mark.parametrize(
    "name", ["config.json", "added_tokens.json", "adapter_config.json", "pytorch_model.bin"]
)
def test_a_folder_with_a_part_of_another_model_is_refused(name):
    llama().save_pretrained("model")
    write({f"old/{name}": "{}"})
    assert_refused(name, "model", "old")


def test_old_weights_never_hide_the_new():
    llama().save_pretrained("model")
    stow.save({"w": torch.ones(1)}, "old/")
    assert_refused("may take instead", "model", "old/pytorch_model.bin")
    write({"model/config.json": json.dumps(config("model") | {"transformers_weights": "model.safetensors"})})
    write({"old/README.md": "mine"})
    for shard in ("20kB", None):  # and each result can be replaced
        stow.convert("model", "old", max_shard_size=shard)
        assert torch.equal(loaded("old")(IDS).logits, llama()(IDS).logits)
    assert sorted(os.listdir("old")) == sorted([*os.listdir("model"), "README.md"])
