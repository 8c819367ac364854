"""`Parquet(batch_rows=)`."""

import datetime
import decimal
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import asyncdata as ad
from asyncdata.testing import check_resume


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """300 rows, in windows of about 60."""
    monkeypatch.setattr("asyncdata.sources.row_batches._WINDOW_BYTES", 1200)
    (folder := tmp_path / "data").mkdir()
    for n, rows in enumerate([range(130), range(130, 133), range(133, 300)]):
        table = pa.table({"id": rows, "x": pa.array(rows, pa.float32())})
        pq.write_table(table, folder / f"{n}.parquet", row_group_size=37)
    return folder


def ids(batches):
    return [n for batch in batches for n in batch["id"].tolist()]


def batches_of(tmp_path, size, columns, **options):
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", **options)
    return ad.read(path, ad.Parquet(batch_rows=size))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("ranks", [1, 3, 16])
@pytest.mark.parametrize("size", [7, 1, 100])
@pytest.mark.parametrize("order", [{}, {"shuffle": True}, {"shuffle_files": True}], ids=str)
def test_each_row_comes_once_and_only_a_lanes_last_batch_is_short(folder, order, size, ranks):
    pipeline, found = ad.read(folder, ad.Parquet(batch_rows=size), **order), []
    for rank in range(ranks):
        batches = list(ad.Loader(pipeline, rank=rank, world_size=ranks, uneven="allow"))
        assert all(len(batch["id"]) == size for batch in batches[:-1])
        assert all((batch["id"] == batch["x"]).all() for batch in batches)
        found += ids(batches)
    assert (sorted(found) if order else found) == list(range(300))


def test_rows_are_shuffled_anew_in_each_epoch_whatever_the_memory(folder):
    pipeline = ad.read(folder, ad.Parquet(batch_rows=10), shuffle=True)
    with ad.Loader(pipeline) as loader:
        first, second = ids(loader), ids(loader)
    assert first != second
    assert (np.diff(first) == 1).mean() < 0.1
    assert ids(ad.Loader(pipeline, memory="1MiB", prefetch=0)) == first


@pytest.mark.slow
def test_the_order_does_not_depend_on_how_much_is_decoded_at_once(tmp_path):
    table = pa.table({"id": range(100_000), "text": [f"{n:030}" for n in range(100_000)]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=40_000)
    pipeline = ad.read(
        path, ad.Parquet(batch_rows=100, filters=[("id", "not in", range(9, 60_000))]), shuffle=True
    )
    found = ids(ad.Loader(pipeline))
    assert sorted(found) == [*range(9), *range(60_000, 100_000)]
    assert ids(ad.Loader(pipeline, memory="1MiB")) == found


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("lanes", "size", "filters"), [(2, 40, None), (1, 7, None), (3, 9, [("id", "not in", range(0, 300, 3))])]
)
def test_a_resume_is_exact(folder, shuffle, lanes, size, filters):
    check_resume(
        ad.read(folder, ad.Parquet(batch_rows=size, filters=filters), shuffle=shuffle), lanes=[lanes]
    )


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_with_the_loaders_other_options(folder, shuffle, monkeypatch):
    monkeypatch.undo()  # Workers have the usual window.
    pipeline = ad.read(folder, ad.Parquet(batch_rows=25), shuffle=shuffle)
    whole = ids(ad.Loader(pipeline, lanes=2))
    assert ids(ad.Loader(pipeline | ad.collate(), lanes=2, workers=2)) == whole
    ranks = [
        ad.Loader(pipeline | ad.collate(), global_batch=2, lanes=2, rank=n, world_size=2, uneven="allow")
        for n in (0, 1)
    ]
    assert sorted(ids(ranks[0]) + ids(ranks[1])) == list(range(300))
    with ad.Loader(pipeline, steps_per_epoch=8) as loader:
        assert sorted(ids(loader) + ids(loader) + ids(loader)) == sorted([*range(300)] * 2)
    check_resume(pipeline | ad.repeat(), lanes=[5], steps=20)
    with ad.Loader(pipeline) as loader, ad.Loader(pipeline | ad.map(dict)) as changed:
        before = ids(islice(loader, 3))
        changed.load_state_dict(loader.state_dict(), strict=False)
        assert sorted(before + ids(changed)) == list(range(300))
        assert "weak" not in str(loader.stats())


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_damaged_row_group_is_skipped(folder, shuffle):
    data = bytearray((path := folder / "0.parquet").read_bytes())
    data[4:30] = bytes(26)
    path.write_bytes(data)
    pipeline = ad.read(folder, ad.Parquet(batch_rows=20), shuffle=shuffle, on_error=ad.Skip(max_fraction=1))
    assert sorted(ids(pipeline)) == list(range(37, 300))
    check_resume(pipeline, lanes=[1, 2])


def test_origins_name_each_row(folder):
    with ad.Loader(
        ad.read(folder / "0.parquet", ad.Parquet(batch_rows=9), shuffle=True), origins=True
    ) as loader:
        for batch in loader:
            assert loader.origins == [[(str(folder / "0.parquet"), n) for n in batch["id"]]]


def test_numbers_keep_their_types(tmp_path):
    types = ["bool", "int8", "uint8", "int16", "int32", "int64", "uint64", "float16", "float32", "float64"]
    pipeline = batches_of(tmp_path, 2, {name: np.array([1, 0, 0, 1], name) for name in types})
    for name, array in list(pipeline)[1].items():
        assert (array.dtype, array.tolist(), array.flags.writeable) == (name, [0, 1], True)
    for name, tensor in list(pipeline | ad.map(dict) | ad.collate())[1].items():
        assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), [0, 1])


def test_a_null_never_becomes_a_number(tmp_path):
    columns = {
        "int": [1, 2, 2**62 + 1, None],
        "flag": [True, False, True, None],
        "float": pa.array([1, 2, 3, None], pa.float32()),
        "time": pa.array([1, 2, 3, None], pa.timestamp("us", "Asia/Tokyo")),
        "day": pa.array([1, 2, 3, None], pa.date32()),
        "text": pa.array(["a", "b", "a", None]).dictionary_encode(),
        "list": [[1], [2, 3], [4, None], None],
        "meta": [{"n": 1}, {"n": 2}, {"n": 3}, None],
    }
    pipeline = batches_of(tmp_path, 2, columns)
    full, nulls = pipeline
    assert (full["int"].dtype, full["flag"].dtype, full["meta"]["n"].dtype) == ("int64", "bool", "int64")
    assert nulls["float"].dtype == "float32" and np.isnan(nulls["float"]).tolist() == [False, True]
    assert nulls["time"].tolist() == [datetime.datetime(1970, 1, 1, microsecond=3), None]
    assert nulls["day"].tolist() == [datetime.date(1970, 1, 4), None]
    _, batch = pipeline | ad.collate()
    assert [batch[name] for name in ("int", "flag", "text", "list", "meta")] == [
        [2**62 + 1, None],
        [True, None],
        ["a", None],
        [[4, None], None],
        {"n": [3, None]},
    ]


def test_lists_tensors_and_other_values(tmp_path):
    grid = np.arange(24, dtype=np.int16).reshape(4, 2, 3)
    columns = {
        "fixed": pa.array([[n, n + 1] for n in range(4)], pa.list_(pa.float32(), 2)),
        "alike": pa.array([[n, n + 1] for n in range(4)], pa.list_(pa.float32())),
        "ragged": [[], [1], [2, 3], [4]],
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(grid),
        "words": [[], [], ["a"], ["b", "c"]],
        "price": [decimal.Decimal(n) for n in range(4)],
    }
    _, batch = batches_of(tmp_path, 2, columns) | ad.collate()
    for name in "fixed", "alike":
        assert (batch[name].dtype, batch[name].tolist()) == (torch.float32, [[2, 3], [3, 4]])
    assert [row.tolist() for row in batch["ragged"]] == [[2, 3], [4]]
    assert (batch["grid"].dtype, batch["grid"].tolist()) == (torch.int16, grid[2:].tolist())
    assert (batch["words"], batch["price"]) == ([["a"], ["b", "c"]], [2, 3])


def test_int96_has_one_type_in_all_years(tmp_path):
    times = [datetime.datetime(2020, 1, 1), datetime.datetime(9999, 1, 1)]
    [batch] = batches_of(tmp_path, 2, {"t": times}, use_deprecated_int96_timestamps=True, row_group_size=1)
    assert batch["t"].tolist() == times


def test_files_may_spell_their_types_differently_but_not_have_others(tmp_path):
    pq.write_table(pa.table({"x": [1], "s": ["a"]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"s": pa.array(["b"], pa.large_string()), "x": [2]}), tmp_path / "1.parquet")
    [batch] = pipeline = ad.read(tmp_path, ad.Parquet(batch_rows=5))
    assert {name: array.tolist() for name, array in batch.items()} == {"x": [1, 2], "s": ["a", "b"]}
    pq.write_table(pa.table({"x": [0.5], "s": ["c"]}), tmp_path / "1.parquet")
    with pytest.raises(ad.FormatError, match=r"'x' is double in .*1\.parquet and int64 in .*0\.parquet"):
        list(pipeline)


def test_what_would_mislead_is_refused(folder, tmp_path):
    format = ad.Parquet(batch_rows=8)
    with pytest.raises(ValueError, match="Pass shuffle=True to read"):
        ad.read(folder, format) | ad.map(dict) | ad.shuffle(100)
    assert sorted(ids(ad.read(folder, format, shuffle=True) | ad.shuffle(4))) == list(range(300))
    with pytest.raises(ad.FormatError, match="neither filters nor batch_rows"):
        len(ad.Records(folder, format, index=tmp_path / "index"))
    with pytest.raises(ValueError, match="at least 1"):
        ad.Parquet(batch_rows=0)
