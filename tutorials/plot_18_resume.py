"""
Resuming a run exactly
======================

Stop a training run in the middle of an epoch, and carry on as if it had never stopped.

**tl;dr** The weights are only a part of a run's state. Save the optimizer, the scheduler, the data loader's
position and the random state too. Then test it: a resumed run should end with the very same bits as an
unbroken one. :func:`torchstow.restore` puts all of it back, and :class:`torchstow.Run` looks after the files.

.. lesson::
   :track: start
   :order: 2
   :seconds: 10
   :read-first: plot_00_first_model

   - what a run's state is made of, and what forgetting each piece does to the loss
   - how to resume in the middle of an epoch
   - how to keep the newest and the best checkpoints, and survive a damaged one
"""

# %%
# A run, and all its state
# ------------------------
# Long jobs get interrupted, so they save now and then, and resume from the last save. Whatever changes from
# one step to the next has to be in that file. In this ordinary run, that is:
#
# - the **model**, with its weights;
# - the **optimizer**, since AdamW keeps two running averages for each weight;
# - the **scheduler**, which knows how far the learning rate has come;
# - the **loader**, which knows this epoch's order and how much of it is used up;
# - the **random state**, which decides what dropout drops next.
#
# PyTorch's ``DataLoader`` can't tell its position. ``StatefulDataLoader``, from the package torchdata, takes
# the same arguments and can.

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

lab.require("torchdata")

from torchdata.stateful_dataloader import StatefulDataLoader

warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's own call, and harmless

folder = Path("saved/resume")
folder.mkdir(parents=True, exist_ok=True)
STEPS = 160  # an epoch has 16
STOP = 72  # try 20 or 140

torch.manual_seed(0)
inputs = 2 * torch.rand(512, 2) - 1
data = torch.utils.data.TensorDataset(inputs, (3 * inputs).sin().prod(dim=1, keepdim=True))


def start():
    """Build everything, as a new process would."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.05), nn.Linear(64, 64), nn.ReLU())
    model.append(nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    loader = StatefulDataLoader(data, batch_size=32, shuffle=True)
    loader.generator = torch.Generator()  # see "Load everything"
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=STEPS + 1),
        "loader": loader,
    }


def train(state, step, after_step=lambda step: None):
    """Train from ``step`` to the end, and return the loss of each step."""
    losses = {}
    while step < STEPS:
        for x, y in state["loader"]:
            loss = nn.functional.mse_loss(state["model"](x), y)
            loss.backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            state["scheduler"].step()
            step += 1
            losses[step] = loss.item()
            after_step(step)
            if step == STEPS:
                break
    return losses


# %%
# Save everything
# ---------------
# Each of the four objects has a ``state_dict()``, as a model does. The random state is a tensor. We run to
# the end once, and save on the way, half way through the fifth epoch.


def save_by_hand(step):
    if step == STOP:
        pieces = {name: each.state_dict() for name, each in first.items()}
        torch.save({**pieces, "random": torch.get_rng_state(), "step": step}, folder / "by_hand.pt")


first = start()
unbroken = train(first, 0, save_by_hand)
print(f"the loss fell from {unbroken[1]:.3f} to {unbroken[STEPS]:.4f}")


# %% checks

assert unbroken[STEPS] < unbroken[1] / 10, "the model should learn"

# %%
# Load everything
# ---------------
# Build the objects as before, and give each its state. Build the scheduler *before* you load the optimizer,
# because making a scheduler sets the learning rate. Set the random state last, because building a model draws
# random numbers. A loader draws one too whenever a loop over it begins, which a resumed run does once more
# than an unbroken one. That is why ``start`` gave it a generator of its own.


def resume(forget=""):
    state, saved = start(), torch.load(folder / "by_hand.pt")
    for name, each in state.items():
        if name != forget:
            each.load_state_dict(saved[name])
    if forget != "random":
        torch.set_rng_state(saved["random"])
    return train(state, saved["step"])


resumed = resume()
print("every loss is the same, to the last bit:", resumed.items() <= unbroken.items())


# %% checks

assert len(resumed) == STEPS - STOP and resumed.items() <= unbroken.items(), (
    "with all its state, the run should repeat exactly"
)

# %%
# Forget one piece
# ----------------
# Nothing raises an error when a piece is missing. The run just becomes another run.

forgetful = {name: resume(forget=name) for name in ("optimizer", "scheduler", "loader", "random")}


# %% plot

fig, axes = lab.figure(
    "Four plots of the loss after resuming, each beside the unbroken run. Without the optimizer's state the "
    "loss spikes. Without the scheduler's it ends higher. Without the loader's or the random state it is as "
    "good, but differs at every step.",
    nrows=2,
    ncols=2,
    height=5,
    sharey=True,
)
for ax, (name, losses) in zip(axes.flat, forgetful.items(), strict=True):
    ax.semilogy(unbroken.keys(), unbroken.values(), color=lab.GREY, linewidth=1.2, label="unbroken")
    ax.semilogy(losses.keys(), losses.values(), color=lab.ORANGE, linewidth=1.2, label="resumed")
    ax.axvline(STOP, color=lab.GREY, linewidth=0.8, linestyle=":")
    ax.set(title=f"Without the {name} state", xlabel="step", ylabel="loss")
axes[0, 0].legend(loc="lower left")
plt.show()


# %% checks


def mean(losses, steps):
    return sum(losses[step] for step in steps) / len(steps)


soon, late = range(STOP + 1, STOP + 11), range(STEPS - 20, STEPS + 1)
assert all(losses[STEPS] != unbroken[STEPS] for losses in forgetful.values()), "each piece should matter"
assert mean(forgetful["scheduler"], late) > 1.5 * mean(unbroken, late), "a new schedule should end higher"
assert mean(forgetful["optimizer"], soon) > 1.5 * mean(unbroken, soon), "a new optimizer should spike"
assert all(mean(forgetful[name], late) < 1.5 * mean(unbroken, late) for name in ("loader", "random")), (
    "another order or other dropout should train about as well"
)

# %%
# A new optimizer has lost the averages that size its steps, so the loss jumps. A new scheduler starts its
# cycle again, and the learning rate never comes down. The other two look harmless. But a loader that starts
# its epoch again shows some examples twice, and in a run of one long epoch that is all the data so far. And
# only an exact resume can be *tested*: if the bits are the same, nothing was forgotten.
#
# Your run may have more pieces. Mixed precision has a :term:`gradient scaler`, an :term:`EMA` is a second
# set of weights, and augmentations often draw from Python's or NumPy's generator, in each of the loader's
# workers. Gradients that you are accumulating, and which layers are frozen, are in no state dict at all.
#
# The same in two calls
# ---------------------
# :func:`torchstow.save` takes the objects themselves, and :func:`torchstow.restore` fills them, in the right
# order. It checks first, so if one piece doesn't fit, nothing is changed. :class:`torchstow.RandomState`
# stands for all the global generators, a GPU's included. A plain value, such as the step, is read back into
# the dict. ``restore`` also allows for the loader's extra draw, so with it the loader needs no generator.
# Gradients, frozen layers and the workers' generators :ref:`come back too <exact-resume>`.


def save_with_stow(step):
    if step == STOP:
        stow.save({**state, "step": step}, folder / "last.pt")


state = {**start(), "rng": stow.RandomState()}
train(state, 0, save_with_stow)

state = {**start(), "rng": stow.RandomState(), "step": 0}
stow.restore(state, folder / "last.pt")
restored = train(state, state["step"])
print(f"from step {state['step']}, the same bits: {restored == resumed}")


# %% checks

assert restored == resumed, "restore should repeat the run exactly"

# %%
# A job that can be killed at any time
# ------------------------------------
# One file is not enough for a long run: it may get damaged, and the last model is not always the best. A
# :class:`torchstow.Run` is a folder that keeps the newest few checkpoints and those with the lowest score.
# Its ``restore`` returns the step to go on from, which is 0 the first time. So the same script both starts
# and resumes, and a cluster can simply run it again.


class Interrupted(Exception):
    """Our stand-in for a crash."""


def job(checkpoints, crash_at=None):
    state = {**start(), "rng": stow.RandomState()}
    with stow.Run(checkpoints, keep_last=2, keep_best=1) as run:

        def after_step(step):
            if step == crash_at:
                raise Interrupted
            if step % 10 == 0:
                run.save(step, state, score=validation_loss(state["model"]))

        step = run.restore(state)
        print("starting after step", step)
        return train(state, step, after_step)


@torch.no_grad()
def validation_loss(model):
    x = torch.cartesian_prod(*[torch.linspace(-1, 1, 9)] * 2)
    loss = nn.functional.mse_loss(model.eval()(x), (3 * x).sin().prod(dim=1, keepdim=True))
    model.train()
    return loss


# %%
# We let it crash, and to make things worse, cut its newest checkpoint short. The run says so, and goes back
# one more. Had all been damaged, it would have raised an error, rather than start from zero.

import contextlib

crash_at = 95  # try 5 or 15

checkpoints = lab.scratch()  # an empty, temporary folder, so that each try starts from nothing
with contextlib.suppress(Interrupted):
    job(checkpoints, crash_at)
files = sorted(checkpoints.glob("step-*.pt"))
if len(files) > 1:  # so that there is one to go back to
    files[-1].write_bytes(files[-1].read_bytes()[:20_000])

survived = job(checkpoints)
print("every loss is that of the unbroken run, to the last bit:", survived.items() <= unbroken.items())
finished = stow.Run(checkpoints, read_only=True)
print("kept:", finished.steps, "best:", finished.best)


# %% checks

last_good = (crash_at - 1) // 10 * 10 - 10  # a save is made every ten steps, and the newest was damaged
assert min(survived) == last_good + 1, f"it should resume after step {last_good}"
assert survived.items() <= unbroken.items(), "it should still repeat the unbroken run"
last = STEPS // 10 * 10
assert set(finished.steps) == {last - 10, last, finished.best}, "the last two and the best should be kept"

# %%
# The same bits need the same arithmetic: the same machine type, versions and number of threads.
#
# .. unverified:: On a GPU they also need ``torch.use_deterministic_algorithms(True)``.
#
# Exercise
# --------
# The training is over. Get the *best* model out of ``finished``, ready to use. ``finished.path(step)`` gives
# a checkpoint's file, and :func:`torchstow.load_model` finds the weights in it.

# %% exercise

from torchstow.lab.exercises.start import check_best

best = ...
check_best(best, run=finished)

# %% solution
# Each checkpoint is an ordinary file, so ``torch.load(path)["model"]`` has the weights too.

best = stow.load_model(start()["model"], finished.path(finished.best)).eval()
check_best(best, run=finished)

# %% trials

wrong = {
    "Give the model itself": best.state_dict(),
    "Load the step": start()["model"].eval(),
    "dropout is still on": stow.load_model(start()["model"], finished.path(finished.best)),
}
