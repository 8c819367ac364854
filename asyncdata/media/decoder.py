"""What `decode` knows of media: the kinds of files, and what their decoders have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, ClassVar

from numpy.typing import NDArray

from asyncdata.errors import FormatError, brief
from asyncdata.media.pillow import is_image
from asyncdata.storage import Blob, File

Draw = Callable[[], float]
"""Gives uniform numbers in [0, 1)."""

_EXTENSIONS = {
    "image": "jpg jpeg jfif png webp avif bmp gif tif tiff ppm pgm pbm",
    # With some that `Audio` cannot read, so that it says so and they do not just stay bytes.
    "audio": "wav wave flac mp3 ogg oga opus m4a aac wma aif aiff",
    "video": "mp4 m4v mov mkv webm avi 3gp ts mts m2ts mpg mpeg ogv flv wmv",
}
KINDS = {extension: kind for kind, names in _EXTENSIONS.items() for extension in names.split()}
"""The key of `decode` that stands for each extension."""

_MAGIC = re.compile(
    rb"""
      (?P<audio> R(?:IFF|F64) .{4} WAVE | fLaC | OggS | ID3[\x02-\x04] | \xff[\xe2-\xfd] | .{4} ftypM4A )
    | (?P<video> .{4} ftyp (?!hei|hev|m[is]f1) | \x1a\x45\xdf\xa3 | RIFF .{4} AVI )
    """,
    re.VERBOSE | re.DOTALL,
)


def kind_of(data: bytes) -> str | None:
    """By its first bytes, for a file without a name."""
    if is_image(data):
        return "image"
    magic = _MAGIC.match(data)
    return magic.lastgroup if magic else None


class MediaDecoder(ABC):
    """A frozen dataclass that `decode` calls in several threads unasked, and whose errors name the field."""

    _reads_ranges: ClassVar[bool] = False
    """Whether `decode` also takes an open file, of which it reads only parts."""

    @property
    @abstractmethod
    def random(self) -> bool:
        """Whether decoding needs random numbers."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of every result, if they are all uint8 arrays of one shape."""
        return None

    @abstractmethod
    def decode(self, data: bytes, draw: Draw | None = None, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """The array of a whole file. `out` is its place in a batch, and is only given with a `shape`."""

    def __call__(self, data: bytes) -> NDArray[Any]:
        if isinstance(data, Blob | File | Mapping | list | str):
            raise TypeError(
                f"{self!r} takes a file's bytes, not a {type(data).__name__}. Give it to asyncdata.decode, "
                f"which finds the files in a sample: decode({type(self).__name__.lower()}={self!r})."
            )
        return self.decode(data)

    def __repr__(self) -> str:
        arguments = [
            f"{field.name}={value!r}" if field.kw_only else repr(value)
            for field in fields(self)  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _other_cell(self, cell: dict[str, Any], draw: Draw | None) -> Any:
        """What becomes of a cell of the Hub's that is not just a file's bytes and path."""
        if "bytes" in cell:  # A dict of a path alone need not stand for a file.
            raise FormatError(
                f"its cell has no bytes, only the path {brief(cell.get('path'))}. "
                "Fetch that file first, and decode its bytes"
            )
        return cell

    def _no_draw(self) -> Draw:
        """What stands in for a `draw` that was not given."""
        if self.random:
            raise ValueError(
                f"{self!r} needs random numbers. Give it to asyncdata.decode, "
                "or call its decode(data, draw) with a function such as random.random."
            )
        return float  # Never called.
