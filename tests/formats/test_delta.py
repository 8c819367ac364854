"""Delta tables from deltalake's own writer, which is also the judge of their rows."""

import datetime as dt
import gc
import json
import multiprocessing
import pickle
import shutil
import sys
from decimal import Decimal
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import asyncdata as ad
from asyncdata.cli import main
from asyncdata.loader.distributed.step_sync import compare_terms, handshake
from asyncdata.loader.state_format import decode
from asyncdata.testing import check_resume

pytestmark = pytest.mark.filterwarnings(
    "ignore:The pyarrow engine:DeprecationWarning", "ignore:.*whole row group"
)
slow = pytest.mark.slow


def append(path, ids, **options):
    rows = pa.table({"id": ids, "part": [f"p {n % 3}" for n in ids], "text": [f"row {n}" for n in ids]})
    write_deltalake(path, rows, **{"mode": "append", "partition_by": ["part"], **options})


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def expected(path, version=None, **options):
    return by_id(DeltaTable(path, version).to_pyarrow_table(**options).to_pylist())


def actions(path, version=0):
    return list(map(json.loads, (path / f"_delta_log/{version:020}.json").read_text().splitlines()))


def first(path, kind):
    return next(action[kind] for action in actions(path) if kind in action)


def commit(path, *made):
    """What deltalake's writer cannot do."""
    version = len(list(path.glob("_delta_log/*.json")))
    (path / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, made)))


def protocol(*features):
    names = {"readerFeatures": features, "writerFeatures": features}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **names}}


def with_columns(path, *columns):
    metadata = first(path, "metaData")
    schema = json.loads(metadata["schemaString"])
    schema["fields"] += [{"name": n, "type": kind, "nullable": True, "metadata": {}} for n, kind in columns]
    return {"metaData": {**metadata, "schemaString": json.dumps(schema)}}


@pytest.fixture
def table(tmp_path):
    append(path := tmp_path / "table", range(24))
    return path


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    path = tmp_path_factory.mktemp("delta") / "t"
    append(path, range(100, 110))
    append(path, range(20), mode="overwrite")
    DeltaTable(path).delete("id % 5 = 0")
    append(path, range(20, 40))
    table = DeltaTable(path)
    table.optimize.compact()
    table.create_checkpoint()
    table.update({"text": "'new'"}, predicate="id = 7")
    source = pa.table({"id": [8, 50], "part": ["p 2", "a/b%20=é*"], "text": ["merged", "inserted"]})
    merger = table.merge(source, "s.id = t.id", source_alias="s", target_alias="t")
    merger.when_matched_update_all().when_not_matched_insert_all().execute()
    return path


@pytest.mark.quick_cases(1)
def test_only_the_live_rows_come_on_every_store(store, edited):
    for file in edited.rglob("*.*"):
        if file.is_file() and file.name != f"{1:020}.json":  # The checkpoint makes that one needless.
            store.put(f"t/{file.relative_to(edited)}", file.read_bytes())
    rows = list(ad.dataset(store.url("t"), **store.options))
    assert by_id(rows) == expected(edited)
    assert len(rows) == 37


@slow
@pytest.mark.parametrize("version", range(7))
def test_a_version_can_be_named(edited, version):
    rows = list(ad.dataset(edited, version=version))
    assert by_id(rows) == expected(edited, version)
    assert list(ad.Records(edited, version=version)) == rows


@slow
def test_a_folders_name_is_no_glob(table):
    rows = expected(table)
    assert by_id(ad.dataset(table.rename(table.with_name("a [b]* {c,d} %41#?")))) == rows


@slow
def test_partitions_have_the_types_of_the_schema(tmp_path):
    moment = dt.datetime(2020, 1, 2, 3, 4, 5, 678)
    columns = {
        "text": ["a b/%41=é:?#*+", "007", "", None],
        "number": pa.array([-1, 7, 0, None], pa.int16()),
        "real": [1.5, -2.0, 1e20, None],
        "flag": [True, False, True, None],
        "day": [dt.date(2020, 1, 2), dt.date(1900, 1, 1), dt.date(1970, 1, 1), None],
        "utc": pa.array([moment, moment, dt.datetime(1960, 1, 1), None], pa.timestamp("us", "UTC")),
        "naive": [moment, moment, moment, None],
        "price": [Decimal("1.50"), Decimal("20.00"), Decimal("0.01"), None],
    }
    write_deltalake(tmp_path, pa.table({**columns, "id": range(4)}), partition_by=list(columns))
    rows = by_id(ad.dataset(tmp_path))
    assert rows == expected(tmp_path)
    assert [(name, type(value)) for name, value in rows[0].items()] == [
        (name, type(value)) for name, value in expected(tmp_path)[0].items()
    ]
    assert (rows[0]["text"], rows[1]["text"]) == ("a b/%41=é:?#*+", "007")


@pytest.fixture(scope="module")
def evolved(tmp_path_factory):
    path = tmp_path_factory.mktemp("evolved")

    def write(ids, inner, **more):
        tags = pa.map_(pa.string(), pa.scalar(inner).type)
        columns = {
            "id": ids,
            "part": ["x", "y"],
            "meta": [inner, None],
            "items": [[inner, None], None],
            "tags": pa.array([[("k", inner)], None], tags),
            "same": [{"a": 1, "b": 2}] * 2,
        }
        write_deltalake(
            path, pa.table(columns | more), mode="append", schema_mode="merge", partition_by=["part"]
        )

    write([0, 1], {"a": 1})
    write([2, 3], {"a": 2, "b": "new"}, score=[0.5, 0.9], extra=[{"c": [1], "d": 2}, None])
    return path


def test_added_columns_are_none_in_older_files(evolved):
    rows, old = by_id(ad.dataset(evolved)), {"a": 1, "b": None}
    assert rows[0] == {
        "id": 0,
        "part": "x",
        "meta": old,
        "items": [old, None],
        "tags": [("k", old)],
        "same": {"a": 1, "b": 2},
        "score": None,
        "extra": None,
    }
    assert [rows[1][name] for name in ("meta", "items", "tags")] == [None] * 3
    assert rows[2]["items"] == [{"a": 2, "b": "new"}, None]


@slow
def test_columns_may_be_added_ones_and_their_parts(evolved):
    columns = ["id", "extra.d", "meta.b", "items.b", "same.b", "part"]
    rows = by_id(ad.dataset(evolved, format=ad.Parquet(columns=columns)))
    shared = {"same": {"b": 2}, "part": "x"}
    assert rows[0] == {"id": 0, "extra": None, "meta": {"b": None}, "items": [{"b": None}, None], **shared}
    assert rows[2] == {
        "id": 2,
        "extra": {"d": 2},
        "meta": {"b": "new"},
        "items": [{"b": "new"}, None],
        **shared,
    }
    only = ad.dataset(evolved, format=ad.Parquet(columns=["score"]))
    assert sorted(row["score"] or 0 for row in only) == [0, 0, 0.5, 0.9]
    with pytest.raises(ad.FormatError, match=r"no column 'scor'.*'score'"):
        list(ad.dataset(evolved, format=ad.Parquet(columns=["scor"])))


@slow
@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ([("part", "=", "y")], [1, 3]),
        ([("part", "=", "z")], []),
        ([("score", ">", 0.6)], [3]),
        (pc.field("score").is_null() & (pc.field("part") == "x"), [0]),
        (pc.field("meta", "b") == "new", [2]),
        (pc.field("meta", "b").is_null(), [0, 1, 3]),
        (pc.field("extra", "d") == 2, [2]),
    ],
)
def test_filters_see_the_tables_schema(evolved, filters, ids):
    rows = ad.dataset(evolved, format=ad.Parquet(columns=["id", "meta.a"], filters=filters))
    assert sorted(row["id"] for row in rows) == ids


@slow
def test_batches_of_rows(edited):
    batches = list(ad.dataset(edited, format=ad.Parquet(batch_rows=8), shuffle=True))
    found = [pair for batch in batches for pair in zip(batch["id"], batch["part"], strict=True)]
    assert sorted(found) == [(row["id"], row["part"]) for row in expected(edited)]


def add_file(path, rows, **options):
    pq.write_table(rows, file := path / "other", **options)
    size, values = file.stat().st_size, {"part": "p 9"}
    return {
        "add": {**first(path, "add"), "path": "other", "size": size, "partitionValues": values, "stats": None}
    }


@slow
def test_files_of_other_writers_get_the_tables_types(table):
    rows = pa.table({"at": [dt.datetime(2020, 1, 2)], "stray": [1], "id": pa.array([99], pa.int32())})
    add = add_file(table, rows, use_deprecated_int96_timestamps=True, store_schema=False)
    commit(table, with_columns(table, ("at", "timestamp")), add)
    at = dt.datetime(2020, 1, 2, tzinfo=dt.UTC)
    assert by_id(ad.dataset(table))[-1] == {"id": 99, "part": "p 9", "text": None, "at": at}


@slow
def test_a_column_in_other_capitals_does_not_pass_for_a_missing_one(table):
    commit(table, add_file(table, pa.table({"id": [99], "Text": ["there"]})))
    with pytest.raises(ad.FormatError, match="'Text' has other capitals"):
        list(ad.dataset(table, on_error=ad.Skip(1)))


@slow
def test_an_empty_table_has_no_rows(table):
    DeltaTable(table).delete()
    assert list(ad.dataset(table)) == list(ad.dataset(table, shuffle=True)) == list(ad.Records(table)) == []


@slow
@pytest.mark.parametrize("options", [{}, {"shuffle": True}])
def test_resumes_are_exact_on_any_lanes(table, options):
    pipeline = ad.dataset(table, **options)
    check_resume(pipeline, lanes=[2])
    with ad.Loader(pipeline, lanes=4, workers=2) as loader:
        assert by_id(loader) == expected(table)


def saved(table, **options):
    """A state, and what follows it in that epoch and the next, while the table is overwritten."""
    with ad.Loader(ad.dataset(table, shuffle=True), **options) as loader:
        rest = iter(loader)
        seen, state = list(islice(rest, 5)), loader.state_dict()
        append(table, range(100, 130), mode="overwrite")
        following = [list(rest), list(loader)]
    assert by_id(seen + following[0]) == by_id(following[1]) == expected(table, 0)
    return state, following


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("how", ["plain", "used", "workers", "adapted"])
def test_a_state_stays_with_its_version(table, how):
    options = {"workers": 1} if how == "workers" else {}
    state, following = saved(table, **options)
    pipeline = ad.dataset(table, shuffle=True)
    with ad.Loader(pipeline | ad.map(dict) if how == "adapted" else pipeline, **options) as loader:
        if how == "used":
            assert by_id(loader) == expected(table)
        loader.load_state_dict(state, strict=how != "adapted")
        assert [list(loader), list(loader)] == following


@slow
def test_a_state_outlives_a_later_version_that_is_refused(table):
    state, following = saved(table)
    commit(table, protocol("typeWidening"))
    with ad.Loader(ad.dataset(table, shuffle=True)) as loader:
        loader.load_state_dict(state)
        assert list(loader) == following[0]


@slow
def test_a_state_of_a_vacuumed_version_is_refused_until_another_is_named(table):
    state, _ = saved(table)
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    for version, problem in (None, r"saved with version 0.*no such file.*vacuumed"), (1, "has changed"):
        with ad.Loader(ad.dataset(table, shuffle=True, version=version)) as loader:
            loader.load_state_dict(state)
            with pytest.raises(ad.StateError, match=problem):
                list(loader)
    with ad.Loader(ad.dataset(table, shuffle=True, version=1)) as loader:
        loader.load_state_dict(state, strict=False)
        assert by_id(loader) == expected(table, 1)


@slow
def test_ranks_on_other_versions_of_the_same_files_disagree(table):
    commit(table, with_columns(table, ("more", "long")))
    lines = {}
    for version in 0, 1:
        with ad.Loader(ad.dataset(table, version=version)) as loader:
            next(iter(loader))
            lines[version] = handshake(decode(loader.state_dict()), None, None, 2)
    assert "versions: [1] on rank 1, and [0] on rank 0" in compare_terms(lines)


def over(table, kind, **options):
    return ad.dataset(table, **options) if kind == "dataset" else ad.items(ad.Records(table, **options))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("options", [{}, {"global_batch": 2, "lanes": 2}])
@pytest.mark.parametrize("kind", ["dataset", "records"])
def test_ranks_that_cannot_compare_must_name_a_version(table, kind, options):
    def share(rank, **version):
        pipeline = over(table, kind, **version) | ad.batch(1)
        with ad.Loader(pipeline, rank=rank, world_size=2, **options) as loader:
            return [row for [row] in loader]

    early = share(0)
    append(table, range(100, 130), mode="overwrite")
    with pytest.raises(ad.Error, match=r"cannot compare.*version=1"):
        share(1)
    assert by_id(early + share(1, version=0)) == expected(table, 0)


@slow
@pytest.mark.parametrize("kind", ["dataset", "records"])
def test_a_state_of_other_data_names_no_version(table, kind):
    append(table, range(24, 30))
    with ad.Loader(ad.items(range(9)), lanes=2) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with ad.Loader(over(table, kind), rank=0, world_size=2) as loader:
        loader.load_state_dict(state, strict=False)
        with pytest.raises(ad.Error, match=r"cannot compare.*version=1"):
            list(loader)


@slow
def test_the_command_tries_many_ranks_without_a_version(edited):
    assert main(["check", "--dataset", str(edited)]) == 0


@slow
@pytest.mark.parametrize("kind", ["dataset", "records"])
def test_a_state_names_the_version_for_ranks_that_cannot_compare(table, kind):
    append(table, range(24, 30))
    with ad.Loader(over(table, kind), lanes=2) as loader:
        rows, state = list(islice(loader, 4)), loader.state_dict()
    append(table, range(100, 130), mode="overwrite")
    following = []
    for rank in range(2):
        with ad.Loader(over(table, kind), rank=rank, world_size=2) as loader:
            for _ in range(2):
                with pytest.raises(ad.Error, match="cannot compare"):
                    list(loader)
        with ad.Loader(over(table, kind), rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            rows += loader
            following += loader
    assert by_id(rows) == by_id(following) == expected(table, 1)


@slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["dataset", "records"])
def test_the_workers_of_a_dataloader_share_one_version(table, kind):
    from torch.utils.data import DataLoader

    append(table, range(24, 30))
    committed = multiprocessing.get_context("fork").Event()
    loader = DataLoader(
        ad.as_dataset(over(table, kind)),
        batch_size=None,
        num_workers=2,
        multiprocessing_context="fork",
        worker_init_fn=lambda worker: worker and committed.wait(),
    )
    rows = [next(rest := iter(loader))]
    append(table, range(100, 130), mode="overwrite")
    committed.set()
    assert by_id([*rows, *rest]) == by_id(loader) == expected(table, 1)


@slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*set_vital")
@pytest.mark.parametrize("kind", ["dataset", "records"])
def test_a_worker_that_had_given_nothing_resumes_on_the_others_version(table, kind):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def made():
        data = ad.as_dataset(over(table, kind))
        return StatefulDataLoader(data, batch_size=None, num_workers=2, multiprocessing_context="fork")

    rows, state = [next(iter(loader := made()))], loader.state_dict()
    append(table, range(100, 130), mode="overwrite")
    (loader := made()).load_state_dict(state)
    assert by_id([*rows, *loader]) == by_id(loader) == expected(table, 0)


def _compare(pickled, rows):
    sys.exit(by_id(pickle.loads(pickled)) != rows)


@slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_copy_of_records_keeps_the_version_even_in_a_fork(table):
    records, rows = ad.Records(table), expected(table)
    assert by_id(records) == rows
    append(table, range(100, 130), mode="overwrite")
    child = multiprocessing.get_context("fork").Process(target=_compare, args=(pickle.dumps(records), rows))
    child.start()
    child.join()
    assert child.exitcode == 0


def _send(records, pipe):
    pipe.recv()
    pipe.send(by_id(records))


@slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_copies_from_before_the_first_use_share_one_version(table, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    records, (here, there) = ad.Records(table), multiprocessing.Pipe()
    early, late = (pickle.loads(pickle.dumps(records)) for _ in range(2))
    child = multiprocessing.get_context("fork").Process(target=_send, args=(records, there), daemon=True)
    child.start()
    there.close()
    assert len(early) == 24
    append(table, range(100, 130), mode="overwrite")
    here.send(None)
    assert here.recv() == by_id(late) == by_id(records) == expected(table, 0)
    child.join()
    assert len(ad.Records(table)) == 30
    del records
    gc.collect()
    assert not list(tmp_path.glob("asyncdata-version-*"))


@slow
def test_records_choose_columns_without_a_version(edited):
    rows = ad.Records(edited, format=ad.Parquet(columns=["id", "part"]))
    assert by_id(rows) == expected(edited, columns=["id", "part"])


def saved_over_records(table, **options):
    with ad.Loader(ad.items(ad.Records(table), shuffle=True) | ad.batch(2), **options) as loader:
        next(rest := iter(loader))
        state, following = loader.state_dict(), [list(rest), list(loader)]
    append(table, range(100, 130), mode="overwrite")
    return state, following


@slow
@pytest.mark.parametrize(
    ("options", "strict"), [({}, True), ({}, False), ({"workers": 1}, True), ({"global_batch": 4}, True)]
)
def test_a_state_over_records_reopens_its_version(table, options, strict):
    state, following = saved_over_records(table, **options)
    with ad.Loader(ad.items(records := ad.Records(table), shuffle=True) | ad.batch(2), **options) as loader:
        assert len(loader) == 15
        loader.load_state_dict(state, strict=strict)
        assert len(loader) == 12
        assert [list(loader), list(loader)] == following
    assert by_id(pickle.loads(pickle.dumps(records))) == expected(table, 0)


@slow
@pytest.mark.parametrize("how", ["read", "iterated", "copied", "weights", "other", "named", "vacuumed"])
def test_records_stay_where_a_state_may_not_move_them(table, how):
    state, _ = saved_over_records(table)
    records = ad.Records(table, version=1 if how == "named" else None)
    order = {"weights": [1] * 30} if how == "weights" else {"shuffle": how != "other"}
    {
        "read": lambda: records[0],
        "iterated": lambda: list(ad.items(records)),
        "copied": lambda: pickle.dumps(records),
        "vacuumed": lambda: DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False),
    }.get(how, list)()
    problem = "another pipeline" if how in ("other", "named") else "saved with version 0"
    with (
        ad.Loader(ad.items(records, **order) | ad.batch(2)) as loader,
        pytest.raises(ad.StateError, match=problem),
    ):
        loader.load_state_dict(state)
    assert by_id(records) == expected(table, 1)


@slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_read", [False, True])
def test_a_fork_from_before_a_load_is_never_left_on_another_version(table, has_read):
    state, _ = saved_over_records(table)
    records, (here, there) = ad.Records(table), multiprocessing.Pipe()
    assert len(records) == 30
    child = multiprocessing.get_context("fork").Process(target=_send, args=(records, there), daemon=True)
    child.start()
    there.close()
    with ad.Loader(ad.items(records, shuffle=True) | ad.batch(2)) as loader:
        if not has_read:
            loader.load_state_dict(state)
        here.send(None)
        rows = here.recv()
        if has_read:
            with pytest.raises(ad.StateError, match="version 1 has already been read"):
                loader.load_state_dict(state)
    child.join()
    assert rows == by_id(records) == expected(table, int(has_read))


VECTOR = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": 34, "cardinality": 1}


def removal(add):
    return {"remove": {"path": add["path"], "dataChange": True, "deletionVector": add.get("deletionVector")}}


@slow
@pytest.mark.parametrize("checkpoint", [False, True])
def test_deletion_vectors_are_refused_where_they_are_in_use(table, checkpoint):
    rows, add = expected(table), first(table, "add")
    commit(table, protocol("deletionVectors"))
    commit(table, removal(add), {"add": (marked := {**add, "deletionVector": VECTOR})})
    if checkpoint:
        DeltaTable(table).create_checkpoint()
    with pytest.raises(ad.FormatError, match=r"Version 2 of .* has deletion vectors"):
        list(ad.dataset(table))
    commit(table, removal(marked), *([] if checkpoint else [{"add": add}]))
    gone = add["partitionValues"]["part"] if checkpoint else None
    assert by_id(ad.dataset(table)) == [row for row in rows if row["part"] != gone]


def mapped(path):
    metadata = first(path, "metaData")
    schema = json.loads(metadata["schemaString"])
    for number, field in enumerate(schema["fields"], 1):
        field["metadata"] = {
            "delta.columnMapping.id": number,
            "delta.columnMapping.physicalName": field["name"],
        }
    configuration = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "3"}
    changed = {**metadata, "configuration": configuration, "schemaString": json.dumps(schema)}
    return [{"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}}, {"metaData": changed}]


REFUSED = {
    "column mapping": mapped,
    "typeWidening": lambda path: [protocol("typeWidening")],
    "v2Checkpoint": lambda path: [protocol("v2Checkpoint")],
    "fromTheFuture": lambda path: [protocol("fromTheFuture")],
    "(?i)reader.?version.* 4": lambda path: [{"protocol": {"minReaderVersion": 4, "minWriterVersion": 2}}],
    "variant, in column 'v'": lambda path: [protocol("variantType"), with_columns(path, ("v", "variant"))],
    "absolute path": lambda path: [{"add": {**first(path, "add"), "path": f"file://{path}/a.parquet"}}],
    "not a path inside": lambda path: [{"add": {**first(path, "add"), "path": "../a.parquet"}}],
    "and the log of .* says 5": lambda path: [{"add": {**first(path, "add"), "size": 5}}],
    "deltalake cannot read the log": lambda path: [{"add": {"size": "many"}}],
}


@slow
@pytest.mark.parametrize("problem", REFUSED)
def test_what_cannot_be_honoured_is_refused_at_the_start(table, problem):
    commit(table, *REFUSED[problem](table))
    with pytest.raises(ad.FormatError, match=problem):
        next(iter(ad.dataset(table, on_error=ad.Skip(1))))


@slow
def test_a_commit_that_is_cut_short_is_refused(table):
    log = table / f"_delta_log/{0:020}.json"
    log.write_bytes(log.read_bytes()[:-40])
    with pytest.raises(ad.FormatError, match="deltalake cannot read the log"):
        list(ad.dataset(table))


@slow
def test_binary_partitions_are_refused(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": [1], "key": [b"a"]}), partition_by=["key"])
    with pytest.raises(ad.FormatError, match="binary partition column, 'key'"):
        list(ad.dataset(tmp_path))


@slow
def test_a_checkpoint_in_parts_counts_once_it_is_complete(edited, tmp_path):
    log = shutil.copytree(edited, tmp_path / "t") / "_delta_log"
    [whole] = log.glob("*.checkpoint.parquet")
    rows = pq.read_table(whole)
    whole.unlink()
    pq.write_table(rows[:3], log / f"{4:020}.checkpoint.{1:010}.{2:010}.parquet")
    assert by_id(ad.dataset(log.parent)) == expected(edited)
    pq.write_table(rows[3:], log / f"{4:020}.checkpoint.{2:010}.{2:010}.parquet")
    (log / f"{0:020}.json").unlink()
    assert by_id(ad.dataset(log.parent)) == expected(edited)


def test_mistakes_are_named(table, monkeypatch):
    def refused(problem, kind=ad.FormatError, **options):
        with pytest.raises(kind, match=problem):
            list(ad.dataset(table, **options))

    refused("no version 5. Its latest is 0", version=5)
    refused("version", ValueError, version=-1)
    refused("no configs or splits", split="train")
    refused("must be Parquet", format="jsonl")
    shutil.copy(table / f"_delta_log/{0:020}.json", table / f"_delta_log/{2:020}.json")
    refused("commit 1 is missing")
    (table / f"_delta_log/{1:020}.checkpoint.{'a' * 36}.json").write_text("{}")
    refused("v2Checkpoint")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    refused(r"asyncdata\[delta\]", ModuleNotFoundError)
    shutil.rmtree(table / "_delta_log")
    refused("not a Delta table", version=0)
