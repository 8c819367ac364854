"""Tar archives whose members could be dropped, halved or refused."""

import gzip
import random
import tarfile

import pytest
from format_harness import Memory, archive, clean, drain, entry, place, read, read_every_way, tar_model
from resuming import check_every_save_point

import asyncdata as ad
from asyncdata.cli import main
from asyncdata.formats import Gzipped

PAIRS = [f"{n}.{extension}" for n in range(50) for extension in ("cls", "jpg")]
ORDERS = {
    "as listed": random.Random(0).sample(PAIRS, 100),
    "by extension": PAIRS[1::2] + PAIRS[::2],
    "after a whole one": PAIRS[:2] + random.Random(1).sample(PAIRS[2:], 98),
}


def packed(names, size=1):
    return archive(*(entry(name, name.encode().ljust(size if "jpg" in name else 1)) for name in names))


@pytest.mark.parametrize("order", ORDERS)
def test_scattered_members_are_refused_before_any_half(order):
    outcome = read_every_way(ad.Tar(), packed(ORDERS[order], 100_000 if order == "by extension" else 1))
    assert outcome.items == tar_model(packed(PAIRS[:2]))[: order == "after a whole one"]
    assert all(words in outcome.error for words in ("not neighbours", "--sort=name", "Tar(strict=False)"))


@pytest.mark.parametrize("options", [{}, {"on_error": ad.Skip()}])
@pytest.mark.parametrize("rank", range(3))
def test_no_lane_gets_a_half(tmp_path, rank, options):
    (tmp_path / "a.tar").write_bytes(packed(ORDERS["as listed"]))
    loader = ad.Loader(ad.read(tmp_path, **options), rank=rank, world_size=3)
    with loader, pytest.raises(ad.FormatError, match="not neighbours"):
        next(iter(loader))


@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_among_scattered_members_is_refused_too(order):
    data = packed(ORDERS[order])
    halves = read(ad.Tar(strict=False), data)
    assert clean(halves) == tar_model(data)
    outcome = read(ad.Tar(), data, cursor=halves.cursors[40])
    assert (outcome.items, "not neighbours" in outcome.error) == ([], True)


def test_a_half_at_the_very_end_holds_back_the_others():
    outcome = read_every_way(ad.Tar(), packed(["0.jpg", "1.jpg", "0.cls"]))
    assert (outcome.items, "not neighbours" in outcome.error) == ([], True)


def test_optional_fields_and_repeated_keys_are_read():
    data = packed(["0.jpg", "1.cls", "1.jpg", "2.png", "0.jpg", "0.txt", "1.cls", "2.png"])
    assert clean(read_every_way(ad.Tar(), data)) == tar_model(data)


def test_a_file_without_an_extension_is_reported():
    data = packed(["IM0001", "IM0002", "README", "b.txt", "d/IM0003"])
    outcome = read_every_way(ad.Tar(), data)
    assert [message.split("'")[1] for _, message in outcome.spoilt] == ["IM0001", "IM0002", "d/IM0003"]
    assert "Tar(group=False)" in outcome.spoilt[0][1]
    assert outcome.items == clean(read(ad.Tar(strict=False), data)) == tar_model(data)
    assert len(clean(read(ad.Tar(group=False), data))) == 5


def zeroed(count):
    data = packed([f"{n}.txt" for n in range(count)])
    return data[:4096].ljust(len(data) + -len(data) % 10240, b"\0")


@pytest.mark.parametrize("count", [20, 45, 50, 1000])
@pytest.mark.parametrize("tail", [b"", packed(["z.txt"])], ids=["alone", "joined"])
def test_zeros_that_no_writer_pads_with_are_an_error(count, tail):
    outcome = read(ad.Tar(), zeroed(count) + tail, 70_000)
    assert (len(outcome.items), place(outcome.error)) == (3, 4096)
    assert "partly written" in outcome.error
    assert len(clean(read(ad.Tar(max_padding_bytes=2 << 20), zeroed(count)))) == 4


@pytest.mark.parametrize("record", [512, 10240, 100 * 512, 126 * 512, 64 << 10, 1 << 20])
def test_any_usual_padding_ends_a_file_but_only_plain_padding_joins_archives(record):
    data = packed([f"{n}.txt" for n in range(70)])
    data += bytes(-len(data) % record)
    assert clean(read(ad.Tar(), data)) == tar_model(data)
    if record > 10240:
        assert "max_padding_bytes=" in read(ad.Tar(), data * 2).error
    joined = ad.Tar(max_padding_bytes=record if record > 10240 else None)
    assert clean(read(joined, data * 2)) == tar_model(data) * 2


@pytest.mark.parametrize("end", [64 << 10, 512 << 10])
def test_an_unwritten_part_of_a_download_is_an_error(end):
    data = packed([f"{n}.txt" for n in range(1000)])
    outcome = read(ad.Tar(), data[:4096].ljust(end, b"\0") + data[end:])
    assert (len(outcome.items), place(outcome.error)) == (3, 4096)


def link(name, target, kind=tarfile.LNKTYPE, dialect=tarfile.PAX_FORMAT):
    return entry(name, dialect=dialect, type=kind, linkname=target)


LONG = "long" * 40
LINKED = archive(
    entry("./0.a", b"first" * 300),
    link("1.a", "0.a"),
    link("d/2.a", f"../{LONG}.a", tarfile.SYMTYPE),
    entry("./0.a", b"second"),
    link("3.a", "./0.a"),
    link("4.a", "1.a"),
    entry(f"{LONG}.a", b"long"),
    link("5.a", f"{LONG}.a", dialect=tarfile.GNU_FORMAT),
    link("6.a", "d/2.a", tarfile.SYMTYPE),
)
CONTENTS = [b"first" * 300] * 2 + [b"long", b"second", b"second", b"first" * 300] + [b"long"] * 3


@pytest.mark.parametrize("format", [ad.Tar(), ad.Tar(max_held_bytes=2500), Gzipped(ad.Tar())], ids=range(3))
def test_links_give_their_files_from_any_cursor(format):
    data = gzip.compress(LINKED) if isinstance(format, Gzipped) else LINKED
    whole = read_every_way(format, data)
    assert [sample["a"] for sample in clean(whole)] == CONTENTS
    for done, cursor in enumerate(whole.cursors, 1):
        assert clean(read(format, data, 700, cursor=cursor)) == whole.items[done:]


def test_links_in_a_long_compressed_archive():
    members = [entry(f"{n}.a", b"%d" % n * 300_000) + link(f"{n}.b", f"{n // 2}.a") for n in range(10)]
    samples = clean(read(Gzipped(ad.Tar()), gzip.compress(archive(*members), 1), 1000))
    assert [(each["a"][:1], each["b"][:1]) for each in samples] == [
        (b"%d" % n, b"%d" % (n // 2)) for n in range(10)
    ]


def test_links_come_from_every_store(store):
    store.put("a.tar", LINKED)
    assert [sample["a"] for sample in ad.read(store.url("a.tar"), **store.options)] == CONTENTS


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_links_are_found_while_the_read_ahead_is_full(tmp_path, name):
    contents = [random.Random(n).randbytes(200_000) for n in range(20)]
    data = archive(
        *(entry(f"{n}.a", each) + link(f"{n}.b", f"{n // 2}.a") for n, each in enumerate(contents))
    )
    (tmp_path / name).write_bytes(gzip.compress(data, 0) if name.endswith("gz") else data)
    samples = list(ad.Loader(ad.read(tmp_path), memory="200KiB"))
    assert [sample["b"] for sample in samples] == [contents[n // 2] for n in range(20)]


def test_links_resume_on_several_lanes(tmp_path):
    (tmp_path / "a.tar").write_bytes(LINKED)
    contents = ad.read(tmp_path) | ad.map(lambda sample: sample["a"])
    assert sorted(check_every_save_point(contents, lanes=2)) == sorted(CONTENTS)


def test_links_that_cannot_be_followed_are_named():
    ring = [link("1.a", "2.a", tarfile.SYMTYPE), link("2.a", "1.a", tarfile.SYMTYPE)]
    outcome = read(ad.Tar(), archive(entry("0.a", b"x")) + archive(*ring, link("3.a", "0.a")))
    assert ["no file in the archive" in message for _, message in outcome.spoilt] == [True] * 3
    assert "max_held_bytes=99" in read(ad.Tar(max_held_bytes=99), LINKED).error
    assert (
        "max_held_bytes=2500"
        in read(Gzipped(ad.Tar(max_held_bytes=2500)), gzip.compress(LINKED)).spoilt[0][1]
    )
    many = archive(entry("0.a", bytes(2000)), *(link(f"1.{n}", "0.a") for n in range(3)))
    assert "max_record_bytes=5000" in read(ad.Tar(max_record_bytes=5000), many).spoilt[0][1]


def test_an_archive_without_links_is_read_once():
    source = Memory(packed(PAIRS))
    assert len(clean(drain(ad.Tar().records(source)))) == 50
    assert source.asked == [(0, None)]


@pytest.mark.parametrize(
    ("data", "status"),
    [(packed(ORDERS["as listed"]), 1), (packed(["IM0001", "b.txt"]), 1), (zeroed(1000), 1), (LINKED, 0)],
    ids=["scattered", "no extension", "zeroed", "links"],
)
def test_check_fails_where_a_read_would_lose_data(tmp_path, data, status):
    (tmp_path / "a.tar").write_bytes(data)
    assert main(["check", str(tmp_path)]) == status
