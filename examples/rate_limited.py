"""An online loop that asks an inference server for each sample, is killed, and resumes with the same answers.

The server is a mock, which the example starts. Its rewards are random. It refuses more than 30 requests a
second, fails some and never answers others, which `rate`, `retries` and `timeout` deal with. `resource` opens
the HTTP session, and `journal` keeps the answers, so that the resume repeats only the calls in flight.
"""

import asyncio
import json
import os
import signal
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import aiohttp

import asyncdata as ad
import python_texts
from rate_limited_service import Service

LIMIT = 30
SAMPLES = 48
SAVE_EVERY = 2


async def train(url: str, folder: Path, killed_at: int) -> None:
    """The policy is one number, which each step moves towards the rewards that it has earned."""
    checkpoint, policy = folder / "checkpoint.json", 0.0

    async def roll_out(text: str, session: aiohttp.ClientSession) -> dict:
        async with session.post(url, data=text, params={"policy": policy}) as response:
            return await response.json()

    ask = ad.map(
        roll_out,
        resource=partial(aiohttp.ClientSession, raise_for_status=True),
        journal=folder / "journal",
        concurrency=4,
        rate=LIMIT - 6,  # Retries count too. The margin is for requests that bunch up on the way.
        retries=5,
        timeout=1,
    )
    pipeline = ad.items(python_texts.reference()[:SAMPLES]) | ask | ad.batch(8)
    async with ad.Loader(pipeline) as loader:
        if checkpoint.exists():
            policy, state = json.loads(checkpoint.read_text())
            loader.load_state_dict(state)
        async for answers in loader:
            policy += (statistics.mean(answer["reward"] for answer in answers) - policy) / 2
            words = " ".join(f"{answer['words']:5}" for answer in answers)
            print(f"step {loader.step}  policy {policy:.6f}  words {words}", flush=True)
            if loader.step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if loader.step % SAVE_EVERY == 0:
                state, unfinished = loader.state_dict(), checkpoint.with_suffix(".new")
                unfinished.write_text(json.dumps([policy, state]))
                unfinished.replace(checkpoint)
                await asyncio.to_thread(ad.prune_journal, pipeline, keep=[state])


async def run_trainer(url: str, folder: str, killed_at: int = 0) -> int:
    trainer = await asyncio.create_subprocess_exec(sys.executable, __file__, url, folder, str(killed_at))
    return await trainer.wait()


async def main() -> None:
    print(f"Data: {python_texts.CREDIT}", flush=True)
    service = Service(LIMIT)
    with tempfile.TemporaryDirectory() as folder:
        async with service.serving() as url:
            if await run_trainer(url, folder, killed_at=SAVE_EVERY + 1) != -signal.SIGKILL:
                sys.exit("The first run has failed.")
            print(f"SIGKILL. Resuming from the checkpoint of step {SAVE_EVERY}.", flush=True)
            if await run_trainer(url, folder):
                sys.exit("The second run has failed.")
    outcomes = ("answered", "failed", "ignored", "over the limit")
    print(f"Requests for {SAMPLES} samples:", ", ".join(f"{service.outcomes[n]} {n}" for n in outcomes))


if __name__ == "__main__":
    match sys.argv[1:]:
        case [url, folder, killed_at]:
            asyncio.run(train(url, Path(folder), int(killed_at)))
        case _:
            asyncio.run(main())
