from collections import OrderedDict

import pytest
import torch
from torch import nn

import torchstow as stow


def named(**children):
    return nn.Sequential(OrderedDict(children))


def build():
    return named(body=named(a=nn.Linear(2, 3), b=nn.Linear(3, 4)))


@pytest.fixture
def state():
    return build().state_dict()


def rekeyed(state, change):
    return {change(key): value for key, value in state.items()}


def assert_holds(model, state):
    torch.testing.assert_close(list(model.state_dict().values()), list(state.values()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda key: f"module.{key}",
        lambda key: f"_orig_mod.module.{key}",
        lambda key: key.replace(".a.", ".a._orig_mod."),
        lambda key: key.replace("body.", "body._checkpoint_wrapped_module."),
        lambda key: f"model.net.{key}",
        lambda key: key.removeprefix("body."),
        lambda key: "module." + key.removeprefix("body."),
    ],
)
def test_wrappers_and_one_prefix(saved, state, change):
    assert_holds(stow.load_model(build, saved(rekeyed(state, change))), state)


def test_a_wrapped_model_takes_plain_keys(saved, state):
    assert_holds(stow.load_model(lambda: named(module=build()), saved(state)), state)


def test_a_submodule_that_is_really_called_module(saved):
    def nested():
        return named(x=nn.Linear(2, 2), module=named(x=nn.Linear(2, 2)))

    state = nested().state_dict()
    assert_holds(stow.load_model(nested, saved(state)), state)


def test_a_prefix_is_not_added_to_keys_that_match(saved):
    def with_head():
        return named(trunk=build(), head=nn.Linear(4, 1))

    state = with_head().state_dict()
    assert_holds(stow.load_model(with_head, saved(rekeyed(state, lambda k: k.removeprefix("trunk.")))), state)


def test_collisions_are_refused(saved, state):
    with pytest.raises(stow.KeyMatchError, match=r"'body.a.bias' and 'module.body.a.bias' both stand for"):
        stow.load_model(build, saved(state | {"module.body.a.bias": torch.ones(3)}))


def test_two_prefixes_are_refused_until_one_is_chosen(saved, state):
    path = saved(rekeyed(state, "ema.{}".format) | rekeyed(build().state_dict(), "net.{}".format))
    with pytest.raises(stow.KeyMatchError, match=r"2 ways.*'ema\.'.*'net\.'"):
        stow.load_model(build, path, strict=False)
    assert_holds(stow.load_model(build, path, key="ema"), state)


def test_the_one_subtree_that_fits(saved, state):
    model = build()
    tree = {
        "epoch": 3,
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
        "all": [{"model": state}],
    }
    assert_holds(stow.load_model(model, saved(tree)), state)


def test_every_key_that_the_error_offers_loads(saved, state):
    path = saved({"model": state, "ema": torch.optim.swa_utils.AveragedModel(build()).state_dict()})
    with pytest.raises(stow.KeyMatchError, match=r"key='model'; key='ema.module'\. Choose one"):
        stow.load_model(build, path)
    stow.load_model(build, path, key="ema.module")


@pytest.mark.parametrize("ema_keys", [slice(None), slice(1, None)], ids=["whole", "partial"])
def test_two_subtrees(saved, state, ema_keys):
    path = saved({"ema": dict(list(build().state_dict().items())[ema_keys]), "model": state})
    if ema_keys == slice(None):
        with pytest.raises(stow.KeyMatchError, match=r"key='ema'; key='model'\. Choose one with key="):
            stow.load_model(build, path)
    else:
        assert_holds(stow.load_model(build, path), state)
    assert_holds(stow.load_model(build, path, key="model"), state)


def test_a_whole_pickled_module(saved):
    original = build()
    assert_holds(stow.load_model(build, saved(original)), original.state_dict())


def test_rename_as_a_dict_or_a_function(saved, state):
    path = saved(rekeyed(state, lambda key: key.replace("a.bias", "a.beta")) | {"stale": torch.ones(1)})
    table = {"body.a.beta": "body.a.bias", "stale": None}
    assert_holds(stow.load_model(build, path, rename=table), state)
    assert_holds(stow.load_model(build, path, rename=lambda key: table.get(key, key)), state)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("tree", [{}, {"other.kernel": torch.ones(1)}, {"a": {"b": 1}}])
def test_no_match_is_always_an_error(saved, tree, strict):
    with pytest.raises(stow.KeyMatchError, match="No key matches"):
        stow.load_model(build, saved(tree), strict=strict)


def test_no_match_is_an_error_though_batch_norm_fills_in_its_counter(saved):
    with pytest.raises(stow.KeyMatchError, match="No key matches"):
        stow.load_model(lambda: nn.BatchNorm1d(2), saved({"other": torch.ones(1)}), strict=False)


def test_strict_names_both_sides(saved, state):
    state["stale"] = state.pop("body.b.bias")
    with pytest.raises(stow.KeyMatchError, match=r"\('body.b.bias'\).*\('stale'\).*strict=False"):
        stow.load_model(build, saved(state))


def test_a_bare_tensor_is_no_state_dict(saved):
    with pytest.raises(stow.KeyMatchError, match="Found a Tensor where a state dict should be"):
        stow.load_model(build, saved(torch.ones(1)))
