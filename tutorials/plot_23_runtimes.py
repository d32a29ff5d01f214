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
   - which target suits which job
"""

# %%
# A language model for llama.cpp
# ------------------------------
# llama.cpp runs language models on laptops, and many chat programs are built on it. It has its own code for
# each architecture, so its GGUF files hold no program: only sizes, weights and the tokenizer. Our 4-bit
# weights in groups of 32 are the type that it calls ``Q4_0``, so the export only reorders their bits. What
# calibration gained is therefore kept, as the :ref:`benchmarks <quality>` show. Leave out ``rotate=True``,
# though: llama.cpp has no such step.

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
import onnxruntime
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from torchstow.hf import TorchstowConfig

transformers.logging.disable_progress_bar()
folder = Path("saved/runtimes")
folder.mkdir(parents=True, exist_ok=True)
four_bits = TorchstowConfig(stow.IntxConfig(bits=4))

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=four_bits, dtype=torch.float32)

example = tokenizer("A short text to check the file on.", return_tensors="pt").input_ids
report = stow.export(model, example, folder / "smollm2.gguf", target="gguf", tokenizer=tokenizer)
print(report)

# %%
# The error is not zero, because llama.cpp rounds a layer's inputs in its own way. From here on nothing of
# ours is involved. The chat template, which marks who is speaking, came along in the file.

llama = llama_cpp.Llama(str(report.path), verbose=False)
question = [{"role": "user", "content": "What is the capital of France?"}]
answer = llama.create_chat_completion(question, temperature=0, max_tokens=12)["choices"][0]["message"]
print(answer["content"])


# %% checks

assert report.checks and "Paris" in answer["content"], "the file should be checked, and name Paris"

# %%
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


ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
splitter = AutoTokenizer.from_pretrained(ENCODER)
embedder = Embedder(AutoModel.from_pretrained(ENCODER, quantization_config=four_bits)).eval()


def batch(*texts):
    return dict(splitter(texts, padding=True, return_tensors="pt", return_token_type_ids=False))


inputs = batch("An example.", "And a second, longer example.")
sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
shapes = {"input_ids": sizes, "attention_mask": sizes}
report = stow.export(
    embedder, (), folder / "minilm.onnx", target="onnx", kwargs=inputs, dynamic_shapes=shapes
)
print(report)

# %%
# The file takes NumPy arrays, under the names of ``forward``'s arguments. Here it gets another number of
# texts than it was traced with, and another length.

session = onnxruntime.InferenceSession(report.path)


def embed(*texts):
    return session.run(None, {name: tensor.numpy() for name, tensor in batch(*texts).items()})[0]


pages = ["Resume an interrupted training run", "Make a checkpoint smaller", "Bake a loaf of bread"]
query, *vectors = embed("My model file is too large", *pages)
scores = {page: float(vector @ query) for page, vector in zip(pages, vectors, strict=True)}


# %% plot

fig, ax = lab.figure(
    "The query about a large file is nearest to the page on smaller checkpoints.", height=2.2
)
lab.bars(ax, scores, title='Nearness to "My model file is too large"', xlabel="cosine", label="{:.2f}".format)
plt.show()


# %% checks

assert max(scores, key=scores.get) == "Make a checkpoint smaller", f"the right page should win: {scores}"
assert report.nbytes < 14e6, "the weights should still be packed"

# %%
# Which target?
# -------------
# For a language model on a laptop, take GGUF. For any other model outside Python, take ONNX. The guide has
# :ref:`a table of all five targets <targets>`, and the :ref:`benchmarks <export-figures>` give each one's
# size, error and speed.
#
# Exercise
# --------
# The embedder's float original is 91 MB. Write ``nearest(query, pages)``, which uses only the 13 MB ONNX file
# and returns the best page.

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
