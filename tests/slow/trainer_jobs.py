"""Runs real trainers unbroken, and stopped and resumed, on however many ranks it is launched with."""

import sys
import warnings
from pathlib import Path

import torch
from torch import distributed

import asyncdata as ad

STEPS = 9
"""Optimizer steps in all. An epoch has 5 batches, so with accumulation it ends on a short group."""


def loader(sized):
    size = distributed.get_world_size() if distributed.is_initialized() else 1
    source = ad.items(range(10 * size), shuffle=True) | ad.shuffle(3)
    rows = (source if sized else source | ad.filter(lambda n: True)) | ad.map(
        lambda n: {"x": torch.tensor([n / 10])}
    )
    return ad.Loader(rows | ad.batch(2) | ad.collate(), uneven="repeat")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, x):
        self.seen.append(x.flatten().tolist())
        return {"loss": ((x * self.weight).sin() - 0.3).square().mean()}


def with_lightning(folder, sized, accumulate, start, at_epoch_end=False):
    """Leave a checkpoint of every step. Return the number of batches before each, and the model."""
    import lightning

    from asyncdata.integrations.lightning import LightningEvalLoader, LightningLoader

    counts = {}

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            return self.model(**batch)

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # Reading it has Lightning set the data up early.
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

        def validation_step(self, batch, index):
            assert batch["x"].shape == (2, 1)

        def on_save_checkpoint(self, checkpoint):
            counts[self.global_step] = len(self.model.seen)

    module = Module()
    module.model = Model()
    when = {"save_on_train_epoch_end": True} if at_epoch_end else {"every_n_train_steps": 1}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, enable_version_counter=False, **when
    )
    data, size = LightningLoader(loader(sized)), distributed.get_world_size()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy="ddp" if size > 1 else "auto",
        max_epochs=3,
        accumulate_grad_batches=accumulate,
        callbacks=[data, saver],
        **quiet,
    )
    with loader(sized) as bare:
        validation = bare if accumulate == 1 else LightningEvalLoader(bare)
        trainer.fit(module, data, validation, ckpt_path=start and start[0] / f"step={start[1]}.ckpt")
    data.loader.close()
    return counts, module.model


def with_lightning_by_epoch(*arguments):
    return with_lightning(*arguments, at_epoch_end=True)


def with_transformers(folder, sized, accumulate, start):
    import transformers

    from asyncdata.integrations.transformers import Trainer

    counts, model = {}, Model()

    class Count(transformers.TrainerCallback):
        def on_save(self, args, state, control, **others):
            counts[state.global_step] = len(model.seen)

    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        save_steps=1,
        gradient_accumulation_steps=accumulate,
        learning_rate=0.1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    with loader(sized) as data:
        Trainer(model, arguments, train_dataset=data, callbacks=[Count()]).train(
            start and str(start[0] / f"checkpoint-{start[1]}")
        )
    return counts, model


def with_accelerate(folder, sized, accumulate, start):
    from accelerate import Accelerator

    accelerator, counts, plain = Accelerator(cpu=True), {}, Model()
    model, optimizer, data = accelerator.prepare(
        plain, torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9), loader(sized)
    )
    accelerator.register_for_checkpointing(data)
    if start:
        accelerator.load_state(start[0] / str(start[1]))
    while data.epoch < 3:
        for batch in data:
            accelerator.backward(model(**batch)["loss"])
            if data.step % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                accelerator.save_state(folder / str(data.step // accumulate))
                counts[data.step // accumulate] = len(plain.seen)
    data.close()
    return counts, plain


def check(train, folder, sized, accumulate):
    """Resume from every checkpoint, and again from the first checkpoint of that resumed run."""
    counts, whole = train(folder / "whole", sized, accumulate, None)
    assert len(whole.seen) >= STEPS
    for step in sorted(counts)[:-1][:6]:
        start = folder / "whole", step
        for turn in range(2):
            distributed.barrier()
            later, model = train(folder / f"{step}-{turn}", sized, accumulate, start)
            where = f"{train.__name__}, {sized=}, {accumulate=}, step {start[1]}"
            assert model.seen == whole.seen[counts[start[1]] :], f"{where}: {len(model.seen)} batches"
            assert torch.equal(model.weight, whole.weight), where
            start = folder / f"{step}-{turn}", min(each for each in later if each > start[1])
            if start[1] == max(counts):
                break


def checkpoint(folder, mode):
    """Two ranks save through torch.distributed.checkpoint, and three load."""
    import torch.distributed.checkpoint as dcp

    with ad.Loader(ad.items(range(60), shuffle=True) | ad.shuffle(4), uneven="repeat") as data:
        if mode == "load":
            dcp.load({"loader": data}, checkpoint_id=folder / "dcp")
        with (folder / f"{mode}-{distributed.get_rank()}.txt").open("w") as file:
            for n in data:
                print(*[n] * (not data.repeated), file=file)
                if mode == "save" and data.step == 7:
                    dcp.save({"loader": data}, checkpoint_id=folder / "dcp")
                    break


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Older accelerate calls a rank's device "cpu:0", to which torch cannot load an optimizer's state.
    torch.serialization.register_package(
        99, lambda storage: None, lambda storage, device: storage if device.startswith("cpu:") else None
    )
    distributed.init_process_group("gloo")
    job, folder = sys.argv[1], Path(sys.argv[2])
    if job in ("save", "load"):
        checkpoint(folder, job)
    else:
        for sized in (True, False):
            for accumulate in (1, 2):
                check(globals()[f"with_{job}"], folder / f"{sized}-{accumulate}", sized, accumulate)
    distributed.barrier()
    distributed.destroy_process_group()
