import bz2
import itertools
import lzma
import random
import sys

import lz4.frame
import pytest
from format_harness import Memory, clean, drain, place, read, read_every_way

from asyncdata import Csv, Json, Lines
from asyncdata.formats import Bz2, Lz4, Xz, Zstd

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACK = {
    Zstd: lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    Bz2: lambda data: bz2.compress(data, 1),
    Xz: lambda data: lzma.compress(data, preset=0),
    Lz4: lambda data: lz4.frame.compress(data, content_checksum=True),
}
CODECS = pytest.mark.parametrize(("codec", "pack"), PACK.items(), ids=[codec.codec for codec in PACK])
LINES = [random.Random(i).randbytes(8).hex() for i in range(3000)]


def text(count: int) -> bytes:
    return "".join(line + "\n" for line in LINES[:count]).encode()


@CODECS
def test_members_are_joined_even_within_a_line(codec, pack):
    content = text(3000)
    data = b"".join(pack(content[a:b]) for a, b in itertools.pairwise([0, 0, 5, 99, 99, 50_000, None]))
    assert clean(read_every_way(codec(Lines()), data)) == LINES


@pytest.mark.parametrize(
    ("codec", "filler"),
    [(Zstd, b"\x5e\x2a\x4d\x18\3\0\0\0abc"), (Lz4, b"\x50\x2a\x4d\x18\3\0\0\0abc"), (Xz, bytes(8))],
)
def test_skippable_frames_and_padding_are_passed_over(codec, filler):
    data = (PACK[codec](b"a\n") + filler) * 2
    assert clean(read_every_way(codec(Lines()), data)) == ["a", "a"]


@CODECS
@pytest.mark.parametrize("size", [2 << 20, (4 << 20) + 1])
def test_highly_compressed_data_comes_in_bounded_pieces(codec, pack, size):
    pieces = list(codec(Lines()).decompress(Memory(pack(bytes(size)) + pack(b"end"))))
    assert b"".join(pieces) == bytes(size) + b"end"
    assert max(map(len, pieces)) <= (2 << 20) + (256 << 10)


@CODECS
def test_a_cut_at_any_byte_is_an_error_after_the_sound_members(codec, pack):
    first = pack(text(5))
    data = first + pack(text(10)[len(text(5)) :])
    for cut in set(range(len(data))) - {len(first)}:  # that cut leaves a sound file
        outcome = read(codec(Lines()), data[:cut], 50)
        assert (outcome.items, place(outcome.error)) == (LINES[: len(outcome.items)], cut)
        assert cut < len(first) or len(outcome.items) >= 5


@CODECS
def test_a_change_to_any_byte_is_an_error_or_harmless(codec, pack):
    data = pack(text(10))
    for at in range(len(data)):
        changed = bytearray(data)
        changed[at] ^= 1 << at % 8
        outcome = read(codec(Lines()), bytes(changed))
        assert outcome == read(codec(Lines()), bytes(changed), 7)
        assert outcome.error or clean(outcome) == LINES[:10]


@CODECS
def test_a_name_that_does_not_match_the_content_is_explained(codec, pack):
    assert f"not {codec.codec} data" in read(codec(Lines()), b"plain text\n").error
    data = pack(b"line\n")
    assert f"format='csv.{codec.extension}'" in read(Csv(), data).error
    outcome = read_every_way(codec(Lines()), data + b"junk")
    assert (outcome.items, place(outcome.error)) == (["line"], len(data))


def test_a_window_beyond_the_limit_is_refused():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 22})
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 1 << 22}]
    files = {Zstd: packer.compress(b"a\n") + packer.flush(), Xz: lzma.compress(b"a\n", filters=filters)}
    for codec, data in files.items():
        assert "max_window_bytes=2097152" in read(codec(Lines(), max_window_bytes=1 << 21), data).error
        assert clean(read(codec(Lines(), max_window_bytes=1 << 22), data)) == ["a"]


@CODECS
@pytest.mark.parametrize(("inner", "content"), [(Csv(), b"a,b\n1,2\n3,4\n5,6\n"), (Json(), b"[1,2,3,4")])
def test_every_cursor_of_a_cut_file_resumes_into_the_rest_and_the_error(codec, pack, inner, content):
    data = pack(content) + pack(b"more")[:5]
    whole = read_every_way(codec(inner), data)
    assert (len(whole.items), place(whole.error)) == (3, len(data))
    for done, cursor in enumerate(whole.cursors, 1):
        source = Memory(data)
        rest = drain(codec(inner).records(source, cursor))
        assert (rest.items, rest.error, source.asked) == (whole.items[done:], whole.error, [(0, None)])
