"""The files that a card's globs stand for. They have no braces, and `**` is any number of folders."""

import fnmatch
import re
from collections.abc import Callable, Sequence

from asyncdata.runtime.signals import gather
from asyncdata.sources.dataset.layout import Root
from asyncdata.storage import Listing
from asyncdata.storage.backends.base import FileInfo

_WILD = re.compile(r"[*?\[]")
_IGNORED = re.compile(
    r"(?:^|/)(?:__[^/]*/|(?:README\.md|(?:config|dataset_infos?|dataset_dict)\.json|dummy_data\.zip)\Z)"
)


def is_ignored(name: str) -> bool:
    """Whether the Hub leaves it out, unless it is asked for by name."""
    return _IGNORED.search(name) is not None


async def matching(root: Root, globs: Sequence[str]) -> Listing:
    """In the order of the globs, and each file once. Only the folders that they begin with are listed."""
    folders = {
        glob: glob[: wild.start()].rpartition("/")[0] for glob in globs if (wild := _WILD.search(glob))
    }
    named = await root.named([*dict.fromkeys(glob for glob in globs if glob not in folders)])
    distinct = [*dict.fromkeys(folders.values())]
    listings = dict(zip(distinct, await gather(map(root.files, distinct)), strict=True))

    def collect() -> Listing:
        found: dict[str, FileInfo] = {}
        exact, within = root.infos(named), {folder: root.infos(each) for folder, each in listings.items()}
        for glob in globs:
            if glob not in folders:
                found[glob] = exact[glob]
                continue
            cut = len(folders[glob]) + bool(folders[glob])
            matches, asked = _matcher(glob[cut:]), is_ignored(glob[cut:])
            for name, info in within[folders[glob]].items():
                if matches(name[cut:]) and (asked or not is_ignored(name[cut:])):
                    found[name] = info
        return root.listing(found.values())

    return await root.threads.run(collect)


def matchers(globs: Sequence[str]) -> list[Callable[[str], bool]]:
    """For each glob, what tells whether it matches a name. Plain names among them are left out."""
    return [_matcher(glob) for glob in globs if _WILD.search(glob)]


def _matcher(glob: str) -> Callable[[str], bool]:
    """Name by name, since one expression for a whole path could take exponential time."""
    parts = re.sub(r"(?<![^/])\*\*+(?!/)", "**/*", glob).split("/")
    tests = [None if part == "**" else re.compile(fnmatch.translate(part)).match for part in parts]

    def matches(path: str) -> bool:
        names, reached = path.split("/"), [0]
        for test in tests:
            if test is None:
                reached = list(range(reached[0], len(names) + 1))
            elif not (reached := [at + 1 for at in reached if at < len(names) and test(names[at])]):
                return False
        return reached[-1] == len(names)

    return matches
