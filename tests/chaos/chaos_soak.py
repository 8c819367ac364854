"""Nothing grows: over a long stream from a failing server, and over many loaders that are dropped."""

import json
import random
import re
import time
from collections import Counter
from functools import partial
from itertools import cycle, islice
from statistics import median

import psutil
import servers
from chaos_corpus import FAULTS, FOLDERS, read_source, records_source
from chaos_datasets import fill
from chaos_leaks import holdings, left_over
from chaos_onlooker import onlooker
from chaos_reference import flat
from chaos_sources import PUBLISHED, SOURCES, dataset_source, drawing_source, sampler_source, video_source
from chaos_stages import LATE, add_timed_batch
from model import Case, count_async

import asyncdata as ad

_STEP = 0.1
_LEAST_STEPS = 500
"""By then each source has ended a round."""
_SLACK = {"resident MiB": 12, "descriptors": 8, "threads": 6, "state bytes": 150}
"""What a reading may gain. Pools grow to their peak, and requests and open files come and go."""


_SOURCES = list(dict.fromkeys(SOURCES))
_STAGES = list(dict.fromkeys([*LATE, add_timed_batch]))
_BY_CHANCE = [sampler_source, drawing_source, video_source]
"""Their rounds have other samples each time."""
_ARRIVING, _PER_FILE = "arriving", 25


def _labelled(name):
    return ad.map(lambda item: (name, item))


def _sources(bucket):
    """By name, each source and what one round of it gives, where all rounds give the same."""
    rng, root, options = random.Random(0), bucket.url(), bucket.using("auto", stall_timeout=1)
    cases = {f"folder {n}": read_source(rng, root, options, n) for n in range(FOLDERS)}
    cases |= {f"dataset {name}": dataset_source(rng, root, options, name) for name in PUBLISHED}
    cases |= {make.__name__: make(rng, root, options) for make in _SOURCES}
    known = {name: flat(case.expected()) for name, case in cases.items()}
    known |= {make.__name__: [] for make in _BY_CHANCE}
    sources = {name: (case.pipeline, known[name]) for name, case in cases.items()}
    for add in _STAGES:
        sources[add.__name__] = add(rng, records_source(rng, root, options)).pipeline | ad.map(repr), []
    arriving = ad.read(bucket.url(f"{_ARRIVING}/"), watch=1, **options) | ad.map(int)
    return sources | {_ARRIVING: (arriving, [])}


def _pipeline(sources):
    phases = {300 * n: [2 + (n + i) % 2 for i in range(len(sources))] for n in range(20)}
    labelled = {name: source | _labelled(name) for name, (source, _) in sources.items()}
    return ad.mix(labelled, ad.Schedule(phases), until="forever") | ad.shuffle(50) | ad.batch(4, timeout=1)


def _reading(state):
    me = psutil.Process()
    return {
        "resident MiB": me.memory_info().rss / 2**20,
        "descriptors": me.num_fds(),
        "threads": me.num_threads(),
        "state bytes": len(re.sub(r"\d+", "0", state["asyncdata"])),  # Counters gain digits.
    }


def _is_flat(title, readings):
    """Compare the last quarter with the second. The first is the warm-up."""
    quarter, flat = len(readings) // 4, True
    print(f"{title}, by quarter:")
    for name, slack in _SLACK.items():
        medians = [median(each[name] for each in readings[n * quarter : (n + 1) * quarter]) for n in range(4)]
        holds = medians[3] <= medians[1] + slack
        print(f"  {name}: {', '.join(f'{value:,.0f}' for value in medians)}{'' if holds else '  GROWS'}")
        flat &= holds
    return flat


def stream(bucket, minutes):
    sources, looks = _sources(bucket), Counter()
    bucket.spoil(FAULTS)
    pipeline, readings, seen, end = _pipeline(sources), [], Counter(), time.monotonic() + 60 * minutes

    def arrive(files):
        """Stay ahead of the reader, which would otherwise wait for this very loop."""
        while files < 2 + seen[_ARRIVING] // _PER_FILE:
            ids = range(files * _PER_FILE, (files + 1) * _PER_FILE)
            bucket.put(f"{_ARRIVING}/{files}.txt", b"".join(b"%d\n" % id for id in ids))
            files += 1
        return files

    def look(before, state, after):
        looks[before <= json.loads(state["asyncdata"])["step"] <= after] += 1

    files = arrive(0)
    with (
        ad.Loader(pipeline, timeout=120, origins=True) as loader,
        onlooker(loader, lambda: loader.step, look, _STEP / 3),
    ):
        for batch in loader:
            state = loader.state_dict()
            assert len(loader.origins) == len(batch)
            seen.update(name for name, _ in batch)
            seen.update((name, id) for name, item in batch if name[:4] != "add_" for id in flat([item]))
            files = arrive(files)
            if loader.step % 20 == 0:
                readings.append(_reading(state))
                seen["faults"] += sum(bool(request["fault"]) for request in bucket.requests())
                seen["pruned"] += ad.prune_journal(pipeline, keep=[state])
            if time.monotonic() > end and loader.step >= _LEAST_STEPS:
                break
            time.sleep(_STEP)
    assert time.monotonic() > end, "The stream has ended."
    assert looks[True] and not looks[False], f"So many of another thread's states fit their call: {looks}"
    # Each round gives every sample once. The shuffle holds back those of up to three rounds.
    for name, (_, wanted) in sources.items():
        times = [seen[name, id] / copies for id, copies in Counter(wanted).items()] or [seen[name]]
        assert min(times) > max(0, max(times) - 5), f"The samples of {name} came so often: {times}"
    times = [seen[_ARRIVING, id] for id in range(files * _PER_FILE)]
    assert max(times) == 1 and all(times[: seen[_ARRIVING] - 8]), f"Arrivals came so often: {times}"
    title = f"{loader.step:,} steps from {len(sources)} sources, with {seen['faults']:,} faults"
    return _is_flat(f"{title}, {looks[True]:,} states from a thread and {seen['pruned']:,} pruned", readings)


def _live_source(rng, root, options):
    return Case(ad.stream(partial(count_async, 12), live=True), lambda _: list(range(12)))


def churn(bucket, loaders):
    options, readings = bucket.using("auto", stall_timeout=1), []
    bucket.spoil(FAULTS)
    before = holdings(True)
    for number, make, add in zip(range(loaders), cycle([*_SOURCES, _live_source]), cycle(_STAGES)):
        rng = random.Random(number)
        case = add(rng, make(rng, bucket.url(), options))
        wanted = case.expected(number)
        loader = ad.Loader(
            case.pipeline, seed=number, workers=int(number % 50 == 49), prefetch=number % 3, timeout=120
        )
        half = (len(wanted) + 1) // 2
        assert list(islice(loader, half)) == wanted[:half], f"Loader {number}: {case}"
        state = loader.state_dict()
        del loader, case
        readings.append(_reading(state))
        bucket.requests()
    assert not (extra := left_over(before, True)), f"Left over: {extra}"
    return _is_flat(f"{loaders:,} loaders", readings)


def soak(minutes, loaders):
    with servers.serve("s3") as server, servers.serve("proxy", server) as proxy:
        fill(bucket := servers.FaultyS3(server, proxy))
        return all([not minutes or stream(bucket, minutes), not loaders or churn(bucket, loaders)])
