import torch

from torchstow._torch import dispatch


def test_transforms_are_noticed():
    seen = []

    def look(x):
        seen.append(dispatch.is_transformed())
        return x.sum()

    for f in (look, torch.func.functionalize(look), torch.func.vmap(look), torch.func.grad(look)):
        f(torch.ones(1))
    assert seen == [False, False, True, True]
