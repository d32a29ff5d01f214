"""``shrink_``: its budgets, its report, and what it leaves of a model when it can't finish."""

import copy
import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import small_models
import torchstow as stow
from torchstow import IntxConfig, lab
from torchstow.shrink import holdout
from torchstow.shrink.search import shrink
from torchstow.shrink.target import Target


def mlp(depth=3, width=128):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def vectors(count=64):
    return torch.randn(count, 128)


def cnn():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.Conv2d(32, 64, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(64, 48, 3), nn.Flatten(), nn.Linear(192, 32))


def lstm():
    torch.manual_seed(0)
    return nn.LSTM(64, 64, 2, batch_first=True)


KINDS = {
    "convolutions": (cnn, lambda: torch.randn(32, 3, 8, 8)),
    "recurrent": (lstm, lambda: torch.randn(32, 5, 64)),
    "tied": (lambda: lab.tiny_transformer(depth=1), lambda: torch.randint(512, (16, 12))),
}


def assert_unchanged(model, before):
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))


@pytest.mark.parametrize(
    ("kind", "share"),
    [
        *(("convolutions", 0.2), ("recurrent", 0.15), ("tied", 0.17), ("tied", 0.4)),
        *(("one layer", 0.45), ("deep", 0.6)),
    ],
)
def test_the_saved_file_is_just_under_the_size(kind, share, tmp_path):
    build, examples = KINDS.get(kind, (lambda: mlp(10 if kind == "deep" else 1), vectors))
    stow.save(model := build(), tmp_path / "float.pt")
    budget = int(share * (tmp_path / "float.pt").stat().st_size)
    report = stow.shrink_(model, examples(), size=budget)
    paths = [tmp_path / name for name in ("a.pt", "a.safetensors", "saved_by_torch.pt")]
    stow.save(model, paths[0])
    stow.save(model, paths[1])
    torch.save(model.state_dict(), paths[2])
    sizes = [path.stat().st_size for path in paths]
    assert 0.95 * budget <= report.size == max(sizes[:2]) <= max(sizes) <= budget
    assert stow.compare(model, stow.load_model(build, paths[1]), examples()).error == 0


@pytest.mark.parametrize("share", [0.6, 0.8])
def test_a_size_is_left_unused_only_if_the_model_is_as_good_as_exact(share):
    build, examples = KINDS["tied"]
    budget = int(share * Target().file_size(build()))
    report = stow.shrink_(build(), examples(), size=budget)
    assert report.size <= budget
    assert all(config is None or config.bits == 16 for config in report.recipe.values())
    assert report.error < 1e-4


def test_at_the_size_or_the_error_of_float16_it_beats_float16():
    halved = stow.compare(mlp(), mlp().half().float(), x := vectors()).error
    size = Target().file_size(mlp().half())
    assert stow.shrink_(mlp(), x, size=size).error < halved / 2
    assert stow.shrink_(mlp(), x, error=halved).size < 0.9 * size


@pytest.mark.parametrize("kind", KINDS)
def test_the_error_holds_on_fresh_examples_and_is_not_far_under(kind):
    build, examples = KINDS[kind]
    report = stow.shrink_(model := build(), examples(), error=0.03)
    assert report.error <= 0.03
    assert 0.02 < stow.compare(build(), model, examples()).error < 1.3 * 0.03


def test_an_error_that_no_rounding_meets_leaves_the_model_exact():
    before = list((model := mlp(1)).parameters())
    report = stow.shrink_(model, vectors(), error=1e-6)
    assert (report.error, report.size) == (0, report.original_size)
    assert_unchanged(model, before)


class Branches(nn.Module):
    """Two layers alike. One decides the output, and one hardly counts."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.loud, self.quiet = nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, x):
        return self.loud(x) + self.quiet(x) / 16


def test_bits_go_where_they_matter():
    stow.quantize_(uniform := Branches(), {"**": IntxConfig(5)})
    report = stow.shrink_(model := Branches(), vectors(), size=Target().file_size(uniform))
    assert report["loud"].config.bits >= report["quiet"].config.bits + 3
    errors = [stow.compare(Branches(), each, vectors()).error for each in (model, uniform)]
    assert errors[0] < 0.5 * errors[1]  # at 7 and 3 bits, 0.35 in theory


def test_a_weight_that_no_example_reaches_is_not_sacrificed():
    (model := Branches()).other_head = nn.Linear(128, 128)
    report = stow.shrink_(model, vectors(), size="38kB")
    assert report["other_head"].config.bits >= report["loud"].config.bits - 1
    assert report["other_head"].reason == "no example reaches it"


def test_the_curve_foretells_another_budget():
    first = stow.shrink_(mlp(), vectors(), size="30kB")
    size, error = min(first.curve, key=lambda point: abs(point[0] - 44_000))
    assert error < first.error / 3
    assert stow.shrink_(mlp(), vectors(), size=size).error == pytest.approx(error, rel=0.3)
    assert sum(first.shares.values()) == pytest.approx(1)
    assert first.plot().lines[1].get_xydata().tolist() == [[first.size, first.error]]


def test_the_report_is_measured_on_examples_that_nothing_was_fitted_to():
    class Watching(Target):
        def round(self, model, plan, batches):
            seen.update(float(row[0]) for batch in batches for row in batch.args[0])
            return super().round(model, plan, batches)

    seen, x, model = set(), vectors(), mlp()
    hook = model.register_forward_pre_hook(
        lambda _, args: seen.update(args[0][:, 0].tolist()) if torch.is_grad_enabled() else None
    )
    report = shrink(model, x, size="40kB", target=Watching())
    hook.remove()
    unseen = x[[float(row[0]) not in seen for row in x]]
    assert len(unseen) == 16
    assert report.error == pytest.approx(stow.compare(mlp(), model, unseen).error, rel=1e-3)


def test_near_copies_are_held_out_together():
    torch.manual_seed(0)
    originals = vectors(8)
    batches = [originals[i // 2, None] + 0.1 * vectors(1) for i in range(16)]
    sides = holdout.divide(mlp(1).eval(), batches)
    fitted, held_out = ({int((originals @ each.args[0][0]).argmax()) for each in side} for side in sides)
    assert (len(held_out), fitted & held_out) == (2, set())


def test_a_recipe_survives_as_text_and_gives_the_same_weights_their_configs():
    def named():  # "0.0.weight" is the end of another name, and brackets mean something in a pattern
        (model := nn.Sequential(*mlp(1), mlp(1))).add_module("[odd]", nn.Linear(128, 16))
        return model

    loader = DataLoader(TensorDataset(vectors(), torch.arange(64)), batch_size=8)
    report = stow.shrink_(model := named(), loader, size="28kB")
    replayed = stow.quantize_(again := named(), json.loads(report.recipe_json()), calibration=loader)
    assert [each.config for each in replayed] == [each.config for each in report]
    assert len({each.config for each in report}) > 1
    assert Target().file_size(again) == Target().file_size(model) == report.size


def test_a_size_out_of_reach_is_refused_with_one_that_works():
    before = list((model := mlp()).parameters())
    with pytest.raises(stow.BudgetError) as refusal:
        stow.shrink_(model, iter(pytest.fail, None), size="5kB")  # before any example is read
    assert_unchanged(model, before)
    with pytest.raises(stow.BudgetError):
        stow.shrink_(model, vectors(), size=refusal.value.nearest - 1)
    nearest = re.search(r"size='(.*?)'", str(refusal.value))[1]
    assert stow.shrink_(model, vectors(), size=nearest).size < 1.01 * refusal.value.nearest


def test_a_second_call_changes_nothing_and_says_why_it_cannot_go_further():
    first = stow.shrink_(model := mlp(), vectors(), size="40kB")
    before = list(model.parameters())
    assert stow.shrink_(model, vectors(), size="40kB").size == first.size
    with pytest.raises(stow.BudgetError, match="start again from the float model"):
        stow.shrink_(model, vectors(), size="30kB")
    assert_unchanged(model, before)


def test_a_model_that_fits_is_left_alone():
    before = list((model := mlp()).parameters())
    assert "unchanged" in stow.shrink_(model, vectors(), size="1MB").summary()
    assert_unchanged(model, before)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_failure_at_any_point_leaves_the_model_as_it_was(failure):
    def count(*_):
        calls["all"] += 1
        if calls["all"] >= calls["fatal"] > 0:
            raise failure

    calls, x, model = Counter(), vectors(8), mlp(1)
    model.register_forward_pre_hook(count)
    stow.shrink_(copy.deepcopy(model), x, size="12kB")
    before, weight, state = list(model.parameters()), model[0][0].weight.clone(), torch.get_rng_state()
    for fatal in range(calls["all"], 0, -3):
        calls.clear()
        calls["fatal"] = fatal
        with pytest.raises(failure):
            stow.shrink_(model, x, size="12kB")
        assert_unchanged(model, before)
    assert model.training
    assert torch.equal(before[0], weight)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(each.requires_grad and each.grad is None for each in before)


def test_the_work_grows_linearly_with_depth():
    def layer_calls(depth):
        calls, model = Counter(), mlp(depth, width=32)
        for block in model:
            block[0].register_forward_hook(lambda *_: calls.update(all=1))
        stow.shrink_(model, torch.randn(4, 32), size=depth * 1900 + 1500)
        return calls["all"]

    assert layer_calls(18) < 3.3 * layer_calls(6)


def test_frozen_half_precision_weights_from_inference_mode_are_measured_too():
    with torch.inference_mode():
        model = Branches().to(torch.bfloat16).requires_grad_(False)
        report = stow.shrink_(model, vectors(), size="24kB")
    assert report["loud"].config.bits >= report["quiet"].config.bits + 3
    assert model.loud.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda y: torch.from_numpy(y.numpy())])
def test_a_model_that_autograd_cannot_follow_still_keeps_its_bound(cut):
    (model := mlp(2)).register_forward_hook(lambda _, args, y: cut(y))
    with pytest.warns(stow.TorchstowWarning, match="Autograd can't follow"):
        report = stow.shrink_(model, vectors(), error=0.05)
    assert report.size < report.original_size / 4
    assert stow.compare(mlp(2), model, vectors()).error < 1.3 * 0.05


def test_of_endless_or_sorted_examples_a_fair_part_is_taken():
    model = nn.Linear(4, 4).eval()
    fitted, held_out = holdout.divide(model, iter(lambda: torch.ones(100, 4), None))
    assert sum(len(each.args[0]) for each in fitted + held_out) == 4100
    labelled = torch.arange(10.0).repeat_interleave(3000)[:, None].expand(-1, 4)
    for examples in (labelled, TensorDataset(labelled), list(labelled.split(100))):
        rows = torch.cat([each.args[0] for part in holdout.divide(model, examples) for each in part])
        assert len(rows) < 5000
        assert len(rows.unique()) == 10


def test_batches_whose_first_dimension_counts_something_else_stay_whole():
    class Graph(nn.Linear):
        def forward(self, nodes, edges):
            return edges @ super().forward(nodes)

    graphs = [(vectors(20), torch.rand(20, 20)) for _ in range(4)]
    assert stow.shrink_(Graph(128, 128), graphs, size="16kB").error < 0.05


@pytest.mark.slow
def test_a_sentence_transformer_takes_texts_and_saves_itself(tmp_path):
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=300, **sizes)).save_pretrained(
        tmp_path / "float"
    )
    (tokenizer := small_models.tokenizer()).pad_token = "<end>"
    tokenizer.save_pretrained(tmp_path / "float")
    original, model = (SentenceTransformer(str(tmp_path / "float"), device="cpu") for _ in range(2))
    texts = [f"The cat sat on {'the mat and ' * (i % 5)}{i} tokens." for i in range(40)]
    report = stow.shrink_(model, texts[:24], size="80kB")
    model.save(str(tmp_path / "small"))
    assert Path(tmp_path, "small", "model.safetensors").stat().st_size <= 80_000
    again = SentenceTransformer(str(tmp_path / "small"), device="cpu")
    old, new = (each.encode(texts[24:], convert_to_tensor=True) for each in (original, again))
    error = float((new - old).norm() / old.norm())
    assert error == pytest.approx(stow.compare(original, model, texts[24:]).error, rel=0.02)
    assert error == pytest.approx(report.error, rel=0.3)


@pytest.mark.parametrize(
    ("examples", "budget", "message"),
    [
        (vectors(), {}, "one budget"),
        (vectors(), {"size": "1MB", "error": 0.1}, "one budget"),
        (vectors(), {"error": 2}, "0.02 for 2%"),
        (vectors(), {"error": "2%"}, "0.02 for 2%"),
        (vectors(), {"size": "small"}, "not a size"),
        (vectors(1), {"error": 0.1}, "One example is not enough"),
        (vectors() * torch.nan, {"error": 0.1}, "holds NaN"),
    ],
)
def test_bad_arguments_are_refused(examples, budget, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stow.shrink_(mlp(1), examples, **budget)
