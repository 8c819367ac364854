"""The nine workloads: their data, their peers and limits, and their pipelines in asyncdata."""

from collections.abc import Callable, Iterable, Sized
from functools import partial
from typing import NamedTuple

import asyncdata as ad
from benchmarks.compare import limits, peers, work
from benchmarks.compare.corpus import BUCKET, Corpus

Contestant = Callable[[Corpus], Iterable[Sized]]
"""It imports and prepares what it needs. The work begins when its result is iterated."""


class Workload(NamedTuple):
    """The fastest of `peers` is the one to compare with, and the slowest of `limits` is the limit."""

    data: str | None
    samples: int
    peers: dict[str, Contestant]
    limits: dict[str, Contestant]
    tls: bool = False


def _webdatasets(name: str, *, s3fs: int, curl: int, decode: bool = False) -> dict[str, Contestant]:
    """`s3fs` and `curl` are the numbers of workers with each client."""
    peer = partial(peers.webdataset, name=name, decode=decode)
    return {
        f"WebDataset, s3fs, {s3fs} workers": partial(peer, workers=s3fs, curl=False),
        f"WebDataset, curl, {curl} workers": partial(peer, workers=curl, curl=True),
    }


_SPDL = {f"SPDL with obstore, {n} at once": partial(peers.spdl, concurrency=n) for n in (128, 512)}

WORKLOADS = {
    "loose": Workload(
        data="loose",
        samples=12_000,
        peers=_SPDL,
        limits={"bare sockets": limits.sockets},
    ),
    "tls": Workload(data="loose", samples=12_000, peers=_SPDL, limits={}, tls=True),
    "small": Workload(
        data="small",
        samples=160_000,
        peers=_webdatasets("small", s3fs=4, curl=2),
        limits={"obstore ranges": partial(limits.ranges, name="small"), "slicing bytes": limits.slicing},
    ),
    "images": Workload(
        data="images",
        samples=24_000,
        peers=_webdatasets("images", s3fs=8, curl=8),
        limits={"obstore ranges": partial(limits.ranges, name="images")},
    ),
    "jpeg": Workload(
        data="images",
        samples=6000,
        peers=_webdatasets("images", s3fs=2, curl=2, decode=True),
        limits={"Pillow": limits.decoding},
    ),
    "jsonl": Workload(
        data="jsonl",
        samples=400_000,
        peers={"fsspec and json by hand": peers.json_by_hand},
        limits={"ISA-L and msgspec": limits.inflating},
    ),
    "parquet": Workload(
        data="parquet",
        samples=400_000,
        peers={
            "pyarrow by hand": partial(peers.pyarrow_by_hand, pre_buffer=False),
            "pyarrow by hand, pre_buffer": partial(peers.pyarrow_by_hand, pre_buffer=True),
        },
        limits={"pyarrow": limits.making_rows},
    ),
    "tokens": Workload(
        data="jsonl",
        samples=40_000,
        peers={
            "a thread with encode": partial(peers.tokenizing_thread, many_at_once=False),
            "a thread with encode_batch": partial(peers.tokenizing_thread, many_at_once=True),
        },
        limits={"encode_batch": limits.encoding},
    ),
    "overhead": Workload(
        data=None,
        samples=work.INTEGERS,
        peers={
            "torchdata.nodes": partial(peers.nodes, prefetch=False),
            "torchdata.nodes, Prefetcher": partial(peers.nodes, prefetch=True),
        },
        limits={"bare generators": limits.generators},
    ),
}


def loader(workload: str, corpus: Corpus, engine: str) -> ad.Loader:
    """The workload in asyncdata, with default settings."""
    transfer = ad.Transfer(engine=engine)
    batch, shuffle = ad.batch(work.BATCH), ad.shuffle(work.SHUFFLE)

    def shuffled(name: str) -> ad.Pipeline:
        return ad.read(f"s3://{BUCKET}/{name}/", shuffle_files=True, transfer=transfer) | shuffle

    match workload:
        case "loose" | "tls":
            objects = ad.files(f"s3://{BUCKET}/loose/", transfer=transfer)
            return ad.Loader(objects | ad.fetch(transfer=transfer) | batch)
        case "jpeg":
            decoded = shuffled("images") | ad.map(work.decode, concurrency=work.CORES)
            return ad.Loader(decoded | batch | ad.collate(work.stack))
        case "tokens":
            ids = ad.read(f"s3://{BUCKET}/jsonl/", transfer=transfer) | ad.tokenize(work.tokenizer(corpus))
            return ad.Loader(ids | ad.pack(work.BLOCK, eos=work.END_OF_TEXT) | batch)
        case "overhead":
            numbers = ad.items(range(corpus.scaled(work.INTEGERS)))
            return ad.Loader(numbers | ad.map(work.increment) | shuffle | batch)
        case _:
            return ad.Loader(shuffled(workload) | batch)
