"""The pipelines of `saved_states/version-*/`, over the committed files of `saved_states/files/`.

Never change a case. Add one, and `python tests/loader/saved_cases.py` writes the states that are missing.
"""

import asyncio
import io
import json
import shutil
import sys
import tempfile
import wave
from functools import partial
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np

import asyncdata as ad

SAVED = Path(__file__).with_name("saved_states")
FILES = SAVED / "files"
STEPS = 10


class Counter:
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class OneFile(fsspec.AbstractFileSystem):
    """A store whose URL and version never change, as a cache entry's name depends on them."""

    protocol = "onefile"

    def __init__(self, data, **options):
        super().__init__()
        self._data = data

    def info(self, path, **options):
        return {"name": path, "type": "file", "size": len(self._data), "etag": "1"}

    def cat_file(self, path, start=None, end=None, **options):
        return self._data[start:end]


def through_cache(folder, data):
    fsspec.register_implementation("onefile", OneFile, clobber=True)
    transfer = ad.Transfer(cache_dir=folder)
    return list(ad.read("onefile://bucket/a.txt", storage_options={"data": data}, transfer=transfer))


def words(file):
    yield from file.read().decode().split()


def ramp(n):
    """A WAV whose samples count up from 100 times `n`."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 1000, 0, "NONE", ""))
        writer.writeframes(np.arange(100 * n, 100 * n + 20 + n, dtype="<i2").tobytes())
    return {"wav": file.getvalue()}


def overtaken():
    """While the state is recorded, the calls for 1 and 3 are late, so that it has gaps."""
    passed = asyncio.Event()

    async def call(n):
        if n in (1, 3) and __name__ == "__main__":
            await passed.wait()
        if n == 12:
            asyncio.get_running_loop().call_later(0.5, passed.set)
        return n

    return ad.items(range(STEPS + 6)) | ad.map(call, concurrency=4, ordered=False)


def cases(folder):
    """By name: a pipeline, and the options of its loader besides two lanes."""
    numbers, small = ad.items(range(1000), shuffle=True), ad.items(range(2000, 2007), shuffle=True)
    medium = ad.items(range(3000, 3016), shuffle=True)
    sounds = ad.items(range(40), shuffle=True) | ad.map(ramp)

    def read(extension, format=None):
        """Two lanes share the second of the three files."""
        return ad.read(folder / f"?.{extension}", format)

    def mix(until):
        sources = {"a": medium | ad.map(lambda n: [n] * (1 + n % 3)), "b": small | ad.map(lambda n: [n])}
        return ad.mix(sources, [6, 1] if until == "first_exhausted" else [1, 1], until=until, size=len)

    extensions = ["tar", "tgz", "zip", "jsonl", "txt", "json", "csv", "tsv"]
    extensions += ["parquet", "arrow", "arrows", "npy", "tfrecord"]
    extensions += [f"jsonl.{codec}" for codec in ("gz", "zst", "bz2", "xz", "lz4")]
    pipelines = {
        **{extension: read(extension) for extension in extensions},
        **{
            f"written-{extension}": ad.read(folder / f"written-*.{extension}")
            for extension in ("tar", "jsonl.gz", "parquet")
        },
        **{f"mix-{u}": mix(u) for u in ("each_once", "first_exhausted", "all_exhausted", "forever")},
        **{f"dataset-{c}": ad.dataset(folder / "published", config=c) for c in ("text", "field")},
        "tar-ungrouped": read("tar", ad.Tar(group=False)),
        "zip-ungrouped": read("zip", ad.Zip(group=False)),
        "zipped": ad.read(folder / "rows-?.zip", "jsonl"),
        "tfrecord-raw": read("tfrecord", ad.TFRecord(raw=True)),
        "tokens": read("bin", ad.Tokens("uint16", 3, tail="keep")),
        "mds": read("mds"),
        **{f"mds.{codec}": read(f"mds.{codec}") for codec in ("br", "snappy")},
        "dataset-mds": ad.dataset(folder / "mosaic"),
        # The table has had a commit since these two were saved.
        "dataset-delta": ad.dataset(folder / "delta", shuffle=True),
        "records-delta": ad.items(ad.Records(folder / "delta"), shuffle=True),
        "mds-blocks": ad.read(folder / "?.mds", shuffle=True, block_size=150),
        "parser": read("txt", ad.Parser(words)),
        "interleaved": ad.read([folder / "?.parquet", folder / "?.zip"], shuffle_files=True, interleave=2),
        "fetch": ad.files(folder / "?.jsonl*", shuffle=True) | ad.fetch() | ad.map(lambda b: len(b.data)),
        "dataset-classes": ad.dataset(folder / "classes", split="train", shuffle=True) | ad.repeat(8),
        "dataset-metadata": ad.dataset(folder / "captions", shuffle=True),
        "random_map": numbers | ad.random_map(lambda n, rng: [n, rng.bit_generator.random_raw()]),
        "audio-clip": sounds | ad.decode(audio=ad.Audio(1000, seconds=0.003)) | ad.shuffle(3),
        "bucket-seconds": numbers | ad.bucket(2.5, length=lambda n: n % 13 / 10, buffer=9),
        "cache": ad.items(range(7)) | ad.cache() | ad.repeat(9) | ad.shuffle(3) | ad.prefetch(2),
        "collate": numbers | ad.batch(3) | ad.collate(sum),
        "stream-stateful": ad.stream(Counter, split="deal", stateful=True) | ad.shuffle(2),
        "stream-self": ad.stream(lambda ctx: range(100 * ctx.lane, 100 * ctx.lane + 50), split="self"),
    }
    return {name: (pipeline, {}) for name, pipeline in pipelines.items()} | {
        "unordered": (overtaken(), {"lanes": 1}),
        "steps_per_epoch": (small | ad.shuffle(3), {"steps_per_epoch": STEPS + 7}),
        "merged": (read("jsonl") | ad.repeat() | ad.shuffle(3), {"lanes": 6}),
        "fillers": (ad.items(range(30)) | ad.filter(lambda n: n % 2 or n < 6), {"uneven": "repeat"}),
    }


def plain(value):
    """As JSON, without the folder's name."""
    match value:
        case dict():
            return {name: plain(part) for name, part in value.items() if name != "__url__"}
        case list():
            return [plain(part) for part in value]
        case ad.Blob():
            return plain(value.data)
        case bytes():
            return value.decode("latin-1")
    return value.tolist() if isinstance(value, np.ndarray) else value


def on_job(name, work):
    """What `work(make_loader)` gives on each rank of a case."""
    if name != "fillers":
        size = 3 if name == "merged" else 1
        return [work(partial(ad.Loader, rank=rank, world_size=size)) for rank in range(size)]
    sys.path.append(str(Path(__file__).parents[1] / "distributed"))
    from group_jobs import ThreadJob

    return ThreadJob().run(2, lambda member: work(member.loader))


def following(name, batches):
    batches = plain(list(islice(batches, 2 * STEPS)))
    return sorted(batches) if name == "unordered" else batches


def record(name, pipeline, options):
    def work(make_loader):
        with make_loader(pipeline, **{"seed": 7, "lanes": 2, **options}) as loader:
            loader.set_epoch(1)
            batches = iter(loader)
            for _ in range(STEPS):
                next(batches)
            return loader.state_dict(), following(name, batches)

    states, then = zip(*on_job(name, work), strict=True)
    return {"state": ad.merge_states(states), "then": then}


def resume(name, pipeline, options, state):
    def work(make_loader):
        with make_loader(pipeline, **options) as loader:
            loader.load_state_dict(state)
            return following(name, loader)

    return on_job(name, work)


def saved_paths():
    """By case. Each lies in the folder of the format version that it was saved with."""
    return {path.stem: path for path in SAVED.glob("version-*/*.json")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:  # Elsewhere, so that no checkout is the state's place.
        for name, case in cases(shutil.copytree(FILES, Path(scratch, "files"))).items():
            if name not in saved_paths():
                saved = record(name, *case)
                folder = SAVED / f"version-{json.loads(saved['state']['asyncdata'])['version']}"
                folder.mkdir(exist_ok=True)
                (folder / f"{name}.json").write_text(json.dumps(saved) + "\n")
