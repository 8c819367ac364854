"""TFRecord, zip, .npy, token arrays, ungrouped tar and a user's parser."""

import gzip
import io
import itertools
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from format_harness import URL, Failing, Memory, archive, clean, drain, entry, place, read, read_every_way
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from samples import tfrecord_of

import asyncdata as ad
from asyncdata import Npy, Parser, Tar, TFRecord, Tokens, Zip
from asyncdata.formats import Gzipped


def example_class():
    """The messages of tf.train.Example, for the real protobuf library."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, kind in ("BytesList", 12), ("FloatList", 2), ("Int64List", 3):
        file.message_type.add(name=name).field.add(name="value", number=1, type=kind, label=3)
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for number, name in enumerate(("Bytes", "Float", "Int64"), 1):
        feature.field.add(name=f"{name.lower()}_list", number=number, type_name=f".{name}List", oneof_index=0)
    features = file.message_type.add(name="Features")
    pair = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    pair.field.add(name="key", number=1, type=9)
    pair.field.add(name="value", number=2, type_name=".Feature")
    features.field.add(name="feature", number=1, label=3, type_name=".Features.FeatureEntry")
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name=".Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


Example = example_class()


def example(row):
    kinds = {"b": "bytes_list", "f": "float_list", "i": "int64_list"}  # by a name's first letter
    features = {name: {kinds[name[0]]: {"value": value}} for name, value in row.items()}
    return Example(features={"feature": features}).SerializeToString(deterministic=True)


def tfrecord(*records):
    return tfrecord_of(records)


def zipped(members, method=zipfile.ZIP_DEFLATED, comment=b""):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as out:
        out.comment = comment
        for name, data in members:
            out.writestr(zipfile.ZipInfo(name) if isinstance(name, str) else name, data, method)
    return file.getvalue()


def npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def with_header(text):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text.encode()


def pairs(file):
    while data := file.read(4):
        yield struct.unpack("<HH", data)


def plain(item):
    if isinstance(item, ad.Blob):
        return item.url.removeprefix(URL + "/"), item.data
    if isinstance(item, dict):
        return {name: plain(value) for name, value in item.items() if name != "__url__"}
    if isinstance(item, np.ndarray | np.generic):
        return item.tolist()
    return [*map(plain, item)] if isinstance(item, list) else item


ROWS = [{"b": [b"x" * i], "f": [i / 2], "i": [i, -i]} for i in range(8)]
MEMBERS = [(f"d/{i // 2}.{'ab'[i % 2]}", b"%d" % i * i) for i in range(12)]
SAMPLES = [{"__key__": f"d/{i}", "a": MEMBERS[2 * i][1], "b": MEMBERS[2 * i + 1][1]} for i in range(6)]
STRAYS = [("d/", b""), *MEMBERS[:3], ("d/._1.a", b"x"), *MEMBERS[3:], ("d/.DS_Store", b"x")]
TABLE = np.arange(60, dtype="<u2").reshape(10, 6)
BLOCKS = [list(range(start, min(start + 7, 60))) for start in range(0, 60, 7)]
CASES = {
    "tfrecord": (TFRecord(), tfrecord(*map(example, ROWS)), ROWS),
    "zip": (Zip(), zipped(STRAYS), SAMPLES),
    "zip-stored": (Zip(), zipped(MEMBERS, zipfile.ZIP_STORED, b"a comment"), SAMPLES),
    "zip-bzip2": (Zip(group=False), zipped(STRAYS, zipfile.ZIP_BZIP2), MEMBERS),
    "zip-lzma": (Zip(group=False), zipped(MEMBERS, zipfile.ZIP_LZMA), MEMBERS),
    "tar": (Tar(group=False), archive(*(entry(*member) for member in STRAYS[:6])), MEMBERS[:4]),
    "npy": (Npy(), npy(TABLE), TABLE.tolist()),
    "npy-fortran": (Npy(), npy(np.asfortranarray(TABLE), (2, 0)), TABLE.tolist()),
    "npy-text": (Npy(), npy(np.array([*"abcdefé"]), (3, 0)), [*"abcdefé"]),
    "tokens": (Tokens("uint16", 7), TABLE.tobytes(), BLOCKS[:-1]),
    "tokens-tail": (Tokens("uint16", 7, tail="keep"), TABLE.tobytes(), BLOCKS),
    "tokens-npy": (Tokens(np.uint16, 7, tail="keep"), npy(TABLE.astype(">u2")), BLOCKS),
    "parser": (Parser(pairs), TABLE.tobytes(), [(i, i + 1) for i in range(0, 60, 2)]),
}
every_case = pytest.mark.parametrize("name", CASES)


def in_ranges(format, data, borders):
    def ranges():
        for start, stop in itertools.pairwise([0, *borders, len(data)]):
            yield from format.between(source, start, stop)

    source = Memory(data, 50)
    outcome = drain(ranges())
    assert source.open == 0
    return outcome


@every_case
def test_records_come_back_from_any_cursor_plain_or_gzipped(name):
    format, data, expected = CASES[name]
    for each, file in (format, data), (Gzipped(format), gzip.compress(data)):
        whole = read_every_way(each, file)
        assert plain(clean(whole)) == expected
        for done, cursor in enumerate(whole.cursors, 1):
            rest = read(each, file, 13, cursor=cursor)
            assert (plain(clean(rest)), rest.cursors) == (expected[done:], whole.cursors[done:])


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][0].splittable])
def test_ranges_give_each_record_once_and_resume(name):
    format, data, expected = CASES[name]
    for border in range(1, len(data), 1 + len(data) // 300):
        assert plain(clean(in_ranges(format, data, [border]))) == expected
    edges = len(data) // 10, len(data) * 9 // 10
    middle = drain(format.between(Memory(data), *edges))
    assert middle.items
    for done, cursor in enumerate(middle.cursors, 1):
        assert plain(clean(drain(format.between(Memory(data), *edges, cursor)))) == plain(middle.items[done:])


@every_case
def test_every_cut_is_noticed_where_the_format_can_tell(name):
    format, data, expected = CASES[name]
    unnoticed = {
        "tfrecord": {0, *read(format, data).cursors},
        "tokens": range(0, 120, 2),
        "tokens-tail": range(0, 120, 2),
        "tokens-npy": (0, 2, 4),
        "parser": range(0, 120, 4),
    }.get(name, ())
    for cut in range(0, len(data), 1 + len(data) // 2000):
        outcome = read(format, data[:cut], 61)
        assert repr(outcome) == repr(drain(format.records(Memory(data[:cut], sized=False))))
        assert bool(outcome.error) == (cut not in unnoticed), cut
        assert not outcome.error or place(outcome.error) <= cut
        if "tokens-" not in name:
            assert plain(outcome.items) == expected[: len(outcome.items)]


@every_case
@pytest.mark.filterwarnings("ignore:.*invalid .* (sequence|literal)")
def test_mutated_input_gives_records_or_format_errors_however_it_is_cut(name):
    format, data, expected = CASES[name]
    rng = random.Random(name)
    for _ in range(150):
        changed = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(changed))
            changed[at : at + rng.choice([1, 1, 1, 0, 4])] = rng.choice([rng.randbytes(1), b"\xff" * 4, b"9"])
        outcome = read(format, changed := bytes(changed))
        assert repr(read(format, changed, 7, 100)) == repr(outcome)
        if format.splittable:
            assert repr(in_ranges(format, changed, sorted(rng.sample(range(1, len(changed)), 3)))) == repr(
                outcome
            )
        if name == "tfrecord":
            assert all(plain(item) in expected for item in outcome.items)


@pytest.mark.parametrize("name", ["tfrecord", "zip", "npy", "tokens-npy", "parser"])
def test_they_resume_and_split_over_ranks(tmp_path, name):
    format, data, expected = CASES[name]
    (path := tmp_path / f"file.{name}").write_bytes(data)
    pipeline, seen = ad.read(str(path), format=None if name in ("tfrecord", "zip", "npy") else format), []
    for rank in range(2):
        options = {"rank": rank, "world_size": 2, "uneven": "allow"}
        with ad.Loader(pipeline, **options) as first, ad.Loader(pipeline, **options) as second:
            seen += itertools.islice(first, 1)
            second.load_state_dict(first.state_dict())
            seen += second
    assert sorted(plain(seen), key=repr) == sorted(expected, key=repr)


@pytest.mark.parametrize(
    ("format", "name", "problem"),
    [
        (TFRecord(max_record_bytes=20), "tfrecord", "TFRecord(max_record_bytes=20)"),
        (Zip(max_record_bytes=20), "zip-stored", "Zip(max_record_bytes=20)"),
        (Zip(max_directory_bytes=99), "zip", "Zip(max_directory_bytes=99)"),
        (Tar(group=False, max_record_bytes=2), "tar", "Tar(max_record_bytes=2)"),
        (Npy(max_record_bytes=11), "npy", "Npy(max_record_bytes=11)"),
        (Npy(max_record_bytes=99), "npy-fortran", "Fortran order"),
        (Npy(max_header_bytes=9), "npy", "Npy(max_header_bytes=9)"),
        (Tokens("int32", 4), "npy", "holds uint16"),
        (Npy(), "tokens", "not a .npy file"),
        (TFRecord(), "zip", "not a TFRecord file"),
        (Zip(), "npy", "not a zip archive"),
    ],
)
def test_a_limit_or_a_wrong_format_is_named(format, name, problem):
    outcome = read_every_way(format, CASES[name][1])
    assert problem in (outcome.error or outcome.spoilt[0][1])


def test_descriptions_tell_apart_what_changes_records_and_no_limit():
    formats = [
        TFRecord(),
        TFRecord(raw=True),
        Zip(),
        Zip(group=False),
        Tar(),
        Tar(group=False),
        Parser(pairs),
    ]
    formats += [Parser(list), Tokens("u2", 4), Tokens("u4", 4), Tokens("u2", 5), Tokens("u2", 4, tail="keep")]
    assert len({format.describe() for format in formats}) == len(formats)
    assert Tokens(np.uint16, 4, max_record_bytes=99).describe() == Tokens("uint16", 4).describe()


def test_examples_hold_what_protobuf_wrote():
    numbers = [sign * (1 << bits) for bits in range(63) for sign in (1, -1)] + [2**63 - 1, -(2**63)]
    row = {"i": numbers, "i2": numbers[-2:], "i0": [], "fé": [1.5, float("inf")], "b": [b"", bytes(300)]}
    first, empty = clean(read(TFRecord(), tfrecord(example(row), b"")))
    assert (plain(first), empty) == (row, {})
    assert (first["i"].dtype, first["i0"].dtype, first["fé"].dtype) == (np.int64, np.int64, np.float32)
    unpacked = b"\x0a\x0e\x0a\x0c\x0a\x01i\x12\x07\x1a\x05\x08\x01\x08\xac\x02"
    assert Example.FromString(unpacked).features.feature["i"].int64_list.value == [1, 300]
    assert plain(read(TFRecord(), tfrecord(unpacked)).items) == [{"i": [1, 300]}]


def test_a_mutated_example_with_a_right_checksum_is_refused_or_agrees_with_protobuf():
    rng, data, accepted = random.Random(0), example({**ROWS[3], "i": list(range(0, 9000, 200))}), 0
    for _ in range(600):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] = rng.randrange(256)
        outcome = read(TFRecord(), tfrecord(bytes(changed)))
        assert len(outcome.items) + len(outcome.spoilt) == 1
        for item in outcome.items:
            accepted += 1
            for name, feature in Example.FromString(bytes(changed)).features.feature.items():
                kind = feature.WhichOneof("kind") or "bytes_list"
                np.testing.assert_array_equal(item[name], getattr(feature, kind).value)
    assert 0 < accepted < 600


def test_a_bad_tfrecord_spoils_itself_and_a_bad_length_the_rest():
    data = tfrecord(b"one", b"two", b"three")
    outcome = read(TFRecord(raw=True), data.replace(b"two", b"twO"))
    assert (outcome.items, place(outcome.spoilt[0][1]), outcome.error) == ([b"one", b"three"], 19, "")
    outcome = read(TFRecord(raw=True), data[:19] + b"\4" + data[20:])
    assert (outcome.items, place(outcome.error)) == ([b"one"], 19)
    assert "raw=True" in read(TFRecord(), tfrecord(example(ROWS[0]) + b"\x12\x00")).spoilt[0][1]


def test_a_zip_takes_three_requests_however_many_members_it_has(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    members = [(f"{i:060}.a", b"%d" % i * 400) for i in range(1500)]
    source = Memory(zipped(members), 5000)
    assert plain(clean(drain(Zip(group=False).records(source)))) == members
    assert len(source.asked) == 3


def test_a_changed_zip_member_spoils_only_its_sample():
    outcome = read_every_way(Zip(), CASES["zip-stored"][1].replace(b"55555", b"55505"))
    assert plain(outcome.items) == SAMPLES[:2] + SAMPLES[3:]
    assert "'d/2.b' is corrupt" in outcome.spoilt[0][1]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zip_member_is_not_inflated_beyond_its_stated_size(method):
    data = zipped([("k.a", bytes(16_000_000))], method).replace(
        struct.pack("<I", 16_000_000), struct.pack("<I", 9)
    )
    tracemalloc.start()
    try:
        outcome, peak = read(Zip(), data), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "corrupt" in outcome.spoilt[0][1]
    assert peak < 8 << 20


@pytest.mark.parametrize(
    "format", [Tokens("int64", 8192), TFRecord(raw=True), Parser(lambda file: iter(file.read1, b""))]
)
def test_a_file_that_inflates_hugely_is_streamed(format):
    data = gzip.compress(tfrecord(bytes((1 << 20) - 16))) * 128
    tracemalloc.start()
    try:
        count = sum(len(records.items) for records in Gzipped(format).records(Memory(data)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count >= 128
    assert peak < 48 << 20


def test_zips_that_would_lose_or_repeat_data_are_refused():
    inner = zipped(MEMBERS)
    assert "other data in front" in read(Zip(), inner + inner).error
    outer = zipped([("k.zip", inner)], zipfile.ZIP_STORED)
    assert "other data in front" in read(Zip(), outer[: outer.index(inner) + len(inner)]).error
    assert "no samples" in read(Zip(), zipped([("README", b"x")])).error
    assert "repeats" in read(Zip(), zipped([("k.a", b"x"), ("k.A", b"y")])).spoilt[0][1]
    assert "max_held_bytes=9" in read(Gzipped(Zip(max_held_bytes=9)), gzip.compress(inner)).error
    assert clean(read(Zip(), zipped([]))) == []
    data = zipped([("k.a", b"x"), ("k.b", b"x")], zipfile.ZIP_STORED)
    shared = read(Zip(group=False), data.replace(struct.pack("<I", 34) + b"k.b", bytes(4) + b"k.a"))
    assert (len(shared.items), "overlaps" in shared.spoilt[0][1]) == (1, True)


def test_a_blob_of_a_signed_url_ends_in_its_own_extension():
    source = Memory(zipped([("k.json", b"1")]), url="https://example.com/a.zip?signature=x")
    assert drain(Zip(group=False).records(source)).items == [
        ad.Blob("https://example.com/a.zip/k.json", b"1")
    ]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">f4").reshape(2, 3, 4),
        np.arange(24).reshape(2, 3, 4).T,
        np.arange(5000) % 2 == 0,
        np.arange(3).astype("M8[ms]"),
        np.array([(1, 2.5), (3, 4.5)], [("a", ">i2"), ("b", "<f8")]),
        np.zeros((0, 3)),
        np.zeros((2, 200_000)),
    ],
)
def test_rows_are_those_of_numpy(array):
    rows = clean(read(Npy(), npy(array), 100_000))
    assert plain(rows) == array.tolist()
    assert all(row.dtype.isnative for row in rows)
    assert all(row.flags.owndata and row.flags.writeable for row in rows if row.ndim)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (npy(np.array([{}], object)), "pickled"),
        (npy(np.array([(1, {})], [("a", "i4"), ("b", "O")])), "pickled"),
        (npy(np.array(3)), "no rows"),
        (npy(TABLE) * 2, "followed by something else"),
        (with_header(f"{{'descr': '<u2', 'fortran_order': False, 'shape': ({10**18}, 0)}}"), "no rows"),
        (with_header("{'descr': '<u2', 'fortran_order': False, 'shape': (-1,)}"), "corrupt"),
        (with_header("{'descr': 'M8[s/0]', 'fortran_order': False, 'shape': (1,)}"), "corrupt"),
        (with_header("{'descr': str('<u2'), 'fortran_order': False, 'shape': (0,)}"), "corrupt"),
        (with_header("(" * 30_000), "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_array_that_cannot_be_read_is_refused(data, problem):
    assert problem in read(Npy(), data).error


def test_a_range_of_tokens_fetches_the_announced_bytes_and_little_else():
    format, source = Tokens("uint16", 100), Memory(npy(np.arange(50_000, dtype="<u2")))
    blocks = clean(drain(format.between(source, 50_000, 60_000)))
    assert np.array_equal(np.concatenate(blocks), np.arange(25_000, 30_000))
    assert blocks[0].dtype == np.int64
    assert source.asked == [(0, 4096), format.first_range(50_000, 60_000), (60_000, 60_128)]


@pytest.mark.parametrize(
    "arguments", [("float32", 4), ("uint17", 4), ("u2", 4, 4), ("uint16", 0), ("u2", 1.5)]
)
def test_tokens_checks_its_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=r"Tokens\("):
        Tokens(*arguments)


def test_a_parser_may_wrap_seek_and_close_its_file():
    def words(file):
        with io.TextIOWrapper(file, "utf-8") as text:
            yield from text

    def members(file):
        with zipfile.ZipFile(file) as inner:
            return [(name, inner.read(name)) for name in inner.namelist()]

    assert clean(read_every_way(Parser(words), "é\nb".encode())) == ["é\n", "b"]
    assert "UnicodeDecodeError" in read_every_way(Parser(words), b"a\n\xff").error
    large = [("large", bytes(2 << 20)), *MEMBERS]
    assert clean(read(Parser(members), zipped(large, zipfile.ZIP_STORED), 70_000)) == large


def test_a_parser_cannot_hide_a_broken_connection():
    def forgiving(file):
        try:
            yield file.read()
        except OSError:
            yield b"made up"

    with pytest.raises(ConnectionError):
        next(Parser(forgiving).records(Failing(b"abc")))


def test_mistakes_in_a_parser_are_explained():
    with pytest.raises(ad.Error, match="must yield records"):
        read(Parser(lambda file: file.read()), b"abc")
    with pytest.raises(ad.Error, match="same records every time"):
        read(Parser(pairs), b"abcd", cursor=2)
    outcome = read(Parser(pairs), b"abcde")
    assert (len(outcome.items), "pairs failed after 1 records" in outcome.error) == (1, True)
