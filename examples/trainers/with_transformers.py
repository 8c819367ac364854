"""Train with transformers' Trainer, then again from a checkpoint in the middle of the second epoch."""

import tempfile

from transformers import TrainingArguments

import asyncdata as ad
from asyncdata.integrations.transformers import Trainer
from points import PIPELINE, Line, compare


def train(folder: str, checkpoint: str | None) -> Line:
    arguments = TrainingArguments(folder, num_train_epochs=4, save_steps=11, learning_rate=0.3, report_to=[])
    Trainer(line := Line(), arguments, train_dataset=ad.Loader(PIPELINE)).train(checkpoint)
    return line


with tempfile.TemporaryDirectory() as folder:
    unbroken = train(folder, None)
    compare(train(folder, f"{folder}/checkpoint-11"), unbroken)
