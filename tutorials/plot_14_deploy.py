"""
Deploying with AOTInductor and ExecuTorch
=========================================

From a bfloat16 checkpoint, through a dtype override and 4-bit weights, to files that run without the model.

**tl;dr** ``torch.export`` turns a model into a graph. AOTInductor compiles that graph for servers, and
ExecuTorch lowers it for phones and small devices. Neither checks its result. :func:`torchstow.export`
takes the same quantized model to either, runs the artifact beside eager, and only then puts it in place.

.. lesson::
   :track: shipping
   :order: 3
   :seconds: 60
   :read-first: plot_06_compile plot_05_dtype

   - how to turn a quantized model into a file for a server or a phone
   - how an export can be wrong without an error, and how to check it
"""

# %%
# Choose the dtype, then quantize
# -------------------------------
# An *artifact* is the file that you ship. Three choices shape it. The *checkpoint's* dtype is what training
# left you. The *override* is what the model computes in. *Quantization* decides how the matrices are stored.
# Our checkpoint is bfloat16, as most are, but XNNPACK, the CPU backend of ExecuTorch, multiplies in float32.
# Widening to that is exact, and costs next to nothing once the matrices are 4-bit.
# ``for_executorch()`` is the 4-bit config that XNNPACK can run.

import zipfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab
from torchstow.lab.model import tokens

lab.require("executorch")
folder = Path("saved/deploy")
folder.mkdir(parents=True, exist_ok=True)


def build():
    """A small next-token model. The steps are the same for a transformer; they only take longer."""
    return nn.Sequential(nn.Embedding(4096, 512), nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 4096))


checkpoint = folder / "checkpoint.pt"
torch.save(build().bfloat16().state_dict(), checkpoint)


def load(config=None):
    model = stow.load_model(build, checkpoint, dtype=torch.float32, quantize=config)
    return model.eval().requires_grad_(False)


model = load(stow.IntxConfig.for_executorch())
print(model[1].weight)


# %% checks

assert torch.load(checkpoint)["1.weight"].dtype == torch.bfloat16, "the checkpoint should be bfloat16"
assert model[1].weight.dtype == torch.float32 and model[1].weight.config.bits == 4, (
    "the model should compute in float32, with 4-bit weights"
)

# %%
# Plain ``torch.export``
# ----------------------
# ``torch.export.export`` *traces* the model: it runs it on example inputs, and records the operations. Every
# size is fixed unless you name it as dynamic, so we name the length. The ``.pt2`` file holds the graph and
# the weights.

example = (tokens(1, 16),)
shapes = ({1: torch.export.Dim("length", max=128)},)
longer = tokens(1, 100, seed=1)

floats = load()
torch.export.save(torch.export.export(floats, example, dynamic_shapes=shapes), folder / "float.pt2")
print(torch.export.load(folder / "float.pt2").module()(longer).shape)


# %% checks

assert torch.equal(torch.export.load(folder / "float.pt2").module()(longer), floats(longer)), (
    "the float program should match the model exactly"
)

# %%
# The file also holds the example, values and all. If that was a customer's record, you have just shipped it.

(kept,), _ = torch.export.load(folder / "float.pt2").example_inputs
print("the example is in the file:", torch.equal(kept, example[0]))


# %% checks

assert torch.equal(kept, example[0]), "a plain export should keep its example"

# %%
# Otherwise, that is all a float model needs. But a quantized weight, ours or torchao's, is a tensor
# *subclass*, and the archive stores those with pickle. Such a file runs whatever it names as it loads, and
# cannot be read without Python.


def pickled_weights(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("weights_config.json"))
        return archive.read(name).count(b'"use_pickle": true')


torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), folder / "pickled.pt2")
print(pickled_weights(folder / "pickled.pt2"), "weights are pickled")


# %% checks

assert pickled_weights(folder / "float.pt2") == 0, "a float program should pickle nothing"
assert pickled_weights(folder / "pickled.pt2") == 3, "a plain export should pickle each quantized weight"

# %%
# Nor does anything tell you when a trace has gone wrong. This model counts its calls in a Python attribute.
# The trace freezes the count, so the program is right once and wrong ever after.


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls


zeros, anything = (torch.zeros(2),), ({0: torch.export.Dim("n")},)
frozen = torch.export.export(Counter(), zeros, dynamic_shapes=anything).module()

counts = [frozen(*zeros)[0].item() for _ in range(3)]
print(counts)


# %% checks

assert counts == [1, 1, 1], "the trace should have frozen the count"

# %%
# One call that checks its work
# -----------------------------
# :func:`torchstow.export` writes packed weights as plain tensors, and zeros in place of the example. It loads
# the file back, and runs it beside eager on the example and on a second shape. Each runtime rounds a little
# differently, so some error is allowed. To find how much, it runs your model with slightly different
# rounding, and allows twice the change.

report = stow.export(model, example, folder / "model.pt2", dynamic_shapes=shapes)
print(report)


# %% checks

assert pickled_weights(report.path) == 0, "stow.export should pickle nothing"
assert not torch.export.load(report.path).example_inputs[0][0].any(), "nor should it keep the example"
assert [check.shapes for check in report.checks] == [((1, 16),), ((1, 17),)], (
    "it should check the example, and a second shape"
)

# %%
# An artifact that computes something else never replaces the file that was there.

before = report.path.read_bytes()
try:
    stow.export(Counter(), zeros, report.path, dynamic_shapes=anything)
except stow.ExportError as error:
    print(error)


# %% checks

assert report.path.read_bytes() == before, "a wrong artifact should leave the old file"

# %%
# AOTInductor
# -----------
# ``target="aoti"`` compiles the graph into a shared library, which needs a C++ compiler here but none where
# it runs. The code is tuned to this kind of CPU. It calls Torchstow's kernels, so import ``torchstow`` before
# you load it.

compiled = stow.export(model, example, folder / "compiled.pt2", target="aoti", dynamic_shapes=shapes)
print(compiled)

served = torch._inductor.aoti_load_package(str(compiled.path))
print(served(longer).shape)


# %% checks


def error_of(output):
    return float((output - model(longer)).norm() / model(longer).norm())


assert error_of(served(longer)) < compiled.checks[0].tolerance < 0.05, (
    "the compiled artifact should be within its tolerance"
)

# %%
# ExecuTorch
# ----------
# ExecuTorch is PyTorch's runtime for phones and small devices. ``target="executorch"`` hands the linear
# layers to XNNPACK, still at 4 bits. The ``.pte`` needs nothing of Torchstow's. Its memory is planned ahead,
# which is why the length has a ``max``. As it starts, it may log that it can't read files about the CPU,
# which is harmless.

from executorch.runtime import Runtime

mobile = stow.export(model, example, folder / "model.pte", target="executorch", dynamic_shapes=shapes)
print(mobile)

program = Runtime.get().load_program(mobile.path)
(output,) = program.load_method("forward").execute([longer])
print(output.shape)


# %% checks

assert error_of(output) < mobile.checks[0].tolerance < 0.05, (
    "the ExecuTorch artifact should be within its tolerance"
)

# %%
# XNNPACK is particular. Given zero points, or the negative scales that the default config uses for accuracy,
# it returns wrong numbers and no error. The export refuses such weights, and names the config that works.

try:
    stow.export(load(stow.IntxConfig(zero_point=True)), example, folder / "wrong.pte", target="executorch")
except stow.ExportError as error:
    refusal = str(error)
    print(refusal)


# %% checks

assert "IntxConfig.for_executorch()" in refusal and not (folder / "wrong.pte").exists(), (
    "the refusal should name the config that works, and write nothing"
)

# %%
# What each step did to the size
# ------------------------------
# The override doubled the float model. Every 4-bit artifact is far below the checkpoint, though it too
# computes in float32. AOTInductor's package also holds machine code and its source.

sizes = {
    "checkpoint, bfloat16": checkpoint.stat().st_size,
    "torch.export, float32": (folder / "float.pt2").stat().st_size,
    '4-bit, "torch"': report.nbytes,
    '4-bit, "aoti"': compiled.nbytes,
    '4-bit, "executorch"': mobile.nbytes,
}

# %% plot

fig, ax = lab.figure("File sizes: the three 4-bit artifacts are far smaller than the checkpoint")
lab.bars(
    ax,
    {name: size / 1e6 for name, size in sizes.items()},
    title="One model, from checkpoint to artifact",
    xlabel="file size (MB)",
    colors=[lab.GREY, lab.ORANGE, lab.BLUE, lab.BLUE, lab.BLUE],
    label=lambda megabytes: lab.human(megabytes * 1e6),
)
plt.show()


# %% checks

assert sizes["torch.export, float32"] > 1.99 * sizes["checkpoint, bfloat16"], (
    "the override should double the float model"
)
assert max(report.nbytes, compiled.nbytes, mobile.nbytes) < 0.5 * sizes["checkpoint, bfloat16"], (
    "each 4-bit artifact should be under half of the checkpoint"
)

# %%
# Exercise
# --------
# Export the quantized model so that it computes in bfloat16, for the ``"torch"`` target. Before you look:
# will the file halve?

# %% exercise

from torchstow.lab.exercises.shipping import check_narrow_export

small = ...  # what stow.export returns
check_narrow_export(small, example=example, first=report)

# %% solution
# It hardly shrinks. Codes depend only on the checkpoint's values, and they are nearly the whole file. Only
# the biases and the outputs follow the override.

narrow = stow.load_model(build, checkpoint, dtype=torch.bfloat16, quantize=stow.IntxConfig.for_executorch())
small = stow.export(narrow.eval(), example, folder / "narrow.pt2")
check_narrow_export(small, example=example, first=report)

# %% trials

wrong = {"another dtype": report, "Give the report": small.path}
