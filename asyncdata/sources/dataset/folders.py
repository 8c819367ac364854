"""Folders of pictures, sounds or videos, with labels from their subfolders or rows from `metadata` files."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from asyncdata.errors import FormatError, StorageError, brief, warn
from asyncdata.formats.choice import EXTENSIONS as TABLES
from asyncdata.formats.choice import split_extension
from asyncdata.runtime.signals import gather
from asyncdata.sources.dataset import folder_metadata
from asyncdata.sources.dataset.folder_samples import Samples
from asyncdata.sources.dataset.folder_strays import are_figures, refuse_strays, without_companions
from asyncdata.sources.dataset.folder_tree import (
    KINDS,
    Tree,
    class_or_split,
    classes_of,
    kind_of,
    last_name,
    split_word,
)
from asyncdata.sources.dataset.layout import Data, Request, Root, fingerprint
from asyncdata.sources.dataset.splits import choose, refuse
from asyncdata.storage import Listing
from asyncdata.storage.file import folder_of

EXTENSIONS = KINDS

_LEFT_OUT = re.compile(r"(?:^|/)(?:__[^/]*|@eaDir)/")
"""What macOS, Python and Synology put beside data."""
_FILES_PER_TABLE = 100
"""With so many, a table describes them, however large it is."""
_READS_AT_ONCE = 32


class _Contents:
    """The places in a listing of its files, by what they are."""

    def __init__(self, root: Root, listing: Listing) -> None:
        self.listing, self._cut = listing, len(root.url)
        self.metadata: dict[int, str] = {}
        self.tables: dict[int, str] = {}
        codes, numbers = bytearray(len(listing)), {"image": 1, "audio": 2, "video": 3}
        for place, name in enumerate(self.names()):
            if _LEFT_OUT.search(name):
                continue
            if kind := kind_of(name):
                codes[place] = numbers[kind]
            elif (base := name.rpartition("/")[2].lower()) in folder_metadata.NAMES:
                self.metadata[place] = name
            elif split_extension(base)[0] in TABLES:
                self.tables[place] = base
        self.kinds = {
            kind: np.flatnonzero(np.frombuffer(codes, np.uint8) == n) for kind, n in numbers.items()
        }
        self.field = max(
            self.kinds, key=lambda kind: (len(self.kinds[kind]), listing.sizes[self.kinds[kind]].sum())
        )
        self.media = self.kinds[self.field]

    @property
    def other_media(self) -> Any:
        return np.concatenate([places for kind, places in self.kinds.items() if kind != self.field])

    def names(self, places: Any = None) -> Iterator[str]:
        """A few at a time, so that they never all exist at once."""
        places = range(len(self.listing)) if places is None else places
        for start in range(0, len(places), 4096):
            yield from (file.url[self._cut :] for file in self.listing.take(places[start : start + 4096]))

    def finder(self) -> Callable[[str], int | None]:
        """What gives the place of a name."""
        hashes = np.fromiter(map(hash, self.names()), np.int64, len(self.listing))
        order = hashes.argsort()
        hashes = hashes[order]

        def place_of(name: str) -> int | None:
            at = int(hashes.searchsorted(key := hash(name)))
            while at < len(hashes) and hashes[at] == key:
                if self.listing[place := int(order[at])].url[self._cut :] == name:
                    return place
                at += 1
            return None

        return place_of


async def by_metadata(request: Request) -> Data:
    """For a URL that names a `metadata` file."""
    root = request.root
    refuse(root.shown, "config", request.config)
    if not await root.info(str(request.metadata)):
        raise StorageError(f"{root.shown} has no file {request.metadata!r}.")
    if not (data := await find(request, "", {})):
        raise FormatError(f"{root.shown} has no media. For the rows of {request.metadata!r}, use read.")
    return data


async def find(
    request: Request, folder: str, options: Mapping[str, Any], surely: bool = False
) -> Data | None:
    """For a folder without a card that names its files. None if the media only illustrate other data."""
    root, run = request.root, request.root.threads.run
    found = await run(_Contents, root, await root.files(folder))
    if options.get("drop_metadata"):
        found.metadata.clear()
    if request.metadata:
        found.metadata = {at: name for at, name in found.metadata.items() if name == request.metadata}
    if not len(found.media) or (request.format and not (surely or found.metadata)):
        return None
    folders = await run(lambda: set(map(folder_of, found.names(found.media))))
    if "" in folders and len(folders) > 1 and not found.metadata and request.split != "all":
        is_below = await run(np.fromiter, ("/" in name for name in found.names(found.media)), bool)
        top, below = await run(_listed, found.names(found.media[~is_below])), found.media[is_below]
        if await are_figures(root, top, partial(found.names, below)):
            found.media, folders = below, folders - {""}
    tree = await run(Tree, folders, found.names(found.media), request.split != "all")
    if not (surely or found.metadata or _outweigh_tables(found, tree)):
        return None
    if tree.lone and not (found.metadata or options.get("drop_labels")):
        raise class_or_split(root.shown, tree.lone)
    by_column = bool(found.metadata) and not tree.has_splits
    split = tree.choose(root.shown, None if by_column or request.split == "all" else request.split)
    holds = partial(tree.holds, split)
    places = await run(lambda: found.media[np.fromiter(map(holds, found.names(found.media)), bool)])

    async def check_outside(rows: folder_metadata.Rows | None) -> None:
        if tree.level is None or all(map(tree.split_of, folders)):
            return
        is_outside = (not tree.split_of(name) for name in found.names(found.media))
        outside = found.media[await run(np.fromiter, is_outside, bool)]
        own = "/".join(next(found.names(places)).split("/")[: tree.level + 1])
        way_out = (
            f"Move such files into a split, or out of the folder. To read one split only, name "
            f'{root.shown + own!r} with split="all". That also reads the whole folder as one.'
        )
        if rows is not None:
            if len(with_row := outside[rows.leading[outside]]):
                raise FormatError(
                    f"{root.shown} has a row for {brief(next(found.names(with_row)))}, which is in no split. "
                    'Move it into one, or pass split="all" for every row.'
                )
            outside = outside[~rows.attached[outside]]
        if not request.metadata:
            if rows is not None and len(metadata) == 1 and not holds(name := found.metadata[metadata[0]]):
                way_out = _only_rows(request, [name], split)
            strays = await run(_listed, found.names(outside))
            await refuse_strays(root, strays, found.names(places), "in no split", way_out)

    if tree.level is None:
        metadata = list(found.metadata)
    else:  # One above the splits has rows for all of them.
        metadata = [at for at, name in found.metadata.items() if holds(name) or not tree.split_of(name)]
    near = (holds(name) or not tree.split_of(name) for name in found.names(found.other_media))
    others = await run(lambda: found.other_media[np.fromiter(near, bool)])
    if found.metadata:
        data = await _described(request, found, places, others, metadata, [*found.metadata], holds, by_column)
        await check_outside(data.samples.rows if data.samples else None)
        return data
    await check_outside(None)
    classes, doubt = ([], None) if options.get("drop_labels") else classes_of(*tree.class_folders(split))
    if classes and not tree.has_splits and request.split != "all" and split_word(last_name(root.url)):
        raise FormatError(
            f"{root.shown} seems to be one split, and another with other classes would get other labels. "
            'Name the folder above it, with split=. To number only these classes, pass split="all".'
        )
    await _check_other_media(root, found, places, others)
    return await run(_labelled, request, found, places, classes, doubt)


async def from_files(
    request: Request, column: str, splits: Mapping[str, Listing], split: str, options: Mapping[str, Any]
) -> Data:
    """The samples of a split whose files a card names. `options` are its config's, such as `drop_labels`."""
    root, run = request.root, request.root.threads.run
    found = await run(_Contents, root, await root.files())
    found.field, place_of = column, await run(found.finder)

    def own(listing: Listing, wanted: Any) -> Any:
        places = (place_of(name) for name in root.names(listing))
        return np.intersect1d([place for place in places if place is not None], wanted).astype(np.int64)

    media = {name: await run(own, listing, found.kinds[column]) for name, listing in splits.items()}
    metadata = {name: await run(own, listing, list(found.metadata)) for name, listing in splits.items()}
    others = await run(own, splits[split], found.other_media)
    if any(map(len, metadata.values())) and not options.get("drop_metadata"):
        # A metadata file of several splits gives each the rows of its own files.
        shared = any(np.isin(metadata[split], metadata[name]).any() for name in splits if name != split)
        mine = set(media[split].tolist()) if shared else None
        holds = (
            (lambda name: True)
            if mine is None
            else (lambda name: place_of(name) in mine or place_of(name) is None)
        )
        every = sorted({place for each in metadata.values() for place in each.tolist()})
        return await _described(
            request, found, media[split], others, metadata[split].tolist(), every, holds, False
        )

    def class_folders(name: str) -> set[str]:
        folders = set(map(folder_of, found.names(media[name])))
        is_own = (
            len(folders) == 1 and (last := last_name(min(folders))) and (last == name or split_word(last))
        )
        return {""} if is_own else folders

    folders = await run(lambda: {name: class_folders(name) for name in splits})
    classes, doubt = ([], None) if options.get("drop_labels") else classes_of(folders, folders[split])
    await _check_other_media(root, found, media[split], others)
    return await run(_labelled, request, found, media[split], classes, doubt)


async def _check_other_media(root: Root, found: _Contents, places: Any, others: Any) -> None:
    if len(others):
        strays = await root.threads.run(without_companions, found.names(others), found.names(places))
        way_out = "Name those that count as data_files in a card, in a metadata file, or with files."
        await refuse_strays(root, strays, found.names(places), f"among its {found.field} files", way_out)


def _listed(names: Iterator[str]) -> list[str]:
    return list(names)


def _outweigh_tables(found: _Contents, tree: Tree) -> bool:
    if not tree.has_splits and any(map(split_word, found.tables.values())):
        return False
    sizes = found.listing.sizes
    many = len(found.media) >= _FILES_PER_TABLE * len(found.tables)
    return many or bool(sizes[found.media].sum() >= sizes[list(found.tables)].sum())


def _labelled(request: Request, found: _Contents, places: Any, classes: list[str], doubt: str | None) -> Data:
    if request.format:
        raise FormatError(f"{request.root.shown} has media and no metadata file, so leave out format=.")
    root, files = request.root, found.listing.select(places)
    if doubt:
        warn(f"The samples from {root.shown} {doubt}")
    # A listing is known by the names below its common folder, which may be a class's.
    own = sorted({last_name(folder_of(name)) for name in found.names(places)}) if classes else []
    samples = Samples(root.url, found.field, {name: label for label, name in enumerate(classes)})
    return Data(files, {"layout": "folder", "classes": fingerprint([classes, own])}, samples=samples)


async def _described(
    request: Request,
    found: _Contents,
    places: Any,
    others: Any,
    metadata: Sequence[int],
    of_all_splits: Sequence[int],
    holds: Callable[[str], bool],
    by_column: bool,
) -> Data:
    """`others` are the split's media of other kinds. With `by_column`, only a column can tell splits."""
    root, run = request.root, request.root.threads.run
    if not metadata:  # Folders' numbers could contradict the labels in the other splits' metadata.
        await _check_other_media(root, found, places, others)
        return await run(_labelled, request, found, places, [], None)
    names = [found.metadata[place] for place in metadata]
    for folder, count in Counter(map(folder_of, names)).most_common(1):
        if count > 1:
            raise FormatError(f"{root.shown}{folder} has several metadata files. Keep one.")
    rows, place_of = (
        folder_metadata.Rows(len(found.listing), found.field, request.format, request.skips),
        await run(found.finder),
    )
    wanted = list(metadata)
    if any(map(rows.infers_types, names)):
        wanted += [
            at for at in sorted({*of_all_splits} - {*metadata}) if rows.infers_types(found.metadata[at])
        ]
    for start in range(0, len(wanted), _READS_AT_ONCE):
        files = found.listing.take(wanted[start : start + _READS_AT_ONCE])
        contents = await gather(map(root.storage.get, files))
        for at, (file, data) in enumerate(zip(files, contents, strict=True), start):
            if at < len(metadata):
                await run(rows.add, file.url, names[at], data, place_of, holds)
            else:
                await run(rows.add_types, file.url, data)
    chosen = await run(_split_values, request, root.shown + names[0], list(rows.splits), by_column)
    if chosen:
        await run(rows.keep_splits, chosen)
    if not len(rows):
        raise FormatError(f"{root.shown}{names[0]} has no rows for this split.")
    if not request.metadata:
        left, used = np.union1d(places, others), partial(found.names, np.flatnonzero(rows.used))
        left = left[~(rows.used | rows.attached | rows.leading)[left]]
        is_own = np.isin(left, found.kinds[rows.field])
        strays = await run(_listed, found.names(left[is_own]))
        if not is_own.all():
            strays += await run(without_companions, found.names(left[~is_own]), used())
        is_shared = len(names) == 1 and (by_column or not holds(names[0]))
        way_out = _only_rows(request, names, request.split if is_shared else None)
        await refuse_strays(root, strays, used(), "without a row", way_out, rows.unknown)
    listing = await run(found.listing.select, rows.finish())
    samples = Samples(root.url, rows.field, {}, rows)
    digest = fingerprint([rows.digest, chosen]) if chosen else rows.digest
    return Data(listing, {"layout": "folder", "rows": digest}, samples=samples)


def _only_rows(request: Request, metadata: Sequence[str], split: str | None) -> str:
    """The way out for files that `metadata` does not name."""
    others = ", and concat the other metadata files likewise" * (len(metadata) > 1)
    return (
        "Add rows for such files, or remove them. To read only those with a row, name "
        f"{request.root.shown + metadata[0]!r} with split={split or 'all'!r}{others}."
    )


def _split_values(request: Request, place: str, values: list[str | None], by_column: bool) -> list[str]:
    """Those of the column `split` whose rows are wanted. With none, all rows are."""
    named, given = request.split, sorted(filter(None, values))
    if named == "all":
        return []
    usual = named and split_word(named)
    if not by_column:
        if other := [value for value in given if usual and split_word(value) not in (None, usual)]:
            raise FormatError(
                f"{place} has rows whose split is {brief(other[0])} among the files of {brief(named)}. To go "
                'by that column, name a folder without splits or a card. There, split="all" gives every row.'
            )
        return []
    if named not in given and not any(map(split_word, given)):  # The column means something else.
        choose(request.root.shown, "split", named, ["train"])
        return []
    if None in values:
        raise FormatError(f'{place} has rows with and without a split. Fill them in, or pass split="all".')
    alike = [value for value in given if named not in given and usual and split_word(value) == usual]
    return alike or [choose(place, "split", named, given)]
