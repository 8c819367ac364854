"""Refuses media that would give no sample, unless they only illustrate the data set."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from urllib.parse import unquote

from asyncdata.errors import FormatError, brief
from asyncdata.sources.dataset.card import CARD
from asyncdata.sources.dataset.folder_tree import kind_of
from asyncdata.sources.dataset.layout import Root
from asyncdata.storage.file import folder_of

_FIGURE = re.compile(
    r"(?<![a-z])(?:asset|banner|cover|demo|diagram|doc|fig|figure|logo|overview|preview|teaser|thumbnail)s?"
    r"(?![a-z])",
    re.IGNORECASE,
)
_LINK = re.compile(r"(?:\][(:]|(?:src|href|thumbnail) ?[=:]) *[\"'<]?([^\s\"'()<>\[\]=?#]+)", re.IGNORECASE)
_REVISION = re.compile(r"/(?:resolve|blob|raw)/[^/]+/")
_NUMBER = re.compile(r"[0-9]+")
_FEW = 16


async def refuse_strays(
    root: Root, strays: Sequence[str], samples: Iterable[str], problem: str, way_out: str, allowed: int = 0
) -> None:
    """`samples` are the names of the files that are read, and `allowed` strays are accounted for."""
    if len(strays) <= allowed:
        return
    lost = await root.threads.run(_without_figures, strays, samples, await root.read(CARD))
    if len(lost) > allowed:
        more = f" and {len(lost) - 1:,} more" * (len(lost) > 1)
        raise FormatError(f"{root.shown} has {brief(lost[0])}{more} {problem}. {way_out}")


async def are_figures(root: Root, names: Sequence[str], others: Callable[[], Iterable[str]]) -> bool:
    """Not unless the `others` that look like samples are more, since it may be the other way round."""
    likely = (name for name in others() if not _FIGURE.search(name))
    return await root.threads.run(any, islice(likely, len(names), None)) and not await root.threads.run(
        _without_figures, names, others(), await root.read(CARD)
    )


def _without_figures(strays: Sequence[str], samples: Iterable[str], readme: bytes | None) -> list[str]:
    """A figure is linked in the README. Or it is one of a few, and its name or place tells."""
    links = _LINK.findall((readme or b"").decode(errors="replace"))
    linked = {posixpath.normpath(_REVISION.split(unquote(link))[-1]) for link in links}
    strays = [name for name in strays if name not in linked]
    counts = Counter(map(folder_of, strays))
    shapes = Counter(_shape(name) for name in strays if counts[folder_of(name)] <= _FEW)
    folders, starts = set[str](), set[str | None]()
    for name in samples if shapes else ():
        shapes.pop(_shape(name), None)
        folders.add(folder_of(name))
        starts.add(_first_word(name))

    def is_figure(name: str) -> bool:
        if counts[folder := folder_of(name)] > _FEW or _shape(name) not in shapes:
            return False
        if folder in folders:
            return _first_word(name) not in (None, *starts)
        return bool(_FIGURE.search(name)) or (not folder and readme is not None and shapes[_shape(name)] == 1)

    return [name for name in strays if not is_figure(name)]


def without_companions(others: Iterable[str], samples: Iterable[str]) -> list[str]:
    """Those that differ from each sample by more than the extension, unlike a video's still.

    No sound or video is a picture's companion: one picture too many would make the stills the samples.
    """
    stems = {name.rpartition(".")[0] for name in samples if kind_of(name) != "image"}
    return [name for name in others if name.rpartition(".")[0] not in stems]


def _first_word(name: str) -> str | None:
    """That of a file's own name, if it is one for figures."""
    return (found := _FIGURE.match(name.rpartition("/")[2])) and found[0].lower()


def _shape(name: str) -> str:
    return _NUMBER.sub("*", name.rpartition("/")[2])
