"""A save that all ranks make together. The old checkpoint stays until every rank has finished.

On a disk they write into a hidden folder, which then takes the old one's place. At a URL their files get
new names, and ``.metadata``, which lists them, is replaced last. Importing this takes a second, so only
such a save does.
"""

import dataclasses
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from torchstow._torch import dtensors as private
from torchstow.distributed.collectives import portable, raise_from, together
from torchstow.distributed.flat import Agreed, Flattened, agree, separate
from torchstow.errors import UnsupportedError, warn
from torchstow.formats import pt, ziparchive
from torchstow.formats.dcp import METADATA, SEAL_BYTES, SUFFIX, append_trailer, seal
from torchstow.formats.destinations import folder_for_ranks, is_from_ranks, warn_of_others
from torchstow.formats.sink import Sink
from torchstow.index.live import Describer
from torchstow.storage import atomic, pending
from torchstow.storage.locations import Location, Url, names_in
from torchstow.text import listing

Places = list[tuple[int, int]]  # the offset and length of each value's archive in a rank's file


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


def _write_archives(file: Any, values: list[torch.Tensor | bytes]) -> Places:
    sink, places = Sink(file), []
    for value in values:
        file.write(bytes(-file.tell() % ziparchive.ALIGNMENT))
        start = file.tell()
        if isinstance(value, bytes):
            file.write(value)
        else:
            pt.prepare(Describer().once(value.detach().cpu())).write(sink)
        places.append((start, file.tell() - start))
    return places


class _DiffersError(Exception):
    pass


class _Comparison:
    """Stands for a file that is being written, and compares what it is given with one that exists."""

    def __init__(self, file: BinaryIO) -> None:
        self._read, self.tell, self.fileno = file.read, file.tell, file.fileno

    def write(self, data: bytes | memoryview) -> int:
        if self._read(len(data)) != bytes(data):
            raise _DiffersError
        return len(data)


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
        self.frozen: Collection[str] = ()  # the keys that go into a second file
        self.earlier: Path | None = None  # a checkpoint that may have that file already
        self._frozen_name = f"__{dist.get_rank()}_1{SUFFIX}"

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # no path and no random id: the same input gives the same bytes

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        results = []
        try:
            frozen = [item for item in plan.items if item.index.fqn in self.frozen]
            others = [item for item in plan.items if item.index.fqn not in self.frozen]
            for name, items in ((self.name, others), *[(self._frozen_name, frozen)] * bool(frozen)):
                values = [planner.resolve_data(item) for item in items]
                places = self._link_unchanged(name, values) if items is frozen else None
                for item, place in zip(items, places or self._write_file(name, values), strict=True):
                    results.append(WriteResult(item.index, place[1], private.storage_info(name, *place)))
        except Exception as error:
            raise portable(error) from None
        (future := torch.futures.Future[list[WriteResult]]()).set_result(results)
        return future

    def _write_file(self, name: str, values: list[torch.Tensor | bytes]) -> Places:
        with open(path := self._stage / name, "wb") as file:
            places = _write_archives(file, values)
        seal(path, places)
        if self._shared != self._stage and places:
            atomic.publish(path, self._shared / name)
        return places

    def _link_unchanged(self, name: str, values: list[torch.Tensor | bytes]) -> Places | None:
        """Share the earlier checkpoint's file, if it has the very bytes that would be written."""
        if self.earlier is None:
            return None
        try:
            with open(self.earlier / name, "rb") as file:
                places = _write_archives(_Comparison(file), values)
                if len(file.read(SEAL_BYTES + 1)) != SEAL_BYTES:
                    return None
            os.link(self.earlier / name, self._stage / name)
        except (OSError, _DiffersError):  # also where there are no hard links
            return None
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
        append_trailer(self._stage / METADATA, self._planner.agreed.outline, files)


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
            with suppress(OSError):  # on Windows that takes a privilege; what it leads to is then copied
                (new / entry.name).symlink_to(os.readlink(entry))
                continue
        if entry.is_dir():
            shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=_link)
        else:
            _link(entry, new / entry.name)


class _Frozen:
    """The stager for ``dcp.async_save``. The tensors that it is given are copies already."""

    should_synchronize_after_execute = False

    def stage(self, state_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
        return state_dict


class JointSave:
    """Made on every rank, with a function that gives its tree. Then each calls :meth:`run`."""

    def __init__(
        self, state: Callable[[], Any], path: Any, max_shard_size: int | str | None, group: Any = None
    ) -> None:
        if not dist.is_initialized():
            raise UnsupportedError("The ranks save DTensors together. Save before destroy_process_group().")
        private.let_failures_travel()
        self._group, self._first = group, dist.get_rank() == 0
        with together([group]):
            self.target, tree = folder_for_ranks(path, max_shard_size), state()
            pending.wait_for(self.target)
        tree = separate(tree, group)
        with ExitStack() as cleanup:
            names: list[Any] = [None, None]
            with together([group]):
                self._flat = Flattened(tree, dist.get_world_size())
                if self._first:
                    names = self._make_room(cleanup)
            dist.broadcast_object_list(names, src=0, group=group)
            with together([group]):
                self._planner = Planner(self._flat)
                self._writer = self._writer_for(path, names[0], names[1], cleanup)
            self._cleanup = cleanup.pop_all()
        self.lost = self._flat.lost  # the classes that a load will not give back
        self._write: Callable[[], Any] = lambda: dcp.save(self._flat.leaves, **self._engine())

    def _make_room(self, cleanup: ExitStack) -> list[Any]:
        """Return the target's name, and the hidden folder beside it or the tag of the new files."""
        if isinstance(self.target, Url):
            return [str(self.target), f"_{secrets.token_hex(4)}"]
        self.target.parent.mkdir(parents=True, exist_ok=True)
        new = cleanup.enter_context(atomic.replace_folder(self.target))
        return [self.target.name, new.relative_to(self.target.parent)]

    def _writer_for(self, path: Any, name: str, new: Any, cleanup: ExitStack) -> Writer:
        target = self.target
        if isinstance(target, Url) and str(target) == name:
            self._stage = cleanup.enter_context(atomic.staging(target))
            return Writer(self._stage, target, new, self._planner)
        if isinstance(target, Path) and target.name == name and (target.parent / new).is_dir():
            self._stage = target.parent / new
            return Writer(self._stage, self._stage, "", self._planner)
        raise UnsupportedError(
            f"{path}, on rank {dist.get_rank()}, is not the folder that rank 0 saves to. Give every "
            "rank the same path, on a file system that all hosts share."
        )

    def _engine(self) -> dict[str, Any]:
        return {"storage_writer": self._writer, "planner": self._planner, "process_group": self._group}

    def share(self, frozen: Collection[str], earlier: Location | None) -> None:
        """On a disk, give these keys files of their own: hard links to ``earlier``'s, if those agree."""
        if isinstance(self.target, Path) and not isinstance(earlier, Url):
            self._writer.frozen, self._writer.earlier = frozen, earlier

    def start(self, copy_of: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Copy the tensors, and begin to write in the background. :meth:`run` may then be in a thread."""
        with self._cleanup:
            with together([self._group]):
                self._flat.freeze(copy_of)
            future: Any = dcp.async_save(self._flat.leaves, async_stager=_Frozen(), **self._engine())  # type: ignore[arg-type]
            self._write, self._cleanup = future.result, self._cleanup.pop_all()

    def run(self, last_check: Callable[[], None] = lambda: None) -> None:
        """Write, and replace the old checkpoint, unless ``last_check`` raises on some rank."""
        with self._cleanup:
            with ExitStack() as on_failure:
                if isinstance(self.target, Url):
                    on_failure.callback(atomic.discard, self.target / self._writer.name)
                self._write_files()
                with together([self._group]):
                    last_check()
                on_failure.pop_all()
            with together([self._group]):
                if self._first:
                    self._commit()

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's part of each tensor that is to be written, by its dotted key."""
        leaves = self._flat.leaves.items()
        return ((key, private.local(leaf)) for key, leaf in leaves if isinstance(leaf, torch.Tensor))

    def warn(self) -> None:
        """Call this last: a warning that is an error must not leave the other ranks waiting."""
        if self._first:
            warn_of_others(self.target)
        if self._first and self._planner.agreed.unequal:
            warn(
                f"The ranks have different values for {listing(self._planner.agreed.unequal)}, and those of "
                "the lowest rank were saved. To keep every rank's, put the rank in the key."
            )

    def _write_files(self) -> None:
        try:
            self._write()
        except dcp.CheckpointException as error:
            failures = dict(private.failures(error))
        else:
            return
        raise_from(failures)

    def _commit(self) -> None:
        if isinstance(self.target, Path):
            _keep_others(self.target, self._stage)
            self._cleanup.close()  # this swaps the folders
            return
        atomic.publish(self._stage / METADATA, self.target / METADATA)
        for name in names_in(self.target):
            if is_from_ranks(name) and name not in (METADATA, *self._writer.names):
                atomic.discard(self.target / name)
