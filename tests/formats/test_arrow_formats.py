"""Parquet and Arrow IPC."""

import datetime
import decimal
import gzip
import io
import random
from collections import Counter
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_harness import Memory, clean, drain, place, read, read_every_way
from resuming import check_every_save_point, on_ranks

import asyncdata as ad

ROWS = [
    {
        "id": n,
        "text": f"row {n} é" if n % 5 else None,
        "big": 2**62 + n if n % 3 else None,
        "score": n / 4,
        "tags": ["a"] * (n % 3),
        "point": {"id": b"\xff", "x": n},
        "point.x": bool(n % 2),
        "day": datetime.date(2020, 1, 1 + n),
        "price": decimal.Decimal(n),
    }
    for n in range(25)
]


def parquet_of(rows=ROWS, row_group_size=7, **options):
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    pq.write_table(table, file := io.BytesIO(), row_group_size=row_group_size, **options)
    return file.getvalue()


def arrow_of(rows=ROWS, new=pa.ipc.new_file, compression=None):
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    with new(
        file := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as writer:
        writer.write_table(table, max_chunksize=7)
    return file.getvalue()


KINDS = {
    "parquet": (ad.Parquet, parquet_of),
    "zstd.parquet": (
        ad.Parquet,
        lambda rows=ROWS: parquet_of(rows, compression="zstd", use_dictionary=False),
    ),
    "feather": (ad.Arrow, lambda rows=ROWS: arrow_of(rows, compression="lz4")),
    "ARROW": (ad.Arrow, lambda rows=ROWS: arrow_of(rows, pa.ipc.new_stream)),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def test_rows_come_back_as_written_from_any_cursor(kind):
    format, write = kind
    outcome = read_every_way(format(), write())
    assert repr(clean(outcome)) == repr(ROWS)
    for done, cursor in enumerate(outcome.cursors, 1):
        assert clean(read(format(), write(), cursor=cursor)) == ROWS[done:]
    assert clean(read(format(), write(pa.Table.from_pylist(ROWS).slice(0, 0)))) == []


def test_columns_are_chosen_by_their_whole_names(kind):
    format, write = kind
    rows = clean(read(format(columns=["point.x", "id"]), write()))
    assert [list(row.items()) for row in rows] == [
        [("point.x", row["point.x"]), ("id", row["id"])] for row in ROWS
    ]
    assert "no column 'txet'. The columns are: 'id', 'text'" in read(format(columns=["txet"]), write()).error
    assert "two columns are named 'a'" in read(format(), write(pa.table([[1], [2]], names=["a", "a"]))).error


def test_every_cut_is_noticed(kind):
    format, write = kind
    data = write([{"id": n} for n in range(9)])
    for size in range(len(data)):
        outcome = read(format(), data[:size])
        assert place(outcome.error) <= size
        assert outcome.items == [{"id": n} for n in range(len(outcome.items))]


@pytest.mark.quick_cases(2)
def test_mutated_input_gives_rows_or_a_format_error(kind):
    format, write = kind
    rng, data, damaged = random.Random(0), write(ROWS[:9]), 0
    for _ in range(400):
        mutant = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            mutant[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
        outcome = read(format(), bytes(mutant))
        damaged += bool(outcome.error or outcome.spoilt)
        assert all(isinstance(row, dict) for row in outcome.items)
    assert damaged > 50


def test_a_damaged_row_group_spoils_no_other():
    data = bytearray(parquet_of(write_page_checksum=True))
    chunk = pq.read_metadata(io.BytesIO(data)).row_group(1).column(0)
    data[chunk.dictionary_page_offset + chunk.total_compressed_size - 1] ^= 1
    outcome = read(ad.Parquet(), bytes(data))
    assert outcome.items == ROWS[:7] + ROWS[14:]
    [(before, message)] = outcome.spoilt
    assert (before, place(message)) == (7, chunk.dictionary_page_offset)


def test_ranges_share_out_the_rows_even_of_one_row_group():
    data = parquet_of(row_group_size=100)
    edges = [len(data) * n // 4 for n in range(5)]
    shares = [clean(drain(ad.Parquet().between(Memory(data), *span))) for span in pairwise(edges)]
    assert [row for share in shares for row in share] == ROWS
    assert min(map(len, shares)) == 6


def test_one_narrow_column_fetches_under_a_tenth_of_the_file():
    rng = random.Random(0)
    source = Memory(parquet_of([{"id": n, "blob": rng.randbytes(1000)} for n in range(1000)], 250))
    assert len(clean(drain(ad.Parquet(columns=["id"]).records(source)))) == 1000
    assert source.served < source.size / 10


def test_a_long_footer_is_fetched_in_two_parts():
    rows = [{f"column {n}": n for n in range(400)}]
    assert clean(read(ad.Parquet(), parquet_of(rows))) == rows


@pytest.mark.parametrize(
    ("format", "write", "option"),
    [
        (ad.Parquet(max_footer_bytes=99), parquet_of, "max_footer_bytes=99"),
        (ad.Parquet(max_group_bytes=99), parquet_of, "max_group_bytes=99"),
        (ad.Arrow(max_batch_bytes=99), arrow_of, "max_batch_bytes=99"),
    ],
)
def test_a_limit_is_named(format, write, option):
    outcome = read(format, write())
    assert not outcome.items
    assert option in (outcome.error or outcome.spoilt[0][1])


@pytest.mark.parametrize("name", [*KINDS, "parquet.gz", "parquet.gzip"])
@pytest.mark.quick_cases(2)
def test_they_resume_and_split_over_lanes(tmp_path, name):
    data = KINDS.get(name, KINDS["parquet"])[1]()
    (tmp_path / f"a.{name}").write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    ids = ad.read(tmp_path) | ad.map(lambda row: row["id"])
    assert sorted(check_every_save_point(ids, lanes=2)) == list(range(25))
    assert Counter(n for rank in on_ranks(ids, 5)[0] for n in rank) == Counter(range(25))


@pytest.mark.quick_cases(2)
def test_many_row_groups_come_from_every_store_within_little_memory(store):
    rows = [{"id": n, "blob": random.Random(n).randbytes(5000)} for n in range(120)]
    store.put("a.parquet", parquet_of(rows, 5))
    assert list(ad.Loader(ad.read(store.url("a.parquet"), **store.options), memory="200KiB")) == rows
