"""A sample is the pipeline's own, and is read by its position."""

import threading
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from resuming import check_every_save_point

import asyncdata as ad

Pair = namedtuple("Pair", "values label")


@dataclass
class Row:
    values: list


@dataclass(frozen=True, slots=True)
class FrozenRow:
    values: list


class Dataset:
    def __init__(self, get, size=3):
        self.get, self.size = get, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.get(index)


def boxed(values):
    array = np.empty(1, object)
    array[0] = values
    return array


KINDS = {
    "list": (lambda: [0], lambda row: row),
    "dict": (lambda: {"a": {"b": [0]}}, lambda row: row["a"]["b"]),
    "tuple": (lambda: ("a", [0]), lambda row: row[1]),
    "named": (lambda: Pair([0], "a"), lambda row: row.values),
    "ordered": (lambda: OrderedDict(a=[0]), lambda row: row["a"]),
    "user dict": (lambda: UserDict(a=[0]), lambda row: row["a"]),
    "dataclass": (lambda: Row([0]), lambda row: row.values),
    "frozen": (lambda: FrozenRow([0]), lambda row: row.values),
    "array": (lambda: np.zeros(1), lambda row: row),
    "objects": (lambda: boxed([0]), lambda row: row[0]),
    "tensor": (lambda: torch.zeros(1), lambda row: row),
    "bytearray": (lambda: bytearray(1), lambda row: row),
    "memoryview": (lambda: memoryview(bytearray(1)), lambda row: row),
}
SOURCES = {
    "items": ad.items,
    "shuffled": lambda rows: ad.items(rows, shuffle=True),
    "dataset": lambda rows: ad.items(Dataset(rows.__getitem__)),
    "stream": ad.stream,
    "generator": lambda rows: ad.stream(lambda: (row for row in rows)),
}


def two_epochs(source, part):
    def edit(row):
        part(row)[0] += 1
        return int(part(row)[0])

    with ad.Loader(source | ad.map(edit)) as loader:
        return [*loader, *loader]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_does_not_reach_the_source(kind, source):
    make, part = KINDS[kind]
    assert two_epochs(SOURCES[source]([make() for _ in range(3)]), part) == [1] * 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((3, 2)),
        lambda: np.zeros(3, "i4,i4"),
        lambda: torch.zeros(3, 2),
        lambda: Dataset(lambda n, rows=np.zeros((3, 2)): torch.from_numpy(rows[n])),  # noqa: B008
        lambda: Dataset(lambda n, rows=np.zeros((3, 2)): rows[n]),  # noqa: B008
        lambda: Dataset(lambda n, row=torch.zeros(2): row.detach()),  # noqa: B008
        lambda: pd.Series([[0], [0], [0]]),
    ],
)
def test_a_view_is_copied(make):
    assert two_epochs(ad.items(make()), lambda row: row) == [1] * 6


def test_a_fresh_row_of_kept_values():
    kept = [0]
    assert two_epochs(ad.items(Dataset(lambda n: {"a": kept})), lambda row: row["a"]) == [1] * 6


@pytest.mark.parametrize("how", ["plain", "async", "stateful"])
def test_a_stream_may_refill_its_array(how):
    def refill():
        buffer = np.zeros(2)
        for n in range(200):
            buffer[:] = n
            yield {"x": buffer[:]}

    async def later():
        for row in refill():
            yield row

    class Stateful:
        __iter__ = staticmethod(refill)
        state_dict = staticmethod(dict)
        load_state_dict = staticmethod(len)

    source = {"async": later, "stateful": Stateful()}.get(how, refill)
    rows = list(ad.stream(source, stateful=how == "stateful"))
    assert [row["x"][0] for row in rows] == list(range(200))


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda n: np.zeros(n)[1:], lambda n: [n]])
def test_fresh_values_are_not_copied(make):
    made = []

    def note(value):
        made.append(id(value))
        return value

    for source in (
        ad.items(Dataset(lambda n: {"x": note(make(2))})),
        ad.stream(lambda: ({"x": note(make(2))} for _ in range(3))),
    ):
        made.clear()
        assert [id(row["x"]) for row in list(source)] == made


def test_read_only_values_and_handles_are_not_copied():
    fixed = np.zeros(3)
    fixed.flags.writeable = False
    values = [fixed, (1, "a"), threading.Lock()]
    for source in (ad.items, ad.stream):
        assert list(map(id, source(values))) == list(map(id, values))


def test_a_row_that_contains_itself():
    row = {"n": 1}
    row["self"] = row
    [copy] = ad.items([row])
    assert copy is not row and copy["self"] is copy


COLUMNS = {"n": [2, 0, 1, 5], "text": ["c", "a", "b", "f"]}
ROWS = [{"n": n, "text": text} for n, text in zip(*COLUMNS.values(), strict=True)]
TABLES = {
    "pandas": (pd.DataFrame(COLUMNS, index=[3, 1, 0, 2]), ROWS),
    "series": (pd.Series(COLUMNS["n"], index=[3, 1, 0, 2]), COLUMNS["n"]),
    "arrow": (pa.table(COLUMNS), ROWS),
    "batch": (pa.record_batch(COLUMNS), ROWS),
    "array": (pa.array(COLUMNS["text"]), COLUMNS["text"]),
    "chunked": (pa.chunked_array([["c"], ["a", "b", "f"]]), COLUMNS["text"]),
    "polars": (pl.DataFrame(COLUMNS), ROWS),
    "polars series": (pl.Series(COLUMNS["n"]), COLUMNS["n"]),
    "dict": ({"n": pd.Series(COLUMNS["n"], index=[3, 1, 0, 2]), "text": COLUMNS["text"]}, ROWS),
    "numbered": (dict(enumerate(ROWS)), ROWS),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_are_read_by_position(name):
    table, rows = TABLES[name]
    assert list(ad.items(table)) == rows
    shuffled = check_every_save_point(ad.items(table, shuffle=True), lanes=2)
    assert shuffled == list(ad.Loader(ad.items(rows, shuffle=True), lanes=2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ad.items({"a": "xy", "b": "zw"}), "dict of columns"),
        (lambda: ad.items({"a": [1], "b": [1, 2]}), "from 1 to 2 rows"),
        (lambda: ad.items(pd.DataFrame([[1, 2]], columns=["a", "a"])), "different names"),
        (lambda: ad.stream(pd.DataFrame(COLUMNS)), r"items\(table\)"),
    ],
)
def test_what_has_no_rows_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_missing_string_in_pandas_is_none():
    frame = pd.DataFrame({"s": [None, "a"]})
    assert list(ad.items(frame) | ad.batch(2) | ad.collate()) == [{"s": [None, "a"]}]
    assert list(ad.items(frame["s"])) == [None, "a"]


def test_a_subset_of_a_table_is_refused():
    with pytest.raises(TypeError, match="by position"):
        ad.items(torch.utils.data.Subset(pd.Series([3, 1]).sort_values(), [0]))
