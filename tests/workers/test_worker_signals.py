"""Signals to a whole job are the parent's to handle."""

import multiprocessing
import signal
import subprocess
import time

import pytest
from worker_harness import run

import asyncdata as ad


@pytest.mark.parametrize(("workers", "executor"), [(2, "thread"), (0, "process"), (1, "process")])
@pytest.mark.quick_cases(1)
def test_workers_outlast_a_schedulers_signals_even_as_they_start(workers, executor):
    run(
        """
        import signal
        numbers = [signal.Signals["SIG" + name] for name in "TERM HUP QUIT USR1 USR2 XCPU".split()]
        for number in numbers:
            signal.signal(number, lambda *_: None)

        def send():
            while True:
                for number in numbers:
                    os.killpg(0, number)
                time.sleep(0.005)

        threading.Thread(target=send, daemon=True).start()
        pipeline = ad.items(range(20)) | ad.map(lambda n: time.sleep(0.005) or n, executor=sys.argv[2])
        with ad.Loader(pipeline, workers=int(sys.argv[1])) as loader:
            assert list(loader) == list(range(20))
        os._exit(0)
        """,
        workers,
        executor,
    )


def test_processes_that_a_function_starts_can_be_terminated():
    def work(_):
        program = subprocess.Popen(["sleep", "100"])
        program.terminate()
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
        fork.start()
        fork.terminate()
        fork.join(20)
        return program.wait(20), fork.exitcode

    with ad.Loader(ad.items(range(3)) | ad.map(work), workers=1) as loader:
        assert list(loader) == [(-signal.SIGTERM, -signal.SIGTERM)] * 3
