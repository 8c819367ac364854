"""Compare asyncdata with its peers, and with the machine's limit, on nine workloads. Print a table."""

import argparse
import shutil
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.chart import Bar, chart
from benchmarks.compare.corpus import Corpus
from benchmarks.compare.trial import OURS, Trial
from benchmarks.compare.workloads import WORKLOADS
from benchmarks.server import serving

DATA = Path(__file__).resolve().parents[2] / ".nox/compare-data"


class Figure(NamedTuple):
    name: str
    rate: float


class Result(NamedTuple):
    """Rates are samples a second. `peer` and `limit` are None where they were left out."""

    workload: str
    rate: float
    peer: Figure | None
    limit: Figure | None

    @property
    def ratio(self) -> float:
        return self.rate / self.peer.rate


def contest(trial: Trial, rounds: int, peers: list[str], limits: list[str]) -> Result:
    """The contestants take turns. Only the fastest peer and the lowest limit go on after the first round."""
    rates: dict[str, list[float]] = {}

    def rate(name: str) -> float:
        return median(rates[name])

    for _ in range(rounds):
        for name in [OURS, *peers, *limits]:
            run = trial.run(name)
            rates.setdefault(name, []).append(run.rate)
            figures = f"{run.samples:9,} in {run.seconds:5.2f} s {run.rate:11,.0f}/s"
            print(f"{trial.workload:9}{name:32}{figures}", file=sys.stderr)
        peers, limits = sorted(peers, key=rate)[-1:], sorted(limits, key=rate)[:1]
    peer, limit = (Figure(names[0], rate(names[0])) if names else None for names in (peers, limits))
    return Result(trial.workload, rate(OURS), peer, limit)


def table(results: list[Result]) -> str:
    rows = [
        ["Workload", "asyncdata, /s", "Fastest peer", "Peer, /s", "Ratio", "Limit", "Limit, /s", "Share"],
        ["---", "--:", "---", "--:", "--:", "---", "--:", "--:"],
    ]
    for result in results:
        workload, rate, peer, limit = result
        rival = [peer.name, f"{peer.rate:,.0f}", f"{result.ratio:.2f}x"] if peer else [""] * 3
        ceiling = [limit.name, f"{limit.rate:,.0f}", f"{rate / limit.rate:.0%}"] if limit else [""] * 3
        rows.append([workload, f"{rate:,.0f}", *rival, *ceiling])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def ratios(results: list[Result]) -> str:
    bars = [Bar(each.workload, each.peer.name, each.ratio, f"{each.ratio:.1f}x") for each in results]
    return chart("Samples a second, as a multiple of the fastest peer's", bars, 1, "the peer")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    add("--data", type=Path, default=DATA, help="where the corpus is kept (default: .nox/compare-data)")
    add("--scale", type=float, default=1, help="the size of the corpus (default: 1, about 3 GB)")
    add("--rounds", type=int, default=3, help="of how many runs a rate is the median (default: 3)")
    add("--seconds", type=float, default=6, help="after how long a run is cut short (default: 6)")
    add("--engine", choices=["auto", "fsspec"], default="auto", help="asyncdata's S3 client")
    add("--no-peers", action="store_true", help="leave out the peers")
    add("--no-limits", action="store_true", help="leave out the limits")
    add("--chart", type=Path, metavar="PATH", help="also draw the ratios in an SVG file")
    options = parser.parse_args()
    if unknown := sorted(set(options.workloads) - set(WORKLOADS)):
        parser.error(f"no such workload: {', '.join(unknown)}")
    if min(options.rounds, options.seconds) <= 0 or options.scale < 0.001:
        parser.error("--rounds and --seconds must be positive, and --scale at least 0.001")
    if options.chart and options.no_peers:
        parser.error("--chart needs the peers")
    if not options.no_peers and not shutil.which("curl"):
        parser.error("WebDataset needs curl on PATH")
    if "tls" in (options.workloads or WORKLOADS) and not shutil.which("openssl"):
        parser.error("tls needs openssl on PATH")
    return options


def main() -> None:
    options = parse()
    names = options.workloads or list(WORKLOADS)
    corpus = Corpus(options.data.resolve(), options.scale)
    data = sorted({WORKLOADS[name].data for name in names} - {None})
    for name in data:
        corpus.write(name)
    if "tokens" in names:
        corpus.download_tokenizer()
    results = []
    for name in names:
        with serving(corpus.folder, WORKLOADS[name].tls):
            peers = [] if options.no_peers else list(WORKLOADS[name].peers)
            limits = [] if options.no_limits else list(WORKLOADS[name].limits)
            trial = Trial(corpus, name, options.engine, options.seconds)
            results.append(contest(trial, options.rounds, peers, limits))
    print(table(results))
    if options.chart:
        options.chart.write_text(ratios(results))


if __name__ == "__main__":
    main()
