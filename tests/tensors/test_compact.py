import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchstow as stow
from sample_trees import SUFFIXES, addresses, assert_same, exotic, portable, raw, sharing, tied_model


def stored_bytes(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


@st.composite
def views(draw):
    """A few views of one buffer, made as people make them, or with any strides at all."""
    base = torch.arange(1.0, 6 * 8 * 10 + 1).reshape(6, 8, 10)
    made = [base]
    for _ in range(draw(st.integers(1, 5))):
        view = draw(st.sampled_from(made))
        for step in draw(st.lists(st.sampled_from("sssiitewdab"), min_size=1, max_size=4)):
            if not view.ndim or not view.numel():
                break
            dim = draw(st.integers(0, view.ndim - 1))
            at = draw(st.integers(0, view.shape[dim] - 1))
            if step == "s":
                window = slice(at, at + draw(st.integers(0, 8)), draw(st.integers(1, 3)))
                view = view[(slice(None),) * dim + (window,)]
            elif step == "i":
                view = view.select(dim, at)
            elif step == "t":
                view = view.transpose(0, dim)
            elif step == "e" and view.numel() < 200:
                view = view.expand(2, *view.shape)
            elif step == "w" and view.numel() < 200:
                view = view.unfold(dim, at + 1, draw(st.integers(1, 3)))
            elif step == "d" and dim:
                view = view.diagonal(0, 0, dim)
            elif step == "a":
                pairs = draw(
                    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 30)), min_size=1, max_size=3)
                )
                view = base.as_strided(*zip(*pairs, strict=True), draw(st.integers(0, 200)))
            elif step == "b" and view.stride(-1) == 1:
                view = view.view(torch.uint8)
        made.append(view)
    return made[draw(st.sampled_from([0, 1, 1, 1])) :]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(views())
def test_a_write_shows_in_the_same_places(before):
    after = stow.compact(before)
    assert_same(after, before)
    assert sharing(after) == sharing(before)
    assert stored_bytes(after) <= 6 * 8 * 10 * 4 * len(before)
    used = [set(addresses(t)) for t in before]
    for i, tensor in enumerate(after):
        alone = not any(used[i] & other for j, other in enumerate(used) if j != i)
        if alone and len(used[i]) == tensor.nbytes:
            assert tensor.untyped_storage().nbytes() == tensor.nbytes


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(views(), st.sampled_from(SUFFIXES))
def test_files_keep_the_same_sharing_and_no_other_values(tmp_path_factory, before, suffix):
    path = tmp_path_factory.getbasetemp() / f"views{suffix}"
    stow.save(before, path)
    after = stow.load(path)
    assert_same(after, before)
    assert sharing(after) == sharing(before)
    if suffix == ".pt":
        assert sharing(torch.load(path)) == sharing(before)
    shown = {address for tensor in after for address in addresses(tensor)}
    for storage in (tensor.untyped_storage() for tensor in after):
        assert not any(
            byte for at, byte in enumerate(storage.tolist(), storage.data_ptr()) if at not in shown
        )


@pytest.mark.parametrize(
    ("pick", "elements"),
    [
        (lambda x: [x[7]], 100),
        (lambda x: [x[:, 7]], 100),
        (lambda x: [x[0], x[99]], 200),
        (lambda x: [x[:, 0], x[:, 50], x[:, 50]], 200),
        (lambda x: [x[:, 10:14], x[:, 12:16]], 600),
        (lambda x: [x[10:20, 10:20], x[12:14, 12:14].T], 100),
        (lambda x: [x[0, ::2], x[0, ::4], x[0, 1::10]], 60),
        (lambda x: [x[3].expand(1000, 100), x[3, :5]], 100),
        (lambda x: [x.diagonal(), x.diagonal()[5:]], 100),
        (lambda x: [x.view(10, 10, 100)[:, :2, :3], x.view(10, 10, 100)[:5, 1, 1:3]], 60),
        (lambda x: [x.view(-1)[98:].view(-1).as_strided((50, 4), (100, 1)), x[1:10, 0]], 200),
        (lambda x: [x[:, 0].unfold(0, 3, 1)], 100),
        (lambda x: list(x.T), 10_000),
        (lambda x: [x[:0]], 0),
    ],
)
def test_least_storage(pick, elements):
    before = pick(torch.randn(100, 100))
    after = stow.compact(before)
    assert stored_bytes(after) == 4 * elements
    assert [raw(t) for t in after] == [raw(t) for t in before]


def test_two_storages_over_one_array_stay_shared():
    array = np.arange(100.0)
    before = [torch.from_numpy(array[10:20]), torch.from_numpy(array[15:30])[:10]]
    after = stow.compact(before)
    assert sharing(after) == sharing(before)
    assert stored_bytes(after) == 15 * 8


def test_every_kind_of_tree_is_kept():
    for tree in (portable(), exotic()):
        assert_same(stow.compact(tree), tree)


def test_containers_flags_and_identity():
    @dataclasses.dataclass(frozen=True)
    class Box:
        value: torch.Tensor

    big, whole = torch.randn(100), torch.ones(3)
    parameter = torch.nn.Parameter(big[:2])
    loop = [parameter, Box(parameter), namedtuple("Pair", "a b")(big[50:52], whole)]
    loop.append(loop)
    new = stow.compact(loop)
    assert new[3] is new
    assert new[0] is new[1].value
    assert (type(new[0]), new[0].requires_grad, new[0].is_leaf) == (torch.nn.Parameter, True, True)
    assert new[2].b is whole
    assert stored_bytes([new[0], new[2].a]) == 16
    assert loop[0] is parameter
    assert parameter.data_ptr() == big.data_ptr()


def test_a_module_is_copied_with_its_ties():
    model = tied_model()
    model[0].weight.data = torch.randn(1000, 4)[:10]
    small = stow.compact(model)
    assert small[0].weight is small[2].weight
    assert stored_bytes([small[0].weight]) == 160
    assert stored_bytes([model[0].weight]) == 16_000
    assert_same(small.state_dict(), model.state_dict())


def test_a_quantized_weight_is_compacted_inside():
    weight = stow.IntxTensor.from_float(torch.randn(16, 32), stow.IntxConfig())
    weight.codes = torch.cat([weight.codes] * 3)[:1]
    small = stow.compact(weight)
    assert stored_bytes([small.codes]) == small.codes.nbytes
    assert torch.equal(small.dequantize(), weight.dequantize())
