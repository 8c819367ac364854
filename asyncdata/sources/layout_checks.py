"""Refuses a folder or glob whose files are not simply more and more of the same samples.

Files that are named one by one are what the user means, so they are never judged.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import aclosing, suppress
from typing import NamedTuple

from asyncdata.errors import FormatError, brief, redact
from asyncdata.formats import Format
from asyncdata.formats.choice import EXTENSIONS, split_extension
from asyncdata.order.shares import spread
from asyncdata.runtime.signals import gather
from asyncdata.runtime.threads import Threads
from asyncdata.sources.dataset.shards import check_one_upload
from asyncdata.sources.dataset.splits import split_words
from asyncdata.sources.partitions import PARTITIONS
from asyncdata.storage import Listing, Storage, absolute, folder_of, origin_of, scheme_of
from asyncdata.storage.backends.base import Query
from asyncdata.storage.file import common_start
from asyncdata.storage.listing import Expansion
from asyncdata.storage.patterns import Glob, is_glob
from asyncdata.storage.search import Unlistable

_NUMBER = re.compile(r"(?<![A-Za-z])\d+|\d{2,}")
_MANIFEST = re.compile(r"dataset_(?:infos?|dict)\.json|(?:readme|licen[cs]e)(?:\.\w+)?", re.IGNORECASE)
_DESCRIPTION = re.compile(
    r"(?:.*[._-])?(?:state|stats|index|manifest|meta|metadata|info|config|features|schema|sizes)\.(?:json|pkl|ya?ml)",
    re.IGNORECASE,
)
_LABELS = re.compile(r"(?:class(?:es|_?names)|labels|vocab|filelist)\.(?:txt|csv|tsv|json)", re.IGNORECASE)
_NOTES = re.compile(r"(?:requirements|citation|notice|changelog)\.txt", re.IGNORECASE)
_MAPPED_COPY = re.compile(r"cache-.*\.arrow")
_MDS = re.compile(r"\.mds(?:\.[\w*]+)?$")
_BINARY = {"tar", "zip", "parquet", "arrow", "tfrecord", "npy", "bin", "mds"}

_HUB_SPLIT = re.compile(r"(?:^|/)(\w+)-\*-of-\*[^/]*$")

_PLAIN_GLOB = re.compile(r"(?:\*\*/)?\*+[^*?\[/]*")
_MOST_SPELLED = 4

_MOST_TABLES, _LEVELS_ABOVE = 32, 3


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


async def check_layouts(
    listing: Listing, format: Format | None, storage: Storage, threads: Threads, one_split: bool = False
) -> None:
    """`one_split` says that the files are known to belong to one."""
    if listing.expansions:
        folders = await threads.run(_check_names, listing, format, one_split)
        await gather(_check_log(storage, folder, log) for folder in folders for log in _LOGS)


def _check_names(listing: Listing, format: Format | None, one_split: bool) -> list[str]:
    """Raises, or gives the folders that may be a table's."""
    outer: set[str] = set()
    inner: set[str] = set()
    for expansion in listing.expansions:
        shapes: Counter[str] = Counter()
        for urls in listing.urls(expansion.places):
            names = "\0".join(url[len(expansion.root) :] for url in urls)
            shapes.update(_shape(names).split("\0"))
            if ".parquet" in names:
                outer.update(_with_parents(expansion.root))
                inner.update(folder_of(url) for url in urls if url.endswith(".parquet"))
        side = _side_files(shapes, format)
        data = Counter({shape: count for shape, count in shapes.items() if shape not in side})
        if "index.json" in map(_last, shapes) and any(map(_MDS.search, shapes)):
            raise FormatError(
                f"{redact(expansion.pattern)} has Mosaic's MDS shards. {_by_manifest(expansion)}"
            )
        if not one_split and (splits := _splits(data)):
            choices = "; ".join(
                f"{name}: {_advice(listing, expansion, some)}" for name, some in splits.items()
            )
            raise FormatError(
                f"{redact(expansion.pattern)} has the files of several splits, which would be mixed. "
                f"Name those of one ({choices}), or pass a list if you mean several. "
                f"{_by_manifest(expansion, ', split=...')}"
            )
        if side and data:
            published = not one_split and any(_MANIFEST.fullmatch(_last(shape)) for shape in side)
            instead = f"{_by_manifest(expansion)} " * published
            raise FormatError(
                f"{redact(expansion.pattern)} has side files, which would become samples: {_some(side)}. "
                f"{instead}Name only the data's files: {_advice(listing, expansion, data)}."
            )
        if len({split_extension(_last(shape)) for shape in shapes}) > 1:
            _check_copies(expansion, listing)
        if any("-of-*" in shape or "_of_*" in shape for shape in shapes):
            cut = len(expansion.root)
            numbered = (url[cut:] for urls in listing.urls(expansion.places) for url in urls)
            check_one_upload(redact(expansion.pattern), numbered, "pass a list with a glob for each series")
    sampled = [folder for each in _spread(inner, _MOST_TABLES // 4) for folder in _with_parents(each)]
    return [*dict.fromkeys([*_spread(outer, _MOST_TABLES), *sampled])][:_MOST_TABLES]


def _by_manifest(expansion: Expansion, arguments: str = "") -> str:
    return f"dataset({redact(expansion.root)!r}{arguments}) reads a published data set by its own rules."


def is_side_file(name: str) -> bool:
    """Whether its name is that of a file that describes data."""
    return any(kind.fullmatch(_last(name)) for kind in (_MANIFEST, _DESCRIPTION, _LABELS, _NOTES))


def _side_files(shapes: Collection[str], format: Format | None) -> set[str]:
    kinds = {shape: _kind(shape) for shape in shapes}
    side = {shape for shape in shapes if _MANIFEST.fullmatch(_last(shape))}
    if any(kind != "json" for shape, kind in kinds.items() if shape not in side):
        side |= {shape for shape in shapes if _DESCRIPTION.fullmatch(_last(shape))}
    if "data-*-of-*.arrow" in map(_last, shapes):
        side |= {shape for shape in shapes if _MAPPED_COPY.fullmatch(_last(shape))}
    present = {kind for shape, kind in kinds.items() if shape not in side}
    if "*_stats.json" in map(_last, side) and "tar" in present:  # img2dataset describes each shard twice.
        side |= {shape for shape in shapes if _last(shape) == "*.parquet"}
    if any(kind in _BINARY and "*" in _last(shape) for shape, kind in kinds.items()):
        unnumbered_json = (shape for shape, kind in kinds.items() if kind == "json" and "*" not in shape)
        return {*side, *unnumbered_json, *(shape for shape in shapes if _LABELS.fullmatch(_last(shape)))}
    return set() if format and len(present) > 1 else side  # Among files of all kinds, a README is one more.


def _splits(shapes: Counter[str]) -> dict[str, list[str]]:
    """The shapes of each split, if most of the files belong to several."""
    named = {shape: split_words(shape) for shape in shapes}
    if not any(named.values()):
        return {}
    own = {split_words(_last(shape)) for shape in shapes}
    if len(own) == 1 and all(own):  # As in "unit-test/train.csv" and "chat/train.csv".
        return {}
    common = frozenset.intersection(*named.values())  # As in "eval-set-train.csv" and "eval-set-test.csv".
    splits: defaultdict[str, list[str]] = defaultdict(list)
    for shape, words in named.items():
        if found := words - common or words or _HUB_SPLIT.findall(shape):
            splits["/".join(sorted(found))].append(shape)
    count = sum(shapes[shape] for some in splits.values() for shape in some)
    return splits if len(splits) > 1 and 2 * count > shapes.total() else {}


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
                    instead = f" Or use dataset({redact(table)!r})." * (log is _LOGS[0])
                    raise FormatError(
                        f"{redact(table)} is {log.table}: it keeps the files of deleted and replaced rows, "
                        f"and only {log.folder} tells which count. Name the files of one version, which "
                        f"{log.live_files}.{instead}"
                    )


def _with_parents(folder: str) -> list[str]:
    """A folder without Hive's partitions, and those above it that other partitions may lie in."""
    folders = [PARTITIONS.sub("", folder)]
    levels = 0 if scheme_of(folder) == "hf" else _LEVELS_ABOVE  # The Hub counts requests.
    while len(folders) <= levels and len(parent := folder_of(folders[-1][:-1])) > len(origin_of(folder)):
        folders.append(parent)
    return folders


def _spread(folders: set[str], count: int) -> list[str]:
    ordered = sorted(folders)
    return [ordered[place] for place in spread(len(ordered), count)]


def _shape(name: str) -> str:
    """A name with a star in place of each number, so that all shards of a kind have the same one."""
    return _NUMBER.sub("*", name)


def _last(path: str) -> str:
    return path.rpartition("/")[2]


def _kind(shape: str) -> str:
    extension = split_extension(_last(shape))[0]
    return EXTENSIONS.get(extension, extension)


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return ", ".join(map(brief, [first, *others[:2]])) + (" and more" if others[2:] else "")


def _advice(listing: Listing, expansion: Expansion, shapes: Iterable[str]) -> str:
    """How to name exactly the files of these shapes."""
    root, shapes = expansion.root, set(shapes)
    names = [url[len(root) :] for urls in listing.urls(expansion.places) for url in urls]
    wanted = [name for name in names if _shape(name) in shapes]
    if len(wanted) == 1:
        return repr(redact(root + wanted[0]))
    # Within a folder or a plain glob, a narrower glob cannot take in other files.
    if not is_glob(expansion.pattern) or _PLAIN_GLOB.fullmatch(absolute(expansion.pattern)[len(root) :]):
        start = re.split(r"[*?\[{]", _shape(common_start(wanted)))[0]
        end = common_start([name[len(start) :][::-1] for name in wanted])[::-1]
        end = re.sub(r".*[\d*?\]}/](?=.*\.)", "", end, flags=re.DOTALL)
        stars = "**" if any("/" in name[len(start) :] for name in wanted) else "*"
        glob = Glob(pattern := root + start + stars + end, len(root))
        if [name for name in names if glob.matches((root + name).removeprefix(glob.folder))] == wanted:
            return repr(redact(pattern))
    urls = [redact(root + name) for name in wanted[:_MOST_SPELLED]]
    return repr(urls) if len(urls) == len(wanted) else f"a list of the {len(wanted):,} like {urls[0]!r}"
