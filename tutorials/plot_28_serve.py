"""
Serve it
========

Take a quantized language model to Ollama on a laptop, and to vLLM on a GPU.

**tl;dr** A server has its own code for each model, and reads only formats that it knows. Ollama reads GGUF,
and vLLM reads compressed-tensors. :func:`torchstow.export` writes both from one quantized model, with the
same codes, and runs each before it puts it in place.

.. lesson::
   :track: shipping
   :order: 6
   :seconds: 25
   :read-first: plot_23_runtimes

   - why a folder that transformers opens may still not be served
   - how to hand a model to Ollama, and to vLLM
   - which of those steps were run to make this page
"""

# %%
# A folder that only we can read
# ------------------------------
# A *server* keeps a model in memory and answers requests for text over HTTP. We quantize a small chat model
# for two of them. To be quick, we only round it. For real use, load it in float and call
# ``stow.quantize_(model, config, calibration=hf.sample_batches(model))``: that takes minutes, and does
# :ref:`far less damage <quality>`. Leave out ``rotate=True``, which neither export takes.

import json
from pathlib import Path

import torchstow as stow
from torchstow import lab

lab.require(
    "transformers", "gguf", "llama_cpp", "compressed_tensors", hub="HuggingFaceTB/SmolLM2-135M-Instruct"
)

import llama_cpp
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchstow.hf import TorchstowConfig

transformers.logging.disable_progress_bar()
folder = Path("saved/serve")
folder.mkdir(parents=True, exist_ok=True)

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(
    NAME, quantization_config=TorchstowConfig(stow.IntxConfig(bits=4))
)
example = tokenizer("A short text to check on.", return_tensors="pt").input_ids
question = [{"role": "user", "content": "What is the capital of France?"}]

print(
    "save_pretrained would write the method:", model.config.to_dict()["quantization_config"]["quant_method"]
)

# %%
# No server knows that method. You could dequantize the model, but it would be as large as before, and still
# damaged. So we write the same codes in each server's own format.
#
# Ollama
# ------
# Ollama is built on llama.cpp, and takes its GGUF files. A *Modelfile* tells it which file to use.

for_ollama = stow.export(model, example, folder / "model.gguf", target="gguf", tokenizer=tokenizer)
(folder / "Modelfile").write_text("FROM ./model.gguf\n")
print(for_ollama)

llama = llama_cpp.Llama(str(for_ollama.path), verbose=False)
reply = llama.create_chat_completion(question, temperature=0, max_tokens=12)
print(reply["choices"][0]["message"]["content"])

# %%
# That was llama.cpp itself. With Ollama installed and running, go on in a terminal:
#
# .. code-block:: bash
#
#    cd saved/serve
#    ollama create my-model -f Modelfile
#    ollama run my-model "What is the capital of France?"
#
# Its answer will differ. Ollama draws tokens at random, and swaps the model's chat template for the nearest
# of its own, which ``ollama show my-model --template`` prints. A ``TEMPLATE`` line in the Modelfile sets it.
#
# For a model on the Hub you need no Python. The first command calibrates, which takes minutes, and the second
# lets you try the file without a server. :doc:`/guide/gguf` has more.
#
# .. code-block:: bash
#
#    torchstow convert hf://HuggingFaceTB/SmolLM2-135M-Instruct model.gguf --bits 4
#    torchstow chat model.gguf
#
# vLLM
# ----
# vLLM answers many requests at once on a GPU. It takes a folder like those of transformers, and its own
# format for quantized weights is *compressed-tensors*. SGLang reads that too, and so does transformers, which
# is how the export checks it.

for_vllm = stow.export(model, example, folder / "vllm", target="compressed-tensors", tokenizer=tokenizer)
print(for_vllm)

scheme = json.loads((for_vllm.path / "config.json").read_text())["quantization_config"]
print(json.dumps(scheme["config_groups"]["group_0"]["weights"]))

# %% plot

fig, ax = lab.figure("Both files are smaller than the model in bfloat16, and the GGUF file most.", height=2.2)
sizes = {
    "in bfloat16": 2 * sum(weight.numel() for weight in model.parameters()),
    "for vLLM": for_vllm.nbytes,
    "for Ollama": for_ollama.nbytes,
}
lab.bars(ax, {name: size / 1e6 for name, size in sizes.items()}, xlabel="MB", title="What each server gets")

# %%
# The embedding, which this model also uses as its output head, is in float there. That is why the folder is
# larger than the GGUF file. On a machine with a GPU:
#
# .. code-block:: bash
#
#    pip install vllm
#    vllm serve saved/serve/vllm --served-model-name my-model
#
# Both servers answer the same kind of request, vLLM on port 8000 and Ollama on 11434:
#
# .. code-block:: bash
#
#    curl localhost:8000/v1/chat/completions -H "Content-Type: application/json" \
#      -d '{"model": "my-model", "messages": [{"role": "user", "content": "Hello"}]}'
#
# Nothing was rounded again on the way. Read back, both have the model's own codes:

key = "model.layers.0.mlp.up_proj.weight"
own = model.get_parameter(key).codes
same = {each.target: stow.load(each.path, key=key).codes.equal(own) for each in (for_ollama, for_vllm)}
print(same)


# %% checks

assert for_ollama.checks and for_vllm.checks, "both should have been run beside the model"
assert "Paris" in reply["choices"][0]["message"]["content"], "llama.cpp should name Paris"
assert scheme["quant_method"] == "compressed-tensors", "the folder should name a method that vLLM knows"
assert for_vllm.nbytes > for_ollama.nbytes, "the float embedding should make the folder the larger"
assert all(same.values()), "both should have the model's codes"

# %%
# What was run for this page
# --------------------------
# .. list-table::
#    :header-rows: 1
#
#    * - Step
#      - Run when the site is built
#    * - Writing the GGUF file, and chatting with it in llama.cpp
#      - Yes, above
#    * - Writing the folder, and running it in transformers with compressed-tensors
#      - Yes, by the export
#    * - ``torchstow convert`` and ``torchstow chat``
#      - No. The tests run them on a tiny model.
#    * - ``ollama create`` and ``ollama run``
#      - No. They have been tried with Ollama 0.24.
#    * - ``vllm serve`` and ``curl``
#      - **No, and they are untried.** Ask your server a question whose answer you know.
#
# Exercise
# --------
# A server's memory goes to the weights, and to the keys and values that it keeps for each token. From
# ``model.config``, work out how many bytes one token takes: in each layer, a key and a value for each
# key-value head, at 2 bytes a number.

# %% exercise

from torchstow.lab.exercises.shipping import check_cache_bytes

per_token = ...
check_cache_bytes(per_token, config=model.config)

# %% solution
# So one conversation of 8,192 tokens takes more than all the weights do, however they are quantized.

config = model.config
per_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
check_cache_bytes(per_token, config=model.config)

# %% checks

kept = sum(
    each.self_attn.k_proj.out_features + each.self_attn.v_proj.out_features for each in model.model.layers
)
assert 2 * kept == per_token, "the layers should make that many keys and values"
assert 8192 * per_token > for_vllm.nbytes, "a long conversation should outweigh the weights"

# %% trials

wrong = {"num_key_value_heads": 69120, "a key and a value": 11520}
