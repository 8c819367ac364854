"""Which split a file's name tells, by the Hub's rules, and choosing among configs and splits."""

import re
from collections.abc import Collection, Sequence

from asyncdata.errors import FormatError, brief

_KEYWORDS = (
    r"(?<![^-._ /*{digit}])(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?|dev)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?))(?![^-._ /*0-9])"
)
_KEYWORD = re.compile(_KEYWORDS.format(digit="0-9"))
_LIKE_KEYWORD = re.compile(_KEYWORDS.format(digit=""), re.IGNORECASE)
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")
_USUAL = ("train", "validation", "test")
_MOST_LISTED = 40


def choose(place: str, what: str, named: str | None, choices: Collection[str]) -> str:
    """The "config" or "split" that was named, or the only one. Otherwise the error lists them."""
    if named is None and len(choices) == 1:
        return next(iter(choices))
    if named is not None and named in choices:
        return named
    listed = ", ".join(map(brief, list(choices)[:_MOST_LISTED]))
    if len(choices) > _MOST_LISTED:
        listed += f" and {len(choices) - _MOST_LISTED:,} more"
    if named is None:
        raise FormatError(f"{place} has several {what}s. Pass {what}= with one of {listed}.")
    advice = f"It has {listed}." if choices else f"It has no {what}s, so leave {what}= out."
    raise FormatError(f"{place} has no {what} {brief(named)}. {advice}")


def refuse(place: str, what: str, named: str | None) -> None:
    """For a layout that has no configs, or no splits."""
    if named is not None:
        choose(place, what, named, ())


def by_split(names: Sequence[str]) -> dict[str, list[int]]:
    """The places among `names` of each split's files. The first rule that fits any name decides.

    A file may be in several splits, or in none. A name that ends in a slash is a folder's.
    """
    rules = (
        lambda name: [shard[1]] if (shard := _SHARD.fullmatch(name)) else [],
        lambda name: _keywords(name.rpartition("/")[0]),
        lambda name: _keywords(name.rpartition("/")[2], ends=False),
        lambda name: ["train"],
    )
    splits: dict[str, list[int]] = {}
    for rule in rules:
        for place, name in enumerate(names):
            for split in rule(name):
                splits.setdefault(split, []).append(place)
        if splits:
            break
    return {name: splits[name] for name in (*_USUAL, *sorted(splits)) if name in splits}


def _keywords(text: str, ends: bool = True) -> set[str]:
    """A keyword may end a folder's name, but not a file's."""
    return {str(found.lastgroup) for found in _KEYWORD.finditer(text) if ends or found.end() < len(text)}


def split_words(name: str) -> frozenset[str]:
    """The splits that a person would see in a path, in any case."""
    return frozenset(str(found.lastgroup) for found in _LIKE_KEYWORD.finditer(name))
