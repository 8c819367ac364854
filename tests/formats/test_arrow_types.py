"""Every type of Arrow and Parquet gives the right value, or an error that names its column."""

import gzip
import io
import json
import pickle
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_harness import clean, read, read_every_way
from test_arrow_formats import ROWS, arrow_of, parquet_of

import asyncdata as ad
from asyncdata.formats import Gzipped

FRAME = pl.DataFrame(
    {"id": range(9), "text": ["long enough not to be inlined", None, "é"] * 3, "tags": [["a"], [], None] * 3}
).with_columns(kind=pl.col("text").cast(pl.Categorical), size=pl.lit("S").cast(pl.Enum(["S", "M"])))


@pytest.mark.parametrize("method", ["write_ipc", "write_ipc_stream"])
@pytest.mark.parametrize(
    "level", [pl.CompatLevel.oldest(), pl.CompatLevel.newest()], ids=["oldest", "newest"]
)
@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_what_polars_writes(method, level, compression):
    for frame in FRAME.clear(), pl.concat([FRAME, FRAME], rechunk=False):
        getattr(frame, method)(file := io.BytesIO(), compression=compression, compat_level=level)
        assert clean(read_every_way(ad.Arrow(), file.getvalue())) == frame.to_dicts()
    assert (
        clean(read(Gzipped(ad.Arrow()), gzip.compress(file.getvalue()), cursor=11)) == frame.to_dicts()[11:]
    )
    assert "cut short" in read(ad.Arrow(), file.getvalue()[:-9]).error


def test_a_polars_file_of_many_batches_on_several_lanes(tmp_path):
    pl.concat([FRAME] * 2).write_ipc(tmp_path / "a.arrow", record_batch_size=1)
    ids = ad.read(tmp_path) | ad.map(lambda row: row["id"])
    assert sorted(ad.Loader(ids, lanes=2)) == sorted([*range(9)] * 2)


@pytest.mark.parametrize("total", [0, 7, 60])
def test_a_wrong_total_of_rows_does_not_matter(total):
    data, field = parquet_of(), b"\x16%c\x19\x4c"  # the total, and then a list of four groups
    assert data.count(field % 50) == 1
    data = data.replace(field % 50, field % (2 * total))
    assert pq.read_metadata(io.BytesIO(data)).num_rows == total
    assert clean(read(ad.Parquet(), data)) == ROWS


@pytest.mark.parametrize("count", [0, 20, 30])
def test_a_wrong_count_in_a_row_group_is_an_error(count):
    data = parquet_of([{"id": n} for n in range(25)], 25)
    front, _, back = data.rpartition(b"\x16\x32")
    data = front + b"\x16%c" % (2 * count) + back
    assert pq.read_metadata(io.BytesIO(data)).row_group(0).num_rows == count
    outcome = read(ad.Parquet(), data)
    assert (outcome.items, "rows" in (outcome.error or outcome.spoilt[0][1])) == ([], True)


def raw(kind, *numbers):
    return pa.array(numbers, f"int{kind.bit_width}").view(kind)


def same(kind, *values):
    return pa.array(values, kind), list(values)


REFUSED = object()
TOP = 2**63 - 1
WORDS = ["", "é" * 20, None]
PARTS = [pa.array([1, 2]), pa.array(["a", "b"])]
TYPES = [
    same(pa.null(), None),
    same(pa.bool_(), True, False, None),
    *(same(pa.from_numpy_dtype(t), np.iinfo(t).min, np.iinfo(t).max, None) for t in "bBhHiIqQ"),
    (pa.array(np.array([65504, 2**-24, -np.inf], np.float16)), [65504, 2**-24, -np.inf]),
    same(pa.float64(), sys.float_info.max, 5e-324),
    same(pa.decimal128(38, 1), Decimal("9" * 37 + ".9")),
    same(pa.decimal256(76, 0), Decimal("-" + "9" * 76)),
    *(same(kind, *WORDS) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *(same(kind, b"\0\xff", None) for kind in (pa.binary(2), pa.large_binary(), pa.binary_view())),
    *(same(kind, date.min, date.max) for kind in (pa.date32(), pa.date64())),
    (raw(pa.date32(), -719163, 0, 2932897, 2**31 - 1), [REFUSED, date(1970, 1, 1), REFUSED, REFUSED]),
    same(pa.time32("ms"), time.min, time(23, 59, 59, 999000)),
    same(pa.time64("us"), time.max),
    (raw(pa.time64("ns"), 1000, 1, None), [time(microsecond=1), REFUSED, None]),
    same(pa.timestamp("us"), datetime.min, datetime.max),
    same(pa.timestamp("ms", "Asia/Tokyo"), datetime(9999, 1, 1, tzinfo=UTC)),
    (raw(pa.timestamp("us"), TOP, -TOP), [REFUSED, REFUSED]),
    (raw(pa.timestamp("ns"), TOP, -TOP, -TOP - 1), [pd.Timestamp.max, pd.Timestamp.min, REFUSED]),
    (raw(pa.duration("ns"), 1, TOP, -TOP - 1), [pd.Timedelta(1), pd.Timedelta.max, REFUSED]),
    (raw(pa.duration("s"), 1, TOP), [timedelta(seconds=1), REFUSED]),
    same(pa.month_day_nano_interval(), pa.MonthDayNano([2**31 - 1, -(2**31), TOP])),
    same(pa.map_(pa.string(), pa.int8()), [("a", 1), ("a", 2)], [], None),
    *(
        same(kind(pa.int8()), [1, None], [], None)
        for kind in (pa.large_list, pa.list_view, pa.large_list_view)
    ),
    same(pa.list_(pa.int8(), 2), [1, 2], [3, None]),
    (pa.StructArray.from_arrays([[1], [2]], ["a", "a"]), [REFUSED]),
    (pa.array(WORDS).dictionary_encode(), WORDS),
    (raw(pa.time64("ns"), 1, 0).dictionary_encode(), [REFUSED, time.min]),
    (pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]), ["a", "a", None]),
    (pa.RunEndEncodedArray.from_arrays([1, 3], raw(pa.time64("ns"), 1, 0)), [REFUSED, time.min, time.min]),
    (pa.UnionArray.from_sparse(pa.array([0, 1], "int8"), PARTS), [1, "b"]),
    (pa.UnionArray.from_dense(pa.array([1, 0], "int8"), pa.array([1, 0], "int32"), PARTS), ["b", 1]),
    (
        pa.UnionArray.from_sparse(pa.array([0, 1], "int8"), [raw(pa.time64("ns"), 1, 1), PARTS[0]]),
        [REFUSED, 2],
    ),
    (pa.array([b"\xff" * 16], pa.binary(16)).cast(pa.uuid()), [uuid.UUID(int=2**128 - 1)]),
    (pa.array([0, 2], "int8").cast(pa.bool8()), [False, True]),
]
if hasattr(pa, "decimal32"):  # since pyarrow 19
    TYPES += [
        same(pa.decimal32(9, 2), Decimal("-9999999.99")),
        same(pa.decimal64(18, 18), Decimal("0." + "9" * 18)),
        (pa.array(["[1]"]).cast(pa.json_()), ["[1]"]),
    ]


def nestings(array):
    """The array alone, in lists, in structs and in maps, each with what that does to a value."""
    offsets = pa.array(range(len(array) + 1), "int32")
    yield array, lambda value: value
    yield pa.ListArray.from_arrays(offsets, array), lambda value: [value]
    yield pa.StructArray.from_arrays([array], ["x"]), lambda value: {"x": value}
    yield pa.MapArray.from_arrays(offsets, ["k"] * len(array), array), lambda value: [("k", value)]


def outcomes(table):
    yield read(ad.Arrow(), arrow_of(table))
    kind = table["v"].type
    # Older versions of pyarrow lose the types within a map, and refuse a null list of fixed size.
    if int(pa.__version__.split(".")[0]) < 27 and (
        pa.types.is_map(kind) or (table["v"].null_count and "fixed_size" in str(kind))
    ):
        return
    try:
        data = parquet_of(table)
    except pa.ArrowNotImplementedError:  # Parquet has no unions, for one.
        return
    yield read(ad.Parquet(), data)


@pytest.mark.parametrize(("array", "expected"), TYPES, ids=[str(array.type)[:40] for array, _ in TYPES])
def test_the_ends_of_each_range(array, expected):
    for column, nest in nestings(array):
        for outcome in outcomes(pa.table({"v": column})):
            assert outcome.error == ""
            assert outcome.items == [{"v": nest(value)} for value in expected if value is not REFUSED]
            assert ["column 'v'" in message for _, message in outcome.spoilt] == [True] * expected.count(
                REFUSED
            )


@pytest.mark.parametrize("legacy", [False, True])
def test_int96_keeps_far_dates_and_nanoseconds(legacy):
    far = [datetime.min, datetime(2020, 1, 1), None, datetime.max]
    fine = [pd.Timestamp(n + 10**18) for n in range(4)]
    table = pa.table(
        {"far": far, "fine": pa.array(fine, pa.timestamp("ns")), "lists": [[each] for each in far]}
    )
    options = {"store_schema": legacy, "use_compliant_nested_type": not legacy}
    data = parquet_of(table, use_deprecated_int96_timestamps=True, **options)
    assert clean(read(ad.Parquet(), data)) == table.to_pylist()


@pytest.mark.slow
def test_nanoseconds_without_pandas(tmp_path):
    kinds = {"t": pa.timestamp("ns"), "d": pa.duration("ns"), "h": pa.time64("ns")}
    pq.write_table(
        pa.table({name: raw(kind, 1000, 1) for name, kind in kinds.items()}), tmp_path / "a.parquet"
    )
    program = f"""
import sys
class Absent:
    def find_spec(self, name, *rest):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
import asyncdata as ad
for name in "tdh":
    skip = ad.Skip(callback=lambda error: print(f"column {{name!r}}" in str(error)))
    print(*(row[name] for row in ad.read({str(tmp_path)!r}, ad.Parquet(columns=name), on_error=skip)))
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert lines.split("\n")[:-1] == [
        "True",
        "1970-01-01 00:00:00.000001",
        "True",
        "0:00:00.000001",
        "True",
        "00:00:00.000001",
    ]


def extension(storage, name, details):
    notes = {"ARROW:extension:name": name, "ARROW:extension:metadata": details}
    return pa.table([storage], pa.schema([pa.field("v", storage.type, metadata=notes)]))


CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
FLAT = CUBE.ravel().tolist()
FLOATS = pa.list_(pa.float32())
VARYING = pa.array(
    [{"data": FLAT, "shape": [2, 3, 4]}, None],
    pa.struct([("data", FLOATS), ("shape", pa.list_(pa.int32(), 3))]),
)
FIXED = pa.array([FLAT, None], pa.list_(pa.float32(), 24))
TENSORS = [
    (FIXED, "arrow.fixed_shape_tensor", '{"shape":[2,3,4]}', CUBE),
    (FIXED, "arrow.fixed_shape_tensor", '{"shape":[2,3,4],"permutation":[2,0,1]}', CUBE.transpose(2, 0, 1)),
    (VARYING, "arrow.variable_shape_tensor", "{}", CUBE),
    (VARYING, "arrow.variable_shape_tensor", '{"permutation":[2,0,1]}', CUBE.transpose(2, 0, 1)),
    (FIXED.cast(FLOATS), "ray.data.arrow_tensor", "[2, 3, 4]", CUBE),
    (FIXED.cast(pa.large_list(pa.float32())), "ray.data.arrow_tensor_v2", pickle.dumps((2, 3, 4)), CUBE),
    (VARYING, "ray.data.arrow_variable_shaped_tensor", "3", CUBE),
]


@pytest.mark.parametrize(("storage", "name", "details", "expected"), TENSORS, ids=range(len(TENSORS)))
def test_tensors_keep_their_shape(storage, name, details, expected):
    for outcome in outcomes(extension(storage, name, details)):
        first, second = clean(outcome)
        np.testing.assert_array_equal(first["v"], expected, strict=True)
        assert second == {"v": None}


def test_nested_tensors_keep_their_shape_and_their_nulls():
    storage = pa.array([[1, 2, 3, 4], [1, None, 3, 4]], pa.list_(pa.int8(), 4))
    for column, nest in nestings(
        pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int8(), [2, 2]), storage)
    ):
        for outcome in outcomes(pa.table({"v": column})):
            found = json.dumps([row["v"] for row in clean(outcome)], default=np.ndarray.tolist)
            assert found == json.dumps([nest([[1, 2], [3, 4]]), nest([[1, None], [3, 4]])])


def test_the_arrays_of_hugging_face_keep_their_shape():
    name = "datasets.features.features.Array2DExtensionType"
    for outcome in outcomes(extension(pa.array([CUBE[0].tolist()]), name, '[[3, 4], "float32"]')):
        assert clean(outcome) == [{"v": CUBE[0].tolist()}]


def test_a_pickled_shape_is_never_run():
    for outcome in outcomes(extension(FIXED, "ray.data.arrow_tensor", pickle.dumps(range(3)))):
        assert "column 'v'" in outcome.error
        assert "never run" in outcome.error
