"""A user's first trial, in one process with `datasets` and transformers. The nox session `beside` runs it."""

import datasets
import pytest
import torch
import transformers
from trainer_jobs import Model

import asyncdata as ad
from asyncdata.integrations.transformers import Trainer


@pytest.mark.parametrize("store", ["local", "s3-obstore", "s3-fsspec"], indirect=True)
def test_training_resumes_on_what_datasets_wrote(store, tmp_path):
    datasets.Dataset.from_dict({"n": range(12)}).to_parquet(tmp_path / "rows.parquet")
    store.put("rows.parquet", (tmp_path / "rows.parquet").read_bytes())
    pipeline = (
        ad.read(store.url("rows.parquet"), **store.options)
        | ad.shuffle(4)
        | ad.map(lambda row: {"x": torch.tensor([float(row["n"])])})
        | ad.batch(2)
        | ad.collate()
    )
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=6, save_steps=2, use_cpu=True, report_to=[]
    )

    def trained(checkpoint):
        with ad.Loader(pipeline) as loader:
            Trainer(model := Model(), arguments, train_dataset=loader).train(checkpoint)
        return model.seen

    whole = trained(None)
    assert sorted(n for batch in whole for n in batch) == list(range(12))
    assert trained(str(tmp_path / "checkpoint-2")) == whole[2:]
