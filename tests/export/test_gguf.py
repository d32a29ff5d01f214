import io

import gguf
import pytest
import torch
import transformers

import torchstow as stow
from gguf_models import EXPERTS, GEMMA, LLAMA_3, VARIANTS, YARN, export
from packed_weights import as_block_type
from small_models import TOKENS, causal, tokenizer
from torchstow import IntxConfig, cli
from torchstow.export.targets import gguf as target
from torchstow.lab import quality
from torchstow.llm.architectures.description import PROJECTIONS
from torchstow.llm.architectures.registry import describe
from torchstow.quant import ggml

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(("family", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_llama_cpp_computes_each_family_as_transformers_does(family, settings, tmp_path):
    assert export(causal(family, **settings), tmp_path).error < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_stay_narrow(dtype, tmp_path):
    model = causal().to(dtype)
    report = export(model, tmp_path)
    assert report.checks
    assert report.nbytes < 2.2 * model.num_parameters()


def test_a_quantized_model_is_checked_in_float32_whatever_its_dtype(tmp_path):
    def tolerance(dtype):
        stow.quantize_(model := causal().bfloat16().to(dtype), IntxConfig(4))
        return export(model, tmp_path).checks[0].tolerance

    assert tolerance(torch.bfloat16) == pytest.approx(tolerance(torch.float32), rel=0.1)


def written(path, name="blk.1.ffn_down.weight"):
    (tensor,) = (t for t in gguf.GGUFReader(path).tensors if t.name == name)
    return tensor.tensor_type.name, torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (IntxConfig(4), "Q4_0"),
        (IntxConfig(5, 64), "Q5_0"),
        (IntxConfig(8, None), "Q8_0"),
        (IntxConfig(1), "Q4_0"),
        (IntxConfig(4, weight_only=True), "Q4_0"),
        (IntxConfig(4, 64, zero_point=True), "Q5_0"),
    ],
    ids=str,
)
def test_quantized_weights_keep_their_exact_values(config, kind, tmp_path):
    model = causal()
    stow.quantize_(model, {"**": config})
    report = export(model, tmp_path)
    assert report.checks
    name, values = written(report.path)
    assert name == kind
    assert torch.equal(values, model.model.layers[1].mlp.down_proj.weight.dequantize())
    assert ("more bytes" in str(report.notes)) == (config.bits != int(kind[1]))


def test_llama_cpp_runs_a_mix_of_every_block_type_in_the_size_foretold(tmp_path):
    model = causal(hidden_size=256, intermediate_size=256)
    roles = describe(model).layers[1].modules
    chosen = dict(zip(PROJECTIONS, ggml.TYPES.values(), strict=True))
    size = target.overhead(model, tokenizer()) + sum(p.nbytes for p in model.parameters() if p.ndim > 1)
    for role, kind in chosen.items():
        weight = roles[role].weight
        size += kind.nbytes(weight.shape) - weight.nbytes
        roles[role].weight = torch.nn.Parameter(as_block_type(weight, kind), requires_grad=False)
    report = export(model, tmp_path)
    assert report.error < 0.1
    assert size - 1000 < report.nbytes <= size
    for role, kind in chosen.items():
        assert written(report.path, f"blk.1.{role}.weight")[0] == kind.name


@pytest.mark.parametrize(
    "config",
    [
        IntxConfig(5, 16),
        IntxConfig(8, zero_point=True),
        IntxConfig(rotate=True),
        IntxConfig(scale_dtype=torch.float32),
    ],
    ids=str,
)
def test_other_configs_are_refused_with_one_that_works(config, tmp_path):
    model = causal()
    stow.quantize_(model, config, calibration=[TOKENS])
    with pytest.raises(stow.ExportError, match=r"no type that holds 'model\..*IntxConfig\(bits=4\)"):
        export(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_other_architectures_and_a_missing_tokenizer_are_refused(tmp_path):
    with pytest.raises(stow.ExportError, match=r"GraniteForCausalLM is not one of.*target='onnx'"):
        export(causal("Granite"), tmp_path)
    with pytest.raises(stow.ExportError, match="Pass tokenizer="):
        export(causal(), tmp_path, tokenizer=None)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("Qwen2", {"head_dim": 32}, "needs a head_dim of"),
        ("Qwen3", {"attention_bias": True}, "no place for .*q_proj.bias"),
        ("Qwen3", {"rope_parameters": LLAMA_3}, "can't scale positions by 'llama3'"),
        ("Qwen2", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "YaRN's beta_fast"),
        ("Qwen3Moe", EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob=True"),
        ("Qwen3Moe", EXPERTS | {"mlp_only_layers": [0]}, "a part of it is missing"),
        ("Gemma3", GEMMA | {"query_pre_attn_scalar": 16}, "query_pre_attn_scalar=32"),
        ("Gemma3", GEMMA | {"use_bidirectional_attention": True}, "see later ones"),
        ("Gemma3", GEMMA | {"hidden_activation": "silu"}, "unlike in a stock Gemma3"),
        ("SmolLM3", {"no_rope_layer_interval": 2}, "every fourth layer"),
    ],
)
def test_variants_that_llama_cpp_lacks_are_refused_without_it(family, settings, message):
    with pytest.raises(stow.ExportError, match=message):
        target.prepare(causal(family, **settings), tokenizer())


def test_a_forward_hook_is_refused():
    model = causal()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + 1)
    with pytest.raises(stow.ExportError, match=r"'model.norm' has a forward hook"):
        target.prepare(model, tokenizer())


def test_a_cast_model_has_exact_rope_factors(tmp_path):
    def factors(dtype):
        target.write(causal(rope_parameters=LLAMA_3).to(dtype), tokenizer(), path := tmp_path / str(dtype))
        (tensor,) = (t for t in gguf.GGUFReader(path).tensors if t.name == "rope_freqs.weight")
        return tensor.tensor_type.name, tensor.data.tolist()

    assert factors(torch.bfloat16) == factors(torch.float32)
    assert factors(torch.float16)[1][-1] == pytest.approx(LLAMA_3["factor"])


def test_the_file_has_the_models_sampling_and_nothing_local(tmp_path):
    model, example = causal(), torch.randint(320, (1, 12))
    model.config.name_or_path = "/home/someone/secret-project"
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=20)
    first = export(model, tmp_path).path.read_bytes()
    (tmp_path / "elsewhere").mkdir()
    path = stow.export(
        model, example, tmp_path / "elsewhere/n.gguf", target="gguf", tokenizer=tokenizer()
    ).path
    assert path.read_bytes() == first
    assert b"secret" not in first
    fields = gguf.GGUFReader(path).fields
    assert [fields[f"general.sampling.{name}"].contents() for name in ("temp", "top_k")] == [0.5, 20]


@pytest.mark.cuda
@pytest.mark.parametrize("bits", [None, 4])
def test_a_model_on_cuda_gives_the_same_file(bits, tmp_path):
    model = causal(rope_parameters=LLAMA_3)
    if bits:
        stow.quantize_(model, IntxConfig(bits))
    expected = export(model, tmp_path).path.read_bytes()
    assert export(model.cuda(), tmp_path).path.read_bytes() == expected


def test_a_wrong_file_is_not_put_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "_pair_rows", lambda rows, head_size: rows)
    with pytest.raises(stow.ExportError, match="does not compute what the model does"):
        export(causal(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_without_llama_cpp_the_report_says_that_nothing_was_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "find_spec", lambda name: None if name == "llama_cpp" else name)
    assert "pip install llama-cpp-python" in export(causal(), tmp_path).notes[0]


@pytest.mark.hub
def test_from_a_name_on_the_hub_to_a_chat_in_llama_cpp_and_in_ours(tmp_path, monkeypatch, capsys):
    import llama_cpp

    path = stow.convert(f"hf://{SMOL}", tmp_path / "m.gguf", quantize=IntxConfig(4), calibration=False)
    own = transformers.AutoTokenizer.from_pretrained(SMOL)
    llama = llama_cpp.Llama(str(path), verbose=False, n_threads=1)
    text = quality.evaluation_text()[:20_000]
    assert llama.tokenize(text.encode()) == own(text)["input_ids"]
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    answer = llama.create_chat_completion(chat, temperature=0, max_tokens=12)
    assert answer["usage"]["prompt_tokens"] == len(
        own.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    )
    assert "Paris" in answer["choices"][0]["message"]["content"]
    monkeypatch.setattr("sys.stdin", io.StringIO(chat[0]["content"]))
    assert cli.main(["chat", str(path), "--max-new-tokens", "12"]) == 0
    assert "Paris" in capsys.readouterr().out
