"""
One model for eager, compile and export
=======================================

The same quantized object runs as it is, under ``torch.compile``, and through ``torch.export``.

**tl;dr** There is nothing to unwrap or convert. Pass the quantized model to
``torch.compile(fullgraph=True)`` or ``torch.export.export``, and declare which dimensions may vary.

.. lesson::
   :track: shipping
   :order: 2
   :seconds: 40
   :read-first: plot_04_quantized

   - how eager mode, ``torch.compile`` and ``torch.export`` differ
   - how to let sizes vary, and how to compare the results
"""

# %%
# Three ways to run a model
# -------------------------
# *Eager* mode runs your Python, one operation at a time. ``torch.compile`` records those operations as a
# graph on the first call, and generates fused code for it. ``torch.export`` records a graph too, but hands it
# to you, to be run without your Python.
#
# .. diagram:: graphs
#
# A graph can hold only tensor operations. Here is a hand-made quantized layer that looks at a value in Python
# to choose a shortcut. It is fine in eager, and it can't be exported.

import contextlib
import io
import warnings

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab


class HandMade(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.ones(4, 4, dtype=torch.int8))

    def forward(self, x):
        scale = x.abs().max() / 127
        if scale == 0:
            return x
        return (x / scale).round() @ self.codes.float() * scale


try:
    with contextlib.redirect_stderr(io.StringIO()):  # it also prints the graph so far
        torch.export.export(HandMade(), (torch.ones(1, 4),), strict=True)
except Exception as error:
    refusal = str(error).splitlines()[0]
    print(refusal)


# %% checks

assert HandMade()(torch.ones(1, 4)).allclose(torch.tensor(4.0)) and "Data-dependent" in refusal, (
    "the hand-made layer should run in eager, and fail to export"
)

# %%
# Eager
# -----
# A Torchstow weight does all of that inside one :term:`operator`, which is recorded as a single step. So we
# quantize once, and use this one object for the rest of the page.

original = lab.tiny_transformer(depth=1).requires_grad_(False)
model = lab.tiny_transformer(depth=1).requires_grad_(False)
stow.quantize_(model, stow.IntxConfig(bits=4))
weight = model.head.weight
print(model(lab.tokens(2, 16)).shape)


# %% checks

assert model(lab.tokens(2, 16)).shape == (2, 16, 512), "the model should give a score for each of 512 tokens"

# %%
# Compile
# -------
# ``fullgraph=True`` makes it an error if any part has to fall back to Python. ``dynamic=True`` compiles for
# all sizes at once; ``set_stance`` below turns a second compilation into an error, to prove it.

compiled = torch.compile(model, fullgraph=True, dynamic=True)
compiled(lab.tokens(2, 16))

with torch.compiler.set_stance("fail_on_recompile"):
    other_size = compiled(lab.tokens(3, 40))
print(other_size.shape)


# %% checks

assert other_size.shape == (3, 40, 512), "another size should need no second compilation"

# %%
# Export
# ------
# An exported program accepts only the example's sizes, unless you name the ones that vary. After
# ``run_decompositions`` the subclass is gone from the graph: its codes and scales are ordinary inputs of our
# operator, still packed. To write a program to a file, see :doc:`plot_14_deploy`.

warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch warns of its own internals

shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=256)},)
program = torch.export.export(model, (lab.tokens(2, 16),), dynamic_shapes=shapes).run_decompositions()
exported = program.module()

calls = [node for node in program.graph.nodes if "torchstow" in str(node.target)]
for node in calls:
    print(node.target, "on", node.args[1].meta["val"].dtype, "codes")


# %% checks

assert len(calls) == 6 and all(node.args[1].meta["val"].dtype == torch.uint8 for node in calls), (
    "each matrix should be one call on packed bytes"
)
assert exported(lab.tokens(5, 7)).shape == (5, 7, 512), "the program should accept other sizes"
assert model.head.weight is weight and isinstance(weight, stow.IntxTensor), (
    "exporting should leave the model as it was"
)

# %%
# Do they agree?
# --------------
# We compare the *logits*, the scores that the model gives each possible next token. In a model this small,
# all three agree to within a tenth of a percent or so.
#
# Don't count on that in a deep one. Fused code adds floats in another order, and now and then that tips an
# activation over to the next 8-bit value. Such steps add up from layer to layer, as the :doc:`benchmarks
# </benchmarks>` show. So compare with a tolerance.


def distance(run, reference, length):
    tokens = lab.tokens(4, length)
    return float((run(tokens) - reference(tokens)).norm() / reference(tokens).norm())


worst = {
    name: max(distance(run, reference, length) for length in (2, 17, 128))
    for name, run, reference in [
        ("4-bit eager against float", model, original),
        ("compiled against eager", compiled, model),
        ("exported against eager", exported, model),
    ]
}


# %% plot

fig, ax = lab.figure(
    "Bar chart of the relative difference in logits. Quantizing to 4 bits changes them by about ten "
    "percent. Compiling and exporting the quantized model change them by a fraction of a percent at most.",
    height=2.4,
)
lab.bars(
    ax,
    {name: 100 * value for name, value in worst.items()},
    title="Worst of three lengths",
    xlabel="difference in the logits (% of their norm)",
    colors=[lab.GREY, lab.BLUE, lab.BLUE],
    label="{:.2f}%".format,
)
plt.show()


# %% checks

quantizing, compiling, exporting = worst.values()
assert max(compiling, exporting) < 0.01 and 0.08 < quantizing < 0.12, (
    f"compiling and exporting should change far less than quantizing: {worst}"
)

# %%
# Exercise
# --------
# ``exported`` refuses 300 tokens, because we promised it at most 256. Write ``dynamic_shapes`` that allow up
# to 1,024, in a batch of any size.

# %% exercise

from torchstow.lab.exercises.shipping import check_dynamic_shapes

dynamic_shapes = ...
check_dynamic_shapes(dynamic_shapes)

# %% solution
# There is one dict for each argument, from a dimension's number to its name and its bounds.

dynamic_shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=1024)},)
check_dynamic_shapes(dynamic_shapes)

# %% trials

wrong = {"Raise the length's max": shapes, "Name the batch": ({1: torch.export.Dim("length")},)}
right = [{"tokens": {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}}]
