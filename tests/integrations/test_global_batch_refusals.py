"""Where the steps of a `global_batch` could not be kept."""

import pytest
from torch.utils.data import DataLoader

import asyncdata as ad

PIPELINE = ad.items(range(9), shuffle=True) | ad.batch(2)


def test_a_dataloader_keeps_the_steps_only_without_workers():
    dataset = ad.as_dataset(PIPELINE, global_batch=3)
    assert list(DataLoader(dataset, batch_size=None)) == list(ad.Loader(PIPELINE, global_batch=3))
    with pytest.raises(ad.Error, match="mix up the steps of global_batch"):
        list(DataLoader(dataset, batch_size=None, num_workers=1))


def test_write_refuses_a_global_batch(tmp_path):
    loader = ad.Loader(ad.items([{"n": 1}]), global_batch=2, rank=1, world_size=2, uneven="repeat")
    with pytest.raises(ValueError, match="without global_batch"):
        ad.write(loader, tmp_path / "{rank}-{}.jsonl")
    assert not list(tmp_path.iterdir())
