"""The pipelines of `saved_states/token-files-1/`, whose headers or separators are now treated differently.

The release that saved them ran this file. Never change a case.
"""

import json
import struct
import tempfile
from pathlib import Path

import numpy as np
from token_cases import labels, llama_like

import asyncdata as ad

SAVED = Path(__file__).with_name("saved_states") / "token-files-1" / "states.json"
CODES = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def write_llmc(path, ids, magic=20240520, version=1, count=None):
    header = struct.pack("<3i", magic, version, len(ids) if count is None else count).ljust(1024, b"\0")
    path.write_bytes(header + np.array(ids, "<u4" if magic == 20240801 else "<u2").tobytes())
    return path


def write_megatron(path, documents, dtype="uint16"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(each) for each in sequences], "<i4")
    starts = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)])
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, CODES[dtype], len(sequences), len(bounds))
    tables = lengths.tobytes() + starts.astype("<i8").tobytes() + bounds.astype("<i8").tobytes()
    path.with_suffix(".idx").write_bytes(header + tables)
    path.write_bytes(np.array([token for each in sequences for token in each], dtype).tobytes())
    return path


def write_files(folder):
    (folder / "megatron").mkdir()
    write_llmc(folder / "llmc.bin", range(1000, 2000))
    for n in range(2):
        documents = [[range(at, at + 50)] for at in range(1000 * n, 1000 * n + 500, 50)]
        write_megatron(folder / f"megatron/part{n}.bin", documents)


def cases(folder, tokens=(), pack=()):
    """`tokens` and `pack` are options that the release did not need."""

    def windows(name):
        return ad.read(folder / name, ad.Tokens("uint16", 100, **dict(tokens)))

    listed = ad.map(np.ndarray.tolist)
    texts = ad.items([f"w{n} w{n + 1} w{n + 2}" for n in range(10, 50, 4)]) | ad.tokenize(llama_like())
    ended = ad.items([[n, n + 1, 2] for n in range(10, 50, 3)])
    return {
        "llmc": windows("llmc.bin") | ad.shuffle(3) | listed,
        "megatron": windows("megatron") | ad.shuffle(3) | listed,
        "bins": windows("megatron/*.bin") | ad.shuffle(3) | listed,
        "no-eos": texts | ad.pack(5, **dict(pack)) | ad.map(labels) | ad.shuffle(3),
        "ended": ended | ad.pack(5, eos=2) | ad.map(labels),
        "ended-shuffled": ended | ad.pack(5, eos=2) | ad.map(labels) | ad.shuffle(3),
        "packed": windows("megatron/*.bin") | ad.pack(150, eos=2) | ad.map(labels),
        "packed-shuffled": windows("megatron/*.bin") | ad.pack(150, eos=2) | ad.map(labels) | ad.shuffle(3),
    }


def later_cases(folder):
    """Those of `saved_states/token-files-2/`."""
    listed = ad.map(np.ndarray.tolist)
    return {
        "documents": ad.read(folder / "megatron", shuffle=True, block_size=300) | listed,
        "overlap": ad.read(folder / "llmc.bin", ad.Tokens(length=101, overlap=1)) | listed,
    }


if __name__ == "__main__":
    saved = {}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for name, pipeline in cases(Path(folder)).items():
            with ad.Loader(pipeline) as loader:
                batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
                saved[name] = {"state": states[2], "rest": batches[3:], "end": loader.state_dict()}
    SAVED.parent.mkdir(exist_ok=True)
    SAVED.write_text(json.dumps(saved, separators=(",", ":")) + "\n")
