"""States that counted doubled special tokens or padding, or began a mixture's clocks at 0, lose nothing."""

import json
from itertools import chain, islice

import pytest
from token_cases import BOS, EOS, SAVED, cases, llama_like

import asyncdata as ad

RECORDED = json.loads(SAVED.read_text())


def words(batches):
    return [token for token in chain(*batches) if token > EOS]


def resumed(name, **options):
    """For each state: the recorded rest, and the rest now, which is saved and loaded once more on its way."""
    with ad.Loader(cases()[name], **options) as loader:
        for done, state in enumerate(RECORDED[name]["states"], 1):
            loader.load_state_dict(state)
            first = list(islice(loader, min(done % 3, len(RECORDED[name]["batches"]) - done)))
            loader.load_state_dict(loader.state_dict())
            yield RECORDED[name]["batches"][done:], first + list(loader)


@pytest.mark.parametrize("name", ["clean", "clean-shuffled", "mix"])
def test_what_has_not_changed_goes_on_exactly(name):
    for recorded, now in resumed(name):
        assert now == recorded


@pytest.mark.parametrize(
    ("name", "workers"), [*((name, 0) for name in RECORDED), ("chats", 2), ("chats-shuffled", 2)]
)
@pytest.mark.quick_cases(3)
def test_every_word_comes_once_and_in_order(name, workers):
    for recorded, now in islice(resumed(name, workers=workers), 1 if workers else None):
        assert words(now) == words(recorded)


@pytest.mark.parametrize("name", ["chats", "padded"])
def test_the_rest_has_no_doubles_and_no_padding(name):
    def tokens(batches):
        return [token for token in chain(*batches) if token not in (EOS, -100)]

    fresh = tokens(cases()[name])
    for _, now in resumed(name):
        assert tokens(now) == fresh[-len(tokens(now)) :]
        assert -100 not in chain(*now[:-1])


def test_the_next_epoch_has_no_doubles():
    with ad.Loader(cases()["chats-shuffled"]) as loader:
        loader.load_state_dict(RECORDED["chats-shuffled"]["states"][0])
        list(loader)
        assert list(chain(*loader)).count(BOS) == 12


@pytest.mark.parametrize(
    ("text", "ends", "wanted"),
    [
        ("<s>w5", False, [BOS, 5]),
        ("w5", False, [BOS, 5]),
        ("<s>", False, [BOS]),
        ("", False, [BOS]),
        ("w5<s>w6</s>", False, [BOS, 5, BOS, 6, EOS]),
        ("<s>w5</s>", True, [BOS, 5, EOS]),
        ("w5</s>", True, [BOS, 5, EOS]),
        ("<s></s>", True, [BOS, EOS]),
        ("", True, [BOS, EOS]),
    ],
)
def test_special_tokens_are_not_doubled(text, ends, wanted):
    [ids] = ad.items([text]) | ad.tokenize(llama_like(ends))
    assert ids.tolist() == wanted
