import codecs
import gzip
import itertools
import json
import random

import pytest
from format_harness import Failing, Memory, clean, drain, place, read, read_every_way

from asyncdata import Jsonl, Lines

ENCODINGS = pytest.mark.parametrize(
    ("encoding", "bom"),
    [
        ("utf-8", b""),
        ("utf-8", codecs.BOM_UTF8),
        ("utf-16-le", codecs.BOM_UTF16_LE),
        ("utf-16-be", codecs.BOM_UTF16_BE),
    ],
    ids=["utf8", "utf8-bom", "utf16-le", "utf16-be"],
)
FORMATS = pytest.mark.parametrize("format", [Jsonl(), Lines(keep_blank=True)], ids=["jsonl", "lines"])
# With characters that `str.splitlines` splits at, and some that hold the byte of LF in UTF-16.
ALPHABET = 'ab {}[]"\\é猫😀\u2028\x85\x0c\u0a0a\u010a\u0a01'


def random_value(rng: random.Random, depth: int = 2):
    text = "".join(rng.choices(ALPHABET, k=rng.randrange(8)))
    if depth and rng.random() < 0.6:
        values = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([values, {f"{text}{i}": value for i, value in enumerate(values)}])
    return rng.choice([text, None, True, rng.randint(-9, 9), rng.getrandbits(80), rng.uniform(-1e9, 1e9)])


def random_text(seed: int, count: int) -> tuple[str, list[str]]:
    """A text of JSON values and blank lines with both line endings, and its lines."""
    rng = random.Random(seed)
    lines = []
    for _ in range(count):
        value = random_value(rng)
        lines.append(json.dumps([value] if seed % 2 else value, ensure_ascii=False))
        if seed % 2 == 0 and rng.random() < 0.3:
            lines.append(rng.choice(["", " \t"]))
    text = "".join(line + rng.choice(["\n", "\r\n"]) for line in lines)
    return (text + "[0]", [*lines, "[0]"]) if seed % 3 else (text, lines)


def model(format, lines: list[str]) -> list:
    return [json.loads(line) for line in lines if line.strip()] if format == Jsonl() else lines


@FORMATS
@ENCODINGS
def test_any_pieces_give_the_records_of_the_model(format, encoding, bom):
    for seed in range(6):
        text, lines = random_text(seed, 20)
        assert repr(clean(read_every_way(format, bom + text.encode(encoding)))) == repr(model(format, lines))


@FORMATS
@ENCODINGS
def test_every_cursor_resumes_into_the_rest(format, encoding, bom):
    data = bom + random_text(2, 25)[0].encode(encoding)
    whole = read(format, data)
    for done, cursor in enumerate(whole.cursors, 1):
        source = Memory(data, 97)
        rest = drain(format.records(source, cursor))
        assert (clean(rest), rest.cursors) == (whole.items[done:], whole.cursors[done:])
        assert source.asked == [(0, 4), (format.first_byte(cursor), None)]


@FORMATS
@ENCODINGS
def test_a_split_at_any_byte_gives_each_record_and_each_damage_once(format, encoding, bom):
    data = bom + '[1]\n\n"\u0a0a\u010a\u0a01"\r\n{bad\n2\n3\n \n{"é": 4}'.encode(encoding)
    whole = read(format, data)
    rng = random.Random(0)
    splits = [[at] for at in range(len(data) + 1)] + [range(len(data))]
    splits += [sorted(rng.choices(range(len(data)), k=3)) for _ in range(20)]
    for split in splits:
        source = Memory(data, rng.choice([1, 5, 1000]), sized=rng.random() < 0.5)
        parts = [drain(format.between(source, *span)) for span in itertools.pairwise([0, *split, len(data)])]
        assert [item for part in parts for item in part.items] == whole.items
        assert [cursor for part in parts for cursor in part.cursors] == whole.cursors
        assert [place(m) for part in parts for _, m in part.spoilt] == [place(m) for _, m in whole.spoilt]
        assert source.open == 0


@FORMATS
def test_every_cursor_of_a_range_resumes_into_the_rest_of_the_range(format):
    data = random_text(4, 30)[0].encode()
    for start, stop in itertools.pairwise([0, len(data) // 3, 2 * len(data) // 3, len(data)]):
        part = drain(format.between(Memory(data), start, stop))
        assert part.items
        for done, cursor in enumerate(part.cursors, 1):
            assert clean(drain(format.between(Memory(data, 50), start, stop, cursor))) == part.items[done:]


def test_a_range_reads_little_more_than_itself_unless_its_last_line_is_long():
    long = "x" * 500_000
    data = b"short\n" * 100_000 + long.encode() + b"\nlast\n"
    source = Memory(data)
    assert clean(drain(Lines().between(source, 600, 1200))) == ["short"] * 100
    assert source.asked == [(0, 4), Lines().first_range(600, 1200)]
    assert source.served < 70_000
    assert clean(drain(Lines().between(source, 599_990, 600_001))) == ["short", long]
    inside = Memory(data)
    assert clean(drain(Lines().between(inside, 600_001, 600_100))) == []
    assert inside.served < 70_000


def test_a_file_of_several_megabytes():
    rows = [{"id": i, "text": "é" * (i % 900)} for i in range(5000)]
    data = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    outcome = read(Jsonl(), data + b"oops\n")
    assert outcome.items == rows
    assert f"line 5001, byte {len(data)}:" in outcome.spoilt[0][1]


def test_lines_end_only_at_lf_or_crlf_and_keep_their_spaces():
    data = " a \r\n\r\nb\rc\u2028d\x0c\n \t\n\ne\r\r\nf".encode()
    lines = [" a ", "", "b\rc\u2028d\x0c", " \t", "", "e\r", "f"]
    assert clean(read_every_way(Lines(keep_blank=True), data)) == lines
    assert clean(read_every_way(Lines(), data)) == [line for line in lines if line.strip()]


@FORMATS
@pytest.mark.parametrize("data", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_has_no_records(format, data):
    assert clean(read_every_way(format, data)) == []


@pytest.mark.parametrize(
    "line",
    [
        "NaN",
        '{"a": -Infinity}',
        '["\\ud800"]',
        "[1e999]",
        f"[{2**200}]",
        "[-0.0]",
        '{"a": 1, "a": 2}',
        "null",
    ],
)
def test_values_come_out_as_from_python_json(line):
    data = f"[0]\n{line}\n[1]\n".encode()
    assert repr(clean(read_every_way(Jsonl(), data))) == repr([[0], json.loads(line), [1]])


@FORMATS
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_left_by_joining_files_is_ignored(format, encoding):
    files = ["[1]\n", '[2]\r\n"\ufeff"\n', "\n", "[3]\n"]
    data = b"".join(text.encode(encoding) for text in files)
    assert clean(read_every_way(format, data)) == model(format, ["[1]", "[2]", '"\ufeff"', "", "[3]"])


@FORMATS
@ENCODINGS
@pytest.mark.parametrize("text", ["[1]\r[2]\r", "[1]\r[2]", "[1]\r"])
def test_a_file_whose_lines_end_at_cr_is_refused(format, encoding, bom, text):
    data = bom + text.encode(encoding)
    outcome = read_every_way(format, data)
    [(_, message)] = outcome.spoilt
    assert outcome.items == []
    assert "Convert its line endings to LF" in message
    assert drain(format.between(Memory(data), 0, 1)) == outcome
    assert clean(drain(format.between(Memory(data), 1, len(data)))) == []


def test_a_bare_cr_is_text_in_a_file_that_has_an_lf():
    assert clean(read_every_way(Lines(), b"a\rb\nc\rd")) == ["a\rb", "c\rd"]


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ([b'{"a": 1,}'], "Remove the trailing comma"),
        ([b"[1, 2 , ]"], "Remove the trailing comma"),
        ([b'{"a": 1},'], "Remove the trailing comma"),
        ([b'{"a": ",}" 1}'], "exactly one whole value"),
        ([b"# exported today"], "no comments"),
        ([b"  // exported today"], "no comments"),
        ([b"```json"], "Markdown"),
        ([b"{} {}"], "exactly one whole value"),
        ([b'{"a":', b"1}"], "not valid JSON"),
        ([b'{} {"a": [1]', b"}"], "not valid JSON"),  # as many values as lines
        ([b'{} ["]', b'["]'], "not valid JSON"),
        ([b'["\t"]'], "control character"),
        ([b"{}\r{}"], "bare CR"),
        ([b"[", b"]"], "one JSON document"),
        ([b'["caf\xe9"]'], "not valid UTF-8"),
        ([b"[" + b"1" * 5000 + b"]"], "digits"),
    ],
)
def test_a_bad_json_line_is_reported_in_its_place(lines, problem):
    outcome = read_every_way(Jsonl(), b"\n".join([b"[0]", b"[1]", *lines, b"[2]", b""]))
    assert (outcome.items, outcome.error) == ([[0], [1], [2]], "")
    assert [before for before, _ in outcome.spoilt] == [2] * len(lines)
    assert outcome.spoilt[0][1].startswith("s3://bucket/file, line 3, byte 8: ")
    assert problem in outcome.spoilt[0][1]


def test_a_cut_within_a_json_object_is_reported():
    line = '{"text": "é", "n": 12}'.encode()
    for cut in range(1, len(line)):
        outcome = read(Jsonl(), b"[0]\n" + line[:cut])
        [(before, message)] = outcome.spoilt
        assert (before, place(message)) == (1, 4)
    assert "may be cut short" in message


def test_a_line_in_another_encoding_spoils_only_itself():
    outcome = read_every_way(Lines(), b"one\ntwo\ncaf\xe9\nfour\n")
    assert outcome.items == ["one", "two", "four"]
    [(before, message)] = outcome.spoilt
    assert (before, place(message)) == (2, 8)
    assert "at byte 11" in message


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (gzip.compress(b"text\n", mtime=0), "format='lines.gz'"),
        (b"\x28\xb5\x2f\xfd\n...\n", "zstd"),
        ("one\ntwo\n".encode("utf-32"), "UTF-32"),
        ("one\ntwo\n".encode("utf-16-le"), "without a byte order mark"),
    ],
    ids=["gzip", "zstd", "utf32", "utf16"],
)
def test_a_file_that_is_not_readable_text_is_refused_once(data, problem):
    outcome = read_every_way(Lines(), data)
    assert (outcome.items, place(outcome.error)) == ([], 0)
    assert problem in outcome.error
    assert clean(drain(Lines().between(Memory(data), 1, len(data)))) == []


def test_the_length_limit_is_exact():
    outcome = read_every_way(Lines(max_record_bytes=6), b"a\n12345\n123456\nb\n123456")
    assert outcome.items == ["a", "12345", "b", "123456"]
    assert outcome.spoilt == [
        (2, "s3://bucket/file, line 3, byte 8: the line is longer than Lines(max_record_bytes=6).")
    ]


def test_a_long_line_is_refused_before_its_end():
    source = Memory(b"x" * 1_000_000, 1000)
    assert "max_record_bytes=5000" in str(next(Jsonl(max_record_bytes=5000).records(source)))
    assert source.served == 6000


@pytest.mark.parametrize("depth", [513, 200_000])
def test_deep_nesting_is_refused(depth):
    allowed, deep = b"[" * 512 + b"]" * 512, b'{"a":' * depth + b"1" + b"}" * depth
    outcome = read(Jsonl(), b"\n".join([b"[]", allowed, deep, b"[]", b""]))
    [(before, message)] = outcome.spoilt
    assert (before, len(outcome.items)) == (2, 3)
    assert "Jsonl(max_depth=512)" in message


def test_only_real_nesting_counts():
    rows = [[], ['[[[["[[[[', "\\", "{{{{"], [[1], [2], [3], [4]]]
    data = "".join(json.dumps(row) + "\n" for row in [*rows, ["\\", "]]]", [[1]]]]).encode()
    outcome = read_every_way(Jsonl(max_depth=2), data)
    assert (outcome.items, len(outcome.spoilt)) == (rows, 1)


def test_nesting_beyond_the_recursion_limit_is_a_format_error():
    [(_, message)] = read(Jsonl(max_depth=10**6), b"[]\n" + b"[" * 200_000 + b"]" * 200_000 + b"\n").spoilt
    assert "recursion limit" in message


def test_complete_lines_are_handed_over_before_waiting_for_bytes():
    lines = []
    with pytest.raises(ConnectionError):
        for records in Lines().records(Failing(b"one\ntwo\nthree\nfo")):
            lines += records.items
    assert lines == ["one", "two", "three"]
