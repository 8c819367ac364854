import io
import pickle
import struct
from decimal import Decimal
from itertools import pairwise

import numpy as np
import PIL.Image
import pytest
from format_harness import Failing, Memory, clean, drain, read, read_every_way
from mds_shards import COMPRESS, numbered, offsets, patched, rows, shard

import asyncdata as ad
from asyncdata.formats import Mds, format_for, mds, megatron
from asyncdata.testing import check_resume

DATA = numbered(range(40))
OFFSETS = offsets(DATA)
GRID = np.arange(6, dtype="<i2").reshape(2, 3)


@pytest.fixture
def small_pages(monkeypatch):
    for module in mds, megatron:
        monkeypatch.setattr(module, "PAGE", 4)


def one(encoding, value, size=None):
    return read(Mds(), shard([("x", encoding, size)], [[value]]))


def in_ranges(data, step):
    edges = [*range(0, len(data), step), len(data)]
    return [drain(Mds().between(Memory(data, 50), *range)) for range in pairwise(edges)]


def raw(image):
    return struct.pack("<III", *image.size, len(image.mode)) + image.mode.encode() + image.tobytes()


def saved(image, format):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def picture(mode="RGB"):
    return PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 11, 3), dtype="u1")).convert(
        mode
    )


@pytest.mark.parametrize(
    ("encoding", "size", "stored", "value"),
    [
        ("bytes", None, b"\0\xff", b"\0\xff"),
        ("str", None, b"", ""),
        ("json", None, b'{"a": [NaN, 1]}', {"a": [float("nan"), 1]}),
        ("int", 8, struct.pack("<q", -5), -5),
        ("uint64", 8, b"\xff" * 8, np.uint64(2**64 - 1)),
        ("int8", 1, b"\xff", np.int8(-1)),
        ("float16", 2, struct.pack("<e", 1.5), np.float16(1.5)),
        ("str_int", None, b"-" + b"9" * 30, 1 - 10**30),
        ("str_float", None, b"1e-07", 1e-7),
        ("str_decimal", None, b"0.10", Decimal("0.10")),
        ("ndarray:int16:2,3", 12, GRID.tobytes(), GRID),
        ("ndarray:int16", None, b"\x09\2\0\3\0" + GRID.tobytes(), GRID),
        ("ndarray", None, b"\x11\x08\2\3" + GRID.tobytes(), GRID),
        ("jpeg", None, b"a", {"bytes": b"a", "path": "x.jpg"}),
        ("list[png]", None, struct.pack("<III", 0, 1, 2) + b"ab", [{"bytes": b"ab", "path": "x.png"}]),
        ("list[jpeg]", None, bytes(8), []),
        ("jpeg_array", None, struct.pack("<II", 1, 2) + b"ab", [{"bytes": b"ab", "path": "x.jpg"}]),
    ],
)
def test_encodings(encoding, size, stored, value):
    [sample] = clean(one(encoding, stored, size))
    assert type(sample["x"]) is type(value) and repr(sample["x"]) == repr(value)
    assert not isinstance(value, np.ndarray) or sample["x"].flags.writeable


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [
        ("str", b"\xff"),
        ("json", b"[" * 5000),
        ("str_int", b"1.5"),
        ("str_decimal", b"x"),
        ("ndarray", b""),
        ("ndarray", b"\x07\4\1a"),
        ("ndarray:uint8", b"\4\1ab"),
        ("list[png]", struct.pack("<II", 0, 2**32 - 1)),
        ("jpegarray", struct.pack("<II", 1, 1) + b"ab"),
        ("pil", raw(picture())[:-1]),
        ("pil", raw(picture("HSV"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_names_its_sample_and_column(encoding, stored):
    outcome = one(encoding, stored)
    assert not outcome.items and "sample 0 cannot be read in the column 'x'" in outcome.spoilt[0][1]


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "I;16", "I", "F"])
def test_raw_pixels_keep_their_values(mode):
    image = picture("L").convert(mode) if mode == "I;16" else picture(mode)
    [sample] = ad.items(clean(one("pil", raw(image)))) | ad.decode(image=ad.Image(mode="raw"))
    assert np.array_equal(sample["x"], np.atleast_3d(image))


@pytest.mark.slow
def test_pictures_are_decoded_and_collated(tmp_path):
    image = picture()
    columns = [("a", "jpeg", None), ("b", "png", None), ("c", "pil", None), ("d", "list[pil]", None)]
    listed = struct.pack("<III", 0, 1, len(raw(image))) + raw(image)
    values = [saved(image, "JPEG"), saved(image, "PNG"), raw(image), listed]
    (path := tmp_path / "a.mds").write_bytes(shard(columns, [values] * 2))
    sample, _ = ad.read(path) | ad.decode()
    assert sample["a"].shape == (5, 11, 3)
    assert all(np.array_equal(each, image) for each in (sample["b"], sample["c"], *sample["d"]))
    [batch] = ad.read(path) | ad.decode(image=ad.Image(4)) | ad.batch(2) | ad.collate()
    assert {each.shape for each in (batch["a"], batch["b"], batch["c"], *batch["d"])} == {(2, 4, 4, 3)}


@pytest.mark.parametrize(("encoding", "message"), [("pkl", "pickle"), ("ndarray:object", "unknown")])
def test_an_unreadable_column_is_refused_even_under_skip(tmp_path, encoding, message):
    (path := tmp_path / "a.mds").write_bytes(shard([("x", encoding, None)], [[pickle.dumps(1)]]))
    for data in ad.read(path, on_error=ad.Skip(1)), ad.Records(path, index=tmp_path / "index"):
        with pytest.raises(ad.FormatError, match=f"a.mds.*column 'x'.*{message}"):
            next(iter(data))


def test_cursors_resume():
    outcome = read_every_way(Mds(), DATA)
    assert clean(outcome) == rows(range(40)) and outcome.cursors == OFFSETS[1:]
    for done, cursor in enumerate(outcome.cursors, 1):
        assert clean(read(Mds(), DATA, 9, cursor=cursor)) == rows(range(done, 40))
    assert clean(read(Mds(), numbered([]))) == []


@pytest.mark.parametrize("step", [1, 19, 300, 10_000])
def test_ranges_give_the_samples_that_begin_in_them(small_pages, step):
    for number, outcome in enumerate(in_ranges(DATA, step)):
        assert clean(outcome) == rows(n for n in range(40) if OFFSETS[n] // step == number)


def test_a_range_reads_few_of_the_offsets():
    source = Memory(numbered(range(100_000)))
    assert len(clean(drain(Mds().between(source, 1_000_000, 1_010_000)))) > 500
    assert source.served < 120_000  # They have 400 KB.


@pytest.mark.parametrize(
    ("data", "sound", "message"),
    [
        (DATA[: OFFSETS[30] + 3], 30, "cut short within sample 30"),
        (DATA[: OFFSETS[30]], 30, "cut short within sample 30"),
        (DATA[: OFFSETS[0]], 0, "cut short within sample 0"),
        (DATA[:100], 0, "cut short before"),
        (DATA[:5], 0, "cut short before"),
        (DATA + DATA, 40, "followed by something else"),
        (DATA.replace(b"[8, null]", b"[4, null]"), 0, "cannot have the size 4"),
        (DATA.replace(b"column_names", b"column_nomes"), 0, "settings"),
        (b"some text, which is no shard", 0, "not an MDS shard"),
        (COMPRESS["zstd"](DATA), 0, "format='mds.zst'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_shard_is_reported_once(small_pages, tmp_path, data, sound, message):
    outcome = read_every_way(Mds(), data)
    assert outcome.items == rows(range(sound)) and message in outcome.error
    for step in 7, 200:
        parts = in_ranges(data, step)
        assert [item for part in parts for item in part.items] == outcome.items
        assert [part.error for part in parts if part.error] == [outcome.error]
    (tmp_path / "a.mds").write_bytes(data)
    with pytest.raises(ad.FormatError, match=f"a.mds.*{message}"):
        len(ad.Records(tmp_path / "a.mds", index=tmp_path / "index"))


@pytest.mark.parametrize("offset", [0, OFFSETS[20], OFFSETS[30], 2**32 - 1])
def test_offsets_out_of_order(small_pages, offset):
    data = patched(DATA, 4 + 4 * 21, offset)
    assert "offsets of sample 2" in read_every_way(Mds(), data).error
    parts = in_ranges(data, 60)
    found = [item["id"] for part in parts for item in part.items]
    assert any("offsets of sample 2" in part.error for part in parts) and len(set(found)) == len(found)


def test_a_damaged_sample_costs_only_itself(tmp_path):
    data = patched(DATA, OFFSETS[5], 3)
    outcome = read_every_way(Mds(), data)
    [(before, message)] = outcome.spoilt
    assert outcome.items == rows(n for n in range(40) if n != 5)
    assert before == 5 and f"byte {OFFSETS[5]}: sample 5" in message and "do not add up" in message
    (tmp_path / "a.mds").write_bytes(data)
    records = ad.Records(tmp_path / "a.mds", index=tmp_path / "index")
    assert records[6]["id"] == 6  # So no scan has looked at the samples.
    with pytest.raises(ad.FormatError, match=f"a.mds, byte {OFFSETS[5]}.*do not add up"):
        records[5]


def test_a_sample_over_the_limit():
    outcome = read_every_way(Mds(max_record_bytes=22), DATA)
    assert outcome.items == rows(n for n in range(40) if n % 7 != 6)
    assert len(outcome.spoilt) == 5 and "sample 6 has 24 bytes" in outcome.spoilt[0][1]


@pytest.mark.parametrize("codec", COMPRESS)
def test_compression(codec):
    format, data = format_for(f"shard.00000.mds.{codec}", None), COMPRESS[codec](DATA)
    assert clean(read_every_way(format, data)) == rows(range(40))
    assert clean(read(format, data, cursor=OFFSETS[33])) == rows(range(33, 40))
    for bad in b"", data[:-3], data + b"more", DATA:
        assert read_every_way(format, bad).error
    with pytest.raises(ConnectionError):
        drain(format.records(Failing(data[:-3])))


def test_other_names_that_end_like_its_codecs_are_not_decompressed():
    assert format_for("a.parquet.snappy", ad.Parquet()) == ad.Parquet()
    assert format_for("corpus.txt.br", ad.Lines()) == ad.Lines()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("shuffle", [{"shuffle": True, "block_size": 3000}, {}])
def test_ranks_share_shards(store, shuffle):
    store.put("shard.00000.mds", numbered(range(1500)))
    store.put("shard.00001.mds.zstd", COMPRESS["zstd"](numbered(range(1500, 1600))))
    pipeline = ad.read(store.url("shard.*"), **shuffle, **store.options) | ad.batch(50)
    found = []
    for rank in range(3):
        with ad.Loader(pipeline, rank=rank, world_size=3, uneven="allow") as loader:
            found += [row for batch in loader for row in batch]
    assert sorted(found, key=lambda row: row["id"]) == rows(range(1600))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("shuffle", [{"shuffle": True, "block_size": 150}, {}])
def test_resume(tmp_path, shuffle):
    (tmp_path / "a.mds").write_bytes(DATA)
    check_resume(ad.read(tmp_path / "a.mds", **shuffle) | ad.repeat(2) | ad.batch(9), lanes=3)


def test_records_and_origins_agree_with_read(tmp_path):
    (path := tmp_path / "a.mds").write_bytes(DATA)
    records = ad.Records(path, index=tmp_path / "index")
    assert list(records) == rows(range(40)) and records[-2] == rows([38])[0]
    with ad.Loader(ad.read(path), origins=True) as loader:
        origins = [loader.origins for _ in loader]
    assert [[(str(path), at)] for at in OFFSETS[:-1]] == [each for [each] in origins]
    assert [records.origin(n) for n in range(40)] == [(str(path), at) for at in OFFSETS[:-1]]
