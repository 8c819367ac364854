"""What each way of shuffling costs in bytes, and what a model learns from it when the data is sorted."""

import statistics
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import asyncdata as ad
from benchmarks.chart import Bar, chart
from benchmarks.server import serving

CLASSES, PER_CLASS, SHARDS, SAMPLE_BYTES = 1000, 100, 100, 100_000
FEATURES, NOISE = 32, 1.0
WINDOW, BATCH, LEARNING_RATE = 5000, 256, 0.3
SEEDS = 3
URLS = "s3://sorted/train-*.tar"
CHART = Path(__file__).parents[1] / "docs/shuffling.svg"


class Outcome(NamedTuple):
    accuracy: float
    classes: float
    read: float


def accuracy(scale: float) -> Iterator[str]:
    """At full scale, it also draws the chart of the docs."""
    rng, per_class = np.random.default_rng(0), max(2, round(PER_CLASS * scale))
    centres = rng.standard_normal((CLASSES, FEATURES), np.float32)
    train, test = _points(centres, per_class, rng), _points(centres, 20, rng)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as index:
        size = _write(Path(folder), CLASSES * per_class)
        with serving(Path(folder)) as meter:
            len(records := ad.Records(URLS, index=index))  # The scan is not part of an epoch.
            ways = {
                ("Window", "shuffle_files=True"): ad.read(URLS, shuffle_files=True) | ad.shuffle(WINDOW),
                ("Blocks", "shuffle=True"): ad.read(URLS, shuffle=True) | ad.shuffle(WINDOW),
                ("Full", "Records"): ad.items(records, shuffle=True),
            }
            bars = []
            for (name, option), pipeline in ways.items():
                runs = []
                for seed in range(SEEDS):
                    before = meter.settle()
                    with ad.Loader(pipeline | ad.map(_number) | ad.batch(BATCH), seed=seed) as loader:
                        batches = list(loader)
                    classes = statistics.mean(len({n // per_class for n in batch}) for batch in batches[:-1])
                    runs.append(
                        Outcome(_trained(batches, train, test), classes, (meter.settle() - before) / size)
                    )
                mean, scores = Outcome(*np.mean(runs, axis=0)), [run.accuracy for run in runs]
                bars.append(
                    Bar(name, f"{option}, {mean.read:.2f}x the bytes", mean.accuracy, f"{mean.accuracy:.1%}")
                )
                yield (
                    f"{name}: accuracy {mean.accuracy:.1%} ({min(scores):.1%} to {max(scores):.1%}), "
                    f"{mean.classes:.0f} classes in a batch, {mean.read:.2f} times the bytes"
                )
    if scale == 1:
        title = "Accuracy on held-out samples, after one epoch on sorted shards"
        CHART.write_text(chart(title, bars, bars[-1].value, "a full shuffle"))


def _points(
    centres: np.ndarray, per_class: int, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Features and labels, sorted by class."""
    labels = np.repeat(np.arange(CLASSES), per_class)
    features = centres[labels] + NOISE * rng.standard_normal((len(labels), FEATURES), np.float32)
    return torch.from_numpy(features), torch.from_numpy(labels)


def _write(folder: Path, count: int) -> int:
    """Shards whose samples are known by their keys. Their content is holes, which take no room on disk."""
    for shard, numbers in enumerate(np.array_split(np.arange(count), SHARDS)):
        with (folder / f"train-{shard:03}.tar").open("wb") as file:
            for number in numbers:
                member = tarfile.TarInfo(f"{number:06}.bin")
                member.size = SAMPLE_BYTES
                file.write(member.tobuf())
                file.seek(SAMPLE_BYTES + -SAMPLE_BYTES % tarfile.BLOCKSIZE, 1)
            file.write(bytes(2 * tarfile.BLOCKSIZE))
    return sum(path.stat().st_size for path in folder.iterdir())


def _number(sample: dict) -> int:
    return int(sample["__key__"])


def _trained(
    batches: list[list[int]], train: tuple[torch.Tensor, ...], test: tuple[torch.Tensor, ...]
) -> float:
    """The accuracy of a network with one hidden layer, which begins with the same weights each time."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES)
    )
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(train[0][batch]), train[1][batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return float((model(test[0]).argmax(1) == test[1]).float().mean())
