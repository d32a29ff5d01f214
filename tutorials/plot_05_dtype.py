"""
Overriding the dtype
====================

Run a checkpoint in another float type, without damaging its buffers or changing how it quantizes.

**tl;dr** ``model.to(dtype)`` casts too much and checks nothing. Override in one place, with
``load_model(dtype=...)`` or :func:`torchstow.to_dtype`. Quantize from the checkpoint's own values, and cast
afterwards.

.. lesson::
   :track: loading
   :order: 3
   :seconds: 3
   :read-first: plot_02_meta

   - how bfloat16 and float16 differ
   - what ``model.to(dtype)`` damages, and how to avoid it
"""

# %%
# Two ways to spend 16 bits
# -------------------------
# A tensor's *dtype* is the type of its values, and to *cast* is to change it. Two dtypes take half the memory
# of float32. bfloat16 keeps nearly its range, but under three decimal digits. float16 has one digit more, and
# ends at 65,504. Neither holds all of the other's values, so a cast in either direction can lose some.

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab

for dtype in (torch.float32, torch.bfloat16, torch.float16):
    print(f"{dtype!s:15} step after 1: {torch.finfo(dtype).eps:.1e}  largest: {torch.finfo(dtype).max:.3g}")


# %% checks

assert torch.tensor(257.0, dtype=torch.float16).bfloat16() == 256, "bfloat16 should be too coarse for 257"
assert torch.tensor(1e5, dtype=torch.bfloat16).half().isinf(), "float16 should be too narrow for 100,000"

# %%
# Type a number, and see its bits in each dtype: what is rounded, what overflows, and what vanishes.

lab.explore_floats()

# %%
# Casting too much
# ----------------
# ``model.to(dtype)`` casts every float :term:`buffer`, also those that the constructor computed in float32 on
# purpose. This model multiplies each token's position by its rotary ``frequencies`` to get angles. Rounding a
# frequency by a fraction of a percent moves the angle at position 4,000 by most of a radian, so the model
# works on short tests and degrades on long texts.
#
# :func:`torchstow.to_dtype` casts only what a checkpoint holds, and tells you when that rounds values.

exact = lab.tiny_transformer()
stock = lab.tiny_transformer().to(torch.bfloat16)
with warnings.catch_warnings(record=True, action="always") as caught:
    ours = stow.to_dtype(lab.tiny_transformer(), torch.bfloat16)
print(caught[0].message)

positions = torch.arange(4096)  # try torch.arange(100_000)


def cosine_error(model):
    """The worst error in any rotary cosine, up to each position."""
    wanted, got = ((positions[:, None] * m.frequencies.float()).cos() for m in (exact, model))
    return (got - wanted).abs().amax(1).cummax(0).values


# %% plot

fig, ax = lab.figure(
    "Line chart of the worst error in the rotary cosines against position. After model.to(bfloat16) it "
    "climbs steadily to 0.7. After stow.to_dtype it stays at zero."
)
ax.plot(positions, cosine_error(stock), color=lab.ORANGE, label="model.to(bfloat16)")
ax.plot(positions, cosine_error(ours), color=lab.BLUE, label="stow.to_dtype(model, bfloat16)")
ax.set(title="Error in the rotary cosines", xlabel="position (tokens)", ylabel="worst absolute error so far")
ax.legend()
plt.show()


# %% checks

assert cosine_error(stock)[16] < 0.02 and cosine_error(stock)[-1] > 0.5, (
    "the error should be small at first, and large at the end"
)
assert 0.5 < (4000 * (stock.frequencies.float() - exact.frequencies)).abs().max() < 1, (
    "the angle should move by most of a radian"
)
assert cosine_error(ours)[-1] == 0, "to_dtype should leave the frequencies exact"
assert ours(lab.tokens()).dtype == torch.bfloat16 and caught[0].category is stow.PrecisionWarning, (
    "to_dtype should cast the rest, and warn"
)

# %%
# Checking nothing
# ----------------
# A value beyond float16's range silently becomes infinity, and then every output is NaN. Torchstow refuses,
# and leaves the model as it was.

large = 1e5  # try 60_000.0

stock, ours = lab.tiny_transformer(), lab.tiny_transformer()
stock.blocks[0].down.bias.data[0] = ours.blocks[0].down.bias.data[0] = large
print("after model.half():", stock.half()(lab.tokens()).flatten()[:4].detach())

try:
    stow.to_dtype(ours, torch.float16)
except stow.PrecisionError as error:
    refusal = str(error)
    print(refusal)


# %% checks

assert stock(lab.tokens()).isnan().all(), "one infinity should make every output NaN"
assert "blocks.0.down.bias" in refusal and ours.embed.weight.dtype == torch.float32, (
    "the refusal should name the tensor, and change nothing"
)

# %%
# The checkpoint's dtype is the default
# -------------------------------------
# Plain ``load_state_dict`` casts to whatever dtype the constructor happened to use.
# :func:`torchstow.load_model` keeps the checkpoint's unless you override it, and
# :func:`torchstow.checkpoint_dtype` remembers it if you do.

folder = Path("saved/dtype")
folder.mkdir(parents=True, exist_ok=True)
torch.save(lab.tiny_transformer().bfloat16().state_dict(), folder / "bf16.pt")

plain = lab.Transformer()
plain.load_state_dict(torch.load(folder / "bf16.pt"))
kept = stow.load_model(lab.Transformer, folder / "bf16.pt")
widened = stow.load_model(lab.Transformer, folder / "bf16.pt", dtype=torch.float32)
print("plain:", plain.embed.weight.dtype, " load_model:", kept.embed.weight.dtype)
print("overridden:", widened.embed.weight.dtype, " was:", stow.checkpoint_dtype(widened))


# %% checks

assert plain.embed.weight.dtype == torch.float32 and kept.embed.weight.dtype == torch.bfloat16, (
    "only load_model should keep the checkpoint's dtype"
)
assert widened.embed.weight.dtype == torch.float32 and stow.checkpoint_dtype(widened) == torch.bfloat16, (
    "an override should remember the checkpoint's dtype"
)

# %%
# Why it matters to quantization
# ------------------------------
# Quantizing (see :doc:`plot_17_quantization`) rounds each weight to the nearest of a few values, and stores
# its number, the *code*. A cast before it rounds once more, and pushes some weights over the boundary between
# two codes. The finer the codes, the more of them. So the same checkpoint and the same config give different
# models, depending on the order of two lines.


def codes(matrix, bits):
    groups = matrix.float().unflatten(1, (-1, 32))
    return (groups / groups.abs().amax(-1, keepdim=True) * (2 ** (bits - 1) - 1)).round()


weight = exact.embed.weight.detach()
changed = {bits: (codes(weight, bits) != codes(weight.bfloat16(), bits)).float().mean() for bits in (4, 8)}
for bits, share in changed.items():
    print(f"{bits} bits: a cast to bfloat16 changes {share:.1%} of the codes")


# %% checks

assert 0 < changed[4] < 0.02 and changed[8] > 0.05, (
    f"a cast should change few 4-bit codes, and many 8-bit ones: {changed}"
)

# %%
# Codes from the checkpoint alone
# -------------------------------
# Torchstow chooses codes in float32, from the values in the file. A quantized weight's dtype only says what
# it computes in. Even if you narrow as you load, :func:`torchstow.quantize_` goes back to the file.

warnings.simplefilter("ignore", stow.PrecisionWarning)  # biases and norms are rounded, as we asked
path, config = folder / "fp32.pt", stow.IntxConfig(bits=8)
stow.save(exact, path)

in_float32 = stow.load_model(lab.Transformer, path, quantize=config)
in_one_call = stow.load_model(lab.Transformer, path, quantize=config, dtype=torch.bfloat16)
cast_first = stow.load_model(lab.Transformer, path, dtype=torch.bfloat16)
stow.quantize_(cast_first, config)
for name, model in {"in one call": in_one_call, "cast first": cast_first}.items():
    print(f"{name}: same codes: {torch.equal(model.embed.weight.codes, in_float32.embed.weight.codes)}")


# %% checks

for model in (in_one_call, cast_first):
    assert torch.equal(model.embed.weight.codes, in_float32.embed.weight.codes), (
        "the codes should not depend on the override"
    )
    assert model(lab.tokens()).dtype == torch.bfloat16, "the model should compute in bfloat16"

# %%
# Exercise
# --------
# An optimizer keeps the squares of gradients, which can be as small as 1e-10. Which 16-bit dtype can hold
# that?

# %% exercise

from torchstow.lab.exercises.loading import check_dtype

dtype = ...
check_dtype(dtype)

# %% solution
# bfloat16, which has float32's range at the small end too. In float16 the value becomes zero, and Torchstow's
# casts warn of that.

dtype = torch.bfloat16
check_dtype(dtype)

# %% trials

wrong = {"becomes zero": torch.float16, "Choose between": torch.float32}
