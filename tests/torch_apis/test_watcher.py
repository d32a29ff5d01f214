import pytest
import torch
from torch import nn

from torchstow._torch.watcher import Watcher

CHANGES = {
    "in place": lambda model: model[1].bias.detach().add_(1),
    "hook": lambda model: model[1].register_forward_pre_hook(print),
    "new parameter": lambda model: setattr(model[1], "bias", nn.Parameter(model[1].bias.detach())),
    "new module": lambda model: setattr(model, "2", nn.Tanh()),
    "swap": lambda model: torch.utils.swap_tensors(model[1].bias, nn.Parameter(torch.ones(2))),
    "move": lambda model: model[1].share_memory(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_once(change):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.ReLU())
    watcher = Watcher(model)
    watcher.changed()
    model(torch.ones(2))
    assert not any([watcher.may_have_changed(), watcher.may_have_changed_at_a_glance(), watcher.changed()])
    change(model)
    assert all([watcher.may_have_changed(), watcher.changed()])
    assert not any([watcher.may_have_changed(), watcher.changed()])


def test_a_hook_on_another_model_is_no_change():
    watcher = Watcher(nn.Linear(2, 2))
    watcher.changed()
    nn.ReLU().register_forward_hook(print)
    assert not any([watcher.changed(), watcher.may_have_changed()])
