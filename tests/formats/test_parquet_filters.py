"""Parquet's filters, Hive partitions and nested columns, against pyarrow."""

import datetime
import gzip
import operator
import pickle
import random
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import asyncdata as ad
from asyncdata.cli import main
from asyncdata.sources.kept_records import BytesSource
from asyncdata.testing import check_resume

NAN = float("nan")
TABLE = pa.table(
    {
        "id": range(100),
        "score": [None if n % 7 == 0 else NAN if n % 11 == 0 else float(n // 10) for n in range(100)],
        "tag": pa.array([None if n < 10 else "abc"[n % 3] for n in range(100)]).dictionary_encode(),
        "day": [datetime.date(2020, 1, 1) + datetime.timedelta(n) for n in range(100)],
        "meta": [None if n == 95 else {"rank": n, "text": f"t{n}"} for n in range(100)],
        "turns": [[{"role": "user", "size": n}] for n in range(100)],
    }
)
FILTERS = [
    [("score", ">", 7)],
    [[("id", "<", 3)], [("tag", "in", {"a", "b"}), ("id", ">=", 90)]],
    pc.field("meta", "rank") > 85,
    [("score", "!=", 3)],
    [("tag", "not in", ["a"])],
    [("day", ">", datetime.date(2020, 4, 1))],
    [[(("meta", "text"), "=", "t5")]],
    [("id", ">", 1000)],
    pc.field("score").is_null(),
    pc.field("score").is_nan(),
    ~(pc.field("score") < 5),
    pc.field("id") > pc.field("score") * 10,
    pc.scalar(True),
]


@pytest.fixture
def path(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a.parquet", row_group_size=10)
    return path


def ids(rows):
    return [row["id"] for row in rows]


def on_ranks(pipeline, ranks, **options):
    loaders = (ad.Loader(pipeline, rank=n, world_size=ranks, uneven="allow", **options) for n in range(ranks))
    return list(map(list, loaders))


def of_all_ranks(pipeline, ranks):
    return [row for rows in on_ranks(pipeline, ranks) for row in rows]


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("filters", FILTERS, ids=range(len(FILTERS)))
def test_the_rows_are_those_of_the_whole_table(path, filters, statistics):
    pq.write_table(TABLE, path, row_group_size=10, write_statistics=statistics)
    expected = TABLE.filter(pq.filters_to_expression(filters)).select(["id"]).to_pylist()
    format = pickle.loads(pickle.dumps(ad.Parquet(columns=["id"], filters=filters)))
    assert list(ad.read(path, format)) == expected
    assert of_all_ranks(ad.read(path, format), 3) == expected
    assert sorted(ids(of_all_ranks(ad.read(path, format, shuffle=True), 3))) == ids(expected)
    batches = ad.read(path, ad.Parquet(filters=filters, batch_rows=4))
    assert [n for batch in batches for n in batch["id"]] == ids(expected)


@pytest.mark.parametrize("shuffle", [False, True])
def test_row_groups_are_not_fetched_in_vain(tmp_path, shuffle):
    table = pa.table({"id": range(20_000), "text": [f"{n:050}" for n in range(20_000)]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=1000, compression=None)
    with ad.Loader(ad.read(path, ad.Parquet(filters=[("id", ">=", 19_500)]), shuffle=shuffle)) as loader:
        assert ids(loader) == list(range(19_500, 20_000))
        assert loader.stats().stages[0].bytes < path.stat().st_size // 5


def test_lanes_share_the_row_groups_that_are_left(path):
    shares = on_ranks(ad.read(path, ad.Parquet(filters=[("id", ">=", 80)])), 4)
    assert all(4 <= len(share) <= 6 for share in shares)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_filtered_read_resumes(path, shuffle):
    filters = [[("id", "<", 4)], [("id", ">", 75), ("tag", "=", "a")]]
    check_resume(ad.read(path, ad.Parquet(columns=["id"], filters=filters), shuffle=shuffle), lanes=[2])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_kept_source_gives_what_reading_does(path, shuffle, monkeypatch):
    filters = [[("id", "<", 4)], [("id", ">", 75), ("tag", "=", "a")]]
    pipeline = ad.read(path, ad.Parquet(columns=["id"], filters=filters), shuffle=shuffle) | ad.repeat()

    def first():
        with ad.Loader(pipeline, rank=3, world_size=7) as loader:
            return ids(islice(loader, 15))

    kept = first()
    monkeypatch.setattr("asyncdata.sources.kept_files._MOST_FILES", 0)
    assert kept == first()


def test_origins_are_the_rows_numbers_in_the_file(path):
    with ad.Loader(
        ad.read(path, ad.Parquet(filters=[("score", "=", 9)])) | ad.batch(2), origins=True
    ) as loader:
        assert ids(next(iter(loader))) == [90, 92]
        assert loader.origins == [[(str(path), 90)], [(str(path), 92)]]


def test_a_state_knows_its_filter_without_showing_it(path):
    names = ["a", *(f"secret-{n}" for n in range(100))]

    def loader(values):
        return ad.Loader(ad.read(path, ad.Parquet(filters=[("tag", "in", values)])))

    with (
        loader(names) as first,
        loader(names[::-1]) as same,
        loader([*names[:50], "b", *names[51:]]) as other,
    ):
        next(iter(first))
        state = first.state_dict()
        assert "secret" not in f"{state} {first!r} {ad.Parquet(filters=[('tag', 'in', names)])}"
        same.load_state_dict(state)
        assert next(iter(same))["id"] == 15
        with pytest.raises(ad.StateError, match="filters"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    "filters", [[], "id > 3", [("id", "~", 3)], [("id", 3)], pc.field(0) > 3], ids=range(5)
)
def test_what_is_no_filter_is_refused(filters):
    with pytest.raises(ValueError, match="must be a list such as"):
        ad.Parquet(filters=filters)


@pytest.mark.parametrize(
    "filters", [[("scor", ">", 1)], [("id", "=", "x")], pc.field("id") / 0 > 1], ids=range(3)
)
def test_a_filter_that_does_not_fit_is_never_skipped(path, filters):
    with pytest.raises(ad.FormatError, match=r"a\.parquet: the filter cannot be applied.*score \(double\)"):
        list(ad.read(path, ad.Parquet(filters=filters), on_error=ad.Skip(max_fraction=1)))


def test_records_and_zip_refuse_a_filter(path, tmp_path):
    format = ad.Parquet(filters=FILTERS[0])
    with pytest.raises(ad.FormatError, match=r"Use read\(urls"):
        len(ad.Records(path, format, index=tmp_path / "index"))
    with pytest.raises(ValueError, match="drops or moves"):
        ad.zip(ad.read(path, format), ad.read(path))


def test_parts_of_nested_columns_are_chosen(path):
    format = ad.Parquet(columns=["turns.size", "meta.rank"], filters=pc.field("meta", "text") == "t3")
    assert list(ad.read(path, format)) == [{"turns": [{"size": 3}], "meta": {"rank": 3}}]
    assert (
        ad.read(path, ad.Parquet(columns=["meta.rank", "meta"])).peek(1)
        == TABLE.select(["meta"])[:1].to_pylist()
    )
    with pytest.raises(ad.FormatError, match=r"no column 'meta\.rnk'"):
        list(ad.read(path, ad.Parquet(columns=["meta.rnk"])))


def test_other_leaves_are_not_fetched(tmp_path):
    meta = [{"rank": n, "text": f"{n:0500}"} for n in range(2000)]
    pq.write_table(pa.table({"meta": meta}), path := tmp_path / "a.parquet", compression=None)
    with ad.Loader(ad.read(path, ad.Parquet(columns=["meta.rank"]))) as loader:
        assert list(loader)[-1] == {"meta": {"rank": 1999}}
        assert loader.stats().stages[0].bytes < path.stat().st_size // 5


@pytest.fixture
def hive(tmp_path):
    folders = ["lang=de/year=02/code=7", "lang=en/year=2020/code=x", "lang=e%2Fs/year=2021/code=8"]
    for n, folder in enumerate([*folders, "lang=__HIVE_DEFAULT_PARTITION__/year=-1/code=9"]):
        write(tmp_path / "run=1/t" / folder / "part-0.parquet", id=[2 * n, 2 * n + 1], tag=["a", "b"])
    (tmp_path / "run=1/t/_SUCCESS").touch()
    return tmp_path / "run=1/t"


def test_partitions_are_columns_on_every_lane(hive, tmp_path):
    expected = pq.read_table(hive).to_pylist()
    assert {row["code"] for row in expected} == set("789x")
    assert of_all_ranks(ad.read(hive), 4) == expected
    assert list(ad.read(f"{hive}/**/*.parquet")) == expected
    assert list(ad.Records(hive, index=tmp_path / "index")) == expected
    assert list(ad.read(hive, ad.Parquet(columns=["year"]))) == [{"year": row["year"]} for row in expected]
    [batch] = ad.read(hive, ad.Parquet(columns=["year", "lang"], batch_rows=8))
    assert (batch["year"].dtype, batch["lang"].tolist()) == ("int32", [row["lang"] for row in expected])


def test_the_folders_that_count(hive):
    def columns(urls):
        return list(ad.read(urls).peek(1)[0])[2:]

    assert columns(hive / "lang=en") == ["year", "code"]
    assert columns(f"{hive}/lang=en/**/*.parquet") == ["lang", "year", "code"]
    assert columns([hive / "lang=en", hive / "lang=de"]) == ["lang", "year", "code"]
    assert columns(hive / "lang=en/year=2020/code=x/part-0.parquet") == []


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    "filters",
    [
        [("lang", "=", "en"), ("tag", "in", ["a"])],
        [("lang", "=", "fr")],
        (pc.field("year") > 2000) & (pc.field("code") == "x") & (pc.utf8_length(pc.field("tag")) == 1),
        [[("year", "=", 2020), ("id", ">", 2)], [("lang", "=", "fr"), ("id", "=", 0)]],
        [("code", "not in", ["7", "8", "9"])],
    ],
    ids=range(5),
)
def test_files_of_other_partitions_are_never_opened(hive, filters):
    expected = pq.read_table(hive, filters=filters).to_pylist()
    for file in hive.glob("**/*.parquet"):
        if "lang=en" not in str(file):
            file.write_bytes(b"damaged")
    for shuffle in False, True:
        assert of_all_ranks(ad.read(hive, ad.Parquet(filters=filters), shuffle=shuffle), 2) in (
            expected,
            expected[::-1],
        )


def test_a_filter_on_a_partition_or_a_column(hive):
    filters = pc.field("lang").is_null() | (pc.field("id") == 1)
    assert ids(ad.read(hive, ad.Parquet(filters=filters))) == [6, 7, 1]


def test_a_files_own_column_goes_first(tmp_path):
    file = write(tmp_path / "zip=01/day=3/a.parquet", zip=["01"])
    assert list(ad.read(tmp_path, ad.Parquet(filters=[("zip", "=", "01")]))) == [{"zip": "01", "day": 3}]
    file.with_suffix(".parquet.gz").write_bytes(gzip.compress(file.read_bytes()))
    file.unlink()
    assert list(ad.read(tmp_path)) == [{"zip": "01", "day": 3}]


def test_watched_partitions_are_strings(tmp_path):
    for day in 1, 2:
        write(tmp_path / f"day={day}/a.parquet", id=[day])
    watched = ad.read(tmp_path, ad.Parquet(filters=[("day", "=", "2")]), watch=0.01)
    assert watched.peek(1) == [{"id": 2, "day": "2"}]


@pytest.mark.slow
@pytest.mark.parametrize("manifest", [False, True])
def test_workers_know_the_partitions(hive, tmp_path, manifest, monkeypatch):
    monkeypatch.setattr("asyncdata.storage.shared_listing.STEP", 1)  # As for a large listing.
    if manifest:
        main(["index", str(hive), "--manifest", str(tmp_path / "t.manifest")])
    for filters in None, [("year", ">", 0)]:
        pipeline = ad.read(tmp_path / "t.manifest" if manifest else hive, ad.Parquet(filters=filters))
        with ad.Loader(pipeline, workers=1) as loader:
            assert list(loader) == pq.read_table(hive, filters=filters).to_pylist()


@pytest.mark.slow
def test_a_damaged_footer_never_aborts_the_process(tmp_path):
    table = TABLE.select(["id", "tag"])[10:14]
    pq.write_table(table, path := tmp_path / "a.parquet", store_schema=False)
    data, errors = path.read_bytes(), 0
    format = ad.Parquet(filters=[("id", ">", 11), ("tag", "!=", "b")])
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data) - 8):
        for byte in 0, 2, 22, 255:
            try:
                found = list(format.records(BytesSource("a", data[:at] + bytes([byte]) + data[at + 1 :])))
            except ad.FormatError as error:
                found = [error]
            errors += any(isinstance(each, ad.FormatError) for each in found)
    assert errors > 100


FLOATS = [NAN, None, 0.0, -0.0, 1.0, 0.1, -2.5, float("inf")]
POOLS = {"x": FLOATS, "y": FLOATS, "z": FLOATS, "n": [None, 0, 1, 2], "s": [None, "a", "b", "c"]}
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def random_filter(rng, names, depth):
    if depth and (join := rng.choice([operator.and_, operator.or_, operator.invert, None])):
        return join(*(random_filter(rng, names, depth - 1) for _ in range(1 + (join != operator.invert))))
    name = rng.choice(names)
    column, values = pc.field("m", "z") if name == "z" else pc.field(name), POOLS[name]
    value = pc.scalar(rng.choice([each for each in values if each is not None]))
    tests = [
        rng.choice(COMPARISONS)(column, value),
        rng.choice(COMPARISONS)(value, column),
        column.isin(rng.sample(values, 2)),
        ~column.isin(rng.sample(values, 2)),
        rng.choice([column.is_null(), column.is_valid(), column.is_null(nan_is_null=True)]),
    ]
    if values is FLOATS:
        tests.append(rng.choice([column.is_nan(), pc.atan2(column, -1.0) > 0, column != pc.field("x")]))
    return rng.choice(tests)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", range(3, 23))
def test_statistics_never_change_the_rows(tmp_path, seed):
    rng, size = random.Random(seed), seed % 4 + 1
    columns = {
        name: [each for _ in range(12) for each in rng.choices(rng.sample(pool, 2), k=size)]
        for name, pool in POOLS.items()
    }
    columns |= {"y": pa.array(columns["y"], pa.float32()), "m": [{"z": z} for z in columns.pop("z")]}
    table = pa.table({"id": range(12 * size), **columns})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=size)
    source = BytesSource("a", path.read_bytes())
    for _ in range(25):
        filters = random_filter(rng, rng.sample(list(POOLS), 2), rng.randrange(4))
        chunks = ad.Parquet(columns=["id"], filters=filters).records(source)
        assert [n for chunk in chunks for n in ids(chunk.items)] == ids(table.filter(filters).to_pylist())


@pytest.mark.parametrize(
    ("filters", "groups"),
    [
        ([("score", ">", 0.95)], {2}),
        ([("score", "in", [0.5, 7.0])], {1}),
        (~(pc.field("score") != 0.5), {1}),
        (pc.scalar(0.2) > pc.field("score"), {0}),
        ([("score", "!=", 0.5)], {0, 1, 2}),
        ([("score", "!=", 0.5), ("id", "not in", [0])], {1, 2}),
        (~((pc.field("score") < 2) | (pc.field("id") < 2)), {2}),
        ((pc.field("score") > 0) & ~pc.field("first"), {1, 2}),
        ((pc.field("score") > 0) & (pc.field("id") > pc.scalar("1").cast("int64")), {2}),
        (pc.field("score") > pc.scalar(3) / 4.0, {2}),
    ],
    ids=range(10),
)
def test_statistics_rule_out_what_no_nan_could_pass(tmp_path, filters, groups):
    table = pa.table({"id": [0, 0, 1, 1, 2, 2], "score": [0.1, NAN, 0.5, NAN, 0.99, NAN]})
    table = table.append_column("first", pc.equal(table["id"], 0))
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=2)
    assert ad.Parquet(filters=filters).filters.kept_groups(path.read_bytes(), table.schema, {}) == groups


def test_a_filter_of_floats_may_have_many_alternatives(tmp_path):
    pq.write_table(
        pa.table({"id": [0, 1], "x": [0.5, 7.0]}), path := tmp_path / "a.parquet", row_group_size=1
    )
    format = ad.Parquet(filters=[[("x", "=", float(n))] for n in range(1100)])
    assert ids(ad.read(path, format)) == [1]
