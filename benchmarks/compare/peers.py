"""The other ways to do each workload. They are given their keys, and only WebDataset has to shuffle."""

import json
import os
import queue
import threading
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from benchmarks.compare import work
from benchmarks.compare.corpus import Corpus


def spdl(corpus: Corpus, concurrency: int) -> Iterable[list[Any]]:
    from spdl.pipeline import PipelineBuilder

    store = work.store()

    async def download(key: str) -> Any:
        reply = await store.get_async(key)
        return await reply.bytes_async()

    builder = PipelineBuilder().add_source(corpus.keys("loose"))
    builder = builder.pipe(download, concurrency=concurrency, output_order="input").aggregate(work.BATCH)
    pipeline = builder.add_sink(buffer_size=4).build(num_threads=work.CORES)

    def batches() -> Iterator[list[Any]]:
        with pipeline.auto_stop():
            yield from pipeline

    return batches()


def webdataset(corpus: Corpus, name: str, workers: int, curl: bool, decode: bool) -> Iterable[Any]:
    """Shards stream through s3fs, or unsigned through `curl`. Each worker makes whole batches."""
    import s3fs
    import webdataset as wds
    from torch.utils.data import DataLoader

    wds.gopen_schemes["s3"] = lambda url, *_, **__: s3fs.S3FileSystem().open(url)
    warnings.filterwarnings("ignore", "This DataLoader will create")  # Workers that wait need no core.
    scheme = f"{os.environ['AWS_ENDPOINT_URL']}/" if curl else "s3://"
    urls = [url.replace("s3://", scheme) for url in corpus.urls(name)]
    samples = wds.WebDataset(urls, shardshuffle=100).shuffle(work.SHUFFLE)
    if decode:
        samples = samples.map(work.decode)
    return DataLoader(
        samples.batched(work.BATCH, collation_fn=None),
        batch_size=None,
        collate_fn=work.stack if decode else list,
        num_workers=workers,
    )


def json_by_hand(corpus: Corpus) -> Iterable[list[Any]]:
    import s3fs

    def rows() -> Iterator[Any]:
        for url in corpus.urls("jsonl"):
            with s3fs.S3FileSystem().open(url, compression="gzip") as lines:
                for line in lines:
                    yield json.loads(line)

    return work.in_lists(rows())


def pyarrow_by_hand(corpus: Corpus, pre_buffer: bool) -> Iterable[list[Any]]:
    import pyarrow.parquet as pq
    import s3fs

    def batches() -> Iterator[list[Any]]:
        for url in corpus.urls("parquet"):
            with s3fs.S3FileSystem().open(url) as file:
                for rows in pq.ParquetFile(file, pre_buffer=pre_buffer).iter_batches(work.BATCH):
                    yield rows.to_pylist()

    return batches()


def tokenizing_thread(corpus: Corpus, many_at_once: bool) -> Iterable[list[Any]]:
    import torch

    tokenizer, documents = work.tokenizer(corpus), json_by_hand(corpus)
    ready: queue.Queue[list[Any] | None] = queue.Queue(4)

    def encode(rows: list[Any]) -> Iterable[Any]:
        texts = [row["text"] for row in rows]
        return tokenizer.encode_batch(texts) if many_at_once else map(tokenizer.encode, texts)

    def blocks() -> Iterator[dict[str, Any]]:
        held: list[int] = []
        for encoding in chain.from_iterable(map(encode, documents)):
            held += encoding.ids
            held.append(work.END_OF_TEXT)
            while len(held) >= work.BLOCK:
                ids = torch.tensor(held[: work.BLOCK])
                del held[: work.BLOCK]
                yield {"input_ids": ids, "labels": ids.clone()}

    def fill() -> None:
        try:
            for batch in work.in_lists(blocks()):
                ready.put(batch)
        finally:
            ready.put(None)

    def batches() -> Iterator[list[Any]]:
        threading.Thread(target=fill, daemon=True).start()
        yield from iter(ready.get, None)

    return batches()


def nodes(corpus: Corpus, prefetch: bool) -> Iterable[list[int]]:
    from torchdata.nodes import Batcher, IterableWrapper, Loader, Mapper, Prefetcher

    numbers = Mapper(IterableWrapper(range(corpus.scaled(work.INTEGERS))), work.increment)
    batches = Batcher(numbers, work.BATCH, drop_last=False)
    return Loader(Prefetcher(batches, prefetch_factor=4) if prefetch else batches)
