"""
A real model from start to end
==============================

Map SmolLM2 from the Hub, quantize it to 4 bits, save it, and generate text from it in a new process.

**tl;dr** Three calls: :func:`torchstow.load_model`, :func:`torchstow.quantize_` and :func:`torchstow.save`.
The file shrinks from 269 MB to 76, and the model runs straight from it. It is a measurably different
model: this one is small, and small models feel quantization most.

.. lesson::
   :track: quantization
   :order: 3
   :seconds: 40
   :read-first: plot_04_quantized

   - how to quantize a model from the Hugging Face Hub, and generate text with it
   - how to measure what that saves and what it costs
"""

# %%
# Map the checkpoint
# ------------------
# The Hugging Face Hub is a public store of models. Its file holds weights and no code, so we need a function
# that builds the model. Nothing in :func:`torchstow.load_model` is specific to transformers, and yet it gives
# what ``from_pretrained`` gives. The file leaves out the head, which is tied to the embedding.

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab
from torchstow.lab import quality

lab.require("transformers", hub="HuggingFaceTB/SmolLM2-135M-Instruct")

import transformers
from huggingface_hub import hf_hub_download

transformers.logging.disable_progress_bar()

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
source = Path(hf_hub_download(NAME, "model.safetensors"))
config = transformers.AutoConfig.from_pretrained(NAME)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)


def build():
    return transformers.AutoModelForCausalLM.from_config(config).eval()


model = stow.load_model(build, source)
print(f"{model.num_parameters():,} parameters in {model.dtype}, {lab.human(source.stat().st_size)}")

# %% checks

sample = torch.tensor([tokenizer("Hello, world").input_ids])
stock = transformers.AutoModelForCausalLM.from_pretrained(NAME)

assert torch.equal(model(sample).logits, stock(sample).logits), (
    "load_model should give what from_pretrained gives"
)
assert model.lm_head.weight is model.model.embed_tokens.weight, "the head should be tied to the embedding"

# %%
# Quantize and save
# -----------------
# We run in float32, which any CPU is good at, and first note what the original predicts on some English
# prose. Then every matrix is packed, the embedding included, and one copy serves the head too.

model = stow.load_model(build, source, dtype=torch.float32)
batches = quality.token_batches(tokenizer, quality.evaluation_text(), count=3, length=192)
reference = quality.log_probabilities(model, batches)

report = stow.quantize_(model, stow.IntxConfig(bits=4, group_size=32))
packed = lab.scratch() / "smollm2-4bit.pt"
stow.save(model, packed)
print(len(report.quantized), "weights quantized;", lab.human(packed.stat().st_size), "on disk")


# %% checks

assert not report.skipped, "every matrix should be quantized"
assert round(source.stat().st_size / 1e6) == 269 and round(packed.stat().st_size / 1e6) == 76, (
    "the file should shrink from 269 MB to 76"
)

# %%
# Generate in a new process
# -------------------------
# This is all that a deployment needs. The quantized file goes into the same constructor, and ``generate``
# works as ever, with each linear layer on Torchstow's native kernel. In a model this small most of the
# remaining time is Python; the :doc:`benchmarks </benchmarks>` show how to compile that away.

script = """
import json, sys, time
import torchstow as stow
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

name, path, question = sys.argv[1:]
config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
model = stow.load_model(lambda: AutoModelForCausalLM.from_config(config).eval(), path)

chat = [{"role": "user", "content": question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
start = time.perf_counter()
new = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1]:]
speed = len(new) / (time.perf_counter() - start)
print(json.dumps([tokenizer.decode(new, skip_special_tokens=True), speed, stow.kernel_path()]))
"""
command = [sys.executable, "-c", script, NAME, packed, "What is the capital of France?"]
answer, speed, kernel = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
print(answer)
print(f"({speed:.0f} tokens a second with the prompt, on the {kernel} kernel)")


# %% checks

assert "Paris" in answer and kernel != "reference", (
    f"the answer should name Paris, from a native kernel: {answer!r}"
)

# %%
# What it saves, and what it costs
# --------------------------------
# Both files are mapped, so after a forward pass their weights are file-backed memory, which processes share.
# The kernels read the packed bytes in place, and keep no copy.
#
# A model this small gets facts wrong, quantized or not, so one answer proves little. We compare predictions
# at every position of the prose. *KL divergence* measures how far apart two sets of probabilities are, and is
# 0 for identical ones. At about 0.3, this model picks the original's favourite token some seven times in ten.
# :doc:`plot_13_quality` shows how to do better.


def load_and_run(path):
    loaded = stow.load_model(build, path)
    with torch.no_grad():
        loaded(torch.tensor([[1, 2, 3]]))
    return loaded


def warm_up():
    """Import transformers' model code outside the measurement."""
    with torch.device("meta"):
        build()


before, after = (lab.probe(load_and_run, path, setup=warm_up) for path in (source, packed))
agreement = quality.agreement(model, batches, reference)
print(f"KL divergence {agreement.kl:.2f}; anonymous memory {lab.human(after.anonymous)}")


# %% plot

fig, axes = lab.figure(
    "Three bar charts compare the original with the 4-bit model. The file falls from 269 to 76 MB, memory "
    "falls about as much, and the 4-bit model picks the same next token about 70 percent of the time.",
    ncols=3,
    height=2.2,
    sharey=True,
)
panels = [
    ("File", "MB", source.stat().st_size / 1e6, packed.stat().st_size / 1e6),
    ("Memory in use", "MB, mapped or not", *((u.anonymous + u.file_backed) / 1e6 for u in (before, after))),
    ("Same next token", "% of positions", 100, 100 * agreement.top1),
]
for ax, (title, unit, old, new) in zip(axes, panels, strict=True):
    values = {"original": old, "4-bit": new}
    lab.bars(ax, values, title=title, xlabel=unit, colors=[lab.GREY, lab.BLUE], label="{:.0f}".format)
plt.show()


# %% checks

assert after.anonymous < 0.3 * packed.stat().st_size and after.file_backed < 0.35 * before.file_backed, (
    "the packed weights should stay mapped, and be a third of the size"
)
assert 0.2 < agreement.kl < 0.35 and 0.65 < agreement.top1 < 0.8, (
    f"KL should be about 0.3, with 7 tokens in 10 the same: {agreement}"
)

# %%
# Exercise
# --------
# :func:`torchstow.convert` takes a source, a target, and the options ``quantize=`` and ``dtype=``. Use it to
# make the same quantized file from ``source`` without building the model at all.

# %% checker


@lab.checker
def check(path):
    made = stow.load_model(build, path)
    assert isinstance(made.lm_head.weight, stow.IntxTensor), "The weights are still floats. Pass quantize=."
    assert made.dtype == torch.float32, "This page runs in float32. Pass dtype= too."
    assert torch.equal(made(sample).logits, model(sample).logits), "Use the same bits and group size."


# %% exercise

converted = ...  # what stow.convert returns
check(converted)

# %% solution
# It streams the file through the same quantizer, a few rows at a time.

converted = stow.convert(
    source, packed.with_name("streamed.pt"), quantize=stow.IntxConfig(), dtype=torch.float32
)
check(converted)
