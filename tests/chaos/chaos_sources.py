"""The sources of jobs. Each is `source(rng, root, options)`, and gives a case."""

import json
import random
from dataclasses import replace
from functools import partial

from chaos_corpus import FOLDERS, LOOSE, dealt, fetch_source, identify, read_source, records_source, shards
from chaos_datasets import IDS, MANIFESTS, PARTS, TOKENS, VIDEOS, watched
from chaos_reference import source_by_reference
from model import Case, number

import asyncdata as ad
from asyncdata.order.randomness import derive

PUBLISHED = {
    "hub": {"config": "en", "split": "train"},
    "saved": {},
    "mds": {},
    "pictures": {"split": "train"},
    "delta": {"version": 1},
}


def _shuffling(rng):
    blocks = {"shuffle": True, "block_size": rng.choice([None, 40, 300, 2048])}
    return rng.choice([{}, {"shuffle_files": True}, blocks, blocks | {"interleave": 2}])


def block_source(rng, root, options, folder=None):
    folder, size = rng.randrange(FOLDERS) if folder is None else folder, rng.choice([None, 40, 300, 2048])

    def make(root, options):
        return ad.read(f"{root}{folder}/", shuffle=True, block_size=size, **options) | ad.map(identify)

    return source_by_reference(make, root, options, [id for file in shards(folder) for id in file.ids], True)


def _parse(file):
    for line in file:
        yield json.loads(line)["id"]


def parser_source(rng, root, options):
    order = _shuffling(rng)

    def make(root, options):
        return ad.read(f"{root}hub/en/", ad.Parser(_parse), **order, **options)

    return source_by_reference(make, root, options, IDS, bool(order))


def manifest_source(rng, root, options):
    folder = rng.choice(MANIFESTS)
    return read_source(rng, root, options, folder, f"manifests/{folder}.manifest")


def _labelled_picture(sample):
    id = int(sample["image"][0, 0, 0])
    assert sample["label"] == (id >= 6)
    return id


def _published(rng, name=None):
    """Delta is rare, as each loader starts a process for its log."""
    name = name or rng.choices(list(PUBLISHED), [3, 3, 3, 3, 1])[0]
    return name, ad.decode() | ad.map(_labelled_picture) if name == "pictures" else ad.map(identify)


def dataset_source(rng, root, options, name=None):
    (name, ids), order = _published(rng, name), _shuffling(rng)
    order = {"shuffle": True} if name == "pictures" and order else order

    def make(root, options):
        return ad.dataset(root + name, **PUBLISHED[name], **order, **options) | ids

    return source_by_reference(make, root, options, IDS, bool(order))


def _document(ids):
    assert ids.tolist() == [ids[0]] * (2 + ids[0] % 3)
    return int(ids[0])


def _window(ids):
    assert ids.tolist() == list(range(ids[0], min(ids[0] + 5, TOKENS)))
    return int(ids[0])


def _token_files(rng):
    """Their folder and format, the stage that gives their ids, and those."""
    if rng.random() < 0.5:
        return "megatron/", None, ad.map(_document), IDS
    overlap, tail = rng.randint(0, 2), rng.choice(["drop", "keep"])
    starts = range(0, TOKENS - (4 if tail == "drop" else overlap), 5 - overlap)
    return "tokens/", ad.Tokens("uint16", 5, overlap=overlap, tail=tail), ad.map(_window), starts


def token_source(rng, root, options):
    (name, format, ids, known), order = _token_files(rng), _shuffling(rng)

    def make(root, options):
        return ad.read(root + name, format, **order, **options) | ids

    return source_by_reference(make, root, options, known, bool(order))


def published_records_source(rng, root, options):
    if rng.random() < 0.3:
        name, format, ids, known = _token_files(rng)
        records = ad.Records(root + name, format, **options)
    else:
        (name, ids), known = _published(rng), IDS
        records = ad.Records(root + name, **PUBLISHED[name], **options)
    shuffled = rng.random() < 0.7
    return Case(ad.items(records, shuffle=shuffled) | ids, partial(dealt, known, shuffled), int(shuffled))


def _ids_of_rows(rows):
    return rows["id"].tolist()


def table_source(rng, root, options):
    filters, known = rng.choice(
        [
            (None, IDS),
            ([("id", ">", 3), ("id", "!=", 9)], [id for id in IDS if 3 < id != 9]),
            ([[("part", "=", 1)], [("id", ">=", 10)]], [*PARTS[1], *IDS[10:]]),
        ]
    )
    rows, order = rng.choice([None, 2, 4]), _shuffling(rng)
    if rows and "shuffle" not in order:  # A later `shuffle` would be refused.
        order = {"shuffle": True}

    def make(root, options):
        format = ad.Parquet(columns=["id"], filters=filters, batch_rows=rows)
        return ad.read(f"{root}hive/", format, **order, **options) | ad.map(
            _ids_of_rows if rows else identify
        )

    return source_by_reference(make, root, options, known, bool(order))


class _Sampler:
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 11

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(IDS, 11))


def sampler_source(rng, root, options):
    def lane(ctx):
        sampler = _Sampler()
        for each in (ctx.epoch, *ctx.rounds):
            sampler.set_epoch((1000 * sampler.epoch + each) % 2**31)
        return list(sampler)[ctx.lane :: ctx.lanes]

    return Case(ad.items(IDS, sampler=_Sampler()), lane, 1)


def drawing_source(rng, root, options):
    if rng.random() < 0.5:
        from torch.utils.data import RandomSampler

        return source_by_reference(lambda *_: ad.items(IDS, sampler=RandomSampler(IDS)), root, {}, IDS, True)

    def fits(found):
        return len(found) == len(IDS) and all(id % 3 for id in found)

    weights = [id % 3 for id in IDS]
    return source_by_reference(lambda *_: ad.items(IDS, weights=weights), root, {}, IDS, True, fits)


def _opened(file):
    with file.open() as opened:
        opened.seek(-9, 2)
        assert opened.read() == b" " * 9
        opened.seek(0)
        return int(opened.read(5))


def opening_source(rng, root, options):
    shuffled = rng.random() < 0.5
    files = ad.files(f"{root}loose/", shuffle=shuffled, **options)
    stage = ad.map(_opened, concurrency=rng.randint(1, 3))
    return Case(files | stage, partial(dealt, range(LOOSE), shuffled), int(shuffled))


def _first_frame(frames):
    from media import videos

    return videos.numbers(frames)[0]


def video_source(rng, root, options):
    def make(root, options):
        files = ad.files(f"{root}videos/", shuffle=True, **options)
        return files | ad.decode(video=ad.Video(2, seconds=0.16)) | ad.map(_first_frame)

    def fits(found):
        return [frame // 100 for frame in found] == list(range(VIDEOS))

    return source_by_reference(make, root, options, range(VIDEOS), 2, fits)


def watch_source(rng, root, options):
    """It never ends, so it needs `take` or `steps_per_epoch`."""

    def part(file, ctx):
        size, lane = len(file.data), (ctx.lane + derive(file.name.removeprefix("watched/"))) % ctx.lanes
        return file.part(size * lane // ctx.lanes, size * (lane + 1) // ctx.lanes)

    source = ad.read(f"{root}watched/", watch=0.05, **options) | ad.map(identify)
    return Case(source, lambda ctx: [id for file in watched() for id in part(file, ctx)])


def watch_prefix_source(rng, root, options):
    case, n = watch_source(rng, root, options), rng.randint(5, 25)
    return Case(
        case.pipeline | ad.take(n),
        lambda ctx: case.model(replace(ctx, lane=0, lanes=1))[ctx.lane : n : ctx.lanes],
    )


def _size(id):
    return 1 + number(id) % 3


def schedule_source(rng, root, options):
    """Its amounts count on through rounds, so no later stage may repeat it."""
    folder, times, size = rng.randrange(FOLDERS), rng.randint(1, 2), rng.choice([None, _size])
    weights = {0: [1, 5], rng.randint(1, 6): [4, 1], rng.randint(7, 25): [1, 2]}

    def make(root, options):
        stored = ad.read(f"{root}{folder}/", shuffle_files=True, **options) | ad.map(identify)
        sources = [stored, ad.items(range(200, 206), shuffle=True)]
        mixture = ad.mix(sources, ad.Schedule(weights), until="each_once", size=size)
        return mixture | ad.repeat(times) if times > 1 else mixture

    known = [*(id for file in shards(folder) for id in file.ids), *range(200, 206)] * times
    return replace(source_by_reference(make, root, options, known, 3), moves=True)


COUNTED = [
    *(records_source, records_source, fetch_source, published_records_source, published_records_source),
    *(sampler_source, drawing_source, opening_source, video_source),
]
"""Under `global_batch`, ranks advance these by arithmetic."""
SOURCES = [
    *[read_source] * 7,
    *[block_source, dataset_source] * 3,
    *[token_source, table_source] * 2,
    *(fetch_source, manifest_source, parser_source, watch_prefix_source, *COUNTED),
]
