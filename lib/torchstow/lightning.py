"""A checkpoint plugin for Lightning, under either of its names: ``lightning`` and ``pytorch_lightning``."""

import importlib
import importlib.util
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchstow.checkpoint.load import load
from torchstow.checkpoint.objects import is_stateful
from torchstow.checkpoint.save import save
from torchstow.errors import UnsupportedError, warn
from torchstow.index.nodes import Foreign
from torchstow.storage import atomic
from torchstow.storage.locations import Location, PathLike, locate
from torchstow.storage.pending import PendingWrite
from torchstow.tensors.trees import dotted, walk
from torchstow.text import listing
from torchstow.training.background import Saver

_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ImportError("torchstow.lightning needs Lightning. Run `pip install lightning`.")
# A trainer accepts only subclasses of its own package's classes.
_BASES: Any = [base for each in _PACKAGES for base in (each.plugins.CheckpointIO, each.Callback)]
_MODEL_CHECKPOINT = tuple(each.callbacks.ModelCheckpoint for each in _PACKAGES)
_READS_NOTHING = [each.loggers.Logger.after_save_checkpoint for each in _PACKAGES]


class CheckpointIO(*_BASES):  # type: ignore[misc]
    """Have a ``Trainer`` write compact, checksummed files that replace the old one whole, and check what it
    resumes from. Pass it as ``Trainer(plugins=[CheckpointIO()])``. ``load_from_checkpoint`` opens the files.

    Args:
        background: Write ``ModelCheckpoint``'s files in the background, as :func:`torchstow.save_async` does.
            Pass it as ``Trainer(callbacks=[CheckpointIO(background=True)])``, since only a callback can see
            what needs a file at once: your own ``save_checkpoint``, ``save_last="link"`` or a logger that
            uploads checkpoints. Those are waited for. An old checkpoint is deleted only once the new one is
            durable, and ``fit`` waits for the last.
        allow: Dataclasses, enums and namedtuples to rebuild on loading, such as those among the
            hyperparameters.
    """

    def __init__(self, *, background: bool = False, allow: Iterable[type] = ()) -> None:
        super().__init__()
        self.background, self.allow = background, tuple(allow)
        self._saver = Saver()
        self._last_write: PendingWrite | None = None
        self._is_callback = False
        self._trainer: Any = None  # while it fits

    def __getstate__(self) -> dict[str, Any]:
        """Strategies that spawn processes pickle their plugins."""
        return {"background": self.background, "allow": self.allow}

    def __setstate__(self, state: dict[str, Any]) -> None:
        CheckpointIO.__init__(self, **state)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """As a callback, it makes itself the trainer's plugin."""
        trainer.strategy.checkpoint_io, self._is_callback = self, True
        self._trainer = trainer if stage == "fit" else None

    def _may_come_late(self, path: PathLike) -> bool:
        """Whether nothing will look for this file as soon as ``save_checkpoint`` returns."""
        if not self._trainer:
            return False
        if any(type(logger).after_save_checkpoint not in _READS_NOTHING for logger in self._trainer.loggers):
            return False
        return any(
            str(path) in (keeper.best_model_path, keeper.last_model_path, *keeper.best_k_models)
            for keeper in self._trainer.callbacks
            if isinstance(keeper, _MODEL_CHECKPOINT) and keeper.save_last != "link"
        )

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("storage_options is not supported. Put them in fsspec's configuration.")
        _refuse_stateful_hyperparameters(checkpoint)
        self._saver.wait()
        self._last_write = None
        if isinstance(target := locate(path), Path):
            target.parent.mkdir(parents=True, exist_ok=True)
        if self.background and self._may_come_late(path):
            self._last_write = self._saver.save(checkpoint, path)
            return
        save(checkpoint, path)
        if self.background and not self._is_callback:
            warn("To write in the background, pass CheckpointIO to the Trainer in callbacks=, not plugins=.")

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come to the CPU, and Lightning moves them. No code in the file is run."""
        self._saver.wait()
        checkpoint = load(path, allow=self.allow)
        if names := {node.name for _, node in walk(checkpoint, containers=True) if type(node) is Foreign}:
            warn(
                f"{locate(path)}: Placeholders stand for {listing(sorted(names))}, which were not run. For a "
                "dataclass, an enum or a namedtuple, pass the class to CheckpointIO(allow=[...])."
            )
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        old, newer = locate(path), self._last_write
        if newer is None:
            _remove(old)
            return

        def remove() -> None:
            if newer.wait():
                _remove(old)

        self._saver.start(old, remove)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        """The trainer calls this twice: as its plugin's, and with arguments as its callback's."""
        self._trainer = self._last_write = None
        self._saver.close()


def _refuse_stateful_hyperparameters(checkpoint: dict[str, Any]) -> None:
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if names := [dotted(at) for at, node in walk(checkpoint.get(key), is_stateful) if is_stateful(node)]:
            raise UnsupportedError(
                f"The hyperparameters {listing(names)} are modules or other objects with a state dict, which "
                "only code in the file could rebuild. Leave them out with "
                "save_hyperparameters(ignore=[...]), and pass them to load_from_checkpoint. Their weights "
                "are saved with the model's."
            )


def _remove(checkpoint: Location) -> None:
    """A file, or the folder that a sharded strategy writes."""
    if isinstance(checkpoint, Path) and checkpoint.is_dir() and not checkpoint.is_symlink():
        shutil.rmtree(checkpoint)
    elif not isinstance(checkpoint, Path) and checkpoint.is_dir():
        for entry in list(checkpoint.iterdir()):
            _remove(entry)
    else:
        atomic.remove(checkpoint)
