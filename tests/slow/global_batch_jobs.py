"""Trains with `global_batch`, on however many ranks it is launched with, and compares with a plain loop.

Each launch trains from the start, and then resumes from the checkpoints of the launch before.
"""

import sys
import warnings
from pathlib import Path

import torch
from torch import distributed

import asyncdata as ad
from asyncdata.integrations.evaluation import evaluation_pass

SIZE, SAMPLES, EPOCHS = 10, 23, 3
"""An epoch's last step has 3 samples, so some ranks have none."""


def sample(n):
    labels = torch.tensor([n % 3, n % 2 if n % 4 else -100, 1 if n % 5 else -100])
    return {"x": torch.tensor(n / 10, dtype=torch.float64), "labels": labels}


def loader(batch, sized=True, **options):
    source = ad.items(range(SAMPLES), shuffle=True)
    if not sized:
        source, options = source | ad.filter(lambda n: True), options | {"lanes": 4}
    options = {"global_batch": SIZE, "uneven": "repeat", "origins": True} | options
    return ad.Loader(source | ad.map(sample) | ad.batch(batch) | ad.collate(), **options)


class BySample(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))

    def losses(self, x, labels):
        return ((x[:, None] * self.weight).sin() - labels).square() * (labels != -100)

    def forward(self, x, labels):
        return {"loss": self.losses(x, labels).sum() / len(x)}


class ByToken(BySample):
    def forward(self, x, labels, num_items_in_batch, **others):
        return {"loss": self.losses(x, labels).sum() / num_items_in_batch}


def optimizers(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


def plain(kind, sized):
    """The weights, and the number of steps."""
    with loader(SIZE, sized, world_size=1) as data:
        steps = [batch for _ in range(EPOCHS) for batch in data]
    optimizer, schedule = optimizers(model := kind(), len(steps))
    for batch in steps:
        optimizer.zero_grad()
        (
            model.losses(**batch).sum() / (SIZE if kind is BySample else (batch["labels"] != -100).sum())
        ).backward()
        optimizer.step()
        schedule.step()
    return model.weight, len(steps)


def check_batch(adapter, x):
    """What the adapter tells is of this batch, though its loader has read on."""
    assert [index / 10 for [(_, index)] in adapter.origins] == x.tolist()
    assert adapter.share in (0, len(x) / SIZE)


def with_lightning(model, data, steps, folder, start=None, manual=False, **options):
    """It leaves a checkpoint after each batch, and so within steps."""
    import lightning

    from asyncdata.integrations.lightning import LightningLoader

    adapter, size = LightningLoader(data), distributed.get_world_size() if distributed.is_initialized() else 1

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            check_batch(adapter, batch["x"])
            loss = self.model(**batch)["loss"]
            if not manual:
                return loss
            self.manual_backward(loss)
            if adapter.step_done:
                self.optimizers().step()
                self.optimizers().zero_grad()
                self.lr_schedulers().step()
            return None

        def configure_optimizers(self):
            assert manual or self.trainer.estimated_stepping_batches in (steps, -1)
            optimizer, schedule = optimizers(self, steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def on_train_batch_end(self, *arguments):
            self.trainer.save_checkpoint(
                folder / f"{self.global_step}{'' if adapter.step_done else '-within'}"
            )

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(folder / f"{self.global_step}-end")

    module = Module()
    module.model, module.automatic_optimization = model, not manual
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy="ddp" if size > 1 else "auto",
        max_epochs=EPOCHS,
        callbacks=[adapter],
        **dict.fromkeys(quiet, False),
        **options,
    )
    trainer.fit(module, adapter, ckpt_path=start)
    return trainer.global_step


def with_transformers(model, data, steps, folder, start=None, **options):
    import transformers

    from asyncdata.integrations.transformers import Trainer

    class Checking(Trainer):
        def compute_loss(self, model, inputs, **others):
            check_batch(self, inputs["x"])
            return super().compute_loss(model, inputs, **others)

    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=steps, save_steps=1, max_grad_norm=0, **quiet, **options
    )
    trainer = Checking(model, arguments, train_dataset=data, optimizers=optimizers(model, steps))
    return trainer.train(start and str(start)).global_step


CASES = {
    "lightning": (with_lightning, [BySample], ["1", "1-within", "2-within", "3", "3-end", "4"]),
    "transformers": (
        with_transformers,
        [BySample, ByToken],
        ["checkpoint-2", "checkpoint-3", "checkpoint-4"],
    ),
}


def check(trainer, folder, batch, earlier=None):
    train, kinds, names = CASES[trainer]
    for kind in kinds:
        for sized in (True, False):
            case = f"{kind.__name__}-{sized}"
            expected, steps = plain(kind, sized)
            for name in [None, *(names if earlier else [])]:
                with loader(batch, sized) as data:
                    output = folder / (f"{case}-{name}" if name else case)
                    found = train(model := kind(), data, steps, output, name and earlier / case / name)
                assert found == steps, (case, name, found)
                assert (model.weight - expected).abs().max() < 1e-12, (case, name)


def check_evaluation(batch):
    for sized in (True, False):
        with loader(batch, sized, uneven=None) as data:
            mine = [x for each, repeated in evaluation_pass(data) if not repeated for x in each["x"].tolist()]
        distributed.all_gather_object(parts := [None] * distributed.get_world_size(), mine)
        assert sorted(x for part in parts for x in part) == [n / 10 for n in range(SAMPLES)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Older accelerate calls a rank's device "cpu:0", to which torch cannot load an optimizer's state.
    torch.serialization.register_package(
        99, lambda storage: None, lambda storage, device: storage if device.startswith("cpu:") else None
    )
    distributed.init_process_group("gloo")
    trainer, batch, folder, *earlier = sys.argv[1:]
    check(trainer, Path(folder), int(batch), *map(Path, earlier))
    check_evaluation(int(batch))
    distributed.barrier()
    distributed.destroy_process_group()
