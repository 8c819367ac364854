"""Folders of pictures or sounds."""

from collections.abc import Mapping
from typing import Any

from asyncdata.errors import FormatError
from asyncdata.sources.dataset.layout import Data, Request
from asyncdata.storage import Listing

EXTENSIONS = {
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "avif"), "image"),
    **dict.fromkeys(("wav", "flac", "mp3", "ogg", "opus"), "audio"),
}
"""The column for the files of each extension."""


async def from_files(
    request: Request, column: str, splits: Mapping[str, Listing], split: str, options: Mapping[str, Any]
) -> Data:
    """The samples of one split.

    Each listing has all the files that belong to a split, of any kind, so also its `metadata.*`. `options`
    are those of the card's config, such as `drop_labels`.
    """
    raise FormatError(f"{request.root.shown} is a folder of {column} files. Use files, fetch and decode.")
