"""`read(shuffle=True)` gives what `read` gives, in another order."""

import gzip
import io
import json
import random
import tarfile
import warnings
import zipfile
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncdata as ad
from asyncdata.cli import main
from asyncdata.order.blocks import BlockTable, LaneBlocks
from asyncdata.sources.kept_records import BytesSource
from asyncdata.storage import Storage
from asyncdata.testing import check_resume


def tar_bytes(members, format=tarfile.GNU_FORMAT, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, **options) as archive:
        for name, data, *fields in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            for field, value in (fields[0] if fields else {}).items():
                setattr(info, field, value)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def odd_tar(rng, prefix=""):
    """Long names, PAX headers, links, folders, many members, large ones and zeros."""
    members, files = [], []
    for number in range(rng.randint(1, 25)):
        key = rng.choice(["", "é" * 20, "d" * 95, "long/" * 40, "x" * 700]) + f"{prefix}{number}"
        for field in range(rng.choice([1, 1, 2, 3, 9])):
            name, size = f"{key}.f{field}", rng.choice([0, 1, 511, 512, 1024, 3000, 20_000])
            data = rng.choice([bytes(size), rng.randbytes(size), b"line\n" * (size // 5)])
            extra = rng.choice([{}, {}, {"mtime": 1.5}, {"pax_headers": {"comment": "c" * 2000}}])
            if files and rng.random() < 0.1:
                members.append((name, b"", {"type": tarfile.LNKTYPE, "linkname": rng.choice(files)}))
            else:
                members.append((name, data, extra))
                files.append(name)
            if rng.random() < 0.1:
                members.append(rng.choice([("folder", b"", {"type": tarfile.DIRTYPE}), (".hidden", b"x")]))
    if rng.random() < 0.5:
        return tar_bytes(members)
    return tar_bytes(members, tarfile.PAX_FORMAT, pax_headers=rng.choice([{}, {"comment": "global"}]))


@pytest.fixture
def by_ranges(monkeypatch):
    """Small local tars are read as large ones are."""
    monkeypatch.setattr("asyncdata.sources.blocks._SMALL_TARS", 0)


def with_origins(pipeline, **options):
    with ad.Loader(pipeline | ad.batch(64), origins=True, **options) as loader:
        return [
            (origin, repr(item.data if isinstance(item, ad.Blob) else item))
            for batch in loader
            for origin, item in zip(loader.origins, batch, strict=True)
        ]


@pytest.fixture
def requests(monkeypatch):
    """The ranges that are read, except those by which a state knows its files."""
    ranges, read = [], Storage.read

    def noting(self, file, start=0, end=None, *args, **options):
        ranges.append((start, file.size if end is None else end))
        return read(self, file, start, end, *args, **options)

    async def no_digest(self, ranges):
        return None

    monkeypatch.setattr(Storage, "read", noting)
    monkeypatch.setattr(Storage, "digest", no_digest)
    return ranges


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("seed", range(120))
def test_each_sample_of_any_tar_comes_once(tmp_path, seed):
    rng = random.Random(seed)
    (path := tmp_path / "a.tar").write_bytes(odd_tar(rng) + (odd_tar(rng, "b") if seed % 3 == 1 else b""))
    format = ad.Tar(group=seed % 4 != 3)
    blocks = ad.read(path, format, shuffle=True, block_size=rng.choice([700, 2048, 5000, 30_000, None]))
    found = with_origins(blocks, seed=seed, lanes=rng.choice([1, 3, 7]))
    assert sorted(found) == sorted(with_origins(ad.read(path, format)))


def write(folder, kind, count=300):
    rows = [{"n": n, "text": "x" * (n % 50), "tag": f"t{n % 7}"} for n in range(count)]
    path, table = folder / f"a.{kind}", pa.Table.from_pylist(rows)
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    if kind == "tar":
        path.write_bytes(tar_bytes((f"{n}.{field}", b"x" * n) for n in range(count) for field in "ab"))
    elif kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for n in range(2 * count):
                archive.writestr(f"{n // 2}.f{n % 2}", b"x" * (n % 90))
    elif kind == "parquet":
        pq.write_table(table, path, row_group_size=20)
    elif kind in ("arrow", "arrows"):
        table = table.set_column(2, "tag", table["tag"].dictionary_encode())
        with (pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, 20)
    elif kind.endswith("npy"):
        np.save(path, np.arange(count * 9).reshape(count, 9).copy(order="F" if "." in kind else "C"))
    elif kind == "csv":
        path.write_text("n,tag\n" + "".join(f'{n},"a\nb"\n' for n in range(count)))
    elif kind == "jsonl.gz":
        path.write_bytes(gzip.compress(lines.encode()))
    else:
        path.write_text(lines, "utf-16" if kind == "txt" else "utf-8")
    return path


ENTERED = ["tar", "zip", "parquet", "arrow", "arrows", "npy", "f.npy", "jsonl", "txt"]


@pytest.mark.quick_cases(9)
@pytest.mark.parametrize("kind", ENTERED)
@pytest.mark.parametrize(("size", "lanes"), [(5000, 7), (None, 1), (333, 3), ("1GiB", 4)])
def test_formats_are_shuffled_and_give_each_record_once(tmp_path, kind, size, lanes):
    path = write(tmp_path, kind)
    found = with_origins(ad.read(path, shuffle=True, block_size=size, interleave=1), lanes=lanes)
    plain = with_origins(ad.read(path))
    assert found != plain
    assert sorted(found) == sorted(plain)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", [*ENTERED, "csv", "jsonl.gz"])
def test_it_resumes_exactly(tmp_path, kind):
    path = write(tmp_path, kind, 12 if kind == "tar" else 60)
    check_resume(ad.read(path, shuffle=True, block_size=path.stat().st_size // 11) | ad.map(repr))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "csv", "tar", "arrow", "zip"])
def test_no_rank_is_left_empty_and_each_resumes(tmp_path, kind):
    path, found = write(tmp_path, kind), []
    pipeline = ad.read(path, shuffle=True) | ad.map(repr)
    for rank in range(20):
        options = {"rank": rank, "world_size": 20, "uneven": "allow"}
        with ad.Loader(pipeline, **options) as first, ad.Loader(pipeline, **options) as second:
            found.append(next(iter(first)))
            second.load_state_dict(first.state_dict(local=True))
            found += second
    assert Counter(found) == Counter(map(repr, ad.read(path)))


def test_files_with_and_without_blocks_make_one_order_for_each_epoch(tmp_path):
    paths = [write(tmp_path, kind) for kind in ("jsonl", "jsonl.gz", "parquet")]
    (empty := tmp_path / "empty.jsonl").touch()
    pipeline = ad.read([*paths, empty], shuffle=True) | ad.map(lambda row: row["n"]) | ad.batch(10)
    with ad.Loader(pipeline, global_batch=30, lanes=3) as loader:
        first, second = ([n for batch in loader for n in batch] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted([*range(300)] * 3)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", range(100))
def test_a_tar_within_a_tar_gives_the_right_samples_or_an_error(tmp_path, by_ranges, seed):
    rng = random.Random(seed)
    inner = tar_bytes((f"inner{n}.txt", b"i" * 600) for n in range(rng.choice([1, 2, 12])))
    members = [(f"{n // 2}.f{n % 2}", bytes(rng.choice([1, 9000]))) for n in range(8)]
    at = rng.randrange(8)
    members[at] = members[at][0], bytes(rng.choice([0, 100, 20_480])) + inner
    (path := tmp_path / "a.tar").write_bytes(tar_bytes(members))
    size = rng.choice([512, 1500, 4000, 9000, 20_000])
    try:
        found = list(ad.read(path, shuffle=True, block_size=size, on_error=ad.Skip()))
    except ad.FormatError as error:
        found = str(error)
    if isinstance(found, str):
        assert "shuffle_files=True" in found
    else:
        assert sorted(found, key=repr) == list(ad.read(path))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:30_720], "cut short"),
        (lambda data: data[:30_720].ljust(len(data), b"\0"), "partly written"),
        (lambda data: data[:30_720] + b"?" + data[30_721:], "no valid tar header"),
        (lambda data: b"<html>" + b"x" * len(data), "HTML page"),
    ],
)
def test_damage_to_a_tar_is_reported(tmp_path, by_ranges, spoil, message):
    data = tar_bytes((f"{n}.{field}", b"x") for n in range(40) for field in "ab")
    (path := tmp_path / "a.tar").write_bytes(spoil(data))
    with pytest.raises(ad.FormatError, match=message):
        list(ad.read(path, shuffle=True, block_size=5000))


def test_skip_loses_no_more_than_a_block_and_gives_no_half(tmp_path):
    data = tar_bytes((f"{n}.{field}", b"x") for n in range(40) for field in "ab")
    (path := tmp_path / "a.tar").write_bytes(data[:30_720] + b"?" + data[30_721:])
    found = list(ad.read(path, shuffle=True, block_size=5000, on_error=ad.Skip()))
    assert 35 <= len({sample["__key__"] for sample in found if len(sample) == 4}) == len(found) < 40


def test_halves_of_samples_in_different_blocks_are_refused(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar_bytes((f"{n}.{f}", b"x") for f in "ab" for n in range(40)))
    with pytest.raises(ad.FormatError, match="not neighbours"):
        list(ad.read(path, shuffle=True, block_size=5000))


def test_a_large_member_is_not_read_many_times(tmp_path, by_ranges, requests):
    members = [(f"{n}.{f}", bytes(size)) for n in range(4) for f, size in [("cls", 1), ("mp4", 1_000_000)]]
    (path := tmp_path / "a.tar").write_bytes(tar_bytes(members))
    assert len(list(ad.read(path, shuffle=True, block_size=50_000))) == 4
    assert sum(stop - start for start, stop in requests) < 2.4 * path.stat().st_size


@pytest.mark.parametrize(("kind", "most"), [("tar", 10), ("jsonl", 11), ("npy", 11), ("zip", 11)])
def test_a_block_costs_one_request(tmp_path, by_ranges, requests, kind, most):
    path = write(tmp_path, kind, 700)
    assert len(list(ad.read(path, shuffle=True, block_size=path.stat().st_size // 10))) == 700
    assert len(requests) <= most


def test_parquet_costs_one_footer_and_a_request_for_each_group(tmp_path, requests):
    assert len(list(ad.read(write(tmp_path, "parquet"), shuffle=True, block_size=200))) == 300
    assert len(requests) <= 15 + 2


@pytest.mark.slow
def test_workers_a_mixture_and_the_disk_cache_change_nothing(s3, tmp_path):
    for kind in "tar", "parquet":
        s3.put(f"a.{kind}", write(tmp_path, kind).read_bytes())

    def epoch(transfer=None, **options):
        sources = [
            ad.read(s3.url(f"a.{kind}"), shuffle=True, **s3.options | {"transfer": transfer})
            for kind in ("tar", "parquet")
        ]
        with ad.Loader(ad.concat(*sources) | ad.repeat(2), lanes=2, **options) as loader:
            return list(map(repr, loader))

    cache = ad.Transfer(cache_dir=tmp_path / "cache")
    first = epoch()
    assert set(Counter(first).values()) == {2}
    assert len(first) == 1200
    assert first == epoch(workers=2) == epoch(cache) == epoch(cache)


def test_files_that_are_added_join_in_the_next_epoch(tmp_path):
    write(tmp_path, "jsonl")
    pipeline = ad.read(tmp_path / "*.jsonl", shuffle=True) | ad.map(lambda row: row["n"])
    with ad.Loader(pipeline) as loader:
        found = [next(iter(loader))]
        state = loader.state_dict()
    (tmp_path / "b.jsonl").write_text('{"n": 300}\n')
    with ad.Loader(pipeline) as loader, warnings.catch_warnings(action="ignore"):
        loader.load_state_dict(state)
        assert sorted([*found, *loader]) == list(range(300))
        assert sorted(loader) == list(range(301))


def test_the_progress_bar_counts_bytes(tmp_path):
    path, output = write(tmp_path, "jsonl"), io.StringIO()
    with ad.Loader(ad.read(path, shuffle=True)) as loader:
        assert len(list(ad.progress(loader, file=output, bar_format="{n}/{total} "))) == 300
    assert output.getvalue().split()[-1] == f"{path.stat().st_size}/{path.stat().st_size}"


def test_a_rank_of_many_reads_little_more_than_its_share(tmp_path, requests):
    with (first := tmp_path / "0.tar").open("wb") as file:
        for number in range(2000):
            member = tarfile.TarInfo(f"{number // 2}.{['cls', 'jpg'][number % 2]}")
            member.size = 102_400 * (number % 2)
            file.write(member.tobuf())
            file.seek(member.size, 1)
        file.write(bytes(1024))
    for number in range(1, 8):
        (tmp_path / f"{number}.tar").hardlink_to(first)
    with ad.Loader(ad.read(tmp_path, shuffle=True), rank=5, world_size=512, uneven="allow") as loader:
        assert 12 <= len(list(loader)) <= 20
    assert sum(stop - start for start, stop in requests) < 1.5 * 8 * first.stat().st_size / 512


def test_a_lane_of_a_huge_table_needs_no_list_of_blocks():
    table = BlockTable(np.full(1000, 100_000 << 20), np.full(1000, 1 << 20))
    lane = LaneBlocks(table, 1, 8191, 8192)
    assert len(table) == 10**8
    assert len({lane[place].file for place in range(300)}) > 200


def test_the_order_is_frozen(tmp_path):
    """States hold places in it."""
    found = ad.read(write(tmp_path, "tar", 40), shuffle=True, interleave=2) | ad.map(
        lambda s: int(s["__key__"])
    )
    with ad.Loader(found, seed=1, lanes=3) as loader:
        assert (
            bytes(list(loader)).hex()
            == "190917210f271a0a1822101500131f051b16011120061c14021207230d0b1d0308240e0c1e042526"
        )


def test_a_state_knows_the_block_size(tmp_path):
    path = write(tmp_path, "jsonl")
    with ad.Loader(ad.read(path, shuffle=True, block_size="1KiB")) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with ad.Loader(ad.read(path, shuffle=True, block_size=1024)) as loader:
        loader.load_state_dict(state)
        assert len(list(loader)) == 299
    with ad.Loader(ad.read(path, shuffle=True)) as loader, pytest.raises(ad.StateError, match="block_size"):
        loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ad.read("a.tar", block_size=5), "Add shuffle=True"),
        (lambda: ad.read("a.tar", shuffle=True, block_size="big"), "256MiB"),
        (lambda: ad.read("a.tar", shuffle=True, shuffle_files=True), "both shuffle and shuffle_files"),
        (lambda: ad.read("a/", shuffle=True, watch=1), "both watch and shuffle,"),
        (lambda: ad.zip(ad.read("a.tar", shuffle=True), ad.read("b.tar", shuffle=True)), "by their places"),
        (lambda: ad.read("a.tar", shuffle=True) | ad.skip(5), "shuffled=True"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", ["tar", "zip", "jsonl", "npy", "txt"])
def test_a_small_file_in_a_bucket_is_fetched_once_if_it_fits(s3, tmp_path, requests, kind):
    s3.put(f"a.{kind}", (path := write(tmp_path, kind, 100)).read_bytes())
    size = path.stat().st_size

    def epoch(url, memory="1GiB", **options):
        requests.clear()
        blocks = ad.read(url, shuffle=True, block_size=size // 10, **options)
        found = with_origins(blocks, memory=memory)
        return [(place, item.replace(str(url), "")) for [(_, place)], item in found]

    local = epoch(path)
    assert epoch(s3.url(path.name), **s3.options) == local
    assert requests == [(0, size)]
    assert epoch(s3.url(path.name), 4 * size, **s3.options) == local
    assert len(requests) >= 10


def test_blocks_in_a_mixture_come_once_a_round_and_resume(tmp_path):
    tar, parquet = (
        ad.read(write(tmp_path, kind, 60), shuffle=True, block_size=size)
        for kind, size in [("tar", 20_000), ("parquet", 500)]
    )
    keys, numbers = tar | ad.map(lambda s: s["__key__"]), parquet | ad.map(lambda row: row["n"])
    mixed = ad.mix([keys, numbers], [1, 1], until="forever")
    with ad.Loader(mixed) as first, ad.Loader(mixed) as second:
        found = list(islice(first, 77))
        second.load_state_dict(first.state_dict())
        found += islice(second, 323)
    assert found == list(mixed | ad.take(400))
    for kind in str, int:
        own = [int(item) for item in found if isinstance(item, kind)]
        assert own[:60] != own[60:120]
        assert sorted(own[:60]) == sorted(own[60:120]) == list(range(60))


def test_a_table_numbers_the_blocks_of_many_files():
    sizes = np.random.default_rng(0).integers(-3, 3, 33_001)
    for block_sizes in np.array([1]), np.arange(len(sizes)) % 2:
        table, counts = BlockTable(sizes, block_sizes), sizes.clip(0) * block_sizes
        found = [(file, edges) for file, edges, _ in table.blocks(np.arange(len(table)))]
        assert found == [(file, (n, n + 1)) for file, count in enumerate(counts) for n in range(count)]
        assert table.whole.tolist() == np.flatnonzero(counts == 0).tolist()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kinds", [["parquet"], ["jsonl", "jsonl.gz", "parquet"], ["jsonl"], ["jsonl.gz"]])
def test_a_manifest_gives_the_same_order(tmp_path, kinds):
    for number in range(3):
        (folder := tmp_path / "data" / str(number)).mkdir(parents=True)
        write(folder, kinds[number % len(kinds)], 100 + 100 * number)
    assert main(["index", str(tmp_path / "data"), "--manifest", str(tmp_path / "list")]) == 0
    listed, saved = (with_origins(ad.read(tmp_path / name, shuffle=True)) for name in ("data", "list"))
    assert listed == saved


def given_by_each_rank(pipeline, ranks):
    """The keys that come before any error, and how many ranks refuse."""
    keys, refusals = [], 0
    for rank in range(ranks):
        with ad.Loader(pipeline, rank=rank, world_size=ranks, uneven="allow") as loader:
            try:
                for sample in loader:
                    keys.append(sample["__key__"])
            except ad.FormatError as error:
                refusals += "shuffle_files=True" in str(error)
    return keys, refusals


def inner_tar(count):
    return tar_bytes((f"inner{n}.txt", b"i" * 400) for n in range(count))


@pytest.mark.parametrize("case", ["middle", "last", "cut"])
@pytest.mark.parametrize("group", [True, False])
def test_no_block_gives_the_members_of_a_smaller_inner_tar(case, group):
    members = [(f"{n}.bin", b"x" * 9728) for n in range(100)]
    inner = inner_tar(18)[:15_360] + b"?" * 999 if case == "cut" else inner_tar(18)
    members[99:] = [("outer.tar", inner), *members[99:] * (case != "last")]
    source, refusals = BytesSource("a.tar", tar_bytes(members)), 0
    for border in range(99 * 10_240, source.size, 512):
        try:
            for chunk in ad.Tar(group=group).block(source, border, border + 40_960):
                assert not any("inner" in (item["__key__"] if group else item.url) for item in chunk.items)
        except ad.FormatError as error:
            refusals += "shuffle_files=True" in str(error)
    assert refusals > 20


@pytest.mark.parametrize(("place", "ranks"), [(0, 12), (50, 1)], ids=["at the head", "in small data"])
def test_no_rank_gives_the_members_of_a_larger_inner_tar(tmp_path, place, ranks):
    members = [(f"{n}.bin", b"x" * 9728) for n in range(100)]
    members.insert(place, ("outer.tar", inner_tar(300)))
    (path := tmp_path / "a.tar").write_bytes(tar_bytes(members))
    pipeline = ad.read(path, shuffle=True, block_size=40_960, on_error=ad.Skip())
    keys, refusals = given_by_each_rank(pipeline, ranks)
    assert refusals
    assert not [key for key in keys if key.startswith("inner")]


@pytest.mark.parametrize("parts", [1, 3])
def test_the_checks_for_inner_tars_cost_few_bytes(tmp_path, by_ranges, requests, parts):
    data = b"".join(tar_bytes((f"{part}-{n}.bin", bytes(3000)) for n in range(900)) for part in range(parts))
    (path := tmp_path / "a.tar").write_bytes(data)
    assert len(list(ad.read(path, shuffle=True, block_size=150_000))) == 900 * parts
    assert sum(stop - start for start, stop in requests) < 1.25 * len(data)
