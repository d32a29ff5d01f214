"""
A 4-bit folder for a colleague
==============================

Turn a model from the Hub into a small folder that transformers loads in one line.

**tl;dr** :func:`torchstow.convert` takes a model's folder, and writes a complete quantized one. Whoever gets
it imports ``torchstow.hf``, and calls ``from_pretrained`` or ``pipeline`` as always. If they forget the
import, they get an error and not a broken model.

.. lesson::
   :track: shipping
   :order: 1
   :seconds: 30
   :read-first: plot_07_real_model

   - what a model's folder holds besides its weights
   - how to quantize all of it without loading the model
"""

# %%
# A model is a folder
# -------------------
# Weights alone are of no use to a colleague. ``config.json`` says what to build, the tokenizer's files say
# how text becomes numbers, and ``generation_config.json`` says when to stop. Lose that last one, and a chat
# model may talk on past the end of its answer.
#
# Give :func:`torchstow.convert` a folder, or ``hf://`` and a name on the Hub, and it makes a new folder with
# those files in it. Whatever else you keep beside the model, such as keys or data, stays behind. The weights
# stream through a few rows at a time, so this works for a model that is larger than your memory. From a shell
# it is ``torchstow convert hf://owner/name SmolLM2-135M-4bit --bits 4``.

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt

import torchstow as stow
from torchstow import lab

lab.require("transformers", hub="HuggingFaceTB/SmolLM2-135M-Instruct")

from huggingface_hub import snapshot_download

wanted = ["*.json", "*.txt", "model.safetensors"]
source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))
folder = Path("saved/SmolLM2-135M-4bit")
folder.parent.mkdir(exist_ok=True)
stow.convert(source, folder, quantize=stow.IntxConfig(bits=4))

for file in sorted(folder.iterdir()):
    print(f"{lab.human(file.stat().st_size):>8}  {file.name}")


# %% plot

fig, ax = lab.figure("The weights shrink from 269 MB to 76. The other files stay at a few MB.", height=2.2)
sizes = {
    "weights, before": (source / "model.safetensors").stat().st_size,
    "weights, after": (folder / "model.safetensors").stat().st_size,
    "all other files": sum(f.stat().st_size for f in folder.iterdir() if f.suffix != ".safetensors"),
}
megabytes = {name: size / 1e6 for name, size in sizes.items()}
lab.bars(ax, megabytes, title="SmolLM2-135M", xlabel="MB", colors=[lab.GREY, lab.BLUE, lab.GREY])
plt.show()


# %% checks

assert {"generation_config.json", "tokenizer.json"} <= {file.name for file in folder.iterdir()}, (
    "the folder should be complete"
)
assert sizes["weights, after"] < 78e6, "the weights should take under 78 MB"

# %%
# The config now records how the weights were made. That is how transformers knows whom to ask for them.

recorded = json.loads((folder / "config.json").read_text("utf-8"))["quantization_config"]
print(recorded["quant_method"], recorded["recipe"]["*"])

# %%
# On your colleague's machine
# ---------------------------
# A new process stands in for it. First they forget the import. Left to itself, transformers would skip a
# quantizer that it doesn't know, and hand back random weights. So the file has a tiny tensor under each
# weight's name, whose wrong shape makes it stop.

script = """
import sys
from transformers import AutoModelForCausalLM, pipeline

try:
    AutoModelForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError:
    print("Without the import: RuntimeError")

import torchstow.hf

chat = pipeline("text-generation", sys.argv[1])
question = [{"role": "user", "content": "What is the capital of France?"}]
turns = chat(question, max_new_tokens=7, do_sample=False)
print("With it:", turns[0]["generated_text"][-1]["content"])
"""
said = subprocess.run(
    [sys.executable, "-c", script, folder], capture_output=True, text=True, check=True
).stdout
print(said)


# %% checks

assert "RuntimeError" in said and "Paris" in said, "it should fail loudly, and then answer"

# %%
# The file has checksums, so a damaged copy is an error too. For less error in the same bytes, add
# ``rotate=True`` or ``--rotate``: :doc:`plot_24_outliers` explains it.
#
# Exercise
# --------
# Your colleague's tool reads only float weights. Make them a float folder from the 4-bit one. The help of
# :func:`torchstow.convert` has the option. Will it be the original model again?

# %% exercise

from torchstow.lab.exercises.shipping import check_float_folder

floats = ...  # the new folder
check_float_folder(floats)

# %% solution
# It has the original's size, and the 4-bit model's values. What rounding lost stays lost, so keep the
# original.

floats = Path("saved/SmolLM2-135M-float")
stow.convert(folder, floats, dequantize=True)
check_float_folder(floats)

# %% trials

wrong = {"still quantized": folder, "the whole folder": floats / "model.safetensors"}
