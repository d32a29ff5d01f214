"""A checkpoint plugin for Lightning, under either of its names: ``lightning`` and ``pytorch_lightning``."""

import importlib
import importlib.util
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torchstow.checkpoint.load import load
from torchstow.checkpoint.save import save
from torchstow.errors import warn
from torchstow.index.nodes import Foreign
from torchstow.storage.locations import PathLike, locate
from torchstow.tensors.trees import walk
from torchstow.text import listing
from torchstow.training.background import Saver

# A trainer accepts only subclasses of its own package's base class.
_BASES: Any = [
    importlib.import_module(f"{package}.plugins").CheckpointIO
    for package in ("lightning.fabric", "lightning_fabric")
    if importlib.util.find_spec(package.partition(".")[0])
]
if not _BASES:
    raise ImportError("torchstow.lightning needs Lightning. Run `pip install lightning`.")


class CheckpointIO(*_BASES):  # type: ignore[misc]
    """Have a ``Trainer`` write compact, checksummed files that replace the old one whole, and check what it
    resumes from. Pass it as ``Trainer(plugins=[CheckpointIO()])``. ``load_from_checkpoint`` opens the files.

    Args:
        background: Write in the background, as :func:`torchstow.save_async` does. An old checkpoint is
            deleted only once the new one is durable, and ``fit`` waits for the last.
        allow: Dataclasses, enums and namedtuples to rebuild on loading, such as those among the
            hyperparameters.
    """

    def __init__(self, *, background: bool = False, allow: Iterable[type] = ()) -> None:
        super().__init__()
        self.background, self.allow = background, tuple(allow)
        self._saver, self._pending = Saver(), list[Future[None]]()

    def __getstate__(self) -> dict[str, Any]:
        """Strategies that spawn processes pickle their plugins."""
        return {"background": self.background, "allow": self.allow}

    def __setstate__(self, state: dict[str, Any]) -> None:
        CheckpointIO.__init__(self, **state)

    def _wait(self) -> None:
        self._saver.wait()
        pending, self._pending = self._pending, []
        for future in pending:
            future.result()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("storage_options is not supported. Put them in fsspec's configuration.")
        self._wait()
        if isinstance(target := locate(path), Path):
            target.parent.mkdir(parents=True, exist_ok=True)
        if self.background:
            self._pending.append(self._saver.save(checkpoint, path))
        else:
            save(checkpoint, path)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come to the CPU, and Lightning moves them. No code in the file is run."""
        self._wait()
        checkpoint = load(path, mmap=False, allow=self.allow)
        if names := {node.name for _, node in walk(checkpoint, containers=True) if type(node) is Foreign}:
            warn(
                f"{locate(path)}: Placeholders stand for {listing(sorted(names))}, which were not run. For a "
                "dataclass, an enum or a namedtuple, pass the class to CheckpointIO(allow=[...])."
            )
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        old, earlier = locate(path), list(self._pending)

        def remove() -> None:
            if not any(future.exception() for future in earlier):
                old.unlink(missing_ok=True)

        if earlier:
            self._pending.append(self._saver.then(remove, old))
        else:
            remove()

    def teardown(self) -> None:
        self._saver.close()
        self._wait()
