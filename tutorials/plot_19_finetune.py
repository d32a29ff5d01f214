"""
Starting from another model's weights
=====================================

Give a trained model a new head, take only its backbone, and average the weights of several checkpoints.

**tl;dr** Load what fits, and check what was left out. In plain PyTorch, ``strict=False`` still refuses a
head of another size, and yet accepts a file of which nothing matches. :func:`torchstow.load_model` does the
opposite on both counts.

.. lesson::
   :track: start
   :order: 3
   :seconds: 10
   :read-first: plot_00_first_model

   - how to reuse a model for another set of classes
   - how to be sure that the weights really arrived
   - how to keep, save and use an average of the weights
"""

# %%
# A model that knows something
# ----------------------------
# *Fine-tuning* starts from weights that were trained on a task with much data, and trains them on one with
# little. The last layer, the :term:`head`, belongs to the old task and is replaced. The rest is the backbone.
#
# Our old task is to tell on which of six arms of a spiral a point lies. The new one has only two classes, the
# first three arms and the last three, and only 12 examples.

from collections import OrderedDict
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

folder = Path("saved/finetune")
folder.mkdir(parents=True, exist_ok=True)


def spiral(count):
    arms, radius = torch.arange(count) % 6, 0.3 + torch.rand(count)
    angle = 4 * radius + arms * torch.pi / 3 + 0.08 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arms


def backbone():
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())


def build(classes):
    return nn.Sequential(OrderedDict(backbone=backbone(), head=nn.Linear(64, classes)))


def train(model, points, labels, steps, lr=0.01, batch=128):
    """Yield after each step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(steps):
        chosen = torch.randperm(len(points))[:batch]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points[chosen]), labels[chosen]).backward()
        optimizer.step()
        yield


def accuracy(model, points, labels):
    return (model(points).argmax(dim=1) == labels).float().mean().item()


examples = 12  # try 100

torch.manual_seed(0)
(many, many_arms), (few, few_arms), (unseen, unseen_arms) = spiral(3000), spiral(examples), spiral(1000)
pretrained = build(6)
list(train(pretrained, many, many_arms, 500))
torch.save(pretrained.state_dict(), folder / "pretrained.pt")
print(f"the old task: {accuracy(pretrained, unseen, unseen_arms):.0%} right")


# %% checks

assert accuracy(pretrained, unseen, unseen_arms) > 0.95, "the old task should be learned"

# %%
# A new head
# ----------
# ``strict=False`` lets keys be missing or extra. It doesn't let a shape differ.

saved = torch.load(folder / "pretrained.pt")
try:
    build(2).load_state_dict(saved, strict=False)
except RuntimeError as error:
    refusal = str(error)
    print(refusal)

# %%
# So drop the head's keys yourself. Then look at what the call returns, because with ``strict=False`` that is
# the only sign of trouble. The second call gets the same weights, with the prefix that :term:`DDP` adds.
# Not one of them is loaded, and nothing is raised.

without_head = {key: value for key, value in saved.items() if not key.startswith("head.")}
right = build(2).load_state_dict(without_head, strict=False)
wrong = build(2).load_state_dict({f"module.{k}": v for k, v in without_head.items()}, strict=False)
print("left out:", right.missing_keys)
print("left out:", wrong.missing_keys)


# %% checks

assert "size mismatch for head.weight" in refusal, "strict=False should refuse another shape"
assert right.missing_keys == ["head.weight", "head.bias"], "only the head should be left out"
assert len(wrong.missing_keys) == len(saved), "with a prefix, nothing should be loaded"

# %%
# :func:`torchstow.load_model` removes such prefixes, keeps the fresh head, and names what it left out in one
# warning. Read it: it should name the head and nothing else. If no key matches, that is an error.

tuned = stow.load_model(lambda: build(2), folder / "pretrained.pt", strict=False)


# %% checks

assert torch.equal(tuned.backbone[0].weight, saved["backbone.0.weight"]), "the backbone should be loaded"
assert tuned.head.weight.shape == (2, 64), "the head should be the new one"

# %%
# Only the backbone
# -----------------
# If your model has a class and names of its own, load just that part. ``key=`` picks it out of the file, and
# the rest is never read. We freeze it, since 12 examples could only spoil it, and train the new head. For
# comparison, the same model also learns from random weights.

torch.manual_seed(0)
frozen = stow.load_model(backbone, folder / "pretrained.pt", key="backbone").requires_grad_(False)
models = {"from the backbone": nn.Sequential(frozen, nn.Linear(64, 2)), "from random weights": build(2)}
curves = {
    name: [accuracy(model, unseen, unseen_arms // 3) for _ in train(model, few, few_arms // 3, 300)]
    for name, model in models.items()
}


# %% plot

fig, ax = lab.figure(
    "Accuracy on unseen points while training on 12 examples. The model with the trained backbone ends well "
    "above the one that starts from random weights."
)
for (name, curve), color in zip(curves.items(), (lab.BLUE, lab.ORANGE), strict=True):
    ax.plot([100 * value for value in curve], color=color, label=name)
ax.set(title=f"Learning from {examples} examples", xlabel="step", ylabel="% right, on unseen points")
ax.legend()
plt.show()


# %%
# Twelve points are too few to show the shape of a spiral. The backbone already knows that shape, so its head
# only has to learn which arm belongs to which class.

# %% checks

assert curves["from the backbone"][-1] > curves["from random weights"][-1] + 0.1, (
    f"the backbone should help: {[curve[-1] for curve in curves.values()]}"
)

# %%
# An average of the weights
# -------------------------
# With small batches, the weights jitter around good values. Their average over recent steps is often better
# than any one of them. An *exponential moving average* (EMA) is a second copy of the model that moves a
# little toward the first at each step, and PyTorch's ``AveragedModel`` keeps one. Save both: the model is for
# resuming, and the average is for use.

from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

torch.manual_seed(0)
model = stow.load_model(lambda: build(6), folder / "pretrained.pt")
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.98))
scores = {"the model": [], "its average": []}
for step, _ in enumerate(train(model, many, many_arms, 300, lr=0.02, batch=16), start=1):
    ema.update_parameters(model)
    scores["the model"].append(accuracy(model, unseen, unseen_arms))
    scores["its average"].append(accuracy(ema, unseen, unseen_arms))
    if step % 20 == 0:
        stow.save({"model": model, "ema": ema}, folder / f"{step}.pt")


# %% plot

fig, ax = lab.figure(
    "Accuracy over 300 noisy steps. The model's own jumps up and down. That of its moving average is smooth, "
    "and higher."
)
for (name, curve), color in zip(scores.items(), (lab.ORANGE, lab.BLUE), strict=True):
    ax.plot([100 * value for value in curve], color=color, label=name, linewidth=1.4)
ax.set(title="Noisy training", xlabel="step", ylabel="% right, on unseen points")
ax.legend()
plt.show()


# %% checks

assert sum(scores["its average"]) > sum(scores["the model"]), "the average should be better on the whole"

# %%
# Such a file has two sets of weights that fit, and ``load_model`` won't guess. ``AveragedModel`` keeps its
# copy under ``module``, so the average is at ``key="ema.module"``.

average = stow.load_model(lambda: build(6), folder / "300.pt", key="ema.module")
print(f"{accuracy(average, unseen, unseen_arms):.1%}")


# %% checks

assert accuracy(average, unseen, unseen_arms) == scores["its average"][-1], "the average should be loaded"

# %%
# Exercise
# --------
# If a run kept no average, you can make one from its last checkpoints. Write ``averaged(paths)``, which
# returns a state dict with the mean of each tensor under ``"model"``. The weights may be in bfloat16. This
# works for checkpoints of one run, whose weights are close. Two runs from different random weights can't be
# averaged.

# %% exercise

from torchstow.lab.exercises.start import check_averaged


def averaged(paths):
    raise NotImplementedError


check_averaged(averaged)

# %% solution
# Add up in float32, since each sum in bfloat16 would round away the small differences that are to be
# averaged. ``load_model`` takes a state dict as well as a path. In a model with batch normalization, compute
# the running averages again afterwards, with ``torch.optim.swa_utils.update_bn``.


def averaged(paths):
    states = [stow.load(path, key="model") for path in paths]
    means = {key: sum(state[key].float() for state in states) / len(states) for key in states[0]}
    return {key: mean.to(states[0][key].dtype) for key, mean in means.items()}


check_averaged(averaged)
merged = stow.load_model(lambda: build(6), averaged([folder / f"{step}.pt" for step in (260, 280, 300)]))
print(f"{accuracy(merged, unseen, unseen_arms):.1%}")

# %% trials


def in_their_own_dtype(paths):
    states = [torch.load(path)["model"] for path in paths]
    return {key: sum(state[key] for state in states) / len(states) for key in states[0]}


wrong = {
    "Return one state dict": lambda paths: {"model": averaged(paths)},
    "divide by their number": lambda paths: averaged(paths[:1]),
    "in a wider dtype": in_their_own_dtype,
}
