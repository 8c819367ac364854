"""Recognising a file that is not what its name says."""

import re

GZIP = b"\x1f\x8b"

# Each codec's name, extension and first bytes. Only bzip2's could begin UTF-8 text, so more of them count.
_CODECS = (
    ("gzip", "gz", re.escape(GZIP)),
    ("zstd", "zst", rb"\x28\xb5\x2f\xfd"),
    ("xz", "xz", rb"\xfd7zX"),
    ("lz4", "lz4", rb"\x04\x22\x4d\x18"),
    ("bzip2", "bz2", rb"BZh[1-9]1AY&SY"),
)
MAGIC_BYTES = 10


def hidden_compression(head: bytes, format: str) -> str | None:
    """What to tell the user, if a file's first bytes, up to `MAGIC_BYTES`, show that it is compressed."""
    for codec, extension, magic in _CODECS:
        if re.match(magic, head):
            return (
                f"this is {codec} data. If the file's name does not end in .{extension},"
                f" pass format='{format}.{extension}'."
            )
    return None
