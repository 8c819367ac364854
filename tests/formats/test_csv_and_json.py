import csv
import io
import json
import random
import tracemalloc

import pytest
from format_harness import Memory, clean, place, read, read_every_way

import asyncdata as ad
from asyncdata import Csv, Json
from asyncdata.formats import check_format

ENCODINGS = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
ALPHABET = 'ab ,;\t\n\r""\\\\[]{}é😀\0\u0a0a\u2c22\u225c'
ROWS = [{"id": "007", "note": "null"}, {"id": "2", "note": "NA"}]


def word(rng: random.Random) -> str:
    return "".join(rng.choices(ALPHABET, k=rng.randrange(6)))


def table(seed: int, **dialect) -> tuple[str, list[dict]]:
    rng, out = random.Random(seed), io.StringIO()
    rows = [{name: word(rng) for name in "abc"} for _ in range(8)]
    writer = csv.DictWriter(out, "abc", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue(), rows


def values(seed: int) -> list:
    rng = random.Random(seed)
    plain = [None, 2**70, -0.0, float("nan"), float("inf"), [], {}, word(rng)]
    return [{word(rng): [word(rng), rng.choice(plain)]} for _ in range(4)] + rng.sample(plain, 3)


def read_and_resume(format, data: bytes):
    whole = read_every_way(format, data)
    for done, cursor in enumerate(whole.cursors, 1):
        rest = read(format, data, 37, cursor=cursor)
        assert (repr(rest.items), rest.cursors) == (repr(whole.items[done:]), whole.cursors[done:])
        assert [place(m) for _, m in rest.spoilt] == [place(m) for at, m in whole.spoilt if at >= done]
        assert (rest.error and place(rest.error)) == (whole.error and place(whole.error))
    return whole


@ENCODINGS
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("format", [Csv(), Csv(max_header_bytes=40)], ids=["within-head", "beyond-head"])
def test_what_python_csv_writes_reads_back(encoding, delimiter, format):
    for seed, quoting in enumerate([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]):
        text, rows = table(seed, delimiter=delimiter, quoting=quoting)
        assert clean(read_and_resume(format, text.encode(encoding))) == rows


@pytest.mark.parametrize(
    "text",
    [
        "id,note\n007,null\n2,NA",
        "\n \nid,note\r\n\r\n007,null\n  \n\ufeff2,NA\n\n",
        "Report\n\nid,note\n007,null\n2,NA\n",
        "Report,\n,\nid,note\n007,null\n2,NA\n",
        "Report, May\nid;note\n007;null\n2;NA\n",
        "sep=;\nid;note\n007;null\n2;NA\n",
    ],
)
def test_a_table_as_people_save_it(text):
    assert clean(read_and_resume(Csv(), text.encode())) == ROWS


@pytest.mark.parametrize(
    ("text", "advice", "format", "rows"),
    [
        ("a;b,c\n1;2,5\n", "delimiter=';'", Csv(delimiter=";"), [{"a": "1", "b,c": "2,5"}]),
        ("x, y, z\na,b\n1,2\n", "skip_lines=", Csv(skip_lines=1), [{"a": "1", "b": "2"}]),
        ("a\n1,5\n2,5\n", "delimiter=", Csv(delimiter=";"), [{"a": "1,5"}, {"a": "2,5"}]),
        ('a\tb\n"x" y\t2\n', "quote=None", Csv(quote=None), [{"a": '"x" y', "b": "2"}]),
        ('a\n"x\n', "quote=None", Csv(quote=None), [{"a": '"x'}]),
        ("1,1\n2,3\n", "header=False", Csv(header=False), [("1", "1"), ("2", "3")]),
        ("a,a\n2,3\n", "header=[", Csv(header=["a", "b"], skip_lines=1), [{"a": "2", "b": "3"}]),
    ],
)
def test_an_ambiguous_table_names_the_option_that_settles_it(text, advice, format, rows):
    outcome = read_every_way(Csv(), text.encode())
    assert outcome.items == []
    assert advice in (outcome.error or outcome.spoilt[0][1])
    assert clean(read_and_resume(format, text.encode())) == rows


def test_a_tsv_file_with_another_delimiter_is_refused():
    data = b"a;b\n1;2\n"
    assert "Csv(delimiter=';')" in read(check_format("tsv"), data).error
    assert clean(read(Csv(delimiter="\t"), data)) == [{"a;b": "1;2"}]
    assert clean(read(check_format("tsv"), b"a\n1;2\n3;4\n")) == [{"a": "1;2"}, {"a": "3;4"}]


def test_a_single_column_is_not_taken_for_a_title():
    cells = ["one", "two", "three", "a;b", "c;d"]
    assert clean(read(Csv(), "\n".join(["text", *cells]).encode())) == [{"text": cell} for cell in cells]


def test_types_are_given_where_asked_for():
    format = Csv(types={"n": int, "x": float, "ok": bool, "s": str})
    outcome = read(format, b'n,x,ok,s\n007,1e3,TRUE,007\nNA,,null,NA\n1,"1,5",0,\n')
    assert (
        repr([list(row.values()) for row in outcome.items])
        == "[[7, 1000.0, True, '007'], [None, None, None, 'NA']]"
    )
    assert "line 4, byte 38: column 'x' holds '1,5'" in outcome.spoilt[0][1]
    assert clean(read(Csv(header=False, types={1: int}), b"1,2\n")) == [("1", 2)]
    assert "names 'n'" in read(format, b"x,ok,s\n").error


def test_a_bad_row_spoils_only_itself():
    outcome = read_and_resume(Csv(), b'a,b\n"1\n",2\n3\n4,5,6\n"\xe9\n",7\n"8"x,9\n5" nail,0\n')
    assert outcome.items == [{"a": "1\n", "b": "2"}, {"a": '5" nail', "b": "0"}]
    assert [message.split(", ")[1] for _, message in outcome.spoilt] == [f"line {n}" for n in (4, 5, 6, 8)]


def test_after_a_resume_an_error_names_its_byte_and_no_line():
    data = b"a,b\n" + b"1,2\n" * 9 + b"3\n"
    ((_, message),) = read(Csv(max_header_bytes=12), data, cursor=36).spoilt
    assert ("line" in message.partition(": ")[0], place(message)) == (False, 40)


def test_a_cell_may_be_longer_than_python_csv_allows():
    cell = "x\n" * 10 + "y" * 600_000
    assert clean(read(Csv(), f'a\n"{cell}"\n'.encode())) == [{"a": cell}]
    with pytest.raises(csv.Error, match="field limit"):  # The user's own readers keep theirs.
        next(csv.reader([cell[20:]]))


@ENCODINGS
def test_a_bare_cr_is_text_and_a_mark_is_dropped_only_before_a_row(encoding):
    text = 'a,b\n\r1,2\r3\r\n\ufeff"4\r\r\n\ufeff",5\n6,7\r8'
    rows = clean(read_and_resume(Csv(), text.encode(encoding)))
    assert [list(row.values()) for row in rows] == [["\r1", "2\r3"], ["4\r\r\n\ufeff", "5"], ["6", "7\r8"]]
    assert "bare CR" in read(Csv(), 'a,"b"\r1,"2\n"\r'.encode(encoding)).error


def test_a_long_table_is_streamed():
    source = Memory(b"a,b\n" + b'"1\n",2\n' * 500_000, 10_001)
    assert next(Csv().records(source)).items[0] == {"a": "1\n", "b": "2"}
    assert source.served < 2 << 20


@pytest.mark.parametrize(
    ("format", "data", "limit"),
    [
        (Csv(max_header_bytes=99), b"a" * 10**6, "max_header_bytes=99"),
        (Csv(max_header_bytes=99, max_record_bytes=999), b"a\n" + b"x" * 10**6, "max_record_bytes=999"),
        (Csv(max_header_bytes=99, max_record_bytes=999), b'a\n"' + b"\n" * 10**6, "max_record_bytes=999"),
        (Json(max_record_bytes=999), b"[" * 10**6, "Json(max_record_bytes=999)"),
        (Json(), b"[" * 9000 + b"]" * 9000, "Json(max_depth=512)"),
        (Csv(), b"a,b\r1,2\r", "bare CR"),
    ],
    ids=["header", "line", "cell", "value", "depth", "cr"],
)
def test_what_cannot_be_read_is_refused_early(format, data, limit):
    source = Memory(data, 1000)
    with pytest.raises(ad.FormatError) as refusal:
        raise next(format.records(source))
    assert limit in str(refusal.value)
    assert source.served < 70_000


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "ab"},
        {"delimiter": '"'},
        {"header": "a"},
        {"header": ["a", "a"]},
        {"types": {"a": list}},
        {"types": {0: int}},
        {"skip_lines": -1},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Csv(**options)


def test_descriptions_hold_the_options_and_no_limits():
    assert (Csv(max_record_bytes=9).describe(), Json(max_depth=9).describe()) == ("csv", "json")
    format = Csv(delimiter=";", header=False, quote=None, skip_lines=0, types={1: int, 0: bool})
    expected = "csv(delimiter=';', header=False, quote=None, skip_lines=0, types={0: 'bool', 1: 'int'})"
    assert format.describe() == expected


@ENCODINGS
@pytest.mark.parametrize("indent", [None, 2])
def test_what_python_json_writes_reads_back(encoding, indent):
    items = values(indent or 0)
    whole = json.dumps(items, indent=indent, ensure_ascii=False)
    one_by_one = "".join(json.dumps(item, indent=indent) + "\r\n" for item in items[:4])
    for text, expected in (whole, items), (one_by_one, items[:4]), (" [ ]\n", []), ("", []), ("{}", [{}]):
        assert repr(clean(read_and_resume(Json(), text.encode(encoding)))) == repr(expected)


def test_a_long_array_is_streamed():
    items = [{"id": i, "text": '\\"' * (i % 99)} for i in range(5000)]
    data = json.dumps(items).encode()
    source = Memory(data, 10_000)
    assert next(Json().records(source)).items[0] == items[0]
    assert source.served < 80_000
    whole = read(Json(), data)
    assert clean(whole) == items
    assert clean(read(Json(), data, cursor=whole.cursors[3999])) == items[4000:]


def test_a_cut_at_any_byte_of_an_array_is_an_error():
    items = [{"a": 'é"]'}, 123, [4, 5]]
    data = json.dumps(items, ensure_ascii=False).encode()
    for cut in range(1, len(data)):
        outcome = read(Json(), data[:cut])
        assert (outcome.items, place(outcome.error)) == (items[: len(outcome.items)], cut)


@pytest.mark.parametrize(
    ("data", "items", "at", "problem"),
    [
        (b"[1,2,]", [1, 2], 5, "comma too many"),
        (b"[1, 2 3, 4]", [1], 6, "not valid JSON"),
        (b"[1}", [1], 2, "brace"),
        (b"[1] x", [1], 4, "more text"),
        (b"[1,2]\n[3,4]\n", [], 0, "format='jsonl'"),
        (b"// note\n[1]", [], 0, "comments"),
        (b'{\n"a": 1}\n{\n"a"', [{"a": 1}], 15, "cut short"),
    ],
)
def test_bad_json_ends_the_file(data, items, at, problem):
    outcome = read_and_resume(Json(), data)
    assert (outcome.items, place(outcome.error)) == (items, at)
    assert problem in outcome.error


@pytest.mark.parametrize(
    "data", [b'[1,"\xe9",[[[0]]],"long, long, long",2]', b'1\n{bad\n[[[0]]]\n"long, long, long"\n2']
)
def test_some_damage_spoils_only_its_value(data):
    outcome = read_and_resume(Json(max_depth=2, max_record_bytes=9), data)
    assert (outcome.items, len(outcome.spoilt), outcome.error) == ([1, 2], 3, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("format", "text"),
    [
        (Csv(max_record_bytes=60), table(3)[0]),
        (Json(max_record_bytes=90), json.dumps(values(3)[2:])),
        (Json(max_record_bytes=90), '{\n"a": ["\\\\", 1]\n}\n' * 3),
    ],
    ids=["csv", "array", "objects"],
)
def test_mutated_files_give_records_or_format_errors_however_they_are_read(format, text, encoding):
    rng, damaged = random.Random(0), 0
    for _ in range(25):
        data = bytearray(text.encode(encoding))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choices(b'",\n\\[]{}\0\xff\xd8', k=rng.randrange(3))
        outcome = read_and_resume(format, bytes(data))
        damaged += bool(outcome.error or outcome.spoilt)
    assert damaged > 5


def test_files_are_read_by_their_extensions(tmp_path):
    (tmp_path / "a.CSV").write_text("id;note\n007;null\n2;NA\n")
    (tmp_path / "b.tsv").write_text("id\tnote\n007\tnull\n2\tNA\n")
    (tmp_path / "c.json").write_text(json.dumps(ROWS))
    assert list(ad.read(f"{tmp_path}/*")) == ROWS * 3


@pytest.mark.parametrize("ending", ["x\n", '"x\ny",z\n'])
def test_a_row_of_millions_of_cells_is_skipped_without_making_them(tmp_path, ending):
    sound = ('x,""' * 1000 + "\n") * 1100
    (tmp_path / "a.csv").write_text(f'a,b\n1,2\n{"xy," * 3_000_000}{ending}3,"{sound}"\n')
    tracemalloc.start()
    try:
        rows = list(ad.read(tmp_path, on_error=ad.Skip()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == [{"a": "1", "b": "2"}, {"a": "3", "b": sound.replace('""', '"')}]
    assert peak < 120 << 20  # The cells alone would take 170 MiB.
