"""What it costs to save a state, and to resume from it."""

import statistics
import time
from collections.abc import Iterator

import asyncdata as ad
from benchmarks.server import Meter
from benchmarks.shards import Images

RUNS = 3


def state(scale: float) -> Iterator[str]:
    """The size of a state and the time that saving it takes, while the loader is reading ahead."""
    images, sizes, millis = Images(scale), [], []
    with images.serving(), ad.Loader(images.pipeline(10_000)) as loader:
        for _ in loader:
            began = time.perf_counter()
            saved = loader.state_dict()
            millis.append(1000 * (time.perf_counter() - began))
            sizes.append(len(saved["asyncdata"].encode()))
    yield f"at most {max(sizes):,} bytes, in a median of {statistics.median(millis):.2f} ms"


def resume(scale: float) -> Iterator[str]:
    """The bytes that a resume fetches before its first batch, early and late in an epoch."""
    images = Images(scale)
    with images.serving() as meter:
        for buffer in (1000, 10_000):
            pipeline, states, batches = images.pipeline(buffer), [], []
            with ad.Loader(pipeline) as loader:
                for batch in loader:
                    states.append(loader.state_dict())
                    batches.append(_keys(batch))
            for share in (0.1, 0.9):
                done = round(share * images.steps)
                runs = [_fetched(pipeline, states[done - 1], batches[done], meter) for _ in range(RUNS)]
                mib = statistics.median(runs) / 2**20
                yield f"shuffle({images.scaled(buffer)}), at {share:.0%} of the epoch: {mib:,.0f} MiB"


def _fetched(pipeline: ad.Pipeline, saved: dict, expected: list[str], meter: Meter) -> int:
    before = meter.settle()
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(saved)
        batches = iter(loader)
        batch = next(batches)
        fetched = meter.sent - before
    if _keys(batch) != expected:
        raise AssertionError("The resume began with the wrong batch.")
    return fetched


def _keys(batch: list[dict]) -> list[str]:
    return [sample["__key__"] for sample in batch]
