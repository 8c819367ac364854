"""Call a rate-limited HTTP service for each sample, from `async for`.

The service, which the example starts, refuses more than 30 requests a second. It also fails some and never
answers others. `rate`, `retries` and `timeout` deal with these, and the samples still come in order.
"""

import asyncio
from collections.abc import AsyncIterator

import aiohttp

import asyncdata as ad
import python_texts
from rate_limited_service import Service

LIMIT = 30
SAMPLES = 48


async def annotated(rows: list[dict], url: str) -> AsyncIterator[list[dict]]:
    """Batches of the rows, each with the service's answer in `words`."""
    # The pipeline runs on this event loop, so its function can share the program's session.
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def count_words(text: str) -> int:
            async with session.post(url, data=text) as response:
                return (await response.json())["words"]

        ask = ad.map(
            count_words,
            field="text",
            into="words",
            concurrency=4,
            rate=LIMIT - 6,  # Retries count too. The margin is for requests that bunch up on the way.
            retries=5,
            timeout=1,
        )
        async with ad.Loader(ad.items(rows) | ask | ad.batch(8)) as loader:
            async for batch in loader:
                yield batch


async def main() -> None:
    print(f"Data: {python_texts.CREDIT}")
    rows = [{"id": number, "text": text} for number, text in enumerate(python_texts.reference()[:SAMPLES])]
    service = Service(LIMIT)
    async with service.serving() as url:
        async for batch in annotated(rows, url):
            words = " ".join(f"{row['words']:5}" for row in batch)
            print(f"samples {batch[0]['id']:2} to {batch[-1]['id']:2}  words {words}", flush=True)
    outcomes = ("answered", "failed", "ignored", "over the limit")
    print("Requests:", ", ".join(f"{service.outcomes[name]} {name}" for name in outcomes))


if __name__ == "__main__":
    asyncio.run(main())
