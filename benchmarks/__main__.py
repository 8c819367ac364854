"""Run the benchmarks and print their figures. README.md says what each measures."""

import argparse
from pkgutil import resolve_name

BENCHMARKS = {
    "decoding": "decoding:rate",
    "audio": "audio:rate",
    "video": "video:rate",
    "shuffled": "random_access:shuffled",
    "blocks": "blocks:blocks",
    "tables": "tables:tables",
    "mds": "mds:rates",
    "lookups": "random_access:lookups",
    "resize": "random_access:resize",
    "accuracy": "accuracy:accuracy",
    "seek": "random_access:seek",
    "large": "random_access:large",
    "small_source": "small_source:rates",
    "packing": "packing:whole",
    "cost": "steps:cost",
    "latency": "steps:latency",
    "lag": "lag:lag",
    "threads": "steps:threads",
    "slow_calls": "calls:slow_calls",
    "journal": "calls:journal",
    "boundary": "workers:boundary",
    "seeding": "workers:seeding",
    "exchange": "exchange:exchange",
    "state": "resuming:state",
    "resume": "resuming:resume",
    "memory": "memory:stalled",
    "open_files": "memory:open_files",
    "listing": "memory:listing",
    "manifest": "manifest:start",
}
"""Each takes the scale, and yields lines to print. It is imported when it runs, as some need extras."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="shrink the data, to try the benchmarks out")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    for name in options.names or BENCHMARKS:
        for line in resolve_name(f"benchmarks.{BENCHMARKS[name]}")(options.scale):
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
