"""The names that one `write` gives to its shards, and to the hidden files beside them. It is pure."""

import hashlib
import re
from collections.abc import Container
from itertools import count, takewhile

PREFIX = ".asyncdata-"
"""How the name of every record begins."""
UNFINISHED = ".unfinished.json"
"""How it ends while the write is unfinished, so that a listing alone tells."""

NUMBER = re.compile(r"\{0?(?::(0\d{1,2})?d?)?\}")
RANK = re.compile(r"\{rank(?::(0\d{1,2})?d?)?\}")

_PLACE = re.compile(r"(\{[^{}]*\})")
_HIDDEN = re.compile(r"\.(.+)\.[0-9a-f]{16}\.(new|part)", re.DOTALL)


class ShardNames:
    """The last part of a URL, which may have a place for the shard's number and one for the rank."""

    def __init__(self, pattern: str) -> None:
        rest = RANK.sub("", NUMBER.sub("", pattern, 1), 1)
        if re.search(r"[{}/]", rest) or re.search(r"\}\d*\{", pattern):
            raise ValueError("Not a pattern of names.")
        self.pattern = pattern
        self.numbered, self.ranked = bool(NUMBER.search(pattern)), bool(RANK.search(pattern))
        self._regex = re.compile("".join(map(_expression, _PLACE.split(pattern))))
        key = hashlib.blake2b(pattern.encode(errors="surrogatepass"), digest_size=6).hexdigest()
        self._stem = PREFIX + key
        self.finished = f"{self._stem}.json"
        self.commit = f"{self._stem}.commit{UNFINISHED}"

    def shard(self, rank: int, number: int) -> str:
        return self.pattern.format(number, rank=rank)

    def is_shard(self, name: str) -> bool:
        return self.place_of(name) is not None

    def place_of(self, name: str) -> tuple[int, int] | None:
        """The rank and the number of a shard."""
        if not (match := self._regex.fullmatch(name)):
            return None
        found = match.groupdict()
        place = int(found.get("rank", 0)), int(found.get("number", 0))
        return place if name == self.shard(*place) else None

    def consecutive(self, rank: int, present: Container[str]) -> list[str]:
        """A rank's shards from number 0 up to the first gap. What lies beyond is not known to be a shard."""
        names = (self.shard(rank, number) for number in (count() if self.numbered else [0]))
        return list(takewhile(present.__contains__, names))

    def progress(self, rank: int) -> str:
        return f"{self._stem}.{rank}{UNFINISHED}"

    def rank_of(self, name: str) -> int | None:
        """Whose progress a file holds, if anyone's."""
        match = re.fullmatch(rf"{re.escape(self._stem)}\.([0-9]+){re.escape(UNFINISHED)}", name)
        return int(match[1]) if match else None

    def is_temporary(self, name: str) -> bool:
        """Whether a file is a hidden shard, or a shard or record that is not yet complete."""
        if not (match := _HIDDEN.fullmatch(name)) or match[2] != "new":
            return False
        return self.is_shard(match[1]) or match[1].startswith(self._stem) or self.is_temporary(match[1])

    def unrecorded(self, name: str) -> str | None:
        """The shard that a hidden file was to become, if a version that kept no records left it."""
        match = _HIDDEN.fullmatch(name)
        return match[1] if match and match[2] == "part" and self.is_shard(match[1]) else None


def hidden(name: str, run: str) -> str:
    """Where a file waits until it may be seen. Listings leave such names out."""
    return f".{name}.{run}.new"


def _expression(part: str) -> str:
    if RANK.fullmatch(part):
        return "(?P<rank>[0-9]+)"
    return "(?P<number>[0-9]+)" if NUMBER.fullmatch(part) else re.escape(part)
