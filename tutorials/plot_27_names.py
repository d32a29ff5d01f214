"""
Q4_K_M, AWQ, GPTQ, NF4, FP8: what the names mean
================================================

Build each of the Hub's quantized formats in a few lines, and measure them all on one model.

**tl;dr** Q4_K, NF4 and FP8 are *layouts*: what a code can stand for, and how many codes share a scale.
GPTQ and AWQ are *methods*: ways to choose better codes for one plain layout, by watching the model read some
text. :func:`torchstow.load` opens them all.

.. lesson::
   :track: quantization
   :order: 10
   :seconds: 25
   :read-first: plot_17_quantization

   - what is stored for each weight in each format
   - what each costs in size and in accuracy
   - how to open such a model, and which one to download
"""

# %%
# One model, one measure
# ----------------------
# We take Pythia-70M, a language model small enough to quantize six times over. Like the Hub's formats, we
# change only the linear layers inside its blocks. The damage is the *KL divergence* of its next-token
# probabilities from the float model's, where 0 means the same.

from pathlib import Path

import matplotlib.pyplot as plt
import safetensors.torch
import torch

import torchstow as stow
from torchstow import lab
from torchstow.lab import quality

lab.require("transformers", hub="EleutherAI/pythia-70m")

import transformers

transformers.logging.disable_progress_bar()
NAME = "EleutherAI/pythia-70m"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
inner = model.gpt_neox.layers.named_modules(prefix="gpt_neox.layers")
layers = {name: module for name, module in inner if isinstance(module, torch.nn.Linear)}
weights = {f"{name}.weight": layer.weight for name, layer in layers.items()}
count = sum(weight.numel() for weight in weights.values())

text = quality.token_batches(tokenizer, quality.evaluation_text(), count=3, length=128)
reference = quality.log_probabilities(model, text)
results = {}


def divergence(state):
    """Run the model with other weights in place of its own."""
    return quality.agreement(lambda x: torch.func.functional_call(model, state, x), text, reference).kl


def measure(name, bits, rounded):
    """``rounded`` gives the values that a format would keep of a weight, in ``bits`` for each."""
    size, kl = count * bits / 8, divergence({key: rounded(weight) for key, weight in weights.items()})
    results[name] = size, kl
    print(f"{name}: {bits:.2f} bits a weight, {lab.human(size)}, KL {kl:.3f}")


print(f"float16: 16 bits a weight, {lab.human(2 * count)}")

# %%
# Layouts: what a code stands for
# -------------------------------
# **Even steps.** The plain layout cuts each row into groups of 128. A group has 16 evenly spaced values that
# span it, given by a 16-bit scale and a 4-bit *zero point*, the code that means 0.


def grid(groups):
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scale = (high - low) / 15
    return scale, (-low / scale).round()


def snap(values, scale, zero):
    return ((values / scale + zero).round().clamp(0, 15) - zero) * scale


def int4(weight):
    groups = weight.unflatten(1, (-1, 128))
    return snap(groups, *grid(groups)).flatten(1)


measure("plain 4 bits", 4 + (16 + 4) / 128, int4)

# %%
# **NF4**, from bitsandbytes, spaces its 16 values like a bell curve, so more lie near 0, where most weights
# are. A block of 64 has one float32 scale. It needs no text and little time, so transformers applies it while
# it loads a float model, as QLoRA does.

normal = torch.distributions.Normal(0, 1).icdf
NF4 = torch.cat([-normal(torch.linspace(0.9677, 0.5, 8)), normal(torch.linspace(0.5, 0.9677, 9)[1:])])
NF4 /= NF4.max()


def nf4(weight):
    blocks = weight.view(-1, 64)
    scale = blocks.abs().amax(-1, keepdim=True)
    nearest = torch.bucketize(blocks / scale, (NF4[1:] + NF4[:-1]) / 2)
    return (NF4[nearest] * scale).view_as(weight)


measure("NF4", 4 + 32 / 64, nf4)

# %%
# **Q4_K**, from llama.cpp's GGUF files, has even steps again, in groups of only 32. So many scales would be
# costly, so it quantizes them too: each group's scale and minimum take 6 bits, under two float16 scales for
# eight groups. llama.cpp also searches for the best scales, which we leave out.
#
# **Q4_K_M** is no layout, but a *mix*, of medium size: most layers get Q4_K, and those that suffer most get
# the 6-bit Q6_K. A layer whose width 256 doesn't divide gets another type again.


def six_bits(values):
    step = values.amax(-2, keepdim=True).half().float() / 63
    return (values / step).round().clamp(min=1) * step


def q4_k(weight):
    groups = weight.view(-1, 8, 32)
    low = -six_bits(-groups.amin(-1, keepdim=True).clamp(max=0))
    scale = six_bits((groups.amax(-1, keepdim=True) - low) / 15)
    return (snap(groups - low, scale, 0) + low).view_as(weight)


measure("Q4_K", 4 + (6 + 6) / 32 + (16 + 16) / 256, q4_k)

# %%
# **FP8** makes each weight a tiny float, with 4 bits of exponent and 3 of fraction. Its steps grow with the
# value, so one scale will do for a tile of 128 by 128. Recent GPUs multiply such floats directly.


def fp8_parts(weight):
    tiles = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = tiles.abs().amax((1, 3), keepdim=True) / 448  # the largest value of the dtype
    return (tiles / scale).to(torch.float8_e4m3fn), scale


def fp8(weight):
    codes, scale = fp8_parts(weight)
    return (codes.float() * scale).view_as(weight)


measure("FP8", 8 + 32 / 128**2, fp8)


# %% plot

fig, (top, bottom) = lab.figure(
    "Above, the values that codes stand for: even steps for the plain layout and Q4_K, closer together near "
    "zero for NF4, and far more of them for FP8. Below, the bytes of 256 weights: 133 in the plain layout, "
    "144 in NF4 and Q4_K, and 256 in FP8, with the scales drawn where they apply.",
    nrows=2,
    height=6,
)
every_fp8 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float() / 448
even = torch.linspace(-1, 1, 16)
levels = {"plain, GPTQ, AWQ": even, "NF4": NF4, "Q4_K": even, "FP8": every_fp8[every_fp8.isfinite()]}
top.eventplot([each.tolist() for each in levels.values()], colors=lab.BLUE, linelengths=0.7, linewidths=1.2)
top.set(title="What a code can stand for", xlabel="value, as a share of the group's range")
bytes_of = {  # stretches of the file: a colour and a number of bytes
    "plain, GPTQ, AWQ": [(lab.ORANGE, 2), (lab.GREEN, 0.5), (lab.BLUE, 64)] * 2,
    "NF4": [(lab.ORANGE, 4), (lab.BLUE, 32)] * 4,
    "Q4_K": [(lab.ORANGE, 2), (lab.GREEN, 2), *[(lab.ORANGE, 0.75), (lab.GREEN, 0.75), (lab.BLUE, 16)] * 8],
    "FP8": [(lab.BLUE, 256)],
}
for row, stretches in enumerate(bytes_of.values()):
    colors, sizes = zip(*stretches, strict=True)
    ends = torch.tensor(sizes, dtype=torch.float32).cumsum(0)
    bottom.barh(
        row, torch.tensor(sizes).clamp(max=150), left=ends - torch.tensor(sizes), color=colors, height=0.62
    )
    bottom.text(min(ends[-1], 150) + 2, row, f"{'... ' * (row == 3)}{ends[-1]:.0f}", va="center")
legend = {"codes": lab.BLUE, "scale": lab.ORANGE, "zero point or minimum": lab.GREEN}
patches = [plt.Rectangle((0, 0), 1, 1, color=each) for each in legend.values()]
fig.legend(patches, legend, loc="outside lower center", ncols=3)
bottom.set(
    title="What 256 weights take", xlabel="bytes, with each scale drawn before its group", xlim=(0, 170)
)
for ax in (top, bottom):
    ax.set_yticks(range(4), list(levels))
    ax.yaxis.set_inverted(True)
    ax.grid(False)
plt.show()

# %%
# Methods: which code each weight gets
# ------------------------------------
# So far each weight took its nearest value. But what matters is a layer's output, and that depends on its
# inputs. Both methods first show the model some other text, and keep the products of each layer's inputs.

products = {}


def watch(layer, inputs):
    x = inputs[0].flatten(0, -2)
    products[layer.weight] = x.T @ x / len(x)


hooks = [layer.register_forward_pre_hook(watch) for layer in layers.values()]
model.gpt_neox(torch.cat(quality.token_batches(tokenizer, quality.calibration_text(), count=8, length=128)))
for hook in hooks:
    hook.remove()

# %%
# **AWQ** enlarges the columns that meet large inputs, so that they are rounded more finely, and shrinks those
# inputs to match. In a real file, that second step is folded into the layer before. AWQ tries 20 powers for
# each layer; we take one.


def awq(weight):
    boost = products[weight].diagonal().sqrt() ** 0.3
    return int4(weight * boost) / boost


measure("AWQ", 4 + (16 + 4) / 128, awq)

# %%
# **GPTQ** rounds one column at a time. Inputs are correlated, so the columns still to come can make up for
# much of each one's error. With *act-order*, left out here, the columns with the largest inputs go first.


def gptq(weight):
    damping = 0.1 * products[weight].diagonal().mean() * torch.eye(weight.shape[1])
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(products[weight] + damping))
    shares = torch.linalg.cholesky(inverse)  # row i: how much of each earlier column's error i takes up
    shares = (shares / shares.diagonal()).contiguous()
    scale, zero = (part[..., 0].T.contiguous() for part in grid(weight.unflatten(1, (-1, 128))))
    columns, errors = weight.T.contiguous(), torch.zeros(weight.T.shape)
    for i in range(len(columns)):
        wanted = columns[i] - shares[i, :i] @ errors[:i]
        columns[i] = snap(wanted, scale[i // 128], zero[i // 128])
        errors[i] = wanted - columns[i]
    return columns.T


measure("GPTQ", 4 + (16 + 4) / 128, gptq)


# %% plot

fig, (left, right) = lab.figure(
    "Plain 4 bits, AWQ and GPTQ have the same size, and both methods do less damage than plain rounding. "
    "NF4 and Q4_K are slightly larger and also beat it. FP8 is twice the size and does the least damage.",
    ncols=2,
    sharey=True,
)
colors = [lab.GREEN if name in ("AWQ", "GPTQ") else lab.BLUE for name in results]
megabytes, damage = (
    {k: size / 1e6 for k, (size, _) in results.items()},
    {k: kl for k, (_, kl) in results.items()},
)
lab.bars(left, megabytes, title="Size of these layers", xlabel="MB", colors=colors, label="{:.1f}".format)
lab.bars(right, damage, title="Damage", xlabel="KL from float32", colors=colors, label="{:.2f}".format)
plt.show()


# %% checks

kl = {name: damage for name, (_, damage) in results.items()}
assert all(kl[name] < kl["plain 4 bits"] for name in ("AWQ", "GPTQ", "NF4", "Q4_K")), (
    f"each should help: {kl}"
)
assert min(kl, key=kl.get) == "FP8", f"eight bits should do the least damage: {kl}"

# %%
# At the same size, both methods beat plain rounding. Smaller groups do too, for a third of a bit more. The
# two ideas combine, which is what llama.cpp's "imatrix" files do. A model this small suffers far more than a
# large one, and each maker's own code does more than our sketch, so take the ideas from this chart, and not
# a ranking. The :ref:`benchmarks <quality>` measure llama.cpp's own.
#
# Opening one
# -----------
# Here are our FP8 layers, saved as they are on the Hub: each weight's codes, its scales beside it, and the
# format's name in ``config.json``. Plain PyTorch takes the codes for the weights. It objects to the
# scales, and if you silence that with ``strict=False``, you get a model that talks nonsense.

folder = Path("saved/names")
folder.mkdir(parents=True, exist_ok=True)
state = {}
for key, weight in weights.items():
    codes, scale = fp8_parts(weight)
    state[key], state[f"{key}_scale_inv"] = codes.view_as(weight), scale[:, 0, :, 0]
safetensors.torch.save_file(state, folder / "model.safetensors")
scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
transformers.AutoConfig.from_pretrained(NAME, quantization_config=scheme).save_pretrained(folder)

raw = safetensors.torch.load_file(folder / "model.safetensors")
codes_alone = divergence({key: raw[key].float() for key in weights})
print(f"the codes alone: KL {codes_alone:.1f}")

# %%
# Torchstow reads the config, and gives the weights that the codes stand for. The same goes for GPTQ, AWQ,
# NF4, compressed-tensors, MLX and GGUF, and for ``load_model``, ``diff`` and ``convert``.

print(stow.inspect(folder).to_text(rows=3))
decoded = divergence(stow.load(folder))
print(f"\nstow.load: KL {decoded:.3f}")


# %% checks

assert not codes_alone < 3, "the codes alone should be far from the model"
assert abs(decoded - results["FP8"][1]) < 1e-4, "stow.load should give the values that we computed by hand"

# %%
# Which one to download
# ---------------------
# The program that will run the model decides. :doc:`/guide/importing` has the details of each.
#
# .. list-table::
#    :header-rows: 1
#
#    * - To run it with
#      - Take
#    * - Ollama, LM Studio or llama.cpp
#      - GGUF. ``Q4_K_M`` is the usual choice, and ``Q8_0`` is close to the original.
#    * - vLLM or SGLang, on a GPU
#      - FP8 if it fits and the GPU is recent. Otherwise AWQ, GPTQ, or compressed-tensors, a container for
#        all three.
#    * - transformers and PEFT, to fine-tune on a GPU
#      - The float model, with bitsandbytes' NF4 applied as it loads
#    * - mlx-lm, on a Mac
#      - MLX, which has even steps with a float scale and minimum for each 64
#
# Exercise
# --------
# llama.cpp's Q6_K has 6-bit codes in groups of 16. Each group has an 8-bit scale, and each 256 weights share
# one float16. There are no minimums. How many bits does a weight take?

# %% exercise

from torchstow.lab.exercises.quantization import check_q6_k

bits = ...
check_q6_k(bits)

# %% solution
# A Q4_K_M file has some layers of these, which is why it takes nearer 5 bits a weight than 4.5.

bits = 6 + 8 / 16 + 16 / 256
check_q6_k(bits)

# %% trials

wrong = {"Count the scales": 6, "Count the float16": 6.5}
right = [6.56]
