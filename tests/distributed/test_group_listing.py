"""One rank lists a bucket for all."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest
from group_jobs import ThreadJob
from test_group_threads import keys_of

import asyncdata as ad
from asyncdata.sources import group_listing
from asyncdata.storage import Storage


@pytest.fixture(scope="module")
def job():
    return ThreadJob()


@pytest.fixture
def listings(monkeypatch):
    made, original = [], Storage.list
    monkeypatch.setattr(Storage, "list", lambda self, urls: made.append(urls) or original(self, urls))
    return made


@pytest.fixture
def bucket(s3):
    for n in range(6):
        s3.put(f"a/{n}.txt", b"%d\n" % n)
    return s3


def loader_of(member, bucket, name="a/"):
    loader = ad.Loader(ad.read(bucket.url(name), **bucket.options), group=member.group, uneven="allow")
    member.meet()
    return loader


def test_one_rank_lists_in_pieces_and_leaves_no_key(job, bucket, listings, monkeypatch):
    monkeypatch.setattr(group_listing, "_PIECE", 8000)

    def work(member):
        with loader_of(member, bucket) as loader:
            return list(loader)

    assert job.run(3, work) == [["0", "1"], ["2", "3"], ["4", "5"]]
    assert len(listings) == 1 and not [key for key in keys_of(job.store) if "listing" in str(key)]


def test_a_rank_may_ask_alone_and_a_later_loader_sees_added_files(job, bucket):
    def work(member):
        source = ad.files(bucket.url("a/"), **bucket.options)
        with ad.Loader(source, group=member.group, uneven="allow") as early:
            if member.group.rank() == 0:
                assert len(early) == 2
                for n in range(6, 9):
                    bucket.put(f"a/{n}.txt", b"")
            member.meet()
            late = ad.Loader(source, group=member.group, uneven="allow")
            return len(late) if member.group.rank() else None

    assert job.run(3, work) == [None, 3, 3]


def test_the_listing_of_one_ranks_own_loader_serves_no_other_loader(job, bucket):
    def work(member):
        source = ad.files(bucket.url("a/"), **bucket.options)
        with ad.Loader(source, group=member.group, uneven="allow") as shared:
            member.meet()
            if member.group.rank() == 0:
                own = ad.Loader(source, group=member.group, uneven="allow")
                assert len(own) == 2
                for n in range(6, 9):
                    bucket.put(f"a/{n}.txt", b"")
            member.meet()
            found = len(shared) if member.group.rank() else None
            member.meet()
            return found

    assert job.run(3, work) == [None, 3, 3]


def test_other_urls_are_noticed(job, bucket):
    def work(member):
        name = "a/" if member.group.rank() else "a/[0-4].txt"
        with loader_of(member, bucket, name) as loader, pytest.raises(ad.Error, match="same files"):
            list(loader)

    job.run(3, work)


def test_the_listers_error_reaches_those_who_wait(job, bucket, monkeypatch):
    looked, swap, original = threading.Event(), group_listing._Slot._swap, Storage.list

    def noting(slot, store, expected, new):
        if expected == group_listing._ABSENT and new != expected:
            looked.set()
        return swap(slot, store, expected, new)

    async def slow(storage, urls):
        await asyncio.to_thread(looked.wait, 60)
        return await original(storage, urls)

    monkeypatch.setattr(group_listing._Slot, "_swap", noting)
    monkeypatch.setattr(Storage, "list", slow)

    def work(member):
        with loader_of(member, bucket, "b/") as loader, pytest.raises(ad.StorageError, match="no such file"):
            list(loader)

    job.run(3, work)
    assert looked.is_set()


def test_records_share_a_listing(job, bucket, listings, tmp_path):
    def work(member):
        records = ad.Records(bucket.url("a/"), index=tmp_path, **bucket.options)
        records._local.asker.group = lambda: member.group  # Threads have no default group.
        member.meet()
        rows = list(records)
        member.meet()
        return rows

    assert job.run(3, work) == [list("012345")] * 3 and len(listings) == 1


_RANK = """
import json, sys
import torch.distributed as dist
import asyncdata as ad
from asyncdata.storage import Storage

rank, meeting, url, options = json.loads(sys.argv[1])
listed, original = [], Storage.list
Storage.list = lambda self, urls: listed.append(urls) or original(self, urls)
dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
records = ad.Records(url, index="indexes", storage_options=options)
dist.barrier()
assert list(records) == list("012345")
dist.barrier()
dist.destroy_process_group()
print(len(listed))
"""


@pytest.mark.slow
def test_records_use_the_default_group(bucket, tmp_path):
    given = [f"file://{tmp_path}/meeting", bucket.url("a/"), bucket.storage_options]
    commands = [[sys.executable, "-c", _RANK, json.dumps([rank, *given])] for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for command in commands]
    assert sorted(int(rank.communicate()[0].split()[-1]) for rank in ranks) == [0, 1]
