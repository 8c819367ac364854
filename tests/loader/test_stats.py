"""`loader.stats()`, timelines and notebooks."""

import asyncio
import json
import sys
import time

import pytest
import torch
from samples import jsonl_of

import asyncdata as ad
from asyncdata.loader.stats import _advice
from asyncdata.pipeline.pipeline import node_of

TICKS = []


def slow(item):
    time.sleep(0.03)
    TICKS.append(0.03)
    return item


def count_only_ticks(monkeypatch):
    """The loader's clock stands still but for `TICKS`, so a busy machine cannot shift the blame."""
    for name, module in list(sys.modules.items()):
        if name.startswith("asyncdata.") and "perf_counter" in vars(module):
            monkeypatch.setattr(module, "perf_counter", lambda: sum(TICKS))


def stats_after(pipeline, **options):
    with ad.Loader(pipeline, **options) as loader:
        list(loader)
    return loader.stats()


def test_records_are_not_told_to_raise_a_concurrency_that_they_lack(tmp_path):
    source, *_ = node_of(ad.items(ad.Records(tmp_path / "a.jsonl"))).operators()
    assert "Loader(memory=)" in _advice(source, 0)
    assert "concurrency" not in _advice(source, 0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.quick_cases(1)
def test_a_slow_map_is_blamed_and_counts_include_workers(tmp_path, monkeypatch, workers):
    if not workers:
        count_only_ticks(monkeypatch)
    (tmp_path / "a.jsonl").write_bytes(data := jsonl_of([*range(1, 40), 0]))
    invert = ad.map(lambda n: 1 / n, on_error=ad.Skip(), retries=1)
    stats = stats_after(
        ad.read(tmp_path) | ad.map(slow) | invert | ad.flat_map(lambda n: [n, n]) | ad.batch(4),
        workers=workers,
    )
    assert stats.bottleneck == "map(slow)"
    assert "raise its concurrency" in repr(stats).splitlines()[-1]
    counts = [(stage.items, stage.skips, stage.retries) for stage in stats.stages]
    assert counts == [(40, 0, 0), (40, 0, 0), (39, 1, 1), (78, 0, 0), (20, 0, 0)]
    assert stats.bytes >= len(data)
    assert json.loads(json.dumps(stats.to_dict()))["stages"][1]["stage"] == "map(slow)"


@pytest.mark.parametrize("whole", [False, True])
def test_a_slow_store_is_blamed(tmp_path, monkeypatch, whole):
    from asyncdata.storage import Storage

    async def late(self, file, *edges):
        while len(got) < int(file.name[0]):
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)  # Now every stage waits for this file.
        TICKS.append(0.1)
        yield memoryview(b"1\n")

    async def late_whole(self, file):
        return bytes(await anext(late(self, file)))

    got = []
    count_only_ticks(monkeypatch)
    monkeypatch.setattr(Storage, "digest", lambda *_: asyncio.sleep(0))  # It would wait for the last file.
    monkeypatch.setattr(Storage, "read", late)
    monkeypatch.setattr(Storage, "get", late_whole)
    for n in range(8):
        (tmp_path / f"{n}.txt").write_text("1\n")
    source = ad.files(tmp_path) | ad.fetch() if whole else ad.read(tmp_path)
    with ad.Loader(source | ad.map(str, concurrency=4) | ad.map(str) | ad.prefetch(2)) as loader:
        got.extend(loader)
    stats = loader.stats()
    assert stats.bottleneck.startswith("fetch" if whole else "read")
    assert stats.bytes == 16


def test_a_slow_consumer_is_blamed(monkeypatch):
    count_only_ticks(monkeypatch)
    loader = ad.Loader(ad.items(range(20)) | ad.map(str))
    assert "Nothing has run" in loader.stats().advice
    for item in loader:
        slow(item)
    assert loader.stats().bottleneck is None
    assert "training loop" in loader.stats().advice


def test_a_timeline_has_the_stages_and_the_waits(tmp_path):
    stats_after(ad.items(range(3)) | ad.map(slow) | ad.batch(2)).save_timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["name"] for span in spans} == {"items", "map", "batch", "wait for a batch"}
    assert sum(span["dur"] for span in spans if span["name"] == "map") > 60_000


@pytest.mark.slow
def test_waits_are_named_in_torchs_profiler():
    with torch.profiler.profile() as profile:
        list(ad.Loader(ad.items(range(3)) | ad.map(slow)))
    assert "asyncdata: wait for a batch" in {event.name for event in profile.events()}


def test_users_text_stays_text():
    def nasty(item):
        return slow(item)

    nasty.__name__ = "<script>\x1b[2J"
    pipeline = ad.zip(ad.items(["<b>", "a"]), ad.items([1, 2])) | ad.map(nasty)
    stats = stats_after(pipeline)
    assert "\x1b" not in repr(stats)
    for page in (stats._repr_html_(), pipeline._repr_html_()):
        assert "&lt;script&gt;" in page
        assert "<script>" not in page
        assert "<b>" not in page
    assert pipeline._repr_html_().count("<code") == 4


@pytest.mark.parametrize("whole", [False, True])
def test_repeated_requests_are_counted(faulty_s3, whole):
    faulty_s3.put("a.txt", b"1\n")
    faulty_s3.fail(500, 2, on="get")
    url, options = faulty_s3.url("a.txt"), faulty_s3.options
    stats = stats_after(ad.items([url]) | ad.fetch(**options) if whole else ad.read(url, **options))
    assert stats.stages[-1].retries == 2
