"""Chunks say which records went into each item. Samples carry their own identity, to compare with."""

import asyncio
import gzip
import io
import json
import random
import tarfile
from contextlib import aclosing

import pytest

import asyncdata as ad
from asyncdata.pipeline import origins as origins_module
from asyncdata.pipeline import segment
from asyncdata.pipeline.chunks import ChunkQueue
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import node_of
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.pipeline.upstream import at
from asyncdata.runtime.loop import LoopThread
from asyncdata.runtime.metrics import Meters


def run(pipeline, position=None, origins=True, **options):
    """Each item of one lane, with its origin and the position after it."""
    node, loop = node_of(pipeline), LoopThread()

    async def chunks():
        infos = SourceInfos(node)
        await infos.make(loop.resources)
        ctx = RunContext(origins=origins, resources=loop.resources, infos=infos.whole, **options)
        async with aclosing(node.open(ctx, position)) as opened:
            async for chunk in opened:
                yield chunk

    queue, found = ChunkQueue(chunks(), 1), []
    loop.start(queue.fill, queue.abort)
    try:
        while queue.block() and (chunk := queue.take()):
            assert (chunk.origins is not None) == origins
            known = chunk.origins if origins else [None] * len(chunk.items)
            found += [
                (*pair, chunk.after, k) for k, pair in enumerate(zip(chunk.items, known, strict=True), 1)
            ]
    finally:
        loop.close()
    # A position may tell how far later stages have come, so earlier it would depend on timing.
    return [(item, origin, json.loads(json.dumps(after(k)))) for item, origin, after, k in found]


def ids(item):
    return [item] if isinstance(item, int) else [n for part in item for n in ids(part)]


def indexes(origin):
    if isinstance(origin, list):
        return [n for part in origin for n in indexes(part)]
    assert all(url is None for url, _ in origin)
    return [place for _, place in origin]


@operator
class Every(Operator):
    name = "every"
    kind = Kind.SELECTING

    async def run(self, ctx, state, source):
        source.count_from(state or 0)
        async for items in source:
            before = source.count - len(items)
            if counts := [c for c in range(before + 1, source.count + 1) if c % 4]:
                yield source.output([items[c - before - 1] for c in counts], at(counts, counts))


@operator
class Twos(Operator):
    name = "twos"
    kind = Kind.REGROUPING

    async def run(self, ctx, state, source):
        held = []
        async for items in source:
            held += items
            while len(held) > 1:
                pair, held = held[:2], held[2:]
                yield source.output([pair], at([source.count - len(held)]))


@ad.stage
async def threes(given):
    held = []
    async for item in given:
        held.append(item)
        if len(held) == 3:
            yield held
            yield item
            held = []
            given.save()


def picky(item):
    if sum(ids(item)) % 7 == 3:
        raise ValueError
    return item


async def jittered(item):
    for _ in range(sum(ids(item)) % 5):
        await asyncio.sleep(0)
    return item


def tokens(block):
    return block["labels"][block["labels"] >= 0].tolist()


def source(rng):
    size = rng.randrange(40, 90)
    if rng.random() < 0.5:
        return ad.items(range(size), shuffle=rng.random() < 0.5)
    return ad.stream(range(size), split="deal")


STAGES = {
    "map": lambda p, rng: p | ad.map(lambda x: x) | ad.map(lambda x: x, concurrency=2),
    "unordered": lambda p, rng: p | ad.map(jittered, concurrency=4, ordered=False),
    "skipping": lambda p, rng: p | ad.map(picky, on_error=ad.Skip(max_fraction=1, repeatable=True)),
    "filter": lambda p, rng: p | ad.filter(lambda x: sum(ids(x)) % 5),
    "flat_map": lambda p, rng: p | ad.flat_map(lambda x: [x] * (sum(ids(x)) % 3)),
    "lazy": lambda p, rng: p | ad.map(lambda x: iter([x, x])) | ad.unbatch(),
    "shuffle": lambda p, rng: p | ad.shuffle(rng.randrange(9)),
    "batch": lambda p, rng: p | ad.batch(rng.randrange(1, 4)),
    "unbatch": lambda p, rng: p | ad.batch(3) | ad.map(list) | ad.unbatch(),
    "mix": lambda p, rng: ad.mix([p, source(rng)], [2, 1], until="each_once", size=lambda x: len(ids(x))),
    "concat": lambda p, rng: ad.concat(p, source(rng)),
    "zip": lambda p, rng: ad.zip(p, source(rng), shortest=True, aligned=False),
    "repeat": lambda p, rng: p | ad.repeat(2),
    "cache": lambda p, rng: ad.concat(p, ad.items(range(9)) | ad.cache() | ad.repeat(4)),
    "take": lambda p, rng: p | ad.skip(2, shuffled=True) | ad.take(30, every=2, shuffled=True),
    "split": lambda p, rng: p | ad.split([3, 1], key=ids)[0],
    "prefetch": lambda p, rng: p | ad.prefetch(3),
    "enumerate": lambda p, rng: p | ad.enumerate() | ad.map(lambda pair: pair[1]),
    "bucket": lambda p, rng: p | ad.bucket(8, length=lambda x: sum(ids(x)) % 4 + 1, buffer=7),
    "group": lambda p, rng: p | ad.group(lambda x: sum(ids(x)) % 5, 3, buffer=6) | ad.map(lambda g: g[1]),
    "selecting": lambda p, rng: p | ad.Stage(Every()),
    "stage": lambda p, rng: p | threes(),
    "regrouping": lambda p, rng: p | ad.Stage(Twos()),
}


def check(pipeline, rng, same=True):
    lanes = rng.randrange(1, 4)
    options = {"lanes": lanes, "lane": rng.randrange(lanes), "seed": rng.randrange(9)}
    whole = run(pipeline, **options)
    done = rng.randrange(len(whole)) if whole else 0
    rest = run(pipeline, whole[done][2], **options) if whole else []
    for item, origin, _ in whole + rest:
        assert set(indexes(origin)) == set(ids(item))
        if isinstance(origin, list):
            assert [set(indexes(part)) for part in origin] == [set(ids(sample)) for sample in item]
    if same:
        assert [entry[:2] for entry in rest] == [entry[:2] for entry in whole[done + 1 :]]
    return whole, options


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", STAGES)
def test_each_stage_keeps_origins_and_its_positions(name):
    rng = random.Random(name)
    pipeline = STAGES[name](source(rng), rng)
    whole, options = check(pipeline, rng, same=name != "unordered")
    assert whole
    if name != "unordered":
        assert [entry[::2] for entry in run(pipeline, origins=False, **options)] == [e[::2] for e in whole]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("seed", range(100))
def test_random_pipelines_keep_origins(seed):
    rng = random.Random(seed)
    pipeline, names = source(rng), rng.choices(list(STAGES), k=4)
    for name in names:
        pipeline = STAGES[name](pipeline, rng)
    check(pipeline, rng, same="unordered" not in names)


@pytest.mark.parametrize("seed", range(4))
def test_a_block_names_each_document_with_a_token_in_it(seed):
    rng = random.Random(seed)
    documents = source(rng) | ad.map(lambda n: [n] * (n * n % 11))
    assert check(documents | ad.pack(rng.randrange(3, 17)) | ad.map(tokens), rng)[0]


def test_a_batch_has_an_entry_for_each_sample():
    pairs = ad.items(range(4)) | ad.batch(2)
    one, two, three, four = (((None, n),) for n in range(4))
    assert [origin for _, origin, _ in run(pairs | ad.collate())] == [[one, two], [three, four]]
    assert run(pairs | ad.batch(2))[0][1] == [one + two, three + four]
    assert run(pairs | ad.map(lambda pair: pair[:1]) | ad.unbatch())[0][1] == one + two
    assert run(ad.items("abcd", sampler=[[3, 0], [1]]))[0][1] == [four, one]


def test_a_segment_that_takes_in_a_batch_keeps_origins(monkeypatch):
    class TwoProcesses:
        """Plans as with a helper, and runs every task here."""

        processes = 2

        async def run(self, key, here, *task):
            return await here()

    class Dispatcher:
        of = staticmethod(lambda resources: TwoProcesses())

    monkeypatch.setattr(segment, "Dispatcher", Dispatcher)
    monkeypatch.setattr(Meters, "number", lambda self, node: 0)
    pipeline = ad.items(range(50)) | ad.map(abs) | ad.batch(4) | ad.map(list)
    for seed in range(3):
        whole, _ = check(pipeline, random.Random(seed))
        assert all(isinstance(origin, list) for _, origin, _ in whole)


def test_old_origins_are_let_go(monkeypatch):
    most, add = 0, origins_module.OriginLog.add

    def counting(log, origins):
        nonlocal most
        add(log, origins)
        most = max(most, len(log._origins))

    monkeypatch.setattr(origins_module.OriginLog, "add", counting)
    pipeline = (
        ad.items(range(60_000)) | ad.shuffle(50) | ad.batch(4) | ad.unbatch() | ad.skip(59_990, shuffled=True)
    )
    assert len(run(pipeline)) == 10
    assert most < 20_000


def write_tar(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            for extension in ("txt", "cls"):
                archive.addfile(
                    tarfile.TarInfo(f"{name * (1 + len(name) % 2 * 30)}.{extension}"), io.BytesIO()
                )
    with tarfile.open(path) as archive:
        return [member.offset for member in archive][::2]


def write_text(path, names):
    data, places = b"name,n\r\n" if ".csv" in path.name else b"", []
    for number, name in enumerate(names):
        places.append(len(data))
        line = f"{name},1\r" if ".csv" in path.name else json.dumps({"name": name})
        data += line.encode() + b"\n" * (1 + (number % 4 == 0))
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return places


def write_parquet(path, names):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"name": names}), path, row_group_size=7)
    return range(len(names))


@pytest.mark.parametrize("extension", ["tar", "txt", "jsonl", "jsonl.gz", "csv", "parquet"])
def test_a_place_in_a_file_is_the_same_on_any_lanes_and_after_a_resume(tmp_path, extension):
    write, expected = {"tar": write_tar, "parquet": write_parquet}.get(extension, write_text), {}
    for file in "ab":
        path = tmp_path / f"{file}.{extension}"
        places = write(path, [f"name{file}{n}" for n in range(25)])
        expected |= {repr(item): ((str(path), n),) for item, n in zip(ad.read(path), places, strict=True)}
    pipeline = ad.read(tmp_path, interleave=2)
    for lanes in (1, 3):
        found = {}
        for lane in range(lanes):
            whole = run(pipeline, lane=lane, lanes=lanes)
            found |= {repr(item): origin for item, origin, _ in whole}
            assert run(pipeline, whole[4][2], lane=lane, lanes=lanes) == whole[5:]
        assert found == expected
    assert [origin for _, origin, _ in run(ad.files(tmp_path))] == [
        ((str(path), 0),) for path in sorted(tmp_path.iterdir())
    ]
