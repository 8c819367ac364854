"""From paths, folders, globs and brace ranges to a listing, with few requests and many at once."""

import asyncio
import re
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from asyncdata.errors import StorageError, redact
from asyncdata.runtime.signals import stop
from asyncdata.storage.backends.base import FileInfo, Query
from asyncdata.storage.file import (
    File,
    absolute,
    as_folder,
    common_folder,
    common_start,
    folder_of,
    origin_of,
    scheme_of,
)
from asyncdata.storage.listing import Expansion, FileTable, Listing, Rows, steps
from asyncdata.storage.manifest import has_manifest_size
from asyncdata.storage.patterns import Glob, expand, is_glob, is_hidden, readings, without_extension

if TYPE_CHECKING:
    from asyncdata.storage.storage import Storage

T = TypeVar("T")

_NAMES_AT_ONCE = 32
_FEW = 4
"""Up to this many names in a folder are looked up one by one."""
_ENTRIES_PER_LOOKUP = 250
"""How many entries of a listing cost as much as looking up one name."""

_SPANS_AT_ONCE = 16
_SPLIT_ABOVE = 3000
"""A listing of up to this many files is not split."""
_PLAIN = re.compile(r"[A-Za-z0-9_=./-]*")
"""The keys from which every client can go on."""
_RAISABLE = re.compile(r"[0-8A-Ya-y]")


class Unlistable(StorageError):
    """The store answers, but will not list this folder."""


class _FolderRows(NamedTuple):
    """The files found in a folder, as sorted runs of rows that may overlap."""

    runs: list[range]
    root: str


_Found = int | _FolderRows
"""What one name stands for. A single file is its row."""


class Search:
    """One search. `progress` hears how many files have been found so far.

    With `optional`, a name or pattern may stand for no file.
    """

    def __init__(self, storage: "Storage", progress: Callable[[int], None], optional: bool = False) -> None:
        self._storage, self._progress, self._optional = storage, progress, optional
        self._table = FileTable()
        self._found: list[_Found] = []
        self._names: list[str] = []
        self._hiding: set[str] = set()
        """The folders in which hidden files were seen."""
        self._manifests: list[int] = []

    async def find(self, urls: Sequence[str], literal: bool = False) -> None:
        names = list(urls) if literal else [name for url in urls for name in expand(url)]
        folders: defaultdict[str, list[str]] = defaultdict(list)
        for url in (absolute(name) for name in names if not is_glob(name)):
            folders[folder_of(url)].append(url)
        crowded = [f for f, members in folders.items() if len(members) > _FEW and origin_of(f) != f]
        picked = await _each(lambda folder: self._pick(folder, folders.pop(folder)), crowded)
        known = dict(zip(crowded, picked, strict=True))

        async def resolve(name: str) -> _Found | None:
            if not literal and is_glob(name):
                return await self._glob(name)
            url = absolute(name)
            found: _Found | None = known.get(folder_of(url), {}).get(url)
            if found is None and (found := await self._file_or_folder(name)) is None and not self._optional:
                raise StorageError(
                    f"Cannot list {redact(name)}: there is no such file, and no folder with files in it."
                )
            return found

        results = await _each(resolve, names)
        if None in results and not self._optional:  # Of "*.{jpg,png}", one extension is enough.
            results_of = zip(names, results, strict=True)
            matched = {without_extension(name) for name, found in results_of if found is not None}
            alternatives = {name for url in urls if "{" in url for name in expand(url)} - set(urls)
            for name, found in zip(names, results, strict=True):
                if found is None and not (name in alternatives and without_extension(name) in matched):
                    raise StorageError(f"No file matches {redact(name)}.")
        self._names = [name for name, found in zip(names, results, strict=True) if found is not None]
        self._found = [found for found in results if found is not None]

    async def set_manifests_aside(self) -> None:
        """A manifest is never data. A folder or glob leaves it out, and it cannot be one name of several."""
        if len(self._found) == 1 and not isinstance(self._found[0], _FolderRows):
            return
        table = self._table
        rows = np.flatnonzero(has_manifest_size(table.sizes(np.arange(len(table)))))
        found = zip(table.urls(rows), table.sizes(rows).tolist(), table.versions(rows), strict=True)
        files = [File(url, "", size, version or None) for url, size, version in found]
        by_url = {file.url: file for file in files}
        verdicts = await _each(lambda url: self._storage.is_manifest(by_url[url]), list(by_url))
        manifests = {url for url, verdict in zip(by_url, verdicts, strict=True) if verdict}
        self._manifests = [row for row, f in zip(rows.tolist(), files, strict=True) if f.url in manifests]
        for row in self._manifests:
            if row in self._found or (len(self._manifests) == len(table) and not self._optional):
                raise StorageError(
                    f"{redact(table.url(row))} is a manifest, so it must be named in full and alone. "
                    "Join several sources with concat or mix."
                )

    def listing(self) -> Listing:
        """The files that were found, in order. It takes seconds for a million."""
        table, kept, expansions = self._table, array("q"), []
        markers: list[int] = []
        for name, one in zip(self._names, self._found, strict=True):
            if isinstance(one, _FolderRows):
                some = np.fromiter(table.merge(one.runs), np.int64)
                some = some[~np.isin(some, self._manifests)]
                marks, start = _folder_markers(table, some, self._hiding), len(kept) - len(markers)
                expansions.append(Expansion(name, one.root, range(start, start + len(some) - len(marks))))
                markers += [len(kept) + place for place in marks]
                kept.frombytes(some.tobytes())
            else:
                kept.append(one)
        rows = np.frombuffer(kept, np.int64)
        if len(self._found) > 1:
            _refuse_doubles(table, rows)
        roots = {
            one.root if isinstance(one, _FolderRows) else folder_of(table.url(one)) for one in self._found
        }
        return Listing(table, rows, common_folder(list(roots)), expansions, markers)

    def _keep(self, entries: Sequence[FileInfo]) -> range:
        rows = self._table.add(entries)
        self._progress(len(self._table))
        return rows

    async def _pick(self, folder: str, urls: list[str]) -> dict[str, int | None]:
        """The rows of those `urls` that a listing of their folder finds sooner than looking each up would."""
        rows: dict[str, int | None] = dict.fromkeys(urls)
        missing, budget = len(rows), len(urls) * _ENTRIES_PER_LOOKUP
        query = Query(folder, common_start(urls)[len(folder) :], depth=1)
        try:
            async with aclosing(self._storage.scan(query)) as pages:
                async for page in pages:
                    if new := [
                        entry for entry in page if rows.get(entry.url, 0) is None and not _may_mark(entry)
                    ]:
                        rows.update(zip((entry.url for entry in new), self._keep(new), strict=True))
                    missing, budget = missing - len(new), budget - len(page)
                    if missing <= 0 or budget <= 0:
                        break
        except Unlistable:  # Many policies allow reading but not listing.
            pass
        return rows

    async def _file_or_folder(self, name: str) -> _Found | None:
        url, denial, entry = absolute(name), None, None
        if not name.endswith("/") and url != origin_of(url):
            try:
                if (entry := await self._storage.stat(url)) and not _may_mark(entry):
                    return self._keep([entry])[0]
            except Unlistable as error:  # A policy for "folder/*" does not cover the name "folder".
                denial = error
        found = None
        try:
            found = await self._collect(Query(as_folder(url)), [None])
        except Unlistable as error:
            denial = denial or error
        if entry and not found:
            return self._keep([entry])[0]
        if denial and not found:
            raise denial
        return found

    async def _glob(self, pattern: str) -> _Found | None:
        """The first reading of `pattern` that matches anything."""
        globs, denial = readings(pattern), None
        for query, alike in groupby(globs, lambda g: Query(g.folder, g.stem, g.depth) if g.wild else None):
            try:
                found = await (self._collect(query, list(alike)) if query else self._file_or_folder(pattern))
            except Unlistable as error:  # A policy need not cover a reading that was not meant.
                found, denial = None, error
            if found is not None:
                return found
        if not denial and globs[0].wild and (found := await self._file_or_folder(pattern)) is not None:
            return found  # A name may contain "*" or "?" too.
        if denial:
            raise denial
        return None

    async def _collect(self, query: Query, globs: Sequence[Glob | None]) -> _FolderRows | None:
        """The files of the first glob that any file matches. None stands for all that are not hidden."""
        runs: list[list[range]] = [[] for _ in globs]
        tests = [glob.matches if glob else lambda name: not is_hidden(name) for glob in globs]
        start, cut = query.folder + query.stem, len(query.folder)
        tables: list[str] = []

        def take(page: list[FileInfo]) -> None:
            if folders := [e.url for e in page if e.url[-1] == "/"]:
                page = [e for e in page if e.url[-1] != "/"]
                tables.extend(url for url in folders if any(g and g.is_table(url[cut:-1]) for g in globs))
            if globs == [None] and any(entry.size == 0 for entry in page):
                self._hiding.update(folder_of(e.url) for e in page if is_hidden(e.url[cut:]))
            for test, kept in zip(tests, runs, strict=True):
                if found := {e.url: e for e in page if e.url.startswith(start) and test(e.url[cut:])}:
                    kept.append(self._keep([found[url] for url in sorted(found)]))
                if kept:
                    return
            self._progress(len(self._table))

        await _SplitScan(self._storage, query, take).run()
        if tables:
            await _each(lambda table: _SplitScan(self._storage, Query(table), take).run(), [*set(tables)])
        return next((_FolderRows(kept, query.folder) for kept in runs if kept), None)


def _may_mark(entry: FileInfo) -> bool:
    """Some tools mark a folder in a bucket by an empty object of the same name."""
    return entry.size == 0 and scheme_of(entry.url) not in ("", "http", "https")


def _folder_markers(table: FileTable, rows: Rows, folders: set[str]) -> list[int]:
    """The places among sorted rows of the empty objects that have files below their names."""
    markers = []
    for place in np.flatnonzero(table.sizes(rows) == 0).tolist():
        folder = table.url(rows[place]) + "/"
        below = bisect_left(range(len(rows)), folder, place, key=lambda at: table.url(rows.item(at)))
        if folder in folders or (below < len(rows) and table.url(rows[below]).startswith(folder)):
            markers.append(place)
    return markers


def _refuse_doubles(table: FileTable, rows: Rows) -> None:
    hashes = np.fromiter((hash(url) for some in steps(rows) for url in table.urls(some)), np.int64, len(rows))
    ranked = np.sort(hashes)
    suspects = rows[np.isin(hashes, ranked[1:][ranked[1:] == ranked[:-1]])]
    for url, count in Counter(table.urls(suspects)).most_common(1):
        if count > 1:
            raise StorageError(
                f"{redact(url)} is named {count} times, which would repeat its samples. Name each file once."
            )


async def _each(fn: Callable[[str], Awaitable[T]], names: Sequence[str]) -> list[T]:
    """The results of `fn` in order, from a few calls at a time."""
    results: list[Any] = [None] * len(names)
    jobs = enumerate(names)

    async def work() -> None:
        for place, name in jobs:
            results[place] = await fn(name)
            if place % 1024 == 1023:  # Names that need no request must not hold up the loop.
                await asyncio.sleep(0)

    tasks = [asyncio.create_task(work()) for _ in range(_NAMES_AT_ONCE)]
    try:
        await asyncio.gather(*tasks)
    finally:
        await stop(tasks)
    return results


class _SplitScan:
    """Lists one folder with several requests at once, where the store lists in order from any key.

    Nothing tells how keys are spread. So each span keeps some ten pages' worth, and hands on the rest.
    `take` is given every page, in any order. Some files may come again.
    """

    def __init__(self, storage: "Storage", query: Query, take: Callable[[list[FileInfo]], None]) -> None:
        self._scan, self._query, self._take = storage.scan, query, take
        origin = origin_of(query.folder)
        self._ordered = scheme_of(origin) in ("s3", "s3a", "gs", "gcs") and not origin.endswith("--x-s3")
        self._seeks = True
        self._tasks: set[asyncio.Task[None]] = set()
        self._seen = 0
        self._split = False

    async def run(self) -> None:
        await self._scan_all()
        if self._split and not self._ordered:  # The spans may have missed files. This time none is split.
            await self._scan_all()

    async def _scan_all(self) -> None:
        self._begin("", None, 0)
        try:
            while self._tasks:
                done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                self._tasks -= done
        finally:
            await stop(self._tasks)

    def _begin(self, after: str, until: str | None, shared: int) -> None:
        self._tasks.add(asyncio.create_task(self._span(after, until, shared)))

    async def _span(self, after: str, until: str | None, shared: int) -> None:
        """The files from `after` up to `until`. One that is named just so is in either span, or in both.

        `shared` is how many characters the URLs of the last two pages had in common.
        """
        before = ""
        async with aclosing(self._scan(self._query, after)) as pages:
            async for page in pages:
                if not page:
                    continue
                last = page[-1].url
                shared, before = len(common_start([before, last])) if before else shared, page[0].url
                self._seen += len(page)
                self._ordered = self._ordered and all(a.url < b.url for a, b in pairwise(page))
                self._seeks = self._seeks and last >= after
                self._take([e for e in page if e.url >= after and (until is None or e.url <= until)])
                if until is not None and last >= until:
                    return
                if self._ordered and self._seeks and self._seen > _SPLIT_ABOVE and self._has_room():
                    point = self._point(last, shared)
                    if point and (until is None or point < until):
                        self._begin(point, until, shared)
                        until, self._split = point, True
                await asyncio.sleep(0)  # Pages that are at hand must not keep a cancellation waiting.

    def _has_room(self) -> bool:
        return sum(not task.done() for task in self._tasks) < _SPANS_AT_ONCE

    def _point(self, last: str, shared: int) -> str | None:
        """A round key some way beyond `last`: "002" for two pages from "0010000" to "0011999"."""
        fixed, key = len(self._query.folder + self._query.stem), len(origin_of(last))
        for at in range(max(fixed, shared - 1), fixed - 1, -1):
            if _RAISABLE.match(last, at) and _PLAIN.fullmatch(last, key, at):
                return last[:at] + chr(ord(last[at]) + 1)
        return None
