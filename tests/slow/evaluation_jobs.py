"""Evaluates uneven data with real trainers, on however many ranks it is launched with."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed

import asyncdata as ad

SAMPLES = {
    "short last batches": list(range(1, 23)),
    "fewer than ranks": [1, 2],
    "filtered": [n for n in range(1, 41) if n % 3 == 1 or n in (2, 5)],
}
"""On three ranks, the last two leave one without a batch, with a known length and without."""
UNEVEN = [None, "repeat", "stop", "allow"]


def row(n):
    return {"x": torch.tensor([float(n)]), "labels": torch.tensor(n)}


def loader(name, **options):
    kept = SAMPLES[name]
    source = ad.items(range(1, 41)) | ad.filter(kept.__contains__) if name == "filtered" else ad.items(kept)
    return ad.Loader(source | ad.map(row) | ad.batch(3) | ad.collate(), **options)


def mean(name):
    return pytest.approx(sum(SAMPLES[name]) / len(SAMPLES[name]))


def of_all_ranks(values):
    parts = [None] * distributed.get_world_size()
    distributed.all_gather_object(parts, values)
    return sorted(value for part in parts for value in part)


def with_lightning(folder):
    import lightning
    import torchmetrics

    from asyncdata.integrations.lightning import LightningEvalLoader, LightningLoader

    class Module(lightning.LightningModule):
        def __init__(self, data):
            super().__init__()
            self.linear, self.data, self.seen, self.passes = torch.nn.Linear(1, 1), data, [], []
            self.register_buffer("buffer", torch.zeros(1))  # DDP broadcasts it in a forward pass.
            self.sums = torchmetrics.MetricCollection({name: torchmetrics.SumMetric() for name in "ab"})
            self.all = torchmetrics.CatMetric()

        def training_step(self, batch):
            return self.linear(batch["x"]).mean()

        def validation_step(self, batch, index, dataloader_idx=0):
            x = batch["x"].flatten()
            self.log("mean", x.mean(), batch_size=len(x), sync_dist=True)
            self.log("count", float(len(x)), reduce_fx="sum", sync_dist=True)
            self.log("each", x.mean(), batch_size=len(x), sync_dist=True, on_step=True)
            self.sums.update(x)
            self.all.update(x)
            self.seen += [] if self.data.repeated else x.tolist()

        def on_validation_batch_end(self, outputs, batch, index, dataloader_idx=0):
            self.log("late", batch["x"].mean(), batch_size=len(batch["x"]), sync_dist=True)

        def on_validation_epoch_end(self):
            sums = [each.item() for each in self.sums.compute().values()]
            found = of_all_ranks(self.seen), sorted(self.all.compute().tolist()), sums
            self.passes += [] if self.trainer.sanity_checking else [found]
            self.seen = []
            self.sums.reset()
            self.all.reset()

        test_step = validation_step

        def predict_step(self, batch):
            return batch["labels"].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    size = distributed.get_world_size()

    def make_trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        ranks = {"accelerator": "cpu", "devices": size, "strategy": "ddp" if size > 1 else "auto"}
        return lightning.Trainer(max_epochs=2, default_root_dir=folder, **ranks, **quiet, **options)

    for name, samples in SAMPLES.items():
        for uneven in UNEVEN:
            data = LightningEvalLoader(loader(name, uneven=uneven))
            training = LightningLoader(loader("short last batches", uneven="repeat"))
            trainer, module = make_trainer(callbacks=[training]), Module(data)
            trainer.fit(module, training, data)
            assert module.passes == [(samples, samples, [sum(samples)] * 2)] * 2, (name, module.passes)
            logged = {key: value.item() for key, value in trainer.callback_metrics.items()}
            assert logged["mean"] == mean(name), (name, logged)
            assert logged["late"] == mean(name), (name, logged)
            assert logged["each_epoch"] == mean(name), (name, logged)
            assert logged["count"] == len(samples), (name, logged)
        assert of_all_ranks([n for batch in trainer.predict(module, data) or [] for n in batch]) == samples

    several = [LightningEvalLoader(loader(name)) for name in SAMPLES]
    results = make_trainer().test(Module(several[0]), several, verbose=False)
    for number, name in enumerate(SAMPLES):
        assert results[number][f"mean/dataloader_idx_{number}"] == mean(name), results

    module = Module(bare := loader("short last batches", uneven="allow"))
    module.validation_step = lambda batch, *_: module.seen.extend(batch["labels"].tolist())
    module.on_validation_epoch_end = lambda: None
    make_trainer().validate(module, bare, verbose=False)
    assert of_all_ranks(module.seen) == SAMPLES["short last batches"]
    if size > 1:
        with pytest.raises(ad.Error, match=r"leave samples out.*LightningEvalLoader"):
            make_trainer().validate(module, loader("filtered", uneven="stop"))
        if distributed.get_rank() == 2:
            with pytest.raises(ad.Error, match=r"count samples twice.*LightningEvalLoader"):
                make_trainer().validate(module, loader("fewer than ranks", uneven="repeat"))
        else:  # They have no repeated batch, so they stop where they would wait for the rank that has.
            module.validation_step = lambda batch, *_: 1 / 0
            with pytest.raises((ZeroDivisionError, ad.Error)):
                make_trainer().validate(module, loader("fewer than ranks", uneven="repeat"))


def with_transformers(folder):
    import transformers

    from asyncdata.integrations.transformers import Trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, x, labels, num_items_in_batch=None, **others):
            """As in a language model, the loss is over the Trainer's count, and the widths differ."""
            loss = (x + 0 * self.weight).sum() / num_items_in_batch
            return {"loss": loss, "logits": x.repeat(1, int(x[0]) % 4 + 1)}

    def make_trainer(data=None, arguments=None, **options):
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
        arguments = transformers.TrainingArguments(str(folder), **quiet, **arguments or {})
        return Trainer(Model(), arguments, eval_dataset=data, **options)

    def record(found, compute_result=None):
        assert found.predictions[:, 0].tolist() == found.label_ids.tolist()
        calls.append((sorted(found.label_ids.tolist()), compute_result))
        return {}

    for name, samples in SAMPLES.items():
        for options in [*({"uneven": uneven} for uneven in UNEVEN), {"world_size": 1}]:
            calls, arguments = [], {"eval_strategy": "epoch", "num_train_epochs": 2}
            training = loader("short last batches", uneven="repeat")
            trainer = make_trainer(
                loader(name, **options), arguments, train_dataset=training, compute_metrics=record
            )
            trainer.train()
            losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
            assert losses == [mean(name)] * 2, (name, options, losses)
            assert calls == [(samples, None)] * 2, (name, options, calls)
            assert trainer.args.average_tokens_across_devices

        output = make_trainer().predict(loader(name))
        assert sorted(output.predictions[:, 0]) == samples
        assert output.metrics["test_loss"] == mean(name)

        calls = []
        make_trainer(None, {"batch_eval_metrics": True}, compute_metrics=record).evaluate(loader(name))
        assert sorted(n for labels, _ in calls for n in labels) == samples
        assert [last for _, last in calls] == [False] * (len(calls) - 1) + [True]

    several = {name: loader(name) for name in SAMPLES}
    for metrics in (make_trainer(several).evaluate(), make_trainer().evaluate(several)):
        assert [metrics[f"eval_{name}_loss"] for name in SAMPLES] == [mean(name) for name in SAMPLES]

    trainer = make_trainer(loader("filtered"))
    assert trainer.evaluate()["eval_loss"] == mean("filtered")
    assert trainer.evaluate([row(n) for n in range(24)])["eval_loss"] == pytest.approx(11.5)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    distributed.init_process_group("gloo")
    globals()[f"with_{sys.argv[1]}"](Path(sys.argv[2]))
    distributed.barrier()
    distributed.destroy_process_group()
