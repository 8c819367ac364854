"""The size of a state, and the time that saving it takes."""

import statistics
import time
from collections.abc import Iterator

import asyncdata as ad
from benchmarks.finding import Finding
from benchmarks.workload import Images


def measure(images: Images) -> Iterator[Finding]:
    buffer = images.scaled(10_000)
    sizes, millis = [], []
    with ad.Loader(images.pipeline(buffer)) as loader:
        for _ in loader:
            began = time.perf_counter()
            state = loader.state_dict()
            millis.append(1000 * (time.perf_counter() - began))
            sizes.append(len(state["asyncdata"].encode()))
    median = statistics.median(millis)
    yield Finding(
        f"State size, shuffle({buffer})",
        f"at most {max(sizes):,} bytes over {len(sizes)} steps",
        "under 4,000 bytes",
        max(sizes) < 4000,
    )
    yield Finding(
        f"state_dict() time, shuffle({buffer})",
        f"median {median:.3f} ms, longest {max(millis):.3f} ms",
        "median under 1 ms",
        median < 1,
    )
