"""Recognising a file that is not what its name says."""

# None of these can begin UTF-8 text.
_UNSUPPORTED = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz"}

GZIP = b"\x1f\x8b"


def hidden_compression(head: bytes, format: str) -> str | None:
    """What to tell the user, if a file's first four bytes show that it is compressed."""
    if head.startswith(GZIP):
        return f"this is gzip data. If the file's name does not end in .gz, pass format='{format}.gz'."
    if codec := _UNSUPPORTED.get(head[:4]):
        return f"this is {codec} data, which cannot be read. Decompress it, or use gzip."
    return None
