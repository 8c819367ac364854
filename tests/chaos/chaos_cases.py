"""A job's life story in one process. Its ranks run one after another, and their states are merged."""

import asyncio
import json
import random
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from itertools import islice
from unittest.mock import patch

import servers
from chaos_corpus import fill
from chaos_leaks import asyncio_complaints, holdings, left_over
from chaos_model import NOTHING, Place, Shape, draw_job
from chaos_steps import draw_step_job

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
    async def flaky(*arguments):
        async with plain(*arguments) as reply:
            yield reply._replace(pieces=chopped(reply.pieces))

    def run(seed):
        dice.seed(seed)
        with patch("asyncdata.storage.read_ahead._LEAST_RANGE", dice.choice([97, 700, 1 << 16])):
            counts = (check_steps if seed % 5 == 4 else check)(seed, store.url())
        said, complaints[:] = complaints.copy(), []
        assert not said, f"asyncio complains, of this case or an earlier one: {said}"
        return counts

    with patch.object(Local, "open", flaky), patch("asyncdata.storage.retry.FIRST_PAUSE", 0):
        yield run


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
    before, place, state, counts = holdings(False), Place(), None, Counter()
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
    assert not (extra := left_over(before, False)), f"{job}\nLeft over: {extra}"
    return counts


def check_steps(seed, root):
    """The same under `global_batch`. Without a group, a life can end only after a full step."""
    rng, job = random.Random(seed), draw_step_job(seed, root, {}, small=seed % 8 > 0)
    turns = [(epoch, step) for epoch in range(job.epochs) for step in job.steps(epoch)]
    whole = [at + 1 for at, (_, step) in enumerate(turns) if NOTHING not in step]
    stops = [*sorted(rng.sample(whole, min(len(whole), rng.randint(1, 2)))), None]
    before, start, state, counts = holdings(False), 0, None, Counter({"cases with global_batch": 1})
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
    assert not (extra := left_over(before, False)), f"{job}\nLeft over: {extra}"
    return counts
