import random
import tarfile

import pytest
from format_harness import (
    URL,
    Failing,
    Memory,
    archive,
    clean,
    drain,
    entry,
    place,
    read,
    read_every_way,
    tar_model,
)

from asyncdata import FormatError, Tar
from asyncdata.formats import tar_members

USTAR, GNU, PAX = tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
DIALECTS = pytest.mark.parametrize("dialect", [USTAR, GNU, PAX], ids=["ustar", "gnu", "pax"])


def plain(count: int, prefix: str = "") -> list[bytes]:
    """Members of 1024 bytes, two to a sample."""
    return [entry(f"{prefix}{i // 2}.{'ab'[i % 2]}", b"%d" % i) for i in range(2 * count)]


def among_others(*entries: bytes) -> bytes:
    """An archive with ten samples, which end at byte 20480, before the entries and ten after them."""
    return archive(*plain(10), *entries, *plain(10, "z"))


def patched(member: bytes, at: int, value: bytes, checksum: bytes = b"%06o\0 ", signed=False) -> bytes:
    """A member with other bytes in its header, and the checksum to match."""
    header = bytearray(member[:512])
    header[at : at + len(value)] = value
    header[148:156] = b" " * 8
    header[148:156] = checksum % sum(memoryview(header).cast("b" if signed else "B"))
    return bytes(header) + member[512:]


def random_archive(seed: int, dialect: int) -> bytes:
    rng = random.Random(seed)
    nested = archive(*plain(3, "nested"))
    entries = []
    for i in range(40):
        folder = rng.choice(["", "", "./", "v1.2/", "é猫/", "bad\udcff/", "long" * 30 + "/"])
        if rng.random() < 0.2:
            entries.append(entry(f"{folder}d.{i}", dialect=dialect, type=tarfile.DIRTYPE))
        for extension in rng.sample(["jpg", "CLS", "seg.png", "tar"], rng.randint(1, 3)):
            size = rng.choice([0, 1, 511, 512, 513, 3000])
            data = nested if extension == "tar" else rng.choice([rng.randbytes(size), bytes(size)])
            mtime = rng.choice([1, 1.5]) if dialect == PAX else 1
            entries.append(entry(f"{folder}{i}.{extension}", data, dialect, mtime=mtime))
            if rng.random() < 0.1:
                entries.append(entry(folder + rng.choice(["README", f"._{i}.jpg"]), b"x", dialect))
    return archive(*entries) + bytes(512 * rng.randrange(20))


@DIALECTS
@pytest.mark.parametrize("seed", range(4))
def test_any_pieces_give_the_samples_of_tarfile(seed, dialect):
    data = random_archive(seed, dialect)
    samples = clean(read_every_way(Tar(), data))
    assert samples == tar_model(data)
    assert len(samples) == 40
    assert {type(value) for sample in samples for value in sample.values()} == {str, bytes}


@DIALECTS
def test_every_cursor_resumes_into_the_rest(dialect):
    data = random_archive(9, dialect)
    whole = read(Tar(), data)
    for done, cursor in enumerate(whole.cursors, 1):
        source = Memory(data, 50_000)
        rest = drain(Tar().records(source, cursor))
        assert (clean(rest), rest.cursors) == (whole.items[done:], whole.cursors[done:])
        assert source.asked == [(Tar().first_byte(cursor), None)]


@DIALECTS
def test_ordinary_members_are_not_decoded_one_at_a_time(dialect, monkeypatch):
    blocks = []
    parse = tar_members.parse_header
    monkeypatch.setattr(tar_members, "parse_header", lambda block: blocks.append(block) or parse(block))
    assert len(read(Tar(), random_archive(0, dialect)).items) == 40
    seven_digits = archive(*(patched(member, 0, b"", checksum=b"%07o\0") for member in plain(20)))
    assert len(read(Tar(), seven_digits).items) == 20
    assert blocks == []


def test_large_members_and_archives():
    rng = random.Random(0)
    sizes = [100_000] * 30 + [3 << 20, 5]
    data = archive(*(entry(f"{i}.bin", rng.randbytes(size)) for i, size in enumerate(sizes)))
    for piece in len(data), 1_000_003:
        assert clean(read(Tar(), data, piece)) == tar_model(data)


def test_a_cut_at_any_byte_is_an_error_after_the_complete_samples():
    members = [entry("0.a", b"x"), entry("0.b"), entry("1" * 120 + ".a", b"y"), entry("2.a")]
    data = archive(*members)
    samples = tar_model(data)
    complete_at = [3072, 4096, len(data)]  # where the header of the next key ends
    for cut in range(len(data)):
        outcome = read(Tar(), data[:cut], 700)
        assert outcome.items == samples[: sum(end <= cut for end in complete_at)]
        assert "cut short" in outcome.error
        assert place(outcome.error) == (cut if cut >= 512 else 0)


def test_a_cut_in_a_long_run_of_members():
    data = archive(*plain(20))
    samples = tar_model(data)
    for cut in range(512, 20 * 2048, 171):
        outcome = read(Tar(), data[:cut])
        assert (outcome.items, place(outcome.error)) == (samples[: (cut - 512) // 2048], cut)


def test_a_change_to_any_byte_of_a_header_is_an_error():
    data = archive(*plain(12))
    samples, header = tar_model(data), 9 * 2048 + 1024
    for at in set(range(512)) - {155}:  # that one follows the NUL that ends the checksum
        changed = bytearray(data)
        changed[header + at] ^= 1 << at % 4
        outcome = read(Tar(), bytes(changed))
        assert (outcome.items, place(outcome.error)) == (samples[:9], header), at


@pytest.mark.parametrize(
    ("member", "problem"),
    [
        (bytes(512), "corrupt"),
        (patched(entry("k.a"), 124, b"0000000009"), "corrupt"),
        (patched(entry("k.a"), 124, b"\xff" * 12), "corrupt"),
        (entry("pax", b"99 path=k.a\n", type=b"x") + entry("k.a"), "PAX"),
        (entry("pax", b"0 path=k.a\n", type=b"x") + entry("k.a"), "PAX"),
        (entry("k.a", pax_headers={"size": "-1"}), "PAX"),
        (entry("k.a", pax_headers={"GNU.sparse.major": "1"}), "sparse"),
        (entry("k.a", type=b"S"), "sparse"),
        (entry("k.a", type=b"M"), "another volume"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_cannot_be_followed_is_an_error(member, problem):
    outcome = read_every_way(Tar(), among_others(member))
    assert (len(outcome.items), place(outcome.error)) == (9, 20480)
    assert problem in outcome.error


@pytest.mark.parametrize(
    "member",
    [
        patched(entry("é.a", b"data", GNU), 0, b"", signed=True),
        patched(entry("k.a", b"data"), 0, b"", checksum=b"%07o\0"),
        patched(entry("k.a", b"data"), 124, b"\x80" + (4).to_bytes(11, "big")),
        patched(entry("k.a", b"data"), 124, b"          4 "),
        patched(entry("k.a", b"data"), 257, bytes(8)),
        patched(entry("k.a", b"data"), 4, b"leftover.b"),
        entry("k.a", b"data", type=b"\0"),
        entry("k" * 98 + ".a", b"data", USTAR),
        entry("pax", b"10 size=4\n", type=b"x") + patched(entry("k.a", b"data"), 124, b"0" * 11),
        tarfile.TarInfo.create_pax_global_header({"comment": "hello"}) + entry("k.a", b"data"),
        entry("pipe.a", type=tarfile.FIFOTYPE) + entry("k.a", b"data"),
        entry("latest", dialect=GNU, type=tarfile.SYMTYPE, linkname="l" * 200) + entry("k.a", b"data"),
    ],
    ids=lambda _: "",
)
def test_the_headers_of_other_writers(member):
    data = among_others(member)
    samples = clean(read_every_way(Tar(), data))
    assert samples == tar_model(data)
    assert (len(samples), samples[10]["a"]) == (21, b"data")


@pytest.mark.parametrize(
    ("member", "problem"),
    [
        (entry("k.A", b"again"), "repeats an extension"),
        (entry("k.__key__", b"x"), "repeats an extension"),
        (entry("k.b", type=tarfile.LNKTYPE, linkname="gone.a"), "--hard-dereference"),
        (entry("k.b", type=tarfile.SYMTYPE, linkname="../0.a"), "--dereference"),
        (entry("k.b", bytes(4000)), "Tar(max_record_bytes=4096)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_spoilt_sample_is_reported_once_in_its_place(member, problem):
    format = Tar(max_record_bytes=4096)
    data = among_others(entry("k.a", b"x"), member, entry("k.c", b"x"))
    outcome = read_every_way(format, data)
    assert (outcome.items, outcome.error) == (tar_model(among_others()), "")
    [(before, message)] = outcome.spoilt
    assert (before, place(message)) == (10, 21504)
    assert problem in message
    assert read(format, data, cursor=outcome.cursors[9]).spoilt == [(0, message)]
    assert read(format, data, cursor=outcome.cursors[10]).spoilt == []


@pytest.mark.parametrize(
    ("kind", "limit"), [(b"0", "max_record_bytes=1073741824"), (b"x", "max_header_bytes=1048576")]
)
def test_a_huge_size_is_refused_from_its_header(kind, limit):
    source = Memory(entry("k.a", type=kind, size=4 << 30) + bytes(1 << 16), 512)
    with pytest.raises(FormatError, match=limit):
        raise next(Tar().records(source))
    assert source.served == 512


def test_the_header_limit_is_exact_and_holds_in_a_run():
    data = among_others(entry("k" * 197 + ".a", b"x", GNU))
    assert len(clean(read(Tar(max_header_bytes=200), data))) == 21
    assert "max_header_bytes=199" in read_every_way(Tar(max_header_bytes=199), data).error


def test_a_file_whose_tail_was_never_written_is_an_error():
    source = Memory(b"".join(plain(3)) + bytes(8 << 20), 1 << 20)
    outcome = drain(Tar().records(source))
    assert place(outcome.error) == 3 * 2048
    assert "max_padding_bytes=2097152" in outcome.error
    assert source.served <= 3 << 20
    assert len(clean(read(Tar(max_padding_bytes=1024), archive(*plain(3)) + bytes(1024)))) == 3


def test_joined_archives_are_all_read_and_share_no_sample():
    first, second = archive(entry("k.a", b"1")) + bytes(2048), archive(entry("k.b", b"2"))
    assert clean(read_every_way(Tar(), first + second)) == tar_model(first) + tar_model(second)
    for tail in second[:100], second[:1024], b"junk" * 200:
        outcome = read_every_way(Tar(), first + tail)
        assert outcome.items == tar_model(first)
        assert place(outcome.error) >= len(first)


def test_metadata_and_files_without_a_key_are_left_out():
    strays = [entry(name, b"x") for name in ("__meta__/a.json", "LICENSE", ".DS_Store", "d/._k.a")]
    data = archive(entry("k.a", b"1"), *strays, entry("k.b", b"2"))
    assert clean(read(Tar(), data)) == [{"__key__": "k", "__url__": URL, "a": b"1", "b": b"2"}]
    assert "no samples" in read(Tar(), archive(*strays)).error
    assert clean(read(Tar(), archive())) == []


def test_complete_samples_are_handed_over_before_waiting_for_bytes():
    data = archive(*(entry(f"{i}.a", b"x", mtime=1.5) for i in range(12)))
    for cut in range(0, 12 * 2048, 256):
        samples = []
        with pytest.raises(ConnectionError):
            for records in Tar().records(Failing(data[:cut])):
                samples += records.items
        assert len(samples) == max(0, (cut - 1536) // 2048)


def test_a_resume_after_the_last_sample_is_no_error_though_only_other_files_follow():
    data = archive(entry("k.a", b"x"), entry("README", b"y"))
    (cursor,) = read(Tar(), data).cursors
    assert clean(read(Tar(), data, cursor=cursor)) == []
