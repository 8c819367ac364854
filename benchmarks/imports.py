"""The time of `import asyncdata`, against that of `import torch`."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.finding import Finding

RUNS = 7


def measure() -> Iterator[Finding]:
    # In turns, so that both meet the same noise. The first turn only fills the caches.
    turns = [(_seconds("asyncdata"), _seconds("torch")) for _ in range(1 + RUNS)][1:]
    ours, torch = map(statistics.median, zip(*turns, strict=True))
    yield Finding(
        "Import time",
        f"asyncdata {1000 * ours:,.0f} ms, torch {1000 * torch:,.0f} ms: {ours / torch:.0%}",
        "under 20%",
        ours < torch / 5,
    )


def _seconds(module: str) -> float:
    code = f"from time import perf_counter as now; began = now(); import {module}; print(now() - began)"
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # Or one side might be compiled anew each time.
    return float(subprocess.check_output([sys.executable, "-c", code], env=env))
