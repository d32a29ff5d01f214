import torch

from torchstow._torch import subclass

aten = torch.ops.aten


def test_written_by_finds_in_place_out_and_list_arguments():
    a, b = torch.ones(1), torch.zeros(1)
    assert list(subclass.written_by(aten.add.Tensor, (a, b), {})) == []
    for operator, args, kwargs in [
        (aten.add_.Tensor, (b, a), {}),
        (aten.add.out, (a, a), {"out": b}),
        (aten._foreach_add_.List, ([b], [a]), {}),
    ]:
        assert [id(tensor) for tensor in subclass.written_by(operator, args, kwargs)] == [id(b)]


def test_inference_like_follows_the_tensor():
    normal = torch.ones(1)
    with torch.inference_mode():
        special = torch.ones(1)
        with subclass.inference_like(normal):
            assert not torch.ones(1).is_inference()
    with subclass.inference_like(special):
        assert torch.ones(1).is_inference()
