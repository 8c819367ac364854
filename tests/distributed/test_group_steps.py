"""`global_batch` in a process group, with ranks as threads over a real store."""

import io
import random
import threading
from itertools import chain

import PIL.Image
import pytest
from group_checks import caught
from group_jobs import ThreadJob
from samples import tar_of

import asyncdata as ad
from asyncdata.loader.distributed.peers import Peers

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")


@pytest.fixture(scope="module")
def job():
    return ThreadJob()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("shards"), random.Random(0)
    for shard, size in enumerate([31, 8, 17]):
        ids, members = range(100 * shard, 100 * shard + size), {}
        (path / f"{shard}.txt").write_text("".join(f"{n}{' ' * (n % 7 + 9 * shard)}\n" for n in ids))
        for n in ids:
            PIL.Image.frombytes("L", (8, 8), rng.randbytes(64)).save(file := io.BytesIO(), "png")
            members[f"{n}.png"] = file.getvalue()
        (path / f"{shard}.tar").write_bytes(tar_of(members))
    return path


def drawn(item, rng):
    return item, int(rng.integers(1 << 30))


def samples(kind, folder):
    """A pipeline without its `batch`, and the lanes to try it on."""
    lines = ad.read(folder / "*.txt", shuffle_files=True) | ad.map(int)
    numbers = ad.items(range(1000, 1043), shuffle=True)
    crop = ad.decode(png=ad.Image(2, crop="random", flip=True, mode="L"))
    crop |= ad.map(lambda sample: (sample["__key__"], sample["png"].tolist()))
    blocks = ad.map(lambda n: [n] * (1 + n % 4)) | ad.pack(3) | ad.map(lambda block: block["labels"].tolist())
    pipeline = {
        "counted": lambda: ad.mix([numbers, ad.items(range(9))], [3, 1], until="each_once"),
        "records": lambda: ad.items(ad.Records(folder / "*.tar"), shuffle=True) | crop,
        "shuffle": lambda: lines | ad.filter(lambda n: n % 5) | ad.shuffle(6),
        "mix": lambda: ad.mix([lines, numbers], [2, 1], until="each_once") | ad.shuffle(3),
        "pack": lambda: lines | blocks,
        "crops": lambda: ad.read(folder / "*.tar", shuffle_files=True) | ad.shuffle(5) | crop,
    }[kind]()
    return pipeline | ad.random_map(drawn), [1, 1, 3] if kind in ("counted", "records") else [1, 2, 3, 5, 12]


KINDS = ["counted", "shuffle", "records", "mix", "pack", "crops"]


def train(loader, epochs=2, stop=None):
    """Each batch as `(global step, epoch, real samples)`, until `stop(loader)`."""
    log = []
    while loader.epoch < epochs:
        for batch in loader:
            assert (loader.share == 0) == loader.repeated and batch
            log.append((loader.global_step - loader.step_done, loader.epoch, batch * (not loader.repeated)))
            if stop and stop(loader):
                return log
    return log


def steps_in(logs):
    steps = {}
    for step, epoch, batch in chain.from_iterable(logs):
        steps.setdefault((step, epoch), []).extend(batch)
    return {key: step for key, step in sorted(steps.items()) if step}


def alone(pipeline, **options):
    with ad.Loader(pipeline | ad.batch(50), world_size=1, **options) as loader:
        return steps_in([train(loader)])


def life(job, size, pipeline, state=None, stop=None, seek=None, **options):
    """Each rank's log, and its state at the end."""

    def work(member):
        with member.loader(pipeline, state, timeout=20, **options) as loader:
            if seek is not None:
                loader.seek(seek)
            log = train(loader, stop=stop)
            saved = loader.state_dict()
            member.meet()
            return log, saved

    return zip(*job.run(size, work), strict=True)


def draw(seed, folder):
    rng = random.Random(seed)
    pipeline, lanes = samples(KINDS[seed % len(KINDS)], folder)
    options = {"seed": seed, "global_batch": rng.randint(9, 20), "lanes": rng.choice(lanes)}
    return rng, pipeline, options | {"steps_per_epoch": rng.choice([None, None, None, 4])}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(90))
def test_one_sequence_over_resizes_and_resumes_from_any_ranks_state(job, folder, seed):
    rng, pipeline, options = draw(seed, folder)
    expected, state, found = alone(pipeline, **options), None, {}
    for target in [*sorted(rng.sample(range(1, max(expected)[0] + 1), 2)), None]:
        size, batched = rng.randint(1, 9), pipeline | ad.batch(rng.randint(1, 4))

        def at_target(loader, target=target):
            return loader.global_step == target

        stops = [lambda loader: True] * rng.randint(0, 1) + [at_target]
        logs = [[] for _ in range(size)]
        for stop in stops:  # The first leaves a state from within a step, if that has several batches.
            more, states = life(job, size, batched, state, stop, uneven="repeat", **options)
            assert len(set(map(len, more))) == 1
            assert all(each == states[0] for each in states)
            state, logs = rng.choice(states), [a + b for a, b in zip(logs, more, strict=True)]
            with ad.Loader(batched, rank=0, world_size=size, **options) as loader:
                loader.load_state_dict(state)
                if at_target(loader):
                    break
        found |= steps_in(logs)
    assert found == expected


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(48))
@pytest.mark.parametrize("uneven", ["repeat", "stop"])
def test_seek_leads_every_rank_where_an_unbroken_run_does(job, folder, uneven, seed):
    rng, pipeline, options = draw(seed, folder)
    size, batched = rng.randint(2, 4), pipeline | ad.batch(rng.randint(3, 5))
    options |= {"uneven": uneven}
    logs, states = life(job, size, batched, **options)
    assert len({tuple(line[:2] for line in log) for log in logs}) == 1
    assert all(state == states[0] for state in states)
    steps = steps_in(logs)
    last = max(step for step, epoch in steps if not epoch)
    for target in last, rng.choice(list(steps))[0], last + 1:
        expected = {key: step for key, step in steps.items() if key[0] >= target}
        assert steps_in(next(life(job, size, batched, seek=target, **options))) == expected

    def save(member):
        with member.loader(batched, **options) as loader:
            train(loader, stop=lambda loader: True)
            loader.seek(last)
            return loader.state_dict()

    state = rng.choice(job.run(size, save))
    found = steps_in(next(life(job, size + (uneven == "repeat"), batched, state, **options)))
    assert found == {key: step for key, step in steps.items() if key[0] >= last}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", range(36))
def test_allow_gives_no_filler_and_states_merge_when_some_ranks_have_finished(job, folder, seed):
    rng, pipeline, options = draw(seed, folder)
    options |= {"steps_per_epoch": None}
    expected = {key: step for key, step in alone(pipeline, **options).items() if not key[1]}
    size, batched, target = rng.randint(2, 5), pipeline | ad.batch(20), rng.randint(1, len(expected))

    def work(member):
        with member.loader(batched, uneven="allow", **options) as loader:
            return train(loader, 1, lambda loader: loader.global_step >= target), loader.state_dict()

    logs, states = zip(*job.run(size, work), strict=True)
    assert all(batch for log in logs for *_, batch in log)
    if any(step >= target for log in logs for step, *_ in log):  # A rank had nothing in that step.
        with pytest.raises(ad.StateError, match="different steps"):
            ad.merge_states(states)
        return
    state = ad.merge_states(states)
    rest = steps_in(next(life(job, 3, batched, state, uneven="repeat", **options)))
    assert steps_in(logs) | rest == alone(pipeline, **options)


@pytest.mark.parametrize(("count", "stream", "works"), [(16, 0, True), (18, 0, False), (16, 1, False)])
def test_uneven_is_asked_for_unless_all_ranks_are_sure_to_have_samples(job, count, stream, works):
    pipeline = ad.items(range(count)) | (ad.shuffle(2) if stream else ad.map(int)) | ad.batch(2)

    def work(member):
        with member.loader(pipeline, global_batch=8, lanes=1) as loader:
            return caught(train, loader) or loader.global_step

    for result in job.run(2, work):
        assert result == 4 if works else "uneven=" in result


def failing(*bad):
    def check(n):
        if n in bad:
            raise ValueError(n)
        return n

    return check


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("uneven", ["repeat", "stop"])
def test_a_skip_in_the_work_leaves_a_gap_and_ranks_stay_in_step(job, stream, uneven):
    source = ad.items(range(16)) | (ad.filter(lambda n: True) if stream else ad.map(int))
    pipeline = source | ad.map(failing(1, 4, 5, 6, 7), on_error=ad.Skip()) | ad.batch(2)
    logs, _ = life(job, 2, pipeline, global_batch=8, lanes=1, uneven=uneven)
    assert [[batch for *_, batch in log[:4]] for log in logs] == [
        [[0], [2, 3], [8, 9], [10, 11]],
        [[], [], [12, 13], [14, 15]],
    ]


def test_skips_in_a_shared_order_are_compared(job, folder):
    def run(make):
        def work(member):
            pipeline = make(member.rank) | ad.shuffle(3) | ad.batch(2)
            with member.loader(pipeline, global_batch=4, lanes=1, uneven="repeat") as loader:
                return caught(train, loader)

        return job.run(2, work)

    def checked(*bad):
        return ad.items(range(30)) | ad.map(failing(*bad), on_error=ad.Skip())

    assert run(lambda rank: checked(7)) == [None, None]
    assert all("item 7 of its input has failed in some" in text for text in run(lambda n: checked(*[7] * n)))
    fetching = ad.files(folder) | ad.fetch(on_error=ad.Skip())
    assert all("skip" in text.lower() for text in run(lambda rank: fetching))


def test_a_counted_pipeline_exchanges_nothing_at_its_steps(job, monkeypatch):
    monkeypatch.delattr(Peers, "exchange")
    logs, _ = life(job, 3, ad.items(range(20)) | ad.batch(2), global_batch=6, uneven="repeat")
    assert [len(log) for log in logs] == [8] * 3


@pytest.mark.parametrize("kind", ["counted", "shuffle"])
def test_set_epoch_passes_over_whole_steps(job, folder, kind):
    pipeline, options = samples(kind, folder)[0], {"global_batch": 10, "lanes": 3, "steps_per_epoch": 4}

    def work(member):
        with member.loader(pipeline | ad.batch(2), **options) as loader:
            loader.set_epoch(1)
            return train(loader)

    expected = [step for (_, epoch), step in alone(pipeline, **options).items() if epoch]
    assert list(steps_in(job.run(2, work)).values()) == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["error", pytest.param("timeout", marks=pytest.mark.slow)])
def test_a_new_pass_after_one_ranks_fault_goes_on(job, stream, fault):
    struck, released = threading.Event(), threading.Event()

    def once(n):
        if n == 14 and not struck.is_set():
            struck.set()
            if fault == "error":
                raise ad.Error("once")
            released.wait()
        return n

    source = ad.items(range(40)) | (ad.filter(lambda n: True) if stream else ad.map(int))
    options = {"global_batch": 8, "lanes": 2, "uneven": "repeat"}
    timeout = 0.3 if fault == "timeout" else None

    def work(member):
        log, faults = [], 0
        with member.loader(source | ad.map(once) | ad.batch(2), timeout=timeout, **options) as loader:
            while loader.epoch < 2 and faults < 100:
                try:
                    for batch in loader:
                        log.append((loader.global_step - loader.step_done, loader.epoch, batch))
                except ad.Error:
                    faults += 1
                    if struck.is_set():
                        released.set()
        return log

    assert steps_in(job.run(2, work)) == alone(source, **options)
