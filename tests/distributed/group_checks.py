"""What must hold in a group. Each check runs on either kind of job."""

import asyncio
from contextlib import suppress

from samples import jsonl_of, tar_of

import asyncdata as ad

SHARDS = {"one": [9], "two": [10, 13], "few": [1, 1], "hollow": [5, 0, 6]}


def write_files(folder):
    for name, sizes in SHARDS.items():
        (folder / name).mkdir()
        for index, size in enumerate(sizes):
            numbers = range(sum(sizes[:index]), sum(sizes[:index]) + size)
            (folder / name / f"{index}.tar").write_bytes(tar_of({f"{n}.txt": b"x" for n in numbers}))
            (folder / name / f"{index}.jsonl").write_bytes(jsonl_of({"__key__": n} for n in numbers))


def numbers(count, size=2):
    return ad.items(range(count), shuffle=True) | ad.batch(size)


def source(name, folder):
    """A pipeline of batches of numbers, and all the numbers."""
    if name == "items":
        return numbers(23), list(range(23))
    if name == "scarce":
        return numbers(1), [0]
    if name == "filter":  # Of four lanes, the first keeps 4 items, and the others 15.
        wanted = [n for n in range(60) if n % 4 or n < 16]
        return ad.items(range(60)) | ad.filter(wanted.__contains__) | ad.shuffle(4) | ad.batch(2), wanted
    kind, _, extension = name.partition(".")
    keys = ad.read(f"{folder}/{kind}/*.{extension}") | ad.map(lambda sample: int(sample["__key__"]))
    return keys | ad.batch(2), list(range(sum(SHARDS[kind])))


def fresh(ranks):
    return sorted(n for steps in ranks for batch, repeated in steps if not repeated for n in batch)


def caught(call, *args):
    """The error's class and text, or None."""
    try:
        call(*args)
    except ad.Error as error:
        return f"{type(error).__name__}: {error}"
    return None


def check_endings(job, size, pipeline, wanted, **options):
    def work(member):
        seen = {}
        for uneven in ("allow", "repeat", "stop"):
            with member.loader(pipeline, uneven=uneven, **options) as loader:
                length = None
                with suppress(TypeError):
                    length = len(loader)
                try:
                    seen[uneven] = [member.train(loader, together=uneven != "allow") for _ in range(2)]
                except ad.Error as error:
                    seen[uneven] = str(error)
                else:
                    assert length in (None, len(seen[uneven][0]))
        return seen

    results = job.run(size, work)
    for epoch in range(2):
        allowed, repeated = ([seen[uneven][epoch] for seen in results] for uneven in ("allow", "repeat"))
        least, most = min(map(len, allowed)), max(map(len, allowed))
        assert fresh(allowed) == wanted
        for own, steps, seen in zip(allowed, repeated, results, strict=True):
            assert steps[: len(own)] == own
            assert [flag for _, flag in steps] == [False] * len(own) + [True] * (most - len(own))
            assert all(batch and set(batch) <= set(wanted) for batch, _ in steps)
            if least:
                assert seen["stop"][epoch] == own[:least]
            else:
                assert "uneven='stop' would deliver nothing" in seen["stop"]


def leg(job, size, pipeline, state, most, **options):
    """Each rank's steps, and the state that rank 0 alone saves after them."""

    def work(member):
        with member.loader(pipeline, state, **options) as loader:
            return member.train(loader, most), None if member.rank else loader.state_dict()

    results = job.run(size, work)
    return [steps for steps, _ in results], results[0][1]


def check_resizes(job, sizes, stops, pipeline, wanted, **options):
    seen, state = [], None
    for size, most in zip(sizes, [*stops, None], strict=True):
        ranks, state = leg(job, size, pipeline, state, most, uneven="repeat", **options)
        assert {len(steps) for steps in ranks} == {most or len(ranks[0])}
        seen += ranks
    assert fresh(seen) == wanted
    return seen


def check_resize_among_repeats(job, size, folder):
    seen = check_resizes(job, [4, size, 4], [4, 1], *source("filter", folder))
    assert seen[0][-1][1]
    assert fresh(seen[4 + size :])


def check_resizes_with_steps_per_epoch(job, size):
    """In 24 batches, each of the 4 lanes gives 6. So the job takes the same ones on any size."""
    pipeline, first = numbers(20, 1), 2
    whole, _ = leg(job, 4, pipeline, None, None, steps_per_epoch=first + 6 + 1)
    seen, state = leg(job, 4, pipeline, None, first, steps_per_epoch=50)
    for ranks, most in ((size, 24 // size), (4, 1)):
        more, state = leg(job, ranks, pipeline, state, most, steps_per_epoch=50)
        seen += more
    assert fresh(seen) == fresh(whole)
    assert set(fresh(seen)) == set(range(20))


def check_every_state(job, size, pipeline, **options):
    """All ranks write one text, their local states add up to it, and either resumes exactly."""

    def work(member):
        with member.loader(pipeline, **options) as loader:
            steps, states = [], [(loader.state_dict(), loader.state_dict(local=True))]
            for batch in loader:
                member.meet()
                steps.append((batch, loader.repeated))
                states.append((loader.state_dict(), loader.state_dict(local=True)))
        for done, pair in enumerate(states):
            for state in pair:
                with member.loader(pipeline, state, **options) as loader:
                    assert member.train(loader) == steps[done:]
        return states

    for moment in zip(*job.run(size, work), strict=True):
        wholes, parts = zip(*moment, strict=True)
        assert all(state == wholes[0] for state in wholes)
        assert len({part["asyncdata"] for part in parts}) == size
        assert ad.merge_states(parts) == wholes[0]


def check_late_states(job, size):
    def work(member):
        loader = member.loader(numbers(100), uneven="repeat")
        for _ in loader:
            member.meet()
            states = [loader.state_dict()]
            if loader.step == 3:
                break
        if member.rank:
            states.append(loader.state_dict())
            loader.close()
        member.meet()
        states.append(loader.state_dict())
        loader.close()
        member.meet()
        return [*states, loader.state_dict()]

    texts = {state["asyncdata"] for states in job.run(size, work) for state in states}
    assert len(texts) == 1
    assert '"step":3' in texts.pop()


def check_validation_within_training(job, size):
    def work(member):
        training = member.loader(numbers(31), uneven="repeat")
        validation = member.loader(numbers(7), uneven="allow")
        steps, rounds = [], []
        with training, validation:
            for batch in training:
                member.meet()
                steps.append((batch, training.repeated))
                rounds.append(member.train(validation, together=False))
                member.meet()
        return steps, rounds

    steps, rounds = zip(*job.run(size, work), strict=True)
    assert fresh(steps) == list(range(31))
    assert [fresh(ranks) for ranks in zip(*rounds, strict=True)] == [list(range(7))] * len(steps[0])


def check_async(job, size):
    """The ranks meet in a blocking call, during which their pipelines stand still."""

    async def work(member):
        steps = []
        async with member.loader(numbers(25), uneven="repeat") as loader:
            for _ in range(2):
                async for batch in loader:
                    member.meet()
                    steps.append((batch, loader.repeated))
            async for _ in loader:
                member.meet()
                break
        return steps, loader.state_dict()

    steps, states = zip(*job.run(size, lambda member: asyncio.run(work(member))), strict=True)
    assert fresh(steps) == sorted([*range(25)] * 2)
    assert all(state == states[0] for state in states)


def check_refused(job, size, make, text):
    """Every rank hears `text` before its first batch."""

    def work(member):
        with make(member) as loader:
            return caught(next, iter(loader))

    for error in job.run(size, work):
        assert text in str(error), error


def refusals(folder):
    """By name: how each rank makes its loader, where rank 1 is the odd one, and what the error says."""

    def odd(name, ours, theirs, pipeline=numbers(24)):  # noqa: B008
        def make(member):
            options = {"pipeline": pipeline, "uneven": "repeat", name: theirs if member.rank == 1 else ours}
            return member.loader(**options)

        return make

    files = [ad.read(f"{folder}/{name}/*.tar") for name in ("two", "hollow", "absent")]
    with ad.Loader(numbers(24), lanes=12, world_size=1) as loader:
        next(iter(loader))
        state = loader.state_dict()
    return {
        "seed": (odd("seed", 0, 1), "disagree on the seed: 1 on rank 1, and 0 on rank 0"),
        "pipeline": (odd("pipeline", numbers(24), numbers(25)), "disagree on the pipeline"),
        "listing": (odd("pipeline", files[0], files[1]), "disagree on the files"),
        "uneven": (odd("uneven", "repeat", "allow"), "disagree on the uneven"),
        "lanes": (odd("lanes", 12, 24), "disagree on the lanes"),
        "state": (odd("state", state, None), "Load the same state on every rank"),
        "no choice": (lambda member: member.loader(numbers(25, 1)), "needs uneven="),
        "no length": (lambda member: member.loader(numbers(24) | ad.filter(bool)), "needs uneven="),
    }


def check_foreign_state(job, size):
    def save(member):
        with member.loader(numbers(48)) as loader:
            member.train(loader, 1)
            return loader.state_dict(local=True)

    def load(member):
        with member.loader(numbers(48)) as loader:
            return caught(loader.load_state_dict, parts[0]), caught(next, iter(loader))

    parts = job.run(size, save)
    for rank, (loading, reading) in enumerate(job.run(size, load)):
        assert (f"StateError: This is the local state of rank 0 of {size}" in str(loading)) == bool(rank)
        assert "Load the same state on every rank" in reading


def check_failure(job, size):
    def work(member):
        pipeline = ad.items(range(10 * size)) | ad.map(lambda n: n // (member.rank != 1 or next(fuse)))
        fuse = iter([1, 1, 1, *[0] * 10])
        with member.loader(pipeline) as loader:
            try:
                member.train(loader)
            except (ad.Error, ZeroDivisionError) as error:
                ending = f"{type(error).__name__}: {error}", loader.step, loader.state_dict()
        return ending

    errors, steps, states = zip(*job.run(size, work), strict=True)
    assert errors[1].startswith("ZeroDivisionError")
    assert all("Rank 1 has failed with ZeroDivisionError" in error for error in errors[:1] + errors[2:])
    assert set(steps) == {3}
    assert all(state == states[0] for state in states)


def check_leaving(job, size, leaver):
    def work(member):
        with member.loader(numbers(40 * size)) as loader:
            return caught(member.train, loader, 2 if member.rank == leaver else None, False)

    for rank, error in enumerate(job.run(size, work)):
        assert error is None if rank == leaver else f"Rank {leaver} has left its loop" in error


def check_late_rank(job, size, late):
    """The others name it, and can go on once it has come."""

    def work(member):
        with member.loader(numbers(24, 1), timeout=None if member.rank == late else 0.3) as loader:
            batches, seen = iter(loader), []
            while member.rank != late and f"for rank {late}." not in (error := caught(next, batches)):
                assert error.startswith("Timeout")  # On a busy machine, others may be late too.
            member.meet()
            while error := caught(seen.extend, batches):
                assert error.startswith("Timeout")
        return [(batch, False) for batch in seen]

    assert fresh(job.run(size, work)) == list(range(24))
