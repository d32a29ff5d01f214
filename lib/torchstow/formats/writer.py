"""From an index's tree to files, one block at a time. A crash leaves the old or the new, whole."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from torchstow.formats import names, registry
from torchstow.formats.destinations import Destination
from torchstow.formats.guards import collector_paused
from torchstow.formats.shards import ShardPlan
from torchstow.formats.sink import Prepared, Sink
from torchstow.index.nodes import QUANTIZED_MARKER
from torchstow.progress import Progress, silent
from torchstow.storage import atomic, pending
from torchstow.storage.locations import Location, Url, exists_now
from torchstow.text import parse_size

_BUFFER = 128 << 10


class Write:
    """A write that is known to be possible, and for which nothing has been read or touched yet."""

    def __init__(
        self,
        tree: Any,
        to: Destination | IO[bytes],
        max_shard_size: int | str | None = None,
        metadata: dict[str, str] | None = None,
    ) -> None:
        most = None if max_shard_size is None else parse_size(max_shard_size)
        if isinstance(to, Destination):
            written, indexed = to.format, to.named_index
        elif most is None:
            name = getattr(to, "name", None) or getattr(to, "path", None)
            written, indexed = registry.format_for(str(name), os.path.splitext(str(name))[1]), False
        else:
            raise ValueError("Shards are several files. Give a path, or leave max_shard_size out.")
        weights = tree.items() if isinstance(tree, dict) else ()
        quantized = [key for key, node in weights if type(node) is dict and QUANTIZED_MARKER in node]

        def prepare(part: Any) -> Prepared:
            assert written.prepare is not None
            return written.prepare(part, metadata, quantized)

        with collector_paused():
            plan = ShardPlan(tree, most, prepare) if most or indexed else None
            self._job: ShardPlan | Prepared = (
                plan if plan and (indexed or len(plan.files) > 1) else prepare(tree)
            )
        self._to = to
        self.target = to.file if isinstance(to, Destination) else to
        self.blocks, self.nbytes = self._job.blocks, self._job.nbytes  # the tensor data
        self.lost = self._job.lost  # the classes that a load will not give back

    def run(
        self, progress: Progress = silent, last_check: Callable[[], None] = lambda: None
    ) -> Location | None:
        """Return the file or the shard index. If ``last_check`` raises, the old checkpoint stays."""
        job, to = self._job, self._to
        pending.wait_for(self.target)
        if not isinstance(to, Destination):
            assert isinstance(job, Prepared)
            _write_stream(job, to, progress, last_check)
            return None
        if isinstance(job, Prepared):
            _write_single(job, to, progress, last_check)
        else:
            _write_shards(job, to, progress, last_check)
        to.warn_of_others()
        return to.file if isinstance(job, Prepared) else to.index


def _fill(path: Path, job: Prepared, progress: Progress) -> Sink:
    with open(path, "wb", buffering=_BUFFER) as file:
        job.write(sink := Sink(file, progress))
    return sink


def _write_stream(
    job: Prepared, stream: IO[bytes], progress: Progress, last_check: Callable[[], None]
) -> None:
    # Through a file of our own: a writer seeks, and a stream must get nothing unless it can get all.
    with tempfile.TemporaryFile() as file:
        job.write(Sink(file, progress))  # type: ignore[arg-type]
        last_check()
        file.seek(0)
        shutil.copyfileobj(file, stream, 1 << 20)


def write_file(
    job: Prepared, file: Location, progress: Progress = silent, last_check: Callable[[], None] = lambda: None
) -> list[int]:
    """Replace one file, and return the checksums of its blocks."""
    with atomic.replace_path(file) as new:
        sink = _fill(new, job, progress)
        last_check()
    return sink.checksums


def _write_single(job: Prepared, to: Destination, progress: Progress, last_check: Callable[[], None]) -> None:
    to.check([to.file])
    write_file(job, to.file, progress, last_check)
    if to.superseded([to.file.name]):
        with atomic.committing(to.file):
            if exists_now(to.file):  # unless another writer's shards have replaced it meanwhile
                to.remove_superseded([to.file.name])


def _free_names(to: Destination, usual: list[str]) -> list[str]:
    """Names for new shards. The old ones keep theirs until the new index has replaced the old."""
    taken = any(exists_now(to.folder / name) for name in usual)
    return names.shard_names(to.file.name, len(usual), secrets.token_hex(4)) if taken else usual


def _write_shards(
    plan: ShardPlan, to: Destination, progress: Progress, last_check: Callable[[], None]
) -> None:
    usual = names.shard_names(to.file.name, len(plan.files))
    to.check([to.index, *(to.folder / name for name in usual), *to.superseded([to.index.name])[:1]])
    like = to.index if to.index.exists() else to.file
    remote = isinstance(to.file, Url)
    checksums: list[list[int]] = []

    def publish_index(listed: list[str]) -> None:
        # A link in the index's place is replaced, not followed: shards are found beside the index.
        new = atomic.new_file(stage / "index", like)
        new.write_bytes(plan.index(listed, checksums))
        atomic.finish_file(new, like)
        atomic.sync_names(to.folder)
        atomic.publish(new, to.index)
        atomic.sync_names(to.folder)

    with atomic.staging(to.file) as stage:
        chosen = _free_names(to, usual) if remote else usual
        with ExitStack() as on_failure:
            for name, job in zip(chosen, plan.files, strict=True):
                checksums.append(_fill(atomic.new_file(stage / name, like), job, progress).checksums)
                atomic.finish_file(stage / name, like)
                if remote:  # at once, so that the local disk need hold only one
                    on_failure.callback(atomic.discard, to.folder / name)
                    atomic.publish(stage / name, to.folder / name)
            last_check()
            on_failure.pop_all()
        with atomic.committing(to.file):
            if not remote:
                chosen = _free_names(to, usual)
                for staged, name in zip(usual, chosen, strict=True):
                    atomic.publish(stage / staged, to.folder / name)
            publish_index(chosen)
            if chosen != usual and _relink(to.folder, chosen, usual, stage):
                publish_index(chosen := usual)
            to.remove_superseded([to.index.name, *chosen])
            atomic.sync_names(to.folder)


def _relink(folder: Location, interim: list[str], usual: list[str], stage: Path) -> bool:
    """Give the shards their usual names too, now that the old set is out of use."""
    if isinstance(folder, Url):
        return False
    try:
        for old, new in zip(interim, usual, strict=True):
            os.link(folder / old, stage / new)
            os.replace(stage / new, folder / new)
    except OSError:  # no hard links here; the interim names serve as well
        return False
    return True
