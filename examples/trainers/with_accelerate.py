"""Train with accelerate, then again from a checkpoint in the middle of the second epoch."""

import tempfile

import torch
from accelerate import Accelerator

import asyncdata as ad
from points import PIPELINE, Line, compare


def train(folder: str, resume: bool) -> Line:
    accelerator, line = Accelerator(), Line()
    model, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), lr=0.3))
    loader = ad.Loader(PIPELINE, device=accelerator.device)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder)
    while loader.epoch < 4:
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if loader.step == 11:
                accelerator.save_state(folder)
    return line


with tempfile.TemporaryDirectory() as folder:
    unbroken = train(folder, resume=False)
    compare(train(folder, resume=True), unbroken)
