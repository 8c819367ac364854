"""The Lightning adapter under each of Lightning's two names. The nox session `trainers` runs these."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(900)

JOB = """
import importlib, sys

folder, name, *hidden = sys.argv[1:]
sys.modules.update(dict.fromkeys(hidden))

from asyncdata.integrations.lightning import LightningEvalLoader, LightningLoader

import torch
from trainer_jobs import Model, loader

package = importlib.import_module(name)  # After the adapter, as sorted imports have it.


class Module(package.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.validated = Model(), 0

    def training_step(self, batch, index):
        return self.model(**batch)

    def validation_step(self, batch, index):
        self.validated += len(batch["x"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(start):
    data, module = LightningLoader(loader(sized=False)), Module()
    saver = package.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = package.Trainer(
        accelerator="cpu", logger=False, max_epochs=2, num_sanity_val_steps=0, callbacks=[data, saver]
    )
    trainer.fit(module, data, LightningEvalLoader(loader(sized=True)), ckpt_path=start)
    return module


whole = fit(None)
assert (len(whole.model.seen), whole.validated) == (10, 20)
assert fit(f"{folder}/step=3.ckpt").model.seen == whole.model.seen[3:]
"""


def run(*arguments):
    command = [sys.executable, "-c", JOB, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        ("pytorch_lightning", ["lightning"]),
        ("pytorch_lightning", []),
        ("lightning.pytorch", ["pytorch_lightning"]),
    ],
    ids=str,
)
def test_either_package_resumes_exactly_with_or_without_the_other(name, hidden, tmp_path):
    done = run(tmp_path, name, *hidden)
    assert done.returncode == 0, done.stderr[-5000:]


def test_without_both_the_error_names_the_extra(tmp_path):
    assert (
        "asyncdata[lightning]" in run(tmp_path, "lightning.pytorch", "lightning", "pytorch_lightning").stderr
    )
