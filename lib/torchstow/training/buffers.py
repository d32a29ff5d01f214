"""Memory for the copy that a background save writes from."""

import torch
from torch import Tensor

from torchstow.views.tensors import storage_bytes


class Buffers:
    """Each save reuses the buffers of the one before. Fresh memory would be several times as slow to fill,
    since the system provides it a page at a time."""

    def __init__(self) -> None:
        self._taken: list[torch.UntypedStorage] = []
        self._free: dict[int, list[torch.UntypedStorage]] = {}

    def begin(self) -> None:
        """The last save is done with its buffers. Those that it had no use for are let go."""
        self._free = {}
        while self._taken:
            buffer = self._taken.pop()
            self._free.setdefault(buffer.nbytes(), []).append(buffer)

    def take(self, nbytes: int) -> torch.UntypedStorage:
        free = self._free.get(nbytes)
        self._taken.append(free.pop() if free else torch.UntypedStorage(nbytes, device="cpu"))
        return self._taken[-1]

    def copy_of(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return torch.empty_like(tensor, device="cpu")
        copy = storage_bytes(self.take(tensor.nbytes)).view(tensor.dtype).view(tensor.shape)
        return copy.copy_(tensor)
