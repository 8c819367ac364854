"""The files of one source, and how a saved state recognises them."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from asyncdata.core.errors import StateError, redact
from asyncdata.core.wording import warn
from asyncdata.storage.backends.base import Entry
from asyncdata.storage.file import File
from asyncdata.storage.urls import common_folder, is_local

_STEP = 4096


class _Texts:
    """Many strings in one, which saves some 60 bytes each."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._text = "".join(texts)
        self._ends = np.cumsum([0, *map(len, texts)], dtype=np.int64)

    def take(self, indexes: NDArray[np.int64]) -> list[str]:
        starts, ends = self._ends[:-1][indexes].tolist(), self._ends[1:][indexes].tolist()
        return [self._text[start:end] for start, end in zip(starts, ends, strict=True)]


class Listing(Sequence[File]):
    """Files in a fixed order. Their names are their URLs without `root`.

    Attributes:
        sizes: Each file's size, or -1 where it is unknown.
    """

    def __init__(self, entries: Sequence[Entry], root: str) -> None:
        self._root = root
        self._names = _Texts([entry.url[len(root) :] for entry in entries])
        self._versions = _Texts([entry.version or "" for entry in entries])
        self._times = np.array([entry.modified for entry in entries], dtype=np.float64)
        self.sizes = np.array([-1 if entry.size is None else entry.size for entry in entries], dtype=np.int64)
        self._summary = _summarise(entries)

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> File: ...
    @overload
    def __getitem__(self, index: slice) -> list[File]: ...
    def __getitem__(self, index: int | slice) -> File | list[File]:
        return self.take(range(len(self))[index]) if isinstance(index, slice) else self.take([index])[0]

    def __iter__(self) -> Iterator[File]:
        for start in range(0, len(self), _STEP):
            yield from self[start : start + _STEP]

    def __repr__(self) -> str:
        return f"<Listing of {_amount(self._summary)} in {redact(self._root)!r}>"

    def take(self, indexes: Sequence[int]) -> list[File]:
        at, root = np.asarray(indexes, dtype=np.int64), self._root
        rows = zip(self._names.take(at), self.sizes[at].tolist(), self._versions.take(at), strict=True)
        return [
            File(root + name, name, None if size < 0 else size, version or None)
            for name, size, version in rows
        ]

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
            yield self._subset(np.sort(np.argsort(self._times, kind="stable")[:count]).tolist())
            yield self._subset(list(range(count)))

    def _subset(self, indexes: list[int]) -> "Listing":
        rows = zip(self.take(indexes), self._times[indexes].tolist(), strict=True)
        return Listing([Entry(file.url, file.size, file.version, time) for file, time in rows], self._root)


def _summarise(entries: Sequence[Entry]) -> dict[str, Any]:
    # A signed URL is another one each time it is signed.
    urls = [redact(entry.url) if "://" in entry.url and "?" in entry.url else entry.url for entry in entries]
    folder = common_folder(urls)
    versions = ["" if is_local(entry.url) else entry.version or "" for entry in entries]
    return {
        "hash": _digest(
            [f"{url[len(folder) :]}\0{entry.size}" for url, entry in zip(urls, entries, strict=True)], 8
        ),
        "count": len(entries),
        "bytes": sum(entry.size or 0 for entry in entries),
        "newest": int(max((entry.modified for entry in entries), default=0)),
        "place": _digest([redact(folder)], 4),
        "versions": _digest([version.strip('"') for version in versions], 6),
    }


def _digest(texts: list[str], size: int) -> str:
    return hashlib.blake2b("\0".join(texts).encode(errors="surrogatepass"), digest_size=size).hexdigest()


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
