"""A file before and after its download."""

from dataclasses import dataclass

from asyncdata.errors import redact


@dataclass(slots=True, unsafe_hash=True, repr=False)  # Not frozen, which would triple the cost of making one.
class File:
    """A file as it was when it was listed.

    Attributes:
        url: Its URL, or its absolute path.
        name: Its path below the folder that the source's URLs have in common.
        size: Its length in bytes, if the store tells.
        version: The store's mark for these contents. Reading fails once the file has another.
    """

    url: str
    name: str = ""
    size: int | None = None
    version: str | None = None

    def __repr__(self) -> str:
        return f"File({redact(self.url)!r}, size={self.size})"


@dataclass(slots=True, unsafe_hash=True, repr=False)
class Blob:
    """The bytes of a file, and where they came from."""

    url: str
    data: bytes

    def __repr__(self) -> str:
        return f"Blob({redact(self.url)!r}, <{len(self.data):,} bytes>)"
