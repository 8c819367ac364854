"""States that took headers for tokens, or had other separators, go on exactly or say how to."""

import json
from itertools import chain

import compressed_token_cases as compressed
import pytest
from token_file_cases import SAVED, cases, later_cases, write_files

import asyncdata as ad

RECORDED = json.loads(SAVED.read_text())


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path)
    return tmp_path


def rest(pipeline, state):
    with ad.Loader(pipeline) as loader:
        loader.load_state_dict(state)
        return list(loader)


@pytest.mark.parametrize("name", ["llmc", "megatron", "no-eos"])
def test_a_refused_state_loads_into_what_its_error_says(name, folder):
    with pytest.raises(ad.StateError, match="eos=None" if name == "no-eos" else "raw=True"):
        rest(cases(folder)[name], RECORDED[name]["state"])
    as_before = cases(folder, {"raw": True}, {"eos": None})[name]
    assert rest(as_before, RECORDED[name]["state"]) == RECORDED[name]["rest"]


@pytest.mark.parametrize("name", ["bins", "ended-shuffled", "packed-shuffled"])
def test_a_replay_is_exact(name, folder):
    assert rest(cases(folder)[name], RECORDED[name]["state"]) == RECORDED[name]["rest"]


@pytest.mark.parametrize("name", ["ended", "packed"])
def test_without_a_replay_only_separators_differ(name, folder):
    found = rest(cases(folder)[name], RECORDED[name]["state"])
    assert [n for n in chain(*found) if n > 2] == [n for n in chain(*RECORDED[name]["rest"]) if n > 2]
    assert list(chain(*found)).count(2) < list(chain(*RECORDED[name]["rest"])).count(2)


@pytest.mark.parametrize("name", ["llmc", "megatron"])
def test_the_next_epoch_has_no_headers(name, folder):
    found = rest(cases(folder)[name], RECORDED[name]["end"])
    assert sorted(found) == sorted(cases(folder)[name])


@pytest.mark.parametrize("raw", [False, True])
def test_a_state_knows_whether_headers_were_tokens(raw, folder):
    with ad.Loader(cases(folder, {"raw": raw})["llmc"]) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with pytest.raises(ad.StateError, match="raw=True"):
        rest(cases(folder, {"raw": not raw})["llmc"], state)


@pytest.mark.parametrize("name", ["documents", "overlap"])
def test_positions_among_documents_and_overlapping_windows(name, folder):
    saved = json.loads((SAVED.parent.with_name("token-files-2") / "states.json").read_text())[name]
    assert [[ids[0], len(ids)] for ids in rest(later_cases(folder)[name], saved["state"])] == saved["rest"]


@pytest.mark.parametrize("name", compressed.NAMES)
def test_a_header_is_noticed_inside_compression(name, tmp_path):
    saved, pipeline = json.loads(compressed.SAVED.read_text())[name], compressed.case(tmp_path, name)
    compressed.write_file(tmp_path, name)
    assert rest(pipeline, saved["end"]) == list(pipeline)
    if name.startswith("llmc"):
        with pytest.raises(ad.StateError, match="Add raw=True"):
            rest(pipeline, saved["state"])
        pipeline = compressed.case(tmp_path, name, raw=True)
    assert rest(pipeline, saved["state"]) == saved["rest"]
