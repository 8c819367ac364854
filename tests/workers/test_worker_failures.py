"""Whatever goes wrong in a worker, or on the way to one, the loop gets a clear error."""

import asyncio
import os
import signal
import sys
import threading
import time
import traceback

import pytest
from worker_harness import eventually, running

import asyncdata as ad


@pytest.mark.parametrize(("lanes", "index"), [(2, 1), (1, 1), (1, 0)])
@pytest.mark.quick_cases(1)
def test_a_killed_worker_is_named_and_the_last_state_resumes_exactly(lanes, index):
    pipeline = (
        ad.items(range(100))
        | ad.repeat()
        | ad.shuffle(10)
        | ad.map(lambda n: (n, (os.environ.get("INDEX"), os.getpid())))
    )
    pipeline |= ad.batch(50)

    def numbers(batches):
        return [[n for n, _ in batch] for batch in batches]

    def init(index):
        os.environ["INDEX"] = str(index)

    with ad.Loader(pipeline, workers=2, lanes=lanes, worker_init=init) as loader:
        batches = iter(loader)
        seen = [next(batches), next(batches)]
        victim = dict(worker for batch in seen for _, worker in batch)[str(index)]
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(
            ad.WorkerError, match=rf"Worker {index} \(process {victim}\) was killed by SIGKILL"
        ):
            seen.extend(batches)
        loader.load_state_dict(loader.state_dict())
        seen += [batch for _, batch in zip(range(10), loader, strict=False)]
    with ad.Loader(pipeline, lanes=lanes) as loader:
        assert numbers(seen) == numbers(batch for _, batch in zip(seen, loader, strict=False))


def test_a_death_is_reported_while_the_loop_waits_for_another_worker():
    async def work(n):
        return os._exit(3) if n else await asyncio.Event().wait()

    with (
        ad.Loader(ad.items(range(2)) | ad.map(work), workers=2, lanes=2) as loader,
        pytest.raises(ad.WorkerError, match=r"Worker 1 .* exited with status 3"),
    ):
        list(loader)


def test_a_death_is_noticed_although_a_fork_keeps_the_socket_open(tmp_path):
    def work(_):
        if fork := os.fork():
            (tmp_path / "fork").write_text(str(fork))
            os.kill(os.getpid(), signal.SIGALRM)
        time.sleep(100)
        os._exit(0)

    try:
        with (
            ad.Loader(ad.items([0]) | ad.map(work), workers=1, timeout=30) as loader,
            pytest.raises(ad.WorkerError, match="killed by SIGALRM"),
        ):
            list(loader)
    finally:
        os.kill(fork := int((tmp_path / "fork").read_text()), signal.SIGKILL)
    eventually(lambda: not running(fork))


class Refused(Exception):
    def __init__(self, status, *, response):
        super().__init__(f"status {status}")
        self.status, self.response = status, response


class Worded(Refused):
    def __str__(self):
        return f"locked: {self.response.locked()}"


class Mute(Exception):
    def __str__(self):
        raise NotImplementedError


ERRORS = {
    "plain": lambda: KeyError("lost"),
    "system": lambda: FileNotFoundError(2, "No such file", "a.txt"),
    "own arguments": lambda: Refused(404, response="text"),
    "unpicklable attribute": lambda: Refused(404, response=threading.Lock()),
    "unpicklable argument": lambda: ValueError(n for n in ()),
    "unpicklable wording": lambda: Worded(404, response=threading.Lock()),
    "group": lambda: ExceptionGroup("several", [Refused(404, response=threading.Lock())]),
    "unprintable": Mute,
}


@pytest.fixture(scope="module")
def failing():
    """A loader that raises one of the errors in each epoch, from one worker."""

    def explode(name):
        raise ERRORS[name]() from Refused(500, response=threading.Lock() if "attribute" in name else None)

    names = ad.stream(lambda ctx: [list(ERRORS)[ctx.epoch]])
    with ad.Loader(names | ad.map(explode), workers=1, timeout=30) as loader:
        yield loader


@pytest.mark.parametrize("name", ERRORS)
def test_a_users_exception_keeps_its_type_and_traceback(failing, name):
    expected = ERRORS[name]()
    failing.set_epoch(list(ERRORS).index(name))
    with pytest.raises(type(expected)) as caught:
        list(failing)
    error = caught.value
    assert (type(error) is type(expected)) or name == "unpicklable wording"
    if name not in ("unprintable", "unpicklable argument"):
        assert str(error) == str(expected)
    assert getattr(error, "status", None) == getattr(expected, "status", None)
    assert error.__cause__.status == 500
    assert traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise ERRORS[name]()")
    assert "map(explode" in error.__notes__[0]


def test_the_items_before_an_exception_arrive():
    class Local(Exception):
        pass

    def work(n):
        if n == 5:
            raise Local
        return n

    seen = []
    with ad.Loader(ad.items(range(9)) | ad.map(work), workers=1) as loader, pytest.raises(Local):
        seen.extend(loader)
    assert seen == [0, 1, 2, 3, 4]


def test_an_exception_in_worker_init_is_raised_in_the_loop():
    with (
        ad.Loader(ad.items(range(4)), workers=1, worker_init=lambda index: 1 / index) as loader,
        pytest.raises(ZeroDivisionError) as caught,
    ):
        list(loader)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "<lambda>"


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()

    def guarded(n):
        with lock:
            return n

    source = ad.items(range(4)) | ad.map(abs)
    for culprit, pipeline, init in [
        (r"map\(guarded\)", source | ad.map(guarded) | ad.batch(2), None),
        ("worker_init", source, guarded),
    ]:
        with ad.Loader(pipeline, workers=2, worker_init=init) as loader:
            for _ in range(2):
                with pytest.raises(ad.WorkerError, match=f"^{culprit} cannot be sent to a worker: .*lock"):
                    list(loader)


class Unloadable:
    def __call__(self, n):
        return n

    def __reduce__(self):
        return int, ("nonsense",)


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (Unloadable(), "Worker 0 cannot load the pipeline: .*nonsense"),
        (lambda _: threading.Lock(), r"The output of .*map.* cannot leave its worker: .*lock"),
        (lambda _: Unloadable(), r"The output of .*map.* cannot be loaded outside its worker: .*nonsense"),
    ],
    ids=["on arrival", "on leaving", "on return"],
)
@pytest.mark.quick_cases(1)
def test_what_is_lost_on_the_way_is_an_error(fn, text):
    with (
        ad.Loader(ad.items([0]) | ad.map(fn), workers=1) as loader,
        pytest.raises(ad.WorkerError, match=text),
    ):
        list(loader)


def test_a_worker_that_cannot_start_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with (
        ad.Loader(ad.items([0]), workers=1) as loader,
        pytest.raises(ad.WorkerError, match="Worker 0 could not be started"),
    ):
        list(loader)


def test_a_late_report_of_a_death_does_not_end_the_next_run(monkeypatch):
    from asyncdata.runtime.pool import Worker

    end, replaced, reporters = Worker.end, threading.Event(), []

    def slow_end(worker, **options):
        end(worker, **options)
        if not reporters:
            reporters.append(worker)
            replaced.wait(60)

    monkeypatch.setattr(Worker, "end", slow_end)
    with ad.Loader(ad.items(range(9)) | ad.repeat() | ad.map(lambda _: os.getpid()), workers=1) as loader:
        batches = iter(loader)
        os.kill(victim := next(batches), signal.SIGKILL)
        with pytest.raises(ad.WorkerError, match="SIGKILL"):
            list(batches)
        loader.load_state_dict(loader.state_dict())
        batches = iter(loader)
        next(batches)
        replaced.set()
        reporters[0].ended.result(60)
        assert victim not in [next(batches) for _ in range(500)]
