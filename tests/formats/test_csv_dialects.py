"""Tables whose quotes or header could be taken in two ways."""

import csv
import io
import random
import re

import pytest
from format_harness import clean, read
from test_csv_and_json import read_and_resume

import asyncdata as ad
from asyncdata import Csv


def values(format, text):
    return [list(row.values()) for row in clean(read_and_resume(format, text.encode()))]


def advice(tmp_path, name, text):
    """The formats that the refusal suggests, in its order. `Skip` must not hide it."""
    (tmp_path / name).write_bytes(text.encode())
    with pytest.raises(ad.FormatError) as refusal:
        list(ad.read(tmp_path / name, on_error=ad.Skip(1)))
    return [eval(call) for call in re.findall(r"Csv\([^)]*\)", str(refusal.value)) if "..." not in call]


@pytest.mark.parametrize(
    "rows",
    [
        [["1", '"Hello'], ["2", "so"], ["3", '5 ft 6"']],
        [['"Hello', "1"], ["", "2"], ['5 ft 6"', "3"]],
        [["1", '"Hello'], ["2", "never closed"]],
        [["1", '"Hello'], ["2", '"Hi" there']],
        [['"Hello'], ["so"], ['5 ft 6"']],
    ],
)
@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", "|")])
def test_stray_quotes_join_no_rows(tmp_path, rows, name, delimiter):
    if len(rows[0]) == 1:
        name, delimiter = "a.tsv", "\t"
    text = "".join(delimiter.join(row) + "\n" for row in [["a", "b"][: len(rows[0])], *rows])
    assert values(advice(tmp_path, name, text)[0], text) == rows


def test_real_quotes_in_a_tsv_file_are_read(tmp_path):
    def written(rows):
        csv.writer(out := io.StringIO(), delimiter="\t").writerows([["a", "b"], *rows])
        return out.getvalue()

    rows = [["1", 'say "hi"'], ["2", "two\nlines"], ["x\ny", "a\ttab"], ["4", '"Hello']]
    assert values(Csv(), written(rows)) == rows
    rows = [["1", "if x:\n\treturn"]]
    assert values(advice(tmp_path, "a.tsv", written(rows))[1], written(rows)) == rows
    assert values(Csv(), 'a,b\n1,"Dear Al\nyes, please"\n') == [["1", "Dear Al\nyes, please"]]


@pytest.mark.parametrize("name", ["text", "movie genres"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("cells", [["a b", "c d"], ["Action Drama", "Comedy 2", "Horror War"]])
def test_one_column_with_delimiters_keeps_its_header(tmp_path, name, delimiter, cells):
    cells = [cell.replace(" ", delimiter) for cell in cells]
    if "2" in cells[1]:
        cells.append(f"Up{delimiter}It")
    text = "\n".join([name, *cells])
    as_header, as_title = advice(tmp_path, "a.csv", text)
    assert clean(read(as_header, text.encode())) == [{name: cell} for cell in cells]
    assert values(as_title, text) == [cell.split(delimiter) for cell in cells[1:]]


@pytest.mark.parametrize(
    "text",
    [
        "5.1,3.5\n4.9,3.0",
        "5.1,3.5",
        "1\n2\n3",
        "0,1\n1,0",
        "5.1,NA,setosa\n4.9,3.0,virginica",
        "1,good film\n2,bad film",
        "1e-3,-.5\n2e-3,.25",
        "img/001.jpg,cat\nimg/002.jpg,dog",
        "2024-01-02,rain\n2024-01-03,sun",
        "https://example.org/a,a cat\nhttps://example.org/b,a dog",
        "good,pos\nbad,neg\nfine,pos",
        "-,3.5\n4.9,3.0",
        "inf,3.5\n4.9,3.0",
        "#DIV/0!,3.5\n4.9,3.0",
        "0,1,cat\n0.5,0.2,dog\n0.7,0.1,cat",
        "0,1,cat\n0.5,0.2,dog",
        "Bob,1950\nAl,800",
    ],
)
def test_data_does_not_become_the_header(tmp_path, text):
    as_data, as_header = advice(tmp_path, "a.csv", text)
    first, *rest = rows = [tuple(line.split(",")) for line in text.split("\n")]
    assert clean(read(as_data, text.encode())) == rows
    assert clean(read(as_header, text.encode())) == [dict(zip(first, row, strict=True)) for row in rest]


@pytest.mark.parametrize(
    "text",
    [
        "country,2019,2020\nFR,1.5,2.5",
        "0,1\n0.5,0.25",
        ",0,1\n0,5,6",
        "id,1,5\n7,3,4",
        "x1,x2\n1,2",
        "word\nword",
        "sentence1,sentence2\nUp,Down",
    ],
)
def test_a_header_with_numbers_is_still_one(text):
    names, cells = (line.split(",") for line in text.split("\n"))
    assert clean(read(Csv(), text.encode())) == [dict(zip(names, cells, strict=True))]


@pytest.mark.parametrize(
    "text",
    [
        "word,translation\nhouse,Haus\nword,Wort",
        "image,text\na.jpg,a dog\nb.jpg,text",
        "country,2020\nFR,5",
        "country,2021,2020\nFR,5,4",
        "0,1,label\n0.5,0.2,dog",
        "#,who\n1,Al",
    ],
)
def test_an_ordinary_header_is_not_refused(text):
    assert clean(read(Csv(), text.encode())) == list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("text", ["movie tags\nAction|Drama\nComedy|1917\nHorror|300", "text\na;b\nc;1"])
def test_a_few_numbers_make_no_title_of_a_header(tmp_path, text):
    name, *cells = text.split("\n")
    assert clean(read(advice(tmp_path, "a.csv", text)[0], text.encode())) == [{name: cell} for cell in cells]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_title_above_a_plain_header_is_left_out(delimiter):
    text = "Sales report\nname,count\na,1".replace(",", delimiter)
    assert clean(read(Csv(), text.encode())) == [{"name": "a", "count": "1"}]


def test_the_header_of_a_joined_file_is_no_sample(tmp_path):
    (as_data,) = advice(tmp_path, "a.csv", text := "a,b\nx,y\na,b\nz,w\n")
    assert values(as_data, text) == [["x", "y"], ["a", "b"], ["z", "w"]]


def test_a_row_of_empty_cells_is_a_record_only_on_request(tmp_path):
    left_out, kept = advice(tmp_path, "a.csv", text := "a,b\n,y\n,\nz,\n")
    assert values(left_out, text) == [["", "y"], ["z", ""]]
    assert values(kept, text) == [["", "y"], ["", ""], ["z", ""]]
    assert (left_out.describe(), kept.describe()) == ("csv(keep_blank=False)", "csv")


def test_a_code_fence_is_named():
    assert "code fence" in read(Csv(), b"```csv\na,b\n1,2\n```\n").error


@pytest.mark.parametrize(
    "text",
    [
        "text,label,,\r\ngood,1,,\r\n",
        "text,label,,\r\n,,,\r\ngood,1,,\r\n,,,\r\n",
        "text,label,\ngood,1,\n",
        ",text,,label\n,good,,1\n",
        "text,label,,\ngood,1\n",
    ],
)
def test_a_spreadsheets_unused_columns_are_left_out(text):
    assert clean(read_and_resume(Csv(), text.encode())) == [{"text": "good", "label": "1"}]


def test_a_value_without_a_name_is_not_lost():
    assert clean(read(Csv(), b",a\n0,x\n")) == [{"": "0", "a": "x"}]
    assert clean(read(Csv(), b"a,b,,\nx,1,note,\n")) == [{"a": "x", "b": "1", "": "note"}]
    assert "more than one column named ''" in read(Csv(), b"a,b,,\nx,1,p,q\n").error
    late = read(Csv(), b"a,b,,\n" + b"x,1,,\n" * 40 + b"x,1,,note\n")
    assert "column 4 has no name, but holds 'note'" in late.spoilt[0][1]


def as_spark_writes(rows):
    def cell(text):
        plain = text and not set(text) & set('",\n')
        return text if plain else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "".join(",".join(map(cell, row)) + "\n" for row in [["id", "text"], *rows])


SPARK = ['say "hi", Al', '5"', '"', 'a",b', "", 'two\n"lines"\n', "C:\\dir", '{"a": "\\"b\\""}', '\\"']


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("format", [Csv(), Csv(max_header_bytes=20)], ids=["within-head", "beyond-head"])
def test_backslashes_before_quotes_are_read(format, encoding):
    rows = [[str(n), text] for n, text in enumerate(SPARK)]
    outcome = read_and_resume(format, as_spark_writes(rows).encode(encoding))
    assert [list(row.values()) for row in clean(outcome)] == rows


def test_escapes_in_the_head_hold_for_rows_that_show_none():
    rows = [["1", "a\\b, c"], ["2", '"hi"']]
    assert values(Csv(), as_spark_writes(rows)) == rows
    assert values(Csv(escape="\\"), as_spark_writes(rows[:1])) == rows[:1]
    assert len(read(Csv(escape=None), as_spark_writes(rows).encode()).spoilt) == 1


def test_backslashes_in_doubled_quoting_stay_text():
    rng = random.Random(0)
    for _ in range(100):
        rows = [[str(n), "".join(rng.choices('a\\\\"",\n', k=rng.randrange(6)))] for n in range(5)]
        csv.writer(out := io.StringIO()).writerows([["id", "text"], *rows])
        assert [list(row.values()) for row in clean(read(Csv(), out.getvalue().encode()))] == rows


def test_a_row_that_no_escape_mends_spoils_only_itself():
    outcome = read_and_resume(Csv(), b'a,b\n1,"x\\"y\n2,z\n3,"w"\n')
    assert ([row["a"] for row in outcome.items], len(outcome.spoilt)) == (["2", "3"], 1)
