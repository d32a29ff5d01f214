"""What needs no ranks. The rest is ``private_apis_hold`` in rank_saving.py, which runs on two."""

import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from torchstow._torch import dtensors as private

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_a_write_result_says_where_its_archive_is(tmp_path):
    places = []

    class Writer(dcp.FileSystemWriter):
        def finish(self, metadata, results):
            places.extend(map(private.stored_at, results[0]))

    dcp.save({"a": torch.zeros(2), "b": torch.ones(3)}, storage_writer=Writer(tmp_path))
    name, offset, length = places[1]
    archive = (tmp_path / name).read_bytes()[offset : offset + length]
    assert torch.equal(torch.load(io.BytesIO(archive)), torch.ones(3))


def test_a_failed_save_holds_each_rank_s_error(tmp_path):
    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            raise KeyError("this one")

    with pytest.raises(dcp.CheckpointException) as raised:
        dcp.save({"a": torch.zeros(2)}, storage_writer=Writer(tmp_path))
    assert [(rank, error.args) for rank, error in private.failures(raised.value)] == [(0, ("this one",))]
    private.let_failures_travel()
    ((_, frames),) = pickle.loads(pickle.dumps(raised.value.failures)).values()
    assert frames[-1].line == 'raise KeyError("this one")'


def test_load_hooks_are_found():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1), nn.Linear(1, 1))
    model[2].register_load_state_dict_pre_hook(lambda *args: None)
    assert private.prefixes_with_load_hooks(model) == ("1.", "2.")
