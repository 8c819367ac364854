"""The files of one source, held compactly, and how a saved state recognises them."""

import hashlib
import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple, Protocol, overload

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import StateError, brief, redact, warn
from asyncdata.order.shares import spread
from asyncdata.pipeline.context import differ
from asyncdata.storage.backends.base import FileInfo
from asyncdata.storage.file import File, common_folder, common_start, folder_of, is_local, unsigned

Rows = NDArray[np.int64]

STEP = 4096
_SAMPLED_FILES, _SAMPLED_LOCAL_FILES, _SAMPLED_BYTES = 3, 64, 8 << 10
_RAW = (
    "it was saved while llm.c's headers or Megatron's .idx files were taken for tokens, and its positions "
    "count those. Add raw=True to Tokens to go on exactly as before, and remove it at the end of an epoch, "
    "loading with strict=False. Before then, strict=False begins these files again."
)
_NOT_RAW = "it was saved without Tokens(raw=True). Remove that."


class _PackedStrings:
    """Many strings in one buffer, which saves some 60 bytes each."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array("q", [0])

    def extend(self, texts: Iterable[str]) -> None:
        parts = [text.encode("utf-8", "surrogatepass") for text in texts]
        self._ends.extend(islice(accumulate(map(len, parts), initial=len(self._data)), 1, None))
        self._data += b"".join(parts)

    def __getitem__(self, row: int) -> str:
        return self._data[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogatepass")

    def take(self, rows: Rows) -> list[str]:
        data, ends = self._data, np.frombuffer(self._ends, np.int64)
        spans = zip(ends[rows].tolist(), ends[rows + 1].tolist(), strict=True)
        return [data[start:end].decode("utf-8", "surrogatepass") for start, end in spans]


class Table(Protocol):
    """What a listing asks of its rows, whether they are in memory or in a manifest."""

    def urls(self, rows: Rows) -> list[str]: ...
    def versions(self, rows: Rows) -> list[str]: ...
    def sizes(self, rows: Rows) -> NDArray[np.int64]: ...
    def times(self, rows: Rows) -> NDArray[np.float64]: ...


class FileTable:
    """Entries by row, in the order they were added. The start that a page's URLs share is kept once."""

    def __init__(self) -> None:
        self._starts: list[str] = []
        self._start_of = array("i")
        self._rests, self._versions = _PackedStrings(), _PackedStrings()
        self._sizes, self._times = array("q"), array("d")

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, page: Sequence[FileInfo]) -> range:
        """Keep some entries, and give their rows."""
        first, urls = len(self), [entry.url for entry in page]
        start = folder_of(urls[0]) if len(urls) == 1 else common_start(urls)
        if self._starts[-1:] != [start]:
            self._starts.append(start)
        self._start_of.extend([len(self._starts) - 1] * len(page))
        self._rests.extend(url[len(start) :] for url in urls)
        self._versions.extend(entry.version or "" for entry in page)
        self._sizes.extend([-1 if entry.size is None else entry.size for entry in page])
        self._times.extend([entry.modified for entry in page])
        return range(first, len(self))

    def url(self, row: int) -> str:
        return self._starts[self._start_of[row]] + self._rests[row]

    def urls(self, rows: Rows) -> list[str]:
        starts, places = self._starts, np.frombuffer(self._start_of, np.intc)[rows].tolist()
        return [starts[place] + rest for place, rest in zip(places, self._rests.take(rows), strict=True)]

    def versions(self, rows: Rows) -> list[str]:
        """Empty where unknown."""
        return self._versions.take(rows)

    def sizes(self, rows: Rows) -> NDArray[np.int64]:
        """-1 where unknown."""
        return np.frombuffer(self._sizes, np.int64)[rows]

    def times(self, rows: Rows) -> NDArray[np.float64]:
        return np.frombuffer(self._times, np.float64)[rows]

    def merge(self, runs: Sequence[range]) -> Iterator[int]:
        """The rows of sorted runs in the order of their URLs, with each URL once."""
        overlapping: list[range] = []
        reach = ""
        for run in sorted(runs, key=lambda run: self.url(run[0])):
            if self.url(run[0]) > reach:
                yield from self._merge_overlapping(overlapping)
                overlapping = []
            overlapping.append(run)
            reach = max(reach, self.url(run[-1]))
        yield from self._merge_overlapping(overlapping)

    def _merge_overlapping(self, runs: list[range]) -> Iterator[int]:
        if len(runs) == 1:
            yield from runs[0]
            return
        last = None
        for url, row in heapq.merge(*(zip(map(self.url, run), run, strict=True) for run in runs)):
            if url != last:
                last = url
                yield row


class Expansion(NamedTuple):
    """The places in a listing of the files that one folder or glob stands for, which all lie in `root`."""

    pattern: str
    root: str
    places: range


class TokenFiles(NamedTuple):
    """What is known of files that are read as tokens."""

    indexes: dict[str, File] = {}  # noqa: RUF012
    """By a file's URL: the `.idx` file beside it, which is not itself in the listing."""
    has_headers: bool = False
    """Whether some bytes are known not to be tokens, so that positions depend on `raw`."""
    raw: bool = False
    """Whether those are taken for tokens too."""


class Layout(NamedTuple):
    """What a data set's own manifest says of its files."""

    identity: dict[str, Any]
    """What decides the samples, apart from the files. States keep it."""
    format_of: Callable[[str], Any] | None
    samples: Any = None
    """How whole files make samples, where they are not parsed."""


class Listing(Sequence[File]):
    """Files in a fixed order. Their names are their URLs without `root`.

    Attributes:
        sizes: Each file's size, or -1 where it is unknown.
        content: A digest for each of `samples`, once they have been read.
        expansions: Where the files were not named one by one.
        gzipped: The URLs that have `Content-Encoding: gzip`, where the store tells.
        facts: What the maker of a manifest has found out about all the files.
        partitioning: The columns that its reader has found in the names of the folders.
    """

    token_files = TokenFiles()
    partitioning: Any = None
    layout: Layout | None = None

    def __init__(
        self,
        table: Table,
        rows: Rows,
        root: str,
        expansions: Sequence[Expansion] = (),
        markers: Sequence[int] = (),
    ) -> None:
        """`markers` are the places among `rows` of folders' markers, which only a state may bring back."""
        places = np.array(markers, np.int64)
        self._markers = places, rows[places]
        rows = np.delete(rows, markers) if markers else rows
        self.table, self._rows, self.root, self.expansions = table, rows, root, expansions
        self.sizes = table.sizes(rows)
        self.content: list[str | None] | None = None
        self._summary = _summarise(table, rows)
        self.gzipped: frozenset[str] = frozenset()
        self.facts: dict[str, Any] = {}

    def _with_rows(self, rows: Rows) -> "Listing":
        listing = Listing(self.table, rows, self.root)
        listing.gzipped, listing.token_files = self.gzipped, self.token_files
        listing.partitioning, listing.layout = self.partitioning, self.layout
        return listing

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
        return f"<Listing of {_amount(self._summary)} in {redact(self.root)!r}>"

    def take(self, indexes: Sequence[int]) -> list[File]:
        return self._files(self._rows[np.asarray(indexes, dtype=np.int64)])

    def _files(self, rows: Rows) -> list[File]:
        table, cut = self.table, len(self.root)
        found = zip(table.urls(rows), table.sizes(rows).tolist(), table.versions(rows), strict=True)
        return [File(url, url[cut:], None if size < 0 else size, mark or None) for url, size, mark in found]

    @cached_property
    def empty(self) -> Rows:
        """The places of the files that have no bytes, or no known size."""
        return np.flatnonzero(self.sizes <= 0)

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        """The bytes of all files up to and including each."""
        return np.maximum(self.sizes, 0).cumsum()

    def end(self, index: int) -> int:
        """One of `ends`, for which a manifest reads no others."""
        return int(self.ends[index])

    def rows_and_markers(self) -> tuple[Rows, Rows]:
        """The table's rows for the files and then for the folders' markers, and the markers' places."""
        places, rows = self._markers
        return np.concatenate([self._rows, rows]), places

    def urls(self, places: range) -> Iterator[list[str]]:
        """Those of neighbouring files, a few at a time."""
        return map(self.table.urls, steps(self._rows[places.start : places.stop]))

    def times(self) -> NDArray[np.float64]:
        """When each file was last modified, or 0."""
        return self.table.times(self._rows)

    def select(self, places: Sequence[int]) -> "Listing":
        """The files at these places, in this order."""
        return self._with_rows(self._rows[np.asarray(places, dtype=np.int64)])

    def without(self, urls: set[str]) -> "Listing":
        """The other files."""
        kept = np.fromiter((file.url not in urls for file in self), bool, len(self))
        if kept.all():
            return self
        listing, before = self._with_rows(self._rows[kept]), [0, *kept.cumsum().tolist()]
        listing.expansions = [
            each._replace(places=range(before[each.places.start], before[each.places.stop]))
            for each in self.expansions
        ]
        return listing

    def summary(self) -> dict[str, Any]:
        """What a state keeps of this listing. It holds no name and no credentials."""
        content = {"content": self.content} if any(self.content or ()) else {}
        layout = {"layout": self.layout.identity} if self.layout else {}
        return self._summary | content | layout | ({"raw": True} if self.token_files.raw else {})

    def samples(self) -> list[list[tuple[File, int, int]]]:
        """The ranges by which a state knows these files elsewhere too. States depend on this choice.

        They are the heads of a few files; their middles and ends, unless a web server might send all that
        comes before; and on a disk, all three of more files.
        """
        few = self._spread(_SAMPLED_FILES)
        on_web = any(file.url.lower().startswith(("http://", "https://")) for file in few)
        many = self._spread(_SAMPLED_LOCAL_FILES) if len(self) > _SAMPLED_FILES else []
        return [
            [_ranges(file)[0] for file in few],
            [] if on_web else [each for file in few for each in _ranges(file)[1:]],
            [each for file in many for each in _ranges(file)] if all(is_local(f.url) for f in many) else [],
        ]

    def _spread(self, count: int) -> list[File]:
        """Among the files that have bytes."""
        ranks = np.array(spread(len(self) - len(self.empty), count), np.int64)
        sized_before = self.empty - np.arange(len(self.empty))
        return self.take((ranks + sized_before.searchsorted(ranks, "right")).tolist())

    def matching(self, summary: Any) -> "Listing":
        """The files that `summary` was made from: all of these, or these without the ones added since."""
        if not is_summary(summary):
            raise StateError("its record of the files is damaged.")
        if self.layout and summary.get("layout") != self.layout.identity:
            raise StateError(
                f"the data set's manifest has changed. It was {brief(summary.get('layout'))}, and it is "
                f"{brief(self.layout.identity)}."
            )
        if self.token_files.has_headers and (raw := summary.get("raw", False)) != self.token_files.raw:
            if raw is None:
                return self
            raise StateError(_NOT_RAW if self.token_files.raw else _RAW)
        now = self._summary
        for listing in self._candidates(summary["count"]):
            if listing._summary["hash"] == summary["hash"]:
                if _rewritten(summary, listing._summary):
                    raise StateError(
                        "a file has been replaced since, by one of the same name and size. "
                        f"There were {_amount(summary)}, and there are {_amount(now)}."
                    )
                if differ(summary.get("content") or (), listing.content or ()):
                    raise StateError(
                        f"the files ({_amount(summary)}) have the same names and sizes, but other contents."
                    )
                if is_local(self.root) and _touched(summary, listing._summary):
                    warn(
                        f"Files in {self.root!r} have been written since the state was saved. Their names, "
                        "sizes and sampled bytes are the same, but an exact resume needs the rest to be too."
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
            oldest = np.sort(np.argsort(self.table.times(self._rows), kind="stable")[:count])
            yield self._with_rows(self._rows[oldest])
            yield self._with_rows(self._rows[:count])
        places, rows = self._markers
        if len(places) and count == len(self) + len(places):
            yield self._with_rows(np.insert(self._rows, places - np.arange(len(places)), rows))


def _ranges(file: File) -> list[tuple[File, int, int]]:
    """The head, middle and end of a file, or all of a small one."""
    size = file.size or 0
    if size <= 8 * _SAMPLED_BYTES:
        return [(file, 0, size)]
    return [(file, start, start + _SAMPLED_BYTES) for start in (0, size // 2, size - _SAMPLED_BYTES)]


def _summarise(table: Table, rows: Rows) -> dict[str, Any]:
    """States keep these digests, so what goes into them must never change."""
    folder = common_folder([common_start(_unsigned(table.urls(some))) for some in steps(rows)])
    remote = "://" in folder and not is_local(folder)
    names, versions = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=6)
    gap = b""
    for some in steps(rows):
        urls, sizes = table.urls(some), table.sizes(some).tolist()
        named = zip(_unsigned(urls), sizes, strict=True)
        names.update(gap + _joined(f"{url[len(folder) :]}\0{None if n < 0 else n}" for url, n in named))
        marked = zip(urls, table.versions(some), strict=True)
        marks = (mark.strip('"') if remote or not is_local(url) else "" for url, mark in marked)
        versions.update(gap + _joined(marks))
        gap = b"\0"
    return {
        "hash": names.hexdigest(),
        "count": len(rows),
        "bytes": sum(int(table.sizes(some).clip(0).sum()) for some in steps(rows)),
        "newest": int(max((table.times(some).max() for some in steps(rows)), default=0)),
        "place": hashlib.blake2b(_joined([unsigned(folder)]), digest_size=4).hexdigest(),
        "versions": versions.hexdigest(),
    }


def _joined(texts: Iterable[str]) -> bytes:
    return "\0".join(texts).encode(errors="surrogatepass")


def _unsigned(urls: list[str]) -> list[str]:
    """A signed URL is another one each time it is signed."""
    return [unsigned(url) if "?" in url and "://" in url else url for url in urls]


def is_summary(summary: Any) -> bool:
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


def steps(rows: Rows) -> Iterator[Rows]:
    """A few rows at a time, so that their strings never all exist at once."""
    return (rows[start : start + STEP] for start in range(0, len(rows), STEP))
