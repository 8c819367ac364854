"""Nothing grows: over a long stream from a failing server, and over many loaders that are dropped."""

import time
from collections import Counter
from itertools import islice
from statistics import median

import psutil
import servers
from chaos_corpus import FAULTS, FOLDERS, LOOSE, fill, identify, shards
from chaos_leaks import holdings, left_over

import asyncdata as ad

_STEP = 0.1
_SLACK = {"resident MiB": 12, "descriptors": 8, "threads": 6, "state bytes": 150}
"""What a reading may gain. Pools grow to their peak, requests come and go, and counters gain digits."""


def _labelled(name):
    return ad.map(lambda record: (name, identify(record)))


def _pipeline(bucket, until):
    options = bucket.using("auto", stall_timeout=1)
    sources = [
        ad.read(bucket.url(f"{folder}/"), shuffle_files=True, **options) | _labelled(folder)
        for folder in range(FOLDERS)
    ]
    loose = (
        ad.files(bucket.url("loose/"), shuffle=True, **options) | ad.fetch() | ad.map(lambda blob: blob.data)
    )
    return ad.mix([*sources, loose | _labelled("loose")], until=until) | ad.shuffle(50) | ad.batch(4)


def _reading(state):
    me = psutil.Process()
    return {
        "resident MiB": me.memory_info().rss / 2**20,
        "descriptors": me.num_fds(),
        "threads": me.num_threads(),
        "state bytes": len(state["asyncdata"]),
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
    readings, seen, end = [], Counter(), time.monotonic() + 60 * minutes
    with ad.Loader(_pipeline(bucket, "forever"), timeout=120) as loader:
        for batch in loader:
            state = loader.state_dict()
            seen.update(batch)
            if loader.step % 20 == 0:
                readings.append(_reading(state))
                seen["faults"] += sum(bool(request["fault"]) for request in bucket.requests())
            if time.monotonic() > end and len(readings) >= 4:
                break
            time.sleep(_STEP)
    assert time.monotonic() > end, "The stream has ended."
    # Each round gives every sample once. The shuffle holds back those of up to three rounds.
    ids = {folder: [id for shard in shards(folder) for id in shard.ids] for folder in range(FOLDERS)}
    for name, wanted in {**ids, "loose": range(LOOSE)}.items():
        times = [seen[name, id] for id in wanted]
        assert min(times) > max(0, max(times) - 5), f"The samples of {name} came so often: {times}"
    return _is_flat(f"{loader.step:,} steps with {seen['faults']:,} faults", readings)


def churn(bucket, loaders):
    options, readings = bucket.using("auto", stall_timeout=1), []
    before = holdings(True)
    for number in range(loaders):
        folder = number % FOLDERS
        pipeline = (
            ad.read(bucket.url(f"{folder}/"), shuffle_files=True, **options)
            | ad.shuffle(2)
            | ad.map(identify)
        )
        loader = ad.Loader(pipeline, workers=int(number % 50 == 49), timeout=120)
        half = sum(len(shard.ids) for shard in shards(folder)) // 2
        assert len(set(islice(loader, half))) == half
        state = loader.state_dict()
        del loader
        readings.append(_reading(state))
        bucket.requests()
    assert not (extra := left_over(before, True)), f"Left over: {extra}"
    return _is_flat(f"{loaders:,} loaders", readings)


def soak(minutes, loaders):
    with servers.serve("s3") as server, servers.serve("proxy", server) as proxy:
        fill(bucket := servers.FaultyS3(server, proxy))
        bucket.spoil(FAULTS)
        return all([not minutes or stream(bucket, minutes), not loaders or churn(bucket, loaders)])
