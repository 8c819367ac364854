"""A bounded queue of chunks that one task fills while someone else empties it."""

import asyncio
from collections import deque
from contextlib import aclosing

from asyncdata.errors import Error
from asyncdata.pipeline.chunks import Chunk, Chunks
from asyncdata.runtime.waiting import Signal


class ChunkQueue:
    """Pulls another chunk whenever fewer than `count` items wait. The consumer may be in any thread."""

    def __init__(self, chunks: Chunks, count: int) -> None:
        self._source: Chunks | None = chunks
        self._count = count
        self._chunks: deque[tuple[Chunk, int]] = deque()
        self._put = self._taken = 0  # Two counters, so that each has one writer.
        self._wanted = -1  # The value of `_put` at which the consumer last found nothing.
        self._ended = False
        self._error: BaseException | None = None
        self._arrival = Signal()
        self._room = Signal()

    async def fill(self) -> None:
        chunks, self._source = self._source, None
        assert chunks
        try:
            async with aclosing(chunks):
                await self._room.until(self._has_room)
                async for chunk in chunks:
                    self._put += len(chunk.items)
                    self._chunks.append((chunk, self._put))
                    del chunk
                    self._arrival.notify()
                    await self._room.until(self._has_room)
        except asyncio.CancelledError:
            self.abort()
            raise
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error = error
        finally:
            self._ended = True
            self._arrival.notify()

    def abort(self) -> None:
        """Say that nothing more will come, although the end has not been reached."""
        if not self._ended:
            self._error = Error("The pipeline was cancelled while it was still being read.")
            self._ended = True
            self._arrival.notify()

    def clear(self) -> None:
        """Abort, and let go of the chunks that wait. It may be called from any thread."""
        self._error = self._error or Error("The pipeline was stopped.")
        self._chunks = deque(maxlen=0)
        self.abort()

    def ready(self) -> bool:
        """Whether `take` can answer."""
        return bool(self._chunks) or self._ended

    async def wait(self, timeout: float | None = None) -> bool:
        self._ask()
        return await self._arrival.until(self.ready, timeout)

    def block(self, timeout: float | None = None) -> bool:
        self._ask()
        return self._arrival.block_until(self.ready, timeout)

    def take(self) -> Chunk | None:
        chunk = self.peek()
        self.remove(chunk)
        return chunk

    def peek(self) -> Chunk | None:
        """The next chunk. After the last comes None, or the error that ended them."""
        if chunks := self._chunks:  # Read once, as `clear` may replace it from another thread.
            return chunks[0][0]
        if self._error:
            error, self._error = self._error, Error("The pipeline has failed already.")
            raise error
        return None

    def remove(self, chunk: Chunk | None) -> None:
        """Move past a chunk. Doing so again is harmless, and completes a call that Ctrl-C cut short."""
        if (chunks := self._chunks) and chunks[0][0] is chunk:
            self._taken = chunks[0][1]
            chunks.popleft()
        self._room.notify()

    def _ask(self) -> None:
        if not self._count:
            self._wanted = self._taken
            self._room.notify()

    def _has_room(self) -> bool:
        return self._put - self._taken < self._count or self._wanted == self._put
