"""A repository of the Hub, or any folder, by the names of its files."""

from collections import Counter

from asyncdata.errors import FormatError
from asyncdata.formats.choice import EXTENSIONS, split_extension
from asyncdata.sources.dataset import folders
from asyncdata.sources.dataset.layout import Data, Request
from asyncdata.sources.dataset.splits import by_split, choose, refuse


async def find(request: Request) -> Data:
    root = request.root
    refuse(root.shown, "config", request.config)
    names = root.names(listing := await root.files())
    kinds = [split_extension(name.rpartition("/")[2])[0] for name in names]
    if not (splits := by_split(names)):
        raise FormatError(f"{root.shown} has no files.")
    split = choose(root.shown, "split", request.split, splits)
    counts = Counter(kinds[place] for place in splits[split] if "metadata." not in names[place])
    kind = max(counts, key=lambda each: (each in EXTENSIONS or each in folders.EXTENSIONS, counts[each]))
    if column := folders.EXTENSIONS.get(kind):
        listings = {name: listing.select(places) for name, places in splits.items()}
        return await folders.from_files(request, column, listings, split, {})
    return Data(listing.select([place for place in splits[split] if kinds[place] == kind]), {"layout": "hub"})
