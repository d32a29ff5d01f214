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
   - how to send it, and what your colleague needs to run it
"""

# %%
# A model is a folder
# -------------------
# Weights alone are of no use to a colleague. ``config.json`` says what to build, the tokenizer's files say
# how text becomes numbers, and ``generation_config.json`` says when to stop. Lose that last one, and a chat
# model may talk on past the end of its answer.
#
# Give :func:`torchstow.convert` a model's folder, and it makes a new one with those files in it. Whatever
# else you keep beside the model, such as keys or data, stays behind. For a model of your own, make ``source``
# the folder that its ``save_pretrained`` wrote.

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt

import torchstow as stow
from torchstow import lab

lab.require("transformers", hub="HuggingFaceTB/SmolLM2-135M-Instruct")

from huggingface_hub import snapshot_download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"  # try "distilbert/distilgpt2"
wanted = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
source = Path(snapshot_download(NAME, allow_patterns=wanted))
print("the weights take", lab.human(stow.inspect(source).file_bytes))

# %%
# The weights stream through a few rows at a time, so this works for a model that is larger than your memory.
# For much less error in the same bytes, put ``rotate=True`` in the config. That has to run the model, so it
# needs memory for all of it, and takes minutes. :doc:`plot_24_outliers` explains it.

config = stow.IntxConfig(bits=4)  # try stow.IntxConfig(bits=4, rotate=True)

folder = Path("saved", f"{Path(NAME).name}-4bit")
folder.parent.mkdir(exist_ok=True)
stow.convert(source, folder, quantize=config, progress=True)

print(folder)
for file in sorted(folder.iterdir()):
    print(f"{lab.human(file.stat().st_size):>8}  {file.name}")


# %% plot

fig, ax = lab.figure("The weights shrink from 269 MB to 90. The other files stay at a few MB.", height=2.2)
sizes = {
    "weights, before": stow.inspect(source).file_bytes,
    "weights, after": stow.inspect(folder).file_bytes,
    "all other files": sum(f.stat().st_size for f in folder.iterdir() if f.suffix != ".safetensors"),
}
megabytes = {name: size / 1e6 for name, size in sizes.items()}
lab.bars(ax, megabytes, title=Path(NAME).name, xlabel="MB", colors=[lab.GREY, lab.BLUE, lab.GREY])
plt.show()


# %% checks

assert {"generation_config.json", "tokenizer.json"} <= {file.name for file in folder.iterdir()}, (
    "the folder should be complete"
)
assert round(megabytes["weights, after"]) == 90, f"the weights should take 90 MB: {megabytes}"

# %%
# ``config.json`` now records how the weights were made. That is how transformers knows whom to ask for them.

recorded = json.loads((folder / "config.json").read_text("utf-8"))["quantization_config"]
print(recorded["quant_method"], recorded["recipe"]["*"])

# %%
# From a shell, one command does all of that. With ``--size`` in place of ``--bits``, it
# :doc:`finds each layer's bits </howto/smaller>` for you.
#
# .. code-block:: bash
#
#    torchstow convert hf://owner/name my-model-4bit --bits 4 --rotate
#
# Send it
# -------
# Copy the whole folder in any way that you like. The weights have checksums, so a damaged copy is an error
# and not a worse model. Or put it on the Hugging Face Hub, with the ``hf`` command that came with
# transformers. Your colleague then gives its name there in place of a path. Leave out ``--private`` to
# publish it, if the original's licence allows that.
#
# .. code-block:: bash
#
#    hf auth login
#    hf upload your-team/my-model-4bit my-model-4bit . --private
#
# .. unverified:: The upload makes a repository that ``from_pretrained`` opens by its name.
#    :needs: an account on the Hub
#
# On your colleague's machine
# ---------------------------
# They need Torchstow, whose ``hf`` extra brings transformers along. If they can't install it, send
# :doc:`a file for another runtime <plot_23_runtimes>` instead.
#
# .. install:: hf
#
# A new process stands in for their machine. First they forget the import. Left to itself, transformers would
# skip a quantizer that it doesn't know, and hand back random weights. So the file has a tiny tensor under
# each weight's name, whose wrong shape makes it stop.

script = """
import sys
from transformers import AutoModelForCausalLM, pipeline

try:
    AutoModelForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError:
    print("Without the import: RuntimeError")

import torchstow.hf

write = pipeline("text-generation", sys.argv[1])
texts = write("The capital of France is", max_new_tokens=2, do_sample=False)
print("With it:", texts[0]["generated_text"])
"""
theirs = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
print(theirs.stderr if theirs.returncode else theirs.stdout)


# %% checks

assert "RuntimeError" in theirs.stdout and "Paris" in theirs.stdout, "it should fail loudly, and then answer"

# %%
# Exercise
# --------
# Your colleague's tool reads only float weights. Make them a float folder from the 4-bit one. The help of
# :func:`torchstow.convert` has the option. Will it be the original model again?

# %% exercise

from torchstow.lab.exercises.shipping import check_float_folder

floats = ...  # the new folder
check_float_folder(floats)

# %% solution
# Its weights are floats again, but with the 4-bit model's values. What rounding lost stays lost, so keep
# the original.

floats = Path("saved", f"{Path(NAME).name}-float")
stow.convert(folder, floats, dequantize=True)
check_float_folder(floats)

# %% trials

wrong = {"still quantized": folder, "the whole folder": floats / "model.safetensors"}
