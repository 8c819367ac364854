"""What the shards of one `write` are called."""

import os
import re
from typing import Any

from asyncdata.errors import brief
from asyncdata.storage.file import absolute, folder_of, origin_of

_NUMBER = re.compile(r"\{0?(?::(0\d{1,2})?d?)?\}")
_HIDDEN = re.compile(r"\.(.+)\.[0-9a-f]{16}\.part")


class Names:
    """A URL whose last part may have a place for the shard's number."""

    def __init__(self, url: Any) -> None:
        text = os.fspath(url) if isinstance(url, os.PathLike) else url
        if not isinstance(text, str):
            raise TypeError(f"write's url must be a path or a URL, not {brief(url)}.")
        self.last = text.rpartition("/")[2]
        if not self.last or "\0" in text or text == origin_of(text):
            raise ValueError(f"write's url must end in a name such as 'out-{{:05}}.tar', not {brief(text)}.")
        if re.search(r"[{}]", folder_of(text) + _NUMBER.sub("", self.last, 1)) or re.search(
            r"%(0\d+)?d\b", self.last
        ):
            raise ValueError(
                "write's url takes the shard's number once, in its last part, as in 'out-{:05}.tar'. "
                f"It is {brief(text)}."
            )
        self.folder = absolute(folder_of(text) or ".").removesuffix("/") + "/"
        self.numbered = _NUMBER.search(self.last) is not None
        self._pattern = re.compile("[0-9]+".join(map(re.escape, _NUMBER.split(self.last)[::2])))
        self._run = os.urandom(8).hex()

    def shard(self, number: int) -> str:
        return self.last.format(number)

    def hidden(self, name: str) -> str:
        """Where a shard waits until it may be seen. Listings leave such names out."""
        return f".{name}.{self._run}.part"

    def is_shard(self, name: str) -> bool:
        return self._pattern.fullmatch(name) is not None

    def is_leftover(self, name: str) -> bool:
        match = _HIDDEN.fullmatch(name)
        return match is not None and (self.is_shard(match[1]) or self.is_leftover(match[1]))
