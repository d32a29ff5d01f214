"""What the constructor and the module's own hooks do survives load_model."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn

import torchstow as stow
from mappings import is_mapped
from torchstow.lab.model import Transformer, tiny_transformer, tokens


def module(constructor):
    """A module class with this ``__init__`` body."""

    class Built(nn.Module):
        def __init__(self):
            super().__init__()
            constructor(self)

    return Built


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("mmap", [False, True])
def test_the_result_is_tied_and_trains_like_the_original(tmp_path, suffix, mmap):
    original, path = tiny_transformer(), tmp_path / f"model{suffix}"
    stow.save(original, path)
    before, random_state = path.read_bytes(), torch.get_rng_state()
    model = stow.load_model(Transformer, path, mmap=mmap)
    assert torch.equal(torch.get_rng_state(), random_state)  # no initialiser ran
    assert model.head.weight is model.embed.weight
    assert all(type(p) is nn.Parameter and is_mapped(p) == mmap for p in model.parameters())
    for each in (original, model):
        optimizer = torch.optim.Adam(each.parameters())
        each(tokens()).square().mean().backward()
        optimizer.step()
    assert torch.equal(model(tokens()), original(tokens()))
    assert path.read_bytes() == before


def test_one_build_is_enough_for_buffers_attributes_and_item(saved):
    builds = []

    def constructor(self):
        self.layer = nn.Linear(4, 4)
        builds.append(self.layer.weight.is_meta)
        self.rates = [rate.item() for rate in torch.linspace(0, 1, 3)]
        self.mask = torch.ones(2, 2).tril()
        self.register_buffer("ids", torch.arange(3), persistent=False)

    path = saved(module(constructor)().state_dict())
    model = stow.load_model(module(constructor), path)
    assert builds == [False, True]
    assert (model.rates, model.mask.tolist(), model.ids.tolist()) == (
        [0, 0.5, 1],
        [[1, 0], [1, 1]],
        [0, 1, 2],
    )


def derived_buffer(self):
    self.w = nn.Parameter(torch.randn(3))
    self.register_buffer("probe", torch.ones_like(self.w), persistent=False)


def derived_attribute(self):
    self.w = nn.Parameter(torch.randn(3))
    self.helpers = {"a": [self.w.new_ones(3)]}
    self.read = lambda: self.helpers["a"][0]


def reads_a_parameter(self):
    self.w = nn.Parameter(torch.ones(3))
    self.probe = torch.full((3,), self.w.mean().item())


def adds_a_parameter(self):
    self.w = nn.Parameter(torch.ones(3))
    self.probe = torch.zeros(3).add_(self.w.data)


@pytest.mark.parametrize(
    "constructor", [derived_buffer, derived_attribute, reads_a_parameter, adds_a_parameter]
)
def test_what_is_derived_from_parameters_is_real(saved, constructor):
    model = stow.load_model(module(constructor), saved({"w": torch.arange(3.0)}))
    assert (model.read() if hasattr(model, "read") else model.probe).tolist() == [1, 1, 1]
    assert model.w.tolist() == [0, 1, 2]


def in_a_list(self):
    self.w = nn.Parameter(torch.randn(3))
    self.all = [self.w]
    self.read = lambda: self.all[0]


def in_a_closure(self):
    w = nn.Parameter(torch.randn(3))
    self.w, self.read = w, lambda: w


def as_a_view(self):
    self.w = nn.Parameter(torch.randn(3))
    self.column = self.w.data[:, None]
    self.read = lambda: self.column[:, 0]


def as_a_view_made_first(self):
    flat = torch.randn(5)
    self.flat, self.w = flat, nn.Parameter(flat[2:])
    self.read = lambda: self.flat[2:]


@pytest.mark.parametrize("constructor", [in_a_list, in_a_closure, as_a_view, as_a_view_made_first])
def test_other_references_to_a_parameter_follow_it(saved, constructor):
    model = stow.load_model(module(constructor), saved({"w": torch.arange(3.0)}))
    assert model.read().tolist() == [0, 1, 2]
    model.w.data.add_(1)
    assert model.read().tolist() == [1, 2, 3]


def chained(self):
    self.a = self.b = nn.Parameter(torch.randn(3))


def through_data(self):
    self.a, self.b = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
    self.b.data = self.a.data


@pytest.mark.parametrize("constructor", [chained, through_data])
@pytest.mark.parametrize("keys", ["a", "b", "ab"])
def test_ties(saved, constructor, keys):
    model = stow.load_model(
        module(constructor), saved({key: torch.tensor([1, torch.nan, 3]) for key in keys})
    )
    assert model.a.data_ptr() == model.b.data_ptr()
    assert (model.a is model.b) == (constructor is chained)
    assert model.b[2] == 3


def test_a_tie_with_two_values_is_an_error(saved):
    with pytest.raises(stow.KeyMatchError, match="ties 'a', 'b', but the checkpoint gives them different"):
        stow.load_model(module(chained), saved({"a": torch.ones(3), "b": torch.zeros(3)}))


def test_what_only_the_file_shares_is_separate_and_dense(saved):
    row = torch.arange(4.0)
    state = {"0.bias": row, "1.bias": row, "0.weight": row.expand(4, 4), "1.weight": torch.randn(4, 4).T}
    model = stow.load_model(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), saved(state))
    for parameter in model.parameters():
        assert parameter.is_contiguous()
        parameter.data.add_(1)
    assert all(torch.equal(value, state[key] + 1) for key, value in model.state_dict().items())


def test_flags_classes_and_attributes_come_from_the_constructor(saved):
    class Special(nn.Parameter):
        pass

    def constructor(self):
        self.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.late = nn.Parameter(torch.zeros(2))
        self.late.requires_grad_(False)
        self.special = Special(torch.zeros(2))
        self.special.no_weight_decay = True

    state = {key: nn.Parameter(torch.ones(2), key != "special") for key in ("frozen", "late", "special")}
    model = stow.load_model(module(constructor), saved(state))
    assert [p.requires_grad for p in model.parameters()] == [False, False, True]
    assert (type(model.special), model.special.no_weight_decay) == (Special, True)


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(8, 8))


STOCK = {
    "lstm": lambda: nn.LSTM(8, 8, 2),
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2),
    "batch norm": lambda: nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "old weight norm": old_weight_norm,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()),
    "shared layer": lambda: nn.Sequential(*[nn.Linear(8, 8)] * 2),
    "moved": lambda: nn.Linear(8, 8).to("cpu").float(),
}


@pytest.fixture(params=[False, True], ids=["", "swap"])
def _swap_setting(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.usefixtures("_swap_setting")
@pytest.mark.parametrize("build", STOCK.values(), ids=STOCK)
def test_pytorchs_own_modules(saved, build):
    original, x = build(), torch.randn(2, 8, 8)
    original(x)
    model = stow.load_model(build, saved(original.state_dict()))
    torch.testing.assert_close(model.eval()(x), original.eval()(x), rtol=0, atol=0)
    assert len(list(model.parameters())) == len(list(original.parameters()))


class Versioned(nn.Module):
    """Version 1 called its weight `kernel` and stored it transposed."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, 3))
        self.register_load_state_dict_post_hook(
            lambda self, keys: setattr(self, "total", self.weight.sum().item())
        )

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") == 1:
            state[prefix + "weight"] = state.pop(prefix + "kernel").T
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def get_extra_state(self):
        return {"note": None}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_load_hooks_versions_and_extra_state(saved):
    state = nn.Module().state_dict()
    state.update({"module.0.kernel": torch.ones(3, 2), "module.0._extra_state": {"note": "hi"}})
    state._metadata["module.0"] = {"version": 1}
    model = stow.load_model(lambda: nn.Sequential(Versioned()), saved(state), dtype=torch.float64)
    assert (model[0].total, model[0].note, model[0].weight.dtype) == (6, "hi", torch.float64)


def test_only_missing_parameters_are_initialised(saved):
    real = []

    def build():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        real.append([not p.is_meta for p in model.parameters()])
        return model

    state = {f"0.{key}": value.bfloat16() for key, value in nn.Linear(64, 64).state_dict().items()}
    with pytest.warns(stow.TorchstowWarning, match=r"lacks 2 of the model's keys.*'stale'") as caught:
        model = stow.load_model(build, saved(state | {"stale": torch.ones(1)}), strict=False)
    assert len(caught) == 1
    assert real == [[False] * 4, [False, False, True, True]]
    assert model[1].weight.dtype == torch.bfloat16
    assert model[1].weight.float().std().item() == pytest.approx(1 / 8 / 3**0.5, rel=0.05)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_is_filled_in_place_and_its_optimizer_still_works(saved, device):
    source, model = nn.Linear(4, 4), nn.Linear(4, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    assert stow.load_model(model, saved(source.state_dict())) is model
    model.bias.sum().backward()
    optimizer.step()
    assert torch.equal(model.bias, source.bias - 1)


@pytest.mark.usefixtures("_swap_setting")
@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({"norm.bias": torch.ones(3)}, {}),
        ({"extra": torch.ones(3)}, {}),
        ({"norm.bias": torch.full((128,), 1e5)}, {"dtype": torch.float16}),
        ({"blocks.1.up.weight": torch.full((512, 128), torch.nan)}, {"quantize": stow.IntxConfig()}),
    ],
)
def test_a_failed_load_leaves_the_module_as_it_was(saved, change, options):
    model = tiny_transformer()
    parameters, before = list(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(stow.CheckpointError, match=next(iter(change))):
        stow.load_model(model, saved(tiny_transformer(1).state_dict() | change), **options)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_meta_buffer_that_the_file_lacks_is_named(saved):
    with torch.device("meta"):
        model = Transformer()
    with pytest.raises(
        stow.KeyMatchError, match=r"'frequencies' would stay on the meta device.*Pass a function"
    ):
        stow.load_model(model, saved(tiny_transformer().state_dict()))


def test_other_threads_build_real_modules_meanwhile(saved):
    others = []

    def build():
        thread = threading.Thread(target=lambda: others.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
        return nn.Linear(2, 2)

    stow.load_model(build, saved(nn.Linear(2, 2).state_dict()))
    assert [other.weight.is_meta for other in others] == [False]


def test_builds_may_overlap_and_leave_pytorch_as_it_was(saved):
    path, register = saved(nn.Linear(2, 2).state_dict()), nn.Module.register_parameter
    second_began, first_ended, on_meta = threading.Event(), threading.Event(), []

    def first():
        thread.start()
        assert second_began.wait(30)
        return nn.Linear(2, 2)

    def second():
        second_began.set()
        assert first_ended.wait(30)
        on_meta.append((layer := nn.Linear(2, 2)).weight.is_meta)
        return layer

    thread = threading.Thread(target=stow.load_model, args=(second, path))
    stow.load_model(first, path)
    first_ended.set()
    thread.join()
    assert on_meta == [True]
    assert nn.Module.register_parameter is register


@pytest.mark.parametrize("build_first", [False, True])
def test_a_scalar_that_was_saved_with_one_dimension(saved, build_first):
    build = module(lambda self: setattr(self, "gain", nn.Parameter(torch.tensor(0.0))))
    model = stow.load_model(build() if build_first else build, saved({"gain": torch.tensor([2.0])}))
    assert model.gain.tolist() == 2


def test_a_constructor_may_load_a_model_itself(saved):
    inner = nn.Linear(2, 2)
    path = saved(inner.state_dict())

    def build():
        return nn.Sequential(stow.load_model(lambda: nn.Linear(2, 2), path), nn.PReLU())

    with pytest.warns(stow.TorchstowWarning, match="Loaded in part"):
        model = stow.load_model(build, saved({"1.weight": torch.ones(1)}), strict=False)
    assert torch.equal(model[0].weight, inner.weight)


def test_the_constructors_own_error_comes_through(saved):
    with pytest.raises(ZeroDivisionError):
        stow.load_model(lambda: nn.Linear(1 // 0, 1), saved({}))
    assert not nn.Linear(1, 1).weight.is_meta


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64}, {"quantize": stow.IntxConfig()}])
def test_whatever_reads_every_byte_checks_it(saved, options):
    path = saved({"weight": torch.full((4, 4), 1.5), "bias": torch.zeros(4)})
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\xc0\x3f", b"\x01\x00\xc0\x3f", 1))
    with pytest.raises(stow.DamagedFileError, match="'weight'"), path.open("rb") as file:
        stow.load_model(lambda: nn.Linear(4, 4), file, **options)


def test_integer_codes_are_not_taken_for_float_weights(saved):
    with pytest.raises(stow.KeyMatchError, match=r"'weight' is torch\.int8 in the checkpoint"):
        stow.load_model(nn.Linear(2, 2, bias=False), saved({"weight": torch.ones(2, 2, dtype=torch.int8)}))


def test_a_foreign_object_is_not_taken_for_a_weight(saved):
    with pytest.raises(stow.UnsupportedError, match=r"'weight' is a 'threading\.Thread'"):
        stow.load_model(nn.Linear(2, 2, bias=False), saved({"weight": threading.Thread}))
