"""The plugin in a real ``Trainer``."""

import argparse
import contextlib
import importlib
import pickle
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchstow as stow
from torchstow.formats.writer import Write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::torchstow.TorchstowWarning")]


@pytest.mark.parametrize(
    ("package", "background"), [("lightning.pytorch", True), ("pytorch_lightning", False)]
)
def test_a_trainer_saves_prunes_and_resumes(tmp_path, package, background):
    from torchstow.lightning import CheckpointIO

    pl = importlib.import_module(package)

    class Model(pl.LightningModule):
        def __init__(self, width=3, options=None):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(width, 1)

        def training_step(self, batch, _):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    def fit(folder, epochs, resume=None):
        torch.manual_seed(0)
        data, model = DataLoader(torch.randn(8, 4), batch_size=4), Model(4, argparse.Namespace(rate=1))
        keeper = pl.callbacks.ModelCheckpoint(folder, "{epoch}", monitor="loss", save_top_k=2, save_last=True)
        plugin = pickle.loads(pickle.dumps(CheckpointIO(background=background)))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        given = (
            {"callbacks": [keeper, plugin]} if background else {"callbacks": [keeper], "plugins": [plugin]}
        )
        trainer = pl.Trainer(max_epochs=epochs, accelerator="cpu", **given, **quiet)
        trainer.fit(model, data, ckpt_path=resume)
        return model

    unbroken = fit(tmp_path / "a", 5)
    fit(tmp_path / "b", 3)
    resumed = fit(tmp_path / "b", 5, resume=tmp_path / "b" / "last.ckpt")
    assert torch.equal(resumed.layer.weight, unbroken.layer.weight)
    assert sorted(path.name for path in (tmp_path / "b").iterdir()) == [
        "epoch=3.ckpt",
        "epoch=4.ckpt",
        "last.ckpt",
    ]
    assert stow.verify(last := tmp_path / "b" / "last.ckpt")
    assert torch.equal(
        Model.load_from_checkpoint(last, weights_only=False).layer.weight, unbroken.layer.weight
    )


@pytest.fixture
def late(monkeypatch):
    """The names of the files that were written in the background, where each takes a while."""
    names, run = [], Write.run

    def slowly(job, *args):
        if threading.current_thread() is not threading.main_thread():
            names.append(job.target.name)
            time.sleep(0.2)
        return run(job, *args)

    monkeypatch.setattr(Write, "run", slowly)
    return names


@pytest.mark.parametrize("reader", [None, "logger", "link", "unknown"])
def test_a_file_is_there_for_whoever_needs_it_at_once(tmp_path, late, reader):
    import lightning.pytorch as pl
    from lightning.pytorch.demos.boring_classes import BoringModel

    from torchstow.lightning import CheckpointIO

    class Uploader(pl.loggers.CSVLogger):
        def after_save_checkpoint(self, keeper):
            assert stow.verify(keeper.best_model_path)

    class Model(BoringModel):
        def on_train_epoch_start(self):
            self.trainer.save_checkpoint(own := tmp_path / f"own-{self.current_epoch}.ckpt")
            assert own.exists()

    keeper = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_last="link" if reader == "link" else None)
    plugin, logger = CheckpointIO(background=True), Uploader if reader == "logger" else pl.loggers.CSVLogger
    given = (
        {"callbacks": [keeper], "plugins": [plugin]}
        if reader == "unknown"
        else {"callbacks": [keeper, plugin]}
    )
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    trainer = pl.Trainer(
        max_epochs=2, limit_train_batches=1, accelerator="cpu", logger=logger(tmp_path), **given, **quiet
    )
    with pytest.warns(match="in callbacks=") if reader == "unknown" else contextlib.nullcontext():
        trainer.fit(Model())
        assert [path.name for path in tmp_path.glob("epoch*")] == ["epoch=1.ckpt"]
        Path(keeper.best_model_path).unlink()
        trainer.save_checkpoint(keeper.best_model_path)  # after the end, as a spawned worker does too
    assert stow.verify(keeper.best_model_path)
    assert late == ([] if reader else ["epoch=0.ckpt", "epoch=1.ckpt"])


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_checkpoint_that_is_a_folder_is_pruned(tmp_path, scheme):
    from torchstow.lightning import CheckpointIO

    fs, root = fsspec.core.url_to_fs(f"{scheme}{tmp_path}")
    for name in ("old.ckpt/meta.pt", "old.ckpt/ranks/0.distcp", "old.ckpt.other/meta.pt"):
        with fsspec.open(f"{scheme}{root}/{name}", "wb") as file:
            file.write(b"x")
    CheckpointIO().remove_checkpoint(f"{scheme}{root}/old.ckpt")
    assert fs.find(root) == [f"{root}/old.ckpt.other/meta.pt"]
