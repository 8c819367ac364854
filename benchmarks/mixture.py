"""Whether a language-model pipeline's state, memory or time to resume grows as its run goes on."""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

import asyncdata as ad
from benchmarks.finding import Finding, mib
from benchmarks.server import SPAWN

DOCUMENTS = {"large": 50_000, "medium": 10_000, "small": 500}
WEIGHTS = {"large": 6, "medium": 3, "small": 1}
SHARDS = 8
RESUMES = 9


@dataclass(frozen=True)
class _Job:
    folder: Path
    lanes: int
    buffer: int

    def loader(self) -> ad.Loader:
        sources = {name: ad.read(f"{self.folder}/{name}-*.jsonl", shuffle_files=True) for name in WEIGHTS}
        pipeline = (
            ad.mix(sources, WEIGHTS, until="forever")
            | ad.shuffle(self.buffer)
            | ad.tokenize(str.encode)
            | ad.pack(1024, eos=256)
            | ad.shuffle(self.buffer)
            | ad.batch(8)
        )
        return ad.Loader(pipeline, lanes=self.lanes, memory="64MiB")


class _Stretch(NamedTuple):
    """The peaks from the start of a run to some step, and states near that step with their next batches."""

    state: int
    memory: int
    saves: list[tuple[dict, bytes]]


def measure(scale: float) -> Iterator[Finding]:
    steps = max(4 * RESUMES, round(2000 * scale))
    span = f"{steps:,} steps", f"{10 * steps:,}"
    with tempfile.TemporaryDirectory() as name:
        _write(Path(name), scale)
        for lanes in (1, 4):
            job = _Job(Path(name), lanes, max(2, round(1000 * scale)))
            with ProcessPoolExecutor(1, SPAWN) as fresh:
                early, late = fresh.submit(_run, job, steps).result()
            _resume(job, *early.saves[0])  # Pays for the imports.
            turns = [
                [_resume(job, *save) for save in pair] for pair in zip(early.saves, late.saves, strict=True)
            ]
            first, last = map(statistics.median, zip(*turns, strict=True))
            yield Finding(
                f"A mixture's state, lanes={lanes}",
                f"at most {early.state // lanes:,} bytes a lane in {span[0]}, "
                f"{late.state // lanes:,} in {span[1]}",
                "under 16,000 bytes, and at most 1.25 times",
                late.state < 16_000 * lanes and late.state <= 1.25 * early.state,
            )
            yield Finding(
                f"A mixture's memory, lanes={lanes}",
                f"grew by {mib(early.memory)} in {span[0]}, {mib(late.memory)} in {span[1]}",
                "at most 1.25 times",
                late.memory <= 1.25 * early.memory,
            )
            yield Finding(
                f"A mixture's time to resume, lanes={lanes}",
                f"{1000 * first:,.0f} ms after {span[0]}, {1000 * last:,.0f} ms after {span[1]}",
                "at most 1.5 times",
                last <= 1.5 * first,
            )


def _run(job: _Job, steps: int) -> list[_Stretch]:
    """One unbroken run, as it stands after `steps` and after ten times as many."""
    import torch  # noqa: F401 - pack would import it, and that is no part of the growth.

    process = psutil.Process()
    start, stride = process.memory_info().rss, steps // (2 * RESUMES)
    stretches, size, memory = [], 0, 0
    with job.loader() as loader:
        batches, state = iter(loader), loader.state_dict()
        for end in (steps, 10 * steps):
            saves = []
            while loader.step < end:
                batch = next(batches)
                if end - loader.step in range(0, RESUMES * stride, stride):
                    saves.append((state, _tokens(batch)))
                state = loader.state_dict()
                size = max(size, len(state["asyncdata"].encode()))
                memory = max(memory, process.memory_info().rss - start)
            stretches.append(_Stretch(size, memory, saves))
    return stretches


def _resume(job: _Job, state: dict, expected: bytes) -> float:
    began = time.perf_counter()
    with job.loader() as loader:
        loader.load_state_dict(state)
        batches = iter(loader)
        batch = next(batches)
        seconds = time.perf_counter() - began
    if _tokens(batch) != expected:
        raise AssertionError("The resume began with the wrong batch.")
    return seconds


def _tokens(batch: list[dict]) -> bytes:
    return b"".join(block["input_ids"].numpy().tobytes() for block in batch)


def _write(folder: Path, scale: float) -> None:
    rng = random.Random(0)
    for name, documents in DOCUMENTS.items():
        for shard in range(SHARDS):
            with (folder / f"{name}-{shard}.jsonl").open("w") as file:
                for _ in range(max(1, round(documents * scale / SHARDS))):
                    print(json.dumps({"text": rng.randbytes(rng.randrange(50, 2000)).hex()}), file=file)
