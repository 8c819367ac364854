"""The shortcuts for regular archives give what the general rules give."""

import io
import random
import tarfile

import pytest

import asyncdata as ad
from asyncdata.formats import samples, tar
from asyncdata.sources.kept_records import BytesSource

ODD = [
    "README",
    ".hidden",
    "__meta__/a.b",
    "d/.x.y",
    "./{}.a",
    "d.e/{}.a",
    "{}",
    "{}.A",
    "{}.c.d",
    "{}.__key__",
]


def archive(rng):
    fields = rng.sample(["a", "b", "C"], rng.randint(1, 3))
    names = [f"{rng.choice(['', 'd/']) if fields[0] == 'C' else ''}{n}.{{}}" for n in range(60)]
    names = [name.format(field) for name in names for field in fields]
    for _ in range(rng.choice([0, 0, 1, 2])):
        at, key = rng.randrange(len(names)), rng.randrange(60)
        names[at : at + rng.randint(0, 1)] = rng.choice([[], [rng.choice(ODD).format(key)], [f"{key}.z"]])
    if rng.random() < 0.2:
        names += [f"{n}.y" for n in [*range(100, 120), *range(50, 70)]]
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as out:
        for name in names:
            info = tarfile.TarInfo(name)
            info.size = rng.randint(0, 3)
            out.addfile(info, io.BytesIO(rng.randbytes(3)))
    return file.getvalue()


def outcome(format, data):
    found = []
    try:
        for each in format.records(BytesSource("a.tar", data)):
            if isinstance(each, Exception):
                found.append(str(each))
            else:
                found += zip(each.items, each.cursors, each.places(), strict=True)
    except ad.FormatError as error:
        found.append(str(error))
    return found


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", range(30))
def test_a_series_gives_what_its_members_give_one_by_one(seed, monkeypatch):
    rng, made, make = random.Random(seed), [], tar._Series.samples
    monkeypatch.setattr(tar._Series, "samples", lambda *args: made.append(1) or make(*args))
    for _ in range(25):
        data = archive(rng)
        format = ad.Tar(strict=rng.random() < 0.7, max_record_bytes=rng.choice([1 << 30, 1 << 30, 1600]))
        with monkeypatch.context() as plain:
            plain.setattr(tar, "_series_in", lambda _: None)
            plain.setattr(samples, "_are_plain", lambda *_: False)
            expected = outcome(format, data)
        assert outcome(format, data) == expected
    assert made


def test_plain_names_split_as_others_do(monkeypatch):
    rng = random.Random(0)
    parts = [b"a", b"a", b"\xff", b".", b".", b"/", b"__"]
    lists = [
        [b"".join(rng.choices(parts, k=rng.randint(0, 5))) for _ in range(n % 2 + 1)] for n in range(9000)
    ]
    quick = list(map(samples.split_names, lists))
    monkeypatch.setattr(samples, "_are_plain", lambda *_: False)
    assert quick == list(map(samples.split_names, lists))
