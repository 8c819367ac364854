"""Ranks of a process group that still cannot compare their versions of a Delta table."""

import gc
import pickle
import traceback

import pyarrow as pa
import pytest
import torch.distributed as dist
from deltalake import write_deltalake
from group_jobs import PlainGroup, ThreadJob
from torch.utils.data import DataLoader

import asyncdata as ad

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
REFUSAL = r"cannot compare.*version=1"


@pytest.fixture(params=["dataset", "records"])
def rows(request, tmp_path):
    """Makes a pipeline of a table at version 1, whose ids are those below 12."""
    for ids in range(6), range(6, 12):
        write_deltalake(path := tmp_path / "table", pa.table({"id": ids}), mode="append")
    if request.param == "dataset":
        return lambda **version: ad.dataset(path, **version)
    return lambda **version: ad.items(ad.Records(path, **version))


@pytest.fixture
def subgroups(monkeypatch):
    """Each group is then a part of a job of four."""
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 4)
    monkeypatch.setattr(dist, "get_rank", lambda: 0)


def ids(*shares):
    return sorted(row["id"] for share in shares for row in share)


def test_ranks_that_write_must_name_a_version(rows, tmp_path):
    def work(member):
        url = tmp_path / "out" / "{rank}-{}.jsonl"
        with member.loader(rows(), uneven="allow") as loader, pytest.raises(ad.Error, match=REFUSAL):
            ad.write(loader, url)
        member.meet()
        with member.loader(rows(version=1)) as loader:
            ad.write(loader, url, overwrite=True)

    ThreadJob().run(2, work)
    assert ids(ad.read(tmp_path / "out")) == list(range(12))


@pytest.mark.parametrize("size", [1, 2])
def test_a_subgroup_must_name_a_version(rows, subgroups, size):
    def work(member):
        with member.loader(rows(), uneven="allow") as loader, pytest.raises(ad.Error, match=REFUSAL):
            list(loader)
        with member.loader(rows(version=1), uneven="allow") as loader:
            return list(loader)

    assert ids(*ThreadJob().run(size, work)) == list(range(12))


@pytest.mark.parametrize(("workers", "is_pickled"), [(1, False), (2, True)])
def test_so_must_the_dataloader_of_a_subgroup_of_one(rows, subgroups, workers, is_pickled):
    gc.collect()  # A fork aborts if it collects the store of an earlier test.

    def read(**version):
        data = ad.as_dataset(rows(**version), group=PlainGroup(None, 0, 1))
        data = pickle.loads(pickle.dumps(data)) if is_pickled else data
        return ids(DataLoader(data, batch_size=None, num_workers=workers, multiprocessing_context="fork"))

    with pytest.raises(ad.Error, match=REFUSAL) as caught:
        read()
    traceback.clear_frames(caught.tb)  # They hold the iterator, whose workers stop when it goes.
    assert read(version=1) == list(range(12))
