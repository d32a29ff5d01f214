"""Our planner and writer for torch.distributed.checkpoint. What they write, its stock reader opens."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from torchstow._private import dtensors as private
from torchstow.distributed.collectives import portable
from torchstow.distributed.flattening import Agreed, Flattened, agree
from torchstow.formats.dcp import trailer
from torchstow.formats.dcp.metadata import METADATA, SUFFIX
from torchstow.formats.pt import torchzip, ziparchive
from torchstow.formats.sink import Sink
from torchstow.index.live import Describer
from torchstow.storage import atomic
from torchstow.storage.locations import Location


class Planner(dcp.DefaultSavePlanner):
    """The stock plan, in which a tied tensor is written once."""

    agreed: Agreed  # on the first rank

    def __init__(self, flat: Flattened) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._flat = flat

    def create_local_plan(self) -> SavePlan:
        return dataclasses.replace(super().create_local_plan(), planner_data=self._flat.summary())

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
        return object  # a value that is no tensor is bytes already


class Writer(dcp.FileSystemWriter):
    """The stock files, with seals and a trailer.

    Args:
        stage: A local folder to write in.
        shared: Where the first rank finds every rank's file: the same folder, or a URL to upload to.
        tag: A part of the files' names, for a place where the old checkpoint's files still lie.
    """

    def __init__(self, stage: Path, shared: Location, tag: str, planner: Planner) -> None:
        super().__init__(stage)
        self._stage, self._shared, self._planner = stage, shared, planner
        self.name = f"__{dist.get_rank()}_0{tag}{SUFFIX}"
        self.names: set[str] = set()  # of all ranks' files; on the first rank

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # no path and no random id: the same input gives the same bytes

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        try:
            places = self._write_file([planner.resolve_data(item) for item in plan.items])
        except Exception as error:
            raise portable(error) from None
        results = [
            WriteResult(item.index, length, private.storage_info(self.name, offset, length))
            for item, (offset, length) in zip(plan.items, places, strict=True)
        ]
        (future := torch.futures.Future[list[WriteResult]]()).set_result(results)
        return future

    def _write_file(self, values: list[torch.Tensor | bytes]) -> list[tuple[int, int]]:
        """Write an archive for each value, and return their offsets and lengths."""
        path, places = self._stage / self.name, []
        with open(path, "wb") as file:
            sink = Sink(file)
            for value in values:
                file.write(bytes(-file.tell() % ziparchive.ALIGNMENT))
                start = file.tell()
                if isinstance(value, bytes):
                    file.write(value)
                else:
                    torchzip.prepare(Describer().once(value.detach().cpu())).write(sink)
                places.append((start, file.tell() - start))
        trailer.seal(path, places)
        if self._shared != self._stage and places:
            atomic.publish(path, self._shared / self.name)
        return places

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
        self.names = {private.stored_at(result)[0] for of_key in written.values() for result in of_key}
        files = [self._shared / name for name in self.names]
        trailer.append(self._stage / METADATA, self._planner.agreed.outline, files)
