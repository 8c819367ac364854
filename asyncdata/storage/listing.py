"""The files of one source, and how a saved state recognises them."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from asyncdata.errors import StateError, redact, warn
from asyncdata.storage.backends.base import Entry
from asyncdata.storage.file import File
from asyncdata.storage.table import STEP, Rows, Table, steps
from asyncdata.storage.urls import common_folder, common_start, is_local


class Listing(Sequence[File]):
    """Files in a fixed order. Their names are their URLs without `root`.

    Attributes:
        sizes: Each file's size, or -1 where it is unknown.
    """

    def __init__(self, entries: Sequence[Entry] | tuple[Table, Rows], root: str) -> None:
        table, rows = _tabulate(entries)
        self._table, self._rows, self._root = table, rows, root
        self.sizes = table.sizes(rows)
        self._summary = _summarise(table, rows)

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> File: ...
    @overload
    def __getitem__(self, index: slice) -> list[File]: ...
    def __getitem__(self, index: int | slice) -> File | list[File]:
        return self.take(range(len(self))[index]) if isinstance(index, slice) else self.take([index])[0]

    def __iter__(self) -> Iterator[File]:
        for start in range(0, len(self), STEP):
            yield from self[start : start + STEP]

    def __repr__(self) -> str:
        return f"<Listing of {_amount(self._summary)} in {redact(self._root)!r}>"

    def take(self, indexes: Sequence[int]) -> list[File]:
        at, cut = np.asarray(indexes, dtype=np.int64), len(self._root)
        table, rows = self._table, self._rows[at]
        found = zip(table.urls(rows), self.sizes[at].tolist(), table.versions(rows), strict=True)
        return [File(url, url[cut:], None if size < 0 else size, mark or None) for url, size, mark in found]

    def summary(self) -> dict[str, Any]:
        """What a state keeps of this listing. It holds no name and no credentials."""
        return dict(self._summary)

    def matching(self, summary: Any) -> "Listing":
        """The files that `summary` was made from: all of these, or these without the ones added since."""
        if not _is_summary(summary):
            raise StateError("its record of the files is damaged.")
        now = self._summary
        for listing in self._candidates(summary["count"]):
            if listing._summary["hash"] == summary["hash"]:
                if _rewritten(summary, listing._summary):
                    raise StateError(
                        "a file has been replaced since, by one of the same name and size. "
                        f"There were {_amount(summary)}, and there are {_amount(now)}."
                    )
                if is_local(self._root) and _touched(summary, listing._summary):
                    warn(
                        f"Files in {self._root!r} have been written since the state was saved. Their names "
                        "and sizes are the same, but the resume is exact only if their contents are too."
                    )
                return listing
        same = _amount(summary) == _amount(now)
        raise StateError(
            f"the files have changed. There were {_amount(summary)}, and there are {_amount(now)}"
            + (", with other names or sizes, or in another order." if same else ".")
        )

    def _candidates(self, count: int) -> Iterator["Listing"]:
        if count == len(self):
            yield self
        elif 0 < count < len(self):
            # Not a comparison with the saved time: clocks tick coarsely, and a copy renews every time.
            oldest = np.sort(np.argsort(self._table.times(self._rows), kind="stable")[:count])
            yield Listing((self._table, self._rows[oldest]), self._root)
            yield Listing((self._table, self._rows[:count]), self._root)


def _tabulate(entries: Sequence[Entry] | tuple[Table, Rows]) -> tuple[Table, Rows]:
    match entries:
        case (Table() as table, np.ndarray() as rows):
            return table, rows
    table = Table()
    return table, np.array(table.add(entries), dtype=np.int64)


def _summarise(table: Table, rows: Rows) -> dict[str, Any]:
    folder = common_folder([common_start(_unsigned(table.urls(some))) for some in steps(rows)])
    names, versions, place = _Digest(8), _Digest(6), _Digest(4)
    place.add([redact(folder)])
    for some in steps(rows):
        urls, sizes = table.urls(some), table.sizes(some).tolist()
        named = zip(_unsigned(urls), sizes, strict=True)
        names.add([f"{url[len(folder) :]}\0{None if size < 0 else size}" for url, size in named])
        remote = "://" in folder and not is_local(folder)
        marked = zip(urls, table.versions(some), strict=True)
        versions.add([mark.strip('"') if remote or not is_local(url) else "" for url, mark in marked])
    return {
        "hash": names.text(),
        "count": len(rows),
        "bytes": sum(int(table.sizes(some).clip(0).sum()) for some in steps(rows)),
        "newest": int(max((table.times(some).max() for some in steps(rows)), default=0)),
        "place": place.text(),
        "versions": versions.text(),
    }


def _unsigned(urls: list[str]) -> list[str]:
    """A signed URL is another one each time it is signed."""
    return [redact(url) if "?" in url and "://" in url else url for url in urls]


class _Digest:
    """The hash of some texts with NULs between them."""

    def __init__(self, size: int) -> None:
        self._hash, self._gap = hashlib.blake2b(digest_size=size), b""

    def add(self, texts: list[str]) -> None:
        self._hash.update(self._gap + "\0".join(texts).encode(errors="surrogatepass"))
        self._gap = b"\0"

    def text(self) -> str:
        return self._hash.hexdigest()


def _is_summary(summary: Any) -> bool:
    kinds = {"hash": str, "count": int, "bytes": int, "place": str, "versions": str}
    return isinstance(summary, dict) and all(
        isinstance(summary.get(key), kind) for key, kind in kinds.items()
    )


def _rewritten(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Versions say something only while the files lie in the same place."""
    return bool(then["place"] == now["place"] and then["versions"] != now["versions"])


def _touched(then: dict[str, Any], now: dict[str, Any]) -> bool:
    return bool(then["place"] == now["place"] and then.get("newest") != now["newest"])


def _amount(summary: dict[str, Any]) -> str:
    return f"{summary['count']:,} file{'' if summary['count'] == 1 else 's'} of {summary['bytes']:,} bytes"
