import gzip
import itertools
import random
import struct
import zlib

import pytest
from format_harness import Memory, archive, clean, drain, entry, place, read, read_every_way, tar_model

from asyncdata import Jsonl, Lines, Tar
from asyncdata.formats import Gzipped

LINES = Gzipped(Lines())


def text(count: int, width: int = 8) -> bytes:
    rng = random.Random(count)
    return b"".join(rng.randbytes(width).hex().encode() + b"\n" for _ in range(count))


def complete_lines(data: bytes) -> list[str]:
    return data.decode().split("\n")[:-1]


def pack(data: bytes, level: int = 6) -> bytes:
    return gzip.compress(data, level, mtime=0)


def with_every_header_field(data: bytes) -> bytes:
    header = b"\x1f\x8b\x08\x1e" + bytes(6) + b"\x04\0ab\0\0" + b"name.txt\0" + b"comment\0"
    return header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + pack(data)[10:]


@pytest.mark.parametrize("level", [0, 1, 9])
@pytest.mark.parametrize("count", [0, 1, 3000])
def test_any_pieces_give_the_content(count, level):
    assert clean(read_every_way(LINES, pack(text(count), level))) == complete_lines(text(count))


def test_members_are_joined_even_within_a_line():
    content, rng = text(3000), random.Random(0)
    borders = [0, 0, *sorted(rng.choices(range(len(content)), k=200)), len(content)]
    data = b"".join(
        rng.choice([pack, with_every_header_field])(content[start:stop]) + bytes(rng.choice([0, 0, 1, 5000]))
        for start, stop in itertools.pairwise(borders)
    )
    assert gzip.decompress(data) == content
    assert clean(read_every_way(LINES, data)) == complete_lines(content)


def test_a_member_may_end_anywhere_in_the_input_of_the_inflater():
    for size in range((16 << 10) - 24, (16 << 10) + 4):
        line = b"x" * (size - 1) + b"\n"
        assert clean(read(LINES, pack(line, 0) + pack(b"next\n"))) == complete_lines(line + b"next\n")


@pytest.mark.parametrize("size", [(2 << 20) - 1, 2 << 20, (2 << 20) + 1, 4 << 20, 9_000_000])
def test_highly_compressed_data_comes_in_bounded_pieces(size):
    pieces = list(LINES.decompress(Memory(pack(bytes(size), 1) + pack(b"end"))))
    assert b"".join(pieces) == bytes(size) + b"end"
    assert max(map(len, pieces)) <= (2 << 20) + (256 << 10)


def test_a_large_member():
    content = text(1500, 1000)
    assert clean(read(LINES, pack(content, 1), 300_001)) == complete_lines(content)


@pytest.mark.parametrize(
    ("inner", "content"),
    [
        (Jsonl(), b"\xef\xbb\xbf" + b"".join(b"[%d]\r\n" % i for i in range(30))),
        (Tar(), archive(*(entry(f"{i}.a", b"%d" % i) for i in range(30)))),
    ],
    ids=["jsonl", "tar"],
)
def test_every_cursor_resumes_into_the_rest_in_one_pass(inner, content):
    format, data = Gzipped(inner), pack(content[:99]) + pack(content[99:])
    whole = read(format, data)
    assert whole == read(inner, content)
    assert len(whole.items) == 30
    for done, cursor in enumerate(whole.cursors, 1):
        source = Memory(data, 64)
        rest = drain(format.records(source, cursor))
        assert (clean(rest), rest.cursors) == (whole.items[done:], whole.cursors[done:])
        assert source.asked == [(format.first_byte(cursor), None)]


@pytest.mark.parametrize("level", [0, 6])
def test_a_cut_at_any_byte_is_an_error_after_the_complete_lines(level):
    first, second = with_every_header_field(text(10)), pack(text(20), level)
    data = first + second
    for cut in set(range(len(data))) - {len(first)}:  # that cut leaves a sound file
        kept = b"".join(zlib.decompressobj(31).decompress(m) for m in (data[:cut], data[len(first) : cut]))
        outcome = read(LINES, data[:cut], 50)
        assert (outcome.items, outcome.spoilt, place(outcome.error)) == (complete_lines(kept), [], cut)
        assert "cut short" in outcome.error


def test_a_cut_at_any_byte_of_a_gzipped_tar_is_an_error():
    content = archive(*(entry(f"{i}.a", b"%d" % i) for i in range(5))) + bytes(4096)
    data, samples = pack(content), tar_model(content)
    for cut in range(len(data)):
        outcome = read(Gzipped(Tar()), data[:cut])
        assert (outcome.items, place(outcome.error)) == (samples[: len(outcome.items)], cut)
    assert outcome.items == samples


def test_a_change_to_any_byte_is_an_error_whenever_it_is_one_for_zlib():
    data = pack(text(30))
    for at in range(len(data)):
        changed = bytearray(data)
        changed[at] ^= 1 << at % 8
        outcome = read(LINES, bytes(changed))
        assert outcome == read(LINES, bytes(changed), 7)
        try:
            content = zlib.decompress(changed, 31)
        except zlib.error:
            assert place(outcome.error) <= len(data)
        else:
            assert clean(outcome) == complete_lines(content)


def test_what_precedes_corrupt_data_does_not_depend_on_the_pieces():
    packer = zlib.compressobj(wbits=31)
    content = text(200, 500)
    data = packer.compress(content) + packer.flush(zlib.Z_FULL_FLUSH) + b"\xff" * 100
    outcome = read_every_way(LINES, data)
    assert outcome.items
    assert outcome.items == complete_lines(content)[: len(outcome.items)]
    assert "corrupt" in outcome.error


def test_other_data_instead_of_or_after_gzip_is_an_error():
    assert "not gzip data" in read(LINES, b"plain text\n").error
    data = pack(b"line\n")
    outcome = read_every_way(LINES, data + b"junk")
    assert (outcome.items, place(outcome.error)) == (["line"], len(data))


def test_damage_in_the_content_is_placed_after_decompression():
    [(_, message)] = read(Gzipped(Jsonl()), pack(b"[0]\noops\n")).spoilt
    assert "line 2, byte 4 after decompression" in message
