"""Run the benchmarks, print their figures, and exit with an error if a target is missed."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import (
    agreement,
    cost,
    decoding,
    flat,
    imports,
    latency,
    listing,
    memory,
    mixture,
    overlap,
    planning,
    resume,
    scaling,
    server,
    state,
    stragglers,
    threads,
    traffic,
    waiting,
    workers,
)
from benchmarks.finding import Finding
from benchmarks.workload import Images

SCALED = {
    "decoding": decoding.measure,
    "workers": workers.measure,
    "overlap": overlap.measure,
    "agreement": agreement.measure,
    "planning": planning.measure,
    "traffic": traffic.measure,
    "mixture": mixture.measure,
    "stragglers": stragglers.measure,
    "flat": flat.measure,
    "listing": listing.measure,
    "cost": cost.measure,
    "scaling": scaling.measure,
    "threads": threads.measure,
}
ON_IMAGES = ["state", "resume", "memory", "waiting", "latency"]
NAMES = ["import", *SCALED, *ON_IMAGES]


def findings(names: list[str], images: Images) -> Iterator[Finding]:
    if "import" in names:
        yield from imports.measure()
    for name, measure in SCALED.items():
        if name in names:
            yield from measure(images.scale)
    if not set(names) & set(ON_IMAGES):
        return
    with tempfile.TemporaryDirectory() as folder:
        images.write(Path(folder))
        with server.serving(Path(folder)) as meter:
            if "state" in names:
                yield from state.measure(images)
            if "resume" in names:
                yield from resume.measure(images, meter)
            if "waiting" in names:
                yield from waiting.measure(images)
            if "latency" in names:
                yield from latency.measure(images)
            if "memory" in names:
                yield from memory.measure(images, meter)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="shrink the data, to try the benchmarks out")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is called {min(unknown)}; choose from {', '.join(NAMES)}")
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    if options.scale < 1:
        print("The targets are set for --scale 1. On less data, the verdicts prove little.")
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch's store would ask a name server about 127.0.0.1.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    missed = False
    for finding in findings(options.names or NAMES, Images(options.scale)):
        print(finding, flush=True)
        missed |= not finding.holds
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
