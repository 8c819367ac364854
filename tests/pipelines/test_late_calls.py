"""A thread that outlasts its pass starts nothing that would stay."""

import asyncio
import concurrent.futures
import threading

import pytest

from asyncdata.runtime.loop import Resources


@pytest.mark.anyio
async def test_a_call_after_the_close_leaves_no_thread():
    await (resources := Resources()).aclose()
    thread = await resources.threads.run(threading.current_thread)
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.anyio
async def test_a_threads_work_on_the_loop_ends_with_the_close_and_does_not_begin_after_it():
    resources, loop, began = Resources(), asyncio.get_running_loop(), asyncio.Queue()

    async def work():
        began.put_nowait(asyncio.current_task())
        await asyncio.Event().wait()

    resources.threads.submit(resources.wait_for, loop, work)
    task = await began.get()
    await resources.aclose()
    assert task.cancelled()
    with pytest.raises((asyncio.CancelledError, concurrent.futures.CancelledError)):
        await asyncio.to_thread(resources.wait_for, loop, work)
    assert began.empty()
