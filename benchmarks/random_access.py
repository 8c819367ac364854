"""A full shuffle by `Records`, and the same steps on any cluster."""

import asyncio
import importlib.util
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import count, islice
from multiprocessing.connection import Connection
from pathlib import Path

import obstore
import psutil

import asyncdata as ad
from benchmarks.decoding import BATCH, PER_SHARD, RUNS, SHARDS, Crops, batch_rate, make_photos
from benchmarks.server import SPAWN, serving
from benchmarks.shards import write_alike

URLS = "s3://photos/train-*.tar"


def shuffled(scale: float) -> Iterator[str]:
    """LitData, where it is installed, reads its own copy of the same photos with torch's workers."""
    photos, shards = make_photos(64) * (PER_SHARD // 64), max(1, round(SHARDS * scale))
    work = ad.decode(image=ad.Image(224, crop="random", flip=True)) | ad.batch(BATCH) | ad.collate()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as index:
        write_alike(Path(folder), "train", shards, "jpg", photos)
        full = ad.items(ad.Records(URLS, index=index), shuffle=True) | work
        loaders = {
            "Records": lambda: ad.Loader(full),
            "with global_batch": lambda: ad.Loader(full, global_batch=4 * BATCH),
            "read and shuffle": lambda: ad.Loader(
                ad.read(URLS, shuffle_files=True) | ad.shuffle(1000) | work
            ),
        }
        if importlib.util.find_spec("litdata"):
            _convert(photos * shards, Path(folder, "converted"))
            loaders["LitData"] = lambda: _litdata(tempfile.mkdtemp(dir=index))
        with serving(Path(folder)):
            runs = [[batch_rate(make()) for make in loaders.values()] for _ in range(RUNS)]
    rates = map(statistics.median, zip(*runs, strict=True))
    yield "; ".join(f"{name} {rate:,.0f}" for name, rate in zip(loaders, rates, strict=True)) + " a second"


def _convert(photos: list[bytes], folder: Path) -> None:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata.streaming.cache import Cache

    folder.mkdir()
    cache = Cache(str(folder), chunk_bytes="64MB")
    for number, photo in enumerate(photos):
        cache[number] = photo
    cache.done()
    cache.merge()


def _crop(photo: bytes) -> object:
    return Crops([photo])[0]


def _allow_http(worker: int) -> None:
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def _litdata(cache: str) -> Iterable[object]:
    import litdata

    data = litdata.StreamingDataset("s3://photos/converted", cache_dir=cache, shuffle=True, transform=_crop)
    # Forked from a process that has used obstore, its workers would hang.
    return litdata.StreamingDataLoader(
        data,
        batch_size=BATCH,
        num_workers=os.cpu_count(),
        multiprocessing_context=SPAWN,
        worker_init_fn=_allow_http,
    )


def lookups(scale: float) -> Iterator[str]:
    """Bytes alone: the scan against `read`, and then a full shuffle."""
    rng, shards = random.Random(0), max(1, round(12 * scale))
    with tempfile.TemporaryDirectory() as folder:
        write_alike(Path(folder), "train", shards, "jpg", (rng.randbytes(128_000) for _ in range(PER_SHARD)))
        with serving(Path(folder)) as meter:
            runs = []
            for _ in range(RUNS):
                with tempfile.TemporaryDirectory() as index:
                    records = ad.Records(URLS, index=index)
                    times = [time.perf_counter()]
                    samples = sum(map(len, ad.read(URLS) | ad.batch(BATCH)))
                    times.append(time.perf_counter())
                    len(records)
                    times.append(time.perf_counter())
                    before = meter.settle()
                    rate = batch_rate(ad.items(records, shuffle=True) | ad.batch(BATCH))
                    fetched = (meter.settle() - before) / (samples * 128_000)
                    runs.append(
                        [
                            rate,
                            asyncio.run(_bare_rate(shards)),
                            fetched,
                            (times[1] - times[0]) / (times[2] - times[1]),
                        ]
                    )
    rate, bare, fetched, scan = map(statistics.median, zip(*runs, strict=True))
    yield f"{rate:,.0f} a second, for {fetched:.2f} times their bytes; bare obstore {bare:,.0f}"
    yield f"the scan has {scan:.0%} of read's rate"


async def _bare_rate(shards: int, each: int = 16, at_once: int = 256) -> float:
    """Ranges of a sample's size, which nothing retries, checks or parses."""
    store = obstore.store.S3Store("photos", client_options={"allow_http": True})

    async def fetch(key: str) -> None:
        for number in range(each):
            await obstore.get_range_async(store, key, start=number * 128_000, length=128_000)

    began = time.perf_counter()
    await asyncio.gather(*(fetch(f"train-{n % shards:05}.tar") for n in range(at_once)))
    return each * at_once / (time.perf_counter() - began)


def resize(scale: float) -> Iterator[str]:
    """The calls of a `map` in the rest of an epoch that 8 ranks began and 7 finish."""
    size = 56 * max(20, round(80 * scale))
    sources = {
        "counted": (ad.items(range(size)), 1),
        "a stream": (ad.items(range(size)) | ad.shuffle(100), 8),
    }
    for name, (source, lanes) in sources.items():
        calls, states, samples = count(), [], 0
        pipeline = source | ad.map(lambda n, calls=calls: next(calls)) | ad.batch(8)
        for rank in range(8):
            with ad.Loader(pipeline, global_batch=56, lanes=lanes, rank=rank, world_size=8) as loader:
                list(islice(loader, 10))
                states.append(loader.state_dict())
        before = next(calls) + 1
        for rank in range(7):
            with ad.Loader(pipeline, global_batch=56, lanes=lanes, rank=rank, world_size=7) as loader:
                loader.load_state_dict(ad.merge_states(states))
                samples += sum(map(len, loader))
        yield f"{name}: {(next(calls) - before) / samples:.2f} calls for each of {samples:,} samples"


def seek(scale: float) -> Iterator[str]:
    """A mixture of five `Records`, as one of 128 ranks."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as index:
        for n, lines in enumerate([300, 3000, 30_000, 100_000, 300_000]):
            Path(folder, f"{n}.txt").write_text("a line of text\n" * max(1, round(lines * scale)))
        with serving(Path(folder)) as meter:
            sources = [
                ad.items(ad.Records(f"s3://texts/{n}.txt", index=index), shuffle=True) for n in range(5)
            ]
            pipeline = ad.mix(sources, [1, 2, 3, 4, 5], until="forever") | ad.batch(8)
            with ad.Loader(pipeline, global_batch=1024, rank=5, world_size=128) as loader:
                loader.state_dict()
                before, began = meter.settle(), time.perf_counter()
                loader.seek(1_000_000)
                seconds, fetched = time.perf_counter() - began, meter.settle() - before
                next(iter(loader))
                size = len(loader.state_dict()["asyncdata"])
    yield f"{1000 * seconds:.0f} ms and {fetched:,} bytes fetched; a state of {size / 5:,.0f} bytes a source"


def large(scale: float) -> Iterator[str]:
    """A fresh process, from before the listing, once the indexes exist."""
    files, lines = max(1, round(400 * scale)), 250_000
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as index:
        (first := Path(folder, "0.txt")).write_text("a line\n" * lines)
        for number in range(1, files):
            Path(folder, f"{number}.txt").hardlink_to(first)
        with serving(Path(folder)):
            size = len(ad.Records("s3://texts/", index=index))
            receiver, sender = SPAWN.Pipe(duplex=False)
            (child := SPAWN.Process(target=_start, args=(sender, index), daemon=True)).start()
            sender.close()
            seconds, grown = receiver.recv()
            child.join()
    yield f"{size:,} records: the first batch after {seconds:.1f} s, and {grown / 1e6:.0f} MB after 40"


def _start(result: Connection, index: str) -> None:
    def anonymous() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    before, began = anonymous(), time.perf_counter()
    pipeline = ad.items(ad.Records("s3://texts/", index=index), shuffle=True) | ad.batch(BATCH)
    with ad.Loader(pipeline, global_batch=8 * BATCH, rank=0, world_size=8) as loader:
        next(batches := iter(loader))
        seconds = time.perf_counter() - began
        list(islice(batches, 39))
        result.send((seconds, anonymous() - before))
