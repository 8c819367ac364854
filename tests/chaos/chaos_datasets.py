"""The corpus's published data sets, token files, tables and media, and the ids in each."""

import io
import json
import struct
import tempfile
import wave
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import chaos_corpus
import mds_shards
import numpy as np
import servers
from chaos_corpus import WRITERS, Shard
from chaos_reference import sound_copy

from asyncdata.cli import main

PARTS = [range(5), range(5, 7), range(7, 14)]
IDS = range(14)
"""What each data set has, in those three files. Each also has a file that must be left out."""
STRAY = [99]
MANIFESTS = [0, 5, 8]
"""The folders that have one."""
TOKENS, VIDEOS = 41, 4


@cache
def watched():
    """No job comes to the end of the last file, where it would wait."""
    parts = [range(3), range(3, 4), range(4, 13), range(13, 22), range(22, 600)]
    written = [(ids, *WRITERS["txt"](ids)) for ids in map(list, parts)]
    return [Shard(f"watched/{8 + n}.txt", data, ids, starts) for n, (ids, data, starts) in enumerate(written)]


@cache
def picture(id):
    """Its first pixel is the id."""
    import PIL.Image

    pixels = (np.arange(12 * 16 * 3).reshape(12, 16, 3) * 7 + id) % 256
    PIL.Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@cache
def sound(id):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 1000, 0, "NONE", ""))
        writer.writeframes(np.arange(100 * id, 100 * id + 90, dtype="<i2").tobytes())
    return file.getvalue()


@cache
def video(id):
    """Its frames show their numbers, from 100 times the id."""
    from media import videos

    return videos.make(count=12, gop=4, draw=lambda n: videos.picture(100 * id + n))


def _hub(put):
    card = "---\nconfigs:\n- config_name: en\n  data_files:\n  - split: train\n    path: en/*\n"
    put("hub/README.md", f"{card}  - split: test\n    path: held/*\n---\n".encode())
    for name, ids in [*((f"en/{n}", ids) for n, ids in enumerate(PARTS)), ("held/0", STRAY)]:
        put(f"hub/{name}.jsonl", WRITERS["jsonl"](ids)[0])


def _saved(put):
    names = [f"data-0000{n}-of-00003.arrow" for n in range(3)]
    for name, ids in zip([*names, "cache-0.arrow"], [*PARTS, STRAY], strict=True):
        put(f"saved/{name}", WRITERS["arrow"](ids)[0])
    put("saved/state.json", json.dumps({"_data_files": [{"filename": name} for name in names]}).encode())


def _delta(put):
    def add(name, ids):
        put(f"delta/{name}", data := WRITERS["parquet"](ids)[0])
        facts = {"size": len(data), "partitionValues": {}, "modificationTime": 0, "dataChange": True}
        return {"add": {"path": name, **facts}}

    schema = {"type": "struct", "fields": [{"name": "id", "type": "long", "nullable": True, "metadata": {}}]}
    table = {"id": "0", "format": {"provider": "parquet", "options": {}}, "schemaString": json.dumps(schema)}
    first = [
        {"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}},
        {"metaData": {**table, "partitionColumns": [], "configuration": {}}},
        add("old.parquet", STRAY),
    ]
    second = [add(f"{n}.parquet", ids) for n, ids in enumerate(PARTS)]
    second.append({"remove": {"path": "old.parquet", "dataChange": True}})
    for version, actions in enumerate([first, second]):
        put(f"delta/_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)).encode())


def _mds(put):
    entries = [mds_shards.put_shard(put, f"{n}.mds", ids, folder="mds/") for n, ids in enumerate(PARTS)]
    mds_shards.put_shard(put, "3.mds", STRAY, folder="mds/")
    mds_shards.put_index(put, entries, "mds/")


def _tokens(put):
    put("tokens/0.bin", np.arange(TOKENS, dtype="<u2").tobytes())
    for n, ids in enumerate(PARTS):  # Each document has two sequences of its id.
        lengths = np.array([length for id in ids for length in (1 + id % 3, 1)], "<i4")
        header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(ids) + 1)
        tables = np.array([*2 * (lengths.cumsum() - lengths), *range(0, len(lengths) + 1, 2)], "<i8")
        put(f"megatron/{n}.idx", header + lengths.tobytes() + tables.tobytes())
        put(f"megatron/{n}.bin", np.repeat(np.repeat(ids, 2), lengths).astype("<u2").tobytes())


def _media(put):
    for id in IDS:
        put(f"pictures/train/{'ab'[id >= 6]}/{id:02}.png", picture(id))
    put("pictures/val/b/99.png", picture(99))
    for id in range(VIDEOS):
        put(f"videos/{id}.mp4", video(id))


@cache
def _files():
    files = {}
    chaos_corpus.fill(files.__setitem__)
    for write in _hub, _saved, _delta, _mds, _tokens, _media:
        write(files.__setitem__)
    files |= {f"hive/part={n}/0.parquet": WRITERS["parquet"](ids)[0] for n, ids in enumerate(PARTS)}
    return files | {shard.name: shard.data for shard in watched()}


def fill(store):
    """The whole corpus, there and in the copy that unbroken runs read."""
    for each in store, servers.Folder(sound_copy()):
        for name, data in _files().items():
            each.put(name, data)
    options = json.dumps(store.options.get("storage_options", {}))
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        for folder in MANIFESTS:
            path = Path(scratch, f"{folder}.manifest")
            assert not main(["index", store.url(f"{folder}/"), f"--manifest={path}", f"--options={options}"])
            store.put(f"manifests/{path.name}", path.read_bytes())
