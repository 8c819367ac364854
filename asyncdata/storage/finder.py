"""From paths, folders, globs and brace ranges to files."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Protocol, TypeVar

from asyncdata.core.errors import StorageError, redact
from asyncdata.core.waiting import stop
from asyncdata.storage.backends.base import Entry, Query
from asyncdata.storage.patterns import Glob, expand, is_glob, is_hidden
from asyncdata.storage.urls import absolute, as_folder, common_folder, common_start, folder_of, origin_of

T = TypeVar("T")

_AT_ONCE = 32
_FEW = 4
"""Up to this many names in a folder are looked up one by one."""
_ENTRIES_PER_LOOKUP = 250
"""How many entries of a listing cost as much as looking up one name."""


class Catalogue(Protocol):
    def scan(self, query: Query) -> AsyncGenerator[list[Entry], None]: ...

    async def stat(self, url: str) -> Entry | None: ...


async def find(catalogue: Catalogue, urls: Sequence[str]) -> tuple[list[Entry], str]:
    """The files that `urls` stand for, in order, and the folder that their names start from."""
    names = [name for url in urls for name in expand(url)]
    plain = {name: absolute(name) for name in names if not is_glob(name)}
    folders: defaultdict[str, list[str]] = defaultdict(list)
    for url in plain.values():
        folders[folder_of(url)].append(url)
    known: dict[str, Entry] = {}
    crowded = [
        folder for folder, members in folders.items() if len(members) > _FEW and origin_of(folder) != folder
    ]
    for found in await _each(lambda folder: _pick(catalogue, folder, folders[folder]), crowded):
        known.update(found)

    async def resolve(name: str) -> tuple[list[Entry], str]:
        if name not in plain:
            return await _glob(catalogue, name)
        if entry := known.get(plain[name]):
            return [entry], folder_of(entry.url)
        if result := await _file_or_folder(catalogue, name):
            return result
        raise StorageError(
            f"Cannot list {redact(name)}: there is no such file, and no folder with files in it."
        )

    results = await _each(resolve, names)
    entries = [entry for found, _ in results for entry in found]
    if len(results) > 1:
        _refuse_doubles(entries)
    return entries, common_folder([root for _, root in results])


async def _pick(catalogue: Catalogue, folder: str, urls: list[str]) -> dict[str, Entry]:
    """Those of `urls` that a listing of their folder finds sooner than looking each of them up would."""
    wanted, budget = set(urls), len(urls) * _ENTRIES_PER_LOOKUP
    found: dict[str, Entry] = {}
    query = Query(folder, common_start(urls)[len(folder) :], depth=1)
    try:
        async with aclosing(catalogue.scan(query)) as pages:
            async for page in pages:
                found.update((entry.url, entry) for entry in page if entry.url in wanted)
                budget -= len(page)
                if len(found) == len(wanted) or budget <= 0:
                    break
    except Unlistable:  # Many policies allow reading but not listing.
        pass
    return found


class Unlistable(StorageError):
    """The store answers, but will not list this folder."""


async def _file_or_folder(catalogue: Catalogue, name: str) -> tuple[list[Entry], str] | None:
    url, denial = absolute(name), None
    if not name.endswith("/") and url != origin_of(url):
        try:
            if entry := await catalogue.stat(url):
                return [entry], folder_of(url)
        except Unlistable as error:  # A policy for "folder/*" does not cover the name "folder".
            denial = error
    folder = as_folder(url)
    try:
        entries = await _collect(catalogue, Query(folder), lambda name: not is_hidden(name))
    except Unlistable as error:
        raise denial or error from None
    if denial and not entries:
        raise denial
    return (entries, folder) if entries else None


async def _glob(catalogue: Catalogue, pattern: str) -> tuple[list[Entry], str]:
    glob = Glob(pattern)
    if entries := await _collect(catalogue, Query(glob.folder, glob.stem, glob.depth), glob.matches):
        return entries, glob.folder
    if result := await _file_or_folder(catalogue, pattern):  # A name may contain brackets.
        return result
    raise StorageError(f"No file matches {redact(pattern)}.")


async def _collect(catalogue: Catalogue, query: Query, keep: Callable[[str], bool]) -> list[Entry]:
    found: dict[str, Entry] = {}
    start, cut = query.folder + query.stem, len(query.folder)
    async with aclosing(catalogue.scan(query)) as pages:
        async for page in pages:
            found.update((e.url, e) for e in page if e.url.startswith(start) and keep(e.url[cut:]))
    return [found[url] for url in sorted(found)]


def _refuse_doubles(entries: list[Entry]) -> None:
    url, count = Counter(entry.url for entry in entries).most_common(1)[0]
    if count > 1:
        raise StorageError(
            f"{redact(url)} is named {count} times, which would repeat its samples. Name each file once."
        )


async def _each(fn: Callable[[str], Awaitable[T]], names: Iterable[str]) -> list[T]:
    """The results of `fn` in order, from a few calls at a time."""
    results: dict[int, T] = {}
    jobs = enumerate(names)

    async def work() -> None:
        for place, name in jobs:
            results[place] = await fn(name)

    tasks = [asyncio.create_task(work()) for _ in range(_AT_ONCE)]
    try:
        await asyncio.gather(*tasks)
    finally:
        await stop(tasks)
    return [results[place] for place in range(len(results))]
