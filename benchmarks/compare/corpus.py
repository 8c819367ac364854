"""The data of the comparison: seeded, written once, and the same for every contestant."""

import gzip
import io
import json
import random
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.shards import write_tar

BUCKET = "compare"


class _Shape(NamedTuple):
    files: int
    samples_each: int
    suffix: str


_SHAPES = {
    "loose": _Shape(20_000, 1, "bin"),
    "small": _Shape(16, 10_000, "tar"),
    "images": _Shape(24, 1000, "tar"),
    "jsonl": _Shape(16, 25_000, "jsonl.gz"),
    "parquet": _Shape(16, 25_000, "parquet"),
}


@dataclass(frozen=True)
class Corpus:
    """Five data sets, of about 3 GB in all. `scale` shrinks each shard, and the number of loose objects."""

    data: Path
    scale: float

    @property
    def home(self) -> Path:
        return self.data / f"scale-{self.scale:g}"

    @property
    def folder(self) -> Path:
        """What the bucket holds."""
        return self.home / "bucket"

    @property
    def tokenizer(self) -> Path:
        return self.data / "gpt2.json"

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def samples_each(self, name: str) -> int:
        return self.scaled(_SHAPES[name].samples_each)

    def keys(self, name: str) -> list[str]:
        files, samples_each, suffix = _SHAPES[name]
        count = self.scaled(files) if samples_each == 1 else files
        return [f"{name}/{number:05}.{suffix}" for number in range(count)]

    def urls(self, name: str) -> list[str]:
        return [f"s3://{BUCKET}/{key}" for key in self.keys(name)]

    def paths(self, name: str) -> list[Path]:
        return [self.folder / key for key in self.keys(name)]

    def write(self, name: str) -> None:
        """Write a data set, unless it is there. It appears whole or not at all."""
        if (self.folder / name).exists():
            return
        draft = self.home / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        self.folder.mkdir(exist_ok=True)
        make, each = _MAKERS[name](random.Random(0)), self.samples_each(name)
        for number, path in enumerate(self.paths(name)):
            make(draft / path.name, range(number * each, (number + 1) * each))
        draft.rename(self.folder / name)

    def download_tokenizer(self) -> None:
        if not self.tokenizer.exists():
            from huggingface_hub import hf_hub_download

            self.data.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(hf_hub_download("openai-community/gpt2", "tokenizer.json"), self.tokenizer)


_Maker = Callable[[Path, range], object]
"""Writes a file with the samples of these numbers."""


def _loose(rng: random.Random) -> _Maker:
    return lambda path, numbers: path.write_bytes(rng.randbytes(16 * 1024))


def _small(rng: random.Random) -> _Maker:
    return lambda path, numbers: write_tar(path, "bin", (rng.randbytes(700) for _ in numbers), numbers.start)


def _images(rng: random.Random) -> _Maker:
    pictures = [_picture(rng) for _ in range(64)]
    return lambda path, numbers: write_tar(
        path, "jpg", (rng.choice(pictures) for _ in numbers), numbers.start
    )


def _jsonl(rng: random.Random) -> _Maker:
    rows = _rows(rng)

    def make(path: Path, numbers: range) -> None:
        lines = "".join(f"{json.dumps(row)}\n" for row in rows(numbers))
        path.write_bytes(gzip.compress(lines.encode(), compresslevel=4, mtime=0))

    return make


def _parquet(rng: random.Random) -> _Maker:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = _rows(rng)

    def make(path: Path, numbers: range) -> None:
        pq.write_table(pa.Table.from_pylist(rows(numbers)), path, row_group_size=5000)

    return make


_MAKERS = {"loose": _loose, "small": _small, "images": _images, "jsonl": _jsonl, "parquet": _parquet}


def _picture(rng: random.Random) -> bytes:
    """500 by 375 pixels of soft colour with grain, which take as many bytes as a photo does."""
    from PIL import Image

    def noise(width: int, height: int) -> Image.Image:
        return Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))

    file = io.BytesIO()
    colour = noise(32, 24).resize((500, 375), Image.Resampling.BICUBIC)
    Image.blend(colour, noise(500, 375), 0.12).save(file, "JPEG", quality=92)
    return file.getvalue()


def _rows(rng: random.Random) -> Callable[[range], list[dict[str, Any]]]:
    """Texts of 100 to 1,900 characters, cut from the source of Python's standard library."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = "\n".join(module.read_text("utf-8", "replace") for module in modules)

    def excerpt() -> str:
        length = rng.randint(100, 1900)
        start = rng.randrange(len(source) - length)
        return source[start : start + length]

    return lambda numbers: [{"id": number, "text": excerpt()} for number in numbers]
