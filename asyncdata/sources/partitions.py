"""Finds the Hive partitions of a listing, and leaves out the files that a filter rules out by them."""

import re
from collections.abc import Sequence
from contextlib import suppress

from asyncdata.errors import FormatError
from asyncdata.formats import Format, format_for
from asyncdata.formats.base import without_query
from asyncdata.formats.choice import parquet_in
from asyncdata.formats.hive import Partitioning
from asyncdata.order.shares import spread
from asyncdata.storage import Listing, public_url
from asyncdata.storage.patterns import is_glob

PARTITIONS = re.compile(r"(?:(?<=/)[^/]+=[^/]*/)+$")


def partitioning_below(root: str, urls: Sequence[str]) -> Partitioning:
    """As in pyarrow, the name of the one folder that the user gave is no column, nor are those of one file.

    For a list or a glob, it must not matter whether all the files happen to lie in one partition.
    """
    root = public_url(root)
    if len(urls) > 1 or is_glob(urls[0]):
        root = PARTITIONS.sub("", root)
    return Partitioning(root.count("/"))


def partitioned(listing: Listing, urls: Sequence[str], format: Format | None) -> Listing:
    """Notes the partitions' columns, with types that suit all the files, and gives the files to read."""
    if format and not parquet_in(format):
        return listing
    untyped = partitioning_below(listing.root, urls)

    def is_in_partition(url: str) -> bool:
        with suppress(FormatError):  # A file of no known format is reported in its own place.
            return "=" in url and bool(untyped.texts(public_url(url)) and parquet_in(format_for(url, format)))
        return False

    # A manifest may have too many names to look at them all in vain.
    if listing.facts and not any(is_in_partition(file.url) for file in listing.take(spread(len(listing)))):
        return listing
    folders: dict[str, list[str]] = {}
    for some in listing.urls(range(len(listing))):
        for url in filter(is_in_partition, some):
            folders.setdefault(without_query(url).rpartition("/")[0], []).append(url)
    if not folders:
        return listing
    examples = [public_url(files[0]) for files in folders.values()]
    listing.partitioning = partitioning = untyped.typed(examples)
    if not (format and (parquet := parquet_in(format)) and parquet.filters):
        return listing
    kept = parquet.filters.kept_folders(list(map(partitioning.values, examples)))
    return listing.without(
        {url for files, keep in zip(folders.values(), kept, strict=True) if not keep for url in files}
    )
