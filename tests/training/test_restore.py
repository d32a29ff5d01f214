import copy
import dataclasses
import enum
import itertools
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchstow as stow
import training_job
from sample_trees import SUFFIXES
from torchstow import lab

pytestmark = pytest.mark.filterwarnings("error::torchstow.TorchstowWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def stepped(model, cls=torch.optim.AdamW, **options):
    optimizer = cls(model.parameters(), **options)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"optimizer": optimizer, "model": model}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("stop", [0, 2, 4, 7])
def test_a_resumed_job_ends_as_an_unbroken_one(tmp_path, suffix, stop):
    path, first = tmp_path / f"run{suffix}", training_job.build()
    if not stop:
        stow.save(first, path)
    training_job.train(first, lambda step: step == stop and stow.save(first, path))
    wanted, second = training_job.outcome(first), training_job.build(seed=5)
    stow.restore(second, path)
    training_job.train(second)
    assert training_job.outcome(second) == wanted


def test_stock_torch_reads_and_writes_the_same_tree(path):
    state = training_job.build()
    training_job.train(state)
    stow.save(state, path)
    torch.save(torch.load(path), path)
    stow.restore(fresh := training_job.build(seed=1), path)
    assert training_job.outcome(fresh) == training_job.outcome(state)


def test_everything_stays_the_same_object_on_its_device(path, device):
    saved = stepped(nn.Linear(3, 2)) | {"scale": torch.tensor(2.0), "log": [1.5]}
    stow.save(saved, path)
    model, scale, log = nn.Linear(3, 2).to(device), torch.zeros((), device=device), []
    weight, optimizer = model.weight, torch.optim.AdamW(model.parameters())
    stow.restore({"log": log, "optimizer": optimizer, "scale": scale, "model": model}, path)
    path.write_bytes(b"")  # nothing may depend on the file
    assert model.weight is weight
    assert torch.equal(weight.cpu(), saved["model"].weight)
    assert (scale.item(), log) == (2, [1.5])
    assert {weight.device.type, optimizer.state[weight]["exp_avg"].device.type} == {device}


class Picky:
    def __init__(self, fails=False):
        self.fails, self.total = fails, torch.rand(2)

    def state_dict(self):
        return {"total": self.total, "fails": self.fails}

    def load_state_dict(self, state):
        self.total.copy_(state["total"])
        if state["fails"]:
            raise ValueError("no")


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count


def everything(width=2, cls=torch.optim.AdamW, **others):
    state = stepped(Counting(3, width), cls)
    state["model"].count = random.random()
    schedule = torch.optim.lr_scheduler.StepLR(state["optimizer"], random.randint(1, 99))
    extras = {"rng": stow.RandomState(), "own": torch.Generator().manual_seed(random.randrange(99))}
    return (
        state
        | extras
        | {"schedule": schedule, "t": torch.rand(2), "picky": Picky(), "n": random.random()}
        | others
    )


def flip(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.full((2,), 7.0).numpy().tobytes())] ^= 1
    path.write_bytes(data)


FAULTS = {
    "another size": (lambda: everything(width=5), "in 'model'.*does not fit"),
    "another optimizer": (lambda: everything(cls=torch.optim.SGD), "in 'optimizer'.*It has the settings"),
    "another scheduler": (
        lambda: everything(schedule=torch.optim.lr_scheduler.LinearLR(everything()["optimizer"])),
        "in 'schedule'.*It has the settings",
    ),
    "another dtype": (lambda: everything(model=Counting(3, 2).bfloat16()), "saved as torch.bfloat16"),
    "another tensor": (lambda: everything(t=torch.ones(3)), "in 't'.*put None"),
    "a missing entry": (lambda: {"model": Counting(3, 2)}, "It has no 'optimizer'"),
    "an object refuses": (lambda: everything(picky=Picky(fails=True)), "in 'picky'.*ValueError: no"),
    "another generator": (lambda: everything(own=random.Random()), "in 'own'"),
    "damage": (lambda: everything(n=torch.full((2,), 7.0)), "checksum"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_changes_nothing(path, tmp_path, fault):
    make, message = FAULTS[fault]
    stow.save(make(), path)
    if fault == "damage":
        flip(path)
    state = everything()
    stow.save(state, tmp_path / "before.pt")
    with pytest.raises(stow.CheckpointError, match=message):
        stow.restore(state, path)
    stow.save(state, tmp_path / "after.pt")
    assert not stow.diff(tmp_path / "before.pt", tmp_path / "after.pt")


def test_what_is_left_out_is_named(path):
    stow.save(everything(), path)
    with pytest.warns(stow.TorchstowWarning, match="It also holds 'optimizer'"):
        stow.restore({"model": Counting(3, 2)}, path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        np.random.default_rng,
        np.random.RandomState,
        lambda: np.random.Generator(np.random.Philox()),
        lambda: np.random.Generator(np.random.SFC64()),
    ],
)
def test_other_libraries_generators(tmp_path, make, suffix):
    path, generator, other = tmp_path / f"x{suffix}", make(), make()
    stow.save({"own": generator}, path)
    stow.restore({"own": other}, path)
    assert generator.random() == other.random() == stow.load(path)["own"].random()


class Phase(enum.Enum):
    WARM, COOL = 1, 2


@dataclasses.dataclass
class Progress:
    phase: Phase
    model: nn.Module
    best: float = 9.0


def test_the_states_own_classes_are_rebuilt_and_others_are_refused(path):
    with pytest.warns(stow.TorchstowWarning, match="will not give back"):
        stow.save({"p": (saved := Progress(Phase.COOL, nn.Linear(2, 2), 0.5))}, path)
    stow.restore({"p": (live := Progress(Phase.WARM, nn.Linear(2, 2)))}, path)
    assert (live.phase, live.best) == (Phase.COOL, 0.5)
    assert torch.equal(live.model.weight, saved.model.weight)
    with pytest.raises(stow.UnsupportedError, match=r"in 'p'.*Progress"):
        stow.restore({"p": None}, path)


def test_two_modules_may_share_a_layer(path):
    def build():
        layer = nn.Linear(2, 2)
        return {"a": nn.Sequential(layer), "b": nn.Sequential(nn.Tanh(), layer)}

    stow.save(saved := build(), path)
    weight = (live := build())["a"][0].weight
    stow.restore(live, path)
    assert live["a"][0].weight is live["b"][1].weight is weight
    assert torch.equal(weight, saved["a"][0].weight)


@pytest.mark.parametrize("empty", [lambda: nn.Linear(3, 2, device="meta"), lambda: nn.LazyLinear(2)])
def test_a_model_without_memory_gets_it_before_its_optimizer_needs_it(path, empty):
    stow.save(saved := stepped(nn.Linear(3, 2)), path)
    optimizer = torch.optim.AdamW((model := empty()).parameters())
    stow.restore({"optimizer": optimizer, "model": model}, path)
    assert torch.equal(model.weight, saved["model"].weight)
    assert torch.equal(optimizer.state[model.weight]["exp_avg"], torch.full((2, 3), 0.1))


def test_optimizer_state_keeps_its_dtype_and_its_layout(path):
    def build():
        return nn.Conv2d(2, 2, 3).bfloat16().to(memory_format=torch.channels_last)

    saved = stepped(build())
    moments = saved["optimizer"].state[saved["model"].weight]
    moments["exp_avg"] = torch.rand_like(moments["exp_avg"], dtype=torch.float32)
    stow.save(saved, path)
    stow.restore(live := stepped(build()), path)
    restored = live["optimizer"].state[live["model"].weight]["exp_avg"]
    torch.testing.assert_close(restored, moments["exp_avg"], rtol=0, atol=0, check_stride=True)


def test_a_quantized_base_with_a_trained_bias(path):
    stow.quantize_(model := nn.Sequential(nn.Linear(64, 8)), stow.IntxConfig())
    other = copy.deepcopy(model)
    model[0].bias.data += 1
    stow.save({"model": model}, path)
    stow.restore({"model": other}, path)
    path.write_bytes(b"")
    assert torch.equal(other(torch.ones(64)), model(torch.ones(64)))


def test_records_may_have_grown(path):
    stow.save({"losses": [torch.ones(()), torch.ones(())], "by": {"a": torch.ones(1), "b": 2}}, path)
    state = {"losses": [torch.zeros(())], "by": {"a": torch.zeros(1)}}
    stow.restore(state, path)
    assert state == {"losses": [1, 1], "by": {"a": 1, "b": 2}}


def test_swapped_arguments(path):
    with pytest.raises(TypeError, match="and then a path"):
        stow.restore(path, {})


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("between_epochs", [False, True])
def test_a_loader_with_a_generator_of_its_own_repeats_its_later_epochs(path, workers, between_epochs):
    def build(seed):
        return training_job.build(seed, workers, generator=torch.Generator().manual_seed(seed))

    def epochs(state):
        return [(x.tolist(), torch.rand(()).item()) for _ in range(3) for x, _ in state["loader"]]

    first = build(0)
    batches = iter(first["loader"])
    list(batches) if between_epochs else next(batches)
    stow.save(first, path)
    wanted = [(x.tolist(), torch.rand(()).item()) for x, _ in batches] + epochs(first)
    stow.restore(second := build(1), path)
    got = epochs(second)
    assert got == wanted[: len(got)]
    with pytest.raises(stow.KeyMatchError, match=f"saved with num_workers={workers}"):
        stow.restore(training_job.build(workers=1), path)


def two_layers(cls=torch.optim.SGD):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    return {"model": model, "optimizer": cls(model.parameters(), lr=0.1)}


def test_layers_are_frozen_as_they_were_at_the_save(path):
    saved = two_layers()
    saved["model"][0].requires_grad_(True)
    saved["model"][1].bias.requires_grad_(False)
    stow.save(saved, path)
    stow.restore(live := two_layers(), path)
    assert [each.requires_grad for each in live["model"].parameters()] == [True, True, True, False]
    for name, each in two_layers().items():
        each.load_state_dict(torch.load(path)[name])


def test_a_file_that_does_not_say_what_was_frozen_gets_a_warning(saved):
    state = stepped(two_layers()["model"].requires_grad_(True), torch.optim.Adam)
    with pytest.warns(stow.TorchstowWarning, match="trained 2 parameters that are frozen"):
        stow.restore(two_layers(torch.optim.Adam), saved({k: v.state_dict() for k, v in state.items()}))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_save_between_accumulation_steps(tmp_path, suffix, sparse):
    def build():
        model = nn.Sequential(nn.Embedding(5, 2, sparse=sparse), nn.Linear(2, 1))
        return {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1), "model": model}

    def finish(state):
        state["model"](torch.tensor([1, 4])).square().sum().backward()
        state["optimizer"].step()
        return [each.tolist() for each in state["model"].parameters()]

    (first := build())["model"](torch.tensor([1, 1, 2])).square().sum().backward()
    stow.save(first, path := tmp_path / f"run{suffix}")
    stow.restore(second := build(), path)
    assert finish(second) == finish(first)
    stow.load_model(build()["model"], path)  # gradients are not taken for a second set of weights


@pytest.mark.parametrize("names", [("model", "optimizer"), ("model",), ("optimizer",)])
def test_gradients_from_after_the_save_are_dropped(path, names):
    state = two_layers()
    stow.save(chosen := {name: state[name] for name in names}, path)
    state["model"](torch.full((2,), torch.nan)).backward()
    stow.restore(chosen, path)
    assert all(each.grad is None for each in state["model"].parameters())


def test_gradients_go_to_their_parameters_device(path, device):
    stow.save(stepped(nn.Linear(3, 2)), path)
    model = nn.Linear(3, 2).to(device)
    stow.restore({"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, path)
    assert model.weight.grad.device.type == device
    assert torch.equal(model.weight.grad.cpu(), torch.ones(2, 3))


def test_the_golden_file_of_gradients_and_a_newer_version(saved):
    path, layer = Path(__file__).parents[1] / "golden" / "parameters-1.pt", nn.Linear(2, 1)
    stow.restore(state := {"optimizer": torch.optim.SGD(layer.parameters())}, path)
    assert (layer.weight.grad.tolist(), layer.bias.requires_grad) == ([[1, 2]], False)
    (newer := torch.load(path))["optimizer"]["torchstow.parameters"]["version"] = 99
    with pytest.raises(stow.UnsupportedError, match="Upgrade"):
        stow.restore(state, saved(newer))


def test_ctrl_c_at_any_moment_leaves_all_old_or_all_new(path):
    def contents(state):
        weight = state["model"].weight
        moment = state["optimizer"].state[weight]["exp_avg"]
        values = (weight, state["model"].bias, weight.grad, moment, state["t"], state["picky"].total)
        return (
            [each.tolist() for each in values],
            state["n"],
            state["model"].count,
            state["schedule"].step_size,
        )

    def interrupted(at):
        """Restore, with Ctrl-C just before its ``at``-th change."""
        calls = 0

        def count(frame, event, _):
            nonlocal calls
            if event == "call" and frame.f_code.co_name in ("attempt", "commit"):
                calls += 1
                if calls == at:
                    signal.raise_signal(signal.SIGINT)

        state = everything()
        state["model"].weight.grad += 1
        state["optimizer"].step()
        old, tracer = contents(state), sys.gettrace()
        sys.settrace(count)
        try:
            stow.restore(state, path)
        except KeyboardInterrupt:
            assert contents(state) in (old, new), at
            return "old" if contents(state) == old else "new"
        finally:
            sys.settrace(tracer)

    stow.save(saved := everything(), path)
    new, before = contents(saved), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcomes = list(itertools.takewhile(bool, map(interrupted, itertools.count(1))))
    finally:
        signal.signal(signal.SIGINT, before)
    assert set(outcomes) == {"old", "new"}


class Warmup(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later = [torch.optim.lr_scheduler.StepLR(optimizer, 2)]
        self.noise = np.random.default_rng()
        super().__init__(optimizer)

    def get_lr(self):
        return self.later[0].get_last_lr()


@pytest.mark.filterwarnings("ignore:Detected call")
def test_objects_inside_an_objects_state_are_filled_in_place(path):
    saved = Warmup(two_layers()["optimizer"])
    saved.later[0].step()
    stow.save({"schedule": saved}, path)
    live = Warmup(two_layers()["optimizer"])
    inner, noise = live.later[0], live.noise
    stow.restore({"schedule": live}, path)
    assert (live.later, live.noise, inner.last_epoch) == ([inner], noise, 1)
    assert noise.random() == saved.noise.random()


def test_load_optimizer_never_turns_second_moments_into_zeros(path):
    class KeepsFloat32(torch.optim.Adam):
        def step(self):
            raise NotImplementedError

    state = stepped(nn.Linear(3, 2), torch.optim.Adam)
    state["optimizer"].state[state["model"].weight]["exp_avg_sq"].fill_(1e-11)
    stow.save(state, path)

    def moments(cls, dtype):
        layer = nn.Linear(3, 2).to(dtype)
        return stow.load_optimizer(cls(layer.parameters()), path).state[layer.weight]["exp_avg_sq"]

    with pytest.raises(stow.PrecisionError, match=r"'exp_avg_sq'.*zero"):
        moments(torch.optim.Adam, torch.float16)
    assert torch.equal(moments(KeepsFloat32, torch.float16), torch.full((2, 3), 1e-11))
    assert moments(torch.optim.Adam, torch.bfloat16).dtype == torch.bfloat16


class LazyAccelerator:
    """As ``torch.cuda``: until it starts, calls wait in a queue, and a waiting seed is applied last."""

    def __init__(self, state):
        self.state, self.waiting, self.started = state, [], False

    def init(self):
        self.started, self.state = True, torch.tensor([0]) if self.waiting else self.state

    def set_rng_state(self, state, device):
        self.waiting.append(state)
        self.state = state

    def is_initialized(self):
        return self.started

    def get_rng_state(self, device):
        return self.state

    def device_count(self):
        return 1


def test_an_accelerator_is_started_before_it_gets_its_random_state(path, monkeypatch):
    from torchstow.training import random_state

    monkeypatch.setattr(random_state, "_accelerator", lambda: ("cuda", accelerator))
    (accelerator := LazyAccelerator(torch.tensor([7]))).init()
    stow.save(stow.RandomState(), path)
    accelerator = LazyAccelerator(None)
    stow.restore(stow.RandomState(), path)
    if not accelerator.started:
        accelerator.init()
    assert accelerator.state.item() == 7


@pytest.mark.cuda
def test_restoring_before_cuda_is_initialised(path):
    torch.rand(5, device="cuda")
    stow.save({"rng": stow.RandomState()}, path)
    script = (
        "import sys, torch, torchstow as stow; torch.manual_seed(9); assert not torch.cuda.is_initialized();"
        "stow.restore({'rng': stow.RandomState()}, sys.argv[1]); print(torch.rand(3, device='cuda').tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == str(torch.rand(3, device="cuda").tolist())


@pytest.mark.slow
def test_each_rank_gets_the_gradients_that_it_had_accumulated(tmp_path):
    def on_a_rank(folder):
        import contextlib

        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel

        def build(wrap, trains_all=True):
            model = nn.Sequential(nn.Linear(3, 3).requires_grad_(trains_all), nn.Linear(3, 1))
            return {"model": (model := wrap(model)), "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}

        def finish(state):
            state["model"](inputs * 2).sum().backward()
            state["optimizer"].step()
            return state["model"](inputs).tolist()

        inputs, outcomes = torch.full((1, 3), dist.get_rank() + 1.0), []
        for wrap in (fully_shard, DistributedDataParallel):
            first, second = build(wrap), build(wrap)
            with getattr(first["model"], "no_sync", contextlib.nullcontext)():
                first["model"](inputs).sum().backward()
            with stow.Run(folder / wrap.__name__) as run:
                run.save(1, first)
                run.restore(second)
            outcomes.append(finish(first) == finish(second))
        try:
            run.restore(build(wrap, trains_all=False))
        except stow.KeyMatchError as error:
            outcomes.append("before you wrap" in str(error))
        return outcomes

    assert lab.on_ranks(2, on_a_rank, tmp_path) == [[True] * 3] * 2
