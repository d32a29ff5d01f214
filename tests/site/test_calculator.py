"""The memory calculator, against small models whose memory is measured."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from playwright.sync_api import expect

import torchstow as stow
from page_controls import RESULTS, SWEEP, sweep
from torchstow import lab

pytestmark = [pytest.mark.site, pytest.mark.slow]

#: How far a peak may be from the measured one. The page states it.
TOLERANCE = 0.1
LENGTH, BATCH, RANK = 64, 4, 4
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "phi3", "smollm3"], LLAMA),
    **dict.fromkeys(["qwen3", "gemma3_text"], LLAMA | {"head_dim": 32}),
    "mixtral": LLAMA | {"intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": LLAMA | {"moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2},
    # With dropout, attention on the CPU keeps its scores, which a GPU's kernel doesn't.
    "gpt2": {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 128, "vocab_size": 384, "attn_pdrop": 0},
}


@pytest.fixture
def calculator(site_url, page):
    page.goto(site_url + "playground/calculator.html")
    return page.locator("[data-control=memory]")


def shown_for(calculator, config, **settings):
    text = config if isinstance(config, str) else json.dumps(config)
    (shown,) = calculator.evaluate(SWEEP, [{"model": "your config.json", "config": text, **settings}])
    return {name: float(value) for name, value in shown.items()}


def build_from(config, dtype=torch.float32):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=dtype
    )


def count_parameters(config):
    with torch.device("meta"):
        return build_from(config).num_parameters()


def bytes_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def peak_of(work, folder):
    """The most that the tensors which ``work`` makes take at once, as the allocator reports it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    run.export_chrome_trace(str(trace := folder / "trace.json"))
    events = [each for each in json.loads(trace.read_text())["traceEvents"] if each["name"] == "[memory]"]
    changes = [each["args"]["Bytes"] for each in sorted(events, key=lambda each: each["ts"])]
    return int(torch.tensor(changes).cumsum(0).max())


def measure(config, job, precision, checkpointing, folder):
    """The parts that can be counted exactly, and the peak."""
    model = build_from(
        config, torch.float32 if precision in ("float32", "mixed (autocast)") else torch.bfloat16
    )
    if precision.endswith("-bit"):
        fragile = dict.fromkeys(["embed_tokens", "lm_head"], stow.IntxConfig(8))
        stow.quantize_(model, {"*": stow.IntxConfig(int(precision[0])), **fragile})
    tokens = torch.randint(3, config["vocab_size"], (BATCH, LENGTH))
    if job == "generate":
        parts, made = {"weights": bytes_of(model.parameters())}, []
        options = {"max_new_tokens": 1, "return_dict_in_generate": True, "pad_token_id": 0}
        peak = peak_of(lambda: made.append(model.eval().generate(tokens, **options)), folder)
        cache = bytes_of(
            each for layer in made[0].past_key_values.layers for each in (layer.keys, layer.values)
        )
        return parts | {"key-value cache": cache}, parts["weights"] + peak

    if checkpointing:
        model.gradient_checkpointing_enable()
    if job == "fine-tune with LoRA":
        layers = {
            name
            for name, layer in model.base_model.named_modules()
            if name.endswith(("proj", "c_attn", "c_fc"))
        }
        model = get_peft_model(model, LoraConfig(r=RANK, target_modules=layers))
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)

    def step():
        with torch.autocast("cpu", enabled=precision == "mixed (autocast)"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()

    step()  # the gradients stay, as they do while they are accumulated
    parts = {
        "weights": bytes_of(model.parameters()),
        "gradients": bytes_of(weight.grad for weight in trained),
        "optimizer": bytes_of(
            each for state in optimizer.state.values() for each in state.values() if each.ndim
        ),
    }
    return parts, sum(parts.values()) + peak_of(step, folder)


GENERATE, LORA, TRAIN = "generate", "fine-tune with LoRA", "train all weights"
CASES = [
    *((family, job, "bfloat16", False) for family in SMALL for job in (GENERATE, LORA, TRAIN)),
    *(
        ("llama", job, precision, False)
        for job in (GENERATE, LORA)
        for precision in ("float32", "8-bit", "4-bit")
    ),
    *(("llama", TRAIN, precision, False) for precision in ("float32", "mixed (autocast)")),
    *((family, LORA, "bfloat16", True) for family in ("llama", "qwen3_moe", "gpt2")),
    ("gemma3_text", LORA, "float32", True),
    ("llama", TRAIN, "mixed (autocast)", True),
    ("qwen3", TRAIN, "float32", True),
]


@pytest.mark.filterwarnings("ignore")
def test_each_job_is_as_measured(calculator, tmp_path, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # each thread has buffers, which would not be small beside so small a model
    ratios = {}
    for case in CASES:
        family, job, precision, checkpointing = case
        config = {"model_type": family, **SMALL[family]}
        parts, peak = measure(config, job, precision, checkpointing, tmp_path)
        settings = {"training" if job == TRAIN else "precision": precision, "checkpointing": checkpointing}
        shown = shown_for(calculator, config, job=job, length=0, batch=2, rank=0, **settings)
        assert {name: shown[name] for name in parts} == parts, case
        ratios[case] = round(shown["peak"] / peak, 3)
    assert not {case: ratio for case, ratio in ratios.items() if abs(ratio - 1) > TOLERANCE}


#: As their makers' files have them.
PUBLISHED = {
    "GPT-2": 124_439_808,
    "SmolLM2 135M": 134_515_008,
    "Qwen3 0.6B": 596_049_920,
    "Gemma 3 1B": 999_885_952,
    "Llama 3.2 1B": 1_235_814_400,
    "Llama 3.2 3B": 3_212_749_824,
    "Qwen3 4B": 4_022_468_096,
    "Mistral 7B v0.3": 7_248_023_552,
    "Qwen2.5 7B Instruct": 7_615_616_512,
    "Llama 3.1 8B": 8_030_261_248,
    "Qwen3 30B-A3B": 30_532_122_624,
    "Qwen3 32B": 32_762_123_264,
    "Llama 3.1 70B": 70_553_706_496,
}


def test_presets_have_their_published_sizes(calculator):
    names = list(lab.explore_memory().data["presets"])
    assert {name: shown["parameters"] for (name,), shown in sweep(calculator, model=names)} == PUBLISHED


def test_a_config_counts_as_transformers_builds_it(calculator):
    """With what it leaves out, with biases, and as transformers writes it again."""
    for family, sizes in SMALL.items():
        config = {"model_type": family, **sizes}
        biased = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
        full = transformers.AutoConfig.for_model(**config)
        bare = {key: value for key, value in config.items() if key != "head_dim"}
        for each in (bare, config | {key: True for key in biased if hasattr(full, key)}):
            assert shown_for(calculator, each)["parameters"] == count_parameters(each), each
        printed = "\ufeff" + repr(full).replace("  ", "\N{NO-BREAK SPACE} ")
        printed = printed.rstrip().removesuffix("}") + ', "limit": Infinity,\n}'
        assert shown_for(calculator, printed)["parameters"] == count_parameters(config), family
    with_pictures = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", **LLAMA}}
    assert shown_for(calculator, with_pictures)["parameters"] == count_parameters(
        with_pictures["text_config"]
    )


def test_a_config_that_cannot_be_counted_is_refused_by_name(calculator):
    llama = {"model_type": "llama", **LLAMA}
    for says, config in {
        "Paste the contents": "",
        "not JSON": json.dumps(llama)[:-20],
        "model_type is <b>bert": llama | {"model_type": "<b>bert"},
        "no model_type": LLAMA,
        "lacks hidden_size": {"model_type": "llama"},
        "num_hidden_layers must be a positive whole number, not -1": llama | {"num_hidden_layers": -1},
    }.items():
        assert shown_for(calculator, config) == {}
        expect(calculator.locator(".stow-error")).to_contain_text(says)


def test_the_verdict_follows_the_memory_and_only_inputs_that_matter_show(calculator):
    sizes = [2, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80]
    verdicts = set()
    for (_, gigabytes), shown in sweep(calculator, job=[GENERATE, LORA, TRAIN], memory=sizes):
        share = shown["peak"] / (gigabytes * 1e9)
        assert shown["fits"] == (1 if share <= 0.85 else 0.5 if share <= 1 else 0)
        verdicts.add(shown["fits"])
    assert len(verdicts) == 3
    expect(calculator.get_by_label("LoRA rank")).to_be_hidden()
    calculator.locator("[name=job]").select_option(LORA)
    before = calculator.evaluate(RESULTS)["gradients"]
    calculator.get_by_label("LoRA rank").press("ArrowRight")
    assert int(calculator.evaluate(RESULTS)["gradients"]) == 2 * int(before)


def build():
    return torch.nn.Sequential(*(torch.nn.Linear(2000, 2000, bias=False) for _ in range(8)))


def copied(path, **options):
    (model := build()).load_state_dict(state := torch.load(path, **options))
    return model, state


def assigned(path):
    with torch.device("meta"):
        model = build()
    model.load_state_dict(torch.load(path), assign=True)
    return model


def used(path, **options):
    model = stow.load_model(build, path, **options)
    return model, [weight.sum() for weight in model.parameters()]


def test_each_way_of_loading(calculator, tmp_path):
    """The multiples of the file and of the built model are measured, and then must hold over the range."""
    ways = {
        "build, then load_state_dict": copied,
        "the same, with mmap=True": lambda path: copied(path, mmap=True),
        "meta and assign, no mmap": assigned,
        "stow.load_model": used,
        "stow.load_model, with mmap=True": lambda path: used(path, mmap=True),
    }
    torch.save(build().bfloat16().state_dict(), path := tmp_path / "m.pt")
    multiples = {"stow.load_model, sharded": None}  # the ranks' own tests measure that each reads its share
    for name, way in ways.items():
        usage = lab.probe(way, path, setup=lambda: assigned(path) and None)
        own, shared = (round(nbytes / path.stat().st_size) for nbytes in (usage.anonymous, usage.file_backed))
        multiples[name] = own // 2, own % 2, shared  # the built model is twice this file
    precisions = ["bfloat16", "float32", "8-bit", "4-bit"]
    for (_, model, precision, way, ranks), shown in sweep(
        calculator,
        job=["load"],
        model=["Llama 3.1 8B"],
        precision=precisions,
        way=multiples,
        ranks=[1, 2, 4, 8],
    ):
        if not multiples[way] and "bit" in precision:
            assert shown == {}
            continue
        built, files, shared = multiples[way] or (0, 1 / ranks, 0)
        own = built * 4 * PUBLISHED[model] + files * shown["file"]
        assert (shown["peak"], shown["mapped"]) == (ranks * own, shared * shown["file"]), (
            model,
            precision,
            way,
        )
