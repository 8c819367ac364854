"""States over text that is now refused by default load into what the refusal suggests.

`saved_states/text-1` holds, for each file here, the state of `ad.read(file)` on one rank or two, after two
records each. It was saved before these files were refused.
"""

import json

import pytest
from resuming import on_ranks
from saved_cases import SAVED

import asyncdata as ad

FILES = {
    "numbers.csv": "".join(f"{n}.5,{n}\n" for n in range(12)),
    "title.csv": "Our towns\nname;land\n" + "".join(f"{c};x{c}\n" for c in "abcdefghij"),
    "padded.csv": "n,m,\n" + "".join(f"{n},0,\n" for n in range(12)),
    "quotes.tsv": "n\ttext\n" + "".join(f"{n}\tplain\n" for n in range(9)) + '9\t"Hello\n10\t5 ft 6"\n',
    "page.txt": "<html>\n" + "".join(f"<p>{n}</p>\n" for n in range(10, 22)),
    "rows.jsonl": "".join(f"{n}\n" for n in range(10, 22)),
}

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")


def saved(tmp_path, name, ranks):
    (tmp_path / name).write_text(FILES[name])
    return json.loads((SAVED / "text-1" / "states.json").read_text())[f"{name} on {ranks}"]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("numbers.csv", ad.Csv(header=True)),
        ("title.csv", ad.Csv(skip_lines=1)),
        ("padded.csv", ad.Csv(header=True)),
        ("quotes.tsv", ad.Csv(delimiter="\t", quote='"')),
        ("page.txt", ad.Lines(html=True)),
        ("rows.jsonl", ad.Jsonl(max_record_bytes=1 << 30)),
    ],
)
def test_confirming_the_earlier_reading_gives_the_same_rest(tmp_path, name, format, ranks):
    case = saved(tmp_path, name, ranks)
    assert on_ranks(ad.read(tmp_path, format), ranks, case["state"], uneven="allow")[0] == case["then"]


@pytest.mark.parametrize(
    ("name", "format", "first"),
    [("numbers.csv", ad.Csv(header=["a", "b"]), 3), ("quotes.tsv", ad.Csv(delimiter="\t", quote=None), 2)],
)
def test_another_reading_goes_on_unless_something_counts_the_rows(tmp_path, name, format, first):
    pipeline = ad.read(tmp_path, format)
    state = saved(tmp_path, name, 1)["state"]
    assert on_ranks(pipeline, 1, state)[0] == [list(pipeline)[first:]]
    with pytest.raises(ad.StateError, match="format"):
        on_ranks(pipeline, 2, saved(tmp_path, name, 2)["state"], uneven="allow")
    with ad.Loader(ad.read(tmp_path, ad.Csv(header=True, quote='"')) | ad.shuffle(2)) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with pytest.raises(ad.StateError, match="format"):
        on_ranks(pipeline | ad.shuffle(2), 1, state)


@pytest.mark.parametrize(
    "format", ["tar", "csv", ad.Lines(keep_blank=True), ad.Csv(types={"a": int})], ids=str
)
def test_other_formats_are_still_refused(tmp_path, format):
    with pytest.raises(ad.StateError, match="format"):
        on_ranks(ad.read(tmp_path, format), 1, saved(tmp_path, "rows.jsonl", 1)["state"])
