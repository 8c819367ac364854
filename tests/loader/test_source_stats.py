"""What `stats` says that each source of a mixture has given."""

from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from resuming import on_ranks

import asyncdata as ad

slow = pytest.mark.slow


def mixture(until="forever", **options):
    sources = {"web": ad.items(["wwww"] * 41), "code": ad.items(["cc"] * 5)}
    return ad.mix(sources, [2, 1], until=until, **options)


def counted(loader):
    return {each.source: (each.items, each.tokens, each.epochs) for each in loader.stats().sources}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lanes": 3},
        {"steps_per_epoch": 50},
        {"global_batch": 4, "lanes": 2},
        pytest.param({"workers": 2, "lanes": 2}, marks=slow),
    ],
)
@pytest.mark.parametrize("until", [pytest.param("forever", marks=slow), "first_exhausted"])
def test_delivered_items_are_counted_across_epochs_and_resumes(until, options):
    pipeline, given, state = mixture(until, size=len) | ad.batch(4), Counter(), None
    for steps in (3, 2, 9, 9):
        with ad.Loader(pipeline, uneven="allow", **options) as loader:
            if state:
                loader.load_state_dict(state)
            given.update(item for batch in islice(loader, steps) for item in batch)
            state, (web, code) = loader.state_dict(), (given["wwww"], given["cc"])
            assert counted(loader) == {"web": (web, 4 * web, web / 41), "code": (code, 2 * code, code / 5)}


@pytest.mark.parametrize("options", [{"lanes": 3}, {"global_batch": 4, "lanes": 3, "uneven": "allow"}])
def test_whole_epochs_of_files_add_up(options, tmp_path):
    np.arange(80, dtype="uint16").tofile(tmp_path / "a.bin")
    Path(tmp_path / "b.txt").write_text("one two\n" * 7)
    sources = {
        "blocks": ad.read(str(tmp_path / "a.bin"), ad.Tokens("uint16", 8)),
        "text": ad.read(str(tmp_path / "b.txt")) | ad.tokenize(lambda text: [1, 2, 3], into="ids"),
        "raw": ad.read(str(tmp_path / "b.txt")),
    }
    with ad.Loader(ad.mix(sources) | ad.shuffle(4) | ad.batch(2), **options) as loader:
        list(loader), list(loader)
        assert counted(loader) == {"blocks": (20, 160, 2), "text": (14, 42, 2), "raw": (14, None, 2)}
        stats = loader.stats()
    assert stats.to_dict()["sources"][0] == {"source": "blocks", "items": 20, "tokens": 160, "epochs": 2}
    assert ["raw", "14", "-", "2.00"] in [line.split() for line in str(stats).splitlines()]
    assert "<td>blocks</td>" in stats._repr_html_()


def test_a_counted_mixture_knows_the_tokens_of_records_and_seeks_far(tmp_path):
    np.arange(80, dtype="uint16").tofile(tmp_path / "a.bin")
    blocks = ad.items(ad.Records(str(tmp_path / "a.bin"), ad.Tokens("uint16", 8), index=tmp_path / "index"))
    pipeline = ad.mix([blocks, ad.items(range(2))], [1, 1], until="each_once") | ad.repeat() | ad.batch(6)
    with ad.Loader(pipeline, global_batch=6) as loader:
        loader.seek(2 * 10**9)
        assert counted(loader) == {"0": (10**10, 8 * 10**10, 10**9), "1": (2 * 10**9, None, 10**9)}


@pytest.mark.filterwarnings("ignore:asyncdata. With .* lanes")
@pytest.mark.parametrize("lanes", [pytest.param(2, marks=slow), 3])
@pytest.mark.parametrize("tail", [ad.prefetch(1), ad.take(46)])
def test_merged_states_have_the_job_s_counts(tail, lanes):
    pipeline = mixture("each_once") | tail
    state = on_ranks(pipeline, 2, on_ranks(pipeline, 2, lanes=lanes)[1], most=9, lanes=lanes)[1]
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(state)
        assert sum(items for items, *_ in counted(loader).values()) == pytest.approx(46 + 18, abs=3)


def test_nested_mixtures_and_a_change_of_sources():
    inner, more = mixture("each_once"), ad.items("xyz")
    with ad.Loader(ad.mix({"old": inner, "more": more}, [50, 1], until="forever")) as loader:
        assert counted(loader)["old/web"] == (0, None, 0)
        given, state = Counter(islice(loader, 100)), loader.state_dict()
    with ad.Loader(ad.mix({"new": ad.items("n"), "old": inner}, until="forever")) as loader:
        loader.load_state_dict(state, strict=False)
        given.update(islice(loader, 20))
        found = {name: items for name, (items, *_) in counted(loader).items()}
    web, code = given["wwww"], given["cc"]
    assert found == {"old/web": web, "old/code": code, "new": 10, "old": web + code}
