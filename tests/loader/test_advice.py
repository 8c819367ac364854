"""What a loader says of a weak shuffle, and of a rank that reads more than its share."""

import gzip
import io
import json
import random
import tarfile
import warnings
from statistics import mean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncdata as ad
from asyncdata.cli import main

slow = pytest.mark.slow


def write_numbers(folder, files, records, extension="jsonl"):
    """Lines of eight bytes, so that an origin tells a record's number."""
    data = b"".join(b"%d\n" % (1_000_000 + n) for n in range(records))
    for n in range(files):
        (folder / f"{n:03}.{extension}").write_bytes(gzip.compress(data) if "gz" in extension else data)
    return folder


def stats_after(pipeline, **options):
    with ad.Loader(pipeline, **options) as loader:
        list(loader)
    return loader.stats()


@pytest.mark.parametrize(
    ("files", "records", "extension", "shuffle_files", "buffer", "options"),
    [
        (40, 500, "jsonl", True, 1000, {}),
        (2, 3000, "jsonl", False, 0, {}),
        (2, 20_000, "jsonl.gz", True, 100, {"rank": 3, "world_size": 16}),
        pytest.param(40, 500, "jsonl", True, 0, {}, marks=slow),
        pytest.param(600, 40, "jsonl", True, 2000, {}, marks=slow),
        pytest.param(1, 60_000, "jsonl", False, 5000, {}, marks=slow),
        pytest.param(100, 1000, "jsonl.gz", True, 5000, {"rank": 5, "world_size": 64}, marks=slow),
        pytest.param(40, 1000, "jsonl", True, 500, {"workers": 2, "lanes": 2}, marks=slow),
        pytest.param(80, 500, "jsonl", True, 200, {"global_batch": 256, "lanes": 4}, marks=slow),
    ],
)
def test_places_are_those_that_origins_show(
    tmp_path, files, records, extension, shuffle_files, buffer, options
):
    source = ad.read(write_numbers(tmp_path, files, records, extension), shuffle_files=shuffle_files)
    pipeline = source | ad.shuffle(buffer) | ad.batch(256)
    with ad.Loader(pipeline, origins=True, **options) as loader:
        truth = [
            len({(url, byte // 8 // 256) for [(url, byte)] in loader.origins})
            for b in loader
            if len(b) == 256
        ]
    assert stats_after(pipeline, **options).places == pytest.approx(mean(truth), rel=0.25, abs=1)


@slow
@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: ad.mix([a, b], [0.8, 0.2], until="first_exhausted"),
        ad.concat,
        lambda a, b: a | ad.filter(lambda n: n % 3 == 0),
    ],
)
def test_places_follow_through_other_stages(tmp_path, combine):
    write_numbers(tmp_path, 16, 2000), write_numbers(tmp_path, 8, 3000, "jsonl.gz")
    sources = (ad.read(tmp_path / pattern, shuffle_files=True) for pattern in ("*.jsonl", "*.gz"))
    with ad.Loader(combine(*sources) | ad.shuffle(500) | ad.batch(256), origins=True) as loader:
        truth = [len({(url, byte // 8 // 256) for [(url, byte)] in loader.origins}) for _ in loader]
    assert loader.stats().places == pytest.approx(mean(truth), rel=0.25)


def test_a_weak_shuffle_gets_advice_that_fits(tmp_path):
    window = ad.shuffle(100) | ad.batch(256)
    stats = stats_after(ad.read(write_numbers(tmp_path, 4, 1000), shuffle_files=True) | window)
    assert all(way in stats.shuffle_advice for way in ("read(shuffle=True)", "larger shuffle", "Records"))
    assert f"about {stats.places} separate places" in repr(stats)
    assert stats.shuffle_advice in repr(stats)
    compressed = ad.read(write_numbers(tmp_path, 4, 1000, "jsonl.gz") / "*.gz", shuffle_files=True)
    assert "Records" not in stats_after(compressed | window).shuffle_advice
    assert "shuffle=True to items" in stats_after(ad.items(range(5000)) | window).shuffle_advice


def test_no_shuffle_and_a_full_one_get_only_the_figure(tmp_path):
    source = ad.read(write_numbers(tmp_path, 2, 1000))
    assert ad.Loader(source).stats().places is None
    plain = stats_after(source | ad.batch(100))
    assert (plain.places, plain.shuffle_advice) == (1, None)
    assert stats_after(source | ad.shuffle(2000) | ad.batch(100)).shuffle_advice is None
    for options in ({}, {"global_batch": 100, "lanes": 2}):
        full = stats_after(ad.items(range(5000), shuffle=True) | ad.shuffle(9) | ad.batch(100), **options)
        assert (full.places, full.shuffle_advice) == (100, None)


def test_shuffling_one_file_warns(tmp_path):
    with pytest.warns(UserWarning, match="does nothing. Pass shuffle=True"):
        stats_after(ad.read(write_numbers(tmp_path, 1, 5), shuffle_files=True))


def write_eight(folder, kind, size=1000, group=None):
    rng = random.Random(0)
    texts = [rng.randbytes(size // 2).hex() for _ in range(256)]
    data = io.BytesIO()
    if kind == "parquet":
        pq.write_table(pa.table({"text": texts}), data, row_group_size=group)
    elif kind == "tar":
        with tarfile.open(fileobj=data, mode="w") as tar:
            for n, text in enumerate(texts):
                (member := tarfile.TarInfo(f"{n}.txt")).size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
    else:
        lines = "\n".join(texts).encode()
        data.write(gzip.compress(lines, 1) if kind == "txt.gz" else lines)
    for n in range(8):
        (folder / f"{n}.{kind}").write_bytes(data.getvalue())
    return folder


def two_epochs(pipeline, **options):
    loader = ad.Loader(pipeline, rank=5, **options)
    with warnings.catch_warnings(record=True, action="always") as said, loader:
        list(loader), list(loader)
    return loader.stats(), [str(each.message) for each in said if "share" in str(each.message)]


@pytest.mark.parametrize(
    ("kind", "way_out", "options"),
    [
        ("tar", "shuffle=True", {}),
        ("txt.gz", "do not compress", {}),
        ("parquet", "row groups", {}),
        pytest.param("tar", "shuffle=True", {"workers": 1}, marks=slow),
        pytest.param("tar", "shuffle=True", {"global_batch": 512, "lanes": 512}, marks=slow),
    ],
)
def test_reading_far_more_than_a_share_warns_once(tmp_path, kind, way_out, options):
    stats, [said] = two_epochs(ad.read(write_eight(tmp_path, kind)) | ad.batch(2), world_size=512, **options)
    assert stats.read_factor == pytest.approx(64, rel=0.05)
    assert f"{stats.read_factor:.0f} times its share" in said
    assert way_out in said
    assert said.endswith(stats.read_advice[0])
    assert stats.read_advice[0] in repr(stats)


@pytest.mark.parametrize(
    ("kind", "size", "world_size"),
    [("txt", 1000, 512), ("parquet", 1000, 512), ("tar", 1000, 16), ("txt.gz", 4, 512)],
)
def test_a_small_factor_or_few_bytes_get_no_warning(tmp_path, kind, size, world_size):
    stats, said = two_epochs(ad.read(write_eight(tmp_path, kind, size, group=2)), world_size=world_size)
    assert (said, stats.read_advice) == ([], ())


def test_check_tells_of_both(tmp_path, capsys):
    assert main(["check", str(write_eight(tmp_path, "tar")), "--json", "--buffer=50"]) == 0
    one, many, _ = map(json.loads, capsys.readouterr().out.splitlines())
    assert (one["ranks"], one["places"], one["read_advice"]) == (1, 8, [])
    assert "read(shuffle=True)" in one["shuffle_advice"]
    assert (many["ranks"], round(many["read_factor"])) == (512, 64)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_the_figures_are_right_with_blocks(tmp_path, kind):
    size = next(write_eight(tmp_path, kind, group=4).iterdir()).stat().st_size
    source = ad.read(tmp_path, shuffle=True, block_size=size // 64)

    def block(url, place):
        """A tar's sample is in the block where the one before it begins, 1,536 bytes earlier."""
        return url, place // 4 if kind == "parquet" else max(0, place - 1536) * 64 // size

    for buffer, is_weak in (20, True), (400, False):
        pipeline = source | ad.shuffle(buffer) | ad.batch(256)
        with ad.Loader(pipeline, origins=True) as loader:
            truth = [len({block(*origin) for [origin] in loader.origins}) for _ in loader]
        stats = loader.stats()
        assert stats.places == pytest.approx(mean(truth), rel=0.25)
        assert ("smaller block_size" in (stats.shuffle_advice or "")) == is_weak
        assert "use read(shuffle=True)" not in (stats.shuffle_advice or "")
    stats, said = two_epochs(source, world_size=64)
    assert (stats.read_factor, stats.read_advice, said) == (pytest.approx(1, rel=0.1), (), [])


def test_ranks_that_share_row_groups_are_told_so_with_blocks(tmp_path):
    stats, [said] = two_epochs(ad.read(write_eight(tmp_path, "parquet"), shuffle=True), world_size=512)
    assert stats.read_factor == pytest.approx(64, rel=0.05)
    assert "row groups" in said
