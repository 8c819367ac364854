"""The pipelines of `saved_states/compressed-tokens-1/`.

The release that saved them ran this file. Never change a case.
"""

import bz2
import json
import lzma
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np

import asyncdata as ad

SAVED = Path(__file__).with_name("saved_states") / "compressed-tokens-1" / "states.json"
NAMES = ["llmc.bin.gz", "llmc.bin.bz2", "llmc.bin.xz", "llmc.unnamed", "bare.bin.gz"]


def case(folder, name, **options):
    """`options` are those that the release did not need."""
    format = ad.Tokens("uint16", 100, **options)
    format = ad.formats.Gzipped(format) if name.endswith("unnamed") else format
    return ad.read(folder / name, format) | ad.map(lambda ids: int(ids[0])) | ad.take(12)


def write_file(folder, name):
    data = (np.arange(20_000) ** 2 % 50_021).astype("<u2").tobytes()
    if name.startswith("llmc"):
        data = struct.pack("<3i", 20240520, 1, len(data) // 2).ljust(1024, b"\0") + data
    # Stored gzip has the same bytes with every zlib.
    compress = {".bz2": bz2.compress, ".xz": lzma.compress}.get(Path(name).suffix)
    (folder / name).write_bytes(compress(data) if compress else zlib.compress(data, 0, 31))


if __name__ == "__main__":
    saved = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            write_file(Path(folder), name)
            with ad.Loader(case(Path(folder), name)) as loader:
                batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
                saved[name] = {"state": states[6], "rest": batches[7:], "end": loader.state_dict()}
    SAVED.parent.mkdir(exist_ok=True)
    SAVED.write_text(json.dumps(saved, separators=(",", ":")) + "\n")
