"""States that earlier releases saved, with the batches that must follow them.

Never change `saved_states/`, nor these pipelines but by the changelog's upgrade steps.
For a new operator or format, add a case to `saved_cases.py`.
"""

import json
import shutil
from itertools import islice

import pytest
import table_cases
from samples import jsonl_of, tar_of
from saved_cases import FILES, SAVED, cases, resume, saved_paths, through_cache

import asyncdata as ad
from asyncdata.formats import Format, format_for
from asyncdata.formats.megatron import Megatron
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Operator
from asyncdata.pipeline.pipeline import node_of
from asyncdata.pipeline.source_info import SourceInfos
from asyncdata.sources.token_files import format_in, unopened


@ad.stage
async def running_total(numbers):
    total = numbers.saved or 0
    async for n in numbers:
        yield (total := total + n)
        if n % 3 == 0:
            numbers.save(total)


def pipelines(folder):
    for n in range(3):
        ids = range(20 * n, 20 * n + 12 + n)
        (folder / f"{n}.jsonl").write_bytes(jsonl_of(ids))
        (folder / f"{n}.tar").write_bytes(tar_of({f"{i}.cls": b"%d" % i for i in ids}))
        (folder / f"{n}.csv").write_bytes(b"n,m\n" + b"".join(b"%d,0\n" % i for i in ids))
    numbers, small = ad.items(range(10_000), shuffle=True), ad.items(range(7), shuffle=True)

    def read(extension):
        return ad.read(folder / f"*.{extension}", shuffle_files=True)

    return {
        "jsonl": read("jsonl") | ad.shuffle(5),
        "tar": read("tar") | ad.decode() | ad.map(lambda sample: sample["cls"]),
        "csv": read("csv") | ad.map(lambda row: row["n"]),
        "files": ad.files(folder, shuffle=True) | ad.repeat() | ad.map(lambda file: file.name),
        "basics": numbers | ad.filter(lambda n: n % 4) | ad.shuffle(9) | ad.batch(3) | ad.unbatch(),
        "stream": ad.stream(range(99), split="deal") | ad.flat_map(lambda n: [n, n]) | running_total(),
        "skips": small | ad.map(lambda n: 60 // n, on_error=ad.Skip()) | ad.repeat() | ad.shuffle(9),
        "mix": ad.mix({"a": numbers, "b": small}, [2, 1], until="forever") | ad.shuffle(4),
        "joins": ad.zip(ad.concat(small, numbers), numbers, shortest=True, aligned=False)
        | ad.skip(3, shuffled=True)
        | ad.take(every=2, shuffled=True)
        | ad.enumerate(),
        "split": ad.items(range(99)) | ad.split([3, 1], by_place=True)[0] | ad.split([3, 1], key=str)[0],
        "groups": numbers
        | ad.group(lambda n: n % 5, 3, buffer=9)
        | ad.bucket(7, length=lambda g: len(g[1]), buffer=4),
        "text": numbers
        | ad.map(str)
        | ad.tokenize(str.encode)
        | ad.pack(3, eos=0)
        | ad.map(lambda b: b["labels"].tolist()),
    }


def following(loader):
    return json.loads(json.dumps(list(islice(loader, 10))))


@pytest.mark.filterwarnings("ignore:asyncdata")
@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.stem)
def test_a_saved_state_goes_on_with_the_same_batches(path, tmp_path):
    made = pipelines(tmp_path)
    for name, saved in json.loads(path.read_text()).items():
        with ad.Loader(made[name]) as loader:
            loader.load_state_dict(saved["state"])
            assert following(loader) == saved["then"], name


@pytest.mark.filterwarnings("ignore:asyncdata")
@pytest.mark.parametrize("name", sorted({*cases(FILES), *saved_paths()}))
def test_a_saved_case_goes_on_with_the_same_batches(name):
    saved = json.loads(saved_paths()[name].read_text())
    assert all(saved["then"])
    assert resume(name, *cases(FILES)[name], saved["state"]) == saved["then"]


def descendants(base):
    found = {each for child in base.__subclasses__() for each in (child, *descendants(child))}
    return {each for each in found if each.__module__.startswith("asyncdata.")}


def operators(made):
    return [operator for pipeline in made for operator in node_of(pipeline).operators()]


def test_every_operator_has_a_saved_state(tmp_path):
    used = operators([*pipelines(tmp_path).values(), *(pipeline for pipeline, _ in cases(FILES).values())])
    used += operators(table_cases.cases().values())
    names = {each.name for each in descendants(Operator) if hasattr(each, "name")} - {"check_resume"}
    assert names == {operator.name for operator in used}


def test_every_format_has_a_saved_state():
    used = {Megatron}  # No name tells it. Its states are in test_saved_token_files.py.
    for operator in operators(pipeline for pipeline, _ in cases(FILES).values()):
        if operator.name == "read":
            for file in ad.files(operator.urls):
                used.add(type(format_for(file.url, operator.format)))
        if operator.name == "dataset":
            (infos := SourceInfos(Node(operator))).make_now()
            listing = infos.whole[operator]
            parsed = [] if listing.layout.samples else listing
            used |= {type(format_in(listing, file.url, operator.format, unopened)) for file in parsed}
    public = {getattr(ad.formats, name) for name in ad.formats.__all__}
    assert {each for each in descendants(Format) if each in public or not descendants(each)} == used


def test_an_earlier_releases_cache_still_opens(tmp_path):
    shutil.copytree(SAVED / "cache", tmp_path / "cache")
    assert through_cache(tmp_path / "cache", b"remote\n") == ["remote"]  # Its endpoint is unknown.
