"""Tries to break the loader, with random jobs that are checked against a model. A failing seed replays."""

import argparse
import faulthandler
import importlib
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(1, str(HERE.parent))

import environment  # noqa: E402

_HANG = 600


def run(kind, seeds, most_failures):
    counts, failed = Counter(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        importlib.import_module(f"chaos_{kind}").setting(Path(folder)) as check,
    ):
        for done, seed in enumerate(seeds, 1):
            faulthandler.dump_traceback_later(_HANG, exit=True)
            try:
                counts += check(seed)
            except Exception:
                traceback.print_exc()
                print(f"FAILED. Replay it with: python3 run.py chaos {kind} 1 --first {seed}", flush=True)
                failed.append(seed)
            if done % max(1, len(seeds) // 20) == 0 or done == len(seeds) or len(failed) >= most_failures:
                tally = ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))
                print(f"{done:,} {kind}, {len(failed)} failed: {tally}", flush=True)
            if len(failed) >= most_failures:
                break
    return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(dest="kind", required=True)
    for kind, count, text in [("cases", 10_000, "in this process"), ("rounds", 300, "with real processes")]:
        options = kinds.add_parser(kind, help=f"random jobs {text}")
        options.add_argument("count", type=int, nargs="?", default=count)
        options.add_argument("--first", type=int, default=0, help="the first seed")
        options.add_argument("--most-failures", type=int, default=10)
    options = kinds.add_parser("soak", help="check that nothing grows")
    options.add_argument("--minutes", type=float, default=30)
    options.add_argument("--loaders", type=int, default=1000)
    given = parser.parse_args()
    environment.isolate()
    paths = [str(HERE), str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(paths),
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        TORCH_CPP_LOG_LEVEL="ERROR",
    )
    os.environ["PYTHONSAFEPATH"] = "1"  # Or the ranks would import whichever asyncdata is in this folder.
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "asyncdata")
    if given.kind == "soak":
        return importlib.import_module("chaos_soak").soak(given.minutes, given.loaders)
    return run(given.kind, range(given.first, given.first + given.count), given.most_failures)


if __name__ == "__main__":
    sys.exit(not main())
