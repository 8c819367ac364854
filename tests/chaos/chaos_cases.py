"""A job's life story in one process. Its ranks run one after another, and their states are merged."""

import asyncio
import json
import random
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from itertools import islice
from unittest.mock import patch

import model
import servers
from chaos_corpus import FOLDERS, read_source, shards
from chaos_datasets import fill
from chaos_leaks import asyncio_complaints, holdings, left_over
from chaos_model import NOTHING, Job, Place, Shape, draft, draw_job
from chaos_onlooker import onlooker
from chaos_reference import sound_copy
from chaos_sources import block_source
from chaos_steps import StepJob, draw_step_job
from model import Jitter

import asyncdata as ad
from asyncdata.storage.backends.local import Local


@contextmanager
def setting(folder):
    """The corpus on a disk that cuts reads into random pieces, and breaks off now and then."""
    fill(store := servers.Folder(folder / "corpus"))
    plain, dice, complaints = Local.open, random.Random(), asyncio_complaints()

    async def chopped(pieces):
        async for piece in pieces:
            while piece:
                if dice.random() < 0.1:
                    raise ConnectionError("cut")
                size = dice.randint(1, 2 * len(piece))
                yield piece[:size]
                piece = piece[size:]

    @asynccontextmanager
    async def flaky(disk, file, *span):
        async with plain(disk, file, *span) as reply:
            yield reply if file.url.startswith(sound_copy()) else reply._replace(pieces=chopped(reply.pieces))

    def run(seed):
        dice.seed(seed)
        before = holdings(False)
        with patch("asyncdata.storage.read_ahead._LEAST_RANGE", dice.choice([97, 700, 1 << 16])):
            counts = _kind(seed)(seed, store.url())
        assert not (extra := left_over(before, False)), f"Left over: {extra}"
        said, complaints[:] = complaints.copy(), []
        assert not said, f"asyncio complains, of this case or an earlier one: {said}"
        return counts

    with patch.object(Local, "open", flaky), patch("asyncdata.storage.retry.FIRST_PAUSE", 0):
        yield run


def _kind(seed):
    others = {2: check_onlooker, 12: check_onlooker, 6: check_seek, 11: check_origins, 17: check_timeout}
    return check_steps if seed % 5 == 4 else others.get(seed % 20, check)


def take(loader, most, asynchronous):
    if not asynchronous:
        return list(islice(loader, most))

    async def collect():
        batches, iterator = [], aiter(loader)
        while len(batches) != most and (batch := await anext(iterator, collect)) is not collect:
            batches.append(batch)
        return batches

    return asyncio.run(collect())


def check(seed, root):
    rng, small = random.Random(seed), seed % 8 > 0  # A small case takes a quarter of the time.
    job = draw_job(seed, root, {}, stored=0.15 if small else 0.4, small=small)
    memory = [1, 3000, "1GiB"][seed % 3]
    place, state, counts = Place(), None, Counter()
    for last in [*[False] * (1 if small else rng.randint(1, 3)), True]:
        shape = Shape(
            rng.choice([1, 1, 1, 2, 2, 3]),
            0,
            rng.choice([None, None, 1, 2, 3, 4]),
            rng.randint(0, 2),
            "allow",
        )
        if not (course := job.course(place, shape)):
            break
        course = course if last else course[: rng.randint(1, len(course))]
        stop = len(course[-1].steps) + 1 if last else rng.randint(0, len(course[-1].steps) + 1)
        states = []
        for rank in range(shape.world_size):
            own = {"memory": memory, **({"seed": -1} if state else {})}
            with job.loader(shape, rank=rank, world_size=shape.world_size, timeout=60, **own) as loader:
                if state:
                    loader.load_state_dict(state)
                for epoch in course:
                    most = stop if epoch is course[-1] else None
                    wanted = [step[rank] for step in epoch.steps[:most] if step[rank] is not NOTHING]
                    found = take(loader, most, rng.random() < 0.3)
                    assert found == wanted, f"{job}\nRank {rank} of {shape}, from {place}:\n{found}\n{wanted}"
                    counts["batches"] += len(found)
                states.append(json.loads(json.dumps(loader.state_dict())))
        counts["resumes"] += bool(state)
        place, state = course[-1].places[stop], ad.merge_states(states)
    return counts


def check_steps(seed, root):
    """The same under `global_batch`. Without a group, a life can end only after a full step."""
    rng, job = random.Random(seed), draw_step_job(seed, root, {}, small=seed % 8 > 0)
    turns = [(epoch, step) for epoch in range(job.epochs) for step in job.steps(epoch)]
    whole = [at + 1 for at, (_, step) in enumerate(turns) if NOTHING not in step]
    stops = [*sorted(rng.sample(whole, min(len(whole), rng.randint(1, 2)))), None]
    start, state, counts = 0, None, Counter({"cases with global_batch": 1})
    for stop in stops:
        shape, states = Shape(rng.choice([1, 2, 2, 3, 4]), 0, None, rng.randint(0, 2), "allow"), []
        sought = rng.randrange(start, stop or len(turns)) if start < len(turns) and not seed % 3 else None
        for rank in range(shape.world_size):
            own = {"memory": rng.choice([1, 3000, "1GiB"]), **({"seed": -1} if state else {})}
            batches = [
                batch
                for _, step in turns[start if sought is None else sought : stop]
                for batch in job.batches(step, shape.world_size)[rank]
            ]
            wanted, found = list(filter(None, batches)), []
            with job.loader(shape, rank=rank, world_size=shape.world_size, timeout=60, **own) as loader:
                if state:
                    loader.load_state_dict(state)
                if sought is not None:
                    loader.seek(sought)
                while loader.epoch < job.epochs and (stop is None or len(found) < len(wanted)):
                    found += take(loader, stop and len(wanted) - len(found), rng.random() < 0.3)
                assert found == wanted, (
                    f"{job}\nRank {rank} of {shape}, {start, sought, stop}:\n{found}\n{wanted}"
                )
                states.append(json.loads(json.dumps(loader.state_dict())))
            counts["batches"] += len(found)
        counts.update(resumes=bool(state), seeks=sought is not None)
        start, state = stop, stop and ad.merge_states(states)
    return counts


def _draw_shape(rng, world_size):
    return Shape(world_size, 0, rng.choice([None, 2, 3]), rng.randint(0, 2), "allow")


def _batches(job, shape, rank=0):
    """All that a rank of an unbroken job gets."""
    steps = [step for epoch in job.course(Place(), shape) for step in epoch.steps]
    return [step[rank] for step in steps if step[rank] is not NOTHING]


def _rest(loader, job):
    while loader.epoch < job.epochs:
        yield from loader


def check_onlooker(seed, root):
    """A state from another thread is that of a boundary between the start and the end of its call."""
    rng = random.Random(seed)
    job = rng.choice([draw_job, draw_step_job])(seed, root, {})
    shape = _draw_shape(rng, rng.choice([1, 1, 2]))
    ranks = {"rank": (rank := rng.randrange(shape.world_size)), "world_size": shape.world_size, "timeout": 60}
    if isinstance(job, StepJob):
        steps = [step for epoch in range(job.epochs) for step in job.steps(epoch)]
        wanted = [batch for step in steps for batch in job.batches(step, shape.world_size)[rank] if batch]
    else:
        wanted = _batches(job, shape, rank)
    found, looks, own = [], [], {}
    with (
        job.loader(shape, **ranks) as loader,
        onlooker(loader, found.__len__, lambda *look: looks.append(look), 0.0002),
    ):
        for batch in _rest(loader, job):
            found.append(batch)
            own[loader.state_dict()["asyncdata"]] = len(found)
    assert found == wanted, f"{job}\nRank {rank} of {shape}:\n{found}\n{wanted}"
    left = {text: wanted[count:] for text, count in own.items()}
    # A state that the loop has not seen too is judged by a resume, and so is one of those that it has.
    texts = {state["asyncdata"] for _, state, _ in looks}
    for text in [*(texts - set(own)), *rng.sample(sorted(texts & set(own)), bool(texts & set(own)))]:
        with job.loader(shape, **ranks) as loader:
            loader.load_state_dict({"asyncdata": text})
            left[text] = list(_rest(loader, job))
    for before, state, after in looks:
        # The loader hands a batch over a moment before the loop counts it.
        fitting = [wanted[count:] for count in range(before, after + 2)]
        assert left[state["asyncdata"]] in fitting, f"{job}\n{shape}, after {before} to {after}: {state}"
    overtaken = sum(before != after for before, _, after in looks)
    return Counter(
        {"batches": len(found), "states from a thread": len(looks), "of them overtaken": overtaken}
    )


def check_seek(seed, root):
    """Forwards and backwards without `global_batch`, and on from a state that is saved right after."""
    rng = random.Random(seed)
    job, shape = draw_job(seed, root, {}), _draw_shape(rng, 1)
    wanted, counts = _batches(job, shape), Counter()
    with job.loader(shape, timeout=60) as loader:
        for step in rng.sample(range(len(wanted)), min(3, len(wanted))):
            loader.seek(step)
            if rng.random() < 0.3:
                loader.load_state_dict(loader.state_dict())
            found = list(islice(_rest(loader, job), 4))
            assert found == wanted[step : step + 4], f"{job}\n{shape}, at {step}:\n{found}\n{wanted}"
            counts.update(batches=len(found), seeks=1)
    return counts


def check_origins(seed, root):
    """Each sample names the file that has its id, and the place too where the corpus knows it."""
    rng = random.Random(seed)
    folder, size = rng.randrange(FOLDERS), rng.randint(1, 4)
    case = rng.choice([read_source, block_source])(rng, root, {}, folder)
    for add in rng.sample([model.add_shuffle, model.add_filter, model.add_repeat, model.add_slice], 2):
        case = add(rng, case)
    job = Job(case.then(ad.batch(size), lambda xs, _: model.batches(xs, size)), seed, 2, None)
    shape, found, state = _draw_shape(rng, 1), [], None
    wanted, files = _batches(job, shape), {id: file for file in shards(folder) for id in file.ids}
    for most in rng.randint(0, len(wanted)), None:
        with job.loader(shape, origins=True, timeout=60) as loader:
            if state:
                loader.load_state_dict(state)
            for batch in islice(_rest(loader, job), most):
                found.append(batch)
                for id, [(url, place)] in zip(batch, loader.origins, strict=True):
                    file, number = files[id], files[id].ids.index(id)
                    assert url == root + file.name, f"{job}\n{id} is not in {url}"
                    if file.name.endswith((".jsonl", ".txt", ".npy")):
                        assert place == file.starts[number], f"{job}\n{id} is not at {place}"
                    elif file.name.endswith((".parquet", ".arrow", ".zip")):
                        assert place == number, f"{job}\n{id} is not at {place}"
            state = loader.state_dict()
    assert found == wanted, f"{job}\n{shape}:\n{found}\n{wanted}"
    return Counter({"batches": len(found), "resumes": 1, "origins": sum(map(len, found))})


def check_timeout(seed, root):
    """Batches depend on timing. Over all lives each sample comes once, and on one lane in order."""
    rng = random.Random(seed)
    (case, _), lanes = draft(rng, root, {}, stored=0.3, small=True, timed=False), rng.randint(1, 3)
    wanted = [item for lane in range(lanes) for item in case.expected(seed, 0, lane, lanes)]
    found, state, counts = [], None, Counter()
    for most in rng.randint(1, 3), rng.randint(1, 3), None:
        pipeline = case.pipeline | ad.Stage(Jitter()) | ad.batch(3, timeout=rng.choice([0.0002, 0.001, None]))
        with ad.Loader(pipeline, seed=seed, lanes=lanes, prefetch=rng.randint(0, 2), timeout=60) as loader:
            if state:
                loader.load_state_dict(state)
            batches = [] if loader.epoch else take(loader, most, rng.random() < 0.3)
            counts.update(batches=len(batches), resumes=bool(state))
            counts["batches cut by time"] += lanes == 1 and sum(len(each) < 3 for each in batches[:-1])
            found, state = found + [item for batch in batches for item in batch], loader.state_dict()
    order = list if lanes == 1 else sorted
    assert order(map(repr, found)) == order(map(repr, wanted)), f"{case}\n{lanes} lanes:\n{found}\n{wanted}"
    return counts
