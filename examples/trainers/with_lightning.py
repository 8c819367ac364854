"""Train with Lightning, then again from a checkpoint in the middle of the second epoch."""

import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import asyncdata as ad
from asyncdata.integrations.lightning import LightningEvalLoader, LightningLoader
from points import PIPELINE, Line, compare


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.line = Line()

    def training_step(self, batch):
        return self.line(**batch)

    def validation_step(self, batch):
        self.log("loss", self.line(**batch)["loss"], batch_size=len(batch["x"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


def train(folder: str, checkpoint: str | None) -> Line:
    data, module = LightningLoader(ad.Loader(PIPELINE)), Module()
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=11, save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=4, devices=1, callbacks=[data, saver], logger=False)
    trainer.fit(module, data, LightningEvalLoader(ad.Loader(PIPELINE)), ckpt_path=checkpoint)
    return module.line


with tempfile.TemporaryDirectory() as folder:
    unbroken = train(folder, None)
    compare(train(folder, f"{folder}/step=11.ckpt"), unbroken)
