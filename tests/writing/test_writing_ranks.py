"""Several ranks that write one data set."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from write_harness import failing_at, killed, read, rows, seen

import asyncdata as ad


def write(url, rank, size, source=None, **options):
    loader = ad.Loader(source or ad.items(rows(120)) | ad.map(dict), rank=rank, world_size=size)
    return ad.write(loader, url, **{"max_count": 25, **options})


def test_four_ranks_and_then_two(tmp_path):
    url = tmp_path / "train-{rank:03}-{:05}.jsonl"
    for rank in range(4):
        assert seen(tmp_path) == ("unfinished" if rank else None)
        urls = write(url, rank, 4, ad.items(rows(120, "old")))
    assert urls == [f"{tmp_path}/train-003-{n:05}.jsonl" for n in range(2)]
    with pytest.raises(FileExistsError, match="exists already"):
        write(url, 0, 2)
    for rank in range(2):
        assert read(tmp_path) == rows(120, "old")
        write(url, rank, 2, overwrite=True)
    assert read(tmp_path) == rows(120)
    ad.write(ad.read(tmp_path), url, overwrite=True)
    assert read(tmp_path) == rows(120) and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("recorded", [pytest.param(True, marks=pytest.mark.slow), False])
def test_names_of_each_ranks_own_never_mix_two_runs(tmp_path, recorded):
    urls = [f"{tmp_path}/train-{rank:03}-{{:05}}.jsonl" for rank in range(4)]
    for _, rank in itertools.product(range(2), range(4)):
        write(urls[rank], rank, 4, overwrite=True)
    for path in () if recorded else tmp_path.glob(".*"):
        path.unlink()
    for rank in range(2):
        with pytest.raises(FileExistsError, match=r"train-002-00000.*more than 2 ranks.*\{rank\}"):
            write(urls[rank], rank, 2, overwrite=True)
    assert read(tmp_path) == rows(120)
    for rank in range(2):
        write(tmp_path / "train-{rank:03}-{:05}.jsonl", rank, 2, overwrite=True)
    assert read(tmp_path) == rows(120)


def test_ranks_cannot_share_names_without_a_place_for_the_rank(tmp_path):
    write(tmp_path / "a/{}.jsonl", 0, 2, overwrite=True)
    with pytest.raises(FileExistsError, match=r"as rank 0 has.*\{rank\}"):
        write(tmp_path / "a/{}.jsonl", 1, 2, overwrite=True)
    ad.write(rows(120), tmp_path / "b/{}.jsonl")
    with pytest.raises(FileExistsError, match=r"with its share.*\{rank\}"):
        write(tmp_path / "b/{}.jsonl", 0, 2, overwrite=True)


def test_a_resume_needs_the_same_world_size(tmp_path):
    url = tmp_path / "{rank}-{}.jsonl"
    write(url, 0, 2, resume=True)
    with pytest.raises(KeyError):
        write(url, 1, 2, ad.items(rows(120)) | ad.map(failing_at(111)), resume=True)
    for rank in range(3):
        with pytest.raises(ad.StateError, match="on 2 ranks, not 3"):
            write(url, rank, 3, resume=True)
    assert seen(tmp_path) == "unfinished"
    for rank in 0, 1, 0, 1:
        assert len(write(url, rank, 2, resume=True)) == 3
    assert read(tmp_path) == rows(120)


def test_ranks_without_samples_and_ranks_with_other_data(tmp_path):
    for rank in range(3):
        write(tmp_path / "a/{rank}.jsonl", rank, 3, ad.items(rows(2)), max_count=None)
    assert read(tmp_path / "a") == rows(2)
    write(tmp_path / "b/{rank}-{}.jsonl", 0, 2, ad.items(rows(4)))
    with pytest.raises(ad.StateError, match="different data"):
        write(tmp_path / "b/{rank}-{}.jsonl", 1, 2, ad.items(rows(4, "other")))
    assert seen(tmp_path / "b") == "unfinished"


@pytest.mark.slow
@pytest.mark.parametrize("resume", [True, False])
def test_a_kill_at_each_step_of_a_rewrite_on_fewer_ranks(tmp_path, resume):
    for step in itertools.count():
        url = (folder := tmp_path / str(step)) / "{rank}-{}.jsonl"
        for rank in range(3):
            write(url, rank, 3, ad.items(rows(120, "old")))

        def job():
            source = ad.read(folder) | ad.map(lambda row: {**row, "tag": "new"})
            for rank in range(2):
                write(url, rank, 2, source, overwrite=True, resume=resume, max_count=40)  # noqa: B023

        if not killed(step, job):
            break
        assert seen(folder) in (rows(120, "old"), rows(120), "unfinished")
        job()
        assert read(folder) == rows(120)
    assert step > 20


@pytest.mark.parametrize("rounds", [1, pytest.param(15, marks=pytest.mark.slow)])
@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ranks_that_run_at_once(request, tmp_path, remote, rounds):
    bucket = remote and request.getfixturevalue("s3")
    folder, options = (bucket.url("set/"), bucket.options) if remote else (f"{tmp_path}/", {})
    with ThreadPoolExecutor(4) as pool:
        for run, size in enumerate([4, 2, 3] * (min(rounds, 2) if remote else rounds)):
            source, url = ad.items(rows(120, str(run))), folder + "{rank}-{}.jsonl"
            jobs = [
                pool.submit(write, url, r, size, source, overwrite=run > 0, **options) for r in range(size)
            ]
            urls = [url for job in jobs for url in job.result()]
            assert read(folder, **options) == read(urls, **options) == rows(120, str(run))
            assert len(list(ad.files(folder + ".*", **options))) == 1


@pytest.mark.slow
def test_a_process_group_writes_no_filler(tmp_path):
    program = """if True:
        import sys, torch.distributed as dist, asyncdata as ad
        folder, rank = sys.argv[1], int(sys.argv[2])
        dist.init_process_group("gloo", init_method=f"file://{folder}/.group", rank=rank, world_size=2)
        loader = ad.Loader(ad.items([{"n": n, "tag": "new"} for n in range(7)]), uneven="repeat")
        ad.write(loader, folder + "/{rank}-{}.jsonl", max_count=2, resume=True)
        assert sum(1 for _ in loader) == 4
        dist.destroy_process_group()
    """
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", program, tmp_path, r], env=environment) for r in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert read(tmp_path) == rows(7)
