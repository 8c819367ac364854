"""Programs that mypy and pyright must accept, and the types that they must find. Nothing here runs."""

from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, TypedDict, assert_type

import aiohttp
import numpy as np

import asyncdata as ad
from asyncdata.testing import check_resume


class Row(TypedDict):
    text: str
    label: int


def text(n: int) -> str:
    return str(n)


async def size(text: str) -> int:
    return len(text)


def jitter(n: int, rng: np.random.Generator) -> float:
    return n + rng.random()


def words(text: str) -> Iterator[str]:
    yield from text.split()


async def counting() -> AsyncIterator[int]:
    yield 1


@ad.stage
async def halves(numbers: ad.Input[int], by: int) -> AsyncIterator[float]:
    async for n in numbers:
        yield n / by


numbers, texts = ad.items([1, 2]), ad.items(["a b"])


def types_follow_the_pipe(rows: list[Row]) -> None:
    pipeline = numbers | ad.map(text) | ad.shuffle(2) | ad.map(size) | halves(2) | ad.batch(2)
    assert_type(next(iter(ad.Loader(pipeline))), list[float])
    assert_type(pipeline | ad.unbatch(), ad.Pipeline[float])
    assert_type(pipeline.peek(), list[list[float]])
    assert_type(ad.files("x") | ad.fetch(), ad.Pipeline[ad.Blob])
    assert_type(numbers | ad.random_map(jitter), ad.Pipeline[float])
    assert_type(texts | ad.flat_map(words), ad.Pipeline[str])
    assert_type(numbers | ad.group(text, 2), ad.Pipeline[tuple[str, list[int]]])
    assert_type(numbers | ad.enumerate(), ad.Pipeline[tuple[int, int]])
    assert_type(texts | ad.bucket(10), ad.Pipeline[list[str]])
    assert_type(ad.zip(numbers, texts), ad.Pipeline[tuple[int, str]])
    assert_type(ad.stream(counting), ad.Pipeline[int])
    assert_type(ad.stream(counting()), ad.Pipeline[int])
    assert_type(ad.items(rows) | ad.filter(lambda row: row["label"]) | ad.take(2), ad.Pipeline[Row])
    assert_type(numbers | ad.split([9, 1])[0], ad.Pipeline[int])
    assert_type(numbers | (ad.map(text) | ad.map(size)), ad.Pipeline[int])


def lambdas_need_no_annotations(rows: list[Row]) -> list[ad.Pipeline[Any]]:
    by_parity = ad.group(lambda x: x % 2, 2)
    doubled = ad.map(lambda x: x * 2)
    both = ad.map(lambda x: x + 1) | ad.batch(2) | ad.map(lambda batch: batch[0])
    return [
        numbers | by_parity,
        numbers | doubled | both,
        numbers | ad.group(lambda x: x % 2, 2) | ad.map(lambda pair: pair[1]),
        numbers | ad.map(lambda x: x + 1, concurrency=4, ordered=False, on_error=ad.Skip()),
        numbers | ad.random_map(lambda x, rng: x + rng.random()),
        numbers | ad.flat_map(lambda x: range(x)),
        numbers | ad.flat_map(lambda x: [x, x + 1]),
        numbers | ad.filter(lambda x: x > 1),
        numbers | ad.batch(2) | ad.collate(lambda batch: sum(batch)),
        numbers | ad.batch(2) | ad.collate(lambda batch: batch[0] + 1),
        texts | ad.bucket(10, length=lambda text: text.count(" ")),
        ad.items(rows) | ad.split({"train": 9, "test": 1}, key=lambda row: row["text"])["train"],
        ad.items(rows) | ad.map(lambda text: text.lower(), field="text"),
        ad.mix([texts, texts], [2, 1], size=lambda text: text.count(" ")),
    ]


def functions_of_others(rows: list[Row]) -> list[ad.Pipeline[Any]]:
    return [
        numbers | ad.map(str),
        texts | ad.map(int),
        texts | ad.map(len),
        texts | ad.map(str.upper),
        texts | ad.flat_map(str.split),
        texts | ad.group(len),
        numbers | ad.batch(2) | ad.map(lambda batch: sum(batch)),
        numbers | ad.batch(2) | ad.collate(np.array),
        numbers | ad.batch(2) | ad.collate(np.stack),
        ad.items(rows) | ad.batch(2) | ad.collate(ad.pad_collate),
        ad.items(rows) | ad.map(size, field="text", into="size"),
        ad.items(rows) | ad.flat_map(words, field="text"),
        ad.items(rows) | ad.fetch("text"),
    ]


def sources(path: Path, paths: list[Path], rows: list[Row]) -> list[ad.Pipeline[Any]]:
    return [
        ad.items(range(3), shuffle=True, weights=np.ones(3)),
        ad.items(np.arange(3)) | ad.map(lambda x: x + 1),
        ad.items({"x": [1], "y": np.ones(1)}),
        ad.items(ad.Records(path), shuffle=True) | ad.decode(image=ad.Image(8)),
        ad.read(paths, ad.Parquet(columns=["a"]), on_error=ad.Skip()),
        ad.dataset(path, config="en", split="train", shuffle=True),
        ad.read("a.txt", lambda file: file.read().split()),
        ad.stream(lambda: iter(rows)),
        ad.stream(lambda context: range(context.lane), split="self"),
        ad.concat(numbers, texts),
        ad.mix([numbers, texts]),
        ad.mix({"a": numbers, "b": texts}, {"a": 2, "b": 1}),
        ad.zip(numbers, texts, numbers),
    ]


def training(path: Path) -> None:
    check_resume(numbers)
    assert_type(ad.write(ad.items([{"a": 1}]), path), list[str])
    with ad.Loader(numbers | ad.batch(2), worker_init=lambda n: print(n + 1)) as loader:
        for batch in ad.progress(loader):
            assert_type(batch, list[int])
        loader.load_state_dict(ad.merge_states([loader.state_dict(local=True)]))


async def ask(n: int, session: aiohttp.ClientSession) -> bytes:
    async with session.get(f"/{n}") as reply:
        return await reply.read()


async def serving(folder: Path) -> None:
    asked = ad.stream(counting, live=True) | ad.map(ask, resource=aiohttp.ClientSession, journal=folder)
    assert_type(await (asked | ad.batch(8, timeout=0.05)).apeek(), list[list[bytes]])
    async with ad.Loader(numbers) as loader:
        assert_type(await anext(aiter(loader)), int)
    async for item in texts:
        assert_type(item, str)


def mistakes_are_found() -> None:
    """Both checkers report a comment that silences nothing."""
    _ = numbers | ad.map(size)  # type: ignore[operator]
    _ = texts | halves(2)  # type: ignore[operator]
    _ = ad.map(text, concurency=2)  # type: ignore[call-overload]
    _ = ad.batch("2")  # type: ignore[arg-type]
