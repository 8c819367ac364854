"""However a loop or its process ends, no worker, thread, descriptor or shared memory is left."""

import os
import signal
import textwrap

import psutil
import pytest
from worker_harness import eventually, run, running, started

ENDLESS = """
pipeline = ad.items(range(100)) | ad.repeat() | ad.map(lambda n: np.full(100_000, n))
"""

ENDINGS = {
    "close": """
        with ad.Loader(pipeline, workers=2) as loader:
            batches = iter(loader)
            next(batches), next(batches)
            assert len(me.children()) == 2
        assert not me.children()
    """,
    "close while starting": """
        with ad.Loader(pipeline, workers=2, timeout=0.001) as loader:
            for _ in range(5):
                with contextlib.suppress(TimeoutError):
                    next(iter(loader))
                loader.close()
    """,
    "close while stuck": """
        stuck = ad.items(range(2)) | ad.map(lambda n: n and ctypes.PyDLL(None).sleep(100))
        with ad.Loader(stuck, workers=2, lanes=2) as loader:
            next(iter(loader))
    """,
    "break": """
        for _ in ad.Loader(pipeline, workers=2):
            break
        del _
    """,
    "drop in a cycle": """
        class Data:
            def __init__(self):
                self.loader = ad.Loader(ad.items([1]) | ad.map(self.work), workers=1, worker_init=self.work)

            def work(self, n):
                return n

        assert list(Data().loader) == [1]
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.quick_cases(2)
def test_nothing_is_left_after(ending):
    before = """
import contextlib, ctypes
me = psutil.Process()
descriptors = me.num_fds()
"""
    after = """
def left():
    gc.collect()
    maps = [region.path for region in getattr(me, "memory_maps", list)() if "memfd:" in region.path]
    return me.children(), threading.active_count() - 1, me.num_fds() - descriptors, maps

deadline = time.monotonic() + 20
while any(found := left()):
    assert time.monotonic() < deadline, found
    time.sleep(0.02)
"""
    run(ENDLESS + before + textwrap.dedent(ENDINGS[ending]) + after)


def test_a_script_may_end_without_closing():
    script = "batches = iter(ad.Loader(pipeline, workers=1))\nnext(batches)\n"
    with started(ENDLESS + script + "print(psutil.Process().children()[0].pid)") as process:
        worker, errors = process.communicate(timeout=60)
        assert (errors, process.returncode) == ("", 0)
        assert not running(int(worker))


def test_killing_the_parent_ends_even_a_worker_that_holds_the_gil():
    script = """
        import ctypes

        def work(n):
            os.write(1, b"%d\\n" % os.getpid())
            (ctypes.PyDLL if sys.platform == "linux" else ctypes.CDLL)(None).sleep(100)

        list(ad.Loader(ad.items(range(2)) | ad.map(work), workers=2, lanes=2))
    """
    with started(script) as process:
        workers = [int(process.stdout.readline()) for _ in range(2)]
        assert all(map(running, workers))
        process.kill()
        eventually(lambda: not any(map(running, workers)))


def test_ctrl_c_is_reported_once_and_ends_the_workers():
    script = "for step, _ in enumerate(ad.Loader(pipeline, workers=2)):\n    if step == 2: print()"
    # A shell starts a background job with the signal ignored.
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with started(ENDLESS + handler + script) as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
        assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
        assert [running(worker.pid) for worker in workers] == [False, False]


def test_workers_outlast_a_ctrl_c_that_the_script_handles_even_as_they_start():
    run(
        """
        import signal
        signal.signal(signal.SIGINT, lambda *_: None)

        def press():
            while True:
                os.killpg(0, signal.SIGINT)
                time.sleep(0.002)

        threading.Thread(target=press, daemon=True).start()
        with ad.Loader(ad.items(range(6)) | ad.map(abs), workers=2) as loader:
            assert list(loader) == list(range(6))
        os._exit(0)
        """
    )
