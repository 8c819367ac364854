"""An HTTP service on loopback that stands in for an inference server. It is rate-limited and unreliable."""

import asyncio
import random
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web


class Service:
    """Answers 429 beyond `limit` requests in a second. Of every 50, it fails one and ignores another.

    An answer has the number of words in the text, and a random reward near the `policy` that was asked for.
    """

    def __init__(self, limit: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self._recent: deque[float] = deque(maxlen=limit)
        self._admitted = 0

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Serve on the running event loop, and give the URL."""
        app = web.Application()
        app.router.add_post("/words", self._answer)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield "http://{}:{}/words".format(*runner.addresses[0])
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.Request) -> web.Response:
        text, now = await request.text(), time.monotonic()
        if len(self._recent) == self._recent.maxlen and now - self._recent[0] < 1:
            self.outcomes["over the limit"] += 1
            raise web.HTTPTooManyRequests(headers={"Retry-After": "1"})
        self._recent.append(now)
        self._admitted += 1
        if self._admitted % 50 == 10:
            self.outcomes["ignored"] += 1
            await asyncio.Event().wait()  # Until the caller hangs up.
        if self._admitted % 50 == 20:
            self.outcomes["failed"] += 1
            raise web.HTTPServiceUnavailable
        self.outcomes["answered"] += 1
        return web.json_response(
            {"words": len(text.split()), "reward": random.gauss(float(request.query["policy"]) + 1)}
        )
