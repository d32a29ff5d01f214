"""
Shipping to llama.cpp and ONNX Runtime
======================================

Send a language model to llama.cpp and an encoder to ONNX Runtime, with their weights still packed.

**tl;dr** Both are targets of :func:`torchstow.export`. Neither file needs Python or Torchstow to run, and
neither rounds your weights again. Each is run in its own runtime, beside your model, before it is put in
place.

.. lesson::
   :track: shipping
   :order: 4
   :seconds: 50
   :read-first: plot_07_real_model plot_14_deploy

   - how to write a GGUF file that llama.cpp chats from
   - how to write an ONNX file that takes any batch size and length
   - what to send with each, and what the errors in the reports mean
"""

# %%
# A language model for llama.cpp
# ------------------------------
# llama.cpp runs language models on laptops, and many chat programs are built on it. It has its own code for
# each family of models, so its GGUF files hold no program: only sizes, weights and the tokenizer. Torchstow
# writes Llama, Mistral, Qwen2, Qwen3, Phi-3 and Gemma 3, and models that are built like them, as SmolLM2 is.
# Another family, such as GPT-2, is refused: :ref:`this table <gguf-limits>` has the details.

import copy
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab

lab.require(
    "transformers",
    "gguf",
    "llama_cpp",
    "onnxscript",
    "onnxruntime",
    hub="HuggingFaceTB/SmolLM2-135M-Instruct",
)

import llama_cpp
import numpy as np
import onnxruntime
import tokenizers
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from torchstow import hf

transformers.logging.disable_progress_bar()
folder = Path("saved/runtimes")
folder.mkdir(parents=True, exist_ok=True)

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"  # try "HuggingFaceTB/SmolLM2-360M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)

# %%
# Our 4-bit weights in groups of 32 are the type that llama.cpp calls ``Q4_0``, so the export only reorders
# their bits. Whatever care went into rounding them is kept. So for a file that you will ship, *calibrate*:
# let the model write some text, and fit the rounding to that. It takes minutes, which is why this page skips
# it, and the :ref:`benchmarks <quality>` show what it gains. Leave out ``rotate=True``, though: llama.cpp has
# no such step.

calibrate = False  # try True

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
samples = hf.sample_batches(model) if calibrate else None
hf.quantize_(model, stow.IntxConfig(bits=4), calibration=samples)

example = tokenizer("A short text to check the file on.", return_tensors="pt").input_ids
gguf = stow.export(model, example, folder / f"{Path(NAME).name}.gguf", target="gguf", tokenizer=tokenizer)
print(gguf)

# %%
# The *error* says how far llama.cpp's outputs are from those of the quantized model, as a share of their
# size: 2.0e-02 would be 2%. It is not what quantizing cost. Both round each layer's inputs, and a difference
# in the last bit can tip one to the next step. What is *allowed* comes from running this model with its
# rounding disturbed, and a file that is further off is refused. So an error below that, even one of several
# percent, is noise, and needs nothing from you.
#
# From here on nothing of ours is involved. Send this one file: the tokenizer is in it, and so is the chat
# template, which marks who is speaking. To run it in Python, ``pip install llama-cpp-python``.

question = "What is the capital of France?"  # try "Why is the sky blue?"

llama = llama_cpp.Llama(str(gguf.path), verbose=False)
turns = [{"role": "user", "content": question}]
answer = llama.create_chat_completion(turns, temperature=0, max_tokens=30)["choices"][0]["message"]
print(answer["content"])


# %% checks

assert gguf.checks and "Paris" in answer["content"], "the file should be checked, and name Paris"

# %%
# From a shell, one command calibrates and writes the file:
#
# .. code-block:: bash
#
#    torchstow convert hf://owner/name model.gguf --bits 4
#
# An encoder for ONNX Runtime
# ---------------------------
# An *encoder* turns a text into a vector, so that texts with near meanings get near vectors. That is how
# search by meaning works. ONNX files hold a traced program, so they suit any architecture, and ONNX Runtime
# runs them from C#, Java, JavaScript and more. We trace a small wrapper, so that the file does the whole job.
# The encoder is a second download from the Hub.


class Embedder(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        total = (states * attention_mask[..., None]).sum(1)  # padding counts for nothing
        return torch.nn.functional.normalize(total)


ENCODER = "sentence-transformers/all-MiniLM-L6-v2"  # try "intfloat/e5-small-v2"
splitter = AutoTokenizer.from_pretrained(ENCODER)
original = Embedder(AutoModel.from_pretrained(ENCODER)).eval()
bits = 8  # try 4

embedder = copy.deepcopy(original)
stow.quantize_(embedder, stow.IntxConfig(bits))

texts = ["How do I reset my password?", "The parcel arrived two days late, and its box was wet."]
inputs = dict(splitter(texts, padding=True, return_tensors="pt", return_token_type_ids=False))
cost = stow.compare(original, embedder, inputs)
print(f"quantizing moved the vectors by {cost.error:.0%} of their length")

# %%
# That is what quantizing cost. A vector that moves by 2% of its length turns by one degree, and at 8% by
# under five, while this encoder puts unrelated texts nearly 90 degrees apart. So clear matches stay, and only
# near ties change places. At 4 bits its vectors move by about a quarter, to save a mere 5 MB. For any model,
# :func:`torchstow.shrink_` finds the smallest file within an error that you name.
#
# An ONNX file takes token ids, and has no tokenizer in it. Save that beside it, and send the folder.

shipped = folder / Path(ENCODER).name
splitter.save_pretrained(shipped)

sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
shapes = {"input_ids": sizes, "attention_mask": sizes}
report = stow.export(
    embedder, (), shipped / "model.onnx", target="onnx", kwargs=inputs, dynamic_shapes=shapes
)
print(report)

# %%
# Whoever gets it needs ``pip install onnxruntime tokenizers``, and no PyTorch. The file takes NumPy arrays,
# under the names of ``forward``'s arguments. Here it gets another number of texts than it was traced with,
# and another length.

session = onnxruntime.InferenceSession(shipped / "model.onnx")
reader = tokenizers.Tokenizer.from_file(str(shipped / "tokenizer.json"))
reader.enable_padding()
reader.enable_truncation(512)


def embed(*texts):
    encoded = reader.encode_batch(texts)
    ids = np.array([each.ids for each in encoded])
    mask = np.array([each.attention_mask for each in encoded])
    return session.run(None, {"input_ids": ids, "attention_mask": mask})[0]


query = "My model file is too large"  # try "My job crashed"
pages = ["Resume an interrupted training run", "Make a checkpoint smaller", "Bake a loaf of bread"]
scores = dict(zip(pages, embed(*pages) @ embed(query)[0], strict=True))


# %% plot

fig, ax = lab.figure(
    "The query about a large file is nearest to the page on smaller checkpoints.", height=2.2
)
lab.bars(ax, scores, title=f'Nearness to "{query}"', xlabel="cosine", label="{:.2f}".format)
plt.show()


# %% checks

assert max(scores, key=scores.get) == "Make a checkpoint smaller", f"the right page should win: {scores}"
assert report.nbytes < 27e6, "the weights should still be packed"
assert abs(scores["Bake a loaf of bread"]) < 0.15, "unrelated texts should be far apart"

stow.quantize_(coarse := copy.deepcopy(original), stow.IntxConfig(bits=4))
assert cost.error < 0.04 and 0.2 < stow.compare(original, coarse, inputs).error < 0.3, (
    "8 bits should move the vectors by a few percent, and 4 by about a quarter"
)
saving = sum(a.nbytes - b.nbytes for a, b in zip(embedder.parameters(), coarse.parameters(), strict=True))
assert round(saving / 1e6) == 5, f"4 bits should save 5 MB: {saving}"

# %%
# Which target?
# -------------
# For a language model on a laptop, take GGUF. For any other model outside Python, take ONNX. The guide has
# :ref:`a table of all the targets <targets>`, and the :ref:`benchmarks <export-figures>` give each one's
# size, error and speed. For a server with a GPU, see :doc:`plot_28_serve`.
#
# Exercise
# --------
# Write ``nearest(query, pages)``, which uses only what was shipped, and returns the best page.

# %% exercise

from torchstow.lab.exercises.shipping import check_nearest


def nearest(query, pages):
    raise NotImplementedError


check_nearest(nearest)

# %% solution
# The vectors have length 1, so a product of two is the cosine of the angle between them.


def nearest(query, pages):
    return pages[(embed(*pages) @ embed(query)[0]).argmax()]


check_nearest(nearest)

# %% trials

wrong = {
    "Return the page itself": lambda query, pages: 1,
    "largest product": lambda query, pages: pages[0],
    "Embed the query": lambda query, pages: nearest("Restart my training", pages),
}
