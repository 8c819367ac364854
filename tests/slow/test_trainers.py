"""Real trainers, on one process and on two. The nox session `trainers` runs these."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import global_batch_jobs as steps
import lightning
import pytest
import pytorch_lightning
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader
from trainer_jobs import Model, loader

import asyncdata as ad
from asyncdata.integrations import transformers as adapter
from asyncdata.integrations.lightning import LightningEvalLoader, LightningLoader

pytestmark = pytest.mark.timeout(900)

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def launch(size, *arguments, program="trainer_jobs.py"):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={size}", Path(__file__).with_name(program), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("trainer", ["lightning", "lightning_by_epoch", "transformers", "accelerate"])
def test_a_resumed_run_trains_on_the_same_batches_to_the_same_weights(trainer, size, tmp_path):
    launch(size, trainer, tmp_path)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_an_evaluation_counts_each_sample_once(trainer, size, tmp_path):
    launch(size, trainer, tmp_path, program="evaluation_jobs.py")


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
    checkpoint = fit(DataLoader(list(loader(sized=True)), batch_size=None), tmp_path)
    data = LightningLoader(loader(sized=True))
    with pytest.raises(ad.Error, match="callbacks too"):
        fit(data, tmp_path)
    with pytest.raises(ad.StateError, match="no loader state"):
        fit(data, tmp_path, [data], ckpt_path=checkpoint)
    with pytest.raises(ad.Error, match="Train on a LightningLoader"):
        fit(LightningEvalLoader(loader(sized=True)), tmp_path)
    with pytest.raises(ad.Error, match="without end"):
        LightningEvalLoader(ad.Loader(ad.items(range(3)), steps_per_epoch=2))
    both = CombinedLoader([LightningEvalLoader(loader(sized=True)), loader(sized=True)], "max_size")
    with pytest.raises(ad.Error, match="sequential"):
        lightning.Trainer(**QUIET).validate(Failing(), both)


@pytest.mark.parametrize("package", [lightning, pytorch_lightning], ids=lambda package: package.__name__)
@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("way", ["argument", "hook", "data module", "list", "dict"])
def test_lightning_refuses_a_bare_loader_with_checkpoints_before_the_first_step(
    package, sized, way, tmp_path
):
    class Counting(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.steps = torch.nn.Parameter(torch.ones(1)), 0

        def training_step(self, batch, index):
            self.steps += 1
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def run(module, data, **options):
        class Data(package.LightningDataModule):
            def train_dataloader(self):
                return data

        if way == "hook":
            module.train_dataloader = lambda: data
        given = {"argument": data, "data module": Data(), "list": [data], "dict": {"a": data}}.get(way)
        trainer = package.Trainer(**QUIET, max_epochs=2, default_root_dir=tmp_path, **options)
        trainer.fit(module, given)
        return module.steps

    with pytest.raises(ad.Error, match=r"bare Loader.*LightningLoader"):
        run(module := Counting(), loader(sized))
    assert module.steps == 0
    assert run(Counting(), loader(sized), enable_checkpointing=False) == 10
    adapted = LightningLoader(loader(sized))
    assert run(Counting(), adapted, callbacks=[adapted]) == 10


@pytest.mark.filterwarnings("error:asyncdata")
@pytest.mark.parametrize("sized", [True, False])
def test_a_bare_loaders_checkpoint_loads_into_the_adapter_if_it_is_exact(sized, tmp_path):
    class Saver(lightning.Callback):
        def on_train_batch_end(self, trainer, *arguments):
            trainer.save_checkpoint(tmp_path / f"{trainer.global_step}.ckpt")

        def on_train_epoch_end(self, trainer, *arguments):
            trainer.save_checkpoint(tmp_path / f"end-{trainer.global_step}.ckpt")

    def bare(**options):
        trainer = lightning.Trainer(**QUIET, max_epochs=3, enable_checkpointing=False, callbacks=[Saver()])
        trainer.fit(module := Module(), loader(sized), **options)
        return module.model.seen

    def resumed(name):
        return trained(LightningLoader(loader(sized)), start=tmp_path / f"{name}.ckpt")

    whole = bare()
    assert resumed("end-5") == resumed(5) == whole[5:]
    if sized:
        assert resumed(7) == whole[7:]
    else:
        with pytest.raises(ad.StateError, match="given 8 batches, of which 7"):
            resumed(7)
    with pytest.raises(ad.Error, match="bare Loader"):
        bare(ckpt_path=tmp_path / "7.ckpt")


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
    with pytest.raises(ad.Error, match="without end"):
        adapter.Trainer(Model(), arguments, eval_dataset=ad.Loader(ad.items(range(3)), steps_per_epoch=2))
    with pytest.raises(ad.Error, match="no process group"):
        adapter.Trainer(Model(), arguments).evaluate(ad.Loader(ad.items(range(3)), rank=0, world_size=2))
    with pytest.raises(ad.Error, match="batches of tensors"):
        adapter.Trainer(Model(), arguments).evaluate(ad.Loader(ad.items(range(3))))
    monkeypatch.delattr(transformers.Trainer, "_save_rng_state")
    with pytest.raises(ad.Error, match=r"lacks Trainer\._save_rng_state"):
        adapter.Trainer(Model(), arguments, train_dataset=loader(sized=True))


def test_an_evaluation_after_a_failed_one_is_whole(tmp_path):
    failures = [7]

    def row(n):
        if n in failures:
            raise KeyError(failures.pop())
        return {"x": torch.tensor([float(n)])}

    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    data = ad.Loader(ad.items(range(10)) | ad.map(row) | ad.batch(2) | ad.collate())
    trainer = adapter.Trainer(model := Model(), arguments, eval_dataset=data)
    with pytest.raises(KeyError):
        trainer.evaluate()
    model.seen.clear()
    trainer.evaluate()
    assert [n for batch in model.seen for n in batch] == list(range(10))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_accelerate_may_not_share_out_a_share(workers):
    dataset = ad.as_dataset(ad.items(range(8)), rank=0, world_size=2, uneven="allow")
    batches = torch.utils.data.DataLoader(dataset, **workers)
    with pytest.raises(ad.Error, match="share out this rank's share again"):
        options = {"dispatch_batches": bool(workers), "put_on_device": bool(workers), "device": "cpu"}
        list(prepare_data_loader(batches, num_processes=2, process_index=0, **options))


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


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_a_global_batch_gives_a_plain_loops_weights_on_other_ranks_and_batch_sizes(trainer, tmp_path):
    steps.check(trainer, tmp_path / "1", batch=3)
    launch(3, trainer, "2", tmp_path / "3", tmp_path / "1", program="global_batch_jobs.py")
    steps.check(trainer, tmp_path / "back", batch=4, earlier=tmp_path / "3")


def test_lightning_applies_the_share_under_manual_optimization(tmp_path):
    expected, count = steps.plain(steps.BySample, sized=True)
    steps.with_lightning(model := steps.BySample(), steps.loader(3), count, tmp_path, manual=True)
    assert (model.weight - expected).abs().max() < 1e-12


@pytest.mark.parametrize(
    ("train", "option", "checkpoint"),
    [
        (steps.with_lightning, "accumulate_grad_batches", "1"),
        (steps.with_transformers, "gradient_accumulation_steps", "checkpoint-1"),
    ],
    ids=["lightning", "transformers"],
)
def test_what_conflicts_with_a_global_batch_is_refused(train, option, checkpoint, tmp_path):
    def run(data, start=None, **options):
        return train(steps.BySample(), data, 9, tmp_path, start, **options)

    with pytest.raises(ValueError, match=f"{option}=2 conflicts with global_batch=10, which is 4 batches"):
        run(steps.loader(3), **{option: 2})
    with pytest.raises(ad.Error, match="equally many batches"):
        run(steps.loader(3, rank=0, world_size=2, uneven="allow"))
    assert run(steps.loader(3), **{option: 4}) == 9
    with pytest.raises(ad.StateError, match="made with global_batch=10"):
        run(steps.loader(3, global_batch=5), tmp_path / checkpoint)
    next(iter(within := steps.loader(3)))
    with pytest.raises(ad.StateError, match="within a step"):
        run(within)


def test_lightning_may_not_end_an_epoch_within_a_step(tmp_path):
    with pytest.raises(ValueError, match="after 9 batches, within a step of 4"):
        steps.with_lightning(steps.BySample(), steps.loader(3), 9, tmp_path, limit_train_batches=9)
