"""A repository of the Hub, or any folder: by its card, and otherwise by the names of its files."""

import re
from collections import Counter
from functools import lru_cache, partial
from urllib.parse import unquote

from asyncdata.errors import FormatError, StorageError, brief, warn
from asyncdata.formats import check_format, format_for
from asyncdata.formats.choice import EXTENSIONS, split_extension
from asyncdata.runtime.signals import gather
from asyncdata.sources.dataset import folders
from asyncdata.sources.dataset.card import CARD, Config, config_of, default_config, read_configs
from asyncdata.sources.dataset.card_formats import card_format
from asyncdata.sources.dataset.globs import is_ignored, matchers, matching
from asyncdata.sources.dataset.layout import Data, Request, Root, fingerprint
from asyncdata.sources.dataset.shards import check_shards
from asyncdata.sources.dataset.splits import by_split, choose
from asyncdata.sources.layout_checks import check_layouts, is_side_file
from asyncdata.storage import Listing, scheme_of
from asyncdata.storage.listing import Expansion

_CONVERTED = "@refs/convert/parquet/"
_REPOSITORY = re.compile(r"([^/@]+)(?:@(?:refs/(?:convert|pr)/)?[^/]+)?/\Z")
_METADATA = re.compile(r"(?:^|/)metadata\.(?:csv|jsonl|parquet)\Z")
_UNREAD = {"zip", "xml", "h5", "hdf5", "conll", "conllu", "eval", "lance", "vortex", "pdf", "nii", "mds"}
_UNREAD |= {"fasta", "fastq", "geoparquet", "gpq"}
"""Data that only the user's own format can read."""
_NEVER_DATA = {"md", "py", "ipynb", "sh", "yaml", "yml", "cff"}
_PREFERRED = ("csv", "json", "arrow", "parquet")
_ROWS = {*_PREFERRED, "tsv"}
_CHOOSE = "Name the files with read, or as data_files in a card."


async def find(request: Request) -> Data:
    root, run = request.root, request.root.threads.run
    entries, _ = await gather([read_configs(root), _refuse_script(root)])
    entries = entries or await _converted(root)
    named = default_config(root, entries) if request.config is None else request.config
    name = choose(root.shown, "config", named, entries or ["default"])
    config = config_of(root, entries[name]) if entries else Config()
    place = f"The config {brief(name)} of {root.shown}" if entries else root.shown

    if config.patterns is None:
        if CARD in await run(root.names, await root.files(config.folder)) and not root.has_seen(CARD):
            raise StorageError(f"Cannot read {root.shown}{CARD}, which may say which files count.")
        if data := await folders.find(request, config.folder, config.options):
            return data
        splits = await run(_by_names, request, config.folder, await root.files(config.folder))
        split = choose(place, "split", request.split, splits)
    else:
        split = choose(place, "split", request.split, config.patterns)
        splits = {split: await matching(root, config.patterns[split])}
        if not splits[split]:
            raise StorageError(f"{place} has no file that matches {brief(config.patterns[split])}.")

    kind, files = await run(_of_one_kind, request, splits[split])
    if kind in folders.EXTENSIONS.values():
        if config.patterns is None and (
            data := await folders.find(request, config.folder, config.options, True)
        ):
            return data
        for other, globs in (config.patterns or {}).items():  # Labels are numbered over all splits.
            splits[other] = splits.get(other) or await matching(root, globs)
        return await folders.from_files(request, kind, splits, split, config.options)
    if kind in _UNREAD and request.format is None:
        raise FormatError(
            f"{place} consists of .{kind} files, such as {brief(files[0].name)}, and does not say how to "
            "read them. Pass format=, or use files."
        )
    asked = await run(matchers, config.patterns[split]) if config.patterns else None
    await run(check_shards, place, await run(root.names, files), asked)
    if config.patterns is None:
        await _check_as_read(request, files)
    format = card_format(place, kind, config.options, request.format)
    if format is None and any(name.lower().endswith(".zip") for name in await run(root.names, files)):
        format = check_format(kind)  # As in "rows.csv.zip", whose members are no samples.
    reading = fingerprint([config.patterns and config.patterns[split], format and format.describe()])
    identity = {"layout": "hub", "config": name, "split": split, "reading": reading}
    format_of = None if format is request.format else partial(format_for, format=format)
    return Data(files, identity, format_of)


async def _refuse_script(root: Root) -> None:
    if (name := _REPOSITORY.search(root.url)) and await root.info(script := f"{name[1]}.py"):
        copy = f", or add {_CONVERTED[:-1]!r} to the name for the Hub's copy" * (scheme_of(root.url) == "hf")
        raise FormatError(
            f"{root.shown} is made by the script {brief(script)}, and asyncdata runs no code from data. "
            f"Name its files with read{copy}."
        )


async def _converted(root: Root) -> dict[str, dict[str, object]]:
    """The Hub's own copy in Parquet has no card, but a folder for each config, and within for each split."""
    configs: dict[str, dict[str, str]] = {}
    for name in root.names(await root.files()) if unquote(root.url).endswith(_CONVERTED) else ():
        if name.count("/") == 2 and name.endswith(".parquet"):
            config, split, _ = name.split("/")
            configs.setdefault(config, {})[split] = f"{config}/{split}/*.parquet"
    return {name: {"config_name": name, "data_files": splits} for name, splits in configs.items()}


def _by_names(request: Request, folder: str, listing: Listing) -> dict[str, Listing]:
    root, cut = request.root, len(folder) + bool(folder)
    names = root.names(listing)
    places = [at for at, name in enumerate(names) if _is_data(request, name) and not is_ignored(name[cut:])]
    splits = by_split([names[at][cut:] for at in places])
    if not splits:
        found = f"no files of a known format, but only such as {brief(names[0])}" if names else "no files"
        raise StorageError(f"{root.shown}{folder} has {found}.")
    counts = Counter(at for some in splits.values() for at in some)
    if shared := [names[places[at]] for at, count in counts.items() if count > 1]:
        raise FormatError(f"{root.shown} has {_some(shared)} in several splits, by the names. {_CHOOSE}")
    kinds = {_kind(names[places[at]]) for at in counts} | _ROWS
    left = (names[place] for at, place in enumerate(places) if at not in counts)
    if lost := [name for name in left if _kind(name) in kinds and not is_side_file(name)]:
        raise FormatError(f"{root.shown} has {_some(lost)} in no split, by the names. {_CHOOSE}")
    return {split: listing.select([places[at] for at in some]) for split, some in splits.items()}


def _of_one_kind(request: Request, listing: Listing) -> tuple[str, Listing]:
    """The kind of the most common extension, and its files."""
    names = request.root.names(listing)
    counts = Counter(
        (not _METADATA.search(name), _extension(name), _kind(name))
        for name in names
        if _is_data(request, name)
    )
    if not counts:
        raise FormatError(f"{request.root.shown} has {_some(names)} of no known format. Pass format=.")

    def merit(key: tuple[bool, str, str]) -> tuple[object, ...]:
        is_data, extension, kind = key
        preference = _PREFERRED.index(kind) if kind in _PREFERRED else -1
        return is_data, counts[key], preference, extension in EXTENSIONS, extension

    kind = max(counts, key=merit)[2]
    alike = {"csv", "tsv"} if kind in ("csv", "tsv") else {kind}
    others = [name for name in names if _kind(name) not in alike and _kind(name) not in _NEVER_DATA]
    if kind in folders.EXTENSIONS.values():
        others = [name for name in others if not _METADATA.search(name)]
    elif lost := [name for name in others if _extension(name) in EXTENSIONS and not is_side_file(name)]:
        raise FormatError(f"{request.root.shown} has {_some(lost)} among its {kind} files. {_CHOOSE}")
    if 2 * len(others) <= len(names):  # A few pictures for the card are no news.
        others = [name for name in others if _extension(name) in EXTENSIONS]
    if others:
        warn(f"{request.root.shown} is read as {kind} files, which leaves out {_some(others)}.")
    return kind, listing.select([at for at, name in enumerate(names) if _kind(name) in alike])


async def _check_as_read(request: Request, files: Listing) -> None:
    """Without a manifest, side files and the stale files of a table would pass for data."""
    root = request.root
    files.expansions = [Expansion(root.url, root.url, range(len(files)))]
    try:
        await check_layouts(files, request.format, root.storage, root.threads, one_split=True)
    except FormatError as error:
        raise FormatError(f"{error} Files are named with read.") from None


def _is_data(request: Request, name: str) -> bool:
    if request.format:
        return _kind(name) not in _NEVER_DATA
    extension = _extension(name)
    return extension in EXTENSIONS or extension in folders.EXTENSIONS or extension in _UNREAD


def _extension(name: str) -> str:
    return _extension_of(name.rpartition("/")[2].partition(".")[2])


@lru_cache(256)
def _extension_of(ending: str) -> str:
    inner = split_extension("." + ending.lower().removesuffix(".zip"))[0]
    return inner if inner in EXTENSIONS else split_extension("." + ending)[0]


def _kind(name: str) -> str:
    extension = _extension(name)
    kind = EXTENSIONS.get(extension) or folders.EXTENSIONS.get(extension, extension)
    return "json" if kind == "jsonl" else kind


def _some(names: list[str]) -> str:
    return brief(names[0]) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
