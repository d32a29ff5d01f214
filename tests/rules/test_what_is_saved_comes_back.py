"""Rule 1: what save accepts, load gives back; or save says otherwise."""

import collections
import dataclasses
import enum
import fractions
import io
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchstow as stow
from sample_trees import SUFFIXES, archive, assert_same


@dataclasses.dataclass
class Settings:
    rate: float
    inner: object = None

    class Mode(enum.Enum):
        FAST = "fast"

    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        size: int


class Flags(enum.IntFlag):
    A, B = 1, 2


Pair = collections.namedtuple("Pair", "left right")


class Bag(dict):
    pass


class Row(list):
    pass


class Marked(torch.Tensor):
    pass


class Gate(nn.Parameter):
    pass


ODD = [
    Settings(0.1),
    Settings.Mode.FAST,
    Settings.Frozen(2),
    Flags.A,
    fractions.Fraction(1, 3),
    len,
    Bag(),
    Row(),
]
TENSORS = [
    torch.ones(2),
    torch.ones(2).as_subclass(Marked),
    Gate(torch.ones(1)),
    torch.eye(2).to_sparse_csr(),
]
LEAVES = st.one_of(
    st.none(), st.integers(), st.text(max_size=3), st.binary(max_size=2), st.sampled_from(ODD + TENSORS)
)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(st.text("ab.", max_size=2), inner, max_size=3)
    makers = (dict, Bag, collections.OrderedDict, lambda items: collections.defaultdict(list, items))
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, Row, collections.deque)),
        *(dicts.map(kind) for kind in makers),
        st.builds(Pair, inner, inner),
    )


def classes(tree):
    below = (
        tree.values()
        if isinstance(tree, dict)
        else tree
        if isinstance(tree, list | tuple | collections.deque)
        else ()
    )
    return [type(tree), *map(classes, below)]


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "x.safetensors.index.json"])
@settings(max_examples=150)
@given(tree=st.recursive(LEAVES, containers, max_leaves=5))
def test_any_tree_comes_back_or_save_speaks(tmp_path_factory, name, tree):
    path = tmp_path_factory.mktemp("tree") / name
    with warnings.catch_warnings():
        warnings.simplefilter("error", stow.TorchstowWarning)
        try:
            stow.save(tree, path)
        except (stow.UnsupportedError, stow.TorchstowWarning):
            assert not list(path.parent.iterdir())
            return
        back = stow.load(path)
    assert classes(back) == classes(tree)
    assert_same(back, tree)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.filterwarnings("error")
def test_stateful_objects_stand_for_their_state_and_generators_come_back(tmp_path, suffix):
    class Counter:
        state_dict, load_state_dict = (lambda self: {"n": 3}), (lambda self, state: None)

    generator = torch.Generator().manual_seed(5)
    torch.rand(3, generator=generator)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    stow.save({"scaler": scaler, "own": [Counter()], "generator": generator}, path := tmp_path / f"x{suffix}")
    back = stow.load(path)
    assert (back["scaler"], back["own"]) == (scaler.state_dict(), [{"n": 3}])
    assert torch.equal(torch.rand(3, generator=back["generator"]), torch.rand(3, generator=generator))


def test_a_generator_from_torch_save_and_from_a_golden_file(saved):
    generator = torch.Generator().manual_seed(5)
    for path in (saved({"g": generator}), Path(__file__).parents[1] / "golden" / "generator-1.pt"):
        assert torch.equal(stow.load(path)["g"].get_state(), generator.get_state())


def test_allow_rebuilds_only_what_the_caller_names(tmp_path):
    tree = {
        "settings": Settings(0.1, Pair(Settings.Frozen(3), Flags.A | Flags.B)),
        Settings.Mode.FAST: {Flags.A},
        "other": Pair(1, 2),
    }
    with pytest.warns(stow.TorchstowWarning, match=r"Settings.*allow="):
        stow.save(tree, path := tmp_path / "x.pt")
    assert stow.load(path, allow=[Settings, Settings.Mode, Settings.Frozen, Flags, Pair]) == tree
    partly = stow.load(path, allow=[Settings])
    assert (partly["settings"].rate, type(partly["settings"].inner)) == (0.1, stow.Foreign)
    for wrong in ("Settings", Bag, Settings(1)):
        with pytest.raises(TypeError, match="allow takes"):
            stow.load(path, allow=[wrong])


def test_a_file_cannot_widen_allow(tmp_path):
    def pickled(module, state):
        return b"\x80\x02c%s\nSettings\n)\x81%sb." % (module.encode(), pickle.dumps(state, 0)[:-1])

    def load(*args):
        archive(tmp_path / "x.pt", pickled(*args))
        return stow.load(tmp_path / "x.pt", allow=[Settings])

    assert load("__main__", {"rate": 1}) == Settings(1)  # from a script; and a new field takes its default
    assert type(load("elsewhere", {"rate": 1})) is stow.Foreign
    for state in ({"rate": 1, "__class__": 2}, {"rate": 1, "Mode": 2}, {}):
        with pytest.raises(stow.UnsupportedError, match="doesn't fit the class"):
            load("__main__", state)


@pytest.mark.parametrize("value", [Bag(a=1), Row([1]), torch.ones(1).as_subclass(Marked)], ids=type)
def test_a_subclass_that_is_read_as_its_base_is_named(saved, tmp_path, value):
    path, name = saved({"x": value, "y": {"z": 1}}), type(value).__name__
    with pytest.warns(stow.TorchstowWarning, match=f"'x' had the class .*{name}"):
        stow.load(path)
    with pytest.warns(stow.TorchstowWarning, match=name):
        plain = stow.convert(path, tmp_path / "plain.pt")
    assert [(each.name, each.kind) for each in stow.diff(path, plain)] == [("x", "class")]
    with warnings.catch_warnings(action="error"):
        assert stow.load(path, key="y") == {"z": 1}


def test_diff_sees_a_tensors_attributes(saved):
    tagged = torch.ones(1)
    tagged.unit = "m"
    assert [each.name for each in stow.diff(saved({"x": tagged}), saved({"x": torch.ones(1)}))] == [
        "x.__dict__.unit"
    ]


def test_weights_without_values_never_replace_a_good_file(tmp_path):
    model, path = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), tmp_path / "m.pt"
    stow.save(model, path)
    before = path.read_bytes()
    model[1].to("meta")
    for tree, target in (
        (model, tmp_path / "new.pt"),
        ({"m": model}, path),
        (dict(model.state_dict()), path),
    ):
        with pytest.raises(stow.UnsupportedError, match=r"1\.weight.*meta device"):
            stow.save(tree, target)
    with pytest.raises(stow.UnsupportedError, match="would replace a file"):
        stow.save(model.to("meta"), path)
    assert path.read_bytes() == before
    for _ in range(2):  # meant, and so allowed
        stow.save(model, tmp_path / "shapes.pt")
    assert stow.load(tmp_path / "shapes.pt")["0.weight"].is_meta


def test_the_advice_for_an_offloaded_model_works(tmp_path):
    import accelerate
    from accelerate.utils.modeling import get_state_dict_offloaded_model

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    wanted = {name: value.clone() for name, value in model.state_dict().items()}
    accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=tmp_path)
    with pytest.raises(stow.UnsupportedError, match="get_state_dict_offloaded_model"):
        stow.save(model, tmp_path / "m.pt")
    stow.save(get_state_dict_offloaded_model(model), tmp_path / "m.pt")
    assert_same(dict(stow.load(tmp_path / "m.pt")), wanted)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_are_read_back_or_refused_first(tmp_path):
    matrix = torch.rand(20, 20).round().to_sparse_csr()
    stow.save(matrix @ matrix, path := tmp_path / "p.pt")
    assert torch.equal(stow.load(path).to_dense(), (matrix @ matrix).to_dense())
    outside = torch.sparse_csr_tensor([0, 2], [5, 0], [1.0, 2.0], (1, 2), check_invariants=False)
    with pytest.raises(stow.UnsupportedError, match="would not load"):
        stow.save(outside, path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_is_past_a_reading_limit_is_not_written(tmp_path, suffix):
    deep = []
    for _ in range(300):
        deep = [deep]
    for tree in (deep, torch.ones([1] * 65)):
        with pytest.raises(stow.UnsupportedError, match="limit"):
            stow.save({"x": tree}, tmp_path / f"x{suffix}")
    assert not list(tmp_path.iterdir())


def test_the_assign_flag_changes_no_later_load(saved):
    state = nn.Linear(2, 2).half().state_dict()
    nn.Linear(2, 2).load_state_dict(state, assign=True)
    stow.save(state, file := io.BytesIO())
    assert b"assign_to_params_buffers" not in file.getvalue()
    assert "assign_to_params_buffers" in state._metadata[""]  # the caller's dict is left alone
    (layer := nn.Linear(2, 2)).load_state_dict(stow.load(saved(state)))
    assert layer.weight.dtype == torch.float32


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_tensors_in_sets_and_among_keys(tmp_path, saved, suffix):
    one, two = torch.ones(2), torch.zeros(3)
    tree = {"set": {one}, "frozen": frozenset({(two, 1)}), "keys": collections.Counter({torch.ones(1): 2})}
    stow.save(tree, path := tmp_path / f"x{suffix}")
    for back in (stow.load(path), stow.load(saved(tree))):
        (first,), ((second, _),), (key,) = back.values()
        assert (first.tolist(), second.tolist(), key.tolist()) == ([1, 1], [0, 0, 0], [1])
    with pytest.raises(stow.UnsupportedError, match=r"Linear.*Use a list"):
        stow.save({"layers": {nn.Linear(1, 1)}}, path)


def test_a_module_among_lightnings_hyperparameters_is_refused(tmp_path):
    from torchstow.lightning import CheckpointIO

    checkpoint = {"state_dict": {}, "hyper_parameters": {"rate": 0.1, "loss": nn.CrossEntropyLoss()}}
    with pytest.raises(stow.UnsupportedError, match=r"'loss'.*ignore="):
        CheckpointIO().save_checkpoint(checkpoint, tmp_path / "last.ckpt")
