"""Stages beyond those of `compositions`. Each is `add(rng, case)`, and gives a case."""

import zlib
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import model
from chaos_datasets import picture, sound, video
from chaos_reference import scratch, stage_by_reference
from compositions import kind, plain, spell
from model import number

import asyncdata as ad

_MEDIA = {
    "png": (picture, lambda: {"image": ad.Image(4, crop="random", flip=True)}),
    "wav": (sound, lambda: {"audio": ad.Audio(1000, seconds=0.01)}),
    "mp4": (video, lambda: {"video": ad.Video(2, size=8, seconds=0.16)}),
}


def _with_file(extension, item):
    return {"item": repr(item), extension: _MEDIA[extension][0](number(item) % 2)}


def _digest(extension, sample):
    return [sample["item"], zlib.crc32(sample[extension].tobytes())]


def add_media(rng, case):
    extension = rng.choice(["png", "png", "wav", "wav", "mp4"])
    decode = ad.decode(**_MEDIA[extension][1]())
    stage = ad.map(partial(_with_file, extension)) | decode | ad.map(partial(_digest, extension))
    return stage_by_reference(case, stage, lambda xs, ys: list(map(repr, xs)) == [y[0] for y in ys], draws=1)


@contextmanager
def _session():
    yield (session := ["open"])
    session.clear()


@asynccontextmanager
async def _async_session():
    with _session() as session:
        yield session


def _use(item, session):
    return [session[0], item]


async def _use_async(item, session):
    return _use((await model.tag_async(item))[1], session)


def add_resource(rng, case):
    fn, resource = rng.choice([_use, _use_async]), rng.choice([_session, _async_session])
    stage = ad.map(fn, resource=resource, concurrency=rng.randint(1, 3))
    return case.then(stage, lambda xs, _: [["open", x] for x in xs])


def _unlucky(item):
    if model.timing.random() < 0.02:
        raise ConnectionError("Try again.")
    return item


def add_retries(rng, case):
    return case.then(ad.map(_unlucky, retries=5, concurrency=rng.randint(1, 3)), lambda xs, _: xs)


def add_journal(rng, case):
    """All lives of the job share the folder, so a resume finds the answers that were made ahead."""
    fn, label = rng.choice([(model.tag, "sync"), (model.tag_async, "async")])
    stage = ad.map(fn, journal=scratch(f"journal-{rng.getrandbits(64)}"), concurrency=rng.randint(1, 3))
    return case.then(stage, lambda xs, _: [[label, x] for x in xs])


def _seconds(item):
    return 0.25 + kind(item) / 4


def add_float_bucket(rng, case):
    budget, buffer = rng.choice([1.25, 2.6]), rng.choice([3, 100])

    def change(items, ctx):
        out = []
        for window in model.batches(items, buffer):
            out.append([])
            for item in sorted(window, key=_seconds):
                if (len(out[-1]) + 1) * _seconds(item) > budget:
                    out.append([])
                out[-1].append(item)
        return out

    return case.then(ad.bucket(budget, length=_seconds, buffer=buffer), change)


def _row(item):
    ids = [1, *spell(repr(item))]
    return {"input_ids": ids, "learn": [int(token % 3 > 0) for token in ids]}


def _documents(tokens):
    """Each begins with 1, and padding is 0."""
    documents = []
    for token, label in tokens:
        if token == 1:
            documents.append([])
        if token:
            documents[-1].append((token, label))
    return documents


def add_masked_pack(rng, case):
    split, overlong = rng.random() < 0.25, rng.choice(["raise", "cut", "skip"])
    length = rng.randint(10 if overlong == "raise" else 5, 16)

    def fits(items, blocks):
        rows = [zip(*_row(item).values(), strict=True) for item in items]
        wanted = [[(t, t if learn and (split or t != 1) else -100) for t, learn in row] for row in rows]
        rows = [list(zip(block["input_ids"], block["labels"], strict=True)) for block in blocks]
        if split:
            return _documents(pair for row in rows for pair in row) == wanted
        wanted = [each[:length] for each in wanted if len(each) <= length or overlong == "cut"]
        return sorted(each for row in rows for each in _documents(row)) == sorted(wanted)

    whole = {} if split else {"split": False, "buffer": rng.choice([1, 3, 100]), "overlong": overlong}
    stage = ad.map(_row) | ad.pack(length, eos=None, pad=0, mask="learn", **whole) | ad.map(plain)
    return stage_by_reference(case, stage, fits)


def _ids(item):
    return _row(item)["input_ids"]


def _rows_of(batch):
    return batch["input_ids"].tolist()


def add_padding(rng, case):
    def padded(rows):
        return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]

    def joined(rows):
        return [[token for row in rows for token in row]]

    fn, gather = rng.choice([(ad.pad_collate, padded), (ad.varlen_collate, joined)])
    stage = ad.map(_ids) | ad.batch(3) | ad.collate(fn) | ad.map(_rows_of)
    return case.then(stage, lambda xs, _: list(map(gather, model.batches(list(map(_ids, xs)), 3))))


def add_timed_batch(rng, case):
    """The lists depend on timing, and their items do not."""
    return case.then(ad.Stage(model.Jitter()) | ad.batch(3, timeout=0.0005) | ad.unbatch(), lambda xs, _: xs)


ONE_TO_ONE = [add_media, add_resource, add_retries, add_journal]
EARLY = [add_media, add_resource, add_retries, add_float_bucket, add_masked_pack, add_padding]
"""Any stage may follow these. `cache` cannot follow a journal."""
LATE = [*EARLY, add_masked_pack, add_journal, add_journal]
