"""Whether files named like `train-00001-of-00003` are all there, once."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from asyncdata.errors import FormatError, brief

_NUMBERED = re.compile(r"(?<![0-9])([0-9]{1,9})-of-([0-9]{1,9})(?![0-9])")


def check_shards(place: str, names: Iterable[str], is_asked: Callable[[str], bool] | None) -> None:
    """`is_asked` tells whether a card's globs match a name, since a card may want only some shards."""
    series: defaultdict[tuple[str, int], dict[int, re.Match[str]]] = defaultdict(dict)
    totals: dict[str, tuple[int, str]] = {}
    for name in names:
        if found := _NUMBERED.search(name, name.rfind("/") + 1):
            start, total = name[: found.start()], int(found[2])
            series[start, total][int(found[1])] = found
            first_total, first = totals.setdefault(start, (total, name))
            if first_total != total and not is_asked:
                raise FormatError(
                    f"{place} has both {brief(first)} and {brief(name)}, so one may be left from an earlier "
                    "upload, and repeat samples. Remove it, or name the files with read."
                )
    # A long series may be spread over folders, as the Hub limits the files in each.
    spread: defaultdict[tuple[str, int], dict[int, re.Match[str]]] = defaultdict(dict)
    for (start, total), shards in series.items():
        if len(shards) < total:
            spread[start.rpartition("/")[2], total] |= shards
    for (_, total), shards in spread.items():
        lowest = int(total in shards and 0 not in shards)
        for number, found in shards.items() if len(shards) < total else ():
            for other in number - 1, number + 1:
                if other in shards or not lowest <= other < lowest + total:
                    continue
                name = (
                    f"{found.string[: found.start()]}{other:0{len(found[1])}}{found.string[found.end(1) :]}"
                )
                if not is_asked or is_asked(name):
                    raise FormatError(
                        f"{place} has only {len(shards):,} of {total:,} shards, and none like {brief(name)}. "
                        "Finish the copy or upload, or name the files with read."
                    )
