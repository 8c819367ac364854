"""However a loop ends, the process exits quietly and nothing of the loader is left."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from pacing import slowly
from samples import tar_of

PRELUDE = """
import asyncio, json, os, sys, threading, time
import psutil
import asyncdata as ad

pipeline = (
    ad.read(sys.argv[1], shuffle_files=True, transfer=ad.Transfer(engine=sys.argv[3]),
            storage_options=json.loads(sys.argv[2]))
    | ad.shuffle(5) | ad.map(dict, concurrency=3) | ad.prefetch(4) | ad.batch(2)
)

def nothing_is_left():
    assert threading.enumerate() == [threading.main_thread()], threading.enumerate()
    for _ in range(200):  # obstore's runtime closes a socket a moment after it is told to.
        if not (sockets := psutil.Process().net_connections()):
            return
        time.sleep(0.05)
    raise AssertionError(sockets)
"""

ENDINGS = {
    "break": """
        for batch in ad.Loader(pipeline):
            break
        nothing_is_left()
    """,
    "exception": """
        try:
            with ad.Loader(pipeline) as loader:
                for batch in loader:
                    raise KeyError
        except KeyError:
            nothing_is_left()
    """,
    "failing stage": """
        loader = ad.Loader(pipeline | ad.map(int))
        try:
            list(loader)
        except TypeError:
            loader.close()
            nothing_is_left()
    """,
    "half-read global": """
        batches, bare = iter(ad.Loader(pipeline)), iter(pipeline)
        next(batches), next(bare)
    """,
    "half-read async global": """
        batches = aiter(ad.Loader(pipeline))
        async def main():
            await anext(batches)
        asyncio.run(main())
        nothing_is_left()
    """,
    "cancellation": """
        async def train(started):
            async with ad.Loader(pipeline) as loader:
                async for batch in loader:
                    started.set()
                    await asyncio.sleep(100)

        async def main():
            task = asyncio.create_task(train(started := asyncio.Event()))
            await asyncio.wait([task, asyncio.create_task(started.wait())], return_when="FIRST_COMPLETED")
            task.cancel()
            await asyncio.wait([task])
            assert asyncio.all_tasks() == {asyncio.current_task()}, asyncio.all_tasks()
        asyncio.run(main())
        nothing_is_left()
    """,
    "dropped on a running loop": """
        async def main():
            async for batch in ad.Loader(pipeline):
                break
            while len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.01)
        asyncio.run(main())
        nothing_is_left()
    """,
}


@pytest.fixture
def command(store):
    for n in range(3):
        store.put(f"{n}.tar", tar_of({f"{n}-{i}.bin": os.urandom(2000) for i in range(100)}))
    options = store.options
    engine = options["transfer"].engine if options.get("transfer") else "auto"
    arguments = [store.url("*.tar"), json.dumps(options.get("storage_options")), engine]
    return lambda body: [
        sys.executable,
        "-W",
        "always::ResourceWarning",
        "-c",
        PRELUDE + textwrap.dedent(body),
        *arguments,
    ]


@pytest.mark.parametrize("store", ["local", "s3-obstore", *slowly(["s3-fsspec", "gcs", "hf"])], indirect=True)
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.quick_cases(2)
def test_the_process_ends_quietly(command, ending):
    done = subprocess.run(command(ENDINGS[ending]), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert not done.stderr


@pytest.mark.parametrize("store", ["s3-obstore"], indirect=True)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.quick_cases(1)
def test_closing_releases_everything_after_the_callers_loop_has_closed(command, workers):
    """asyncio complains of the tasks that were left on its loop, so this ending is not quiet."""
    body = f"""
        loader, loop = ad.Loader(pipeline, workers={workers}), asyncio.new_event_loop()
        batches = aiter(loader)
        loop.run_until_complete(anext(batches))
        loop.close()
        loader.close()
        nothing_is_left()
        assert not psutil.Process().children()
    """
    done = subprocess.run(command(body), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "loop", ["list(loader)", "async def main(): [batch async for batch in loader]\nasyncio.run(main())"]
)
@pytest.mark.quick_cases(1)
def test_ctrl_c_ends_a_wait_for_a_stuck_function(loop):
    script = f"""
import asyncio, signal, threading
import asyncdata as ad

def stuck(n):
    print("stuck", flush=True)
    threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
loader = ad.Loader(ad.items([1]) | ad.map(stuck))
{loop}
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == "stuck\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT
    assert errors.endswith("\nKeyboardInterrupt\n")
