"""What torch.distributed has no public word for. Nothing of it is imported until a DTensor exists."""

import copyreg
import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from traceback import FrameSummary
from typing import Any

import torch
from torch import nn


def dtensor_class() -> Any:
    """``DTensor``, or None if nobody has imported it, which takes a second, and so none can exist."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(node: object) -> bool:
    cls = dtensor_class()
    return cls is not None and isinstance(node, cls)


def is_rank_local(node: object) -> bool:
    """Whether it is a DTensor, or the ``ShardedTensor`` that came before those."""
    older = getattr(sys.modules.get("torch.distributed._shard.sharded_tensor"), "ShardedTensorBase", ())
    return is_dtensor(node) or isinstance(node, older)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or all of any other tensor."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def local_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The offsets and sizes of this rank's part of a DTensor, or None if that part is not one box."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, placements, held = tensor.device_mesh, tensor.placements, local(tensor)
    if mesh.get_coordinate() is None:
        return (0,) * tensor.ndim, (0,) * tensor.ndim
    if not all(isinstance(placement, Replicate | Shard | _StridedShard) for placement in placements):
        return None
    sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    if not held.numel() and not all(sizes):
        return tuple(offsets), tuple(sizes)
    if tuple(sizes) != held.shape:
        return None
    # FSDP over tensor parallelism splits a dimension twice. Other strided shards interleave their rows.
    for dim in {placement.dim for placement in placements if isinstance(placement, _StridedShard)}:
        shape = [size if d == dim else 1 for d, size in enumerate(tensor.shape)]
        along = [p if getattr(p, "dim", None) == dim else Replicate() for p in placements]
        rows = torch.arange(tensor.shape[dim], device="cpu").view(shape)
        mine = distribute_tensor(rows, mesh, along, src_data_rank=None).to_local().flatten().tolist()
        if mine != list(range(offsets[dim], offsets[dim] + sizes[dim])):
            return None
    return tuple(offsets), tuple(sizes)


def spread_like(target: Any, part: torch.Tensor) -> torch.Tensor:
    """The DTensor, laid out as ``target`` is, of which this rank holds ``part``. No rank is contacted.

    ``from_local`` would move the part to the mesh's device, where FSDP's CPU offload doesn't want it.
    """
    cls, stride = dtensor_class(), torch.empty(target.shape, device="meta").stride()
    layout = {"run_check": False, "shape": target.shape, "stride": stride}
    if target.device_mesh.get_coordinate() is None:
        return cls.from_local(part, target.device_mesh, target.placements, **layout)
    described = cls.from_local(part.to("meta"), target.device_mesh, target.placements, **layout)
    return cls(part, described._spec, requires_grad=False)


def offloaded(model: nn.Module) -> set[int]:
    """The ids of the parameters whose shards FSDP keeps on the CPU, whatever the mesh's device."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, fsdp)]  # type: ignore[attr-defined]
    groups = [group for state in states for group in _param_groups(state)]
    return {id(each.sharded_param) for group in groups for each in group.fsdp_params if each.offload_to_cpu}


def _param_groups(state: Any) -> list[Any]:
    """torch 2.11 has at most one group for a module."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def storage_info(file: str, offset: int, length: int) -> Any:
    """How ``.metadata`` says where a chunk lies."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def stored_at(result: Any) -> tuple[str, int, int]:
    """The file, offset and length of what ``FileSystemWriter`` reports having written."""
    info = result.storage_data
    return info.relative_path, info.offset, info.length


def let_failures_travel() -> None:
    """A rank that fails sends its traceback to the others. From Python 3.13, a frame of one holds code.

    That can't be pickled, and torch 2.11 doesn't take it out, so the others would never hear.
    """

    def without_code(frame: FrameSummary) -> tuple[Any, ...]:
        return functools.partial(FrameSummary, line=frame.line), (frame.filename, frame.lineno, frame.name)

    copyreg.pickle(FrameSummary, without_code)


def failures(error: Any) -> Iterable[tuple[int, BaseException]]:
    """Each failed rank of a ``CheckpointException``, and what it raised."""
    return [(rank, raised) for rank, (raised, _trace) in error.failures.items()]


def is_sharded(module: nn.Module) -> bool:
    """Whether a module has DTensors. FSDP swaps plain tensors in for a while, so it is asked apart."""
    if dtensor_class() is None:
        return False
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return any(isinstance(part, fsdp) for part in module.modules()) or any(
        map(is_dtensor, (*module.parameters(), *module.buffers()))
    )


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torch.distributed.fsdp")


def prefixes_with_load_hooks(model: nn.Module) -> tuple[str, ...]:
    """The key prefixes of the modules whose own code runs while they load a state dict."""
    if type(model).load_state_dict is not nn.Module.load_state_dict or "load_state_dict" in vars(model):
        return ("",)
    return tuple(
        f"{name}." if name else ""
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        or type(module).set_extra_state is not nn.Module.set_extra_state
        or not all(map(_is_fsdps, module._load_state_dict_pre_hooks.values()))
        or not all(map(_is_fsdps, module._load_state_dict_post_hooks.values()))
    )


@contextmanager
def fsdp_unaware(model: nn.Module) -> Iterator[None]:
    """Keep FSDP from adopting what ``load_state_dict`` assigns, which may yet be undone."""
    before = {module: module._load_state_dict_post_hooks for module in model.modules()}
    try:
        for module, hooks in before.items():
            others = {number: hook for number, hook in hooks.items() if not _is_fsdps(hook)}
            module._load_state_dict_post_hooks = others
        yield
    finally:
        for module, hooks in before.items():
            module._load_state_dict_post_hooks = hooks


def tell_fsdp(model: nn.Module) -> None:
    """Have FSDP adopt the parameters' new memory, as it does after ``load_state_dict``."""
    for module in model.modules():
        for hook in filter(_is_fsdps, module._load_state_dict_post_hooks.values()):
            hook(module, None)
