"""Whether memory stays flat within one long file."""

import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import asyncdata as ad
from benchmarks.finding import Finding, mib
from benchmarks.server import SPAWN

MEMORY = 64 << 20


def measure(scale: float) -> Iterator[Finding]:
    members, lines = max(5000, round(500_000 * scale)), max(5000, round(10 * MEMORY * scale / 1000))
    with tempfile.TemporaryDirectory() as folder:
        with (tar := Path(folder, "a.tar")).open("wb") as file:
            for n in range(members):
                header = tarfile.TarInfo(f"{n}.bin")
                header.size = 512
                file.write(header.tobuf(tarfile.USTAR_FORMAT) + bytes(512))
            file.write(bytes(1024))
        with (text := Path(folder, "a.jsonl")).open("w") as file:
            file.writelines(f'{{"text": "{n:0987}"}}\n' for n in range(lines))
        for name, path, count in [
            (f"a tar of {members:,} members", tar, members),
            ("one JSONL file", text, lines),
        ]:
            with ProcessPoolExecutor(1, SPAWN) as fresh:
                half, whole = fresh.submit(_peaks, path, count).result()
            yield Finding(
                f"Memory over {name}, {mib(path.stat().st_size)}, with memory={mib(MEMORY)}",
                f"grew by {mib(half)} in its first half, and {mib(whole)} in all",
                "at most 1.25 times",
                whole <= 1.25 * half,
            )


def _peaks(path: Path, count: int) -> tuple[int, int]:
    process = psutil.Process()
    start = process.memory_info().rss
    with ad.Loader(ad.read(path) | ad.batch(count // 500), memory=MEMORY) as loader:
        sizes = [process.memory_info().rss - start for _ in loader]
    return max(sizes[: len(sizes) // 2]), max(sizes)
