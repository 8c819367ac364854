"""A value comes back as it was given, or is refused."""

import datetime as dt
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import asyncdata as ad

NOON = dt.datetime(2020, 1, 1, 12)
ONE = np.float32(1)

PAIRS = [
    (ONE, 16777217.0),
    (ONE, 0.1),
    (ONE, 1e-60),
    (ONE, 16777217),
    (ONE, np.float64(0.1)),
    (np.float16(1), np.float32(0.1)),
    (1.5, 2**53 + 1),
    (1.5, np.int64(2**53 + 1)),
    (1.5, np.uint64(2**64 - 1)),
    (1.5, True),
    (1.5, Decimal("0.1")),
    (1, True),
    (True, 2),
    (np.int8(1), 300),
    (np.int64(-1), np.uint64(2**63 + 1)),
    (np.ones(1, "f4"), [16777217.0]),
    (np.ones(1, "f4"), np.array([0.1])),
    (np.ones(1), np.array([2**53 + 1])),
    (np.ones((1, 1), "f4"), [[0.1]]),
    ({"a": ONE}, {"a": 0.1}),
    (NOON, pd.Timestamp("2020-01-01 00:00:00.000000001")),
    (np.datetime64("2020-01-01T00:00:00"), NOON.replace(microsecond=5)),
    (dt.timedelta(1), 5),
    (dt.timedelta(1), pd.Timedelta(1)),
    (np.timedelta64(1, "s"), dt.timedelta(microseconds=5)),
    (dt.time(1), dt.time(1, tzinfo=dt.UTC)),
    (dt.time(1), 5),
    (Decimal("1.5"), Decimal("1.25")),
    (b"x", "y"),
]


@pytest.mark.parametrize("pair", PAIRS, ids=repr)
def test_parquet_changes_no_value(tmp_path, pair):
    def plain(value):
        if isinstance(value, dict):
            return {name: plain(part) for name, part in value.items()}
        return value.tolist() if hasattr(value, "tolist") else value

    for case, (values, count) in enumerate([(pair, 1), (pair, 2), (pair[::-1], 2)]):
        try:
            urls = ad.write([{"v": v} for v in values], tmp_path / f"{case}/{{}}.parquet", max_count=count)
        except ad.FormatError as error:
            assert "in column 'v'" in str(error)
        else:
            back = pq.read_table(urls)["v"].to_pylist()
            assert back == list(map(plain, values))
            assert [value is True for value in back] == [value is True for value in values]


@pytest.mark.parametrize(
    "values",
    [
        [ONE, 0.5, 3, None, float("inf")],
        [NOON.replace(tzinfo=dt.UTC), NOON.replace(tzinfo=dt.timezone(dt.timedelta(hours=2)))],
        [np.datetime64("2020-01-01T00:00:00.000000001"), None],
        [NOON.date(), None],
        [dt.timedelta(1), dt.timedelta(microseconds=1)],
        [Decimal("1.25"), Decimal("1.5")],
        [True, np.False_, None],
    ],
    ids=repr,
)
def test_parquet_keeps_what_fits(tmp_path, values):
    urls = ad.write([{"v": value} for value in values], tmp_path / "{}.parquet", max_count=1)
    assert pq.read_table(urls)["v"].to_pylist() == values


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.float32(), 16777217),
        (pa.float32(), 1e300),
        (pa.timestamp("s"), NOON.replace(microsecond=1)),
        (pa.time32("s"), dt.time(1, microsecond=1)),
        (pa.duration("ms"), dt.timedelta(microseconds=1)),
        (pa.dictionary(pa.int8(), pa.string()), b"x"),
        (pa.map_(pa.string(), pa.int8()), {"a": 1.5}),
    ],
    ids=str,
)
def test_a_schema_only_rounds_floats(tmp_path, kind, value):
    with pytest.raises(ad.FormatError, match="in column 'v'"):
        ad.write([{"v": value}], tmp_path / "a.parquet", schema=pa.schema({"v": kind}))
    urls = ad.write([{"v": 0.1}], tmp_path / "a.parquet", schema=pa.schema({"v": pa.float32()}))
    assert list(ad.read(urls)) == [{"v": float(np.float32(0.1))}]


@pytest.mark.parametrize(
    ("kind", "sample"),
    [
        ("jsonl", np.datetime64(1, "ns")),
        ("jsonl", np.array([1], "m8[ns]")),
        ("jsonl", np.zeros(1, [("a", "i4")])),
        ("jsonl", np.array([{1: 2}])),
        ("jsonl", np.longdouble(1)),
        ("tar", {"json": [np.datetime64(1, "ns")]}),
        ("tar", {"npy": [2**53 + 1, 0.5]}),
        ("tar", {"npy": [1, "a"]}),
        ("tar", {"npy": np.ma.array([1, 2], mask=[0, 1])}),
        ("tar", {"ppm": np.ones((2, 2, 4), np.uint8)}),
        ("tar", {"bmp": np.ones((2, 2, 4), np.uint8)}),
        ("tar", {"ppm": Image.new("I", (2, 2), 70_000)}),
        ("tar", {"webp": Image.new("I;16", (2, 2), 300)}),
    ],
)
def test_other_formats_refuse_what_would_change(tmp_path, kind, sample):
    with pytest.raises(ad.FormatError, match=r"JSON cannot hold|into a str|would change|would lose"):
        ad.write([sample], tmp_path / f"a.{kind}")


def test_tar_keeps_what_fits(tmp_path):
    sample = {
        "npy": [1, 0.5, float("nan")],
        "png": Image.new("I;16", (2, 2), 300),
        "tif": Image.new("F", (2, 2), 0.5),
    }
    (back,) = ad.read(ad.write([sample], tmp_path / "a.tar"))
    assert np.array_equal(np.load(io.BytesIO(back["npy"])), sample["npy"], equal_nan=True)
    assert [Image.open(io.BytesIO(back[name])).getpixel((0, 0)) for name in ("png", "tif")] == [300, 0.5]
