"""The private calls still do what we use them for. tests/checkpoint holds whole files to stock torch."""

import collections
import pickle

import pytest
import torch

from torchstow._torch import serialization as private
from torchstow._torch import subclass

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_names_that_we_write_are_those_that_torch_writes():
    tagged, parameter = torch.ones(1), torch.nn.Parameter(torch.ones(1))
    tagged.note = parameter.note = 1
    jagged = torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    examples = {
        private.rebuild_function("tensor_v2"): torch.ones(1),
        private.rebuild_function("tensor_v3"): torch.ones(1, dtype=torch.uint16),
        private.rebuild_function("parameter"): torch.nn.Parameter(torch.ones(1)),
        private.rebuild_function("parameter_with_state"): parameter,
        private.rebuild_function("from_type_v2"): tagged,
        private.rebuild_function("meta_tensor_no_storage"): torch.ones(1, device="meta"),
        private.rebuild_function("nested_tensor"): torch.nested.nested_tensor([torch.ones(1)]),
        private.rebuild_function("sparse_tensor"): torch.ones(1).to_sparse(),
        private.rebuild_function("qtensor"): private.empty_quantized(torch.qint8, (1,), (0.5, 0)),
    }
    assert [tensor.__reduce_ex__(2)[0] for tensor in examples.values()] == list(examples)
    function, args = private.reduce_jagged(
        jagged.values(), jagged.offsets(), None, private.ragged_dim(jagged), False
    )
    assert function is jagged.__reduce_ex__(2)[1][0]
    assert function(*args).unbind()[0].tolist() == [1]


def test_signs_change_values_but_not_bytes():
    tensor = torch.tensor([1 + 2j])
    alias = tensor.view(-1)
    private.set_lazy_signs(alias, conj=True, neg=True)
    assert (alias.resolve_conj().resolve_neg().tolist(), tensor.tolist()) == ([-1 + 2j], [1 + 2j])


def test_the_names_of_safe_mode_are_those_that_torch_load_accepts(tmp_path):
    def loads(value):
        torch.save(value, tmp_path / "value.pt")
        try:
            return torch.load(tmp_path / "value.pt") == value
        except pickle.UnpicklingError:
            return False

    kinds = [collections.OrderedDict, collections.Counter, collections.deque, collections.defaultdict]
    listed = [f"collections.{kind.__name__}" in private.safe_mode_names() for kind in kinds]
    assert listed == [loads(kind()) for kind in kinds] == [True, True, False, False]


def test_parts():
    nested = private.nested_from_parts(*private.nested_parts(torch.nested.nested_tensor([[1.0], [2.0, 3.0]])))
    assert [part.tolist() for part in nested.unbind()] == [[1], [2, 3]]
    assert [p.tolist() for p in private.coo_parts(torch.sparse_coo_tensor([[0, 0]], [1, 2], (1,)))] == [
        [[0, 0]],
        [1, 2],
    ]
    storage = torch.ones(2).untyped_storage()
    assert private.untyped_storage(private.typed_storage(storage, torch.float32)) is storage
    assert subclass.as_class(torch.ones(1), torch.nn.Parameter)._base is None
