"""Running a write again with other ranks, seeds or input."""

import pytest
from write_harness import failing_at, read, rows, seen

import asyncdata as ad


def share(rank, size, function=dict, tag="new", **options):
    source = ad.items(rows(12, tag), shuffle=True) | ad.map(function)
    return ad.Loader(source, rank=rank, world_size=size, **options)


@pytest.fixture
def ranks(monkeypatch):
    def each(size):
        for rank in range(size):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(size))
            yield rank
        monkeypatch.delenv("RANK")
        monkeypatch.delenv("WORLD_SIZE")

    return each


def test_a_generator_takes_the_rank_of_its_process(tmp_path, ranks):
    url = tmp_path / "{rank}-{}.jsonl"
    with pytest.raises(ValueError, match="RANK and WORLD_SIZE"):
        ad.write(rows(1), url)
    for size in 3, 1:
        for rank in ranks(size):
            ad.write((row for row in share(rank, size)), url, overwrite=True)
        assert read(tmp_path) == rows(12)
    for _ in ranks(2):
        with pytest.raises(ValueError, match="Loader"):
            ad.write(ad.items(rows(2)), url, overwrite=True)


def test_one_rank_may_write_alone_in_jobs_of_any_size(tmp_path, ranks):
    for size in 4, 4, 2:
        next(ranks(size))
        ad.write(rows(size), tmp_path / "fold0-{}.jsonl", overwrite=True)
    assert read(tmp_path) == rows(2)


def test_a_rewrite_in_place_takes_new_input_once(tmp_path):
    url = tmp_path / "all/{}.jsonl"
    ad.write(rows(2), url)
    for day in 1, 2:
        ad.write(rows(6)[2 * day : 2 * day + 2], tmp_path / f"day{day}/0.jsonl")
        for _ in range(2):
            ad.write(ad.read([tmp_path / "all", tmp_path / f"day{day}"]), url, overwrite=True, resume=True)
            assert read(tmp_path / "all") == rows(2 + 2 * day)


@pytest.mark.parametrize(("seed", "epoch"), [(1, 0), (0, 1)])
def test_shares_of_other_shuffles_are_not_joined(tmp_path, seed, epoch):
    ad.write(share(0, 2), url := tmp_path / "{rank}-{}.jsonl", resume=True)
    (loader := share(1, 2, seed=seed)).set_epoch(epoch)
    with pytest.raises(ad.StateError, match="seed or epoch"):
        ad.write(loader, url, resume=True)


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_fresh_start_takes_no_share_of_the_failed_attempt(tmp_path, overwrite):
    url = tmp_path / "{rank}-{}.jsonl"
    for rank in 0, 2:
        ad.write(share(rank, 3, lambda row: {**row, "tag": "stale"}), url, overwrite=overwrite)
    with pytest.raises(KeyError):
        ad.write(share(1, 3, lambda row: row["absent"]), url, overwrite=overwrite)
    for rank in 1, 0, 2:
        assert seen(tmp_path) in (None, "unfinished")
        ad.write(share(rank, 3), url, overwrite=True)
    assert read(tmp_path) == rows(12)


@pytest.mark.parametrize(
    ("name", "size", "case"),
    [
        ("t-{r}-v1", 2, "records"),
        ("t-{r}-v1", 2, "none"),
        ("t-{r}-of-{w}", 2, "records"),
        ("r{r}/t-v1", 2, "records"),
        ("t-{r:03}", 1, "none"),
        ("t-{r:03}", 2, "generator"),
    ],
)
def test_own_names_on_fewer_ranks_are_refused(tmp_path, ranks, name, size, case):
    def write(rank, size):
        source = iter(share(rank, size)) if case == "generator" else share(rank, size)
        ad.write(source, tmp_path / (name.format(r=rank, w=size) + "-{:05}.jsonl"), overwrite=True)

    for rank in ranks(3):
        write(rank, 3)
    for path in tmp_path.glob(".*") if case == "none" else ():
        path.unlink()
    for rank in ranks(size):
        with pytest.raises(FileExistsError, match=f"more than {size} ranks") as caught:
            write(rank, size)
        assert case != "none" or "delete" not in str(caught.value).lower()
    assert read(tmp_path) == rows(12)


def test_other_numbers_in_a_name_are_not_taken_for_the_rank(tmp_path):
    for fold in 2, 1, 0, 1, 0:
        for rank in range(2):
            ad.write(share(rank, 2), tmp_path / f"t-{rank}-{{}}-fold{fold}.jsonl", overwrite=True)
    assert len(read(tmp_path)) == 36


def test_a_source_that_takes_in_the_new_shards_is_told_the_way_out(tmp_path):
    def write(source, function):
        return ad.write(
            ad.read(source) | ad.map(function), tmp_path / "out-{}.jsonl", max_count=2, resume=True
        )

    ad.write(rows(6), tmp_path / "in.jsonl")
    with pytest.raises(KeyError):
        write(tmp_path, failing_at(5))
    with pytest.raises(ad.StorageError, match="a glob that leave those out"):
        write(tmp_path, dict)
    assert read(write(tmp_path / "in*", dict)) == rows(6)
