"""Refuses a folder or glob whose files are not simply more and more of the same samples.

Files that are named one by one are what the user means, so they are never judged.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import NamedTuple

from asyncdata.errors import FormatError, brief, redact
from asyncdata.formats import Format
from asyncdata.formats.choice import EXTENSIONS, split_extension
from asyncdata.order.shares import spread
from asyncdata.runtime.signals import gather
from asyncdata.runtime.threads import Threads
from asyncdata.storage import Listing, Storage, folder_of
from asyncdata.storage.backends.base import Query
from asyncdata.storage.listing import Expansion
from asyncdata.storage.search import Unlistable

_NUMBER = re.compile(r"(?<![A-Za-z])\d+|\d{2,}")
_MANIFEST = re.compile(r"dataset_(?:infos?|dict)\.json|(?:readme|licen[cs]e)(?:\.\w+)?", re.IGNORECASE)
_DESCRIPTION = re.compile(
    r"(?:.*[._-])?(?:state|stats|index|manifest|meta|metadata|info|config|features|schema|sizes)\.(?:json|pkl|ya?ml)",
    re.IGNORECASE,
)
_MAPPED_COPY = re.compile(r"cache-.*\.arrow")
_BINARY = ("tar", "zip", "parquet", "arrow", "tfrecord", "npy")

_SPLIT = re.compile(
    r"(?<![^-._ /*])(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?|dev)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?))(?![^-._ /*\d])",
    re.IGNORECASE,
)
_HUB_SPLIT = re.compile(r"(?:^|/)(\w+)-\*-of-\*[^/]*$")

_PARTITIONS = re.compile(r"(?:(?<=/)[^/]+=[^/]*/)+$")
_MOST_TABLES = 32


class _Log(NamedTuple):
    """A kind of table that keeps the Parquet files of earlier versions, and a log of which ones count."""

    table: str
    data: str
    """The folder of the Parquet files, below the table's."""
    folder: str
    entry: str
    live_files: str


_LOGS = [
    _Log("a Delta table", "", "_delta_log/", r"\d+\.", "deltalake's DeltaTable(url).file_uris() gives"),
    _Log(
        "an Iceberg table",
        "data/",
        "metadata/",
        r".*\.metadata\.json|snap-",
        "pyiceberg's plan_files() gives",
    ),
    _Log("a Hudi table", "", ".hoodie/", r"hoodie\.properties|\d+\.", "its latest commit lists"),
]


async def check_layouts(listing: Listing, format: Format | None, storage: Storage, threads: Threads) -> None:
    if listing.expansions:
        folders = await threads.run(_check_names, listing, format)
        some = [folders[place] for place in spread(len(folders), _MOST_TABLES)]
        await gather(_check_log(storage, folder, log) for folder in some for log in _LOGS)


def _check_names(listing: Listing, format: Format | None) -> list[str]:
    """Raises, or gives the folders in which a table's Parquet files would lie."""
    folders: set[str] = set()
    for expansion in listing.expansions:
        shapes: Counter[str] = Counter()
        for urls in listing.urls(expansion.places):
            names = "\0".join(url[len(expansion.root) :] for url in urls)
            shapes.update(_NUMBER.sub("*", names).split("\0"))
            if ".parquet" in names:
                folders.update(folder_of(url) for url in urls if url.endswith(".parquet"))
        _check_side_files(expansion, shapes, format)
        _check_splits(expansion, shapes)
        if len({split_extension(_last(shape)) for shape in shapes}) > 1:
            _check_copies(expansion, listing)
    return sorted({_PARTITIONS.sub("", folder) for folder in folders})


def _check_side_files(expansion: Expansion, shapes: Counter[str], format: Format | None) -> None:
    """`shapes` counts the names, with a star in place of each number."""
    kinds = {shape: _kind(shape) for shape in shapes}
    side = {shape for shape in shapes if _MANIFEST.fullmatch(_last(shape))}
    if any(kind != "json" for shape, kind in kinds.items() if shape not in side):
        side |= {shape for shape in shapes if _DESCRIPTION.fullmatch(_last(shape))}
    if "data-*-of-*.arrow" in map(_last, shapes):
        side |= {shape for shape in shapes if _MAPPED_COPY.fullmatch(_last(shape))}
    present = {kind for shape, kind in kinds.items() if shape not in side}
    numbered = {kinds[shape] for shape, count in shapes.items() if count > 1 or "*" in _last(shape)}
    if main := next((kind for kind in _BINARY if kind in present & numbered), None):
        # Only beside tars is another binary format known to describe the shards.
        others = set(EXTENSIONS.values()) - ({main} if main == "tar" else set(_BINARY))
        side |= {shape for shape, kind in kinds.items() if kind in others}
    elif format is not None and len(present) > 1:  # Among files of all kinds, a README is just one more.
        return
    if side and (data := shapes.keys() - side):
        raise FormatError(
            f"{redact(expansion.pattern)} has side files, which would become samples: {_some(side)}. "
            f"Name only the data's files, as in {_patterns(expansion, data)}."
        )


def _check_splits(expansion: Expansion, shapes: Counter[str]) -> None:
    named = {shape: {str(match.lastgroup) for match in _SPLIT.finditer(shape)} for shape in shapes}
    if not any(named.values()):
        return
    common = set.intersection(*named.values())  # As in "eval-set-train.csv" and "eval-set-test.csv".
    splits: defaultdict[str, list[str]] = defaultdict(list)
    for shape, found in named.items():
        if found := found - common or found or set(_HUB_SPLIT.findall(shape)):
            splits["/".join(sorted(found))].append(shape)
    count = sum(shapes[shape] for some in splits.values() for shape in some)
    if len(splits) > 1 and 2 * count > shapes.total():
        choices = "; ".join(f"{split}: {_patterns(expansion, some)}" for split, some in splits.items())
        raise FormatError(
            f"{redact(expansion.pattern)} has the files of several splits, which would be mixed. "
            f"Name those of one ({choices}), or pass a list if you mean several."
        )


def _check_copies(expansion: Expansion, listing: Listing) -> None:
    """A file and its compressed copy are neighbours, or nearly."""
    for urls in listing.urls(expansion.places):
        plain = set(urls)
        for url in urls:
            if (name := url.rpartition(".")[0]) in plain and split_extension(_last(url))[1]:
                raise FormatError(
                    f"{redact(expansion.pattern)} has both {brief(_last(name))} and {brief(_last(url))}, so "
                    "their samples would come twice. Name only the plain files, or only the compressed ones."
                )


async def _check_log(storage: Storage, folder: str, log: _Log) -> None:
    if not folder.endswith("/" + log.data):
        return
    table = folder.removesuffix(log.data)
    with suppress(Unlistable):
        async with aclosing(storage.scan(Query(table + log.folder, depth=1))) as pages:
            async for page in pages:
                if any(re.match(log.entry, entry.url.removeprefix(table + log.folder)) for entry in page):
                    raise FormatError(
                        f"{redact(table)} is {log.table}: it keeps the files of deleted and replaced rows, "
                        f"and only {log.folder} tells which count. Name the files of one version, which "
                        f"{log.live_files}."
                    )


def _last(path: str) -> str:
    return path.rpartition("/")[2]


def _kind(shape: str) -> str:
    extension = split_extension(_last(shape))[0]
    return EXTENSIONS.get(extension, extension)


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return ", ".join(map(brief, [first, *others[:2]])) + (" and more" if others[2:] else "")


def _patterns(expansion: Expansion, shapes: Iterable[str]) -> str:
    """One glob or a few for these names, which leave out the expansion's other files."""
    first, *others = (repr(redact(expansion.root + shape)) for shape in sorted(shapes)[:4])
    return f"[{', '.join([first, *others[:2], *['...'] * len(others[2:])])}]" if others else first
