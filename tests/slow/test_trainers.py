"""Real trainers, on one process and on two. The nox session `trainers` runs these."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from trainer_jobs import Model, loader

import asyncdata as ad
from asyncdata.integrations import transformers as adapter
from asyncdata.integrations.lightning import LightningLoader

pytestmark = pytest.mark.timeout(900)


def launch(size, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={size}", Path(__file__).with_name("trainer_jobs.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("trainer", ["lightning", "lightning_by_epoch", "transformers", "accelerate"])
def test_a_resumed_run_trains_on_the_same_batches_to_the_same_weights(trainer, size, tmp_path):
    launch(size, trainer, tmp_path)


def test_a_distributed_checkpoint_of_two_ranks_loads_on_three(tmp_path):
    launch(2, "save", tmp_path)
    launch(3, "load", tmp_path)
    assert sorted(int(n) for path in tmp_path.glob("*.txt") for n in path.read_text().split()) == list(
        range(60)
    )


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch, index):
        return self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(data, folder, callbacks=(), **options):
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=2, default_root_dir=folder, logger=False, callbacks=list(callbacks)
    )
    trainer.fit(Module(), data, **options)
    return trainer.checkpoint_callback.best_model_path


class Failing(Module):
    fail_at = None

    def training_step(self, batch, index):
        if self.global_step == self.fail_at:
            raise KeyError
        return self.model(**batch)

    def validation_step(self, batch, index):
        pass


def trained(data, saver=None, start=None, fail_at=None, validate=False, **limits):
    module, limits = Failing(), limits or {"max_epochs": 3}
    module.fail_at, callbacks = fail_at, [data, saver] if saver else [data]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(saver)}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **limits)
    with pytest.raises(KeyError) if fail_at else contextlib.nullcontext():
        trainer.fit(module, data, loader(sized=True) if validate else None, ckpt_path=start)
    return module.model.seen


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize(
    "limits", [{"max_epochs": 3}, {"max_steps": 15}, {"max_steps": 99, "max_epochs": 3}], ids=str
)
@pytest.mark.parametrize(("validate", "when"), [(False, True), (True, True), (True, False)])
def test_lightning_resumes_from_each_kind_of_epoch_end(tmp_path, sized, limits, validate, when):
    def run(start):
        saver = ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=when, enable_version_counter=False
        )
        return trained(LightningLoader(loader(sized)), saver, start, validate=validate, **limits)

    whole = run(None)
    assert len(whole) == 15
    assert run(tmp_path / "step=5.ckpt") == whole[5:]
    assert run(tmp_path / "step=10.ckpt") == whole[10:]


@pytest.mark.parametrize("sized", [True, False])
def test_lightning_loses_no_batch_to_an_exception_or_a_second_fit(tmp_path, sized):
    whole = trained(LightningLoader(loader(sized)))
    assert trained(LightningLoader(loader(sized)), OnExceptionCheckpoint(tmp_path), fail_at=2) == whole[:2]
    assert trained(LightningLoader(loader(sized)), start=tmp_path / "on_exception.ckpt") == whole[2:]
    data = LightningLoader(loader(sized))
    assert trained(data, max_steps=3) + trained(data, max_steps=9) == whole[:12]


def test_wrong_uses_of_lightning_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="bare Loader"):
        checkpoint = fit(loader(sized=True), tmp_path)
    data = LightningLoader(loader(sized=True))
    with pytest.raises(ad.Error, match="callbacks too"):
        fit(data, tmp_path)
    with pytest.raises(ad.StateError, match="no loader state"):
        fit(data, tmp_path, [data], ckpt_path=checkpoint)


def test_wrong_uses_of_transformers_are_reported(tmp_path, monkeypatch):
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=2, save_steps=1, use_cpu=True, report_to=[]
    )
    adapter.Trainer(Model(), arguments, train_dataset=loader(sized=True)).train()
    (tmp_path / "checkpoint-1/asyncdata_state.json").unlink()
    with pytest.raises(ad.StateError, match="no usable loader state"):
        adapter.Trainer(Model(), arguments, train_dataset=loader(sized=True)).train(
            str(tmp_path / "checkpoint-1")
        )
    with pytest.raises(TypeError, match=r"integrations\.transformers"):
        transformers.Trainer(Model(), arguments, train_dataset=loader(sized=True)).train()
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    with pytest.raises(ad.Error, match=r"lacks Trainer\.get_resumed_dataloader"):
        adapter.Trainer(Model(), arguments, train_dataset=loader(sized=True))


def test_accelerate_may_not_share_out_a_share():
    batches = torch.utils.data.DataLoader(ad.as_dataset(ad.items(range(8)), rank=0, world_size=2))
    with pytest.raises(ad.Error, match="share out this rank's share again"):
        list(prepare_data_loader(batches, num_processes=2, process_index=0, dispatch_batches=False))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("examples/trainers/with_*.py")), ids=lambda path: path.stem
)
def test_the_examples_run(path, tmp_path):
    done = subprocess.run(
        [sys.executable, path],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert "Resumed to the same weights" in done.stdout
