"""Damage that several lanes meet is skipped, reported and counted once in the job."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncdata as ad


def write_lines(path, count, is_bad):
    lines = (b"{\n" if is_bad(n) else b"%d\n" % n for n in range(count))
    path.write_bytes(gzip.compress(b"".join(lines), 0, mtime=0))
    return path


def job(make, ranks, **options):
    """The items of all ranks, the errors that they reported, and the skips that they counted."""
    items, errors, skips = [], [], 0
    for rank in range(ranks):
        with ad.Loader(
            make(ad.Skip(callback=errors.append)), rank=rank, world_size=ranks, **options
        ) as loader:
            items += loader
        skips += sum(stage.skips for stage in loader.stats().stages)
    return items, list(map(str, errors)), skips


@pytest.mark.filterwarnings("ignore:.*times its share")
def test_few_bad_lines_do_not_stop_one_of_many_ranks(tmp_path):
    data = write_lines(tmp_path / "0.jsonl.gz", 55_000, lambda n: n % 500 == 7).read_bytes()
    for n in range(1, 8):
        (tmp_path / f"{n}.jsonl.gz").write_bytes(data)
    with ad.Loader(ad.read(tmp_path, on_error=ad.Skip()), rank=5, world_size=256) as loader:
        assert len(list(loader)) == pytest.approx(55_000 / 32, rel=0.01)
    assert loader.stats().stages[0].skips < 10


def test_each_bad_line_and_a_cut_are_reported_once(tmp_path):
    path = write_lines(tmp_path / "a.jsonl.gz", 400, lambda n: n % 50 < 3)
    path.write_bytes(path.read_bytes()[:-4])
    alone = job(lambda skip: ad.read(path, on_error=skip), 1)
    items, errors, skips = job(lambda skip: ad.read(path, on_error=skip), 5)
    assert (sorted(items), sorted(errors), skips) == (alone[0], sorted(alone[1]), 25)


def test_a_shared_row_group_is_reported_once(tmp_path):
    pq.write_table(pa.table({"n": range(100)}), path := tmp_path / "a.parquet", row_group_size=50)
    path.write_bytes(b"PAR1" + b"\xff" * 40 + path.read_bytes()[44:])
    items, errors, skips = job(lambda skip: ad.read(path, on_error=skip), 5)
    assert ([row["n"] for row in items], len(errors), skips) == (list(range(50, 100)), 1, 1)


@pytest.mark.filterwarnings("ignore:.*world sizes avoid that")
@pytest.mark.parametrize("options", [{"lanes": 2}, {"lanes": 4}, {"lanes": 2, "global_batch": 7}])
def test_ranks_that_share_a_lane_report_once(tmp_path, options):
    path = write_lines(tmp_path / "a.jsonl.gz", 100, lambda n: n % 10 == 3)
    items, errors, skips = job(lambda skip: ad.read(path, on_error=skip), 3, **options)
    assert (len(items), len(errors), len(set(errors)), skips) == (90, 10, 10, 10)


@pytest.mark.filterwarnings("ignore:.*counts over the whole job")
@pytest.mark.parametrize("stage", [ad.take(50), ad.skip(3)])
def test_an_unsplit_stage_reports_once(stage):
    def make(skip):
        skip = ad.Skip(callback=skip.callback, repeatable=True)
        return ad.items(["x" if n % 10 == 4 else n for n in range(56)]) | ad.map(int, on_error=skip) | stage

    _, errors, skips = job(make, 3)
    assert (len(errors), skips) == (6, 6)


@pytest.mark.parametrize(
    ("count", "is_bad", "on_error"),
    [
        (400, lambda n: n == 9, "raise"),
        (20, lambda n: True, ad.Skip()),
        (1200, lambda n: n % 2, ad.Skip()),
    ],
)
def test_every_rank_still_raises_where_it_should(tmp_path, count, is_bad, on_error):
    source = ad.read(write_lines(tmp_path / "a.jsonl.gz", count, is_bad), on_error=on_error)
    for rank in range(3):
        with ad.Loader(source, rank=rank, world_size=3) as loader, pytest.raises(ad.FormatError):
            list(loader)


def test_a_rank_without_a_sound_record_of_its_own_goes_on(tmp_path):
    path = write_lines(tmp_path / "a.jsonl.gz", 13, lambda n: n != 0)
    assert job(lambda skip: ad.read(path, on_error=skip), 3)[::2] == ([0], 12)


def test_a_released_state_goes_on_past_bad_lines(tmp_path):
    saved = json.loads((Path(__file__).parent / "saved_states/dealt-damage-1/state.json").read_text())
    source = ad.read(write_lines(tmp_path / "a.jsonl.gz", 100, lambda n: n % 10 < 2), on_error=ad.Skip())
    with ad.Loader(source, rank=1, world_size=3) as loader:
        loader.load_state_dict(saved["state"])
        assert list(loader) == saved["rest"]
