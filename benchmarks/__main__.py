"""Run the benchmarks, print their figures, and exit with an error if a target is missed."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import imports, memory, resume, server, state
from benchmarks.finding import Finding
from benchmarks.workload import Images

NAMES = ["import", "state", "resume", "memory"]


def findings(names: list[str], images: Images) -> Iterator[Finding]:
    if "import" in names:
        yield from imports.measure()
    if set(names) == {"import"}:
        return
    with tempfile.TemporaryDirectory() as folder:
        images.write(Path(folder))
        with server.serving(Path(folder)) as meter:
            if "state" in names:
                yield from state.measure(images)
            if "resume" in names:
                yield from resume.measure(images, meter)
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
    missed = False
    for finding in findings(options.names or NAMES, Images(options.scale)):
        print(finding, flush=True)
        missed |= not finding.holds
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
