"""A repeated source with fewer records than the job has lanes."""

import gzip
import io
import json
import zipfile
from collections import Counter
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from mds_shards import numbered

import asyncdata as ad
from asyncdata.formats import format_for
from asyncdata.pipeline.node import Node
from asyncdata.sources.kept_records import BytesSource
from asyncdata.stages import repeat
from asyncdata.storage import Storage

slow = pytest.mark.slow


def lines(numbers):
    return "".join(json.dumps({"id": n, "tags": [n] * (n % 5)}) + "\n" for n in numbers).encode()


def write(path, numbers):
    rows = [{"id": n, "tags": [n] * (n % 5)} for n in numbers]
    kind = path.name.partition(".")[2]
    if kind == "jsonl.gz":
        path.write_bytes(gzip.compress(lines(numbers), mtime=0))
    elif kind == "jsonl":
        path.write_bytes(b"\xef\xbb\xbf" + lines(numbers).replace(b"[]}\n", b"[]}\r\n\n\n"))
    elif kind == "txt":
        path.write_bytes(("\n" + lines(numbers).decode().replace("[]}\n", "\n\n")).encode("utf-16"))
    elif kind == "mds":
        path.write_bytes(numbered(numbers))
    elif kind == "npy":
        np.save(path, np.array([[n] * 9 for n in numbers]))
    elif kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for n in numbers:
                archive.mkdir(f"{n}")
                archive.writestr(f"{n}/a.txt", "x" * n)
                archive.writestr(f"{n}/a.cls", str(n))
    elif kind == "tar":
        ad.write(({"__key__": str(n), "txt": "x" * n} for n in numbers), path)
    else:
        ad.write(rows, path)


def shards(folder, kind):
    for number, numbers in enumerate([range(7), range(7, 9), range(9, 20)]):
        write(folder / f"{number}.{kind}", numbers)
    return str(folder / f"*.{kind}")


@contextmanager
def opening_every_round():
    async def starting(self, number):
        return [number]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeat._Upcoming, "starting", starting)
        yield


def run(pipeline, world, count, state=None, **options):
    """Each sample, with its origins and the state after it."""
    with ad.Loader(pipeline, rank=1, world_size=world, seed=3, origins=True, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return [(repr(item), loader.origins, loader.state_dict()) for item in islice(loader, count)]


def check_unchanged(pipeline, world, count=30, same_states=True, **options):
    """Before a replay, a state also lists the rounds that have been read ahead, so states may differ."""
    with opening_every_round():
        expected = run(pipeline, world, count, **options)
    found, half = run(pipeline, world, count, **options), len(expected) // 2
    samples = [each[:2] for each in expected]
    assert samples
    assert [each[:2] for each in found] == samples
    assert found == expected or not same_states
    for saved in [found] if same_states else [found, expected]:
        resumed = run(pipeline, world, len(samples) - half - 1, saved[half][2], **options)
        assert [each[:2] for each in resumed] == samples[half + 1 :]


@pytest.fixture
def counts(monkeypatch):
    """How often sources have been opened, and stores have been read."""
    counts = Counter()

    def count(cls, method, name):
        original = getattr(cls, method)

        def counting(self, *args, **options):
            counts[name] += not getattr(self, "inputs", None)
            return original(self, *args, **options)

        monkeypatch.setattr(cls, method, counting)

    count(Node, "open_at", "openings")
    count(Storage, "_read", "requests")
    count(Storage, "_get", "requests")
    return counts


@pytest.mark.parametrize("world", [pytest.param(2, marks=slow), 47, pytest.param(301, marks=slow)])
@pytest.mark.parametrize("shuffle_files", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize(
    "kind",
    [
        "jsonl.gz",
        "jsonl",
        *(pytest.param(k, marks=slow) for k in ["txt", "npy", "mds", "zip", "tar", "parquet"]),
    ],
)
def test_files_keep_their_order_and_states(tmp_path, kind, shuffle_files, world):
    check_unchanged(ad.read(shards(tmp_path, kind), shuffle_files=shuffle_files) | ad.repeat(), world)


@pytest.mark.parametrize("world", [pytest.param(2, marks=slow), 47])
@pytest.mark.parametrize("block_size", [200, pytest.param(None, marks=slow)])
@pytest.mark.parametrize(
    "kind",
    [
        "tar",
        *(
            pytest.param(k, marks=slow)
            for k in ["jsonl.gz", "jsonl", "npy", "mds", "zip", "parquet", "jsonl+gz"]
        ),
    ],
)
def test_shuffled_blocks_keep_their_order_and_states(tmp_path, counts, kind, block_size, world):
    shards(tmp_path, kind.partition("+")[0])
    if "+" in kind:
        write(tmp_path / "whole.jsonl.gz", range(20, 26))
    size = block_size and block_size * (10 if kind == "tar" else 1)
    pipeline = ad.read(tmp_path, shuffle=True, block_size=size) | ad.repeat()
    check_unchanged(pipeline, world, 20)
    counts.clear()
    run(pipeline, 8192, 40, prefetch=0)
    assert counts["openings"] < 50
    assert counts["requests"] < 50


@pytest.mark.parametrize("lanes", [2, 16])
def test_a_zip_of_many_blocks_gives_each_sample_in_each_round(tmp_path, lanes):
    write(path := tmp_path / "a.zip", range(60))
    pipeline = ad.read(path, shuffle=True) | ad.map(lambda sample: int(sample["cls"])) | ad.repeat(3)
    assert Counter(ad.Loader(pipeline, lanes=lanes)) == dict.fromkeys(range(60), 3)


@pytest.mark.parametrize("interleave", [1, 2, pytest.param(8, marks=slow)])
def test_a_share_of_several_files_is_interleaved_as_before(tmp_path, interleave):
    for number, size in enumerate([3, 0, 1, 5, 2, 1, 4, 2]):
        write(tmp_path / f"{number}.jsonl.gz", range(10 * number, 10 * number + size))
    (tmp_path / "9.jsonl").touch()
    check_unchanged(ad.read(tmp_path, shuffle_files=True, interleave=interleave) | ad.repeat(), 2, 40)


@pytest.mark.parametrize("kind", ["jsonl", "txt", "npy", "zip", "mds", pytest.param("parquet", marks=slow)])
def test_a_records_home_is_the_byte_whose_range_gives_it(tmp_path, kind):
    write(path := tmp_path / f"a.{kind}", range(12))
    source, format = BytesSource(str(path), path.read_bytes()), format_for(str(path), None)
    home_of = format.homes(source)
    records = [
        pair for found in format.records(source) for pair in zip(found.cursors, found.places(), strict=True)
    ]
    assert len(records) == 12
    for cursor, place in records:
        home = home_of(int(cursor), place)
        assert cursor in [each for found in format.between(source, home, home + 1) for each in found.cursors]


def fail_on_some(row):
    return 1 // (row["id"] % 7) and row


def parser(file):
    yield from io.TextIOWrapper(file)


@ad.stage
async def with_an_end(source):
    async for item in source:
        yield item
    yield "end"


SOURCES = {
    "items": lambda url: ad.items([{"id": n} for n in range(9)], shuffle=True),
    "skips": lambda url: ad.read(url) | ad.map(fail_on_some, on_error=ad.Skip(1)) | ad.shuffle(3),
    "fetch": lambda url: ad.files(url, shuffle=True) | ad.fetch(),
    "records": lambda url: ad.items(ad.Records(url, index=Path(url).parent / "index"), shuffle=True),
    "parser": lambda url: ad.read(url, parser),
    "filter": lambda url: ad.read(url, shuffle_files=True) | ad.filter(lambda row: row["id"] == 4),
    "pack": lambda url: ad.read(url) | ad.map(lambda row: [1, *row["tags"]]) | ad.pack(2),
    "take": lambda url: ad.read(url) | ad.take(3),
    "weights": lambda url: ad.items(range(5), weights=[1, 2, 3, 4, 5]),
    "concat": lambda url: ad.concat(ad.read(url), ad.items("abc")),
    "nested": lambda url: ad.read(url, shuffle_files=True) | ad.repeat(1),
    "stage": lambda url: ad.read(url) | with_an_end(),
}


@pytest.mark.parametrize(
    "name", [n if n in ("items", "skips") else pytest.param(n, marks=slow) for n in SOURCES]
)
@pytest.mark.parametrize("until", ["forever", pytest.param("all_exhausted", marks=slow)])
def test_mixtures_keep_their_order_and_states(tmp_path, name, until):
    sources = [ad.items(range(1000)), SOURCES[name](shards(tmp_path, "jsonl"))]
    check_unchanged(
        ad.mix(sources, [1, 2], until=until) | ad.shuffle(4), 29, same_states=False, uneven="allow"
    )


@slow
@pytest.mark.parametrize("options", [{"prefetch": 0}, {"steps_per_epoch": 50}, {"lanes": 58}, {"workers": 1}])
def test_the_loaders_options_change_nothing(tmp_path, options):
    source = ad.read(shards(tmp_path, "jsonl.gz"))
    check_unchanged(source if "steps_per_epoch" in options else source | ad.repeat(), 29, **options)


def test_a_finite_repeat_gives_each_record_once_a_round(tmp_path):
    pipeline = ad.read(shards(tmp_path, "jsonl.gz"), shuffle_files=True) | ad.repeat(5)
    with ad.Loader(pipeline, lanes=33) as loader:
        assert Counter(row["id"] for row in loader) == dict.fromkeys(range(20), 5)


@pytest.mark.parametrize("name", ["read", "items", "skips", "fetch", "records", "parser"])
def test_the_cost_does_not_grow_with_the_world(tmp_path, counts, name):
    source = SOURCES.get(name, ad.read)(shards(tmp_path, "jsonl" if name == "records" else "jsonl.gz"))
    pipeline = ad.mix([ad.items(range(10**9)), source], until="forever")
    with ad.Loader(pipeline, rank=5, world_size=8192, prefetch=0) as loader:
        assert len(list(islice(loader, 100))) == 100
    assert counts["openings"] < 100
    assert counts["requests"] < 50


def test_records_are_copies_and_functions_run_in_each_round(tmp_path):
    def mark(row):
        row["tags"].append("seen")
        return row

    source = ad.read(shards(tmp_path, "jsonl.gz"))
    for pipeline in source | ad.map(mark) | ad.repeat(), source | ad.repeat() | ad.map(mark):
        with ad.Loader(pipeline, rank=1, world_size=64) as loader:
            assert [row["tags"].count("seen") for row in list(islice(loader, 70))] == [1] * 70


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz"])
def test_damage_is_skipped_or_raised(tmp_path, kind):
    data = lines(range(5)) + b"{oops\n" + lines(range(5, 9))
    (path := tmp_path / f"a.{kind}").write_bytes(gzip.compress(data) if "gz" in kind else data)
    check_unchanged(ad.read(path, on_error=ad.Skip(1)) | ad.repeat(), 11, 20)
    with pytest.raises(ad.FormatError, match="byte"):
        run(ad.read(path) | ad.repeat(), 11, 20)


def test_records_that_outweigh_the_memory_are_parsed_again(tmp_path, counts):
    (path := tmp_path / "a.txt.gz").write_bytes(
        gzip.compress(b"".join(b"%d\n" % n + b"x" * 50_000 for n in range(9)))
    )
    with ad.Loader(ad.read(path) | ad.repeat(), rank=1, world_size=512, memory="1MiB") as loader:
        assert len(set(islice(loader, 20))) == 10
    assert 15 < counts["openings"] < 100


def test_an_empty_source_is_still_an_error(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b"\n")
    with pytest.raises(ad.Error, match="nothing to repeat"):
        run(ad.read(path) | ad.repeat(), 8192, 1)
