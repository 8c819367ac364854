"""The types within a Parquet map are kept, or refused by a pyarrow that would lose them."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncdata as ad

DURATION = pa.array([5], pa.duration("s"))
OLD = int(pa.__version__.split(".")[0]) < 24


def map_of(values, keys=("k",)):
    return pa.MapArray.from_arrays([0, 1], keys, values)


def written(column, folder, **options):
    pq.write_table(pa.table({"id": [7], "v": column}), path := folder / "a.parquet", **options)
    return str(path)


@pytest.mark.parametrize(
    "column",
    [
        map_of(DURATION),
        map_of(["v"], keys=DURATION),
        map_of(pa.ListArray.from_arrays([0, 1], DURATION)),
        pa.StructArray.from_arrays([map_of(DURATION)], ["x"]),
        map_of(pa.array([0], pa.timestamp("ms", "Asia/Tokyo"))),
        map_of(pa.array([1], "int8").cast(pa.bool8())),
        map_of(pa.array([b"\xff" * 16], pa.binary(16)).cast(pa.uuid())),
    ],
    ids=["duration", "key", "list", "struct", "zone", "bool8", "uuid"],
)
def test_a_type_that_only_arrows_schema_records(column, tmp_path):
    path = written(column, tmp_path)
    if OLD:
        with pytest.raises(ad.FormatError, match=r"column 'v'.*pyarrow 24"):
            list(ad.read(path, on_error=ad.Skip(1.0)))
    else:
        assert repr(list(ad.read(path))) == repr([{"id": 7, "v": column.to_pylist()[0]}])
    assert list(ad.read(path, ad.Parquet(columns=["id"]))) == [{"id": 7}]


@pytest.mark.parametrize("store_schema", [True, False])
def test_other_maps_are_read_by_every_pyarrow(store_schema, tmp_path):
    column = map_of(pa.array([0], pa.timestamp("ms", "UTC")))
    (row,) = ad.read(written(column, tmp_path, store_schema=store_schema))
    assert row["v"] == column.to_pylist()[0]


def test_a_duration_beside_a_map_is_read_by_every_pyarrow(tmp_path):
    (row,) = ad.read(written(pa.StructArray.from_arrays([map_of([1]), DURATION], ["x", "y"]), tmp_path))
    assert row["v"] == {"x": [("k", 1)], "y": timedelta(seconds=5)}
