"""``save`` for a tree with DTensors: PyTorch's own engine writes into a hidden folder, which replaces the
old one when every rank has finished. Importing this takes a second, so only such a save does."""

import dataclasses
import io
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from torchstow._private import dtensors as private
from torchstow.distributed.collectives import portable, raise_from, together
from torchstow.distributed.flattening import Agreed, Flattened, agree
from torchstow.errors import UnsupportedError, warn
from torchstow.formats.dcp import trailer as trailer
from torchstow.formats.dcp.metadata import METADATA
from torchstow.formats.destinations import folder_for_ranks, is_from_ranks, warn_of_others
from torchstow.storage import atomic
from torchstow.text import listing


class _Planner(dcp.DefaultSavePlanner):
    """The stock plan, in which a tied tensor is written once."""

    agreed: Agreed  # on the first rank

    def __init__(self, flat: Flattened) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._flat = flat

    def create_local_plan(self) -> SavePlan:
        return dataclasses.replace(super().create_local_plan(), planner_data=self._flat.summary)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        summaries = [plan.planner_data for plan in all_plans]
        self.agreed = agree(summaries)
        taken: set[str] = set(self.agreed.ties)
        plans = []
        for plan in all_plans:
            items = [item for item in plan.items if item.index.fqn not in taken]
            plans.append(SavePlan(items))
            taken.update(key for key in self.agreed.unequal if key in plan.planner_data.entries)
        plans, metadata = super().create_global_plan(plans)
        metadata.planner_data = {key: path for summary in summaries for key, path in summary.paths.items()}
        entries = metadata.state_dict_metadata
        metadata.state_dict_metadata = {k: entries[self.agreed.ties.get(k, k)] for k in metadata.planner_data}
        return plans, metadata

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        return io.BytesIO(object) if write_item.type == WriteItemType.BYTE_IO else object


class _Writer(dcp.FileSystemWriter):
    """The stock files, with seals and a trailer."""

    def __init__(self, folder: Path, planner: _Planner) -> None:
        super().__init__(folder)
        self._folder, self._planner = folder, planner

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # no path and no random id: the same input gives the same bytes

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        computing = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(True)
        try:
            results = super().write_data(plan, planner)
            places = [private.stored_at(result) for result in results.wait()]
            for name in {place[0] for place in places}:
                trailer.seal(self._folder / name, [place[1:] for place in places if place[0] == name])
        except Exception as error:
            # torch.save hides a full disk behind a complaint about its position in the file.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise portable(cause) from None
        finally:
            torch.serialization.set_crc32_options(computing)
        return results

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        written: dict[str, list[WriteResult]] = {}
        for result in (result for of_rank in results for result in of_rank):
            written.setdefault(result.index.fqn, []).append(result)
        ties = [
            dataclasses.replace(result, index=MetadataIndex(key, result.index.offset, result.index.index))
            for key, first in self._planner.agreed.ties.items()
            for result in written[first]
        ]
        super().finish(metadata, [*results, ties])
        files = {private.stored_at(result)[0] for of_key in written.values() for result in of_key}
        trailer.append(self._folder / METADATA, self._planner.agreed.outline, files)


def _link(source: Any, destination: Any) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _keep_others(old: Path, new: Path) -> None:
    """Give the new folder whatever the old one holds beside its checkpoint, such as a config or logs."""
    for entry in old.iterdir() if old.is_dir() else ():
        if is_from_ranks(entry.name):
            continue
        if entry.is_symlink():
            (new / entry.name).symlink_to(os.readlink(entry))
        elif entry.is_dir():
            shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=_link)
        else:
            _link(entry, new / entry.name)


def save(state: Callable[[], Any], path: Any, max_shard_size: int | str | None) -> set[str]:
    """Called on every rank, with a function that gives its tree. Returns the classes that a load loses."""
    if not dist.is_initialized():
        raise UnsupportedError("The ranks save DTensors together. Save before destroy_process_group().")
    first = dist.get_rank() == 0
    with ExitStack() as replacing:
        names: list[Any] = [None, None]
        with together():
            target = folder_for_ranks(path, max_shard_size)
            flat = Flattened(state(), dist.get_world_size())
            if first:
                target.parent.mkdir(parents=True, exist_ok=True)
                new = replacing.enter_context(atomic.replace_folder(target))
                names = [target.name, new.relative_to(target.parent)]
        dist.broadcast_object_list(names, src=0)
        staging = target.parent / names[1]
        with together():
            if target.name != names[0] or not staging.is_dir():
                raise UnsupportedError(
                    f"{path}, on rank {dist.get_rank()}, is not the folder that rank 0 saves to. Give every "
                    "rank the same path, on a file system that all hosts share."
                )
            planner = _Planner(flat)
            writer = _Writer(staging, planner)
        try:
            dcp.save(flat.leaves, storage_writer=writer, planner=planner)
        except dcp.CheckpointException as error:
            failures = dict(private.failures(error))
        else:
            failures = {}
        if failures:
            raise_from(failures)
        with together():
            if first:
                _keep_others(target, staging)
                replacing.close()
    if first:
        warn_of_others(target)
    if first and planner.agreed.unequal:
        warn(
            f"The ranks have different values for {listing(planner.agreed.unequal)}, and those of the lowest "
            "rank were saved. To keep every rank's, put the rank in the key."
        )
    return flat.lost
