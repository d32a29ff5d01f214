"""The plugin in a real ``Trainer``."""

import argparse
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchstow as stow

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
        trainer = pl.Trainer(
            max_epochs=epochs, accelerator="cpu", plugins=[plugin], callbacks=[keeper], **quiet
        )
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
