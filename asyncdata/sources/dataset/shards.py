"""Whether files named like `train-00001-of-00003` are all there, once."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from asyncdata.errors import FormatError, brief
from asyncdata.formats.choice import split_extension

_NUMBERED = re.compile(r"(?<![0-9])([0-9]{1,9})([-_])of\2([0-9]{1,9})(?![0-9])")
_UPLOAD = re.compile(r"\A-[0-9a-f]{16}(?=\.)")
"""`push_to_hub` used to add a fingerprint to each name, so a new upload replaced no file."""
_MOST_TRIED = 1024


def check_shards(place: str, names: Sequence[str], globs: Sequence[Callable[[str], bool]] | None) -> None:
    """Each of a card's `globs` tells whether it matches a name. A card may want just some shards."""
    if globs is None:
        check_one_upload(place, names, "name the files with read")
    elif _of_two_uploads(names):  # A card that names each of them by itself means both.
        for matches in globs:
            check_one_upload(place, filter(matches, names), "name the files in the card, or with read")
    series: defaultdict[tuple[str, int], list[re.Match[str]]] = defaultdict(list)
    for found in _numbered(names):
        # Without the folder: a long series may be spread over several, as the Hub limits the files in each.
        series[found.string[: found.start()].rpartition("/")[2], int(found[3])].append(found)
    for (_, total), shards in series.items():
        for name in _missing(shards, total):
            if globs is None or any(matches(name) for matches in globs):
                count = f"only {len(shards):,} of {total:,}" if len(shards) < total else "numbered"
                raise FormatError(
                    f"{place} has {count} shards, and none like "
                    f"{brief(name)}. Finish the copy or upload, or name the files with read."
                )


def check_one_upload(place: str, names: Iterable[str], way_out: str) -> None:
    if pair := _of_two_uploads(names):
        raise FormatError(
            f"{place} has both {brief(pair[0])} and {brief(pair[1])}, so one may be left from an earlier "
            f"upload, and repeat samples. Remove the stale files, or {way_out}."
        )


def _numbered(names: Iterable[str]) -> Iterator[re.Match[str]]:
    return filter(None, (_NUMBERED.search(name, name.rfind("/") + 1) for name in names))


def _of_two_uploads(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that are the same shard, or of one series with different totals."""
    starts: defaultdict[str, dict[tuple[str, int], list[re.Match[str]]]] = defaultdict(dict)
    seen: dict[tuple[str, int, int, str], str] = {}
    for found in _numbered(names):
        name, start, total = found.string, found.string[: found.start()], int(found[3])
        end = _UPLOAD.sub("", name[found.end() :])
        end = end.rpartition(".")[0] if split_extension(end)[1] else end
        if (other := seen.setdefault((start, int(found[1]), total, end), name)) != name:
            return other, name
        starts[start].setdefault((end.rpartition(".")[0], total), []).append(found)
    for series in starts.values():
        if len(totals := {total: shards[0].string for (_, total), shards in series.items()}) == 1:
            continue
        whole = [len(shards) >= total for (_, total), shards in series.items()]
        if all(whole) and len({end for end, _ in series}) == len(series):  # As for ".de" and ".en".
            continue
        if any(whole) or any(_is_shard(found) for shards in series.values() for found in shards):
            first, second, *_ = totals.values()
            return first, second
    return None


def _is_shard(found: re.Match[str]) -> bool:
    """Whether it is numbered as by a program, unlike "week_01_of_2024" or "best-1-of-4"."""
    return not int(found[1]) or (found[1].startswith("0") and len(found[1]) >= len(found[3]))


def _missing(shards: list[re.Match[str]], total: int) -> Iterator[str]:
    """Names for absent shards. Several series may differ only in folder or ending, and so share numbers."""
    kinds: defaultdict[tuple[str, str], dict[int, re.Match[str]]] = defaultdict(dict)
    for found in shards:
        kinds[found.string[: found.start()], found.string[found.end() :]][int(found[1])] = found
    numbers = {number for kind in kinds.values() for number in kind}
    wanted = range(int(total in numbers and 0 not in numbers), total + (total in numbers))
    partial = [kind for kind in kinds.values() if len(kind) < len(wanted)]
    counts = Counter(number for kind in partial for number in kind)
    most = max(counts.values(), default=0)
    for at, kind in enumerate(partial):
        tried = {number + step: found for number, found in kind.items() for step in (-1, 1)}
        if not at:  # A glob may ask for numbers that are not neighbours.
            tried = dict.fromkeys(wanted[:_MOST_TRIED], kind[min(kind)]) | tried
        for number, found in tried.items():
            if number in wanted and number not in kind and counts[number] < most:
                name = found.string
                yield f"{name[: found.start()]}{number:0{len(found[1])}}{name[found.end(1) :]}"
